//! Which Clusters a change reaches, and which it must not.

use std::time::Duration;

use http::Method;
use kubebus_sandbox::{condition, consistently, eventually};
use serde_json::{Value, json};

use super::Rig;
use super::space::{CLUSTER_LABEL, Space, V1BETA2, reported, reporting};

/// How long something that must not happen is watched for.
pub const A_WHILE: Duration = Duration::from_secs(2);

pub async fn relabelling_and_deletion_reach_both_clusters(Rig { api, .. }: &Rig) {
    let space = Space::new(api, "relabel", json!({})).await;
    let elsewhere = Space::new(api, "relabel-elsewhere", json!({})).await;
    space.add("Cluster", "d", json!({})).await;
    let in_control_plane = json!({"labels": {"cluster.x-k8s.io/control-plane": ""}});
    for (kind, block, metadata) in [
        ("MachineDeployment", "/workers", json!({})),
        ("MachinePool", "/workers", json!({})),
        ("Machine", "/controlPlane", in_control_plane),
    ] {
        let desired = format!("{block}/desiredReplicas");
        // `clusterName` selects nothing.
        space
            .add(kind, "x", json!({"metadata": metadata, "spec": {"clusterName": "d", "replicas": 1}}))
            .await;
        space.has("c", &desired, json!(1)).await;
        space.has("d", block, json!({})).await;
        elsewhere.has("c", block, json!({})).await;

        space.patch(kind, "x", json!({"metadata": {"labels": {CLUSTER_LABEL: "d"}}})).await;
        space.has("c", block, json!({})).await;
        space.has("d", &desired, json!(1)).await;
        space.delete(kind, "x").await;
        space.has("d", block, json!({})).await;
    }

    space.add("MachineSet", "ms", json!({"metadata": space.owned().await, "spec": {"replicas": 4}})).await;
    space.has("c", "/workers/desiredReplicas", json!(4)).await;
    space.delete("Cluster", "c").await;
    space.add("Cluster", "c", json!({})).await;
    space.has("c", "/workers/desiredReplicas", json!(4)).await;
    space.patch("MachineSet", "ms", json!({"metadata": {"ownerReferences": null}})).await;
    space.has("c", "/workers", json!({})).await;
}

pub async fn kubectl_scales_a_deployment_and_shows_the_cluster_follow(Rig { sandbox, .. }: &Rig) {
    let space = Space::new(sandbox.api(), "scale", json!({})).await;
    let status = json!({"readyReplicas": 3, "conditions": [{"type": "Available", "status": "True"}]});
    space.add("MachineDeployment", "md", json!({"spec": {"replicas": 3}, "status": status})).await;
    sandbox.kubectl(["-n", "scale", "scale", "machinedeployment", "md", "--replicas=5"]).await.success();
    space.has("c", "/workers", json!({"desiredReplicas": 5, "readyReplicas": 3})).await;
    let row = sandbox.kubectl(["-n", "scale", "get", "clusters", "--no-headers"]).await.success();
    assert_eq!(Vec::from_iter(row.split_whitespace().take(5)), ["c", "Unknown", "True", "5", "3"]);
}

pub async fn a_paused_cluster_freezes(Rig { api, .. }: &Rig) {
    let annotation = |value: Value| json!({"metadata": {"annotations": {"cluster.x-k8s.io/paused": value}}});
    let field = |value: bool| json!({"spec": {"paused": value}});
    for (name, pause, resume) in [
        ("paused-field", field(true), field(false)),
        ("paused-annotation", annotation(json!("")), annotation(Value::Null)),
    ] {
        let space = Space::new(api, name, json!({})).await;
        space.add("MachineDeployment", "md", json!({"spec": {"replicas": 1}})).await;
        space.has("c", "/workers/desiredReplicas", json!(1)).await;
        space.patch("Cluster", "c", pause).await;
        let frozen = space.cluster("c").await;
        space.patch("MachineDeployment", "md", json!({"spec": {"replicas": 2}})).await;
        consistently("a paused Cluster to stay", A_WHILE, async || space.cluster("c").await == frozen).await;
        space.patch("Cluster", "c", resume).await;
        space.has("c", "/workers/desiredReplicas", json!(2)).await;
    }
}

pub async fn a_terminating_cluster_is_still_aggregated(Rig { api, .. }: &Rig) {
    let held = json!({"metadata": {"finalizers": ["example.com/hold"]}, "spec": {"replicas": 1}});
    let space = Space::new(api, "terminating", held.clone()).await;
    space.add("MachineDeployment", "md", held).await;
    space.delete("Cluster", "c").await;
    space.delete("MachineDeployment", "md").await;
    space.set_status("MachineDeployment", "md", reporting("ScalingDown", "True", "draining")).await;
    space.says("ScalingDown", "True ScalingDown: * MachineDeployment md: draining").await;
    space.patch("MachineDeployment", "md", json!({"metadata": {"finalizers": null}})).await;
    space.has("c", "/workers", json!({})).await;
    assert_eq!(space.cluster("c").await["metadata"]["finalizers"], json!(["example.com/hold"]));
}

pub async fn a_class_in_another_namespace_is_followed(Rig { api, .. }: &Rig) {
    let library = Space::empty(api, "library").await;
    let class = json!({"name": "class", "namespace": "library"});
    let space = Space::new(api, "class", json!({"spec": {"topology": {"classRef": class}}})).await;
    space.says("WorkersAvailable", "True NoWorkers").await;
    space.says("Available", "absent").await;

    let gate = |name| json!({"spec": {"availabilityGates": [{"conditionType": name}]}});
    let ends_with = async |name| {
        let line = format!("* {name}: Condition not yet reported");
        let message = async || condition(&space.cluster("c").await, "Available")["message"].clone();
        eventually(&line, async || message().await.as_str().is_some_and(|text| text.ends_with(&line))).await;
    };
    library.add("ClusterClass", "class", gate("First")).await;
    ends_with("First").await;
    library.patch("ClusterClass", "class", gate("Second")).await;
    ends_with("Second").await;
}

pub async fn beside_upstream_its_output_is_kept(Rig { api, .. }: &Rig) {
    let finalizers = |names: Value| json!({"metadata": {"finalizers": names}});
    let space = Space::new(api, "upstream", finalizers(json!(["cluster.cluster.x-k8s.io"]))).await;
    let status = json!({"replicas": 1, "conditions": [reported("Available", "True", "")]});
    space.add("MachinePool", "mp", json!({"status": status})).await;
    space.has("c", "/workers/replicas", json!(1)).await;
    space.says("WorkersAvailable", "True NoWorkers").await;
    space.patch("Cluster", "c", finalizers(Value::Null)).await;
    space.says("WorkersAvailable", "True Available").await;
}

/// Another controller adds conditions of its own, as upstream does, while ours keep changing.
pub async fn a_rival_writer_loses_nothing(Rig { api, .. }: &Rig) {
    const ROUNDS: usize = 12;
    let plan = json!([{"version": "v1.35.0"}]);
    let status = json!({"phase": "Provisioned", "workers": {"upgradePlan": plan, "readyReplicas": 9}});
    let space = Space::new(api, "rival", json!({"status": status})).await;
    space.add("MachineDeployment", "md", json!({})).await;
    let path = api.path(V1BETA2, "Cluster", &space.key("c")).await + "/status";
    for round in 0..ROUNDS {
        space.set_status("MachineDeployment", "md", reporting("Available", "True", &round.to_string())).await;
        eventually("the rival's write", async || {
            let mut cluster = space.cluster("c").await;
            let mut list = cluster["status"]["conditions"].as_array().cloned().unwrap_or_default();
            list.push(reported(&format!("Rival{round}"), "True", ""));
            cluster["status"]["conditions"] = list.into();
            api.request(Method::PUT, &path, Some(&cluster)).await
        })
        .await;
    }
    space.says("WorkersAvailable", &format!("True Available: * MachineDeployment md: {}", ROUNDS - 1)).await;
    let cluster = space.cluster("c").await;
    for name in (0..ROUNDS).map(|round| format!("Rival{round}")) {
        assert_eq!(condition(&cluster, &name), &reported(&name, "True", ""));
    }
    assert_eq!(cluster["status"]["phase"], "Provisioned");
    assert_eq!(cluster["status"]["workers"], json!({"upgradePlan": plan}));
}
