//! Carrying out a plan: its finalizers, its intents, its children, its status, and then any clean-up.

use std::time::Duration;

use kubebus_protocol::{Code, Intent, Refusal, refusal};

use super::{
    children::{Checks, Child, Family},
    context::Context,
    finalizers::{self, CleanUp},
    sequence::Sequence,
};
use crate::{
    cache::Store,
    model::{Condition, Desired, Halt, Plan, Subject},
};

/// A refusal's text may differ each time, and writing it into the status runs the key again.
const REFUSED_CHILD_REST: Duration = Duration::from_secs(1);

/// What a worker declared so that plans can be carried out.
#[derive(Default)]
pub(crate) struct Upkeep {
    pub worker: String,
    /// One for each kind of child.
    pub children: Vec<Store<Child>>,
    pub clean_ups: Vec<CleanUp>,
}

impl Upkeep {
    /// A clean-up runs whatever became of the plan, or an object with a bad spec could never be deleted.
    pub async fn carry_out(
        &self,
        cx: &Context,
        decided: Result<Plan, Halt>,
        checks: &mut Checks,
    ) -> Result<(), Halt> {
        let mut sequence = Sequence::new(cx);
        let sent = async { self.send(&mut sequence, decided?, checks).await }.await;
        if !self.clean_ups.is_empty() {
            Box::pin(finalizers::clean_up(&mut sequence, &self.clean_ups)).await?;
        }
        sent
    }

    async fn send(&self, sequence: &mut Sequence<'_>, plan: Plan, checks: &mut Checks) -> Result<(), Halt> {
        let Plan { intents, mut desired, .. } = plan;
        let subject = desired.subject.take();
        if let Some(fault) = &desired.fault {
            return Err(Halt::failed(format_args!("the plan cannot be carried out: {fault}")));
        } else if subject.is_none() && desired != Desired::default() {
            return Err(Halt::failed(
                "a plan with children, a finalizer or a status must begin with `object.plan()`",
            ));
        }
        if let Some(subject) = &subject {
            Box::pin(finalizers::add(sequence, &self.clean_ups, subject, &desired.finalizers)).await?;
        }
        let lost_event = sequence.send_all(intents).await?;
        let refused_child = match &subject {
            Some(subject) => Box::pin(self.keep(sequence, subject, desired, checks)).await?,
            None => None,
        };
        refused_child.or(lost_event).map_or(Ok(()), |refusal| Err(refusal.into()))
    }

    /// Writes the children and the status. Gives the first child's refusal, which stops neither.
    async fn keep(
        &self,
        sequence: &mut Sequence<'_>,
        subject: &Subject,
        mut desired: Desired,
        checks: &mut Checks,
    ) -> Result<Option<Refusal>, Halt> {
        let mut refusals = Vec::new();
        // The children of an object that is being deleted are the garbage collector's.
        if let Some(wanted) = desired.children.take().filter(|_| !subject.lifecycle.terminating) {
            refusals = Family::new(self, sequence, subject, checks).keep(wanted, &desired.spared).await?;
            desired
                .conditions
                .extend(desired.children_condition.as_deref().map(|name| report(name, &refusals)));
        }
        if let Some(patch) = desired.status_patch(subject, sequence.cx.now()) {
            send_status(sequence, patch).await?;
        }
        let rested = |refusal: Refusal| {
            let wait = refusal.retry_after().max(REFUSED_CHILD_REST);
            refusal.after(wait)
        };
        Ok(refusals.into_iter().next().map(rested))
    }
}

/// Names the two mistakes in a CRD that would otherwise lose a status without a word, or with a wrong one.
async fn send_status(sequence: &mut Sequence<'_>, patch: Intent) -> Result<(), Refusal> {
    let target = patch.target.clone();
    let done = sequence.send(patch).await.map_err(|mut refusal| {
        if refusal.code == Code::NotFound {
            refusal.message += "; if it exists, its CRD has no status subresource";
        }
        refusal
    })?;
    match done.warnings.iter().find(|warning| warning.contains("unknown field")) {
        Some(warning) => {
            Err(refusal!(Invalid, "the schema of {target} lacks a field of its status: {warning}"))
        }
        None => Ok(()),
    }
}

fn report(name: &str, refusals: &[Refusal]) -> Condition {
    let messages = Vec::from_iter(refusals.iter().map(|refusal| refusal.message.as_str()));
    let reason = if refusals.is_empty() { "ChildrenApplied" } else { "ChildRefused" };
    Condition::new(name, refusals.is_empty(), reason).message(messages.join("; "))
}
