//! What becomes of a Cluster when its inputs, or the worker, go away.

use std::time::Duration;

use futures::future::join_all;
use kubebus_sandbox::{Api, Service, consistently, eventually};
use serde_json::{Value, json};

use super::changes::A_WHILE;
use super::control_planes::{GROUP, INTERNAL_ERROR, Kind};
use super::space::{Space, V1BETA2, reporting};
use super::{Rig, delete_crd, replica, status_writes};
use crate::harness::Suite;

pub fn register(suite: &mut Suite) {
    suite.test(a_kind_that_is_unsynced_or_forbidden_zeroes_nothing);
}

pub async fn a_kind_that_is_not_installed_has_no_objects(Rig { api, .. }: &mut Rig) {
    let space = Space::new(api, "no-pools", json!({})).await;
    let had_pools = Space::new(api, "had-pools", json!({})).await;
    had_pools.add("MachinePool", "mp", json!({"spec": {"replicas": 2}, "status": {"replicas": 1}})).await;
    had_pools.has("c", "/workers", json!({"desiredReplicas": 2, "replicas": 1})).await;
    delete_crd(api, "machinepools.cluster.x-k8s.io").await;
    had_pools.has("c", "/workers", json!({})).await;
    space.add("MachineDeployment", "md", json!({"spec": {"replicas": 2}})).await;
    space.has("c", "/workers", json!({"desiredReplicas": 2})).await;
}

pub async fn a_restart_writes_nothing(Rig { api, replicas, .. }: &mut Rig) {
    let space = Space::new(api, "restart", json!({})).await;
    space.add("MachineDeployment", "md", json!({"spec": {"replicas": 2}})).await;
    space.has("c", "/workers", json!({"desiredReplicas": 2})).await;
    let before = eventually("every Cluster to come to rest", async || {
        let writes = status_writes(api).await;
        tokio::time::sleep(A_WHILE).await;
        (status_writes(api).await == writes).then_some(writes)
    })
    .await;

    let clusters = api.list(V1BETA2, "Cluster", "").await.len() as f64;
    replicas.iter_mut().for_each(Service::restart);
    join_all(replicas.iter().map(Service::ready)).await;
    eventually("as many passes as there are Clusters", async || {
        let pages = join_all(replicas.iter().map(Service::metrics)).await;
        let passes = pages.iter().map(|page| page.sum("kubebus_reconciles_total", &[("outcome", "done")]));
        passes.sum::<f64>() >= clusters
    })
    .await;
    consistently("no write", A_WHILE, async || status_writes(api).await == before).await;
}

/// Lets the user `watcher` read everything outside Cluster API, and these resources.
async fn allow_watcher(api: &Api, resources: &[&str]) {
    let verbs = ["get", "list", "watch"];
    let rbac = |kind, mut object: Value| {
        let head = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": kind, "metadata": {"name": "watcher"}});
        json_patch::merge(&mut object, &head);
        api.apply(object)
    };
    let rules = json!([
        {"apiGroups": ["", "apiextensions.k8s.io"], "resources": ["*"], "verbs": verbs},
        {"apiGroups": ["cluster.x-k8s.io", GROUP], "resources": resources, "verbs": verbs},
    ]);
    rbac("ClusterRole", json!({"rules": rules})).await;
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "watcher"});
    rbac("ClusterRoleBinding", json!({"roleRef": role, "subjects": [{"kind": "User", "name": "watcher"}]}))
        .await;
}

async fn a_kind_that_is_unsynced_or_forbidden_zeroes_nothing() {
    let sandbox = crate::sandbox().start().await;
    let api = sandbox.api();
    sandbox.kubebus(["crds", "--install"]).output().await.success();
    allow_watcher(api, &["*"]).await;
    let kubeconfig = sandbox.control_plane().user_kubeconfig("watcher", None);
    let mut watcher = sandbox.kubebus(["watcher"]).kubeconfig(kubeconfig).start().await;
    let _writer = sandbox.start_services(["writer"]).await;
    let mut worker = replica(&sandbox, "worker").await;

    let kind = Kind::new("Guarded", "guardeds");
    kind.install(api, json!({V1BETA2: "v1"})).await;
    let space = Space::new(api, "guarded", kind.cluster()).await;
    space.create(kind.object(reporting("Available", "True", ""))).await;
    space.add("MachineDeployment", "md", json!({"spec": {"replicas": 2}})).await;
    space.has("c", "/workers", json!({"desiredReplicas": 2})).await;
    space.says("ControlPlaneAvailable", "True Reported").await;
    let settled = space.cluster("c").await;

    // A worker that starts with no watcher has the streams' old contents, and no mark to vouch for them.
    watcher.terminate().await;
    worker.restart();
    consistently("the Cluster to stay", Duration::from_secs(4), async || space.cluster("c").await == settled)
        .await;

    allow_watcher(api, &["clusters", "clusterclasses", "machinepools", "machinesets", "machines"]).await;
    watcher.restart();
    space.says("WorkersAvailable", INTERNAL_ERROR).await;
    space.says("ControlPlaneAvailable", INTERNAL_ERROR).await;
    worker.logged("MachineDeployment.cluster.x-k8s.io is forbidden").await;
    let status = &space.cluster("c").await["status"];
    assert_eq!(
        [&status["workers"], &status["controlPlane"]],
        [&json!({"desiredReplicas": 2}), &json!({"desiredReplicas": 3})]
    );

    space.patch("MachineDeployment", "md", json!({"spec": {"replicas": 5}})).await;
    allow_watcher(api, &["*"]).await;
    space.has("c", "/workers", json!({"desiredReplicas": 5})).await;
    space.says("ControlPlaneAvailable", "True Reported").await;
}
