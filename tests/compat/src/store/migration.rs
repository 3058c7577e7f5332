//! What today's build changes, once, in what a release has stored.

use std::path::Path;

use kubebus_faults::Runner;
use kubebus_faults::schedule::Who;
use kubebus_sandbox::eventually_eq;
use serde_json::{Value, json};

/// Today's lease-renewer gives each simulated node a label and a Hostname, and changes nothing else in it.
/// The release's then runs again.
pub async fn label_nodes(runner: &Runner<'_>, old: &Path, new: &Path) {
    let nodes = async || {
        let mut nodes = runner.sandbox().api().list("v1", "Node", "").await;
        for node in &mut nodes {
            node["metadata"]["resourceVersion"] = Value::Null;
            node["metadata"]["managedFields"] = Value::Null;
        }
        nodes
    };
    let mut expected = nodes().await;
    for node in &mut expected {
        node["metadata"]["labels"]["kubebus.io/simulated"] = json!("true");
        node["status"]["addresses"] = json!([{"type": "Hostname", "address": node["metadata"]["name"]}]);
    }
    let renewers = [Who::Both("lease-renewer")];
    for kubebus in [new, old] {
        runner.stop(&renewers).await;
        runner.start(&renewers, kubebus).await;
        eventually_eq("the nodes to differ only by their label and Hostname", expected.clone(), nodes).await;
    }
}
