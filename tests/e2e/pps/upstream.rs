//! OpenKruise's own CRDs, which are test data that the repository does not hold.

use std::time::Duration;

use kubebus_sandbox::{consistently, eventually};
use serde_json::json;

use super::rig::Rig;
use super::space::{ALPHA, BETA, HOST, MARKER, STATE, Space, ZONE, zoned};
use super::{admission, generation};
use crate::data;
use crate::harness::{Group, Suite};

pub fn register(suite: &mut Suite) {
    let older = in_one_shape(on_kruise_1_9, "upstream_1_9");
    suite.group(older.exclusive(an_upgrade_of_the_crd_that_loses_keys_is_reported_and_keeps_the_records));
    let newer = in_one_shape(on_kruise_next, "upstream_next");
    suite.group(
        newer
            .shared(a_write_at_the_older_version_that_would_lose_the_keys_is_denied)
            .exclusive(the_shard_set_scenario_plays),
    );
}

/// The scenarios that must pass whichever shape the CRD has.
fn in_one_shape(start: impl AsyncFn() -> Rig + Copy + Send + 'static, label: &str) -> Group<Rig> {
    Group::new(start, |rig| &rig.sandbox)
        .ignored_if(data::is_absent())
        .shared(generation::a_generated_object_follows_its_workload)
        .shared(admission::a_preferred_host_adds_one_term_and_the_marker)
        .shared(admission::bad_objects_are_denied_with_the_fields_name)
        .shared(an_advanced_stateful_set_reserves_ordinals_and_defaults_to_one_replica)
        .labelled(label)
}

async fn on_kruise_1_9() -> Rig {
    let crds = ["statefulsets", "persistentpodstates"]
        .map(|plural| data::read(&format!("crds/kruise-1.9/apps.kruise.io_{plural}.yaml")));
    let rig = Rig::start(crate::sandbox()).await;
    for crd in crds {
        rig.api().apply_yaml(&crd).await;
    }
    rig.accepts(ALPHA).await;
    rig
}

/// The replicas began on the older CRD, and are not restarted.
async fn on_kruise_next() -> Rig {
    let mut rig = on_kruise_1_9().await;
    upgrade(&mut rig).await;
    rig
}

/// Upgrades the CRD under a stored object, and waits until the worker reads at the new version. With no conversion
/// webhook, what was stored as v1alpha1 then reads as having no keys, which the worker reports.
async fn upgrade(rig: &mut Rig) {
    let api = rig.api().clone();
    api.create_namespace("old").await;
    let old = Space::new(&api, "old", ALPHA);
    let web = old.stateful_set("web", json!({}), json!({})).await;
    old.hand_written("mine", &web, json!({})).await;
    old.run(&web, "web-0", "n1").await;
    old.records_become("mine", "web-0@n1").await;
    api.apply_yaml(&data::read("crds/kruise-next/apps.kruise.io_persistentpodstates.yaml")).await;
    rig.accepts(BETA).await;
    rig.api_version = BETA;
    old.warning("mine", "KeysLost").await;
}

async fn an_upgrade_of_the_crd_that_loses_keys_is_reported_and_keeps_the_records(rig: &mut Rig) {
    upgrade(rig).await;
    let api = rig.api();
    consistently("the recorded labels", Duration::from_secs(2), async || {
        api.field(BETA, STATE, "old/mine", "/status/podStates/web-0/nodeTopologyLabels").await
            == json!({ZONE: "a"})
    })
    .await;
}

async fn a_write_at_the_older_version_that_would_lose_the_keys_is_denied(rig: &Rig) {
    let space = rig.space("two-versions").await;
    let web = space.stateful_set("web", json!({}), json!({})).await;
    space.hand_written("mine", &web, json!({})).await;
    let older = Space::new(rig.api(), "two-versions", ALPHA);
    let manifest = older.state_for("mine", &web, older.requiring(&[ZONE]));
    let denial = older.try_patch(&manifest, manifest.clone()).await.unwrap_err();
    assert!(format!("{denial:?}").contains("use apps.kruise.io/v1beta1"), "{denial:?}");
    assert_eq!(
        space.state("mine").await.unwrap()["spec"]["requiredPersistentTopology"],
        json!({"keys": [ZONE]})
    );
}

async fn an_advanced_stateful_set_reserves_ordinals_and_defaults_to_one_replica(rig: &Rig) {
    let space = rig.space("advanced").await;
    let spec = Space::with_template("db", json!({"replicas": 3}));
    let db = space.workload((BETA, "StatefulSet"), "db", zoned(), spec).await;
    space.patch(&db, json!({"spec": {"reserveOrdinals": [1, "3-4"]}})).await;
    let mut pods = Vec::new();
    for name in ["db-0", "db-1", "db-2", "db-5"] {
        pods.push(space.run(&db, name, "n2").await);
    }
    space.records_become("db", "db-0@n2 db-1@n2 db-2@n2 db-5@n2").await;
    for pod in &pods {
        space.delete(pod).await;
    }
    space.records_become("db", "db-0@n2 db-2@n2 db-5@n2").await;
    assert_eq!(space.pinned_zone(&db, "db-5").await.unwrap(), "b");
    space.patch(&db, json!({"spec": {"replicas": null}})).await;
    space.records_become("db", "db-0@n2").await;
}

async fn the_shard_set_scenario_plays(rig: &mut Rig) {
    rig.api().apply_yaml(&data::read("pps-scenario.yaml")).await;
    let space = rig.space("pps-demo").await;
    assert_eq!(space.generated("cache").await["spec"]["requiredPersistentTopology"], json!({"keys": [ZONE]}));
    let ledger = space.api.get("demo.example.com/v1", "ShardSet", &space.key("ledger")).await.unwrap();
    let pod = space.run(&ledger, "ledger-1", "n2").await;
    space.records_become("ledger-placement", "ledger-1@n2").await;
    space.delete(&pod).await;
    let again =
        eventually("the pod to be admitted", async || space.dry_run(&space.pod(&ledger, "ledger-1")).await)
            .await;
    assert_eq!(again["metadata"]["annotations"], json!({MARKER: "ledger-placement"}));
    assert_eq!(again["spec"]["nodeSelector"], json!({ZONE: "b"}));
    let term = json!({"weight": 60, "preference": {"matchExpressions": [{"key": HOST, "operator": "In", "values": ["n2"]}]}});
    assert_eq!(
        again["spec"]["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"],
        json!([term])
    );
}
