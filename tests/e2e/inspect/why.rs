//! `kubebus why`, and the audit records behind it.

use kubebus_runtime::{Code, Intent, Target};
use kubebus_sandbox::{Api, Sandbox, eventually, eventually_eq};
use serde_json::{Value, json};

use super::{HOSTILE, Rig, assert_inert, client, config_map, failure, items, json_of, patch, text};

const VERSION: &str = "cluster.x-k8s.io/v1beta2";

/// Waits until `why` gives `count` writes, and gives them, newest first.
async fn writes(sandbox: &Sandbox, object: &str, count: usize) -> Value {
    eventually(&format!("{count} writes to {object}"), async || {
        let writes = json_of(sandbox, &format!("why {object}")).await;
        if items(&writes).count() == count { Ok(writes) } else { Err(writes) }
    })
    .await
}

/// A field of a write, as `[before, after]`.
fn field(write: &Value, path: &str) -> Value {
    let found = items(&write["diff"]["fields"]).find(|field| field["path"] == path);
    found
        .map(|field| json!([field["before"], field["after"]]))
        .unwrap_or_else(|| panic!("no {path} in {write:#}"))
}

/// Makes a Cluster with one MachineDeployment.
async fn cluster(api: &Api, name: &str, deployment: &str) {
    let metadata = json!({"name": deployment, "labels": {"cluster.x-k8s.io/cluster-name": name}});
    api.create(json!({"apiVersion": VERSION, "kind": "MachineDeployment", "metadata": metadata, "spec": {"replicas": 3}})).await;
    api.create(json!({"apiVersion": VERSION, "kind": "Cluster", "metadata": {"name": name}, "spec": {}}))
        .await;
}

/// Changes a MachineDeployment's ready replicas, and gives it once its Cluster has followed.
async fn report_ready(api: &Api, cluster: &str, deployment: &str, ready: u32) -> Value {
    let status = json!({"status": {"readyReplicas": ready}});
    let changed =
        api.patch_status(VERSION, "MachineDeployment", &format!("default/{deployment}"), status).await;
    let key = format!("default/{cluster}");
    let shown = async || api.field(VERSION, "Cluster", &key, "/status/workers/readyReplicas").await;
    eventually_eq("the Cluster to follow", ready, shown).await;
    changed
}

pub async fn a_clusters_ready_replicas_are_explained_by_its_machine_deployment(Rig { sandbox, .. }: &Rig) {
    let api = sandbox.api();
    cluster(api, "prod", "workers").await;
    let mut changed = Value::Null;
    for (count, ready) in (1..).zip([3, 1]) {
        changed = report_ready(api, "prod", "workers", ready).await;
        writes(sandbox, "cluster/prod --field workers.readyReplicas", count).await;
    }

    let write = &writes(sandbox, "clusters/prod --field readyReplicas --limit 1", 1).await[0];
    assert_eq!(field(write, "status.workers.readyReplicas"), json!([3, 1]));
    assert_eq!([&write["worker"], &write["version"]], ["cluster-aggregator", env!("CARGO_PKG_VERSION")]);
    assert_eq!(write["cause"]["object"], json!(Target::of(&changed)));
    assert_eq!(write["cause"]["resource_version"], changed["metadata"]["resourceVersion"]);
    assert_eq!(write["caused_by"], json!([]));
    let shown = text(sandbox, "why Cluster/prod").await;
    let trace = write["trace_id"].as_str().unwrap();
    assert_eq!(trace.len(), 32);
    for part in ["status.workers.readyReplicas: 3 -> 1", "MachineDeployment default/workers changed", trace] {
        assert!(shown.contains(part), "{part} is not in {shown}");
    }
}

pub async fn a_record_is_explained_by_its_pod_and_that_by_an_earlier_write(Rig { sandbox, .. }: &Rig) {
    let api = sandbox.api();
    api.create_namespace("shop").await;
    let labels = json!({"app": "db"});
    let containers = json!([{"name": "main", "image": "none"}]);
    let pin = json!({
        "kruise.io/auto-generate-persistent-pod-state": "true",
        "kruise.io/required-persistent-topology": "kubernetes.io/hostname",
    });
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": containers}});
    let set = json!({
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": {"namespace": "shop", "name": "db", "annotations": pin},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    });
    let uid = &api.create(set).await["metadata"]["uid"];
    writes(sandbox, "persistentpodstate/db -n shop --field observedGeneration", 1).await;
    eventually_eq("the node to be Ready", 1, async || api.ready_nodes().await).await;
    let owner =
        json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": uid, "controller": true});
    api.create(json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"namespace": "shop", "name": "db-0", "labels": labels, "ownerReferences": [owner]},
        "spec": {"nodeName": "node-0", "containers": containers},
    }))
    .await;

    writes(sandbox, "po/db-0 -n shop", 1).await;
    let write = &writes(sandbox, "persistentpodstates/db --field podStates.db-0", 1).await[0];
    assert_eq!(field(write, "status.podStates.db-0.nodeName"), json!([null, "node-0"]));
    assert_eq!(write["cause"]["object"], json!(Target::new("v1", "Pod", "shop", "db-0")));
    let earlier = &write["caused_by"][0];
    assert_eq!(earlier["worker"], "pod-simulator", "{write:#}");
    assert_eq!(field(earlier, "status.phase"), json!(["Pending", "Running"]));
    let shown = text(sandbox, "why persistentpodstate/db -n shop").await;
    assert!(shown.contains("patch of Pod shop/db-0 (status) by pod-simulator"), "{shown}");
}

/// No feed holds these ConfigMaps, so the earlier version comes from a get.
pub async fn writes_and_refusals_have_their_fields(Rig { sandbox, .. }: &Rig) {
    let tester = client(sandbox, "tester").await;
    let api = sandbox.api();
    api.create_namespace("edits").await;
    tester.send(Intent::create(config_map("edits", "settings", json!({"mode": "a"})))).await.unwrap();
    let read = async || api.get("v1", "ConfigMap", "edits/settings").await.unwrap();
    let first = read().await;
    tester.send(patch(&first, json!({"data": {"mode": HOSTILE}})).because(HOSTILE)).await.unwrap();
    let stale = tester.send(patch(&first, json!({"data": {"mode": "late"}}))).await;
    let invalid = tester.send(patch(&read().await, json!({"data": {"no spaces": "x"}}))).await;
    assert_eq!([stale.unwrap_err().code, invalid.unwrap_err().code], [Code::Conflict, Code::Invalid]);
    tester.send(patch(&read().await, json!({}))).await.unwrap();

    let all = writes(sandbox, "cm/settings -n edits", 5).await;
    assert_eq!(all[0]["diff"]["fields"], json!([]));
    assert_eq!([&all[1]["refusal"]["code"], &all[2]["refusal"]["code"]], ["invalid", "conflict"]);
    assert_eq!(field(&all[1], r#"data["no spaces"]"#), json!([null, "x"]));
    assert_eq!(field(&all[3], "data.mode"), json!(["a", HOSTILE]));
    assert_eq!(field(&all[4], "data.mode"), json!([null, "a"]));
    let shown = text(sandbox, "why configmap settings").await;
    for part in [
        "none changed",
        r#"data.mode: ? -> "late""#,
        "refused patch of ConfigMap edits/settings by tester 1.2.3",
    ] {
        assert!(shown.contains(part), "{part} is not in {shown}");
    }
    assert_inert(&shown);
    assert_inert(&text(sandbox, "why cm/settings -o json").await);

    assert_eq!(json_of(sandbox, "why cm/settings -n default").await, json!([]));
    assert!(failure(sandbox, "why gizmo/settings").await.contains(r#"no kind "gizmo""#));
    assert!(failure(sandbox, "why cm/edits/settings").await.contains("is not KIND/NAME"));
}

pub async fn no_value_of_a_secret_is_recorded(Rig { sandbox, .. }: &Rig) {
    let tester = client(sandbox, "tester").await;
    // Both are valid base64, so they stand in the object as they are.
    let (old, new) = ("hunterAA", "hunterBB");
    let metadata = json!({"namespace": "default", "name": "login", "annotations": {"copy": old}});
    let secret =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": {"password": old}});
    let created = tester.send(Intent::create(secret).returning()).await.unwrap().object.unwrap();
    let change = patch(&created, json!({"data": {"password": new}})).returning();
    let changed = tester.send(change).await.unwrap().object.unwrap();
    let refusal = tester.send(patch(&changed, json!({"immutable": "no boolean"}))).await.unwrap_err();
    assert_eq!(refusal.code, Code::Invalid);

    let all = writes(sandbox, "secret/login", 3).await;
    assert_eq!(field(&all[1], "data.password"), json!(["(hidden)", "(hidden)"]));
    assert_ne!(all[0]["refusal"]["message"], refusal.message);
    assert!(!all.to_string().contains("hunter"), "{all:#}");
}

pub async fn a_feed_spares_the_api_server_a_get(Rig { sandbox, .. }: &mut Rig) {
    cluster(sandbox.api(), "spared", "spared").await;
    for (count, ready) in (1..).zip([3, 1]) {
        report_ready(sandbox.api(), "spared", "spared", ready).await;
        writes(sandbox, "cluster/spared --field workers.readyReplicas", count).await;
    }
    let log = sandbox.control_plane().audit_log();
    let calls = |verb: &str, resource: &str| {
        let ours = log
            .iter()
            .filter(|call| call["userAgent"].as_str().is_some_and(|agent| agent.starts_with("kubebus/")));
        ours.filter(|call| call["verb"] == verb && call["objectRef"]["resource"] == resource).count()
    };
    // The first write may come before the writer has heard of the feed.
    assert!(calls("get", "clusters") < calls("patch", "clusters"));
}

pub async fn no_watcher_is_needed(Rig { sandbox, watcher, .. }: &mut Rig) {
    let create = Intent::create(config_map("default", "unwatched", json!({})));
    client(sandbox, "tester").await.send(create).await.unwrap();
    watcher.kill();
    writes(sandbox, "configmaps/unwatched", 1).await;
    assert!(failure(sandbox, "why cm/unwatched").await.contains("no watcher is running"));
    watcher.restart();
    watcher.ready().await;
}
