//! The PersistentPodState resource, in both of its API shapes.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::objects::{Metadata, Reference, Strings};

pub(crate) const GROUP: &str = "apps.kruise.io";
pub(crate) const KIND: &str = "PersistentPodState";
/// Set to `true` on a PersistentPodState, it has saved annotations put back on new pods.
pub(crate) const RESTORE: &str = "kubebus.io/restore-pod-annotations";
/// Set to `true` on a PersistentPodState that was generated. Unlike its owner reference, it outlasts being orphaned.
pub(crate) const GENERATED: &str = "kubebus.io/generated";
/// The weights that the API server accepts in a pod's affinity.
pub(crate) const WEIGHTS: RangeInclusive<i64> = 1..=100;

/// The API versions, which differ only in what they call a list of label keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Shape {
    Alpha,
    Beta,
}

impl Shape {
    pub fn of(api_version: &str) -> Self {
        if api_version == Self::Alpha.api_version() { Self::Alpha } else { Self::Beta }
    }

    pub fn api_version(self) -> &'static str {
        match self {
            Self::Alpha => "apps.kruise.io/v1alpha1",
            Self::Beta => "apps.kruise.io/v1beta1",
        }
    }

    pub fn keys_field(self) -> &'static str {
        match self {
            Self::Alpha => "nodeTopologyKeys",
            Self::Beta => "keys",
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub(crate) struct State {
    pub metadata: Metadata,
    pub spec: Spec,
    pub status: Status,
}

impl State {
    pub fn is_generated(&self) -> bool {
        self.metadata.annotations.get(GENERATED).is_some_and(|value| value == "true")
    }

    pub fn restores_annotations(&self) -> bool {
        self.metadata.annotations.get(RESTORE).is_some_and(|value| value == "true")
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub(crate) struct Spec {
    #[serde(rename = "targetRef")]
    pub target: Reference,
    #[serde(rename = "requiredPersistentTopology")]
    pub required: Option<Topology>,
    #[serde(rename = "preferredPersistentTopology")]
    pub preferred: Vec<Preferred>,
    #[serde(rename = "persistentPodAnnotations")]
    pub annotations: Vec<AnnotationKey>,
    #[serde(rename = "persistentPodStateRetentionPolicy")]
    pub retention: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub(crate) struct Topology {
    /// Every schema requires the list, so `None` means that the API server pruned it between versions.
    #[serde(alias = "nodeTopologyKeys")]
    pub keys: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub(crate) struct Preferred {
    pub weight: i64,
    pub preference: Topology,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, PartialEq)]
#[serde(default)]
pub(crate) struct AnnotationKey {
    pub key: String,
}

impl Topology {
    /// The keys, trimmed, less empty ones: a stored object may never have been validated.
    pub fn usable_keys(&self) -> impl Iterator<Item = &str> {
        self.keys.iter().flatten().map(|key| key.trim()).filter(|key| !key.is_empty())
    }
}

impl Spec {
    fn topologies(&self) -> impl Iterator<Item = &Topology> {
        self.required.iter().chain(self.preferred.iter().map(|term| &term.preference))
    }

    pub fn label_keys(&self) -> impl Iterator<Item = &str> {
        self.topologies().flat_map(Topology::usable_keys)
    }

    pub fn annotation_keys(&self) -> impl Iterator<Item = &str> {
        self.annotations.iter().map(|annotation| annotation.key.trim())
    }

    /// Whether the object was stored in one shape and read in the other, with no conversion webhook.
    pub fn has_lost_keys(&self) -> bool {
        self.topologies().any(|topology| topology.keys.is_none())
    }

    pub fn prunes_when_scaled(&self) -> bool {
        self.retention.as_deref() != Some("WhenDeleted")
    }

    /// The spec with `null` for what is absent, so that as a merge patch it replaces any other.
    pub fn to_json(&self, shape: Shape) -> Value {
        let topology = |topology: &Topology| json!({shape.keys_field(): topology.keys});
        let term =
            |term: &Preferred| json!({"weight": term.weight, "preference": topology(&term.preference)});
        let preferred: Vec<Value> = self.preferred.iter().map(term).collect();
        json!({
            "targetRef": self.target,
            "requiredPersistentTopology": self.required.as_ref().map(topology),
            "preferredPersistentTopology": (!preferred.is_empty()).then_some(preferred),
            "persistentPodAnnotations": (!self.annotations.is_empty()).then_some(&self.annotations),
            "persistentPodStateRetentionPolicy": self.retention,
        })
    }
}

/// Records by pod name.
pub(crate) type Records = BTreeMap<String, Record>;

#[derive(Clone, Debug, Default, Deserialize, Serialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Status {
    pub observed_generation: i64,
    #[serde(rename = "podStates", skip_serializing_if = "BTreeMap::is_empty")]
    pub records: Records,
}

/// Where one pod last was while Ready.
#[derive(Clone, Debug, Default, Deserialize, Serialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Record {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub node_name: String,
    #[serde(rename = "nodeTopologyLabels", skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: Strings,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: Strings,
}

impl Record {
    /// The `nodeSelector` entries that this record forces on a new pod.
    pub fn required_labels(&self, spec: &Spec) -> Strings {
        pick(&self.labels, spec.required.iter().flat_map(Topology::usable_keys))
    }
}

/// The entries of `from` that have one of `keys`.
pub(crate) fn pick<'a>(from: &Strings, keys: impl Iterator<Item = &'a str>) -> Strings {
    keys.filter_map(|key| Some((key.to_owned(), from.get(key)?.clone()))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::parse;

    #[test]
    fn both_shapes_read_as_the_same_spec_and_are_written_back_as_they_came() {
        let written = |keys: &str| {
            json!({
                "targetRef": {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "web"},
                "requiredPersistentTopology": {keys: ["zone"]},
                "preferredPersistentTopology": [{"weight": 7, "preference": {keys: ["host", "rack"]}}],
                "persistentPodAnnotations": [{"key": "address"}],
                "persistentPodStateRetentionPolicy": "WhenDeleted",
            })
        };
        let spec: Spec = parse(written("keys"));
        assert_eq!(spec, parse(written("nodeTopologyKeys")));
        assert_eq!(spec.label_keys().collect::<Vec<_>>(), ["zone", "host", "rack"]);
        assert_eq!(spec.to_json(Shape::Alpha), written("nodeTopologyKeys"));
        assert_eq!(spec.to_json(Shape::Beta), written("keys"));
    }

    #[test]
    fn a_pruned_list_of_keys_differs_from_an_empty_one() {
        assert!(parse::<Spec>(json!({"requiredPersistentTopology": {}})).has_lost_keys());
        assert!(!parse::<Spec>(json!({"requiredPersistentTopology": {"keys": []}})).has_lost_keys());
    }
}
