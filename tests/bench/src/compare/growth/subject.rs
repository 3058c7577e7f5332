//! Each service's objects, and a change that makes it write.

use std::ops::Range;
use std::time::Duration;

use futures::{StreamExt, stream};
use kubebus_sandbox::{Api, Sandbox, Service, eventually, eventually_eq, is_ready, simulated_node};
use serde_json::{Value, json};

use crate::clusters::{self, V1BETA2};
use crate::compare::pods::pod;
use crate::compare::stage::{passed, passes, pipeline};

const CHANGES: usize = 50;
const PPS: &str = "apps.kruise.io/v1alpha1";
const QUIET: Duration = Duration::from_millis(200);
const RENEWING: Duration = Duration::from_secs(6);

#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    Watcher,
    PodSimulator,
    LeaseRenewer,
    HashChecker,
    ClusterAggregator,
    PpsReconciler,
    LeaderPool,
}

use Subject::*;

impl Subject {
    pub const ALL: [Self; 7] =
        [Watcher, PodSimulator, LeaseRenewer, HashChecker, ClusterAggregator, PpsReconciler, LeaderPool];

    pub fn service(self) -> &'static str {
        match self {
            Watcher => "watcher",
            PodSimulator => "pod-simulator",
            LeaseRenewer => "lease-renewer",
            HashChecker => "hash-checker",
            ClusterAggregator => "cluster-aggregator",
            PpsReconciler => "pps-reconciler",
            LeaderPool => "leader-pool",
        }
    }

    /// How many at the smaller size, and of what.
    pub fn objects(self) -> (usize, &'static str) {
        match self {
            Watcher | PodSimulator => (200, "pods"),
            LeaseRenewer | HashChecker => (200, "nodes"),
            ClusterAggregator => (200, "Clusters"),
            PpsReconciler => (200, "StatefulSets"),
            LeaderPool => (20, "pools"),
        }
    }

    /// The measured service, and the others that it needs.
    pub async fn start(self, sandbox: &Sandbox) -> (Service, Vec<Service>) {
        sandbox.kubebus(["crds", "--install"]).output().await.success();
        let mut others = pipeline(sandbox).await;
        if matches!(self, Watcher | PodSimulator | PpsReconciler) {
            sandbox.api().create_nodes("node", 1).await;
        }
        if matches!(self, Watcher | PpsReconciler) {
            others.push(sandbox.kubebus(["pod-simulator"]).start().await);
        }
        if self == HashChecker {
            let dir = sandbox.dir().join("manifests");
            std::fs::create_dir(&dir).expect("make the directory");
            std::fs::write(dir.join("agent.yaml"), crate::mirrors::manifest("agent:1"))
                .expect("write the manifest");
            let publish = sandbox.kubebus(["manifests", "publish", "--node-selector=type=kwok", "--dir"]);
            others.push(publish.arg(dir).start().await);
        }
        // Leases of a day keep renewals out of the cost of a change.
        let launch = sandbox.kubebus([self.service()]).env("KUBEBUS_NODE_LEASE_DURATION_SECONDS", "86400");
        (if self == Watcher { others.remove(0) } else { launch.start().await }, others)
    }

    /// Adds objects, and waits for the writes that they call for. Gives the processes that are objects.
    pub async fn add(self, sandbox: &Sandbox, numbers: Range<usize>) -> Vec<Service> {
        let api = sandbox.api();
        if self == LeaderPool {
            let lead = async |number| {
                let candidate = sandbox
                    .kubebus(["lead", &format!("pool-{number}"), "--timeout=15s", "--", "sleep", "1d"])
                    .spawn();
                candidate.logged("leading ").await;
                candidate
            };
            return stream::iter(numbers).map(lead).buffered(64).collect().await;
        }
        stream::iter(numbers.clone()).for_each_concurrent(16, |number| self.create(api, number)).await;
        let (api_version, kind, done): (_, _, fn(&Value) -> bool) = match self {
            Watcher | PodSimulator => ("v1", "Pod", is_ready),
            LeaseRenewer => ("v1", "Node", is_ready),
            HashChecker => ("v1", "Pod", |_| true),
            ClusterAggregator => (V1BETA2, "Cluster", |it| it["status"]["workers"]["desiredReplicas"] == 1),
            PpsReconciler | LeaderPool => (PPS, "PersistentPodState", |it| {
                it["status"]["podStates"].as_object().is_some_and(|records| !records.is_empty())
            }),
        };
        let count = async || api.list(api_version, kind, "").await.into_iter().filter(done).count();
        eventually_eq("objects that were written", numbers.end, count).await;
        Vec::new()
    }

    async fn create(self, api: &Api, number: usize) {
        match self {
            Watcher | PodSimulator => _ = api.create(pod(number)).await,
            LeaseRenewer | HashChecker => _ = api.create(simulated_node(&format!("node-{number}"))).await,
            ClusterAggregator => clusters::create(api, number, 0).await,
            PpsReconciler => stateful_set(api, &format!("set-{number}")).await,
            LeaderPool => {}
        }
    }

    pub async fn caught_up(self, service: &Service, count: usize) {
        match self {
            Watcher => drop(service.logged("feed Pod is live").await),
            LeaderPool => {
                service.ready().await;
                eventually("a renewal for each pool", async || renewals(service).await >= count as f64).await;
            }
            _ => {
                passed(service, count).await;
                // A start can have more passes than objects. Those must not be counted as the cost of changes.
                let mut seen = 0.0;
                while seen < passes(service).await {
                    seen = passes(service).await;
                    tokio::time::sleep(QUIET).await;
                }
                eprintln!("  {seen} passes to start over {count}");
            }
        }
    }

    /// Makes changes one at a time, and says how many. Those of a pool are its candidate's renewals.
    pub async fn change(self, sandbox: &Sandbox, service: &Service, count: usize, run: usize) -> f64 {
        if self == LeaderPool {
            let before = renewals(service).await;
            tokio::time::sleep(RENEWING).await;
            return renewals(service).await - before;
        }
        for turn in run * CHANGES..(run + 1) * CHANGES {
            self.change_one(sandbox.api(), count - 1 - turn % count, turn + 1).await;
        }
        CHANGES as f64
    }

    async fn change_one(self, api: &Api, number: usize, value: usize) {
        let unready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
        match self {
            Watcher | PodSimulator | LeaseRenewer => {
                let (kind, prefix) =
                    if self == LeaseRenewer { ("Node", "node") } else { ("Pod", "default/pod") };
                let key = format!("{prefix}-{number}");
                api.patch_status("v1", kind, &key, unready).await;
                eventually("a repair", async || api.get("v1", kind, &key).await.filter(is_ready)).await;
            }
            HashChecker => {
                let key = format!("default/agent-node-{number}");
                assert!(api.delete_now("v1", "Pod", &key).await);
                eventually("a new mirror pod", async || api.get("v1", "Pod", &key).await).await;
            }
            ClusterAggregator => {
                let (key, patch) =
                    (format!("default/c{number}"), json!({"status": {"availableReplicas": value}}));
                api.patch_status(V1BETA2, "MachineDeployment", &key, patch).await;
                let shown =
                    async || api.field(V1BETA2, "Cluster", &key, "/status/workers/availableReplicas").await;
                eventually_eq("the status", value, shown).await;
            }
            PpsReconciler => {
                let (key, value) = (format!("default/set-{number}"), value.to_string());
                api.patch(
                    "v1",
                    "Pod",
                    &format!("{key}-0"),
                    json!({"metadata": {"annotations": {"note": value}}}),
                )
                .await;
                let pointer = format!("/status/podStates/set-{number}-0/annotations/note");
                eventually_eq("the record", value, async || {
                    api.field(PPS, "PersistentPodState", &key, &pointer).await
                })
                .await;
            }
            LeaderPool => {}
        }
    }
}

async fn renewals(leader_pool: &Service) -> f64 {
    leader_pool.metrics().await.sum("kubebus_pool_lease_calls_total", &[("action", "renew")])
}

/// With its one pod, since no controller manager runs.
async fn stateful_set(api: &Api, name: &str) {
    let (labels, containers) = (json!({"set": name}), json!([{"name": "main", "image": "none"}]));
    let annotations = json!({
        "kruise.io/auto-generate-persistent-pod-state": "true",
        "kruise.io/required-persistent-topology": "kubernetes.io/hostname",
        "kruise.io/persistent-pod-annotations": "note",
    });
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": containers}});
    let (metadata, spec) = (
        json!({"name": name, "annotations": annotations}),
        json!({"selector": {"matchLabels": labels}, "template": template}),
    );
    let set = api
        .create(json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": metadata, "spec": spec}))
        .await;
    let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": name, "uid": set["metadata"]["uid"], "controller": true});
    let metadata = json!({"name": format!("{name}-0"), "labels": labels, "ownerReferences": [owner]});
    let spec = json!({"nodeName": "node-0", "containers": containers});
    api.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})).await;
}
