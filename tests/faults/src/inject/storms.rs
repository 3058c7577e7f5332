//! Makes the real API server refuse kubebus's calls.

use std::net::TcpListener;
use std::time::Duration;

use http::Method;
use kubebus_sandbox::{Api, Port, Sandbox};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::kinds::{name, text};
use crate::rig::{USER, WORKERS};

const FLOW_CONTROL: &str = "flowcontrol.apiserver.k8s.io/v1";

/// Every write meets an admission webhook that is down, which gives 500.
pub(super) async fn fail_writes(sandbox: &Sandbox, lasting: impl Future<Output = ()>) {
    let closed = Port::reserve();
    let ours = format!("request.userInfo.groups.exists(group, group in ['{USER}', '{WORKERS}'])");
    with(sandbox.api(), &[webhook(&ours, &closed)], lasting).await;
}

/// kubebus gets a priority level with one seat and no queue, and another user's calls hang in that seat.
/// Every other call gives 429, with the server's own `Retry-After`. With a `namespace`, only calls
/// in that are affected.
pub(super) async fn throttle(sandbox: &Sandbox, namespace: Option<&str>, lasting: impl Future<Output = ()>) {
    let port = Port::reserve();
    let _never_answers = TcpListener::bind(port.address()).expect("listen for the webhook");
    let limited = json!({"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}});
    let level = json!({
        "apiVersion": FLOW_CONTROL,
        "kind": "PriorityLevelConfiguration",
        "metadata": {"name": "storm"},
        "spec": {"type": "Limited", "limited": limited},
    });
    let mut rule = json!({
        "subjects": [{"kind": "Group", "group": {"name": USER}}, {"kind": "Group", "group": {"name": WORKERS}}],
        "resourceRules": [{
            "verbs": ["*"],
            "apiGroups": ["*"],
            "resources": ["*"],
            "namespaces": [namespace.unwrap_or("*")],
            "clusterScope": namespace.is_none(),
        }],
    });
    if namespace.is_none() {
        rule["nonResourceRules"] = json!([{"verbs": ["*"], "nonResourceURLs": ["*"]}]);
    }
    let schema = json!({
        "apiVersion": FLOW_CONTROL,
        "kind": "FlowSchema",
        "metadata": {"name": "storm"},
        "spec": {"matchingPrecedence": 50, "priorityLevelConfiguration": {"name": "storm"}, "rules": [rule]},
    });
    let hog = Api::connect(&sandbox.control_plane().user_kubeconfig("hog", Some(USER))).await;
    let sit = async {
        let path =
            format!("/api/v1/namespaces/{}/configmaps?dryRun=All&timeout=2s", namespace.unwrap_or("default"));
        let body = json!({"metadata": {"name": "hog"}});
        loop {
            _ = hog.request(Method::POST, &path, Some(&body)).await;
            sleep(Duration::from_millis(5)).await;
        }
    };
    with(sandbox.api(), &[webhook("request.userInfo.username == 'hog'", &port), level, schema], async {
        tokio::select! {
            () = lasting => {}
            () = sit => {}
        }
    })
    .await;
}

async fn with(api: &Api, objects: &[Value], meanwhile: impl Future<Output = ()>) {
    for object in objects {
        api.apply(object.clone()).await;
    }
    meanwhile.await;
    for object in objects.iter().rev() {
        api.delete(text(&object["apiVersion"]), text(&object["kind"]), name(object)).await;
    }
}

/// A webhook for every write for which `condition` holds.
fn webhook(condition: &str, port: &Port) -> Value {
    json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "storm"},
        "webhooks": [{
            "name": "storm.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Fail",
            "clientConfig": {"url": format!("https://{port}/")},
            "rules": [{"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*/*"]}],
            "matchConditions": [{"name": "user", "expression": condition}],
        }],
    })
}
