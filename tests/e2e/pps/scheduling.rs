//! The whole loop, with the real StatefulSet controller, scheduler and garbage collector.

use kubebus_sandbox::{Service, eventually, eventually_eq, is_ready, simulated_node};
use serde_json::{Value, json};

use super::rig::Rig;
use super::space::{SWITCH, Space, ZONE, merged, zoned};
use crate::harness::{Group, Suite};

const DELETIONS: usize = 20;

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Zones::start, |zones| &zones.rig.sandbox)
            .shared(a_stateful_sets_pod_returns_to_its_zone_until_it_is_unpinned)
            .shared(a_pod_of_a_kind_whitelisted_while_running_returns_to_its_zone),
    );
}

/// Six Ready nodes in three zones, on which pods run.
struct Zones {
    _agents: [Service; 2],
    rig: Rig,
}

impl Zones {
    async fn start() -> Self {
        let rig = Rig::start(crate::sandbox().controller_manager().scheduler()).await;
        rig.install_own_crd().await;
        let agents = rig.sandbox.start_services(["lease-renewer", "pod-simulator"]).await;
        for name in ["x-0", "x-1", "y-0", "y-1", "z-0", "z-1"] {
            let labels = json!({ZONE: name[..1], "disk": "ssd"});
            rig.api().create(merged(simulated_node(name), json!({"metadata": {"labels": labels}}))).await;
        }
        eventually_eq("Ready nodes", 6, async || rig.api().ready_nodes().await).await;
        Self { _agents: agents, rig }
    }
}

async fn a_stateful_sets_pod_returns_to_its_zone_until_it_is_unpinned(Zones { rig, .. }: &Zones) {
    let space = rig.space("native").await;
    let spec = json!({"ordinals": {"start": 5}, "template": {"spec": lured(&space)}});
    let web = space.stateful_set("web", zoned(), spec).await;
    returns_until_switched_off(&space, &web, "web-5", async || ()).await;

    space.patch(&web, json!({"metadata": {"annotations": zoned()}})).await;
    space.generated("web").await;
    space.delete(&web).await;
    eventually("the garbage collector to take it", async || space.state("web").await.is_none()).await;
}

async fn a_pod_of_a_kind_whitelisted_while_running_returns_to_its_zone(Zones { rig, .. }: &Zones) {
    let space = rig.space("custom").await;
    rig.install_custom_kind("ShardSet", false).await;
    let cache = space.shard_set("cache", zoned(), json!({"replicas": 1})).await;
    rig.whitelist(&["ShardSet"]).await;
    let controller = async || {
        eventually("the pod to go", async || {
            space.api.get("v1", "Pod", &space.key("cache-0")).await.is_none()
        })
        .await;
        space.api.create(merged(space.pod(&cache, "cache-0"), json!({"spec": lured(&space)}))).await;
    };
    returns_until_switched_off(&space, &cache, "cache-0", controller).await;
}

/// A pod spec that prefers the node labelled with the namespace's name.
fn lured(space: &Space) -> Value {
    let term = json!({"weight": 100, "preference": {"matchExpressions": [{"key": space.namespace, "operator": "Exists"}]}});
    json!({
        "nodeSelector": {"disk": "ssd"},
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}},
    })
}

/// `controller` makes the pod, for a workload that has no controller of its own.
async fn returns_until_switched_off(
    space: &Space<'_>,
    workload: &Value,
    pod: &str,
    controller: impl AsyncFn(),
) {
    let name = workload["metadata"]["name"].as_str().unwrap();
    let key = space.key(pod);
    let successor_of = async |old: &Value| {
        controller().await;
        let is_new = |pod: &Value| pod["metadata"]["uid"] != old["metadata"]["uid"] && is_ready(pod);
        eventually("a new Ready pod", async || space.api.get("v1", "Pod", &key).await.filter(is_new)).await
    };
    let node_of = |pod: &Value| pod["spec"]["nodeName"].as_str().unwrap().to_owned();

    let mut current = successor_of(&Value::Null).await;
    let home = node_of(&current);
    space.records_become(name, &format!("{pod}@{home}")).await;
    let lure = if home.starts_with('x') { "y-0" } else { "x-0" };
    space.api.patch("v1", "Node", lure, json!({"metadata": {"labels": {space.namespace: "lure"}}})).await;
    for round in 1..=DELETIONS {
        space.api.delete("v1", "Pod", &key).await;
        current = successor_of(&current).await;
        assert_eq!(node_of(&current)[..1], home[..1], "the zone after deletion {round}");
        assert_eq!(current["spec"]["nodeSelector"], json!({"disk": "ssd", ZONE: home[..1]}));
    }

    space.patch(workload, json!({"metadata": {"annotations": {SWITCH: "false"}}})).await;
    eventually("the generated object to go", async || space.state(name).await.is_none()).await;
    space.api.delete("v1", "Pod", &key).await;
    assert_eq!(node_of(&successor_of(&current).await), lure);
}
