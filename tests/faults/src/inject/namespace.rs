//! Trouble in one namespace that is not the workload's, with enough pods in it to fill pod-simulator's passes.

use std::time::Duration;

use http::Method;
use kubebus_sandbox::{Api, ApiError, Defect, Sandbox, eventually, is_ready};
use serde_json::json;
use tokio::time::sleep;

use super::storms;
use crate::workload::{NODES, bare_pod};

const NAMESPACE: &str = "troubled";
/// Each of two replicas runs 16 passes at once.
const PODS: usize = 48;

pub(super) async fn hang(sandbox: &Sandbox, lasting: impl Future<Output = ()>) {
    sandbox.api().create_namespace(NAMESPACE).await;
    let webhook = sandbox.break_writes(NAMESPACE, "pods/status", Defect::Hangs(10)).await;
    crowded(sandbox.api(), lasting).await;
    webhook.remove(sandbox).await;
    clear(sandbox.api()).await;
}

pub(super) async fn throttle(sandbox: &Sandbox, lasting: impl Future<Output = ()>) {
    sandbox.api().create_namespace(NAMESPACE).await;
    storms::throttle(sandbox, Some(NAMESPACE), crowded(sandbox.api(), lasting)).await;
    clear(sandbox.api()).await;
}

async fn crowded(api: &Api, lasting: impl Future<Output = ()>) {
    // The API server takes a moment to notice the trouble.
    sleep(Duration::from_secs(1)).await;
    for index in 0..PODS {
        let mut pod = bare_pod(&format!("p{index}"), index % NODES);
        pod["metadata"]["namespace"] = NAMESPACE.into();
        eventually("a pod to be admitted", async || match api.try_create(pod.clone()).await {
            Ok(_) | Err(ApiError { code: 409, .. }) => Ok(()),
            Err(error) => Err(error),
        })
        .await;
    }
    lasting.await;
}

/// Waits until the pods' writes have all landed, and removes the pods.
async fn clear(api: &Api) {
    eventually("every pod of the troubled namespace to run", async || {
        api.list("v1", "Pod", NAMESPACE).await.iter().all(is_ready)
    })
    .await;
    let all = format!("/api/v1/namespaces/{NAMESPACE}/pods");
    api.request(Method::DELETE, &all, Some(&json!({"gracePeriodSeconds": 0})))
        .await
        .expect("delete the pods");
}
