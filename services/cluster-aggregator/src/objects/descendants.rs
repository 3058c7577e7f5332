//! MachineDeployments, MachinePools, MachineSets and Machines.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::{Conditions, Counters, GROUP, items, text, timestamp};

const CLUSTER_LABEL: &str = "cluster.x-k8s.io/cluster-name";
const CONTROL_PLANE_LABEL: &str = "cluster.x-k8s.io/control-plane";
const POOL_LABEL: &str = "cluster.x-k8s.io/pool-name";

/// The conditions that a Cluster takes from its groups of Machines and from its control plane.
pub(super) const GROUP_CONDITIONS: [&str; 4] = ["Available", "RollingOut", "ScalingUp", "ScalingDown"];
const MACHINE_CONDITIONS: [&str; 5] =
    ["Ready", "Available", "UpToDate", "HealthCheckSucceeded", "OwnerRemediated"];

/// A MachineDeployment, MachinePool or MachineSet.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Value")]
pub(crate) struct MachineGroup {
    pub name: String,
    /// The Cluster that its label names.
    pub cluster: Option<String>,
    /// Whether that Cluster is among its owners.
    pub stand_alone: bool,
    pub counters: Counters,
    pub conditions: Conditions,
}

impl From<Value> for MachineGroup {
    fn from(object: Value) -> Self {
        let metadata = &object["metadata"];
        Self {
            name: text(&metadata["name"]).unwrap_or_default(),
            cluster: text(&metadata["labels"][CLUSTER_LABEL]),
            stand_alone: is_stand_alone(metadata),
            counters: Counters::read(&object["spec"]["replicas"], &object["status"]),
            conditions: Conditions::read(&object["status"]["conditions"], &GROUP_CONDITIONS),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Value")]
pub(crate) struct Machine {
    pub name: String,
    /// The Cluster that its label names.
    pub cluster: Option<String>,
    /// Whether that Cluster is among its owners.
    pub stand_alone: bool,
    pub in_control_plane: bool,
    pub in_pool: bool,
    pub created: Option<Timestamp>,
    pub has_node: bool,
    /// The kubelet's version, or failing that the version asked for.
    pub version: Option<String>,
    pub conditions: Conditions,
}

impl Machine {
    pub(crate) fn is_worker(&self) -> bool {
        !self.in_control_plane && !self.in_pool
    }
}

impl From<Value> for Machine {
    fn from(object: Value) -> Self {
        let metadata = &object["metadata"];
        let status = &object["status"];
        Self {
            name: text(&metadata["name"]).unwrap_or_default(),
            cluster: text(&metadata["labels"][CLUSTER_LABEL]),
            stand_alone: is_stand_alone(metadata),
            in_control_plane: metadata["labels"].get(CONTROL_PLANE_LABEL).is_some(),
            in_pool: metadata["labels"].get(POOL_LABEL).is_some(),
            created: timestamp(&metadata["creationTimestamp"]),
            has_node: text(&status["nodeRef"]["name"]).is_some(),
            version: text(&status["nodeInfo"]["kubeletVersion"]).or_else(|| text(&object["spec"]["version"])),
            conditions: Conditions::read(&status["conditions"], &MACHINE_CONDITIONS),
        }
    }
}

/// An owner's uid, version and controller flag are ignored.
fn is_stand_alone(metadata: &Value) -> bool {
    items(&metadata["ownerReferences"]).any(|owner| {
        let group = owner["apiVersion"].as_str().and_then(|version| version.split_once('/'));
        group.is_some_and(|(group, _)| group == GROUP)
            && owner["kind"] == "Cluster"
            && owner["name"] == metadata["labels"][CLUSTER_LABEL]
    })
}
