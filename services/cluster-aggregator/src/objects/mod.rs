//! The parts of Cluster API's objects that a Cluster's status depends on.
//!
//! Decoding never fails: a field of the wrong type reads as absent. An object that could not be decoded would
//! have no known Cluster, so it would stall every Cluster and not just its own.

mod cluster;
mod condition;
mod control_plane;
mod descendants;
pub(crate) mod time;

use jiff::Timestamp;
use serde_json::Value;

pub(crate) use cluster::{Cluster, ClusterClass, ControlPlaneRef, Gate};
pub(crate) use condition::{Condition, Conditions, Polarity, Status};
pub(crate) use control_plane::ControlPlane;
pub(crate) use descendants::{Machine, MachineGroup};

/// The API group of Cluster API's own kinds.
pub(crate) const GROUP: &str = "cluster.x-k8s.io";
pub(crate) const VERSION: &str = "v1beta2";

/// How many replicas run one Kubernetes version. No count reads as 0.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct VersionCount {
    pub version: String,
    pub replicas: i32,
}

/// A block of replica counters. Each is absent until something contributes to it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Counters {
    pub desired: Option<i32>,
    pub replicas: Option<i32>,
    pub ready: Option<i32>,
    pub available: Option<i32>,
    pub up_to_date: Option<i32>,
    pub versions: Vec<VersionCount>,
}

impl Counters {
    /// Reads a status block. Kinds differ only in where they keep the desired count.
    fn read(desired: &Value, block: &Value) -> Self {
        let versions = items(&block["versions"]).filter_map(|entry| {
            let replicas = count(&entry["replicas"]).unwrap_or(0);
            Some(VersionCount { version: text(&entry["version"])?, replicas })
        });
        Self {
            desired: count(desired),
            replicas: count(&block["replicas"]),
            ready: count(&block["readyReplicas"]),
            available: count(&block["availableReplicas"]),
            up_to_date: count(&block["upToDateReplicas"]),
            versions: versions.collect(),
        }
    }
}

/// A string that is not empty. Go's types cannot tell an empty string from an absent one.
fn text(value: &Value) -> Option<String> {
    value.as_str().filter(|text| !text.is_empty()).map(str::to_owned)
}

fn count(value: &Value) -> Option<i32> {
    value.as_i64()?.try_into().ok()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn timestamp(value: &Value) -> Option<Timestamp> {
    time::parse(value.as_str()?).ok().flatten()
}
