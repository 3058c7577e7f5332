//! The pass over a workload that has, or asks for, a generated PersistentPodState.

use kubebus_runtime::{Context, Halt, Intent, Key, Object, Plan};

use super::{INDIRECT, RECHECK, indirect_ownership};
use crate::feeds::{BY_TARGET, Feeds};
use crate::generate::{self, Step};
use crate::objects::Reference;
use crate::state::{KIND, Shape};
use crate::workload::Workload;

pub(super) fn reconcile(cx: &Context, feeds: &Feeds, reference: &Reference) -> Result<Plan, Halt> {
    let whitelist = feeds.whitelist_for(cx, reference)?;
    let Some(feed) = whitelist.and_then(|list| list.feed_of(reference)) else { return Ok(Plan::none()) };
    let key = Key::new(cx.key().namespace(), &reference.name);
    let Some(workload) = cx.get(&cx.store(&feeds.workloads, &feed)?, &key)? else { return Ok(Plan::none()) };
    let Some(api_version) = cx.served(&feeds.states)? else {
        let message = format!("the cluster has no {KIND} kind; install the CRD that `kubebus crds` prints");
        let asks = workload.metadata.annotations.is_on();
        return Ok(Plan::none().write_if(asks, || workload.warning("KindUnreadable", &message)));
    };
    let existing = cx.get(&feeds.states, &key)?;
    if workload.metadata.annotations.is_on()
        && let Some(delegate) = feeds.delegate_of(cx, reference, &workload.uid)
    {
        // An object of this workload's would stay empty, and keep the name from the StatefulSet's.
        let useless = existing.filter(|state| {
            state.status.records.is_empty()
                && state.metadata.controller().is_some_and(|owner| owner.uid == workload.uid)
        });
        let plan = Plan::none()
            .write_all(useless.map(|state| state.delete().because("a StatefulSet owns its workload's pods")));
        return Ok(plan.write_if(!delegate.metadata.annotations.is_on(), || {
            workload.warning(INDIRECT, &indirect_ownership(reference))
        }));
    }
    let targeting = cx.list(&feeds.states, BY_TARGET, cx.key())?;
    let other = targeting.iter().map(|state| state.name.as_str()).find(|name| *name != reference.name);

    let decide = |workload: &Object<Workload>| {
        generate::decide(workload, Shape::of(&api_version), existing.as_ref().map(|state| &state.data), other)
    };
    let step = decide(&workload);
    if step == Step::Nothing {
        return Ok(Plan::none());
    }
    if cx.fresh(workload.target())?.is_none_or(|fresh| decide(&fresh) != step) {
        return Ok(Plan::none().again_in(RECHECK));
    }
    let intent = match (step, &existing) {
        (Step::Create(object), _) => Intent::create(object).because("its workload's annotations ask for it"),
        (Step::Patch(patch), Some(state)) => {
            state.patch(patch).because("it differs from its workload's annotations")
        }
        (Step::Delete, Some(state)) => state.delete().because("its workload no longer asks for it"),
        (Step::Clash(message), _) => workload.warning("NameClash", &message),
        _ => return Ok(Plan::none()),
    };
    Ok(intent.into())
}
