//! Tests of the decision, on objects written as the API server would serve them.

mod available;
mod beside;
mod control_plane;
mod counters;
mod properties;
mod rollups;
mod writing;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{Concessions, Decision, Descendants, Inputs, Lookup, Release, decide};
use crate::contract::Contract;
use crate::objects::{Cluster, ClusterClass, ControlPlane, Machine, MachineGroup};

const LONG_AGO: &str = "2025-01-01T00:00:00Z";
const NOW: &str = "2026-01-01T00:00:00Z";
const INTERNAL_ERROR: &str = "Unknown InternalError: Please check controller logs for errors";

/// A Cluster named `c`, and what is below it. The control plane's kind is `Plane`.
#[derive(Clone, Debug)]
struct World {
    cluster: Value,
    objects: Vec<Value>,
    contract: Contract,
    /// What the control plane's lookup gives if there is no `Plane`.
    no_plane: Lookup<'static>,
    descendants_forbidden: bool,
    beside_upstream: bool,
    release: Release,
    now: Timestamp,
}

impl World {
    fn new(objects: impl IntoIterator<Item = Value>) -> Self {
        Self {
            cluster: json!({"metadata": {"name": "c", "namespace": "n", "generation": 1}, "spec": {}, "status": {}}),
            objects: objects.into_iter().collect(),
            contract: Contract::V1Beta2,
            no_plane: Lookup::Missing,
            descendants_forbidden: false,
            beside_upstream: false,
            release: Release::Since14,
            now: NOW.parse().unwrap(),
        }
    }

    /// Merges `patch` into the Cluster.
    fn with(mut self, patch: Value) -> Self {
        json_patch::merge(&mut self.cluster, &patch);
        self
    }

    fn with_plane_ref(self) -> Self {
        self.with(json!({"spec": {"controlPlaneRef": {"apiGroup": "x.io", "kind": "Plane", "name": "cp"}}}))
    }

    fn with_topology(self) -> Self {
        self.with(json!({"spec": {"topology": {"classRef": {"name": "class"}, "version": "v1.34.0"}}}))
    }

    fn deleting(self) -> Self {
        self.with(json!({"metadata": {"deletionTimestamp": NOW}}))
    }

    fn beside_upstream(self) -> Self {
        Self { beside_upstream: true, ..self }
    }

    fn after(self, millis: i64) -> Self {
        Self { now: self.now + SignedDuration::from_millis(millis), ..self }
    }

    fn holding(self, objects: impl IntoIterator<Item = Value>) -> Self {
        Self { objects: objects.into_iter().collect(), ..self }
    }

    fn all<T: From<Value>>(&self, kind: &str) -> Vec<T> {
        self.objects.iter().filter(|object| object["kind"] == kind).cloned().map(T::from).collect()
    }

    fn decide(&self) -> Decision {
        self.decide_with(&mut Concessions::default())
    }

    fn decide_with(&self, concessions: &mut Concessions) -> Decision {
        let [deployments, pools, sets] =
            ["MachineDeployment", "MachinePool", "MachineSet"].map(|kind| self.all::<MachineGroup>(kind));
        let machines = self.all::<Machine>("Machine");
        let descendants = Descendants {
            deployments: deployments.iter().collect(),
            pools: pools.iter().collect(),
            sets: sets.iter().collect(),
            machines: machines.iter().collect(),
        };
        let planes = self.all::<ControlPlane>("Plane");
        decide(
            &Inputs {
                cluster: &Cluster::from(self.cluster.clone()),
                descendants: (!self.descendants_forbidden).then_some(descendants),
                control_plane: planes
                    .first()
                    .map_or(self.no_plane, |plane| Lookup::Found(plane, self.contract)),
                class: self.all::<ClusterClass>("ClusterClass").first(),
                beside_upstream: self.beside_upstream,
                release: self.release,
                now: self.now,
            },
            concessions,
        )
    }

    /// Writes what is decided, and checks that a second pass would write nothing.
    fn settled(mut self) -> Self {
        if let Some(patch) = self.decide().patch {
            json_patch::merge(&mut self.cluster["status"], &patch.status);
        }
        assert_eq!(self.decide().patch, None, "a second pass writes");
        self
    }

    fn status(&self) -> &Value {
        &self.cluster["status"]
    }

    fn entry(&self, name: &str) -> &Value {
        let mut list = self.status()["conditions"].as_array().into_iter().flatten();
        list.find(|entry| entry["type"] == name).unwrap_or(&Value::Null)
    }

    /// The condition once settled, as `status reason: message`.
    fn says(&self, name: &str) -> String {
        let world = self.clone().settled();
        match ["status", "reason", "message"].map(|field| world.entry(name)[field].as_str()) {
            [Some(status), Some(reason), Some("")] => format!("{status} {reason}"),
            [Some(status), Some(reason), Some(message)] => format!("{status} {reason}: {message}"),
            _ => "absent".to_owned(),
        }
    }
}

/// Builds up an object.
trait Object: Sized {
    fn and(self, patch: Value) -> Value;

    fn reporting(self, conditions: impl IntoIterator<Item = Value>) -> Value {
        self.and(json!({"status": {"conditions": conditions.into_iter().collect::<Value>()}}))
    }

    /// Adds a label of Cluster API's with an empty value.
    fn labelled(self, key: &str) -> Value {
        self.and(json!({"metadata": {"labels": {format!("cluster.x-k8s.io/{key}"): ""}}}))
    }

    fn owned_by(self, api_version: &str, kind: &str, name: &str) -> Value {
        self.and(json!({"metadata": {"ownerReferences": [{"apiVersion": api_version, "kind": kind, "name": name}]}}))
    }

    fn stand_alone(self) -> Value {
        self.owned_by("cluster.x-k8s.io/v1beta1", "Cluster", "c")
    }
}

impl Object for Value {
    fn and(mut self, patch: Value) -> Value {
        json_patch::merge(&mut self, &patch);
        self
    }
}

fn object(kind: &str, name: &str) -> Value {
    let labels = json!({"cluster.x-k8s.io/cluster-name": "c"});
    json!({"kind": kind, "metadata": {"name": name, "labels": labels, "creationTimestamp": LONG_AGO}})
}

fn plane() -> Value {
    object("Plane", "cp")
}

fn condition(name: &str, status: &str, message: &str) -> Value {
    json!({"type": name, "status": status, "reason": "Reported", "message": message, "lastTransitionTime": LONG_AGO})
}

/// An object with one condition.
fn reporter(kind: &str, name: &str, [condition_type, status, message]: [&str; 3]) -> Value {
    object(kind, name).reporting([condition(condition_type, status, message)])
}
