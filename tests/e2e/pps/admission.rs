//! Both webhooks, as the API server calls them.

use kubebus_sandbox::{ApiError, eventually};
use serde_json::{Value, json};

use super::rig::Rig;
use super::space::{HOST, MARKER, PREFERRED, SAVED, SWITCH, Space, ZONE, merged, zoned};

pub fn unowned_pod(space: &Space, name: &str) -> Value {
    merged(space.pod(&Value::Null, name), json!({"metadata": {"ownerReferences": null}}))
}

pub async fn a_preferred_host_adds_one_term_and_the_marker(rig: &Rig) {
    let space = rig.space("preferred").await;
    let web = space.stateful_set("web", json!({SWITCH: "true", PREFERRED: HOST}), json!({})).await;
    let pod = space.run(&web, "web-0", "n1").await;
    assert_eq!(pod["metadata"]["annotations"], Value::Null);
    space.records_become("web", "web-0@n1").await;
    space.delete(&pod).await;
    let again = merged(space.pod(&web, "web-0"), json!({"metadata": {"annotations": {"mine": "kept"}}}));
    let again = space.api.create(again).await;
    let term = json!({"weight": 100, "preference": {"matchExpressions": [{"key": HOST, "operator": "In", "values": ["n1"]}]}});
    let affinity = json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}});
    assert_eq!((&again["spec"]["affinity"], &again["spec"]["nodeSelector"]), (&affinity, &Value::Null));
    assert_eq!(again["metadata"]["annotations"], json!({"mine": "kept", MARKER: "web"}));
}

pub async fn a_saved_annotation_returns_only_on_request(rig: &Rig) {
    const ADDRESS: &str = "cni.projectcalico.org/podIP";
    const RESTORE: &str = "kubebus.io/restore-pod-annotations";
    let space = rig.space("restore").await;
    let ledger =
        space.shard_set("ledger", merged(zoned(), json!({SAVED: ADDRESS})), json!({"replicas": 1})).await;
    let pod = space.run(&ledger, "ledger-0", "n1").await;
    space.patch(&pod, json!({"metadata": {"annotations": {ADDRESS: "10.0.0.5/32"}}})).await;
    let record =
        json!({"nodeName": "n1", "nodeTopologyLabels": {ZONE: "a"}, "annotations": {ADDRESS: "10.0.0.5/32"}});
    space.field_becomes("ledger", "/status/podStates/ledger-0", record).await;
    space.delete(&pod).await;
    let again = space.dry_run(&space.pod(&ledger, "ledger-0")).await.unwrap();
    assert_eq!(again["spec"]["nodeSelector"], json!({ZONE: "a"}));
    assert_eq!(again["metadata"]["annotations"], json!({MARKER: "ledger"}));

    space.patch(&ledger, json!({"metadata": {"annotations": {RESTORE: "true"}}})).await;
    space
        .field_becomes(
            "ledger",
            "/metadata/annotations",
            json!({RESTORE: "true", "kubebus.io/generated": "true"}),
        )
        .await;
    let again = space.api.create(space.pod(&ledger, "ledger-0")).await;
    assert_eq!(again["metadata"]["annotations"], json!({MARKER: "ledger", ADDRESS: "10.0.0.5/32"}));
}

pub async fn bad_objects_are_denied_with_the_fields_name(rig: &Rig) {
    let space = rig.space("denied").await;
    let denied = |result: Result<Value, ApiError>, causes: &[&str]| {
        let error = result.expect_err(causes[0]);
        assert!(error.code == 400 && causes.iter().all(|cause| error.message.contains(cause)), "{error}");
    };
    let keys = space.keys_field();
    let web = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "not-yet"}});
    let bad = json!({
        "requiredPersistentTopology": {keys: []},
        "preferredPersistentTopology": [{"weight": 101, "preference": {keys: [HOST]}}],
    });
    denied(
        space.dry_run(&space.state_for("bad", &web, bad)).await,
        &["spec.preferredPersistentTopology[0].weight", &format!("spec.requiredPersistentTopology.{keys}")],
    );
    let deployment = merged(web.clone(), json!({"kind": "Deployment"}));
    denied(
        space.dry_run(&space.state_for("bad", &deployment, json!({}))).await,
        &["spec.targetRef.kind", "kruise-configuration", "needs requiredPersistentTopology"],
    );

    let first = space.hand_written("first", &web, json!({})).await;
    let moved = json!({"spec": {"targetRef": {"apiVersion": "apps/v1beta2"}}});
    denied(space.try_patch(&first, moved).await, &["spec.targetRef: cannot be changed"]);
    space.patch(&first, json!({"spec": space.requiring(&[HOST])})).await;
    let second = space.state_for("second", &web, space.requiring(&[ZONE]));
    let error = eventually("a second object to be denied", async || space.dry_run(&second).await.err()).await;
    denied(Err(error), &["first already targets StatefulSet not-yet"]);
    space.delete(&first).await;
    space.api.create(second).await;
}

pub async fn only_the_controller_and_a_live_object_pin(rig: &Rig) {
    let space = rig.space("no-pin").await;
    let web = space.stateful_set("web", json!({}), json!({})).await;
    let state = space.hand_written("held", &web, json!({})).await;
    let pod = space.run(&web, "web-0", "n1").await;
    space.records_become("held", "web-0@n1").await;
    space.delete(&pod).await;
    assert_eq!(space.pinned_zone(&web, "web-0").await.unwrap(), "a");

    let other = space.stateful_set("other", json!({}), json!({})).await;
    let mut shared = space.pod(&other, "web-0");
    let bystander = merged(pod["metadata"]["ownerReferences"][0].clone(), json!({"controller": false}));
    shared["metadata"]["ownerReferences"].as_array_mut().unwrap().insert(0, bystander);
    assert_eq!(space.dry_run(&shared).await.unwrap()["spec"]["nodeSelector"], Value::Null);

    space.patch(&state, json!({"metadata": {"finalizers": ["example.com/hold"]}})).await;
    space.delete(&state).await;
    assert_eq!(space.pinned_zone(&web, "web-0").await.unwrap(), Value::Null);
    let rival = space.dry_run(&space.state_for("rival", &web, space.requiring(&[ZONE]))).await;
    assert!(rival.unwrap_err().message.contains("held already targets"));
}
