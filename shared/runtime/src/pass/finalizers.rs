//! Adding finalizers, and running the clean-up of an object that is being deleted.

use std::panic::AssertUnwindSafe;

use futures::{FutureExt, future::BoxFuture};
use kubebus_protocol::{Intent, refusal};
use serde::de::IgnoredAny;
use serde_json::json;

use super::{
    context::{Context, hold_question},
    link::Link,
    run::{DECISION_TIME, panic_text},
    sequence::Sequence,
};
use crate::{
    cache::{Data, Store},
    model::{Halt, Managed, Object, Subject, Unknown},
    write::{decode, found},
};

/// A clean-up that has not begun. It begins when it is first polled.
type Work = BoxFuture<'static, Result<(), String>>;
type Prepare = Box<dyn Fn(&Context) -> Result<Option<(Subject, Work)>, Unknown> + Send + Sync>;

/// What must be done before one finalizer is removed from the objects of one store.
pub(crate) struct CleanUp {
    finalizer: String,
    kind: String,
    /// Gives the key's object and the work for it, if it is being deleted.
    prepare: Prepare,
}

impl CleanUp {
    pub fn new<T: Data, F>(
        store: Store<Managed<T>>,
        finalizer: &str,
        work: impl Fn(std::sync::Arc<Object<Managed<T>>>) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), String>> + Send + 'static,
    {
        let kind = store.feed().kind_name();
        let prepare = move |cx: &Context| {
            let object = cx.get(&store, cx.key())?.filter(|object| object.is_terminating());
            let work = work.clone();
            Ok(object.map(|object| (object.subject(), async move { work(object).await }.boxed())))
        };
        Self { finalizer: finalizer.into(), kind, prepare: Box::new(prepare) }
    }
}

fn setting(subject: &Subject, finalizers: &[String]) -> Intent {
    subject.object().patch(json!({"metadata": {"finalizers": finalizers}}))
}

pub(super) async fn add(
    sequence: &mut Sequence<'_>,
    clean_ups: &[CleanUp],
    subject: &Subject,
    wanted: &[String],
) -> Result<(), Halt> {
    let Subject { target, lifecycle, .. } = subject;
    let mut finalizers = lifecycle.finalizers.clone();
    for name in wanted {
        // Nothing would ever remove it.
        if !clean_ups.iter().any(|known| known.finalizer == *name && known.kind == target.kind_name()) {
            return Err(Halt::failed(format_args!(
                "the finalizer {name} has no `clean_up` for a {}",
                target.kind
            )));
        } else if sequence.cx.key() != &subject.object().key() {
            return Err(Halt::failed(format_args!("only the key of {target} can give it a finalizer")));
        } else if !lifecycle.terminating && !finalizers.contains(name) {
            finalizers.push(name.clone());
        }
    }
    if finalizers != lifecycle.finalizers {
        sequence
            .send(setting(subject, &finalizers).because("it needs a clean-up when it is deleted"))
            .await?;
    }
    Ok(())
}

/// Runs one clean-up that is due, and removes its finalizer. That write runs the key again, for any other.
pub(super) async fn clean_up(sequence: &mut Sequence<'_>, clean_ups: &[CleanUp]) -> Result<(), Halt> {
    let cx = sequence.cx;
    for CleanUp { finalizer, prepare, .. } in clean_ups {
        let due = prepare(cx)?.filter(|(subject, _)| subject.lifecycle.finalizers.contains(finalizer));
        let Some((subject, work)) = due else { continue };
        let Subject { target, uid, resource_version, .. } = &subject;
        let answer = sequence.send(hold_question(target.clone())).await;
        let Some(current) = cx.current_unless_stopped(answer)? else { return Ok(()) };
        // A late cache would repeat the clean-up, perhaps after a successor has taken the object's name.
        if current.uid != *uid || current.resource_version != sequence.version(uid, resource_version) {
            return Err(refusal!(Conflict, "{target} has changed since it was read").into());
        }
        if matches!(cx.link, Link::Live(_)) {
            let _aside = cx.registry.schedule.step_aside();
            finish(work)
                .await
                .map_err(|why| Halt::failed(format_args!("the clean-up for {finalizer} failed: {why}")))?;
        }
        // The object may have changed meanwhile, and a conflict would repeat the work.
        let latest = found(sequence.send(Intent::get(target.clone())).await)?;
        let latest = latest.as_ref().map(decode::<Managed<IgnoredAny>>).transpose()?;
        if let Some(mut subject) = latest.filter(|latest| latest.uid == *uid).map(|latest| latest.subject()) {
            subject.lifecycle.finalizers.retain(|name| name != finalizer);
            let removal = setting(&subject, &subject.lifecycle.finalizers);
            sequence.send(removal.because(format!("the clean-up for {finalizer} is done"))).await?;
        }
        break;
    }
    Ok(())
}

async fn finish(work: Work) -> Result<(), String> {
    match tokio::time::timeout(DECISION_TIME, AssertUnwindSafe(work).catch_unwind()).await {
        Ok(Ok(result)) => result,
        Ok(Err(panic)) => Err(format!("it panicked: {}", panic_text(&*panic))),
        Err(_) => Err(format!("it did not end within {DECISION_TIME:?}")),
    }
}
