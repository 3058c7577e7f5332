//! A client that knows only `docs/protocol.md`.

use async_nats::{ConnectOptions, HeaderMap};
use kubebus_protocol::codec;
use kubebus_sandbox::{PATIENCE, Sandbox};
use serde_json::{Value, json};

use super::Rig;

pub struct Client(async_nats::Client);

fn headers(version: &str) -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert("Kubebus-Protocol", version);
    headers
}

impl Client {
    pub async fn connect(sb: &Sandbox, worker: &str) -> Self {
        let options = ConnectOptions::new().custom_inbox_prefix(format!("kubebus.default.inbox.{worker}"));
        Self(options.request_timeout(Some(PATIENCE)).connect(sb.nats_url()).await.unwrap())
    }

    /// The answer to a request on `kubebus.default.<topic>`, sent as protocol `version`.
    pub async fn ask(&self, topic: &str, version: &str, body: &Value) -> Value {
        let subject = format!("kubebus.default.{topic}");
        let body = codec::encode(body).unwrap();
        let answer = self.0.request_with_headers(subject, headers(version), body.into()).await.unwrap();
        codec::decode(&answer.payload).unwrap()
    }

    /// Stores an empty message in the stream that holds `kubebus.default.<topic>`.
    pub async fn publish(&self, topic: &str, version: &str) {
        self.0
            .request_with_headers(format!("kubebus.default.{topic}"), headers(version), "".into())
            .await
            .unwrap();
    }
}

pub async fn only_this_major_version_is_served(Rig { sb, .. }: &Rig) {
    let client = Client::connect(sb, "my-test").await;
    // Any ServiceAccount may ask what it is allowed to do.
    let target =
        json!({"api_version": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview", "later": 1});
    let intent =
        json!({"verb": "create", "target": target, "body": {"spec": {"namespace": "default"}}, "later": [1]});
    let requests = [
        ("want.my-test.Node", json!({"feed": {"version": "v1", "kind": "Node", "later": 1}, "later": {}})),
        ("enrol.my-test", json!({"later": 1})),
        ("write.my-test", json!({"intent": intent, "later": "x"})),
    ];
    for (topic, body) in requests {
        let answer = client.ask(topic, "1.9", &body).await;
        assert!(answer["ok"].is_object(), "{topic}: {answer}");
        let refusal = &client.ask(topic, "2", &body).await["refused"];
        let message = "the message uses protocol version 2 and this program speaks 1: upgrade it";
        assert_eq!((&refusal["code"], &refusal["message"]), (&json!("invalid"), &json!(message)), "{topic}");
    }
}
