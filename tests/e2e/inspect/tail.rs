//! `kubebus tail`.

use kubebus_sandbox::eventually;
use serde_json::{Value, json};

use super::{HOSTILE, Rig, assert_inert, config_map, failure, items, operator};

pub async fn changes_come_with_their_fields(Rig { sandbox, .. }: &Rig) {
    let api = sandbox.api();
    api.create_namespace("tailed").await;
    api.create(config_map("tailed", "old", json!({"k": "1", "same": "x"}))).await;
    let lines = ["tail cm -n tailed", "tail ConfigMap -n tailed -o json", "tail configmaps/new -n tailed"];
    let [plain, json, named] = lines.map(|line| operator(sandbox, line).spawn());
    for tail in [&plain, &json, &named] {
        tail.logged("following ConfigMap in tailed").await;
    }
    api.create(config_map("default", "elsewhere", json!({}))).await;
    api.patch("v1", "ConfigMap", "tailed/old", json!({"data": {"k": HOSTILE}})).await;
    api.create(config_map("tailed", "new", json!({}))).await;
    named.logged("created ConfigMap tailed/new").await;
    plain.logged(r#"  data.k: "1" -> "#).await;
    json.logged(r#""created""#).await;
    api.delete("v1", "ConfigMap", "tailed/old").await;
    plain.logged("deleted ConfigMap tailed/old").await;
    json.logged(r#""deleted""#).await;

    let events: Value =
        json.log().lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()).collect();
    let told = Vec::from_iter(items(&events).map(|event| [&event["event"], &event["target"]["name"]]));
    assert_eq!(told, [["changed", "old"], ["created", "new"], ["deleted", "old"]]);
    assert_eq!(events[0]["diff"]["fields"], json!([{"path": "data.k", "before": "1", "after": HOSTILE}]));
    assert_inert(&plain.log());
    assert_inert(&json.log());
    assert!(!named.log().contains("tailed/old"));
}

pub async fn a_closed_pipe_ends_it_quietly(Rig { sandbox, .. }: &Rig) {
    sandbox.api().create_namespace("piped").await;
    let script = r#"set -o pipefail; "$0" tail ns/piped | head -n 1"#;
    let pipeline = sandbox.command("bash", ["-c", script, env!("CARGO_BIN_EXE_kubebus")]).spawn();
    pipeline.logged("following Namespace").await;
    let mut round = 0;
    let status = eventually("the pipeline to end", async || {
        round += 1;
        let labels = json!({"metadata": {"labels": {"round": round.to_string()}}});
        sandbox.api().patch("v1", "Namespace", "piped", labels).await;
        pipeline.exit_status()
    })
    .await;
    let log = pipeline.log();
    assert!(status.success() && log.ends_with("changed Namespace piped\n"), "{status}: {log}");
}

pub async fn what_cannot_be_followed_is_an_error(Rig { sandbox, .. }: &Rig) {
    assert!(failure(sandbox, "tail gizmos").await.contains(r#"no kind "gizmos""#));
    assert!(failure(sandbox, "tail secrets").await.contains("add it to --allow-kinds"));
}
