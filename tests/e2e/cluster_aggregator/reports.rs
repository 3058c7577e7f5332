//! Faults that have been reported against Cluster API's own controller.

use futures::StreamExt;
use kubebus_sandbox::{PATIENCE, condition, eventually};
use serde_json::{Value, json};

use super::Rig;
use super::control_planes::Kind;
use super::space::{Space, V1BETA2, reported, reporting, summary};

pub async fn a_change_below_shows_without_a_resync(Rig { api, .. }: &Rig) {
    let space = Space::new(api, "lag", json!({})).await;
    let status = |ready, available, message| json!({"readyReplicas": ready, "conditions": [reported("Available", available, message)]});
    space.add("MachineDeployment", "md1", json!({"status": status(3, "True", "")})).await;
    space.has("c", "/workers/readyReplicas", json!(3)).await;

    let mut changes = api.watch(V1BETA2, "Cluster", "lag").await;
    space.set_status("MachineDeployment", "md1", status(1, "False", "x")).await;
    // The very next version has both: no reader sees the counters and the conditions disagree.
    let next = &tokio::time::timeout(PATIENCE, changes.next()).await.unwrap().unwrap()["object"];
    assert_eq!(next["status"]["workers"]["readyReplicas"], 1);
    assert_eq!(
        summary(condition(next, "WorkersAvailable")),
        "False NotAvailable: * MachineDeployment md1: x"
    );

    let stand_alone = json!({"metadata": space.owned().await});
    space.add("MachineSet", "ms", stand_alone.clone()).await;
    space.set_status("MachineSet", "ms", json!({"readyReplicas": 10})).await;
    space.has("c", "/workers/readyReplicas", json!(11)).await;
    space.add("Machine", "m", stand_alone).await;
    space
        .set_status(
            "Machine",
            "m",
            json!({"conditions": [reported("Ready", "True", ""), reported("UpToDate", "True", "")]}),
        )
        .await;
    space.has("c", "/workers/readyReplicas", json!(12)).await;
}

pub async fn nothing_to_aggregate_is_no_error(Rig { api, .. }: &Rig) {
    let kind = Kind::new("Silent", "silents");
    kind.install(api, json!({V1BETA2: "v1"})).await;
    let space = Space::new(api, "nothing", kind.cluster()).await;
    space.create(kind.object(json!({"replicas": 1}))).await;
    space.has("c", "/controlPlane/replicas", json!(1)).await;
    for name in ["RollingOut", "ScalingUp", "ScalingDown"] {
        space.says(name, &format!("False Not{name}")).await;
    }
}

pub async fn silent_pools_add_no_noise(Rig { api, .. }: &Rig) {
    let space = Space::new(api, "pools", json!({})).await;
    let pooled = json!({"metadata": {"labels": {"cluster.x-k8s.io/pool-name": "mp1"}}});
    space.add("Machine", "pooled", pooled).await;
    // Once this later Machine shows, the one before it has been seen too.
    let later = json!({"metadata": {"labels": {"cluster.x-k8s.io/control-plane": ""}}});
    space.add("Machine", "later", later).await;
    space.has("c", "/controlPlane/replicas", json!(1)).await;
    space.delete("Machine", "later").await;
    space.add("MachineDeployment", "md1", json!({"status": reporting("Available", "True", "")})).await;
    space.add("MachinePool", "mp1", json!({"spec": {"replicas": 2}})).await;
    space.has("c", "/workers", json!({"desiredReplicas": 2})).await;
    space.says("WorkersAvailable", "True Available").await;
    space.says("WorkerMachinesReady", "True NoReplicas").await;

    space.set_status("MachinePool", "mp1", reporting("Available", "False", "broken")).await;
    space.says("WorkersAvailable", "False NotAvailable: * MachinePool mp1: broken").await;
}

pub async fn a_new_machine_makes_nothing_flicker(Rig { api, .. }: &Rig) {
    const NAME: &str = "WorkerMachinesUpToDate";
    let space = Space::new(api, "flicker", json!({})).await;
    space.add("Machine", "m1", json!({"status": reporting("UpToDate", "True", "")})).await;
    space.says(NAME, "True UpToDate").await;
    let before = condition(&space.cluster("c").await, NAME).clone();

    let changes = api.watch(V1BETA2, "Cluster", "flicker").await;
    let machine = space.add("Machine", "m2", json!({})).await;
    let mut others = changes
        .map(|change| condition(&change["object"], NAME).clone())
        .filter(|now| std::future::ready(*now != before));
    let after = tokio::time::timeout(PATIENCE, others.next()).await.unwrap().unwrap();
    assert_eq!(summary(&after), "Unknown UpToDateUnknown: * Machine m2: Condition UpToDate not yet reported");
    let second = |time: &Value| time.as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second();
    assert!(second(&after["lastTransitionTime"]) >= second(&machine["metadata"]["creationTimestamp"]) + 10);
}

pub async fn a_new_generation_is_stamped_on_our_conditions_alone(Rig { api, .. }: &Rig) {
    let mut foreign = reported("InfrastructureReady", "True", "");
    foreign["observedGeneration"] = 1.into();
    let space = Space::empty(api, "generation").await;
    space.add("ClusterClass", "class", json!({})).await;
    let spec = json!({"topology": {"classRef": {"name": "class"}, "version": "v1.33.0"}});
    space
        .add(
            "Cluster",
            "c",
            json!({"spec": spec, "status": {"observedGeneration": 1, "conditions": [foreign]}}),
        )
        .await;
    let settled_at = async |generation: i64| {
        let stamped = async || {
            let cluster = space.cluster("c").await;
            let list = cluster["status"]["conditions"].as_array()?;
            let ours =
                list.iter().filter(|entry| **entry != foreign && entry["observedGeneration"] == generation);
            (ours.count() == 12).then(|| cluster["status"].clone())
        };
        eventually("twelve conditions of this generation", stamped).await
    };
    let mut expected = settled_at(1).await;
    for entry in expected["conditions"].as_array_mut().unwrap().iter_mut().filter(|entry| **entry != foreign)
    {
        entry["observedGeneration"] = 2.into();
    }
    space.patch("Cluster", "c", json!({"spec": {"topology": {"version": "v1.34.0"}}})).await;
    assert_eq!(settled_at(2).await, expected);
    assert_eq!(expected["observedGeneration"], 1);
    assert!(expected["conditions"].as_array().unwrap().contains(&foreign));
}
