use super::*;

fn deployment(status: &str, message: &str) -> [Value; 1] {
    [reporter("MachineDeployment", "md", ["Available", status, message])]
}

#[test]
fn a_paused_cluster_freezes_but_a_paused_descendant_counts() {
    let annotation = json!({"metadata": {"annotations": {"cluster.x-k8s.io/paused": ""}}});
    for pause in [json!({"spec": {"paused": true}}), annotation] {
        assert_eq!(World::new([]).with(pause.clone()).decide(), Decision::default());
        let paused = deployment("True", "").map(|deployment| deployment.and(pause.clone()));
        assert_eq!(World::new(paused).says("WorkersAvailable"), "True Available");
    }
}

#[test]
fn the_transition_time_moves_only_with_the_status() {
    let time = |world: &World| world.entry("WorkersAvailable")["lastTransitionTime"].clone();
    let world = World::new(deployment("False", "one")).after(900).settled();
    assert_eq!(time(&world), NOW);
    let world = world.holding(deployment("False", "two")).after(1_000).settled();
    assert_eq!(time(&world), NOW);
    let world = world.holding(deployment("True", "")).after(1_000).settled();
    assert_eq!(time(&world), "2026-01-01T00:00:02Z");
}

#[test]
fn a_new_generation_restamps_our_conditions_and_touches_nothing_of_others() {
    let foreign =
        condition("InfrastructureReady", "True", "").and(json!({"observedGeneration": 1, "extra": [1]}));
    let others = json!({
        "phase": "Provisioned", "observedGeneration": 1, "workers": {"upgradePlan": [{"version": "v1.35.0"}]},
    });
    let world =
        World::new([]).with(json!({"status": others})).with(json!({"status": {"conditions": [foreign]}}));
    let world = world.settled().with(json!({"metadata": {"generation": 2}})).after(5_000).settled();
    assert_eq!(world.entry("RollingOut")["observedGeneration"], 2);
    assert_eq!(world.entry("RollingOut")["lastTransitionTime"], NOW);
    assert_eq!(world.entry("InfrastructureReady"), &foreign);
    assert_eq!(world.status().clone().and(json!({"conditions": null, "controlPlane": null})), others);
}

#[test]
fn neither_list_order_nor_an_absent_block_is_a_change() {
    let mut world = World::new([]).settled().with(json!({"status": {"workers": null, "controlPlane": null}}));
    world.cluster["status"]["conditions"].as_array_mut().unwrap().reverse();
    assert_eq!(world.decide().patch, None);
}

#[test]
fn conditions_are_written_in_upstreams_order() {
    let foreign =
        ["Deleting", "Zebra", "Paused", "Ant", "TopologyReconciled"].map(|name| condition(name, "False", ""));
    let world = World::new([]).with_plane_ref().with(json!({"status": {"conditions": foreign}})).settled();
    let list = world.status()["conditions"].as_array().unwrap();
    assert_eq!(
        list.iter().map(|entry| entry["type"].as_str().unwrap()).collect::<Vec<_>>().join(" "),
        "Available ControlPlaneInitialized ControlPlaneAvailable WorkersAvailable TopologyReconciled RollingOut \
         Remediating ScalingDown ScalingUp ControlPlaneMachinesReady WorkerMachinesReady \
         ControlPlaneMachinesUpToDate WorkerMachinesUpToDate Ant Zebra Paused Deleting"
    );
}

#[test]
fn a_patch_names_what_it_changes() {
    let world = World::new(deployment("True", "")).settled();
    let scaled =
        deployment("True", "note").map(|deployment| deployment.and(json!({"spec": {"replicas": 1}})));
    assert_eq!(world.holding(scaled).decide().patch.unwrap().changed, ["workers", "WorkersAvailable"]);
}

#[test]
fn an_oversized_message_is_cut_at_a_character() {
    let message = |world: World, name| world.settled().entry(name)["message"].as_str().unwrap().to_owned();
    let world = World::new(deployment("False", &"€".repeat(32_768)));
    assert_eq!(
        message(world.clone(), "WorkersAvailable"),
        format!("* MachineDeployment md: {}", "€".repeat(10_914))
    );
    assert!((32_766..=32_768).contains(&message(world.clone(), "Available").len()));
    assert_eq!(message(world.beside_upstream(), "WorkersAvailable").chars().count(), 32_768);
}

#[test]
fn conditions_that_do_not_fit_are_left_out_and_the_rest_is_written() {
    let foreign: Value = (0..30).map(|n| condition(&format!("Foreign{n}"), "True", "")).collect();
    let world = World::new([object("Machine", "m").stand_alone()]);
    let world = world.with(json!({"status": {"conditions": foreign}})).settled();
    assert_eq!(world.status()["conditions"].as_array().unwrap().len(), 32);
    assert_eq!(world.status()["workers"]["replicas"], 1);
    assert_ne!(world.says("Available"), "absent");
    assert_eq!(world.decide().crowded_out.len(), 9);
}
