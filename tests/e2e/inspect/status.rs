//! `kubebus status`.

use kubebus_sandbox::{eventually, eventually_eq};
use serde_json::{Value, json};

use super::{Rig, client, config_map, failure, items, json_of, operator, patch, text};

fn find<'a>(status: &'a Value, list: &str, key: &str, value: &str) -> &'a Value {
    items(&status[list]).find(|item| item[key] == value).unwrap_or(&Value::Null)
}

pub async fn services_feeds_and_traffic_are_listed(Rig { sandbox, .. }: &mut Rig) {
    let clumsy = client(sandbox, "clumsy").await;
    let stale = sandbox.api().create(config_map("default", "fumbled", json!({}))).await;
    let current =
        sandbox.api().patch("v1", "ConfigMap", "default/fumbled", json!({"data": {"k": "v"}})).await;
    for (read, key) in [(&stale, "k"), (&current, "no spaces"), (&current, "nor here")] {
        clumsy.send(patch(read, json!({"data": {key: "x"}}))).await.unwrap_err();
    }

    let _leader = sandbox.kubebus(["leader-pool"]).spawn();
    let _shadow = sandbox.kubebus(["pod-simulator", "--shadow"]).spawn();
    let _candidate = sandbox.kubebus(["lead", "backup"]).spawn();
    text(sandbox, "pause clumsy --reason maintenance").await;
    let expected = json!({
        "renewer": ["active", 64, true],
        "refusals": {"conflict": 1, "invalid": 2},
        "nodes": ["live", 1, ["lease-renewer", "pod-simulator", "pps-reconciler"]],
        "led": true,
        "shadows": 1,
        "hold": "maintenance",
    });
    eventually_eq("the status", expected, async || {
        let status = json_of(sandbox, "status").await;
        let renewer = find(&status, "services", "name", "lease-renewer");
        let nodes = find(&status, "feeds", "id", "Node");
let pool = find(&status, "pools", "pool", "backup");
        let counted =
            ["writes", "heartbeats"].iter().all(|what| renewer["last_minute"][what].as_u64() > Some(0));
        json!({
            "renewer": [renewer["replicas"][0]["state"], renewer["shards"], counted],
            "refusals": find(&status, "services", "name", "clumsy")["last_minute"]["refusals"],
            "nodes": [nodes["state"], nodes["objects"], nodes["readers"]],
            "led": pool["leader"].is_string() && pool["leader"] == pool["candidates"][0],
            "shadows": items(&find(&status, "services", "name", "pod-simulator")["replicas"]).filter(|replica| replica["state"] == "shadow").count(),
            "hold": status["guards"]["holds"]["clumsy"]["reason"],
        })
    })
    .await;
    let shown = text(sandbox, "status").await;
    for part in ["64/64", "1 conflict, 2 invalid", "\nNode ", "\nbackup ", "clumsy is paused"] {
        assert!(shown.contains(part), "{part} is not in {shown}");
    }
    assert!(
        text(sandbox, "status --cluster other")
            .await
            .contains(r#"nothing is running for the cluster "other""#)
    );
}

pub async fn deaths_and_stalls_show_with_nobody_left_to_report_them(
    Rig { sandbox, watcher, renewer, .. }: &mut Rig,
) {
    watcher.kill();
    let watch = operator(sandbox, "status --watch -o json").spawn();
    watch.logged("lease-renewer").await;
    renewer.kill();
    eventually("a dead worker and a stalled feed to show", async || {
        let log = watch.log();
        let status: Value = log.lines().rev().find_map(|line| serde_json::from_str(line).ok())?;
        let renewer = find(&status, "services", "name", "lease-renewer");
        let dead = renewer["replicas"][0]["state"] == "silent" && renewer["shards"] == 0;
        (dead && find(&status, "feeds", "id", "Pod")["state"] == "stalled").then_some(())
    })
    .await;
    sandbox.nats().kill();
    watch.logged("cannot read the bus").await;
    assert!(watch.is_running());
    assert!(failure(sandbox, "status").await.contains("check NATS_URL"));
}
