//! Whether real pods could be scheduled to simulated nodes.

use std::time::Duration;

use kubebus_kube::{Api, Call, Failure, query};
use kubebus_protocol::{Finding, names::SIMULATED_LABEL};
use serde_json::Value;

use super::items;

/// Nodes are made in batches of one shape, so a sample shows the mistake.
const SAMPLE: &str = "250";

/// There is no finding if the watcher may not list nodes, since then it serves no worker that simulates them.
pub(super) async fn check(api: &Api) -> Result<Option<Finding>, Failure> {
    let list = async |selector: &str| {
        let path = format!("/api/v1/nodes{}", query(&[("labelSelector", selector), ("limit", SAMPLE)]));
        match api.call(Call::default().to(&path, None), Duration::from_secs(3)).await {
            Err(failure) if failure.code() == 403 => Ok(Value::Null),
            answer => answer?.json::<Value>(),
        }
    };
    let simulated = list(SIMULATED_LABEL).await?;
    let Some(open) = items(&simulated["items"]).find(|node| takes_any_pod(node)) else { return Ok(None) };
    let others = list(&format!("!{SIMULATED_LABEL}")).await?;
    let has_kubelet =
        |node: &Value| node["status"]["nodeInfo"]["bootID"].as_str().is_some_and(|id| !id.is_empty());
    Ok(items(&others["items"]).any(has_kubelet).then(|| {
        let name = open["metadata"]["name"].as_str().unwrap_or_default();
        Finding::warning(
            "nodes",
            format!("the simulated node {name} has no taint, so pods that are meant for the real nodes can land on it and never run"),
            format!("run `kubectl taint nodes -l {SIMULATED_LABEL} kwok.x-k8s.io/node=fake:NoSchedule --overwrite`"),
        )
    }))
}

/// Kubernetes' own taints do not count, because they go once the node is Ready.
fn takes_any_pod(node: &Value) -> bool {
    let is_passing =
        |taint: &Value| taint["key"].as_str().is_some_and(|key| key.starts_with("node.kubernetes.io/"));
    items(&node["spec"]["taints"]).all(|taint| taint["effect"] == "PreferNoSchedule" || is_passing(taint))
}
