//! The chart's pods, beside simulated nodes and the real scheduler.

use kubebus_sandbox::{Sandbox, condition, eventually, eventually_eq, is_ready};
use serde_json::{Value, json};

use super::release::{NAMESPACE, Release, helm, source, text};
use crate::harness::Suite;

pub fn register(suite: &mut Suite) {
    suite.test(the_charts_pods_keep_off_simulated_nodes_and_are_never_called_ready_there);
}

/// Makes a Ready node as a kubelet and the controller manager would leave it.
async fn create_like_a_real_one(sb: &Sandbox, name: &str, annotations: Value) {
    let labels = json!({"kubernetes.io/os": "linux", "node-role.kubernetes.io/control-plane": ""});
    let room = json!({"cpu": "64", "memory": "64Gi", "pods": "110"});
    let conditions = json!([{"type": "Ready", "status": "True"}]);
    let status = json!({"capacity": room, "conditions": conditions, "nodeInfo": {"bootID": "b"}});
    create_node(sb, json!({"name": name, "labels": labels, "annotations": annotations}), status).await;
}

async fn create_node(sb: &Sandbox, metadata: Value, status: Value) {
    sb.api()
        .create(json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}))
        .await;
    sb.api().patch("v1", "Node", text(&metadata["name"]), json!({"spec": {"taints": null}})).await;
}

/// Makes one pod of each workload, as its controller would.
async fn create_pods(sb: &Sandbox, release: &Release) {
    sb.api().create_all(release.all(&["ServiceAccount"]).cloned().collect()).await;
    for workload in release.all(&["Deployment", "StatefulSet", "DaemonSet", "Job"]) {
        let mut pod = workload["spec"]["template"].clone();
        (pod["apiVersion"], pod["kind"]) = ("v1".into(), "Pod".into());
        pod["metadata"]["name"] = workload["metadata"]["name"].clone();
        pod["metadata"]["namespace"] = NAMESPACE.into();
        sb.api().create(pod).await;
    }
}

async fn doctor_says_about_nodes(sb: &Sandbox) -> Vec<Value> {
    let output = sb.kubebus(["doctor", "-o", "json"]).output().await;
    let findings: Vec<Value> = serde_json::from_str(&output.stdout).unwrap();
    findings.into_iter().filter(|finding| finding["area"] == "nodes").collect()
}

async fn the_charts_pods_keep_off_simulated_nodes_and_are_never_called_ready_there() {
    let sb = crate::sandbox().scheduler().start().await;
    let api = sb.api();
    api.create_namespace(NAMESPACE).await;
    let fake = json!({"kwok.x-k8s.io/node": "fake"});
    create_node(&sb, json!({"name": "bare", "annotations": fake}), Value::Null).await;
    create_like_a_real_one(&sb, "copy", fake).await;

    // Nothing has labelled the copy yet, as on a cluster that ran release 1.
    let install = async |flags: &[&str]| {
        helm(&sb, &[&["install", "kubebus", &source("deploy"), "--dry-run=server"], flags].concat()).await
    };
    let refused = install(&[]).await;
    assert!(
        refused.stderr.contains("kubectl label node copy kubebus.io/simulated=true"),
        "{}",
        refused.stderr
    );
    install(&["--set=defaults.nodeSelector.pool=real"]).await.success();

    let _up = sb.kubebus(["up", "--only=lease-renewer,pod-simulator"]).start().await;
    for name in ["bare", "copy"] {
        let label = async || api.field("v1", "Node", name, "/metadata/labels/kubebus.io~1simulated").await;
        eventually_eq("the label", "true", label).await;
    }
    install(&[]).await.success();
    assert_eq!(doctor_says_about_nodes(&sb).await, [] as [Value; 0]);

    // A term of the user's own must not let a pod past the chart's.
    let either = ["kubernetes.io/os", "other"]
        .map(|key| json!({"matchExpressions": [{"key": key, "operator": "Exists"}]}));
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": either}}});
    let own = format!("--set-json=writer.affinity={affinity}");
    let release =
        Release::render(&sb, &["--set=manifests.enabled=true,nats.storage.persistent=false", &own]).await;
    create_pods(&sb, &release).await;
    let all_pods = async |test: fn(&Value) -> bool| api.list("v1", "Pod", NAMESPACE).await.iter().all(test);
    eventually("no node to fit", async || {
        all_pods(|pod| condition(pod, "PodScheduled")["reason"] == "Unschedulable").await
    })
    .await;
    create_like_a_real_one(&sb, "real", json!({})).await;
    eventually("the pods to be on the real node", async || {
        all_pods(|pod| pod["spec"]["nodeName"] == "real").await
    })
    .await;

    let mut stray = api.get("v1", "Pod", &format!("{NAMESPACE}/kubebus-watcher")).await.unwrap();
    stray["metadata"] =
        json!({"namespace": NAMESPACE, "name": "stray", "labels": stray["metadata"]["labels"]});
    stray["spec"]["nodeName"] = "copy".into();
    api.create(stray).await;
    let is_reported = async || {
        api.list("v1", "Event", NAMESPACE).await.iter().any(|event| event["reason"] == "NotSimulated")
    };
    eventually("an Event about the stray pod", is_reported).await;
    assert!(all_pods(|pod| !is_ready(pod)).await);

    let [warning] = &doctor_says_about_nodes(&sb).await[..] else {
        panic!("doctor has no one warning about the nodes")
    };
    sb.kubectl(text(&warning["fix"]).split('`').nth(1).unwrap().split(' ').skip(1)).await.success();
    assert_eq!(doctor_says_about_nodes(&sb).await, [] as [Value; 0]);
}
