//! What becomes of a Cluster when its inputs, or the worker, go away.

use std::time::Duration;

use kubebus_sandbox::{Api, Service, consistently};
use serde_json::{Value, json};

use super::control_planes::{GROUP, INTERNAL_ERROR, Kind};
use super::space::{Space, V1BETA2, reporting};
use super::{delete_crd, replica, status_writes};

pub async fn a_kind_that_is_not_installed_has_no_objects(api: &Api) {
    let space = Space::new(api, "no-pools", json!({})).await;
    delete_crd(api, "machinepools.cluster.x-k8s.io").await;
    Space::empty(api, "pools").await.has("c", "/workers", json!({})).await;
    space.add("MachineDeployment", "md", json!({"spec": {"replicas": 2}})).await;
    space.has("c", "/workers", json!({"desiredReplicas": 2})).await;
}

pub async fn a_restart_writes_nothing(api: &Api, replicas: &mut [Service; 2]) {
    let space = Space::new(api, "restart", json!({"spec": {"paused": true}})).await;
    let before = status_writes(api).await;
    for replica in replicas.iter_mut() {
        replica.restart();
    }
    for replica in replicas.iter() {
        replica.ready().await;
    }
    // One write shows that they are at work again.
    space.patch("Cluster", "c", json!({"spec": {"paused": false}})).await;
    space.says("WorkersAvailable", "True NoWorkers").await;
    consistently("no other write", Duration::from_secs(5), async || status_writes(api).await <= before + 1.0)
        .await;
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

#[tokio::test]
async fn a_kind_that_is_stalled_or_forbidden_zeroes_nothing() {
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
    worker.logged("MachineDeployment").await;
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
