//! Fills NATS's store with a feed, and keeps it full.

use http::Method;
use kubebus_sandbox::{Sandbox, eventually};
use serde_json::json;

use crate::rig::nats_config;

const NAMESPACE: &str = "bulk";
const OBJECTS: u64 = 6;
const OBJECT_BYTES: u64 = 900_000;
/// The account's usage counts each of a stream's three copies.
const FEED_BYTES: u64 = 3 * OBJECTS * OBJECT_BYTES;

pub(super) async fn overfill(sandbox: &Sandbox, lasting: impl Future<Output = ()>) {
    let api = sandbox.api();
    api.create_namespace(NAMESPACE).await;
    for index in 0..OBJECTS {
        let metadata = json!({"namespace": NAMESPACE, "name": format!("c{index}")});
        let data = json!({"k": "x".repeat(OBJECT_BYTES as usize)});
        api.create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}))
            .await;
    }
    let start = || sandbox.kubebus(["tail", "cm", "-n", NAMESPACE]).spawn();
    let mut tail = start();
    let used = eventually("the large feed to be stored", async || {
        // It ends if another fault has taken the watchers away.
        if !tail.is_running() {
            tail = start();
        }
        let page = sandbox.nats().nodes()[0].monitor("jsz?accounts=true&streams=true").await;
        let streams = page["account_details"]
            .as_array()?
            .iter()
            .filter_map(|account| account["stream_detail"].as_array());
        let sizes =
            Vec::from_iter(streams.flatten().filter_map(|stream| {
                Some((stream["name"].as_str()?, 3 * stream["state"]["bytes"].as_u64()?))
            }));
        let stored =
            sizes.iter().any(|(name, bytes)| name.contains("_feed_ConfigMap") && *bytes >= FEED_BYTES);
        stored.then(|| sizes.iter().map(|(_, bytes)| bytes).sum::<u64>())
    })
    .await;

    sandbox.nats().reload(&nats_config((used - FEED_BYTES / 4).cast_signed()));
    lasting.await;
    drop(tail);
    let all = format!("/api/v1/namespaces/{NAMESPACE}/configmaps");
    api.request(Method::DELETE, &all, None).await.expect("delete the large objects");
    sandbox.nats().reload(&nats_config(-1));
}
