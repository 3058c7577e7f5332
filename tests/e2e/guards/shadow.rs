//! `--shadow`.

use std::time::Duration;

use kubebus_runtime::{Intent, protocol::intent::Request};
use kubebus_sandbox::{Service, consistently, eventually, eventually_eq};
use serde_json::json;

use super::{Fleet, MEMBER_TIMEOUT, config_map};

/// The live pod-simulator is paused, so that there is work for the shadow to find. A pause stops no dry run.
pub async fn a_shadow_shows_its_diffs_and_changes_nothing(fleet: &mut Fleet) {
    let Fleet { rig, nodes, simulator: live, .. } = &*fleet;
    rig.all_turn_ready(nodes).await;
    let sb = &rig.sb;
    let api = rig.sb.api();
    api.create_namespace("shadow").await;
    // Under a name that is not paused, and with no help from the runtime.
    let mut request = Request::from(Intent::create(config_map("shadow", "never")));
    request.shadow = true;
    rig.client("bare").await.send(request).await.unwrap();
    assert_eq!(api.get("v1", "ConfigMap", "shadow/never").await, None);

    rig.run(&["pause", "pod-simulator"]).await;
    for name in ["new", "ending"] {
        let spec = json!({"nodeName": "node-0", "containers": [{"name": "c", "image": "i"}]});
        let metadata = json!({"namespace": "shadow", "name": name});
        api.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})).await;
    }
    api.delete("v1", "Pod", "shadow/ending").await;
    let pods = async || api.list("v1", "Pod", "shadow").await;
    let before = pods().await;

    let shadow = sb.kubebus(["pod-simulator", "--shadow", MEMBER_TIMEOUT]).name("shadow").start().await;
    let start = "would patch status of Pod shadow/new (scheduled to a simulated node)";
    let line = shadow.logged(start).await;
    assert!(line.contains(r#"status.phase: "Pending" -> "Running""#), "{line}");
    shadow.logged("would delete Pod shadow/ending (terminating on a simulated node)").await;
    let shards = async |of: &Service| of.metrics().await.sum("kubebus_shards", &[]);
    for replica in [&shadow, live] {
        eventually_eq("each has every shard", 64.0, async || shards(replica).await).await;
    }
    let status = sb.kubebus(["status"]).output().await.stdout;
    assert!(status.contains("1 shadow") && status.contains("pod-simulator is paused"), "{status}");

    // With the pause lifted and the live worker gone, only being a shadow keeps it from writing.
    live.terminate().await;
    rig.run(&["resume", "pod-simulator"]).await;
    api.create(json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": "shadow", "name": "z-later"}, "spec": before[1]["spec"],
    }))
    .await;
    shadow.logged("would patch status of Pod shadow/z-later").await;
    let untouched = async || {
        let now = pods().await;
        now[..2] == before && now[2]["status"]["phase"] == "Pending"
    };
    consistently("the pods are as they were", Duration::from_secs(2), untouched).await;
    assert_eq!(shadow.log().matches(start).count(), 1);

    let writer = sb.kubebus(["writer", "--shadow"]).spawn();
    eventually("a writer refuses to be a shadow", async || writer.exit_status()).await;
    assert!(writer.log().contains("--shadow is for workers"));
}
