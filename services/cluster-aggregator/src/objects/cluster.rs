//! Clusters and ClusterClasses.

use kubebus_runtime::Key;
use serde::Deserialize;
use serde_json::Value;

use super::{Condition, Counters, Polarity, items, text};

const PAUSED_ANNOTATION: &str = "cluster.x-k8s.io/paused";
/// Cluster API's own controller adds this to a Cluster before it does anything else with it.
const UPSTREAM_FINALIZER: &str = "cluster.cluster.x-k8s.io";

/// Names a control plane object in the Cluster's namespace.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ControlPlaneRef {
    pub group: String,
    pub kind: String,
    pub name: String,
}

/// A further condition that `Available` depends on.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Gate {
    pub condition: String,
    pub polarity: Polarity,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Value")]
pub(crate) struct Cluster {
    pub name: String,
    pub generation: i64,
    pub paused: bool,
    pub deleting: bool,
    pub has_upstream_finalizer: bool,
    pub has_infrastructure_ref: bool,
    pub control_plane_ref: Option<ControlPlaneRef>,
    /// Its ClusterClass. Present exactly when the Cluster has a topology.
    pub class_ref: Option<Key>,
    pub gates: Option<Vec<Gate>>,
    /// `status.initialization.controlPlaneInitialized`.
    pub initialized: bool,
    pub workers: Counters,
    pub control_plane: Counters,
    /// Kept whole, because a merge patch has to send back the entries that belong to others.
    pub conditions: Vec<Value>,
}

impl Cluster {
    pub(crate) fn condition(&self, name: &str) -> Option<Condition> {
        self.conditions.iter().find(|entry| entry["type"] == name).map(Condition::read)
    }

    pub(crate) fn has_topology(&self) -> bool {
        self.class_ref.is_some()
    }
}

impl From<Value> for Cluster {
    fn from(object: Value) -> Self {
        let metadata = &object["metadata"];
        let spec = &object["spec"];
        let status = &object["status"];
        let counters = |block: &Value| Counters::read(&block["desiredReplicas"], block);
        let class_ref = spec["topology"].is_object().then(|| {
            let class = &spec["topology"]["classRef"];
            let namespace = text(&class["namespace"]).or_else(|| text(&metadata["namespace"]));
            Key::new(&namespace.unwrap_or_default(), class["name"].as_str().unwrap_or_default())
        });
        Self {
            name: text(&metadata["name"]).unwrap_or_default(),
            generation: metadata["generation"].as_i64().unwrap_or(0),
            paused: spec["paused"] == true || metadata["annotations"].get(PAUSED_ANNOTATION).is_some(),
            deleting: !metadata["deletionTimestamp"].is_null(),
            has_upstream_finalizer: items(&metadata["finalizers"]).any(|name| name == UPSTREAM_FINALIZER),
            has_infrastructure_ref: spec["infrastructureRef"].is_object(),
            control_plane_ref: control_plane_ref(&spec["controlPlaneRef"]),
            class_ref,
            gates: gates(spec),
            initialized: status["initialization"]["controlPlaneInitialized"] == true,
            workers: counters(&status["workers"]),
            control_plane: counters(&status["controlPlane"]),
            conditions: items(&status["conditions"]).cloned().collect(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Value")]
pub(crate) struct ClusterClass {
    pub gates: Vec<Gate>,
}

impl From<Value> for ClusterClass {
    fn from(object: Value) -> Self {
        Self { gates: gates(&object["spec"]).unwrap_or_default() }
    }
}

fn control_plane_ref(reference: &Value) -> Option<ControlPlaneRef> {
    Some(ControlPlaneRef {
        group: text(&reference["apiGroup"])?,
        kind: text(&reference["kind"])?,
        name: text(&reference["name"])?,
    })
}

fn gates(spec: &Value) -> Option<Vec<Gate>> {
    let gate = |gate: &Value| {
        let polarity = if gate["polarity"] == "Negative" { Polarity::Negative } else { Polarity::Positive };
        Some(Gate { condition: text(&gate["conditionType"])?, polarity })
    };
    Some(spec["availabilityGates"].as_array()?.iter().filter_map(gate).collect())
}
