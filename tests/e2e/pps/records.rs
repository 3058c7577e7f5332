//! What is recorded, and when it is dropped.

use serde_json::json;

use super::rig::Rig;
use super::space::{ALPHA, BETA, HOST, PREFERRED, REQUIRED, SAVED, STATE, SWITCH, ZONE, merged, zoned};

pub async fn a_custom_workload_keeps_records_until_it_is_scaled_down(rig: &Rig) {
    let space = rig.space("custom-replicas").await;
    let cache =
        space.shard_set("cache", json!({SWITCH: "true", PREFERRED: HOST}), json!({"replicas": 2})).await;
    space.run(&cache, "cache-0", "n1").await;
    let second = space.run(&cache, "cache-1", "n2").await;
    space.records_become("cache", "cache-0@n1 cache-1@n2").await;
    space.delete(&second).await;
    space.settle("cache", &cache).await;
    assert_eq!(space.records("cache").await, "cache-0@n1 cache-1@n2");
    space.patch(&cache, json!({"spec": {"replicas": 1}})).await;
    space.records_become("cache", "cache-0@n1").await;
}

pub async fn a_custom_workload_that_skips_an_ordinal_keeps_its_pins(rig: &Rig) {
    let space = rig.space("skipped-ordinal").await;
    let db = space.shard_set("db", zoned(), json!({"replicas": 2})).await;
    space.run(&db, "db-0", "n1").await;
    let last = space.run(&db, "db-2", "n2").await;
    space.records_become("db", "db-0@n1 db-2@n2").await;
    space.delete(&last).await;
    space.settle("db", &db).await;
    assert_eq!(space.pinned_zone(&db, "db-2").await.unwrap(), "b");
}

pub async fn a_required_label_that_the_node_lacks_is_reported(rig: &Rig) {
    let space = rig.space("misspelt").await;
    let web = space.stateful_set("web", json!({SWITCH: "true", REQUIRED: "zoen"}), json!({})).await;
    space.run(&web, "web-0", "n1").await;
    assert!(
        space
            .warning("web", "RequiredLabelMissing")
            .await
            .contains("web-0 is not pinned by the required label zoen")
    );
}

pub async fn ordinals_count_from_the_start_ordinal(rig: &Rig) {
    let space = rig.space("start-ordinal").await;
    let web = space.stateful_set("web", zoned(), json!({"replicas": 2, "ordinals": {"start": 5}})).await;
    let pods = [space.run(&web, "web-0", "n1").await, space.run(&web, "web-5", "n2").await];
    space.records_become("web", "web-0@n1 web-5@n2").await;
    space.delete(&pods[1]).await;
    space.delete(&pods[0]).await;
    space.records_become("web", "web-5@n2").await;
    let again = merged(space.pod(&web, "web-5"), json!({"spec": {"nodeSelector": {"disk": "ssd"}}}));
    assert_eq!(space.api.create(again).await["spec"]["nodeSelector"], json!({"disk": "ssd", ZONE: "b"}));
}

pub async fn a_record_follows_annotations_and_labels(rig: &Rig) {
    let space = rig.space("rebuild").await;
    rig.node("relabelled", "c").await;
    let annotations = merged(zoned(), json!({SAVED: "address"}));
    let ledger = space.shard_set("ledger", annotations, json!({"replicas": 1})).await;
    let record = "/status/podStates/ledger-0";
    let start = async |address| {
        let pod = space.run(&ledger, "ledger-0", "relabelled").await;
        space.patch(&pod, json!({"metadata": {"annotations": {"address": address, "other": "x"}}})).await;
        space.field_becomes("ledger", &format!("{record}/annotations"), json!({"address": address})).await;
        pod
    };
    let pod = start("10.0.0.5").await;
    space.delete(&pod).await;
    let pod = start("10.0.0.9").await;
    space.patch(&pod, json!({"metadata": {"annotations": {"address": null}}})).await;
    space.api.patch("v1", "Node", "relabelled", json!({"metadata": {"labels": {ZONE: "d"}}})).await;
    space
        .field_becomes("ledger", record, json!({"nodeName": "relabelled", "nodeTopologyLabels": {ZONE: "d"}}))
        .await;
}

pub async fn when_deleted_keeps_records_until_the_workload_goes(rig: &Rig) {
    let space = rig.space("when-deleted").await;
    let web = space.stateful_set("web", json!({}), json!({"replicas": 0})).await;
    space.hand_written("kept", &web, json!({"persistentPodStateRetentionPolicy": "WhenDeleted"})).await;
    let pod = space.run(&web, "web-3", "n2").await;
    space.records_become("kept", "web-3@n2").await;
    space.delete(&pod).await;
    space.settle("kept", &web).await;
    assert_eq!(space.records("kept").await, "web-3@n2");
    space.delete(&web).await;
    space.field_becomes("kept", "/status", json!({"observedGeneration": 1})).await;
}

pub async fn without_a_replica_count_pods_are_recorded_and_never_pruned(rig: &Rig) {
    let space = rig.space("no-replicas").await;
    let cache = space.shard_set("cache", zoned(), json!({"replicas": "three"})).await;
    let pod = space.run(&cache, "cache-7", "n1").await;
    space.records_become("cache", "cache-7@n1").await;
    space.delete(&pod).await;
    space.settle("cache", &cache).await;
    assert_eq!(space.records("cache").await, "cache-7@n1");
}

pub async fn at_zero_replicas_an_active_pod_keeps_its_record(rig: &Rig) {
    let space = rig.space("zero-replicas").await;
    let web = space.stateful_set("web", zoned(), json!({"replicas": 2})).await;
    let pods = [space.run(&web, "web-0", "n1").await, space.run(&web, "web-1", "n2").await];
    space.records_become("web", "web-0@n1 web-1@n2").await;
    space.delete(&pods[1]).await;
    space.patch(&web, json!({"spec": {"replicas": 0}})).await;
    space.records_become("web", "web-0@n1").await;
    space.api.patch_status("v1", "Pod", &space.key("web-0"), json!({"status": {"phase": "Failed"}})).await;
    space.records_become("web", "").await;
}

pub async fn a_terminating_custom_workload_loses_its_records(rig: &Rig) {
    let space = rig.space("terminating").await;
    let cache = space.shard_set("cache", zoned(), json!({"replicas": 1})).await;
    space.patch(&cache, json!({"metadata": {"finalizers": ["example.com/hold"]}})).await;
    space.run(&cache, "cache-0", "n1").await;
    space.records_become("cache", "cache-0@n1").await;
    space.delete(&cache).await;
    space.field_becomes("cache", "/status", json!({"observedGeneration": 1})).await;
}

pub async fn a_pod_is_recorded_once_its_node_can_be_read(rig: &Rig) {
    let space = rig.space("late-node").await;
    let web = space.stateful_set("web", zoned(), json!({})).await;
    space.run(&web, "web-0", "late").await;
    space.settle("web", &web).await;
    assert_eq!(space.records("web").await, "");
    rig.node("late", "e").await;
    space.records_become("web", "web-0@late").await;
}

pub async fn a_pin_outlives_its_node_is_reported_and_can_be_dropped(rig: &Rig) {
    let space = rig.space("lost-node").await;
    rig.node("doomed", "f").await;
    let web = space.stateful_set("web", json!({SWITCH: "true", REQUIRED: HOST}), json!({})).await;
    let pod = space.run(&web, "web-0", "doomed").await;
    space.records_become("web", "web-0@doomed").await;
    space.delete(&pod).await;
    space.api.delete("v1", "Node", "doomed").await;
    let message = space.warning("web", "PinnedNodeGone").await;
    assert!(message.contains("web-0") && message.contains("kubernetes.io/hostname=doomed"), "{message}");

    let stuck = space.api.create(space.pod(&web, "web-0")).await;
    assert_eq!(stuck["spec"]["nodeSelector"], json!({HOST: "doomed"}));
    let hint = space.warning("web-0", "PinnedNodeGone").await;
    let command = hint.split_once("kubectl ").unwrap().1;
    rig.sandbox.kubectl(command.split(' ').map(|word| word.trim_matches('\''))).await.success();
    space.delete(&stuck).await;
    assert_eq!(space.api.create(space.pod(&web, "web-0")).await["spec"]["nodeSelector"], json!(null));
}

pub async fn a_target_at_a_retired_version_is_read_at_the_listed_one(rig: &Rig) {
    let space = rig.space("retired-version").await;
    let cache = space.shard_set("cache", json!({}), json!({"replicas": 1})).await;
    space
        .hand_written("old", &cache, json!({"targetRef": {"apiVersion": "demo.example.com/v1alpha1"}}))
        .await;
    let pod = space.run(&cache, "cache-0", "n2").await;
    space.records_become("old", "cache-0@n2").await;
    space.delete(&pod).await;
    assert_eq!(space.pinned_zone(&cache, "cache-0").await.unwrap(), "b");
    space.patch(&cache, json!({"spec": {"replicas": 0}})).await;
    space.records_become("old", "").await;
}

pub async fn a_kind_that_is_not_served_is_not_a_missing_workload(rig: &Rig) {
    let space = rig.space("not-served").await;
    let advanced = json!({"apiVersion": BETA, "kind": "StatefulSet", "metadata": {"name": "db"}});
    space.hand_written("db", &advanced, json!({})).await;
    let status = json!({"observedGeneration": 1, "podStates": {"db-0": {"nodeName": "n1"}}});
    space.api.patch_status(ALPHA, STATE, &space.key("db"), json!({"status": status})).await;
    assert!(space.warning("db", "KindUnreadable").await.contains("does not serve StatefulSet"));
    assert_eq!(space.records("db").await, "db-0@n1");
}

pub async fn a_large_scale_down_drops_every_record(rig: &Rig) {
    let space = rig.space("large").await;
    let web = space.stateful_set("web", zoned(), json!({"replicas": 1})).await;
    space.generated("web").await;
    let names = (0..100).map(|n| format!("web-{n}")).chain(["no/pod-7".into()]);
    let records: serde_json::Map<_, _> = names.map(|name| (name, json!({"nodeName": "n1"}))).collect();
    let status = json!({"observedGeneration": 1, "podStates": records});
    space.api.patch_status(ALPHA, STATE, &space.key("web"), json!({"status": status})).await;
    space.records_become("web", "web-0@n1").await;
    assert_eq!(
        space.pinned_zone(&web, "web-0").await.unwrap(),
        json!(null),
        "a record with no label pins nothing"
    );
}
