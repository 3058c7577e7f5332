//! Pointing the API server at admission webhooks on loopback.

use std::net::SocketAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::Sandbox;
use crate::api::text;

impl Sandbox {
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
