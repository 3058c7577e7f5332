//! The life of a pod that has no containers behind it.

use jiff::Timestamp;
use kubebus_runtime::{Condition, Conditions, Owner};
use serde::Deserialize;
use serde_json::{Value, json};

/// The conditions that a kubelet keeps True on a healthy pod.
const HEALTHY: [&str; 3] = ["Initialized", "ContainersReady", "Ready"];

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
pub(crate) struct Pod {
    metadata: Metadata,
    pub spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    labels: Labels,
    owner_references: Vec<Owner>,
    /// Set once the pod is terminating.
    deletion_grace_period_seconds: Option<i64>,
    finalizers: Vec<String>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
struct Labels {
    #[serde(rename = "app.kubernetes.io/name")]
    application: String,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Spec {
    pub node_name: String,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    readiness_gates: Vec<Gate>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    image: String,
    /// `Always` makes an init container a sidecar.
    restart_policy: String,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
struct Gate {
    condition_type: String,
}

/// The status of a pod or a node.
#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
pub(crate) struct Status {
    phase: String,
    pub conditions: Conditions,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    Start,
    Restore,
    Complete,
    Remove,
    /// The API server marks a pod and then removes it, and a call that is cut off stops in between.
    FinishRemoval,
    /// The pod is one of kubebus's own. To call it Ready would make its Deployment stop a replica that really runs.
    Refuse,
}

impl Pod {
    /// What the pod's kubelet would do next.
    pub fn next_step(&self) -> Option<Step> {
        let of_job = |owner: &Owner| owner.kind == "Job" && owner.api_version.starts_with("batch/");
        match (self.metadata.deletion_grace_period_seconds, self.status.phase.as_str()) {
            _ if self.spec.node_name.is_empty() => None,
            // Only finalizers keep it, and those are for their owners to remove.
            (Some(0), _) if !self.metadata.finalizers.is_empty() => None,
            (Some(0), _) => Some(Step::FinishRemoval),
            (Some(_), _) => Some(Step::Remove),
            (None, "Pending" | "Running") if self.metadata.labels.application == "kubebus" => {
                Some(Step::Refuse)
            }
            (None, "Pending") => Some(Step::Start),
            (None, "Running") if self.metadata.owner_references.iter().any(of_job) => Some(Step::Complete),
            (None, "Running") if HEALTHY.iter().any(|name| !self.status.conditions.is_true(name)) => {
                Some(Step::Restore)
            }
            _ => None,
        }
    }

    pub fn started(&self, now: Timestamp) -> Value {
        let gates = self.spec.readiness_gates.iter().map(|gate| gate.condition_type.as_str());
        let mut status = self.container_statuses(true, now);
        status["phase"] = "Running".into();
        status["startTime"] = json!(now);
        status["conditions"] = self.turn(HEALTHY.into_iter().chain(gates), true, now);
        json!({"status": status})
    }

    pub fn restored(&self, now: Timestamp) -> Value {
        json!({"status": {"conditions": self.turn(HEALTHY, true, now)}})
    }

    /// The patch that makes the pod unready, if it is Ready.
    pub fn withdrawn(&self, now: Timestamp) -> Option<Value> {
        let patch = || json!({"status": {"conditions": self.turn(["ContainersReady", "Ready"], false, now)}});
        self.status.conditions.is_true("Ready").then(patch)
    }

    pub fn completed(&self, now: Timestamp) -> Value {
        let mut status = self.container_statuses(false, now);
        status["phase"] = "Succeeded".into();
        status["conditions"] = self.turn(["ContainersReady", "Ready"], false, now);
        json!({"status": status})
    }

    /// Those of the named conditions that must change. A strategic patch leaves the rest, and their times.
    fn turn<'a>(&self, names: impl IntoIterator<Item = &'a str>, to: bool, now: Timestamp) -> Value {
        let wanted = names.into_iter().map(|name| Condition::new(name, to, ""));
        json!(self.status.conditions.transitions(wanted, now))
    }

    fn container_statuses(&self, running: bool, now: Timestamp) -> Value {
        let status = |container: &Container, runs: bool| {
            let state = match runs {
                true => json!({"running": {"startedAt": now}}),
                false => json!({"terminated": {"exitCode": 0, "reason": "Completed", "finishedAt": now}}),
            };
            json!({"name": container.name, "image": container.image, "ready": running, "started": runs, "state": state})
        };
        let main = self.spec.containers.iter().map(|container| status(container, running));
        let is_sidecar = |init: &Container| init.restart_policy == "Always";
        let init = self.spec.init_containers.iter().map(|init| status(init, running && is_sidecar(init)));
        json!({"containerStatuses": main.collect::<Value>(), "initContainerStatuses": init.collect::<Value>()})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(metadata: Value, phase: &str, ready: &str) -> Pod {
        let conditions =
            HEALTHY.map(|name| json!({"type": name, "status": if name == "Ready" { ready } else { "True" }}));
        let status = json!({"phase": phase, "conditions": conditions});
        serde_json::from_value(json!({"metadata": metadata, "spec": {"nodeName": "n"}, "status": status}))
            .unwrap()
    }

    #[test]
    fn each_state_has_one_next_step_and_a_settled_pod_has_none() {
        let owner = |api_version| json!({"ownerReferences": [{"apiVersion": api_version, "kind": "Job"}]});
        let ours = json!({"app.kubernetes.io/name": "kubebus"});
        for (metadata, phase, ready, step) in [
            (json!({"labels": ours}), "Pending", "False", Some(Step::Refuse)),
            (json!({"labels": ours}), "Running", "False", Some(Step::Refuse)),
            (
                json!({"labels": ours, "deletionGracePeriodSeconds": 30}),
                "Pending",
                "False",
                Some(Step::Remove),
            ),
            (json!({}), "Pending", "False", Some(Step::Start)),
            (json!({}), "Running", "True", None),
            (json!({}), "Running", "False", Some(Step::Restore)),
            (json!({}), "Failed", "False", None),
            (owner("batch/v1"), "Running", "True", Some(Step::Complete)),
            (owner("batch/v1"), "Succeeded", "False", None),
            (owner("example.com/v1"), "Running", "True", None),
            (json!({"deletionGracePeriodSeconds": 30}), "Pending", "False", Some(Step::Remove)),
            (json!({"deletionGracePeriodSeconds": 0, "finalizers": ["a/b"]}), "Running", "False", None),
            (json!({"deletionGracePeriodSeconds": 0}), "Running", "False", Some(Step::FinishRemoval)),
        ] {
            assert_eq!(pod(metadata.clone(), phase, ready).next_step(), step, "{metadata} {phase} {ready}");
        }
    }

    #[test]
    fn readiness_is_withdrawn_once() {
        let withdrawn = |ready| pod(json!({}), "Running", ready).withdrawn(Timestamp::UNIX_EPOCH);
        assert_eq!(withdrawn("True").unwrap()["status"]["conditions"][1]["status"], "False");
        assert_eq!(withdrawn("False"), None);
    }

    #[test]
    fn a_pod_with_no_node_is_left_to_the_scheduler() {
        let unscheduled = Pod { spec: Spec::default(), ..pod(json!({}), "Pending", "False") };
        assert_eq!(unscheduled.next_step(), None);
    }

    #[test]
    fn restoring_touches_only_the_conditions_that_change() {
        let ready = json!({
            "type": "Ready", "status": "True", "lastTransitionTime": "1970-01-01T00:00:00Z", "reason": "", "message": "",
        });
        let patch = pod(json!({}), "Running", "False").restored(Timestamp::UNIX_EPOCH);
        assert_eq!(patch, json!({"status": {"conditions": [ready]}}));
    }
}
