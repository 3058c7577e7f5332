//! Pointing the API server at admission webhooks on loopback, sound or broken.

use std::net::{SocketAddr, TcpListener};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::api::text;
use crate::{Port, Sandbox};

const ADMISSION: &str = "admissionregistration.k8s.io/v1";
const CONFIGURATION: &str = "ValidatingWebhookConfiguration";

/// What is wrong with a [`BrokenWebhook`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Defect {
    /// Nothing listens, and it fails closed: each write gets 500 at once.
    Down,
    /// It never answers, and fails open: each write lands after this many seconds.
    Hangs(u32),
}

/// An admission webhook that does not work. It stays configured until it is removed.
pub struct BrokenWebhook {
    name: String,
    _port: Port,
    _never_answers: Option<TcpListener>,
}

impl BrokenWebhook {
    /// Deletes its configuration.
    pub async fn remove(self, sandbox: &Sandbox) {
        sandbox.api().delete(ADMISSION, CONFIGURATION, &self.name).await;
    }
}

impl Sandbox {
    /// Puts a broken webhook before the writes to one resource, such as `pods/status`, in one namespace. The
    /// API server takes a moment to notice it. Dry runs meet it too.
    pub async fn break_writes(&self, namespace: &str, resource: &str, defect: Defect) -> BrokenWebhook {
        let port = Port::reserve();
        let name = format!("broken-{}", port.number());
        let (policy, seconds, listener) = match defect {
            Defect::Down => ("Fail", 10, None),
            Defect::Hangs(seconds) => {
                ("Ignore", seconds, Some(TcpListener::bind(port.address()).expect("listen")))
            }
        };
        let webhook = json!({
            "name": "broken.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": policy,
            "timeoutSeconds": seconds,
            "clientConfig": {"url": format!("https://{port}/")},
            "rules": [{"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": [resource], "scope": "Namespaced"}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        });
        let metadata = json!({"name": name});
        self.api()
            .create(json!({"apiVersion": ADMISSION, "kind": CONFIGURATION, "metadata": metadata, "webhooks": [webhook]}))
            .await;
        BrokenWebhook { name, _port: port, _never_answers: listener }
    }

    /// Applies the webhook configurations in a YAML text, giving each the next of `servers` in place of its
    /// Service. The servers must use a [`certificate`](Self::certificate) of this sandbox.
    pub async fn register_webhooks(&self, yaml: &str, servers: &[SocketAddr]) {
        let authority = BASE64_STANDARD.encode(std::fs::read(self.ca_file()).expect("read the authority"));
        let configurations: Vec<Value> = serde_saphyr::from_multiple(yaml).expect("parse the configurations");
        for (index, mut configuration) in configurations.into_iter().enumerate() {
            let server = servers[index % servers.len()];
            for webhook in configuration["webhooks"].as_array_mut().expect("a list of webhooks") {
                let url = format!("https://{server}{}", text(&webhook["clientConfig"]["service"]["path"]));
                webhook["clientConfig"] = json!({"url": url, "caBundle": authority});
            }
            self.api().apply(configuration).await;
        }
    }
}
