//! `kubebus doctor`.

use kubebus_bus::{Bucket, Bus, Role};
use kubebus_sandbox::{Builder, Port, Sandbox, eventually};
use kubebus_telemetry::Health;
use serde_json::{Value, json};

use super::{Rig, bus_options, items, json_of, operator, service, start};
use crate::harness::Suite;

pub fn register(suite: &mut Suite) {
    suite.test(missing_rights_crds_and_webhooks_are_found_and_then_found_mended);
    suite.test(a_nats_without_jetstream_is_found);
    suite.test(a_small_single_nats_is_found_and_then_found_gone);
    suite.test(a_lost_server_of_a_nats_cluster_is_found);
}

/// Waits for a report that has every one of `expected`, each the start of `LEVEL AREA: MESSAGE`.
async fn reports(sandbox: &Sandbox, expected: &[&str]) {
    eventually("the doctor's findings", async || {
        let findings = json_of(sandbox, "doctor").await;
        let lines = Vec::from_iter(items(&findings).map(|finding| {
            let [level, area, message, fix] =
                ["level", "area", "message", "fix"].map(|key| finding[key].as_str().unwrap());
            assert_eq!(fix.is_empty(), level == "ok", "{finding}");
            format!("{level} {area}: {message}")
        }));
        let absent = expected.iter().find(|start| !lines.iter().any(|line| line.starts_with(*start)));
        absent.map_or(Ok(()), |absent| Err(format!("no {absent:?} in {lines:#?}")))
    })
    .await;
}

pub async fn a_healthy_system_has_no_problem(Rig { sandbox, .. }: &mut Rig) {
    let passed = [
        "ok rbac: lease-renewer",
        "ok rbac: pps-reconciler",
        "ok crds: Cluster.cluster.x-k8s.io",
        "ok feeds",
    ];
    reports(sandbox, &passed).await;
    let report = operator(sandbox, "doctor").output().await.success();
    assert!(report.contains("0 problems") && report.contains("fix: "), "{report}");
}

async fn grant(sandbox: &Sandbox, name: &str, user: &str, rules: Value) {
    let version = "rbac.authorization.k8s.io/v1";
    let metadata = json!({"name": name});
    let subjects = json!([{"kind": "User", "name": user}]);
    let role = json!({"kind": "ClusterRole", "name": name});
    let objects = vec![
        json!({"apiVersion": version, "kind": "ClusterRole", "metadata": metadata, "rules": rules}),
        json!({"apiVersion": version, "kind": "ClusterRoleBinding", "metadata": metadata, "subjects": subjects, "roleRef": role}),
    ];
    sandbox.api().create_all(objects).await;
}

async fn missing_rights_crds_and_webhooks_are_found_and_then_found_mended() {
    let sandbox = &crate::sandbox().start().await;
    let everything = json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]);
    grant(
        sandbox,
        "start",
        "watcher",
        json!([{"apiGroups": [""], "resources": ["namespaces"], "verbs": ["get"]}]),
    )
    .await;
    let kubeconfig = sandbox.control_plane().user_kubeconfig("watcher", None);
    let _watcher = service(sandbox, "watcher").kubeconfig(kubeconfig).spawn();
    let [_writer, pps] = start(sandbox, ["writer --impersonate", "pps-reconciler"]).await;
    let found = [
        "problem rbac: feed Pod is forbidden",
        "problem rbac: pps-reconciler may not get persistentpodstates.apps.kruise.io, create ",
        "warning crds: PersistentPodState.apps.kruise.io is not installed",
        "warning webhooks: cannot check pods.pps.kubebus.io",
    ];
    reports(sandbox, &found).await;
    assert_eq!(operator(sandbox, "doctor").output().await.code, Some(1));

    grant(sandbox, "watcher", "watcher", everything.clone()).await;
    grant(sandbox, "pps", "system:serviceaccount:kubebus:kubebus-pps-reconciler", everything).await;
    sandbox.kubebus(["crds", "--install"]).output().await.success();
    let nobody = Port::reserve();
    let webhooks = include_str!("../../../services/pps-reconciler/webhooks.yaml");
    for mut configuration in serde_saphyr::from_multiple::<Value>(webhooks).unwrap() {
        configuration["webhooks"][0]["clientConfig"] = json!({"url": format!("https://{nobody}/")});
        sandbox.api().apply(configuration).await;
    }
    let found = [
        "ok feeds",
        "ok rbac: pps-reconciler",
        "ok crds: PersistentPodState",
        "ok webhooks: pods.pps.kubebus.io",
        "problem webhooks: a dry run of a PersistentPodState fails",
    ];
    reports(sandbox, &found).await;

    pps.terminate().await;
    reports(sandbox, &["problem webhooks: pods.pps.kubebus.io is configured, but no pps-reconciler runs"])
        .await;
}

fn nats() -> Builder {
    crate::sandbox().without_control_plane()
}

async fn a_nats_without_jetstream_is_found() {
    reports(&nats().without_jetstream().start().await, &["problem nats: NATS has no JetStream"]).await;
}

async fn a_small_single_nats_is_found_and_then_found_gone() {
    let single = nats().nats_config("max_payload: 1MB").start().await;
    let found = [
        "warning nats: max_payload is 1.0 MiB",
        "warning nats: NATS is a single",
        "problem services: no writer",
    ];
    reports(&single, &found).await;
    single.nats().kill();
    reports(&single, &["problem nats: cannot reach"]).await;
}

async fn a_lost_server_of_a_nats_cluster_is_found() {
    let cluster = nats().nats_nodes(3).start().await;
    let bus = Bus::connect(&bus_options(&cluster), "writer", Role::Core, &Health::default()).await.unwrap();
    eventually("a bucket", async || Bucket::of_cluster(&bus).ensure().await).await;
    reports(&cluster, &["ok nats: every stream has three"]).await;
    let lost = &cluster.nats().nodes()[2];
    lost.stop().await;
    reports(&cluster, &[&format!("warning nats: servers are not keeping their copies up: {}", lost.name())])
        .await;
}
