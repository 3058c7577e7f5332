//! Decides how a new pod is changed so that it returns to where its record says.

use serde_json::{Map, Value, json};

use crate::objects::Strings;
use crate::state::{Preferred, Record, State, WEIGHTS, pick};

/// The annotation that names the PersistentPodState that changed a pod.
const MARKER: &str = "kruise.io/injected-persistent-pod-state";

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("the pod's field {0} has the wrong type")]
pub(crate) struct WrongType(&'static str);

/// Applies the record named `name`, if there is one. Applying it twice changes nothing more.
pub(crate) fn pin(pod: &mut Value, name: &str, state: &State) -> Result<(), WrongType> {
    let Some(record) = state.status.records.get(name) else { return Ok(()) };
    let selector = record.required_labels(&state.spec);
    let terms: Vec<Value> =
        state.spec.preferred.iter().filter_map(|term| affinity_term(term, record)).collect();
    let restored = match state.restores_annotations() {
        true => pick(&record.annotations, state.spec.annotation_keys()),
        false => Strings::new(),
    };
    if selector.is_empty() && terms.is_empty() && restored.is_empty() {
        return Ok(());
    }
    for (key, value) in selector {
        object_at(pod, &["spec", "nodeSelector"])?.insert(key, value.into());
    }
    for term in terms {
        const FIELD: &str = "preferredDuringSchedulingIgnoredDuringExecution";
        let list = object_at(pod, &["spec", "affinity", "nodeAffinity"])?.entry(FIELD).or_insert(Value::Null);
        if list.is_null() {
            *list = json!([]);
        }
        let list = list.as_array_mut().ok_or(WrongType(FIELD))?;
        if !list.contains(&term) {
            list.push(term);
        }
    }
    let annotations = object_at(pod, &["metadata", "annotations"])?;
    for (key, value) in restored {
        // A value from the pod's template is newer than the record.
        annotations.entry(key).or_insert(value.into());
    }
    annotations.insert(MARKER.into(), state.metadata.name.clone().into());
    Ok(())
}

/// `None` for a term that would be empty, or whose weight would make the pod invalid.
fn affinity_term(term: &Preferred, record: &Record) -> Option<Value> {
    let mut expressions = Vec::new();
    for (key, value) in term.preference.usable_keys().filter_map(|key| record.labels.get_key_value(key)) {
        let expression = json!({"key": key, "operator": "In", "values": [value]});
        if !expressions.contains(&expression) {
            expressions.push(expression);
        }
    }
    (WEIGHTS.contains(&term.weight) && !expressions.is_empty())
        .then(|| json!({"weight": term.weight, "preference": {"matchExpressions": expressions}}))
}

/// The object at `path`, made along with its parents if it is missing.
fn object_at<'a>(
    root: &'a mut Value,
    path: &[&'static str],
) -> Result<&'a mut Map<String, Value>, WrongType> {
    let mut object = root.as_object_mut().ok_or(WrongType("."))?;
    for field in path {
        let value = object.entry(*field).or_insert(Value::Null);
        if value.is_null() {
            *value = json!({});
        }
        object = value.as_object_mut().ok_or(WrongType(field))?;
    }
    Ok(object)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::state::RESTORE;
    use crate::testing::{parse, seeded};

    const TERMS: &str = "/spec/affinity/nodeAffinity/preferredDuringSchedulingIgnoredDuringExecution";

    fn state(required: &[&str], preferred: &[(i64, Vec<&str>)]) -> State {
        let term = |(weight, keys): &(i64, _)| json!({"weight": weight, "preference": {"keys": keys}});
        let labels = json!({"zone": "b", "host": "n1", "rack": "r"});
        let annotations = json!({"address": "10.0.0.5", "port": "80", "unwanted": "x"});
        parse(json!({
            "metadata": {"name": "web"},
            "spec": {
                "requiredPersistentTopology": {"keys": required},
                "preferredPersistentTopology": preferred.iter().map(term).collect::<Vec<_>>(),
                "persistentPodAnnotations": [{"key": "address"}, {"key": "port"}],
            },
            "status": {"podStates": {"web-0": {"nodeName": "n1", "nodeTopologyLabels": labels, "annotations": annotations}}},
        }))
    }

    fn pinned(mut pod: Value, state: &State) -> Value {
        pin(&mut pod, "web-0", state).unwrap();
        pod
    }

    fn term(weight: i64, pairs: &[(&str, &str)]) -> Value {
        let expression = |(key, value): &(_, _)| json!({"key": key, "operator": "In", "values": [value]});
        json!({"weight": weight, "preference": {"matchExpressions": pairs.iter().map(expression).collect::<Vec<_>>()}})
    }

    #[test]
    fn required_labels_overwrite_their_own_keys_and_nothing_else_changes() {
        let pod = json!({"spec": {"nodeSelector": {"disk": "ssd", "zone": "a"}}});
        assert_eq!(
            pinned(pod, &state(&["zone", "absent"], &[])),
            json!({"metadata": {"annotations": {MARKER: "web"}}, "spec": {"nodeSelector": {"disk": "ssd", "zone": "b"}}})
        );
    }

    #[test]
    fn preferred_terms_follow_the_pods_own_in_order() {
        let own = term(5, &[("disk", "ssd")]);
        let affinity = json!({
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": []},
            "preferredDuringSchedulingIgnoredDuringExecution": [own],
        });
        let before = json!({"metadata": {"annotations": {"a": "b"}}, "spec": {"affinity": {"nodeAffinity": affinity}}});
        let mut expected = before.clone();
        expected["metadata"]["annotations"][MARKER] = json!("web");
        *expected.pointer_mut(TERMS).unwrap() =
            json!([own, term(60, &[("zone", "b"), ("host", "n1")]), term(1, &[("rack", "r")])]);
        let state = state(&[], &[(60, vec!["zone", "absent", "host"]), (1, vec!["rack"])]);
        assert_eq!(pinned(before, &state), expected);
    }

    #[test]
    fn invalid_empty_and_duplicate_terms_are_skipped() {
        let host = || vec!["host"];
        let terms =
            [(0, host()), (101, host()), (9, vec![]), (9, vec!["absent"]), (9, host()), (9, vec!["host"; 2])];
        let pod = pinned(json!({}), &state(&[], &terms));
        assert_eq!(pod.pointer(TERMS).unwrap(), &json!([term(9, &[("host", "n1")])]));
    }

    #[test]
    fn a_pod_with_nothing_to_apply_gets_no_marker() {
        assert_eq!(pinned(json!({}), &state(&["absent"], &[(0, vec!["host"])])), json!({}));
        let mut other = json!({});
        pin(&mut other, "web-1", &state(&["zone"], &[])).unwrap();
        assert_eq!(other, json!({}));
    }

    #[test]
    fn saved_annotations_return_only_on_request_and_yield_to_the_pods_own() {
        let pod = json!({"metadata": {"annotations": {"port": "443"}}});
        let mut state = state(&[], &[]);
        assert_eq!(pinned(pod.clone(), &state), pod);
        state.metadata.annotations.insert(RESTORE.into(), "true".into());
        let annotations = json!({"address": "10.0.0.5", "port": "443", MARKER: "web"});
        assert_eq!(pinned(pod, &state), json!({"metadata": {"annotations": annotations}}));
    }

    #[test]
    fn a_misshapen_pod_is_an_error() {
        let mut pod = json!({"spec": {"nodeSelector": []}});
        assert_eq!(pin(&mut pod, "web-0", &state(&["zone"], &[])), Err(WrongType("nodeSelector")));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_stored_spec_gives_valid_terms_once(
            terms in prop::collection::vec(
                (-1..103i64, prop::collection::vec(prop::sample::select(vec!["zone", " host", "", "absent"]), 0..4)),
                0..5,
            ),
        ) {
            let state = state(&["zone"], &terms);
            let pod = pinned(json!({}), &state);
            prop_assert_eq!(&pinned(pod.clone(), &state), &pod);
            for term in pod.pointer(TERMS).and_then(Value::as_array).into_iter().flatten() {
                prop_assert!(WEIGHTS.contains(&term["weight"].as_i64().unwrap()));
                prop_assert!(term["preference"]["matchExpressions"][0].is_object());
            }
        }
    }
}
