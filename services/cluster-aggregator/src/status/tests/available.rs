use super::*;

/// A Cluster that is available unless `changes`, which add to its conditions or replace them, say otherwise.
fn healthy(changes: impl IntoIterator<Item = Value>) -> World {
    let mut list: Vec<_> = changes.into_iter().collect();
    for name in ["Deleting", "RemoteConnectionProbe", "InfrastructureReady", "ControlPlaneAvailable"] {
        if list.iter().all(|entry| entry["type"] != name) {
            list.push(condition(name, if name == "Deleting" { "False" } else { "True" }, ""));
        }
    }
    World::new([]).with(json!({"status": {"conditions": list}}))
}

fn because(name: &str, status: &str, reason: &str) -> Value {
    condition(name, status, "").and(json!({"reason": reason}))
}

fn gates(gates: Value) -> Value {
    json!({"spec": {"availabilityGates": gates}})
}

/// A healthy Cluster with a topology, and a class with these gates.
fn of_class(class_gates: Value, topology: Value) -> World {
    let objects = [
        object("ClusterClass", "class").and(gates(class_gates)),
        reporter("Plane", "cp", ["Available", "True", ""]),
    ];
    healthy([topology]).with_topology().with_plane_ref().holding(objects)
}

fn reconciled() -> Value {
    condition("TopologyReconciled", "True", "")
}

#[test]
fn without_the_conditions_of_others_a_cluster_is_never_available() {
    let lines = ["Deleting", "RemoteConnectionProbe", "InfrastructureReady", "ControlPlaneAvailable"]
        .map(|name| format!("* {name}: Condition not yet reported"));
    assert_eq!(World::new([]).says("Available"), format!("Unknown AvailableUnknown: {}", lines.join("\n")));
}

#[test]
fn faults_are_listed_in_fixed_order_with_the_reason_for_an_empty_message() {
    let world = healthy([
        because("RemoteConnectionProbe", "Unknown", "Probing"),
        condition("InfrastructureReady", "True", "ok"),
    ]);
    assert_eq!(
        world.holding([reporter("MachineDeployment", "md", ["Available", "False", "x"])]).says("Available"),
        "False NotAvailable: * RemoteConnectionProbe: Probing\n* WorkersAvailable:\n  * MachineDeployment md: x"
    );
}

#[test]
fn the_classs_gates_apply_only_where_the_cluster_has_none() {
    let world = of_class(json!([{"conditionType": "FromClass"}]), reconciled());
    assert_eq!(world.says("Available"), "Unknown AvailableUnknown: * FromClass: Condition not yet reported");
    let world = world.with(gates(json!([{"conditionType": "Remediating", "polarity": "Negative"}])));
    assert_eq!(world.says("Available"), "True Available");
}

#[test]
fn a_gate_on_a_built_in_type_counts_once_where_the_gate_stands() {
    let world = healthy([condition("Deleting", "True", "going"), condition("Own", "False", "no")]);
    assert_eq!(
        world.with(gates(json!([{"conditionType": "Own"}, {"conditionType": "Deleting"}]))).says("Available"),
        "False NotAvailable: * Own: no\n* Deleting: going"
    );
}

#[test]
fn a_gate_on_available_itself_is_an_error() {
    assert_eq!(
        healthy([]).with(gates(json!([{"conditionType": "Available"}]))).says("Available"),
        INTERNAL_ERROR
    );
}

#[test]
fn only_a_failed_topology_is_a_fault() {
    let says = |topology| of_class(Value::Null, topology).says("Available");
    assert_eq!(says(because("TopologyReconciled", "False", "ClusterUpgrading")), "True Available");
    for reason in ["ReconcileFailed", "ClusterClassNotReconciled"] {
        let expected = format!("False NotAvailable: * TopologyReconciled: {reason}");
        assert_eq!(says(because("TopologyReconciled", "False", reason)), expected);
    }
    let missing = "Unknown AvailableUnknown: * TopologyReconciled: Condition not yet reported";
    assert_eq!(says(condition("Other", "True", "")), missing);
}

#[test]
fn while_deleting_what_is_gone_is_no_fault() {
    let world = healthy([
        because("Deleting", "True", "WaitingForWorkersDeletion"),
        because("InfrastructureReady", "False", "ObjectDeleted"),
    ]);
    let world = world.with_plane_ref();
    assert_eq!(world.says("Available").lines().count(), 3);
    assert_eq!(
        world.deleting().says("Available"),
        "False NotAvailable: * Deleting: WaitingForWorkersDeletion"
    );
}

#[test]
fn a_missing_class_holds_up_available_and_nothing_else() {
    let world = of_class(Value::Null, reconciled()).settled();
    let world = world.holding([reporter("MachineDeployment", "md", ["Available", "False", "x"])]);
    assert_eq!(world.says("WorkersAvailable"), "False NotAvailable: * MachineDeployment md: x");
    assert_eq!(world.says("Available"), "True Available");
}

#[test]
fn a_class_is_looked_for_in_the_clusters_namespace_unless_another_is_named() {
    let namespace = |world: World| Cluster::from(world.cluster).class_ref.unwrap().namespace().to_owned();
    let world = World::new([]).with_topology();
    assert_eq!(namespace(world.clone()), "n");
    assert_eq!(
        namespace(world.with(json!({"spec": {"topology": {"classRef": {"namespace": "lib"}}}}))),
        "lib"
    );
}
