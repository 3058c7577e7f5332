//! The life of a pod that has no containers behind it.

use jiff::{SignedDuration, Timestamp};
use kubebus_runtime::{Condition, Conditions, Owner};
use serde::Deserialize;

use crate::delays::Delays;

/// The exit code of a process that SIGTERM ends.
const TERMINATED: u8 = 143;

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
pub(crate) struct Pod {
    metadata: Metadata,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    labels: Labels,
    annotations: Delays,
    owner_references: Vec<Owner>,
    creation_timestamp: Option<Timestamp>,
    /// When its grace period ends.
    deletion_timestamp: Option<Timestamp>,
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
    pub host_network: bool,
    pub containers: Vec<Container>,
    pub init_containers: Vec<Container>,
    pub readiness_gates: Vec<Gate>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Container {
    pub name: String,
    pub image: String,
    /// `Always` makes an init container a sidecar.
    pub restart_policy: String,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Gate {
    pub condition_type: String,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Status {
    phase: String,
    #[serde(rename = "podIP")]
    pod_ip: String,
    pub start_time: Option<Timestamp>,
    pub conditions: Conditions,
    container_statuses: Vec<Health>,
    init_container_statuses: Vec<Health>,
}

/// What a container's status comes down to.
#[derive(Deserialize, PartialEq)]
#[serde(from = "ContainerStatus")]
enum Health {
    Ready,
    Unready,
    Failed,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    ready: bool,
    state: State,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct State {
    waiting: Option<Halted>,
    terminated: Option<Halted>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Halted {
    reason: String,
    exit_code: i32,
}

impl From<ContainerStatus> for Health {
    fn from(ContainerStatus { ready, state }: ContainerStatus) -> Self {
        match (state.waiting, state.terminated) {
            (Some(waiting), _)
                if !matches!(&*waiting.reason, "" | "ContainerCreating" | "PodInitializing") =>
            {
                Self::Failed
            }
            (_, Some(terminated)) if terminated.exit_code != 0 => Self::Failed,
            (None, None) if ready => Self::Ready,
            _ => Self::Unready,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Step {
    Start,
    Restore,
    Withdraw,
    Complete,
    /// Finalizers will keep the pod, and their owners wait for its last phase.
    Stop {
        exit_code: u8,
    },
    Remove,
    /// The API server marks a pod and then removes it, and a call that is cut off stops in between.
    FinishRemoval,
    /// The pod is one of kubebus's own. To call it Ready would make its Deployment stop a replica that really runs.
    Refuse,
}

impl Pod {
    /// What the pod's kubelet would do next, and from when on.
    pub fn next_step(&self, uid: &str) -> Option<(Step, Timestamp)> {
        let Self { metadata, status, .. } = self;
        let is_held = !metadata.finalizers.is_empty();
        let of_job = metadata.owner_references.iter().any(|owner| owner.kind == "Job");
        let differs = |to| {
            self.readiness()
                .into_iter()
                .any(|(name, wanted)| wanted == to && status.conditions.is_true(name) != to)
        };
        let step = match (metadata.deletion_grace_period_seconds, status.phase.as_str()) {
            _ if self.spec.node_name.is_empty() => return None,
            // Work that was cut short must not count as done.
            (Some(_), "Running") if is_held && !of_job && !self.has_failed() => Step::Stop { exit_code: 0 },
            (Some(_), "Pending" | "Running") if is_held => Step::Stop { exit_code: TERMINATED },
            // Only finalizers keep it, and those are for their owners to remove.
            (Some(0), _) if is_held => return None,
            (Some(0), _) => Step::FinishRemoval,
            (Some(_), _) => Step::Remove,
            (None, "Pending" | "Running") if self.is_kubebus() => Step::Refuse,
            (None, "Pending") if !self.has_failed() => Step::Start,
            (None, "Running") if differs(false) => Step::Withdraw,
            (None, "Succeeded" | "Failed") if status.conditions.is_true("Ready") => Step::Withdraw,
            (None, "Running") if differs(true) => Step::Restore,
            (None, "Running") if of_job && !self.has_failed() => Step::Complete,
            _ => return None,
        };
        Some((step, self.due(step, uid).unwrap_or(Timestamp::MIN)))
    }

    /// When a step's delay ends, if it has one. It is counted from times in the pod, so a restart does not prolong it.
    fn due(&self, step: Step, uid: &str) -> Option<Timestamp> {
        let Self { metadata, status, .. } = self;
        let delay = |stage| metadata.annotations.of(stage, uid);
        let (since, delay) = match step {
            Step::Start => {
                let scheduled = status.conditions.get("PodScheduled").and_then(|it| it.last_transition_time);
                let stages =
                    ["pod-create", "pod-ready", "pod-init-container-running", "pod-init-container-completed"];
                let stages =
                    stages.into_iter().take(if self.spec.init_containers.is_empty() { 2 } else { 4 });
                (scheduled.or(metadata.creation_timestamp)?, stages.map(delay).sum())
            }
            Step::Complete => (status.start_time?, delay("pod-complete")),
            Step::Stop { .. } | Step::Remove => {
                let grace = SignedDuration::from_secs(metadata.deletion_grace_period_seconds?);
                (metadata.deletion_timestamp?.checked_sub(grace).ok()?, delay("pod-delete").min(grace))
            }
            _ => return None,
        };
        // With no delay, clocks that differ must not make one.
        since.checked_add(delay).ok().filter(|_| delay.is_positive())
    }

    /// The conditions that a kubelet keeps on a pod that has started, and whether each holds.
    pub fn readiness(&self) -> [(&'static str, bool); 3] {
        let containers = !self.has_failed()
            && !self.has_finished()
            && self.status.container_statuses.iter().all(|it| *it == Health::Ready);
        [
            ("Initialized", true),
            ("ContainersReady", containers),
            ("Ready", containers && self.gates_are_open()),
        ]
    }

    pub fn gates_are_open(&self) -> bool {
        let mut gates = self.spec.readiness_gates.iter();
        gates.all(|gate| self.status.conditions.get(&gate.condition_type).is_none_or(Condition::is_true))
    }

    fn has_failed(&self) -> bool {
        self.status
            .container_statuses
            .iter()
            .chain(&self.status.init_container_statuses)
            .any(|it| *it == Health::Failed)
    }

    fn is_kubebus(&self) -> bool {
        self.metadata.labels.application == "kubebus"
    }

    pub fn is_pending(&self) -> bool {
        self.status.phase == "Pending"
    }

    pub fn has_finished(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    pub fn delays(&self) -> &Delays {
        &self.metadata.annotations
    }

    pub fn needs_ip(&self) -> bool {
        (self.is_pending() || self.status.phase == "Running")
            && self.metadata.deletion_grace_period_seconds.is_none()
            && !(self.spec.node_name.is_empty() || self.spec.host_network || self.is_kubebus())
    }

    /// The address that no other pod may have.
    pub fn held_ip(&self) -> Option<&str> {
        Some(self.status.pod_ip.as_str()).filter(|ip| !ip.is_empty() && !self.spec.host_network)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// `status` replaces fields of a healthy one.
    pub fn pod(metadata: Value, phase: &str, ready: &str, status: Value) -> Pod {
        let conditions = [("Initialized", "True"), ("ContainersReady", "True"), ("Ready", ready)];
        let conditions = conditions.map(|(name, status)| json!({"type": name, "status": status}));
        let mut whole =
            json!({"phase": phase, "conditions": conditions, "startTime": "1970-01-01T00:01:00Z"});
        whole.as_object_mut().unwrap().extend(status.as_object().cloned().unwrap_or_default());
        let spec = json!({"nodeName": "n", "containers": [{"name": "c"}], "readinessGates": [{"conditionType": "gate"}]});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": whole})).unwrap()
    }

    fn step(pod: &Pod) -> Option<Step> {
        pod.next_step("u").map(|(step, _)| step)
    }

    fn owner(api_version: &str, kind: &str) -> Value {
        json!({"ownerReferences": [{"apiVersion": api_version, "kind": kind}]})
    }

    #[test]
    fn each_state_has_one_next_step_and_a_settled_pod_has_none() {
        let ours = json!({"app.kubernetes.io/name": "kubebus"});
        let held = json!({"deletionGracePeriodSeconds": 0, "finalizers": ["a/b"]});
        let mut held_by_job = held.clone();
        held_by_job["ownerReferences"] = json!([{"kind": "Job"}]);
        for (metadata, phase, ready, expected) in [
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
            (json!({}), "Failed", "True", Some(Step::Withdraw)),
            (owner("batch/v1", "Job"), "Running", "True", Some(Step::Complete)),
            (owner("batch/v1", "Job"), "Succeeded", "False", None),
            (owner("batch.volcano.sh/v1alpha1", "Job"), "Running", "True", Some(Step::Complete)),
            (owner("apps/v1", "ReplicaSet"), "Running", "True", None),
            (json!({"deletionGracePeriodSeconds": 30}), "Pending", "False", Some(Step::Remove)),
            (held.clone(), "Running", "True", Some(Step::Stop { exit_code: 0 })),
            (held_by_job, "Running", "True", Some(Step::Stop { exit_code: TERMINATED })),
            (held, "Succeeded", "False", None),
            (json!({"deletionGracePeriodSeconds": 0}), "Running", "False", Some(Step::FinishRemoval)),
        ] {
            assert_eq!(
                step(&pod(metadata.clone(), phase, ready, Value::Null)),
                expected,
                "{metadata} {phase} {ready}"
            );
        }
    }

    #[test]
    fn a_failure_makes_a_pod_unready_and_keeps_it_so() {
        let conditions = |containers, gate| {
            let all = [
                ("Initialized", "True"),
                ("ContainersReady", containers),
                ("Ready", "False"),
                ("gate", gate),
            ];
            json!(all.map(|(name, status)| json!({"type": name, "status": status})))
        };
        let crashed = json!([{"ready": false, "state": {"waiting": {"reason": "CrashLoopBackOff"}}}]);
        let with = |metadata, phase, status| step(&pod(metadata, phase, "True", status));
        assert_eq!(with(json!({}), "Running", json!({"containerStatuses": crashed})), Some(Step::Withdraw));
        assert_eq!(with(json!({}), "Pending", json!({"initContainerStatuses": crashed})), None);
        let unready = json!({"containerStatuses": crashed, "conditions": conditions("False", "True")});
        assert_eq!(with(owner("batch/v1", "Job"), "Running", unready), None);
        assert_eq!(with(json!({}), "Running", json!({"conditions": conditions("True", "False")})), None);
        assert_eq!(
            with(json!({}), "Running", json!({"conditions": conditions("True", "True")})),
            Some(Step::Restore)
        );
    }

    #[test]
    fn each_delay_counts_from_a_time_in_the_pod() {
        let due = |mut metadata: Value, phase| {
            let stages = [
                ("create", "1s"),
                ("ready", "2s"),
                ("init-container-running", "4s"),
                ("complete", "60s"),
                ("delete", "10s"),
            ];
            metadata["annotations"] = stages
                .into_iter()
                .map(|(stage, time)| (format!("pod-{stage}.stage.kwok.x-k8s.io/delay"), time))
                .collect();
            pod(metadata, phase, "True", Value::Null).next_step("u").unwrap().1.as_second()
        };
        let deleted =
            |grace| json!({"deletionGracePeriodSeconds": grace, "deletionTimestamp": "1970-01-01T00:01:40Z"});
        assert_eq!(due(json!({"creationTimestamp": "1970-01-01T00:00:10Z"}), "Pending"), 13);
        assert_eq!(due(owner("batch/v1", "Job"), "Running"), 120);
        assert_eq!([due(deleted(30), "Running"), due(deleted(5), "Running")], [80, 100]);
    }

    #[test]
    fn a_pod_with_no_node_is_left_to_the_scheduler() {
        let unscheduled = Pod { spec: Spec::default(), ..pod(json!({}), "Pending", "False", Value::Null) };
        assert_eq!((step(&unscheduled), unscheduled.needs_ip()), (None, false));
    }
}
