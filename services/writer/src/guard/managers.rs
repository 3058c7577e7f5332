//! Who last set a field, by the object's `managedFields`. They do not record who removed one.

use std::hash::{DefaultHasher, Hash, Hasher};

use kubebus_protocol::{Diff, FieldPath};
use serde_json::{Map, Value};

use super::fights::{Change, MAX_FIELDS};

const MAX_PATH: usize = 512;

/// What a write changed, or `None` if that is not known or is too much to keep. `managed` is the
/// object's `managedFields` from before the write, or null.
pub(super) fn changes(diff: &Diff, managed: &Value) -> Option<Vec<Change>> {
    let known = !diff.before_unknown && diff.fields.len() <= MAX_FIELDS;
    let changes = diff.fields.iter().map(|field| {
        let path = FieldPath::from(field.path.clone());
        (field.path.len() <= MAX_PATH).then(|| Change {
            value: hash(field.after.as_ref()),
            managers: managers(managed, &path),
            path,
        })
    });
    known.then(|| changes.collect())?
}

/// A condition that is put back has new timestamps, and is still the same condition.
fn hash(value: Option<&Value>) -> u64 {
    let mut hasher = DefaultHasher::new();
    match value {
        Some(Value::Object(map)) => {
            map.iter().filter(|(key, _)| !key.ends_with("Time")).for_each(|entry| entry.hash(&mut hasher));
        }
        other => other.hash(&mut hasher),
    }
    hasher.finish()
}

fn managers(managed: &Value, path: &FieldPath) -> Vec<String> {
    let entries = managed.as_array().into_iter().flatten();
    let owning = entries.filter(|entry| manages(&entry["fieldsV1"], &FieldPath::default(), path));
    owning.filter_map(|entry| entry["manager"].as_str()).map(String::from).collect()
}

/// Whether `tree`, which describes the field `at` in the format `FieldsV1`, has the field `path`.
fn manages(tree: &Value, at: &FieldPath, path: &FieldPath) -> bool {
    let Some(children) = tree.as_object() else { return false };
    if children.is_empty() {
        // A list with no children is atomic, and belongs to its manager whole.
        return path == at || path.is_in_list(at);
    }
    let below = |child, at: FieldPath| path.is_within(&at) && manages(child, &at, path);
    children.iter().any(|(key, child)| match key.split_at_checked(2) {
        Some(("f:", name)) => below(child, at.field(name)),
        Some(("k:", keys)) => {
            let keys = serde_json::from_str::<Map<_, _>>(keys).into_iter().flatten();
            let mut items = keys.filter_map(|(key, value)| Some(at.item(&key, value.as_str()?)));
            items.any(|item| *path == item || below(child, item))
        }
        _ => false,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_manager_of_the_very_field_is_named() {
        let managed = json!([
            {"manager": "creator", "fieldsV1": {
                "f:data": {},
                "f:metadata": {"f:finalizers": {".": {}, "v:\"theirs\"": {}}},
                "f:spec": {"f:replica": {}, "f:taints": {}},
            }},
            {"manager": "rival", "fieldsV1": {
                "f:metadata": {"f:labels": {"f:a.io/b": {}}},
                "f:spec": {"f:replicas": {}},
                "f:status": {"f:conditions": {"k:{\"type\":\"Ready\"}": {".": {}, "f:status": {}}}},
            }},
            {"manager": "no-fields"},
        ]);
        let cases: [(&str, &[&str]); 9] = [
            ("spec.replicas", &["rival"]),
            ("metadata.labels[\"a.io/b\"]", &["rival"]),
            ("status.conditions[type=Ready].status", &["rival"]),
            ("status.conditions[type=Ready]", &["rival"]),
            ("spec.taints[key=k].effect", &["creator"]),
            ("status.conditions[type=Ready].reason", &[]),
            ("data.removed", &[]),
            ("data[\"removed.too\"]", &[]),
            ("metadata.finalizers", &[]),
        ];
        for (path, expected) in cases {
            assert_eq!(managers(&managed, &path.to_owned().into()), expected, "{path}");
        }
    }

    #[test]
    fn a_condition_is_the_same_whatever_its_timestamps() {
        let of = |status, time| hash(Some(&json!({"status": status, "lastTransitionTime": time})));
        assert_eq!(of("True", 1), of("True", 2));
        assert_ne!(of("True", 1), of("False", 1));
    }

    #[test]
    fn what_a_write_merely_asked_for_is_not_taken_for_a_change() {
        assert!(changes(&Diff::asked_by(&json!({"a": 1})), &Value::Null).is_none());
        assert_eq!(changes(&Diff::between(&json!({}), &json!({"a": 1})), &Value::Null).unwrap().len(), 1);
    }
}
