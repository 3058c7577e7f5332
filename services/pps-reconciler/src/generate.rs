//! Decides what a workload's annotations mean for the PersistentPodState of its name.

use kubebus_runtime::Object;
use serde_json::{Value, json};

use crate::objects::Reference;
use crate::state::{AnnotationKey, GENERATED, KIND, Preferred, RESTORE, Shape, Spec, State, Topology};
use crate::workload::Workload;

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    Nothing,
    Create(Value),
    Patch(Value),
    Delete,
    /// The workload asks for a PersistentPodState and cannot have one, for this reason.
    Clash(String),
}

/// `existing` is the PersistentPodState with the workload's name. `other` is the name of a different one that
/// targets the workload.
pub(crate) fn decide(
    workload: &Object<Workload>,
    shape: Shape,
    existing: Option<&State>,
    other: Option<&str>,
) -> Step {
    // What a terminating workload owns is the garbage collector's business.
    if workload.is_terminating() || existing.is_some_and(|state| state.metadata.is_terminating()) {
        return Step::Nothing;
    }
    let owner = existing.and_then(|state| state.metadata.controller());
    let owned = owner.is_some_and(|owner| owner.uid == workload.uid);
    let annotations = &workload.metadata.annotations;
    if !annotations.is_on() {
        return if owned { Step::Delete } else { Step::Nothing };
    }
    let Some(mut spec) = wanted_spec(workload) else { return Step::Nothing };
    let reference = Reference::to(workload);
    let restore = annotations.restore == "true";
    let Some(existing) = existing else {
        return match other {
            Some(other) => Step::Clash(format!("{KIND} {other} already targets {reference}")),
            None => Step::Create(new_object(workload, shape, &spec, restore)),
        };
    };
    let is_orphan = existing.is_generated()
        && existing.metadata.owner_references.is_empty()
        && existing.spec.target.matches(&reference);
    if !owned && !is_orphan {
        // One left by an earlier workload of this name is about to be collected.
        if owner.is_some_and(|owner| owner.reference.matches(&reference)) {
            return Step::Nothing;
        }
        return Step::Clash(format!("{KIND} {} exists and is not owned by {reference}", reference.name));
    }
    // The validating webhook refuses any change of targetRef, even of its version.
    if existing.spec.target.matches(&spec.target) {
        spec.target = existing.spec.target.clone();
    }
    // No annotation sets the policy, so users set it on the object.
    spec.retention.clone_from(&existing.spec.retention);
    if owned && existing.is_generated() && existing.spec == spec && existing.restores_annotations() == restore
    {
        return Step::Nothing;
    }
    let annotations = json!({GENERATED: "true", RESTORE: restore.then_some("true")});
    let mut patch = json!({"metadata": {"annotations": annotations}, "spec": spec.to_json(shape)});
    if is_orphan {
        patch["metadata"]["ownerReferences"] = json!([workload.as_controller()]);
    }
    Step::Patch(patch)
}

fn wanted_spec(workload: &Object<Workload>) -> Option<Spec> {
    let annotations = &workload.metadata.annotations;
    let topology =
        |list| Some(items(list)).filter(|keys| !keys.is_empty()).map(|keys| Topology { keys: Some(keys) });
    let required = topology(&annotations.required);
    let preferred = topology(&annotations.preferred);
    (required.is_some() || preferred.is_some()).then(|| Spec {
        target: Reference::to(workload),
        required,
        preferred: preferred.map(|preference| Preferred { weight: 100, preference }).into_iter().collect(),
        annotations: items(&annotations.saved).into_iter().map(|key| AnnotationKey { key }).collect(),
        retention: None,
    })
}

fn items(list: &str) -> Vec<String> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned).collect()
}

fn new_object(workload: &Object<Workload>, shape: Shape, spec: &Spec, restore: bool) -> Value {
    let mut object = json!({
        "apiVersion": shape.api_version(),
        "kind": KIND,
        "metadata": {"namespace": workload.namespace, "name": workload.name, "ownerReferences": [workload.as_controller()]},
    });
    // Merging leaves out the nulls.
    let annotations = json!({GENERATED: "true", RESTORE: restore.then_some("true")});
    json_patch::merge(
        &mut object,
        &json!({"metadata": {"annotations": annotations}, "spec": spec.to_json(shape)}),
    );
    object
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::parse;

    const SWITCH: &str = "kruise.io/auto-generate-persistent-pod-state";
    const REQUIRED: &str = "kruise.io/required-persistent-topology";
    const PREFERRED: &str = "kruise.io/preferred-persistent-topology";
    const SAVED: &str = "kruise.io/persistent-pod-annotations";

    fn step_for(metadata: Value, existing: Option<&Value>, other: Option<&str>) -> Step {
        let identity = json!({"namespace": "shop", "name": "web", "uid": "u1"});
        let mut workload = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": identity});
        json_patch::merge(&mut workload["metadata"], &metadata);
        decide(
            &Object::from_json(&workload).unwrap(),
            Shape::Beta,
            existing.cloned().map(parse).as_ref(),
            other,
        )
    }

    fn step(annotations: &Value, existing: Option<&Value>) -> Step {
        step_for(json!({"annotations": annotations}), existing, None)
    }

    fn zoned() -> Value {
        json!({SWITCH: "true", REQUIRED: "zone"})
    }

    fn generated(annotations: &Value) -> Value {
        let Step::Create(object) = step(annotations, None) else { panic!("nothing was created") };
        object
    }

    #[test]
    fn annotations_become_an_owned_object_with_trimmed_items() {
        let annotations = json!({SWITCH: "true", REQUIRED: "a, b,,", PREFERRED: " c ,d", SAVED: "e, f"});
        let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "web", "uid": "u1", "controller": true});
        let expected = json!({
            "apiVersion": "apps.kruise.io/v1beta1",
            "kind": "PersistentPodState",
            "metadata": {"namespace": "shop", "name": "web", "ownerReferences": [owner], "annotations": {GENERATED: "true"}},
            "spec": {
                "targetRef": {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "web"},
                "requiredPersistentTopology": {"keys": ["a", "b"]},
                "preferredPersistentTopology": [{"weight": 100, "preference": {"keys": ["c", "d"]}}],
                "persistentPodAnnotations": [{"key": "e"}, {"key": "f"}],
            },
        });
        assert_eq!(generated(&annotations), expected);
        assert_eq!(step(&annotations, Some(&expected)), Step::Nothing);
    }

    #[test]
    fn only_the_exact_switch_keeps_a_generated_object() {
        for switch in ["True", "true ", "1", "false", ""] {
            let annotations = json!({SWITCH: switch, REQUIRED: "zone"});
            assert_eq!(step(&annotations, None), Step::Nothing);
            assert_eq!(step(&annotations, Some(&generated(&zoned()))), Step::Delete);
        }
    }

    #[test]
    fn the_switch_without_a_topology_changes_nothing() {
        let annotations = json!({SWITCH: "true", REQUIRED: " , ", PREFERRED: "", SAVED: "address"});
        assert_eq!(step(&annotations, None), Step::Nothing);
        assert_eq!(step(&annotations, Some(&generated(&zoned()))), Step::Nothing);
    }

    #[test]
    fn a_patch_replaces_the_whole_spec_but_for_the_retention_policy() {
        let mut stored =
            generated(&json!({SWITCH: "true", PREFERRED: "host", SAVED: "address", RESTORE: "true"}));
        assert!(parse::<State>(stored.clone()).restores_annotations());
        stored["spec"]["persistentPodStateRetentionPolicy"] = json!("WhenDeleted");
        let Step::Patch(patch) = step(&zoned(), Some(&stored)) else { panic!("nothing was patched") };
        json_patch::merge(&mut stored, &patch);
        let mut expected = generated(&zoned());
        expected["spec"]["persistentPodStateRetentionPolicy"] = json!("WhenDeleted");
        assert_eq!((step(&zoned(), Some(&stored)), stored), (Step::Nothing, expected));
    }

    #[test]
    fn an_orphan_is_adopted_and_an_object_from_before_the_mark_gets_it() {
        for lost in ["ownerReferences", "annotations"] {
            let mut stored = generated(&zoned());
            stored["metadata"].as_object_mut().unwrap().remove(lost);
            let Step::Patch(patch) = step(&zoned(), Some(&stored)) else { panic!("nothing was patched") };
            json_patch::merge(&mut stored, &patch);
            assert_eq!(stored, generated(&zoned()));
        }
    }

    #[test]
    fn a_target_at_another_version_is_left_at_it() {
        let mut stored = generated(&zoned());
        stored["spec"]["targetRef"]["apiVersion"] = json!("apps/v1beta2");
        assert_eq!(step(&zoned(), Some(&stored)), Step::Nothing);
    }

    #[test]
    fn an_object_that_the_workload_does_not_control_is_never_touched() {
        let other =
            json!({"apiVersion": "a.io/v1", "kind": "Set", "name": "web", "uid": "u2", "controller": true});
        for owners in [json!([]), json!([{"uid": "u1"}]), json!([other])] {
            let stored = json!({"metadata": {"ownerReferences": owners}});
            let clash = "PersistentPodState web exists and is not owned by StatefulSet web";
            assert_eq!(step(&zoned(), Some(&stored)), Step::Clash(clash.into()));
            assert_eq!(step(&json!({}), Some(&stored)), Step::Nothing);
        }
    }

    #[test]
    fn the_object_of_an_earlier_workload_of_the_name_is_left_to_the_collector() {
        let mut stored = generated(&json!({SWITCH: "true", REQUIRED: "rack"}));
        stored["metadata"]["ownerReferences"][0]["uid"] = json!("u0");
        assert_eq!(step(&zoned(), Some(&stored)), Step::Nothing);
        assert_eq!(step(&json!({}), Some(&stored)), Step::Nothing);
    }

    #[test]
    fn a_workload_that_is_targeted_already_or_terminating_gets_none() {
        let clash = Step::Clash("PersistentPodState mine already targets StatefulSet web".into());
        assert_eq!(step_for(json!({"annotations": zoned()}), None, Some("mine")), clash);
        let terminating = json!({"annotations": zoned(), "deletionTimestamp": "2026-01-01T00:00:00Z"});
        assert_eq!(step_for(terminating, None, None), Step::Nothing);
    }
}
