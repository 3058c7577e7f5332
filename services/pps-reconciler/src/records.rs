//! Decides which records a PersistentPodState holds.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use crate::objects::{Node, Pod};
use crate::state::{Record, Records, Spec, Status, pick};
use crate::workload::Ordinals;

/// A workload's active pods by name, each with a new record if it is Ready on a node that could be read.
pub(crate) type Active = BTreeMap<String, Option<Record>>;

pub(crate) fn observe(spec: &Spec, pod: &Pod, node: &Node) -> Record {
    Record {
        node_name: pod.spec.node_name.clone(),
        labels: pick(&node.metadata.labels, spec.label_keys()),
        annotations: pick(&pod.metadata.annotations, spec.annotation_keys()),
    }
}

/// The records for a workload that exists. With `wanted` unknown, nothing is pruned.
pub(crate) fn update(spec: &Spec, old: &Records, wanted: Option<&Ordinals>, active: &Active) -> Records {
    let mut records = old.clone();
    // Rebuilt from a spec whose keys are lost, every record would lose its labels too.
    if !spec.has_lost_keys() {
        records.extend(active.iter().filter_map(|(name, record)| Some((name.clone(), record.clone()?))));
    }
    if let Some(wanted) = wanted.filter(|_| spec.prunes_when_scaled()) {
        let recorded = records.keys().filter_map(|name| ordinal(name)).count();
        let running = active.keys().filter_map(|name| ordinal(name)).collect();
        records.retain(|name, _| {
            active.contains_key(name) || ordinal(name).is_none_or(|n| wanted.may_want(n, recorded, &running))
        });
    }
    records
}

fn ordinal(pod_name: &str) -> Option<u64> {
    pod_name.rsplit_once('-')?.1.parse().ok()
}

/// The pods whose place would be forgotten: those whose record goes, or moves to another node.
pub(crate) fn forgotten<'a>(old: &'a Records, new: &Records) -> Vec<&'a str> {
    let kept = |name, record: &Record| new.get(name).is_some_and(|new| new.node_name == record.node_name);
    old.iter().filter(|(name, record)| !kept(*name, record)).map(|(name, _)| name.as_str()).collect()
}

/// The merge patch that makes the status `new`, or `None` if it is that already.
pub(crate) fn status_patch(old: &Status, new: &Status) -> Option<Value> {
    (old != new).then(|| {
        let mut patch = difference(&json!(old), &json!(new));
        // The API server refuses a first status without it.
        patch["observedGeneration"] = new.observed_generation.into();
        patch
    })
}

fn difference(old: &Value, new: &Value) -> Value {
    let (Some(old), Some(new)) = (old.as_object(), new.as_object()) else { return new.clone() };
    let removed = old.keys().filter(|key| !new.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    let changed = new.iter().filter(|(key, value)| old.get(*key) != Some(value));
    let changed =
        changed.map(|(key, value)| (key.clone(), difference(old.get(key).unwrap_or(&Value::Null), value)));
    Value::Object(removed.chain(changed).collect::<Map<_, _>>())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{parse, seeded};

    fn first(replicas: u64) -> Ordinals {
        crate::workload::Workload::default().scaled_to(replicas)
    }

    fn on(node: &str) -> Record {
        Record { node_name: node.into(), ..Record::default() }
    }

    fn records(names: &[&str]) -> Records {
        names.iter().map(|name| (name.to_string(), on("n1"))).collect()
    }

    fn status(records: Records) -> Status {
        Status { observed_generation: 1, records }
    }

    #[test]
    fn a_record_holds_the_wanted_labels_and_annotations_that_exist() {
        let spec = parse(json!({
            "requiredPersistentTopology": {"keys": ["zone", "absent"]},
            "preferredPersistentTopology": [{"weight": 1, "preference": {"keys": [" host", ""]}}],
            "persistentPodAnnotations": [{"key": "address"}, {"key": "absent"}],
        }));
        let pod = parse(
            json!({"metadata": {"annotations": {"address": "a", "x": "y"}}, "spec": {"nodeName": "n1"}}),
        );
        let node = parse(json!({"metadata": {"labels": {"zone": "z", "host": "h", "x": "y"}}}));
        assert_eq!(
            json!(observe(&spec, &pod, &node)),
            json!({"nodeName": "n1", "nodeTopologyLabels": {"zone": "z", "host": "h"}, "annotations": {"address": "a"}})
        );
        assert_eq!(json!(observe(&Spec::default(), &pod, &node)), json!({"nodeName": "n1"}));
    }

    #[test]
    fn ready_pods_replace_their_records_and_others_leave_them() {
        let active =
            [("web-0".into(), Some(on("n2"))), ("web-1".into(), None), ("web-9".into(), Some(on("n3")))];
        let old = records(&["web-0", "web-1", "web-2"]);
        let new = update(&Spec::default(), &old, Some(&first(3)), &active.into());
        let nodes: Vec<_> = new.iter().map(|(name, record)| format!("{name} {}", record.node_name)).collect();
        assert_eq!(nodes, ["web-0 n2", "web-1 n1", "web-2 n1", "web-9 n3"]);
        assert_eq!(forgotten(&old, &new), ["web-0"]);
    }

    #[test]
    fn at_zero_replicas_only_active_pods_and_names_without_an_ordinal_keep_records() {
        let old = records(&["web-0", "web-1", "web-x", "web-", "7"]);
        let new = update(&Spec::default(), &old, Some(&first(0)), &[("web-1".into(), None)].into());
        assert_eq!(forgotten(&old, &new), ["web-0"]);
    }

    #[test]
    fn a_custom_kind_loses_a_record_only_while_it_is_complete_without_that_pod() {
        let workload: crate::workload::Workload = parse(json!({"spec": {"replicas": 2}}));
        let wanted = workload.ordinals(&crate::testing::reference("pingcap.com/v1", "Set", "db"));
        let lost = |old: &[&str], active: &[&str]| {
            let old = records(old);
            let active = active.iter().map(|name| (name.to_string(), None)).collect();
            forgotten(&old, &update(&Spec::default(), &old, wanted.as_ref(), &active)).join(" ")
        };
        assert_eq!(lost(&["db-0", "db-2"], &["db-0"]), "");
        assert_eq!(lost(&["db-0", "db-1", "db-2"], &["db-0"]), "", "either may be the one that is skipped");
        assert_eq!(lost(&["db-0", "db-1", "db-2"], &["db-0", "db-1"]), "db-2");
        assert_eq!(lost(&["db-0", "db-2", "db-3"], &["db-0", "db-3"]), "", "the last one is still draining");
    }

    #[test]
    fn only_when_deleted_or_an_unknown_replica_count_stops_pruning() {
        let old = records(&["web-0", "web-1"]);
        let left = |policy: &str, wanted: Option<&Ordinals>| {
            update(&parse(json!({"persistentPodStateRetentionPolicy": policy})), &old, wanted, &Active::new())
                .len()
        };
        let one = Some(&first(1));
        assert_eq!([left("WhenScaled", one), left("whendeleted", one), left("", one)], [1, 1, 1]);
        assert_eq!([left("WhenDeleted", one), left("WhenScaled", None)], [2, 2]);
    }

    #[test]
    fn a_spec_that_lost_its_keys_rebuilds_no_record() {
        let old: Records = parse(json!({"web-0": {"nodeName": "n1", "nodeTopologyLabels": {"zone": "a"}}}));
        let spec = parse(json!({"requiredPersistentTopology": {}}));
        assert_eq!(update(&spec, &old, None, &[("web-0".into(), Some(on("n1")))].into()), old);
    }

    #[test]
    fn whole_contents_are_compared_and_empty_equals_absent() {
        let saved = |address: &str| {
            status(parse(json!({"a-0": {"nodeName": "n1", "annotations": {"address": address}}})))
        };
        assert_eq!(status_patch(&saved("10.0.0.5"), &saved("10.0.0.5")), None);
        assert_eq!(
            status_patch(&saved("10.0.0.5"), &saved("10.0.0.9")).unwrap(),
            json!({"observedGeneration": 1, "podStates": {"a-0": {"annotations": {"address": "10.0.0.9"}}}})
        );
        let padded =
            status(parse(json!({"a-0": {"nodeName": "n1", "annotations": {}, "nodeTopologyLabels": {}}})));
        assert_eq!(status_patch(&padded, &status(records(&["a-0"]))), None);
    }

    fn any_records() -> impl Strategy<Value = Records> {
        let strings = || prop::collection::btree_map("[ab]", "[xy]?", 0..3);
        let record = ("n[12]", strings(), strings()).prop_map(|(node_name, labels, annotations)| Record {
            node_name,
            labels,
            annotations,
        });
        prop::collection::btree_map("web-[0-4x]", record, 0..5)
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_patch_leaves_nothing_of_the_old_status_behind(old in any_records(), new in any_records()) {
            let old = status(old);
            let new = status(new);
            let mut stored = json!(old);
            if let Some(patch) = status_patch(&old, &new) {
                json_patch::merge(&mut stored, &patch);
            }
            prop_assert_eq!(stored, json!(new));
        }

        #[test]
        fn a_second_pass_changes_nothing_and_no_wanted_record_goes(
            old in any_records(),
            seen in any_records(),
            replicas in 0..5u64,
        ) {
            let active: Active = seen.into_iter().map(|(name, record)| (name, Some(record))).collect();
            let pass = |old| update(&Spec::default(), old, Some(&first(replicas)), &active);
            let new = pass(&old);
            prop_assert_eq!(&pass(&new), &new);
            for name in (0..replicas).map(|n| format!("web-{n}")).filter(|name| old.contains_key(name)) {
                prop_assert!(new.contains_key(&name));
            }
        }
    }
}
