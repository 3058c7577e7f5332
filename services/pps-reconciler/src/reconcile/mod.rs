//! The passes. They read what a decision needs, and confirm with gets whatever would lose something.

mod generation;
mod recording;
mod target;

use std::time::Duration;

use kubebus_runtime::{Context, FeedState, Halt, Plan};

use crate::feeds::{Feeds, WHITELIST_KEY};
use crate::objects::Reference;
use crate::whitelist::Whitelist;

/// When to look again after a get contradicted a cache. Gets are not tracked, and a cache may skip versions.
const RECHECK: Duration = Duration::from_secs(5);

pub(crate) fn reconcile(cx: &Context, feeds: &Feeds) -> Result<Plan, Halt> {
    if cx.key().as_str() == WHITELIST_KEY {
        return report_whitelist(cx, feeds);
    }
    match Reference::from_key(cx.key()) {
        Some(workload) => generation::reconcile(cx, feeds, &workload),
        None => recording::reconcile(cx, feeds),
    }
}

fn report_whitelist(cx: &Context, feeds: &Feeds) -> Result<Plan, Halt> {
    let Some(config) = cx.get(&feeds.config, &feeds.config_key())? else { return Ok(Plan::none()) };
    let whitelist = match Whitelist::of(Some(&config)) {
        Ok(whitelist) => whitelist,
        Err(error) => return Ok(config.warning("InvalidWhitelist", &error.to_string()).into()),
    };
    let unreadable = whitelist.custom_feeds().filter_map(|feed| {
        let cause = match cx.store(&feeds.workloads, &feed).and_then(|store| cx.served(&store)) {
            Ok(None) => format!("the cluster does not serve it at version {:?}", feed.version),
            Err(unknown) if unknown.state == FeedState::Forbidden => unknown.why,
            _ => return None,
        };
        Some(config.warning("KindUnreadable", &format!("cannot follow {feed}: {cause}")))
    });
    Ok(Plan::none().write_all(unreadable))
}
