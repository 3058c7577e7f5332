//! Control plane objects of kinds that the worker has never heard of.

use kubebus_sandbox::{Api, condition, eventually};
use serde_json::{Value, json};

use super::space::{Space, V1BETA2, reported, reporting};
use super::{Rig, delete_crd};

pub const GROUP: &str = "controlplane.example.com";
pub const INTERNAL_ERROR: &str = "Unknown InternalError: Please check controller logs for errors";

/// A kind of control plane, whose CRD takes any fields.
pub struct Kind {
    name: &'static str,
    plural: &'static str,
}

impl Kind {
    pub fn new(name: &'static str, plural: &'static str) -> Self {
        Self { name, plural }
    }

    fn crd_name(&self) -> String {
        format!("{}.{GROUP}", self.plural)
    }

    /// Its version `v1alpha1` has no status, so reading that one by mistake shows.
    pub async fn install(&self, api: &Api, labels: Value) {
        let version = |name, is_v1| {
            let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": is_v1});
            let schema = if is_v1 { schema } else { json!({"type": "object"}) };
            json!({"name": name, "served": true, "storage": is_v1, "schema": {"openAPIV3Schema": schema}, "subresources": {"status": {}}})
        };
        api.install_crd(json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": self.crd_name(), "labels": labels},
            "spec": {
                "group": GROUP,
                "scope": "Namespaced",
                "names": {"kind": self.name, "plural": self.plural},
                "versions": [version("v1alpha1", false), version("v1", true)],
            },
        }))
        .await;
    }

    /// The fields of a Cluster that names [`object`](Self::object).
    pub fn cluster(&self) -> Value {
        json!({"spec": {"controlPlaneRef": {"apiGroup": GROUP, "kind": self.name, "name": "cp"}}})
    }

    pub fn object(&self, status: Value) -> Value {
        let api_version = format!("{GROUP}/v1");
        json!({"apiVersion": api_version, "kind": self.name, "metadata": {"name": "cp"}, "spec": {"replicas": 3}, "status": status})
    }

    async fn set_status(&self, space: &Space<'_>, status: Value) {
        space
            .api
            .patch_status(&format!("{GROUP}/v1"), self.name, &space.key("cp"), json!({"status": status}))
            .await;
    }
}

pub async fn a_kind_is_followed_from_its_arrival_to_its_removal(Rig { api, .. }: &Rig) {
    const MISSING: &str = "False ObjectDoesNotExist: Late does not exist";
    let kind = Kind::new("Late", "lates");
    let space = Space::new(api, "late", kind.cluster()).await;
    space.says("ControlPlaneAvailable", MISSING).await;
    kind.install(api, json!({})).await;
    space.says("ControlPlaneAvailable", INTERNAL_ERROR).await;
    kind.install(api, json!({V1BETA2: "v1"})).await;
    space.says("ControlPlaneAvailable", MISSING).await;

    space
        .create(kind.object(json!({"readyReplicas": 2, "initialization": {"controlPlaneInitialized": true}})))
        .await;
    space.says("ControlPlaneAvailable", "True Available").await;
    space.has("c", "/controlPlane", json!({"desiredReplicas": 3, "readyReplicas": 2})).await;
    kind.set_status(&space, json!({"readyReplicas": null})).await;
    space.has("c", "/controlPlane", json!({"desiredReplicas": 3})).await;

    space.set_status("Cluster", "c", json!({"initialization": {"controlPlaneInitialized": true}})).await;
    delete_crd(api, &kind.crd_name()).await;
    space
        .says(
            "ControlPlaneAvailable",
            "False ObjectDeleted: Late has been deleted while the cluster still exists",
        )
        .await;
    space.says("ControlPlaneInitialized", "True Initialized").await;
    space.has("c", "/controlPlane", json!({})).await;
}

pub async fn the_older_contract_is_read_at_its_highest_version(Rig { api, .. }: &Rig) {
    let kind = Kind::new("Legacy", "legacies");
    kind.install(api, json!({"cluster.x-k8s.io/v1beta1": "v1_v1alpha1"})).await;
    let space = Space::new(api, "legacy", kind.cluster()).await;
    let status = json!({
        "initialized": true,
        "updatedReplicas": 1,
        "unavailableReplicas": 1,
        "conditions": [{"type": "Available", "status": "False", "severity": "Info"}],
        "v1beta2": reporting("Available", "True", "fine"),
    });
    space.create(kind.object(status)).await;
    space
        .has(
            "c",
            "/controlPlane",
            json!({"desiredReplicas": 3, "availableReplicas": 2, "upToDateReplicas": 1}),
        )
        .await;
    space.says("ControlPlaneAvailable", "True Reported: fine").await;
    space.says("ControlPlaneInitialized", "True Initialized").await;
}

pub async fn a_kind_with_an_irregular_plural_is_found(Rig { api, .. }: &Rig) {
    let kind = Kind::new("Nucleus", "nuclei");
    kind.install(api, json!({V1BETA2: "v1"})).await;
    let space = Space::new(api, "irregular", kind.cluster()).await;
    space.create(kind.object(reporting("Available", "True", ""))).await;
    space.says("ControlPlaneAvailable", "True Reported").await;
}

pub async fn bad_conditions_affect_one_cluster(Rig { api, .. }: &Rig) {
    let kind = Kind::new("Sloppy", "sloppies");
    kind.install(api, json!({V1BETA2: "v1"})).await;
    let bystander = Space::new(api, "bystander", kind.cluster()).await;
    let space = Space::new(api, "sloppy", kind.cluster()).await;
    space
        .create(
            kind.object(json!({"replicas": "many", "conditions": [{"type": "Available", "status": "Yes"}]})),
        )
        .await;
    let error = "failed to convert status.conditions from Sloppy to []metav1.Condition: \
                 status for the Available condition must be one of True, False, Unknown";
    space.says("ControlPlaneAvailable", &format!("Unknown InvalidConditionReported: {error}")).await;
    bystander.create(kind.object(reporting("Available", "True", ""))).await;
    bystander.says("ControlPlaneAvailable", "True Reported").await;

    let mut oversized = reported("Available", "False", &"€".repeat(40_000));
    oversized["reason"] = "not a-reason".into();
    kind.set_status(&space, json!({"conditions": [oversized]})).await;
    let cut = async || {
        let cluster = space.cluster("c").await;
        let stored = condition(&cluster, "ControlPlaneAvailable");
        stored["reason"] == "InvalidReasonReported" && stored["message"] == "€".repeat(10_922)
    };
    eventually("the message to be cut", cut).await;

    // Over the 1 MiB that NATS carries by default.
    kind.set_status(&space, reporting("Available", "True", &"x".repeat(1_100_000))).await;
    space.says("ControlPlaneAvailable", INTERNAL_ERROR).await;
    space.has("c", "/controlPlane", json!({"desiredReplicas": 3})).await;
    kind.set_status(&bystander, reporting("Available", "True", "still followed")).await;
    bystander.says("ControlPlaneAvailable", "True Reported: still followed").await;
    kind.set_status(&space, reporting("Available", "True", "")).await;
    space.says("ControlPlaneAvailable", "True Reported").await;
}
