//! The worker in `examples/python-worker`.

use std::path::Path;
use std::time::Duration;

use kubebus_protocol::feed::Feed;
use kubebus_sandbox::{Sandbox, Service, consistently, eventually, eventually_eq};
use serde_json::{Value, json};

use super::{example, grant, wire::Client};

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

async fn add_key(sb: &Sandbox, key: &str) {
    sb.api().patch("v1", "ConfigMap", "default/app.conf", json!({"data": {key: ""}})).await;
}

pub async fn counts_keys(sb: &Sandbox, interpreter: &Path) -> Service {
    let large = (0..LARGE).map(|n| config_map(&format!("large-{n}"), json!({"k": "x".repeat(400_000)})));
    sb.api().create_all(large.chain([config_map("app.conf", json!({"a": "", "b": ""}))]).collect()).await;
    let worker =
        sb.command(interpreter, ["-B"]).arg(example("python-worker/worker.py")).name("python").spawn();

    worker.logged(&format!("the feed is live with {} objects", LARGE + 1)).await;
    worker.logged("forbidden: ").await;
    grant(sb, "python-worker").await;
    eventually_eq("a refused write to be decided again", "2", async || counted(sb, "app.conf").await).await;
    add_key(sb, "c").await;
    eventually_eq("a change", "3", async || counted(sb, "app.conf").await).await;
    for n in 0..LARGE {
        sb.api().delete("v1", "ConfigMap", &format!("default/large-{n}")).await;
    }
    worker.logged(&format!("default.large-{} left the feed", LARGE - 1)).await;
    sb.api().create(config_map("doomed", json!({}))).await;
    eventually_eq("a new object", "0", async || counted(sb, "doomed").await).await;
    worker
}

/// The watcher is frozen meanwhile, or it would erase the message at once.
pub async fn doubts_a_feed_of_a_newer_version(sb: &Sandbox, worker: &Service, watcher: &Service) {
    let (client, feed) = (Client::connect(sb, "my-test").await, Feed::new("v1", "ConfigMap").labels(LABEL));
    watcher.pause();
    client.publish(&format!("obj.{}.default.later", feed.id()), "2").await;
    worker
        .logged("the feed is unknown: invalid: the message has protocol version 2 and this program speaks 1")
        .await;
    watcher.resume();
    add_key(sb, "d").await;
    eventually_eq("the feed to be repaired", "4", async || counted(sb, "app.conf").await).await;
}

pub async fn starts_over_after_a_wipe(sb: &Sandbox, worker: &Service) {
    sb.nats().kill();
    add_key(sb, "e").await;
    sb.api().delete("v1", "ConfigMap", "default/doomed").await;
    sb.nats().wipe().await;
    eventually_eq("a change during the outage", "5", async || counted(sb, "app.conf").await).await;
    eventually("a deletion that has no tombstone", async || worker.log().contains("doomed left the feed"))
        .await;

    let version =
        async || sb.api().field("v1", "ConfigMap", "default/app.conf", "/metadata/resourceVersion").await;
    let settled = version().await;
    consistently("no more writes", Duration::from_secs(1), async || version().await == settled).await;
}
