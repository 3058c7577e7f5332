use super::*;

const AVAILABLE: &str = "ControlPlaneAvailable";
const INITIALIZED: &str = "ControlPlaneInitialized";

fn with_plane(plane: Value) -> World {
    World::new([plane]).with_plane_ref()
}

fn flag() -> Value {
    json!({"status": {"initialization": {"controlPlaneInitialized": true}}})
}

#[test]
fn a_topology_without_a_reference_is_waited_for() {
    let world = World::new([]).with_topology();
    let waiting = "ObjectDoesNotExist: Waiting for cluster topology to be reconciled";
    assert_eq!(world.says(AVAILABLE), format!("False {waiting}"));
    assert_eq!(world.says(INITIALIZED), format!("Unknown {waiting}"));
    let world = world.deleting();
    assert_eq!(world.says(AVAILABLE), "False ObjectDoesNotExist");
    assert_eq!(world.says(INITIALIZED), "Unknown ObjectDoesNotExist");
}

#[test]
fn a_cluster_with_no_control_plane_object_gets_no_invented_error() {
    let node = json!({"status": {"nodeRef": {"name": "node"}}});
    let world = World::new([object("Machine", "m").and(node.clone())]);
    assert_eq!(world.says(AVAILABLE), "absent");
    assert!(world.says(INITIALIZED).starts_with("False NotInitialized"));
    let world = world.holding([object("Machine", "m").labelled("control-plane").and(node)]);
    assert_eq!(world.says(INITIALIZED), "True Initialized");
}

#[test]
fn a_missing_control_plane_was_deleted_if_the_flag_is_set() {
    let world = World::new([]).with_plane_ref();
    assert_eq!(world.says(AVAILABLE), "False ObjectDoesNotExist: Plane does not exist");
    assert_eq!(world.says(INITIALIZED), "Unknown ObjectDoesNotExist: Plane does not exist");
    assert_eq!(world.clone().beside_upstream().says(INITIALIZED), "absent");
    let world = world.with(flag());
    assert_eq!(
        world.says(AVAILABLE),
        "False ObjectDeleted: Plane has been deleted while the cluster still exists"
    );
    assert_eq!(world.deleting().says(AVAILABLE), "False ObjectDeleted: Plane has been deleted");
}

#[test]
fn a_silent_control_plane_is_available_once_initialised() {
    let not_yet = "False NotAvailable: Plane status.initialization.controlPlaneInitialized is false";
    assert_eq!(with_plane(plane()).says(AVAILABLE), not_yet);
    assert_eq!(
        with_plane(plane()).says(INITIALIZED),
        "False NotInitialized: Control plane not yet initialized"
    );
    assert_eq!(with_plane(plane()).with(flag()).says(AVAILABLE), "True Available");

    let world = with_plane(plane().and(flag())).settled();
    assert_eq!([world.says(AVAILABLE), world.says(INITIALIZED)], ["True Available", "True Initialized"]);
    assert_eq!(world.status()["initialization"], Value::Null);

    let terminating = with_plane(plane().and(flag()).and(json!({"metadata": {"deletionTimestamp": NOW}})));
    assert_eq!([terminating.says(AVAILABLE), terminating.says(INITIALIZED)], [not_yet, "True Initialized"]);
}

#[test]
fn each_contract_has_its_own_initialised_field() {
    let old = plane().and(json!({"status": {"initialized": true}}));
    for (plane, contract, expected) in [
        (old.clone(), Contract::V1Beta1, true),
        (old, Contract::V1Beta2, false),
        (plane().and(flag()), Contract::V1Beta1, false),
    ] {
        assert_eq!(World { contract, ..with_plane(plane) }.says(INITIALIZED) == "True Initialized", expected);
    }
}

#[test]
fn once_initialised_the_condition_is_never_touched_again() {
    let world = with_plane(plane().and(flag())).settled();
    let later = world.clone().holding([]).with(json!({"metadata": {"generation": 2}})).after(5_000).settled();
    assert_eq!(later.entry(INITIALIZED), world.entry(INITIALIZED));
}

#[test]
fn a_copied_condition_always_has_a_valid_reason() {
    let too_long = "A".repeat(1025);
    for (status, reason, expected) in [
        ("True", "", "True Available"),
        ("True", "NoReasonReported", "True Available"),
        ("False", "", "False NoReasonReported"),
        ("Unknown", "Fine_1,b:c", "Unknown Fine_1,b:c"),
        ("False", "not-valid", "False InvalidReasonReported"),
        ("False", "Two words", "False InvalidReasonReported"),
        ("False", "1st", "False InvalidReasonReported"),
        ("False", "Colon:", "False InvalidReasonReported"),
        ("False", &too_long, "False InvalidReasonReported"),
    ] {
        let source = json!({"type": "Available", "status": status, "reason": reason});
        assert_eq!(with_plane(plane().reporting([source])).says(AVAILABLE), expected);
    }
}

#[test]
fn a_copied_condition_takes_its_sources_time_only_when_its_status_changes() {
    let source = |status, time: &str| {
        [plane().reporting([condition("Available", status, time).and(json!({"lastTransitionTime": time}))])]
    };
    let mut world = World::new([]).with_plane_ref();
    for (status, time, expected) in [
        ("True", "2025-05-05T07:00:00.9+02:00", "2025-05-05T05:00:00Z"),
        ("True", "2025-06-06T00:00:00Z", "2025-05-05T05:00:00Z"),
        ("False", "", NOW),
        ("True", "0000-01-01T00:00:00+01:00", NOW),
    ] {
        world = world.holding(source(status, time)).settled();
        assert_eq!(world.entry(AVAILABLE)["lastTransitionTime"], expected);
    }
}

#[test]
fn the_v1beta2_list_wins_if_it_exists() {
    let both = |list| {
        reporter("Plane", "cp", ["Available", "False", "old"]).and(json!({"status": {"v1beta2": list}}))
    };
    let newer = json!({"conditions": [condition("Available", "True", "new")]});
    assert_eq!(with_plane(both(newer)).says(AVAILABLE), "True Reported: new");
    assert_eq!(with_plane(both(json!({}))).says(AVAILABLE), "False Reported: old");
    assert!(with_plane(both(json!({"conditions": []}))).says(AVAILABLE).starts_with("False NotAvailable"));
}

#[test]
fn one_bad_entry_makes_the_list_invalid() {
    let bad_month = crate::objects::time::parse("2025-13-01T00:00:00Z").unwrap_err();
    for (entry, cause) in [
        (json!({"status": "True"}), "type must be set for all conditions"),
        (json!({"type": "X"}), "status must be set for the X condition"),
        (
            json!({"type": "X", "status": true}),
            "status for the X condition must be one of True, False, Unknown",
        ),
        (
            json!({"type": "X", "status": "True", "lastTransitionTime": "2025-13-01T00:00:00Z"}),
            &format!("failed to unmarshal lastTransitionTime value: 2025-13-01T00:00:00Z: {bad_month}"),
        ),
    ] {
        let world = with_plane(plane().reporting([condition("Available", "True", ""), entry]));
        let error = format!("failed to convert status.conditions from Plane to []metav1.Condition: {cause}");
        assert_eq!(world.says(AVAILABLE), format!("Unknown InvalidConditionReported: {error}"));
        assert_eq!(world.beside_upstream().says(AVAILABLE), "absent");
    }
}
