//! Whether this replica should have shards, as far as its caches go.
//!
//! A feed that every replica lacks is the watcher's trouble, and moving shards would mend nothing. So each
//! replica says which feeds it lacks, and gives up its shards only if another has more.

use std::{collections::BTreeSet, convert::Infallible, sync::Arc, time::Duration};

use kubebus_bus::{Member, Roster, View};
use kubebus_protocol::member::LACKING;
use kubebus_telemetry::Check;
use tokio::time::{Instant, sleep};

use crate::cache::AnyCache;

/// How long the first load may take before it is logged.
const USUAL_LOAD: Duration = Duration::from_secs(10);
/// Replicas lose and regain a feed at slightly different times, which must move no shard.
const TOLERATED_LAG: Duration = Duration::from_secs(5);

/// Whether another replica that may have shards lacks only some of the feeds in `lacking`.
fn is_outdone(view: &View, me: &str, lacking: &BTreeSet<&str>) -> bool {
    let mut others = view.active().filter(|(id, seen)| *id != me && !seen.entry.cold);
    view.synced
        && others.any(|(_, seen)| {
            let theirs = BTreeSet::from_iter(
                seen.entry.details.get(LACKING).into_iter().flat_map(|ids| ids.split(',')),
            );
            theirs.is_subset(lacking) && theirs != *lacking
        })
}

/// Makes the replica warm and ready once the `declared` feeds have loaded, and impaired while it is outdone.
pub(super) async fn keep(
    declared: &[Arc<dyn AnyCache>],
    member: &Member,
    roster: &Roster,
    loaded: &Check,
) -> Infallible {
    let began = Instant::now();
    while let Some(why) = declared.iter().find_map(|cache| cache.unsettled()) {
        if began.elapsed() < USUAL_LOAD {
            loaded.wait(why)
        } else {
            loaded.fail(why)
        }
        sleep(Duration::from_millis(25)).await;
    }
    let ids = Vec::from_iter(declared.iter().map(|cache| cache.feed().id()));
    let mut kept_up = Instant::now();
    loop {
        let lacks = Vec::from_iter(
            ids.iter().zip(declared).filter_map(|(id, cache)| Some((id.as_str(), cache.incomplete()?))),
        );
        let lacking = Vec::from_iter(lacks.iter().map(|(id, _)| *id));
        member.set_or_remove_detail(LACKING, (!lacking.is_empty()).then(|| lacking.join(",")));
        let me = member.standing().borrow().id.clone();
        if !is_outdone(&roster.view().borrow(), &me, &lacking.into_iter().collect()) {
            kept_up = Instant::now();
        }
        match lacks.first().filter(|_| kept_up.elapsed() > TOLERATED_LAG) {
            Some((_, why)) => {
                loaded.fail(format_args!("another replica has a feed that this one lacks: {why}"));
                member.impair(format!("its copy of the feed {why}"));
            }
            None => {
                member.warm();
                loaded.pass();
            }
        }
        sleep(Duration::from_millis(500)).await;
    }
}

#[cfg(test)]
mod tests {
    use kubebus_bus::Seen;
    use kubebus_protocol::MemberEntry;

    use super::*;

    #[test]
    fn a_replica_is_outdone_only_by_a_warm_one_that_has_all_its_feeds_and_more() {
        let outdone = |mine: &[&str], theirs: Option<&str>, cold| {
            let mut entry = MemberEntry::default();
            entry.cold = cold;
            entry.details.extend(theirs.map(|ids| (LACKING.into(), ids.into())));
            let mut view = View::default();
            view.synced = true;
            view.members.insert("other".into(), Seen { entry, revision: 1, at: Instant::now() });
            is_outdone(&view, "me", &mine.iter().copied().collect())
        };
        assert!(outdone(&["Pod"], None, false) && outdone(&["Node", "Pod"], Some("Pod"), false));
        assert!(!outdone(&["Pod"], Some("Pod"), false), "it is the watcher's trouble");
        assert!(!outdone(&["Pod"], Some("Node"), false), "neither is better");
        assert!(!outdone(&["Pod"], None, true) && !outdone(&[], None, false));
    }
}
