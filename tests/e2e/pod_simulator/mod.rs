//! pod-simulator, beside lease-renewer and the real controllers.

mod kwok;

use std::time::Duration;

use futures::{FutureExt, StreamExt, stream::BoxStream};
use kubebus_sandbox::{
    Api, Sandbox, Service, condition, consistently, eventually, eventually_eq, is_ready, simulated_node,
};
use serde_json::{Value, json};

use crate::harness::{Group, Suite};

const NODES: usize = 100;
const NODE_GRACE: Duration = Duration::from_secs(20);
/// A quarter of the Lease's duration.
const INTERVAL: Duration = Duration::from_secs(4);

pub fn register(suite: &mut Suite) {
    kwok::register(suite);
    suite.group(
        Group::new(Rig::start, |rig| &rig.sandbox)
            .shared(a_pod_gets_the_status_of_a_running_one)
            .shared(a_deletion_is_completed_but_finalizers_stay)
            .shared(pods_follow_the_selection_of_their_node)
            .exclusive(pods_return_to_ready_after_a_lapse)
            .exclusive(a_burst_of_pods_runs_and_no_node_leaves_ready)
            .exclusive(idle_pods_cost_no_calls_through_a_restart),
    );
}

/// The pipeline and both workers, with the simulated node `first-0`.
struct Rig {
    simulator: Service,
    renewer: Service,
    _core: [Service; 2],
    api: Api,
    sandbox: Sandbox,
}

impl Rig {
    async fn start() -> Self {
        let sandbox = crate::sandbox().node_grace(NODE_GRACE).scheduler().audit_log().start().await;
        let [simulator, core @ ..] = sandbox.start_services(["pod-simulator", "watcher", "writer"]).await;
        let renewer = sandbox.kubebus(["lease-renewer", "--node-lease-duration-seconds=16"]).start().await;
        sandbox.api().create_nodes("first", 1).await;
        Self { simulator, renewer, _core: core, api: sandbox.api().clone(), sandbox }
    }
}

fn pod(namespace: &str, name: &str, mut spec: Value) -> Value {
    spec["containers"] = json!([{"name": "main", "image": "none"}]);
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

async fn ready_pod(api: &Api, key: &str) -> Value {
    eventually(&format!("{key} to be Ready"), async || api.get("v1", "Pod", key).await.filter(is_ready)).await
}

async fn a_pod_gets_the_status_of_a_running_one(Rig { api, .. }: &Rig) {
    api.create_namespace("status").await;
    let init = json!([{"name": "setup", "image": "none"}, {"name": "sidecar", "image": "none", "restartPolicy": "Always"}]);
    let spec = json!({"initContainers": init, "readinessGates": [{"conditionType": "example.com/gate"}]});
    api.create(pod("status", "full", spec)).await;
    let full = ready_pod(api, "status/full").await;
    for name in ["PodScheduled", "Initialized", "ContainersReady", "Ready", "example.com/gate"] {
        assert!(
            condition(&full, name)["status"] == "True"
                && condition(&full, name)["lastTransitionTime"].is_string()
        );
    }
    let status = &full["status"];
    assert!(status["phase"] == "Running" && status["startTime"].is_string(), "{status}");
    assert_eq!(status["containerStatuses"][0]["ready"], true);
    assert_eq!(status["initContainerStatuses"][0]["state"]["terminated"]["exitCode"], 0);
    assert!(status["initContainerStatuses"][1]["state"]["running"].is_object());

    let template = json!({"spec": pod("", "", json!({"restartPolicy": "Never"}))["spec"]});
    let metadata = json!({"namespace": "status", "name": "once"});
    api.create(json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"template": template}})).await;
    let succeeded = async || api.field("batch/v1", "Job", "status/once", "/status/succeeded").await;
    eventually_eq("the Job's pod to succeed", json!(1), succeeded).await;
}

async fn a_deletion_is_completed_but_finalizers_stay(Rig { api, .. }: &Rig) {
    api.create_namespace("deletion").await;
    let mut held = pod("deletion", "held", json!({"terminationGracePeriodSeconds": 3600}));
    held["metadata"]["finalizers"] = json!(["example.com/hold"]);
    api.create(held).await;
    ready_pod(api, "deletion/held").await;
    api.delete("v1", "Pod", "deletion/held").await;
    let field = async |pointer| api.field("v1", "Pod", "deletion/held", pointer).await;
    eventually_eq("the grace period", json!(0), async || field("/metadata/deletionGracePeriodSeconds").await)
        .await;
    assert_eq!(field("/metadata/finalizers").await, json!(["example.com/hold"]));
    assert_eq!(field("/status/phase").await, "Succeeded");
    api.patch("v1", "Pod", "deletion/held", json!({"metadata": {"finalizers": null}})).await;
    assert_eq!(api.get("v1", "Pod", "deletion/held").await, None);
}

async fn pods_follow_the_selection_of_their_node(Rig { api, .. }: &Rig) {
    api.create_namespace("selection").await;
    let real = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "real"}, "spec": {"unschedulable": true}});
    api.create(real).await;
    for name in ["waiting", "leaving"] {
        api.create(pod("selection", name, json!({"nodeName": "real"}))).await;
    }
    api.delete("v1", "Pod", "selection/leaving").await;
    api.create(pod("selection", "later", json!({}))).await;
    ready_pod(api, "selection/later").await;
    for key in ["selection/waiting", "selection/leaving"] {
        assert_eq!(api.field("v1", "Pod", key, "/status/phase").await, "Pending", "{key} is on a real node");
    }
    api.patch("v1", "Node", "real", json!({"metadata": {"annotations": {"kwok.x-k8s.io/node": "fake"}}}))
        .await;
    ready_pod(api, "selection/waiting").await;
    eventually("the terminating pod to go", async || {
        api.get("v1", "Pod", "selection/leaving").await.is_none()
    })
    .await;
}

async fn pods_return_to_ready_after_a_lapse(Rig { api, renewer, .. }: &mut Rig) {
    let labels = json!({"app": "web"});
    let template = json!({"metadata": {"labels": labels}, "spec": pod("", "", json!({}))["spec"]});
    let spec = json!({"replicas": 2, "minReadySeconds": 1, "selector": {"matchLabels": labels}, "template": template});
    api.create(
        json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "web"}, "spec": spec}),
    )
    .await;
    let before = ready_pod(api, "default/web-1").await;

    renewer.pause();
    let unready = async || !is_ready(&api.get("v1", "Pod", "default/web-1").await.unwrap());
    eventually("the node controller to mark the pod unready", unready).await;
    consistently("an unready pod on a lapsed node", Duration::from_secs(1), unready).await;
    renewer.resume();
    let after = ready_pod(api, "default/web-1").await;
    assert_eq!(after["metadata"]["uid"], before["metadata"]["uid"]);
    assert_eq!(condition(&after, "Initialized"), condition(&before, "Initialized"));
    assert_ne!(
        condition(&after, "Ready")["lastTransitionTime"],
        condition(&before, "Ready")["lastTransitionTime"]
    );
    assert!(is_ready(&api.get("v1", "Node", "first-0").await.unwrap()));
}

/// Makes sure of many Ready nodes, and runs a pod on each. Gives every change to a node since they were Ready.
async fn burst(api: &Api, namespace: &str) -> BoxStream<'static, Value> {
    let nodes = futures::stream::iter(0..NODES).map(|n| simulated_node(&format!("node-{n}")));
    nodes.for_each_concurrent(16, async |node| _ = api.apply(node).await).await;
    let all_ready = async || api.list("v1", "Node", "").await.iter().all(is_ready);
    eventually("the nodes to be Ready", all_ready).await;
    let node_changes = api.watch("v1", "Node", "").await;

    api.create_namespace(namespace).await;
    let on_node = |n| pod(namespace, &format!("pod-{n}"), json!({"nodeName": format!("node-{n}")}));
    api.create_all((0..NODES).map(on_node).collect()).await;
    let ready = async || api.list("v1", "Pod", namespace).await.iter().filter(|pod| is_ready(pod)).count();
    eventually_eq("Ready pods", NODES, ready).await;
    node_changes
}

fn assert_stayed_ready(mut node_changes: BoxStream<'_, Value>) {
    while let Some(Some(change)) = node_changes.next().now_or_never() {
        assert!(is_ready(&change["object"]), "a node left Ready: {change}");
    }
}

async fn a_burst_of_pods_runs_and_no_node_leaves_ready(Rig { api, .. }: &mut Rig) {
    assert_stayed_ready(burst(api, "burst").await);
}

async fn idle_pods_cost_no_calls_through_a_restart(rig: &mut Rig) {
    let Rig { api, sandbox, renewer, simulator, .. } = rig;
    let node_changes = burst(api, "idle").await;
    // The audit log is written after each answer, so this pod's start lets the burst's last calls arrive.
    api.create(pod("default", "before-restart", json!({}))).await;
    ready_pod(api, "default/before-restart").await;
    let since = sandbox.control_plane().audit_log().len();
    renewer.restart();
    simulator.restart();
    api.create(pod("default", "after-restart", json!({}))).await;
    ready_pod(api, "default/after-restart").await;

    let is = |call: &Value, resource: &str| call["objectRef"]["resource"] == resource;
    let mut pause = tokio::time::interval(INTERVAL / 2);
    let calls = eventually("three more renewals of each Lease", async || {
        pause.tick().await;
        let calls = sandbox.control_plane().audit_log().split_off(since);
        let renewals = calls.iter().filter(|call| is(call, "leases") && call["verb"] != "get");
        (renewals.count() >= 3 * NODES).then_some(calls)
    })
    .await;
    let on_idle_pods = |call: &&Value| is(call, "pods") && call["objectRef"]["namespace"] == "idle";
    assert_eq!(calls.iter().find(on_idle_pods), None);
    assert_stayed_ready(node_changes);
}
