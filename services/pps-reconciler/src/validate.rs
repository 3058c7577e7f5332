//! The rules for a PersistentPodState that need nothing but the object.

use crate::state::{Shape, Spec, Topology, WEIGHTS};

/// Every rule that `spec` breaks, each beginning with the field's name. `old` is what an update replaces.
pub(crate) fn faults(spec: &Spec, old: Option<&Spec>, shape: Shape) -> Vec<String> {
    let mut faults = Vec::new();
    let target = &spec.target;
    for (field, value) in
        [("apiVersion", &target.api_version), ("kind", &target.kind), ("name", &target.name)]
    {
        if value.is_empty() {
            faults.push(format!("spec.targetRef.{field}: must not be empty"));
        }
    }
    if old.is_some_and(|old| old.target != *target) {
        faults.push("spec.targetRef: cannot be changed".into());
    }
    if spec.required.is_none() && spec.preferred.is_empty() {
        faults.push("spec: needs requiredPersistentTopology or preferredPersistentTopology".into());
    }
    if let Some(required) = &spec.required {
        faults.extend(key_faults("spec.requiredPersistentTopology", required, shape));
    }
    for (index, term) in spec.preferred.iter().enumerate() {
        let field = format!("spec.preferredPersistentTopology[{index}]");
        if !WEIGHTS.contains(&term.weight) {
            faults.push(format!("{field}.weight: must be from 1 to 100, not {}", term.weight));
        }
        faults.extend(key_faults(&format!("{field}.preference"), &term.preference, shape));
    }
    for (index, _) in spec.annotation_keys().enumerate().filter(|(_, key)| key.is_empty()) {
        faults.push(format!("spec.persistentPodAnnotations[{index}].key: must not be empty"));
    }
    faults
}

fn key_faults(parent: &str, topology: &Topology, shape: Shape) -> Vec<String> {
    let field = format!("{parent}.{}", shape.keys_field());
    let keys = topology.keys.as_deref().unwrap_or_default();
    if keys.is_empty() {
        return vec![format!("{field}: must not be empty")];
    }
    let blank = keys.iter().enumerate().filter(|(_, key)| key.trim().is_empty());
    blank.map(|(index, _)| format!("{field}[{index}]: must not be empty")).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::parse;

    fn valid() -> Spec {
        let term = |weight| json!({"weight": weight, "preference": {"keys": ["any thing"]}});
        parse(json!({
            "targetRef": {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "web"},
            "preferredPersistentTopology": [term(1), term(100)],
        }))
    }

    #[test]
    fn every_broken_rule_is_listed_with_its_field() {
        let spec = parse(json!({
            "targetRef": {"apiVersion": "apps/v1"},
            "requiredPersistentTopology": {"keys": []},
            "preferredPersistentTopology": [
                {"weight": 0, "preference": {"keys": ["a", " "]}},
                {"weight": 101, "preference": {}},
            ],
            "persistentPodAnnotations": [{"key": "a"}, {"key": ""}],
        }));
        assert_eq!(
            faults(&spec, None, Shape::Beta),
            [
                "spec.targetRef.kind: must not be empty",
                "spec.targetRef.name: must not be empty",
                "spec.requiredPersistentTopology.keys: must not be empty",
                "spec.preferredPersistentTopology[0].weight: must be from 1 to 100, not 0",
                "spec.preferredPersistentTopology[0].preference.keys[1]: must not be empty",
                "spec.preferredPersistentTopology[1].weight: must be from 1 to 100, not 101",
                "spec.preferredPersistentTopology[1].preference.keys: must not be empty",
                "spec.persistentPodAnnotations[1].key: must not be empty",
            ]
        );
        assert!(faults(&spec, None, Shape::Alpha)[2].contains("Topology.nodeTopologyKeys:"));
    }

    #[test]
    fn annotations_alone_are_not_enough() {
        let spec = Spec { preferred: vec![], annotations: parse(json!([{"key": "a"}])), ..valid() };
        let expected = "spec: needs requiredPersistentTopology or preferredPersistentTopology";
        assert_eq!(faults(&spec, None, Shape::Beta), [expected]);
    }

    #[test]
    fn not_even_the_version_of_the_target_may_change() {
        assert_eq!(faults(&valid(), Some(&valid()), Shape::Beta), [""; 0]);
        let mut moved = valid();
        moved.target.api_version = "apps/v1beta2".into();
        assert_eq!(faults(&moved, Some(&valid()), Shape::Beta), ["spec.targetRef: cannot be changed"]);
    }
}
