//! A StatefulSet-like workload of any kind, and the ordinals that it wants.

use std::{collections::BTreeSet, ops::RangeInclusive};

use serde::Deserialize;
use serde_json::Value;

use crate::objects::{Owner, Reference};
use crate::whitelist::{ADVANCED, built_in};

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub(crate) struct Workload {
    pub metadata: WorkloadMetadata,
    spec: Option<WorkloadSpec>,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct WorkloadMetadata {
    pub annotations: Annotations,
    pub owner_references: Vec<Owner>,
    deletion_timestamp: Option<String>,
    finalizers: Vec<String>,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub(crate) struct Annotations {
    #[serde(rename = "kruise.io/auto-generate-persistent-pod-state")]
    switch: String,
    #[serde(rename = "kruise.io/required-persistent-topology")]
    pub required: String,
    #[serde(rename = "kruise.io/preferred-persistent-topology")]
    pub preferred: String,
    #[serde(rename = "kruise.io/persistent-pod-annotations")]
    pub saved: String,
    #[serde(rename = "kubebus.io/restore-pod-annotations")]
    pub restore: String,
}

impl Annotations {
    pub fn is_on(&self) -> bool {
        self.switch == "true"
    }
}

/// Untyped, because a custom kind may mean anything by these names.
#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
struct WorkloadSpec {
    replicas: Value,
    ordinals: Value,
    reserve_ordinals: Value,
}

impl Workload {
    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Whether it is being deleted with `--cascade=orphan`, which leaves its pods running.
    pub fn is_orphaning(&self) -> bool {
        self.metadata.finalizers.iter().any(|name| name == "orphan")
    }

    /// The ordinals wanted by this workload, of `target`'s kind, or `None` if it does not say.
    pub fn ordinals(&self, target: &Reference) -> Option<Ordinals> {
        let built_in = built_in(target);
        let spec = self.spec.as_ref();
        let replicas = spec.and_then(|spec| spec.replicas.as_u64()).or(built_in.map(|_| 1))?;
        let advanced = spec.filter(|_| built_in == Some(ADVANCED));
        let reserved = advanced.and_then(|spec| reserved(&spec.reserve_ordinals)).unwrap_or_default();
        Some(Ordinals { reserved, may_have_holes: built_in.is_none(), ..self.scaled_to(replicas) })
    }

    /// The ordinals for a count of replicas that comes from elsewhere.
    pub fn scaled_to(&self, replicas: u64) -> Ordinals {
        let start = self.spec.as_ref().and_then(|spec| spec.ordinals["start"].as_u64()).unwrap_or(0);
        Ordinals { start, replicas, reserved: Vec::new(), may_have_holes: false }
    }
}

/// Sorted ranges. One bad item voids the list, as it does for the Advanced StatefulSet's own controller.
fn reserved(list: &Value) -> Option<Vec<RangeInclusive<u64>>> {
    let mut ranges = Vec::new();
    for item in list.as_array()? {
        if let Some(text) = item.as_str() {
            let (first, last) = text.split_once('-')?;
            let range = first.trim().parse().ok()?..=last.trim().parse().ok()?;
            ranges.push(Some(range).filter(|range| !range.is_empty())?);
        } else if let Some(ordinal) = item.as_u64() {
            ranges.push(ordinal..=ordinal);
        }
    }
    ranges.sort_by_key(|range| *range.start());
    Some(ranges)
}

/// The first `replicas` integers from `start` that are not reserved.
#[derive(Debug, PartialEq)]
pub(crate) struct Ordinals {
    start: u64,
    replicas: u64,
    reserved: Vec<RangeInclusive<u64>>,
    /// A custom kind may skip ordinals in a way of its own, and then its pods have higher ones than these.
    may_have_holes: bool,
}

impl Ordinals {
    /// Whether the workload may yet want the pod of an ordinal, given how many records there are, and the ordinals of
    /// its active pods.
    pub fn may_want(&self, ordinal: u64, records: usize, active: &BTreeSet<u64>) -> bool {
        let is_whole_without_it = records as u64 > self.replicas
            && active.len() as u64 >= self.replicas
            && active.last() < Some(&ordinal);
        self.contains(ordinal) || (self.may_have_holes && ordinal >= self.start && !is_whole_without_it)
    }

    /// Counts by ranges, since one range may hold billions of ordinals.
    pub fn contains(&self, ordinal: u64) -> bool {
        if ordinal < self.start || self.reserved.iter().any(|range| range.contains(&ordinal)) {
            return false;
        }
        let mut next = self.start;
        let mut free_before = 0;
        for range in self.reserved.iter().filter(|range| *range.end() < ordinal) {
            free_before += range.start().saturating_sub(next);
            next = next.max(range.end() + 1);
        }
        free_before + (ordinal - next) < self.replicas
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::{parse, reference, seeded};
    use crate::whitelist::NATIVE;

    const CUSTOM: &str = "demo.example.com/v1";

    fn wanted(api_version: &str, spec: Value) -> Option<Vec<u64>> {
        let workload: Workload = parse(json!({"spec": spec}));
        let ordinals = workload.ordinals(&reference(api_version, "StatefulSet", "web"))?;
        Some((0..100).filter(|ordinal| ordinals.contains(*ordinal)).collect())
    }

    #[test]
    fn ordinals_count_from_the_start_ordinal() {
        for api_version in [NATIVE, ADVANCED, CUSTOM] {
            assert_eq!(
                wanted(api_version, json!({"replicas": 2, "ordinals": {"start": 5}})).unwrap(),
                [5, 6]
            );
        }
    }

    #[test]
    fn only_an_advanced_stateful_set_reserves_ordinals() {
        let spec = json!({"replicas": 3, "reserveOrdinals": [1, "3-5"]});
        assert_eq!(wanted(ADVANCED, spec.clone()).unwrap(), [0, 2, 6]);
        assert_eq!(wanted(CUSTOM, spec).unwrap(), [0, 1, 2]);
    }

    #[test]
    fn one_bad_range_voids_all_reservations() {
        for bad in ["7", "5-3", "1-2-3", "a-b", ""] {
            assert_eq!(
                wanted(ADVANCED, json!({"replicas": 2, "reserveOrdinals": [0, bad]})).unwrap(),
                [0, 1]
            );
        }
    }

    #[test]
    fn a_vast_range_is_not_enumerated() {
        let spec = json!({"replicas": 2, "reserveOrdinals": [format!("1-{}", u64::MAX - 1)]});
        let workload: Workload = parse(json!({"spec": spec}));
        assert!(workload.ordinals(&reference(ADVANCED, "StatefulSet", "web")).unwrap().contains(u64::MAX));
    }

    #[test]
    fn missing_replicas_mean_one_for_a_stateful_set_and_nothing_for_a_custom_kind() {
        assert_eq!(wanted(ADVANCED, json!({})).unwrap(), [0]);
        for spec in [json!(null), json!({}), json!({"replicas": "2"}), json!({"replicas": -1, "ordinals": 3})]
        {
            assert_eq!(wanted(CUSTOM, spec), None);
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn counting_by_ranges_agrees_with_counting_one_by_one(
            start in 0..10u64,
            replicas in 0..10usize,
            ranges in prop::collection::vec((0..25u64, 0..5u64), 0..6),
        ) {
            let free = |n: &u64| !ranges.iter().any(|(first, more)| (*first..=first + more).contains(n));
            let expected: Vec<u64> = (start..).filter(free).take(replicas).collect();
            let reserved: Vec<_> = ranges.iter().map(|(first, more)| format!("{first}-{}", first + more)).collect();
            let spec = json!({"replicas": replicas, "ordinals": {"start": start}, "reserveOrdinals": reserved});
            prop_assert_eq!(wanted(ADVANCED, spec), Some(expected));
        }
    }
}
