//! The passes. They read from the caches, and confirm with a get before anything would be lost.

mod generation;
mod labelling;
mod recording;
mod target;

use std::time::Duration;

use kubebus_runtime::{Code, Context, Feed, FeedState, Halt, Intent, Plan, Target};

use crate::feeds::{Feeds, WHITELIST_KEY};
use crate::objects::Reference;
use crate::whitelist::Whitelist;

/// When to look again after a get contradicted a cache. Gets are not tracked, and a cache may skip versions.
const RECHECK: Duration = Duration::from_secs(5);

/// The reason of the Event whose message is [`indirect_ownership`].
const INDIRECT: &str = "PodsOwnedIndirectly";

fn indirect_ownership(workload: &Reference) -> String {
    let name = &workload.name;
    format!(
        "the pods of {workload} are not pinned, because StatefulSet {name} owns them; annotate or target that instead"
    )
}

pub(crate) fn reconcile(cx: &Context, feeds: &Feeds) -> Result<Plan, Halt> {
    if cx.key().as_str() == WHITELIST_KEY {
        return report_whitelist(cx, feeds);
    }
    match Reference::from_key(cx.key()) {
        Some(workload) => generation::reconcile(cx, feeds, &workload),
        None if cx.key().name().is_empty() => labelling::reconcile(cx, feeds),
        None => recording::reconcile(cx, feeds),
    }
}

fn report_whitelist(cx: &Context, feeds: &Feeds) -> Result<Plan, Halt> {
    let Some(config) = cx.get(&feeds.config, &feeds.config_key())? else { return Ok(Plan::none()) };
    let whitelist = match Whitelist::of(Some(&config)) {
        Ok(whitelist) => whitelist,
        Err(error) => return Ok(config.warning("InvalidWhitelist", &error.to_string()).into()),
    };
    let mut plan = Plan::none();
    for feed in whitelist.custom_feeds() {
        if let Some(cause) = why_unreadable(cx, feeds, &feed)? {
            plan = plan.write(config.warning("KindUnreadable", &format!("cannot follow {feed}: {cause}")));
        }
    }
    Ok(plan)
}

fn why_unreadable(cx: &Context, feeds: &Feeds, feed: &Feed) -> Result<Option<String>, Halt> {
    Ok(match cx.store(&feeds.workloads, feed).and_then(|store| cx.served(&store)) {
        Ok(Some(_)) => None,
        Ok(None) => Some("the cluster does not serve it".into()),
        Err(unknown) if unknown.state == FeedState::Forbidden => Some(unknown.why),
        Err(_) if feed.version.is_empty() => None,
        // A feed at a wrong version syncs for ever. A get, of any name, tells that from a slow start.
        Err(_) => {
            let api_version = format!("{}/{}", feed.group, feed.version);
            let any = Target { api_version, kind: feed.kind.clone(), ..feeds.config_target() };
            let refusal = cx.ask(Intent::get(any))?.err();
            refusal.filter(|refusal| refusal.code == Code::NotServed).map(|refusal| refusal.message)
        }
    })
}
