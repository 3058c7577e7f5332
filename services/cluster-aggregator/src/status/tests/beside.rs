//! Beside upstream: its releases, its random orders, and disagreements that nobody foresaw.

use super::*;

fn group(kind: &str, name: &str, replicas: i32, version: &str) -> Value {
    object(kind, name).and(
        json!({"status": {"replicas": replicas, "versions": [{"version": version, "replicas": replicas}]}}),
    )
}

#[test]
fn before_v1_14_there_are_no_versions_and_upstream_counts_no_pool() {
    let world = World::new([
        group("MachineDeployment", "md", 2, "v1.33.1"),
        group("MachinePool", "mp", 3, "v1.33.1"),
    ]);
    let workers = |world: World, release| World { release, ..world }.settled().status()["workers"].clone();
    assert_eq!(workers(world.clone().beside_upstream(), Release::Before14), json!({"replicas": 2}));
    assert_eq!(workers(world.clone(), Release::Before14), json!({"replicas": 5}));
    assert_eq!(workers(world.beside_upstream(), Release::Since14)["versions"][0]["replicas"], 5);
}

#[test]
fn either_order_of_word_builds_stays_but_a_wrong_order_does_not() {
    let is_left = |[first, second]: [&str; 2]| {
        let groups = [group("MachineDeployment", "a", 1, first), group("MachineDeployment", "b", 1, second)];
        let mut world = World::new(groups).beside_upstream().settled();
        world.cluster["status"]["workers"]["versions"].as_array_mut().unwrap().reverse();
        world.decide().patch.is_none()
    };
    assert!(is_left(["v1.33.1+rke2r1", "v1.33.1+rke2r2"]));
    assert!(!is_left(["v1.33.1", "v1.34.0"]));
}

#[test]
fn either_order_of_equal_groups_stays() {
    let machines = [("a", "x"), ("b", "y"), ("c", "y"), ("d", "x")]
        .map(|(name, text)| reporter("Machine", name, ["Ready", "False", text]));
    let mut world = World::new(machines).beside_upstream().settled();
    let swapped = world
        .cluster
        .to_string()
        .replace(r"* Machines a, d: x\n* Machines b, c: y", r"* Machines b, c: y\n* Machines a, d: x");
    assert_ne!(swapped, world.cluster.to_string());
    world.cluster = swapped.parse().unwrap();
    assert_eq!(world.decide().patch, None);
    assert!(World { beside_upstream: false, ..world }.decide().patch.is_some());
}

#[test]
fn a_reverted_value_is_left_until_the_inputs_change_and_is_reported_once() {
    let deployment = |replicas| [group("MachineDeployment", "md", replicas, "v1.33.1")];
    let memory = &mut Concessions::default();
    let world = World::new(deployment(2)).beside_upstream().settled();
    assert_eq!(world.decide_with(memory), Decision::default());

    let reverted = world.with(json!({"status": {"workers": {"replicas": 7}}}));
    let ten_seconds = Some(std::time::Duration::from_secs(10));
    assert_eq!(reverted.decide_with(memory), Decision { again_in: ten_seconds, ..Decision::default() });
    let later = reverted.after(10_000);
    assert_eq!(later.decide_with(memory), Decision { conceded: vec!["workers"], ..Decision::default() });
    assert_eq!(later.decide_with(memory), Decision::default());
    assert_eq!(later.holding(deployment(3)).decide_with(memory).patch.unwrap().changed, ["workers"]);
}

#[test]
fn a_write_that_has_not_landed_is_no_revert_and_alone_nothing_is_conceded() {
    let memory = &mut Concessions::default();
    let world = World::new([group("MachineDeployment", "md", 2, "v1.33.1")]);
    let unwritten = world.clone().beside_upstream();
    assert!(unwritten.decide_with(memory).patch.is_some() && unwritten.decide_with(memory).patch.is_some());
    let alone = world.settled();
    alone.decide_with(memory);
    assert!(alone.with(json!({"status": {"workers": {"replicas": 7}}})).decide_with(memory).patch.is_some());
}
