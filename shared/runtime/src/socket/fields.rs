//! Paths to fields, such as `spec.containers.image`.
//!
//! A path goes through a list to each of its items. It is matched against the names that an object has, so a name
//! with dots in it, as most labels have, needs no quoting.

use serde_json::{Map, Value};

/// What is left of `path` below the field `name`, if it leads there.
fn below<'a>(path: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = path.split_at_checked(name.len()).filter(|(head, _)| head.eq_ignore_ascii_case(name))?;
    if rest.is_empty() { Some(rest) } else { rest.strip_prefix('.') }
}

/// `value` with only these fields, in either case, since Go's decoder ignores case.
/// A map that has none of them is left out, so that its coming is no change.
pub(super) fn narrowed(value: &Value, paths: &[&str]) -> Option<Value> {
    match value {
        _ if paths.is_empty() => None,
        _ if paths.contains(&"") => Some(value.clone()),
        Value::Object(fields) => {
            let kept = Map::from_iter(fields.iter().filter_map(|(name, field)| {
                let paths = Vec::from_iter(paths.iter().filter_map(|path| below(path, name)));
                Some((name.clone(), narrowed(field, &paths)?))
            }));
            (!kept.is_empty()).then(|| kept.into())
        }
        Value::Array(items) => {
            Some(items.iter().map(|item| narrowed(item, paths).unwrap_or(Map::new().into())).collect())
        }
        _ => None,
    }
}

/// The texts, numbers and Booleans at a path, as text.
pub(super) fn texts_at(value: &Value, path: &str) -> Vec<String> {
    match value {
        Value::Array(items) => items.iter().flat_map(|item| texts_at(item, path)).collect(),
        Value::Object(fields) => {
            let named = fields.iter().filter(|(name, _)| path.starts_with(*name));
            let reached = named.filter_map(|(name, field)| Some(texts_at(field, below(path, name)?)));
            reached.flatten().collect()
        }
        _ if !path.is_empty() || value.is_null() => Vec::new(),
        Value::String(text) => vec![text.clone()],
        other => vec![other.to_string()],
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    #[test]
    fn a_path_goes_through_lists_and_names_with_dots() {
        let pod = json!({
            "metadata": {"labels": {"example.com/app": "web", "other": "x"}, "annotations": {"a": "b"}},
            "spec": {"containers": [{"name": "a", "image": "i", "port": 80}, {"name": "b"}], "nodeName": "n"},
        });
        let paths = [
            "metadata.labels.example.com/app",
            "metadata.annotations.c",
            "Spec.containers.image",
            "spec.node",
        ];
        let kept = json!({"metadata": {"labels": {"example.com/app": "web"}}, "spec": {"containers": [{"image": "i"}, {}]}});
        assert_eq!(narrowed(&pod, &paths), Some(kept));
        assert_eq!(texts_at(&pod, "spec.containers.name"), ["a", "b"]);
        assert_eq!(texts_at(&pod, "spec.containers.port"), ["80"]);
        assert!(texts_at(&pod, "spec.nodeName.x").is_empty() && texts_at(&pod, "spec").is_empty());
    }

    fn values() -> impl Strategy<Value = Value> {
        (0..3).prop_map(Value::from).prop_recursive(3, 16, 3, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
                prop::collection::btree_map(r"a|é|a\.é", inner, 0..3).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn narrowing_keeps_what_is_at_the_path(value in values(), path in r"[aé](\.[aé]){0,2}") {
            let kept = narrowed(&value, &[&path]).unwrap_or_default();
            prop_assert_eq!(texts_at(&kept, &path), texts_at(&value, &path));
            prop_assert_eq!(narrowed(&kept, &[&path]).unwrap_or_default(), kept);
        }
    }
}
