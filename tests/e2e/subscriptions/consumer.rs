//! An ordinary durable consumer, made with nothing of kubebus's.

use async_nats::{
    Client,
    jetstream::{self, consumer::pull},
};
use cloudevents::{AttributesReader, Event};
use futures::StreamExt;
use kubebus_sandbox::{PATIENCE, eventually};
use serde_json::Value;

pub struct Consumer(jetstream::consumer::Consumer<pull::Config>);

impl Consumer {
    pub async fn new(client: Client, subscription: &str, name: &str) -> Self {
        let context = jetstream::new(client);
        let config =
            pull::Config { durable_name: Some(name.into()), max_ack_pending: -1, ..Default::default() };
        let stream = format!("kubebus_default_events_{subscription}");
        let make = async || context.create_consumer_on_stream(config.clone(), &stream).await;
        Self(eventually("a consumer", make).await)
    }

    /// Waits for so many events, and acknowledges them.
    pub async fn events(&self, count: usize) -> Vec<Value> {
        let mut events = Vec::new();
        let reading = async {
            while events.len() < count {
                let batch = self.0.batch().max_messages((count - events.len()).min(500));
                let mut messages = batch.expires(std::time::Duration::from_secs(1)).messages().await.unwrap();
                while let Some(Ok(message)) = messages.next().await {
                    events.push(checked(&message.payload));
                    message.ack().await.unwrap();
                }
            }
        };
        let in_time = tokio::time::timeout(PATIENCE, reading).await.is_ok();
        assert!(
            in_time,
            "{} of {count} events came: {:?}",
            events.len(),
            Vec::from_iter(events.iter().rev().take(20).map(told))
        );
        events
    }

    /// Asserts what the next events tell.
    pub async fn expect(&self, expected: &[&str]) {
        assert_eq!(Vec::from_iter(self.events(expected.len()).await.iter().map(told)), expected);
    }
}

/// An event that the CloudEvents SDK accepts, and that has a trace.
pub fn checked(body: &[u8]) -> Value {
    let event: Event = serde_json::from_slice(body).unwrap();
    assert_eq!((event.specversion().as_str(), event.datacontenttype()), ("1.0", Some("application/json")));
    assert!(event.time().is_some() && event.extension("traceparent").unwrap().to_string().starts_with("00-"));
    serde_json::from_slice(body).unwrap()
}

/// An event in a few words, such as `updated a 1>2 merged`, with the value `v` of its ConfigMap.
pub fn told(event: &Value) -> String {
    let text = |value: &Value| format!("{:.8}", value.as_str().unwrap_or_default());
    let word = event["type"].as_str().unwrap().strip_prefix("io.kubebus.").unwrap();
    let data = &event["data"];
    if word == "gap" {
        return format!("gap {} {}", data["reason"].as_str().unwrap(), data["objects"]);
    }
    let [before, after] = ["before", "after"].map(|side| text(&data[side]["data"]["v"]));
    let merged = if data["merged"] == true { " merged" } else { "" };
    format!("{word} {} {before}>{after}{merged}", text(&data["name"]))
}
