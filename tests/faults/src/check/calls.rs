//! What the API server's audit log may not show.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value;

use crate::kinds::text;
use crate::rig::USER;
use crate::workload::NODES;

/// The calls that one object may cost in a recovery, refused ones too. A mirror pod that missed an edit takes
/// a deletion, a creation and a status, and as many again for the touch.
const CALLS_PER_OBJECT: usize = 16;

/// One answered call.
#[derive(Debug, Default)]
pub(crate) struct Call {
    /// Whether kubebus made it.
    pub ours: bool,
    pub code: u16,
    verb: String,
    resource: String,
    object: String,
    dry_run: bool,
}

impl Call {
    pub(super) fn read(line: &str) -> Option<Self> {
        let event: Value = serde_json::from_str(line).ok()?;
        let target = &event["objectRef"];
        Some(Self {
            ours: event["user"]["username"] == USER,
            code: event["responseStatus"]["code"].as_u64()?.try_into().ok()?,
            verb: text(&event["verb"]).into(),
            resource: text(&target["resource"]).into(),
            object: format!("{}/{}", text(&target["namespace"]), text(&target["name"])),
            dry_run: text(&event["requestURI"]).contains("dryRun="),
        })
    }

    pub(super) fn is_write(&self) -> bool {
        // An access review is created, but it is a question: the API server stores nothing.
        let is_question = self.dry_run || self.resource == "selfsubjectaccessreviews";
        !["get", "list", "watch"].contains(&self.verb.as_str()) && !is_question
    }

    /// The workload leaves kubebus only pods to delete. The watch tells whether it chose the right ones.
    pub(super) fn wrong_deletion(&self) -> Option<String> {
        let deleted = self.ours && self.is_write() && self.verb.starts_with("delete") && self.code < 300;
        (deleted && self.resource != "pods")
            .then(|| format!("kubebus deleted {} {}", self.resource, self.object))
    }

    fn is_heartbeat(&self) -> bool {
        self.resource == "leases" && ["update", "patch"].contains(&self.verb.as_str())
    }
}

/// The objects that kubebus wrote too often in a recovery that took this long.
pub(crate) fn storms(writes: &[Call], took: Duration) -> Vec<String> {
    let seconds = took.as_secs() as usize;
    let allowed = |resource: &str, object: &str| match resource {
        "leases" if object.starts_with("kube-node-lease/") => 4 + seconds / 10,
        // Both leader-pool replicas may answer a candidate's renewal, which comes every second.
        "leases" => CALLS_PER_OBJECT + 2 * seconds,
        "events" => 4 * CALLS_PER_OBJECT,
        _ => CALLS_PER_OBJECT,
    };
    excess(writes, took, allowed)
}

/// The objects that kubebus wrote too often while faults lasted this long. The workload changes an object about
/// once a second, and a key that fails is retried ever more slowly.
pub(crate) fn storms_in_a_fault(writes: &[Call], lasted: Duration) -> Vec<String> {
    let per_object = CALLS_PER_OBJECT + 5 * lasted.as_secs() as usize;
    // Those with no name are the refused creations of every mirror pod, or all the Events.
    excess(writes, lasted, |_, object| {
        if object.is_empty() || object.ends_with('/') { NODES * per_object } else { per_object }
    })
}

fn excess(writes: &[Call], took: Duration, allowed: impl Fn(&str, &str) -> usize) -> Vec<String> {
    let mut counts = BTreeMap::<_, usize>::new();
    // Events and refused creations have no common name, so they count together.
    for call in writes.iter().filter(|call| call.ours) {
        *counts
            .entry((call.resource.as_str(), if call.resource == "events" { "" } else { &call.object }))
            .or_default() += 1;
    }
    let over = counts.into_iter().filter(|((resource, object), count)| *count > allowed(resource, object));
    over.map(|((resource, object), count)| {
        format!("a storm: {count} writes of {resource} {object} in {took:.1?}")
    })
    .collect()
}

/// kubebus's writes other than heartbeats, or `None` if another controller was still at work. A new leader
/// stamps its term on the pool's ConfigMaps.
pub(crate) fn unprompted(writes: &[Call], new_term: bool) -> Option<Vec<String>> {
    let stamp = |call: &Call| new_term && call.resource == "configmaps" && call.verb == "patch";
    let (ours, others): (Vec<_>, Vec<_>) =
        writes.iter().filter(|call| !call.is_heartbeat() && !stamp(call)).partition(|call| call.ours);
    let at_rest =
        !others.iter().any(|call| ["pods", "nodes"].contains(&call.resource.as_str()) && call.code < 300);
    let describe = |call: &&Call| {
        format!("a write at rest: {} of {} {} ({})", call.verb, call.resource, call.object, call.code)
    };
    at_rest.then(|| ours.iter().map(describe).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(ours: bool, verb: &str, resource: &str) -> Call {
        Call {
            ours,
            code: 200,
            verb: verb.into(),
            resource: resource.into(),
            object: "a/b".into(),
            dry_run: false,
        }
    }

    #[test]
    fn only_heartbeats_and_a_new_terms_stamps_are_quiet() {
        let writes = [call(true, "update", "leases"), call(true, "patch", "configmaps")];
        assert_eq!(unprompted(&writes, true), Some(vec![]));
        assert_eq!(unprompted(&writes, false).unwrap(), ["a write at rest: patch of configmaps a/b (200)"]);
        assert_eq!(unprompted(&[call(true, "patch", "pods"), call(false, "create", "pods")], false), None);
    }

    #[test]
    fn many_writes_of_one_object_are_a_storm_and_only_pods_may_be_deleted() {
        let writes = |count| Vec::from_iter((0..count).map(|_| call(true, "patch", "clusters")));
        assert!(storms(&writes(16), Duration::ZERO).is_empty());
        assert_eq!(storms(&writes(17), Duration::ZERO).len(), 1);
        assert_eq!(
            [66, 67].map(|count| storms_in_a_fault(&writes(count), Duration::from_secs(10)).len()),
            [0, 1]
        );
        assert!(call(true, "delete", "pods").wrong_deletion().is_none());
        assert!(call(true, "delete", "leases").wrong_deletion().is_some());
    }
}
