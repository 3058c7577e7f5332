//! The profile of each worker that ships with kubebus.
//!
//! They are here, and not in the workers' own crates, because no service depends on another, and a program
//! that calls `kubebus_writer::run` or `kubebus_watcher::run` relies on getting these.

use kubebus_protocol::{Profile, Rule, profile::Webhook};
use serde_json::{Value, json};

/// Every built-in worker.
pub const BUILT_IN: &[Profile] = &[
    CLUSTER_AGGREGATOR,
    Profile::bulk("hash-checker"),
    LEADER_POOL,
    LEASE_RENEWER,
    // `kubebus manifests publish` runs on nodes, so it gets none of the writer's rights.
    Profile { writes: false, ..Profile::named("manifests") },
    POD_SIMULATOR,
    PPS_RECONCILER,
];

const CLUSTER_AGGREGATOR: Profile = Profile {
    grants: &[Rule::new(&["patch"], "cluster.x-k8s.io", "clusters/status")],
    custom_kinds: &[["cluster.x-k8s.io", "v1beta2", "Cluster"]],
    ..Profile::bulk("cluster-aggregator")
};

const LEADER_POOL: Profile = Profile {
    harm_of_pause: Some("its Leases are not renewed, so every pool will lose its leader"),
    ..Profile::named("leader-pool")
};

const LEASE_RENEWER: Profile = Profile {
    harm_of_pause: Some("its Leases are not renewed, so its nodes will become NotReady"),
    grants: &[
        Rule {
            namespace: "kube-node-lease",
            ..Rule::new(&["get", "create", "update"], "coordination.k8s.io", "leases")
        },
        Rule::new(&["patch"], "", "nodes/status"),
    ],
    ..Profile::bulk("lease-renewer")
};

const POD_SIMULATOR: Profile = Profile {
    grants: &[
        Rule::new(&["patch"], "", "pods/status"),
        Rule::new(&["delete"], "", "pods"),
        Rule::new(&["get"], "", "nodes"),
    ],
    ..Profile::bulk("pod-simulator")
};

const PPS_WEBHOOK_FIX: &str =
    "install the Helm chart's webhooks, or apply services/pps-reconciler/webhooks.yaml";

const PPS_RECONCILER: Profile = Profile {
    // It deletes one PersistentPodState for each workload that stops asking for one.
    delete_limit: 2000,
    grants: &[
        Rule::new(&["get", "create", "patch", "delete"], "apps.kruise.io", "persistentpodstates"),
        Rule::new(&["patch"], "apps.kruise.io", "persistentpodstates/status"),
        Rule::new(&["get"], "apps", "statefulsets"),
    ],
    custom_kinds: &[["apps.kruise.io", "", "PersistentPodState"]],
    webhooks: &[
        Webhook {
            name: "pods.pps.kubebus.io",
            mutating: true,
            judges_pods: true,
            harm_of_absence: "pods are not pinned",
            fix: PPS_WEBHOOK_FIX,
        },
        Webhook {
            name: "persistentpodstates.pps.kubebus.io",
            mutating: false,
            judges_pods: false,
            harm_of_absence: "PersistentPodStates are not validated",
            fix: PPS_WEBHOOK_FIX,
        },
    ],
    // The pod webhook shares this one's listener and certificate.
    admission_probe: Some(persistent_pod_state),
    ..Profile::bulk("pps-reconciler")
};

fn persistent_pod_state() -> Value {
    json!({
        "apiVersion": "apps.kruise.io/v1alpha1",
        "kind": "PersistentPodState",
        "metadata": {"namespace": "default", "generateName": "kubebus-doctor-"},
        "spec": {
            "targetRef": {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "kubebus-doctor"},
            "requiredPersistentTopology": {"nodeTopologyKeys": ["kubernetes.io/hostname"]},
        },
    })
}
