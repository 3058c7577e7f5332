//! PersistentPodStates made from a workload's annotations, and the whitelist.

use http::Method;
use kubebus_sandbox::eventually;
use serde_json::json;

use super::rig::Rig;
use super::space::{ALPHA, HOST, PREFERRED, REQUIRED, SAVED, SWITCH, Space, ZONE, zoned};

pub async fn a_generated_object_follows_its_workload(rig: &Rig) {
    let space = rig.space("generated").await;
    let annotations = json!({SWITCH: "true", REQUIRED: format!("{ZONE}, rack,"), PREFERRED: HOST});
    let web = space.stateful_set("web", annotations, json!({})).await;
    let first = space.generated("web").await;
    let keys = space.keys_field();
    let spec = json!({
        "targetRef": {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "web"},
        "requiredPersistentTopology": {keys: [ZONE, "rack"]},
        "preferredPersistentTopology": [{"weight": 100, "preference": {keys: [HOST]}}],
    });
    assert_eq!(first["spec"], spec);
    assert_eq!(first["metadata"]["ownerReferences"], space.pod(&web, "web-0")["metadata"]["ownerReferences"]);

    space.delete(&first).await;
    assert_eq!(space.generated("web").await["spec"], spec);
    space.patch(&first, json!({"spec": {"preferredPersistentTopology": null}})).await;
    space.field_becomes("web", "/spec", spec).await;
    space.patch(&web, json!({"metadata": {"annotations": {SAVED: "address"}}})).await;
    space.field_becomes("web", "/spec/persistentPodAnnotations", json!([{"key": "address"}])).await;
    space.field_becomes("web", "/status/observedGeneration", json!(4)).await;
    space.patch(&web, json!({"metadata": {"annotations": {SWITCH: null}}})).await;
    eventually("the generated object to go", async || space.state("web").await.is_none()).await;
}

pub async fn a_retention_policy_on_a_generated_object_stays_with_its_records(rig: &Rig) {
    let space = rig.space("retention").await;
    let web = space.stateful_set("web", zoned(), json!({"replicas": 5})).await;
    let policy = json!({"spec": {"persistentPodStateRetentionPolicy": "WhenDeleted"}});
    space.patch(&space.generated("web").await, policy).await;
    let mut pods = Vec::new();
    for ordinal in 0..5 {
        pods.push(space.run(&web, &format!("web-{ordinal}"), "n1").await);
    }
    let all = "web-0@n1 web-1@n1 web-2@n1 web-3@n1 web-4@n1";
    space.records_become("web", all).await;
    space
        .patch(&web, json!({"metadata": {"annotations": {SAVED: "address"}}, "spec": {"replicas": 1}}))
        .await;
    space.field_becomes("web", "/spec/persistentPodAnnotations", json!([{"key": "address"}])).await;
    for pod in &pods[1..] {
        space.delete(pod).await;
    }
    space.settle("web", &web).await;
    assert_eq!(space.records("web").await, all);
    assert_eq!(space.generated("web").await["spec"]["persistentPodStateRetentionPolicy"], "WhenDeleted");
}

/// The test plays the garbage collector.
pub async fn an_orphaned_object_is_adopted_with_its_records(rig: &Rig) {
    let space = rig.space("orphaned").await;
    let web = space.stateful_set("web", zoned(), json!({})).await;
    let pod = space.run(&web, "web-0", "n2").await;
    space.records_become("web", "web-0@n2").await;
    space.delete(&pod).await;
    let path = space.api.path("apps/v1", "StatefulSet", "orphaned/web").await + "?propagationPolicy=Orphan";
    space.api.request(Method::DELETE, &path, None).await.unwrap();
    let first =
        space.patch(&space.generated("web").await, json!({"metadata": {"ownerReferences": null}})).await;
    space.patch(&web, json!({"metadata": {"finalizers": null}})).await;
    space.patch(&first, json!({"spec": {"persistentPodAnnotations": [{"key": "seen"}]}})).await;
    space.field_becomes("web", "/status/observedGeneration", json!(2)).await;

    let again =
        space.stateful_set("web", json!({SWITCH: "true", REQUIRED: ZONE, SAVED: "address"}), json!({})).await;
    space.field_becomes("web", "/metadata/ownerReferences/0/uid", again["metadata"]["uid"].clone()).await;
    let adopted = space.generated("web").await;
    assert_eq!(adopted["metadata"]["uid"], first["metadata"]["uid"]);
    assert_eq!(adopted["spec"]["persistentPodAnnotations"], json!([{"key": "address"}]));
    assert_eq!(space.pinned_zone(&again, "web-0").await.unwrap(), "b");
}

pub async fn a_workload_whose_stateful_set_owns_the_pods_leaves_it_the_name(rig: &Rig) {
    let space = rig.space("indirect").await;
    let games = space.shard_set("games", zoned(), json!({"replicas": 1})).await;
    space.generated("games").await;
    let set = space.stateful_set("games", json!({}), json!({})).await;
    let owners = &space.pod(&games, "any")["metadata"]["ownerReferences"];
    space.patch(&set, json!({"metadata": {"ownerReferences": owners}})).await;
    assert!(space.warning("games", "PodsOwnedIndirectly").await.contains("StatefulSet games owns them"));

    space.patch(&set, json!({"metadata": {"annotations": zoned()}})).await;
    space.run(&set, "games-0", "n2").await;
    space.records_become("games", "games-0@n2").await;
    assert_eq!(space.generated("games").await["spec"]["targetRef"]["kind"], "StatefulSet");
}

pub async fn a_hand_written_object_of_the_same_name_is_reported_and_left_alone(rig: &Rig) {
    let space = rig.space("name-clash").await;
    let web = space.stateful_set("web", json!({}), json!({})).await;
    let mine = space.hand_written("web", &web, json!({})).await;
    space.patch(&web, json!({"metadata": {"annotations": {SWITCH: "true", PREFERRED: HOST}}})).await;
    assert!(space.warning("web", "NameClash").await.contains("is not owned by StatefulSet web"));

    let pod = space.run(&web, "web-0", "n1").await;
    space.records_become("web", "web-0@n1").await;
    space.delete(&pod).await;
    space.patch(&web, json!({"metadata": {"annotations": {SWITCH: null}}, "spec": {"replicas": 0}})).await;
    space.records_become("web", "").await;
    let after = space.state("web").await.expect("the hand-written object");
    assert_eq!((&after["metadata"]["uid"], &after["spec"]), (&mine["metadata"]["uid"], &mine["spec"]));
}

pub async fn a_workload_that_is_targeted_already_gets_no_second_object(rig: &Rig) {
    let space = rig.space("target-clash").await;
    let web = space.stateful_set("web", json!({}), json!({})).await;
    let mine = space.hand_written("mine", &web, json!({})).await;
    space.settle("mine", &web).await;
    space.patch(&web, json!({"metadata": {"annotations": zoned()}})).await;
    assert!(space.warning("web", "NameClash").await.contains("mine already targets StatefulSet web"));
    assert_eq!(space.state("web").await, None);
    space.delete(&mine).await;
    space.generated("web").await;
}

pub async fn the_whitelist_is_followed_live(rig: &mut Rig) {
    let space = rig.space("whitelist").await;
    rig.whitelist(&["ShardSet", "LateSet"]).await;
    rig.install_custom_kind("LateSet", true).await;
    let spec = json!({"replicas": 3, "size": 1});
    let late = space.workload(("demo.example.com/v1", "LateSet"), "late", zoned(), spec).await;
    let cache = space.shard_set("cache", zoned(), json!({"replicas": 2})).await;
    for (workload, name) in [(&late, "late"), (&cache, "cache")] {
        let pods = [0, 1].map(|ordinal| format!("{name}-{ordinal}"));
        let pods = [space.run(workload, &pods[0], "n1").await, space.run(workload, &pods[1], "n2").await];
        space.records_become(name, &format!("{name}-0@n1 {name}-1@n2")).await;
        space.delete(&pods[0]).await;
        space.delete(&pods[1]).await;
    }

    rig.write_whitelist("{").await;
    let config = Space::new(rig.api(), "kruise-system", ALPHA);
    assert!(config.warning("kruise-configuration", "InvalidWhitelist").await.contains("is not JSON"));
    assert_eq!(space.pinned_zone(&cache, "cache-1").await.unwrap(), "b");
    space.shard_set("meanwhile", zoned(), json!({})).await;
    space.generated("meanwhile").await;
    space.api.create(super::admission::unowned_pod(&space, "unrelated")).await;

    let typo = json!({"group": "demo.example.com", "version": "v9", "kind": "ShardSet"});
    let listed = json!({"group": "demo.example.com", "kind": "LateSet"});
    rig.write_whitelist(&json!({"workloads": [typo, listed]}).to_string()).await;
    eventually("the wrong version to be reported", async || {
        let events = rig.api().list("v1", "Event", "kruise-system").await;
        events.iter().any(|event| event["message"].as_str().unwrap().ends_with("demo.example.com/v9"))
    })
    .await;
    assert_eq!(space.records("cache").await, "cache-0@n1 cache-1@n2");

    // A kind that is dropped is reconciled by its scale subresource, or else wants no ordinals.
    rig.whitelist(&[]).await;
    assert!(space.warning("late", "KindNotWhitelisted").await.contains("LateSet"));
    space.records_become("late", "late-0@n1").await;
    space.records_become("cache", "").await;
    eventually("pods to go unpinned", async || space.pinned_zone(&late, "late-0").await.unwrap().is_null())
        .await;
    let edit = json!({"metadata": {"labels": {"still": "editable"}}});
    space.patch(&space.generated("late").await, edit).await;
}
