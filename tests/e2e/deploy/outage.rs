//! Which pods the chart's webhooks hold up while no replica of pps-reconciler answers.

use kubebus_sandbox::{eventually, eventually_eq};
use serde_json::{Value, json};

use super::install::dry_run_pod;
use super::installation::Installation;

pub const STATES_LABEL: &str = "kubebus.io/persistent-pod-states";
const STATE: (&str, &str) = ("apps.kruise.io/v1alpha1", "PersistentPodState");

pub fn state(namespace: &str) -> Value {
    let spec = json!({
        "targetRef": {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db"},
        "requiredPersistentTopology": {"nodeTopologyKeys": ["kubernetes.io/hostname"]},
    });
    let metadata = json!({"namespace": namespace, "name": "db"});
    json!({"apiVersion": STATE.0, "kind": STATE.1, "metadata": metadata, "spec": spec})
}

pub fn pod(namespace: &str) -> Value {
    let owner =
        json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": "1", "controller": true});
    let metadata = json!({"namespace": namespace, "name": "db-0", "ownerReferences": [owner]});
    let spec = json!({"containers": [{"name": "c", "image": "none"}]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
}

pub async fn without_pps_reconciler_only_a_namespace_with_a_state_waits(it: &mut Installation) {
    let api = it.sandbox.api();
    let label_becomes = async |namespace, expected| {
        eventually_eq("the namespace's label", expected, async || {
            api.field("v1", "Namespace", namespace, "/metadata/labels").await[STATES_LABEL].clone()
        })
        .await;
    };
    api.create_namespace("never").await;
    for namespace in ["still", "once"] {
        api.create_namespace(namespace).await;
        eventually("the state to be admitted", async || api.try_create(state(namespace)).await).await;
        label_becomes(namespace, json!("true")).await;
    }
    api.delete(STATE.0, STATE.1, "once/db").await;
    label_becomes("once", Value::Null).await;
    api.patch("v1", "Namespace", "still", json!({"metadata": {"labels": {STATES_LABEL: null}}})).await;
    label_becomes("still", json!("true")).await;

    let replica = it.services.iter_mut().find(|service| service.name().contains("pps-reconciler")).unwrap();
    replica.kill();
    let refusal = eventually("a refusal", async || dry_run_pod(&it.sandbox, &pod("still")).await.err()).await;
    assert!(refusal.message.contains("failed calling webhook \"pods.pps.kubebus.io\""), "{refusal:?}");
    for namespace in ["never", "once"] {
        dry_run_pod(&it.sandbox, &pod(namespace)).await.unwrap();
    }
    replica.restart();
    replica.ready().await;
}
