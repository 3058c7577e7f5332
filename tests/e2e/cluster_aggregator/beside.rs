//! Beside Cluster API's controller, which the tests stand in for by writing what it would.

use kubebus_sandbox::{consistently, eventually};
use serde_json::{Value, json};

use super::{
    Rig, cases,
    changes::A_WHILE,
    space::{Space, V1BETA2, reporting},
    status_writes,
};
use crate::{
    data,
    harness::{Group, Suite},
};

const CRD: [&str; 2] = ["apiextensions.k8s.io/v1", "CustomResourceDefinition"];

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::without_rig()
            .ignored_if(data::is_absent())
            .then(in_each_corner_upstreams_output_is_left_as_it_is),
    );
}

fn upstreams() -> Value {
    json!({"metadata": {"finalizers": ["cluster.cluster.x-k8s.io"]}})
}

/// The worker's decision alone, since a running one would write while the objects are still being made.
async fn in_each_corner_upstreams_output_is_left_as_it_is() {
    let corners = cases::read("upstream-corners");
    assert!(corners.len() >= 49);
    let faults = corners.iter().filter_map(|case| Some(format!("{}: {}", case["name"], write_in(case)?)));
    assert_eq!(Vec::from_iter(faults), [""; 0]);
}

/// What the worker would write that upstream would change back.
fn write_in(case: &Value) -> Option<String> {
    // Without the class, upstream stops before it looks at the status.
    if case["name"].as_str().unwrap().ends_with("no-class")
        || case["name"] == "topology whose ClusterClass is missing"
    {
        assert_eq!(case["expect"]["conditions"].as_array().map_or(0, Vec::len), 0);
        return None;
    }
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let mut worker = kubebus_cluster_aggregator::offline(Default::default());
    for (kind, contract) in [
        ("kubeadmcontrolplane", "v1beta2"),
        ("hostedplane", "v1beta2"),
        ("oldplane", "v1beta1"),
        ("bareplane", "none"),
    ] {
        let labels = json!({format!("cluster.x-k8s.io/{contract}"): "v1beta2"});
        let metadata = json!({"name": format!("{kind}s.controlplane.cluster.x-k8s.io"), "labels": labels});
        worker.add(json!({"apiVersion": CRD[0], "kind": CRD[1], "metadata": metadata})).unwrap();
    }
    items(&case["objects"]).iter().for_each(|object| worker.add(object).unwrap());
    for deleted in items(&case["delete"]) {
        let (kind, name) = deleted.as_str().unwrap().split_once('/').unwrap();
        worker.delete(kind, &format!("default/{name}")).unwrap();
    }
    worker.advance(std::time::Duration::from_secs(case["wait_s"].as_u64().unwrap_or(0)));

    let cluster = worker.get("Cluster", "default/c").unwrap();
    let mut status = case["expect"].clone();
    let written = items(&status["conditions"]);
    let mut conditions = items(&cluster["status"]["conditions"]);
    conditions.retain(|old| written.iter().all(|new| new["type"] != old["type"]));
    conditions.extend(written.iter().cloned().map(|mut new| {
        new["observedGeneration"] = cluster["metadata"]["generation"].clone();
        new
    }));
    status["conditions"] = conditions.into();
    worker.patch("Cluster", "default/c", json!({"status": status})).unwrap();

    let before = worker.get("Cluster", "default/c").unwrap();
    worker.settle().unwrap();
    let after = worker.get("Cluster", "default/c").unwrap();
    // Where the API server refuses upstream's conditions, it cannot change ours back.
    let fields =
        ["workers", "controlPlane", "conditions"].into_iter().take(if written.is_empty() { 2 } else { 3 });
    let counts = |block: &Value| Some(block.clone()).filter(|block| *block != json!({})).unwrap_or_default();
    let mut changed =
        fields.filter(|field| counts(&before["status"][field]) != counts(&after["status"][field]));
    changed.next().map(|field| format!("{} became {}", before["status"][field], after["status"][field]))
}

pub async fn a_value_that_upstream_reverts_is_left_and_reported_once(Rig { api, .. }: &Rig) {
    let space = Space::new(api, "yielding", upstreams()).await;
    space.add("MachineDeployment", "md", json!({"status": {"replicas": 2}})).await;
    let revert = async || space.set_status("Cluster", "c", json!({"workers": {"replicas": 7}})).await;
    let replicas = async || space.cluster("c").await["status"]["workers"]["replicas"].clone();
    space.has("c", "/workers/replicas", json!(2)).await;
    let event = eventually("the worker to yield", async || {
        if replicas().await != 7 {
            revert().await;
        }
        api.list("v1", "Event", "yielding")
            .await
            .into_iter()
            .find(|event| event["reason"] == "YieldedToClusterAPI")
    })
    .await;
    assert!(event["message"].as_str().unwrap().contains("for workers,"), "{event}");

    space.set_status("MachineDeployment", "md", reporting("Available", "True", "")).await;
    space.says("WorkersAvailable", "True Available").await;
    assert_eq!(replicas().await, 7, "other fields are still written, and this one is left");
    space.set_status("MachineDeployment", "md", json!({"replicas": 3})).await;
    space.has("c", "/workers/replicas", json!(3)).await;
}

pub async fn beside_v1_13_pools_are_not_counted_and_nothing_is_written_at_rest(
    Rig { api, replicas, .. }: &mut Rig,
) {
    let name = "clusters.cluster.x-k8s.io";
    let mut crd = api.get(CRD[0], CRD[1], name).await.unwrap();
    for block in ["workers", "controlPlane"] {
        let pointer = format!("/spec/versions/0/schema/openAPIV3Schema/properties/status/properties/{block}");
        let older = json!({"x-kubernetes-preserve-unknown-fields": null, "properties": {"versions": null}});
        json_patch::merge(crd.pointer_mut(&pointer).unwrap(), &older);
    }
    api.patch(CRD[0], CRD[1], name, json!({"spec": crd["spec"]})).await;

    let space = Space::new(api, "older", upstreams()).await;
    let status = |replicas| json!({"status": {"replicas": replicas, "versions": [{"version": "v1.33.1", "replicas": replicas}]}});
    space.add("MachinePool", "mp", status(3)).await;
    space.add("MachineDeployment", "md", status(2)).await;
    space.has("c", "/workers", json!({"replicas": 2})).await;
    let at_rest = eventually("the writes to end", async || {
        let before = status_writes(api).await;
        tokio::time::sleep(A_WHILE).await;
        (status_writes(api).await == before).then_some(before)
    })
    .await;
    for replica in replicas {
        replica.restart();
        replica.ready().await;
    }
    consistently("no write", 2 * A_WHILE, async || status_writes(api).await == at_rest).await;
    assert_eq!(api.field(V1BETA2, "Cluster", "older/c", "/status/workers/replicas").await, 2);
}
