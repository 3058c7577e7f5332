//! A client of the bus that is written from `docs/protocol.md`, with no code of either build.

use std::collections::BTreeMap;

use async_nats::jetstream::{self, stream::Stream};
use async_nats::{ConnectOptions, HeaderMap};
use futures::TryStreamExt;
use kubebus_sandbox::{Sandbox, eventually};
use serde_json::{Value, json};

use crate::json::text;

/// Refusals that say only that the writer has not judged the intent yet.
const TRANSIENT: [&str; 4] = ["busy", "retry", "timeout", "unavailable"];

pub struct Client {
    worker: &'static str,
    nats: async_nats::Client,
}

impl Client {
    pub async fn connect(sandbox: &Sandbox, worker: &'static str) -> Self {
        let options = ConnectOptions::new().custom_inbox_prefix(format!("kubebus.default.inbox.{worker}"));
        let nats = options.connect(sandbox.nats().nodes()[0].url()).await.expect("connect to NATS");
        Self { worker, nats }
    }

    /// Asks the writer to delete a pod, and gives `ok` or the code of the refusal.
    pub async fn delete(&self, pod: &Value) -> String {
        let meta = &pod["metadata"];
        let intent = json!({
            "verb": "delete",
            "target": {"api_version": "v1", "kind": "Pod", "namespace": meta["namespace"], "name": meta["name"]},
            "uid": meta["uid"],
            "resource_version": meta["resourceVersion"],
        });
        let body = rmp_serde::to_vec_named(&json!({"intent": intent})).unwrap();
        let mut headers = HeaderMap::new();
        headers.insert("Kubebus-Protocol", "1");
        eventually("a writer's answer", async || {
            let subject = format!("kubebus.default.write.{}", self.worker);
            let reply = self.nats.request_with_headers(subject, headers.clone(), body.clone().into()).await;
            let reply: Value =
                rmp_serde::from_slice(&reply.map_err(|error| error.to_string())?.payload).unwrap();
            let code = if reply.get("ok").is_some() { "ok" } else { text(&reply["refused"]["code"]) };
            if TRANSIENT.contains(&code) { Err(reply.to_string()) } else { Ok(code.to_owned()) }
        })
        .await
    }

    /// The stream sequence of each object in each feed, by its subject and resourceVersion.
    pub async fn feed_messages(&self) -> BTreeMap<String, u64> {
        let jetstream = jetstream::new(self.nats.clone());
        let read = async || {
            let mut found = BTreeMap::new();
            let names: Vec<String> = jetstream.stream_names().try_collect().await?;
            for name in names.iter().filter(|name| name.starts_with("kubebus_default_feed_")) {
                found.extend(objects_in(&jetstream.get_stream(name).await?).await?);
            }
            Ok::<_, async_nats::Error>(found)
        };
        eventually("the feeds' messages", read).await
    }
}

async fn objects_in(stream: &Stream) -> Result<BTreeMap<String, u64>, async_nats::Error> {
    let mut found = BTreeMap::new();
    let subjects: Vec<(String, usize)> = stream.info_with_subjects(">").await?.try_collect().await?;
    for (subject, _) in subjects {
        let message = stream.get_last_raw_message_by_subject(&subject).await?;
        let header = |name| message.headers.get(name).map_or("", |value| value.as_str());
        if header("Kubebus-Op") == "put" {
            found.insert(format!("{subject} at {}", header("Kubebus-Resource-Version")), message.sequence);
        }
    }
    Ok(found)
}
