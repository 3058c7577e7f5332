use std::time::Duration;

use super::*;

const ACTIVITIES: [&str; 3] = ["RollingOut", "ScalingUp", "ScalingDown"];

#[test]
fn a_silent_control_plane_alone_is_no_source_and_no_error() {
    let invalid = plane().reporting([json!({"status": "True"}), condition("RollingOut", "True", "")]);
    for object in [plane(), invalid] {
        let world = World::new([object]).with_plane_ref();
        for name in ACTIVITIES {
            assert_eq!(world.says(name), format!("False Not{name}"));
        }
    }
}

#[test]
fn a_stand_alone_set_scales_but_neither_rolls_out_nor_is_available() {
    let conditions = ACTIVITIES.map(|name| condition(name, "True", "x"));
    let world = World::new([object("MachineSet", "ms").stand_alone().reporting(conditions)]);
    assert_eq!(world.says("ScalingDown"), "True ScalingDown: * MachineSet ms: x");
    assert_eq!(world.says("RollingOut"), "False NotRollingOut");
    assert_eq!(world.says("WorkersAvailable"), "True NoWorkers");
}

#[test]
fn a_pool_is_a_source_only_for_what_it_reports_and_never_beside_upstream() {
    assert_eq!(World::new([object("MachinePool", "mp")]).says("WorkersAvailable"), "True NoWorkers");
    let conditions = [condition("Available", "False", "broken"), condition("ScalingUp", "True", "growing")];
    let world = World::new([object("MachinePool", "mp").reporting(conditions)]);
    assert_eq!(world.says("WorkersAvailable"), "False NotAvailable: * MachinePool mp: broken");
    assert_eq!(world.says("ScalingUp"), "True ScalingUp: * MachinePool mp: growing");
    assert_eq!(world.says("RollingOut"), "False NotRollingOut");
    let world = world.beside_upstream();
    assert_eq!(world.says("WorkersAvailable"), "True NoWorkers");
    assert_eq!(world.says("ScalingUp"), "False NotScalingUp");
}

#[test]
fn pool_machines_feed_no_condition() {
    let conditions = ["Ready", "UpToDate", "HealthCheckSucceeded", "OwnerRemediated"];
    let machine = object("Machine", "m").labelled("pool-name");
    let world = World::new([machine.reporting(conditions.map(|name| condition(name, "False", "x")))]);
    assert_eq!(world.settled().status(), World::new([]).settled().status());
}

#[test]
fn three_groups_are_spent_by_kind_name_even_on_lesser_faults() {
    let unknown = |name| reporter("MachineDeployment", name, ["ScalingUp", "Unknown", name]);
    let issue = reporter("MachineSet", "ms", ["ScalingUp", "True", "real"]).stand_alone();
    assert_eq!(
        World::new([issue, unknown("d"), unknown("c"), unknown("b"), unknown("a")]).says("ScalingUp"),
        "True ScalingUp: * MachineDeployment a: a\n* MachineDeployment b: b\n* MachineDeployment c: c\n\
         And 1 MachineDeployment with status unknown\nAnd 1 MachineSet with other issues"
    );
}

#[test]
fn a_message_has_the_worst_rank_that_it_has_in_any_kind() {
    let world = World::new([
        reporter("MachineDeployment", "a", ["ScalingUp", "Unknown", "own"]),
        reporter("MachineDeployment", "b", ["ScalingUp", "Unknown", "shared"]),
        reporter("MachineSet", "ms", ["ScalingUp", "True", "shared"]).stand_alone(),
    ]);
    assert_eq!(
        world.says("ScalingUp"),
        "True ScalingUp: * MachineDeployment b: shared\n* MachineDeployment a: own\n* MachineSet ms: shared"
    );
}

#[test]
fn equal_groups_go_by_their_members_in_order_of_transition() {
    let machine = |name, message, time: &str| {
        object("Machine", name)
            .reporting([condition("Ready", "False", message).and(json!({"lastTransitionTime": time}))])
    };
    let world = World::new([
        machine("a", "one", NOW),
        machine("z", "one", LONG_AGO),
        machine("c", "two", NOW),
        machine("b", "two", NOW),
    ]);
    assert_eq!(
        world.says("WorkerMachinesReady"),
        "False NotReady: * Machines b, c: two\n* Machines a, z: one"
    );
}

#[test]
fn members_with_equal_transition_times_go_by_name_however_they_are_listed() {
    for names in [["z", "a"], ["a", "z"]] {
        let one = names.map(|name| reporter("Machine", name, ["Ready", "False", "one"]));
        let two = ["b", "c"].map(|name| reporter("Machine", name, ["Ready", "False", "two"]));
        assert_eq!(
            World::new(one.into_iter().chain(two)).says("WorkerMachinesReady"),
            "False NotReady: * Machines a, z: one\n* Machines b, c: two"
        );
    }
}

#[test]
fn a_fault_without_a_message_keeps_its_space_and_a_strange_status_is_unknown() {
    let world = World::new([reporter("MachineDeployment", "md", ["Available", "Maybe", ""])]);
    assert_eq!(world.says("WorkersAvailable"), "Unknown AvailableUnknown: * MachineDeployment md: ");
}

fn unhealthy(name: &str, remediation: Option<&str>) -> Value {
    let remediation = remediation.map(|message| condition("OwnerRemediated", "False", message));
    object("Machine", name)
        .reporting([condition("HealthCheckSucceeded", "False", "")].into_iter().chain(remediation))
}

#[test]
fn remediation_names_control_plane_machines_first() {
    let world = World::new([
        unhealthy("a", Some("many")),
        unhealthy("b", Some("many")),
        unhealthy("c", Some("many")),
        unhealthy("d", Some("few")),
        unhealthy("z", Some("few")).labelled("control-plane"),
        unhealthy("left", None),
        reporter("Machine", "healthy", ["OwnerRemediated", "False", "stale"]),
    ]);
    assert_eq!(world.says("Remediating"), "True Remediating: * Machines z, d: few\n* Machines a, b, c: many");
}

#[test]
fn unhealthy_machines_that_nobody_remediates_are_listed() {
    let says =
        |names: &str| World::new(names.split(' ').map(|name| unhealthy(name, None))).says("Remediating");
    let tail = "are not healthy (not to be remediated)";
    assert_eq!(says("c a b"), format!("False NotRemediating: Machines a, b, c {tail}"));
    assert_eq!(says("e d c a b"), format!("False NotRemediating: Machines a, b, c, ... (2 more) {tail}"));
}

#[test]
fn a_silent_machine_counts_after_more_than_ten_seconds_and_a_timer_says_when() {
    let new = |name| object("Machine", name).and(json!({"metadata": {"creationTimestamp": NOW}}));
    let world = World::new([new("m")]).after(4_000);
    assert_eq!(world.decide().again_in, Some(Duration::from_millis(6_001)));
    assert_eq!(world.clone().after(6_000).says("WorkerMachinesUpToDate"), "True NoReplicas");
    let world = world.after(6_001);
    assert_eq!(
        world.says("WorkerMachinesUpToDate"),
        "Unknown UpToDateUnknown: * Machine m: Condition UpToDate not yet reported"
    );
    assert_eq!(world.decide().again_in, None);

    let outdated = new("m").labelled("control-plane").reporting([condition("UpToDate", "False", "old")]);
    let world = World::new([outdated, new("pooled").labelled("pool-name")]);
    assert_eq!(world.says("ControlPlaneMachinesUpToDate"), "False NotUpToDate: * Machine m: old");
    assert_eq!(world.decide().again_in, None);
}

fn internal_errors(world: World) -> Vec<String> {
    let list = world.settled().status()["conditions"].as_array().unwrap().clone();
    let failed = list.iter().filter(|entry| entry["reason"] == "InternalError");
    failed.map(|entry| entry["type"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn what_cannot_be_read_makes_only_its_own_conditions_an_internal_error() {
    let world = World { descendants_forbidden: true, ..World::new([plane()]).with_plane_ref() };
    assert_eq!(world.says("Remediating"), INTERNAL_ERROR);
    assert_eq!(internal_errors(world).len(), 9);
    for no_plane in [Lookup::Refused, Lookup::NoContract] {
        assert_eq!(
            internal_errors(World { no_plane, ..World::new([]).with_plane_ref() }),
            ["ControlPlaneInitialized", "ControlPlaneAvailable", "RollingOut", "ScalingDown", "ScalingUp"]
        );
    }
}

#[test]
fn a_topology_without_references_is_aggregated_except_beside_upstream() {
    let world = World::new([reporter("MachineDeployment", "md", ["Available", "True", ""])]).with_topology();
    assert_eq!(world.says("WorkersAvailable"), "True Available");
    let world = world.beside_upstream().with_plane_ref();
    assert_eq!(world.decide(), Decision::default());
    assert_eq!(world.clone().deleting().says("WorkersAvailable"), "True Available");
    let world = world.with(json!({"spec": {"infrastructureRef": {"name": "c"}}}));
    assert_eq!(world.says("WorkersAvailable"), "True Available");
}

#[test]
fn beside_upstream_what_we_cannot_read_is_left_to_it() {
    let world = World::new([]).with_plane_ref().beside_upstream();
    assert_eq!(World { descendants_forbidden: true, ..world.clone() }.decide(), Decision::default());
    for no_plane in [Lookup::Refused, Lookup::NotInstalled] {
        assert_eq!(World { no_plane, ..world.clone() }.decide(), Decision::default());
    }
}
