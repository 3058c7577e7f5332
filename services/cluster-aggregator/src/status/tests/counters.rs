use super::*;

fn workers(objects: impl IntoIterator<Item = Value>) -> Value {
    World::new(objects).settled().status()["workers"].clone()
}

#[test]
fn a_counter_is_absent_until_something_contributes_and_a_reported_zero_does() {
    assert_eq!(workers([]), json!({}));
    let zero = object("MachineDeployment", "md").and(json!({"status": {"readyReplicas": 0}}));
    assert_eq!(workers([zero]), json!({"readyReplicas": 0}));
    let unready = |name| reporter("Machine", name, ["Ready", "False", ""]).stand_alone();
    assert_eq!(workers([unready("a"), unready("b")]), json!({"desiredReplicas": 2, "replicas": 2}));
}

#[test]
fn only_sets_and_worker_machines_that_the_cluster_owns_are_counted() {
    for kind in ["MachineSet", "Machine"] {
        let one = || object(kind, "x").and(json!({"spec": {"replicas": 1}}));
        assert_eq!(workers([one().stand_alone()])["desiredReplicas"], 1);
        for other in [
            one(),
            one().owned_by("cluster.x-k8s.io/v1beta2", "Cluster", "other"),
            one().owned_by("cluster.x-k8s.io/v1beta2", "MachineDeployment", "c"),
            one().owned_by("postgres.example/v1", "Cluster", "c"),
        ] {
            assert_eq!(workers([other]), json!({}));
        }
    }
    let machine = |label| object("Machine", label).stand_alone().labelled(label);
    assert_eq!(workers([machine("pool-name"), machine("control-plane")]), json!({}));
}

#[test]
fn a_terminating_descendant_counts() {
    let patch = json!({"metadata": {"deletionTimestamp": NOW}, "spec": {"replicas": 2}});
    assert_eq!(workers([object("MachinePool", "mp").and(patch)]), json!({"desiredReplicas": 2}));
}

#[test]
fn a_machines_version_is_its_kubelets_before_its_specs() {
    let machine = |name, kubelet| {
        let patch =
            json!({"spec": {"version": "v1.33.0"}, "status": {"nodeInfo": {"kubeletVersion": kubelet}}});
        object("Machine", name).stand_alone().and(patch)
    };
    let pool = object("MachinePool", "mp").and(json!({"status": {"versions": [{"version": "v1.9.0"}]}}));
    assert_eq!(
        workers([machine("a", "v1.32.1"), machine("b", ""), object("Machine", "c").stand_alone(), pool])["versions"],
        json!([{"version": "v1.9.0"}, {"version": "v1.32.1", "replicas": 1}, {"version": "v1.33.0", "replicas": 1}])
    );
}

#[test]
fn counters_stay_within_the_schema() {
    let deployment = |minor: usize| {
        let versions = json!([{"version": format!("v1.{minor}.0"), "replicas": -1}, {"version": ""}]);
        let status = json!({"replicas": i32::MAX, "readyReplicas": "three", "versions": versions});
        object("MachineDeployment", &minor.to_string()).and(json!({"status": status}))
    };
    let versions: Value = (0..32).map(|minor| json!({"version": format!("v1.{minor}.0")})).collect();
    assert_eq!(workers((0..40).map(deployment)), json!({"replicas": i32::MAX, "versions": versions}));
    let long = object("Machine", "m").stand_alone().and(json!({"spec": {"version": "€".repeat(100)}}));
    assert_eq!(workers([long])["versions"][0]["version"], "€".repeat(85));
}

#[test]
fn without_a_control_plane_object_its_machines_are_counted_whoever_owns_them() {
    let machines = [
        reporter("Machine", "a", ["Ready", "True", ""]).labelled("control-plane"),
        object("Machine", "b").labelled("control-plane"),
        object("Machine", "worker"),
    ];
    let world = World::new(machines);
    let counters = |world: World| world.settled().status()["controlPlane"].clone();
    assert_eq!(counters(world.clone()), json!({"desiredReplicas": 2, "replicas": 2, "readyReplicas": 1}));
    assert_eq!(counters(world.clone().with_topology()), json!({}));
    assert_eq!(counters(world.with_plane_ref()), json!({}));
}

#[test]
fn the_older_contract_has_its_own_fields() {
    let counters = |desired: Value, unavailable: Value| {
        let status = json!({
            "updatedReplicas": 1, "unavailableReplicas": unavailable, "upToDateReplicas": 9, "availableReplicas": 9,
        });
        let world = World::new([plane().and(json!({"spec": {"replicas": desired}, "status": status}))]);
        World { contract: Contract::V1Beta1, ..world }.with_plane_ref().settled().status()["controlPlane"]
            .clone()
    };
    let expected = json!({"desiredReplicas": 3, "availableReplicas": 2, "upToDateReplicas": 1});
    assert_eq!(counters(json!(3), json!(1)), expected);
    assert_eq!(counters(json!(3), json!(5))["availableReplicas"], 0);
    assert_eq!(counters(json!(3), Value::Null)["availableReplicas"], Value::Null);
    assert_eq!(counters(Value::Null, json!(1)), json!({"upToDateReplicas": 1}));
}

fn three_ready() -> World {
    let counts = json!({"status": {"replicas": 3, "readyReplicas": 3}});
    World::new([plane().and(counts.clone()), object("MachineDeployment", "md").and(counts)])
        .with_plane_ref()
        .settled()
}

#[test]
fn a_counter_that_the_control_plane_stops_reporting_goes_except_beside_upstream() {
    let world = three_ready().holding([plane().and(json!({"status": {"replicas": 2}}))]);
    assert_eq!(world.clone().settled().status()["controlPlane"], json!({"replicas": 2}));
    assert_eq!(
        world.beside_upstream().settled().status()["controlPlane"],
        json!({"replicas": 2, "readyReplicas": 3})
    );
}

#[test]
fn what_is_forbidden_zeroes_nothing_and_what_is_gone_is_cleared() {
    let world = three_ready().holding([]);
    let forbidden =
        World { descendants_forbidden: true, no_plane: Lookup::Refused, ..world.clone() }.settled();
    for block in ["workers", "controlPlane"] {
        assert_eq!(forbidden.status()[block], json!({"replicas": 3, "readyReplicas": 3}));
        for no_plane in [Lookup::Missing, Lookup::NotInstalled, Lookup::NoContract] {
            assert_eq!(World { no_plane, ..world.clone() }.settled().status()[block], json!({}));
        }
    }
}
