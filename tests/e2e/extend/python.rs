//! The worker in `examples/python-worker`.

use std::time::Duration;

use kubebus_protocol::feed::Feed;
use kubebus_sandbox::{Sandbox, Service, consistently, eventually, eventually_eq, tools};
use serde_json::{Value, json};

use super::{Client, Rig, example, grant, prepared};

const LABEL: &str = "example.com/count-keys";
/// Together more than JetStream sends before it waits for an answer to its flow control.
const LARGE: usize = 12;

fn config_map(name: &str, data: Value) -> Value {
    let metadata = json!({"namespace": "default", "name": name, "labels": {LABEL: ""}});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
}

async fn counted(sb: &Sandbox, name: &str) -> Value {
    sb.api()
        .field("v1", "ConfigMap", &format!("default/{name}"), "/metadata/annotations/example.com~1keys")
        .await
}

async fn add_key(sb: &Sandbox, name: &str, key: &str) {
    sb.api().patch("v1", "ConfigMap", &format!("default/{name}"), json!({"data": {key: ""}})).await;
}

async fn spawn_worker(sb: &Sandbox) -> Service {
    let interpreter = prepared(|| tools::python(&["requirements.txt"])).await.join("python");
    sb.command(interpreter, ["-B"]).arg(example("python-worker/worker.py")).name("python").spawn()
}

/// A worker that has its rights, and has counted the keys of new, empty ConfigMaps with these names.
async fn worker_at_rest(sb: &Sandbox, names: &[&str]) -> Service {
    grant(sb, "python-worker").await;
    sb.api().create_all(names.iter().map(|name| config_map(name, json!({}))).collect()).await;
    let worker = spawn_worker(sb).await;
    for name in names {
        eventually_eq("the first count", "0", async || counted(sb, name).await).await;
    }
    worker
}

pub async fn counts_keys(Rig { sb, .. }: &Rig) {
    let large = (0..LARGE).map(|n| config_map(&format!("large-{n}"), json!({"k": "x".repeat(400_000)})));
    sb.api().create_all(large.chain([config_map("app.conf", json!({"a": "", "b": ""}))]).collect()).await;
    let worker = spawn_worker(sb).await;

    worker.logged(&format!("the feed is live with {} objects", LARGE + 1)).await;
    worker.logged("forbidden: ").await;
    grant(sb, "python-worker").await;
    eventually_eq("a refused write to be decided again", "2", async || counted(sb, "app.conf").await).await;
    add_key(sb, "app.conf", "c").await;
    eventually_eq("a change", "3", async || counted(sb, "app.conf").await).await;
    for n in 0..LARGE {
        sb.api().delete("v1", "ConfigMap", &format!("default/large-{n}")).await;
    }
    worker.logged(&format!("default.large-{} left the feed", LARGE - 1)).await;
    sb.api().create(config_map("new", json!({}))).await;
    eventually_eq("a new object", "0", async || counted(sb, "new").await).await;
}

/// The watcher is frozen meanwhile, or it would erase the message at once.
pub async fn doubts_a_feed_of_a_newer_version(rig: &mut Rig) {
    let Rig { sb, watcher, .. } = &*rig;
    let worker = worker_at_rest(sb, &["doubted"]).await;
    let client = Client::connect(sb, "my-test").await;
    let feed = Feed::new("v1", "ConfigMap").labels(LABEL);
    watcher.pause();
    client.publish(&format!("obj.{}.default.later", feed.id()), "2").await;
    worker
        .logged("the feed is unknown: invalid: the message has protocol version 2 and this program speaks 1")
        .await;
    watcher.resume();
    add_key(sb, "doubted", "a").await;
    eventually_eq("the feed to be repaired", "1", async || counted(sb, "doubted").await).await;
    rig.assert_running();
}

pub async fn starts_over_after_a_wipe(rig: &mut Rig) {
    let sb = &rig.sb;
    let worker = worker_at_rest(sb, &["kept", "doomed"]).await;
    sb.nats().kill();
    add_key(sb, "kept", "a").await;
    sb.api().delete("v1", "ConfigMap", "default/doomed").await;
    sb.nats().wipe().await;
    eventually_eq("a change during the outage", "1", async || counted(sb, "kept").await).await;
    eventually("a deletion that has no tombstone", async || worker.log().contains("doomed left the feed"))
        .await;

    let version =
        async || sb.api().field("v1", "ConfigMap", "default/kept", "/metadata/resourceVersion").await;
    let settled = version().await;
    consistently("no more writes", Duration::from_secs(1), async || version().await == settled).await;
    rig.assert_running();
}
