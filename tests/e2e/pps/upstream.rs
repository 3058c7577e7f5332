//! OpenKruise's own CRDs, which are test data that the repository does not hold.

use std::path::Path;

use kubebus_sandbox::eventually;
use serde_json::json;

use super::rig::Rig;
use super::space::{ALPHA, BETA, HOST, MARKER, STATE, Space, ZONE, zoned};
use super::{admission, generation};

#[tokio::test(flavor = "multi_thread")]
async fn both_upstream_crds_work_one_after_the_other_with_no_restart() {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data");
    if !data.is_dir() {
        return eprintln!("skipped: {} is absent", data.display());
    }
    let read = |file: &str| std::fs::read_to_string(data.join(file)).unwrap();
    let rig = Rig::start(crate::sandbox()).await;
    rig.api().apply_yaml(&read("crds/kruise-1.9/apps.kruise.io_statefulsets.yaml")).await;
    rig.api().apply_yaml(&read("crds/kruise-1.9/apps.kruise.io_persistentpodstates.yaml")).await;
    Box::pin(in_one_shape(&rig, ALPHA, ["a1", "a2", "a3", "a4"])).await;

    // With no conversion webhook, what was stored as v1alpha1 reads as having no keys.
    let old = rig.space("old").await;
    let web = old.stateful_set("web", json!({}), json!({})).await;
    old.hand_written("mine", &web, json!({})).await;
    old.run(&web, "web-0", "n1").await;
    old.records_become("mine", "web-0@n1").await;
    rig.api().apply_yaml(&read("crds/kruise-next/apps.kruise.io_persistentpodstates.yaml")).await;
    old.warning("mine", "KeysLost").await;
    Box::pin(in_one_shape(&rig, BETA, ["b1", "b2", "b3", "b4"])).await;
    let labels = rig.api().field(BETA, STATE, "old/mine", "/status/podStates/web-0/nodeTopologyLabels").await;
    assert_eq!(labels, json!({ZONE: "a"}));

    rig.api().apply_yaml(&read("pps-scenario.yaml")).await;
    the_shard_set_scenario_plays(&rig).await;
}

async fn in_one_shape(rig: &Rig, api_version: &'static str, namespaces: [&'static str; 4]) {
    rig.accepts(api_version).await;
    let space = async |index: usize| Space { api_version, ..rig.space(namespaces[index]).await };
    tokio::join!(
        generation::a_generated_object_follows_its_workload(space(0).await),
        admission::a_preferred_host_adds_one_term_and_the_marker(space(1).await),
        admission::bad_objects_are_denied_with_the_fields_name(space(2).await),
        an_advanced_stateful_set_reserves_ordinals_and_defaults_to_one_replica(space(3).await),
    );
}

async fn an_advanced_stateful_set_reserves_ordinals_and_defaults_to_one_replica(space: Space<'_>) {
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

async fn the_shard_set_scenario_plays(rig: &Rig) {
    let space = Space { api_version: BETA, ..rig.space("pps-demo").await };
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
