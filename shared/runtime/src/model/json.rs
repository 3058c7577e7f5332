//! Comparing and patching objects as JSON.

use base64::prelude::{BASE64_STANDARD, Engine};
use kubebus_protocol::Target;
use serde_json::{Value, json};

/// The fields of `metadata` that the API server sets. They have no place in a manifest.
pub const SERVER_METADATA: [&str; 8] = [
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "managedFields",
    "selfLink",
];

/// An object less what changes without anyone editing it.
pub fn content(object: &Value) -> Value {
    let mut content = object.clone();
    content.as_object_mut().map(|fields| fields.remove("status"));
    content.get_mut("metadata").and_then(Value::as_object_mut).map(|fields| fields.remove("resourceVersion"));
    content
}

/// The merge patch that sets all of `new`, and removes the fields that only `old` has.
pub fn replacing(old: &Value, mut new: Value) -> Value {
    if let (Some(old), Some(new)) = (old.as_object(), new.as_object_mut()) {
        for (name, before) in old {
            let after = new.entry(name).or_insert(Value::Null);
            *after = replacing(before, after.take());
        }
    }
    new
}

/// Moves a Secret's `stringData` into its `data`. The API server never gives `stringData` back, so a value in it
/// could be neither compared nor removed. If a value is not text, all is left for the API server to refuse.
pub fn fold_string_data(object: &mut Value) {
    let encoded =
        |(name, text): (&String, &Value)| Some((name.clone(), BASE64_STANDARD.encode(text.as_str()?)));
    let texts = object["stringData"].as_object().filter(|_| Target::of(object).is_secret());
    if let Some(data) = texts.and_then(|texts| texts.iter().map(encoded).collect::<Option<Value>>()) {
        json_patch::merge(object, &json!({"data": data, "stringData": null}));
    }
}

/// Leaves out the fields that are null, as the API server does.
pub(crate) fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => {
            let set = fields.into_iter().filter(|(_, value)| !value.is_null());
            set.map(|(name, value)| (name, without_nulls(value))).collect()
        }
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

/// Makes in `whole` the edit that turned `before` into `after`. Those two are what a struct keeps of `whole`,
/// and the fields that it does not know stay as they are.
pub(crate) fn edited(whole: &Value, before: &Value, after: &Value) -> Value {
    match (whole, before, after) {
        _ if before == after => whole.clone(),
        (Value::Object(fields), Value::Object(old), Value::Object(new)) => {
            let mut fields = fields.clone();
            fields.retain(|name, _| new.contains_key(name) || !old.contains_key(name));
            for (name, value) in new.iter().filter(|(name, value)| old.get(*name) != Some(value)) {
                fields.insert(name.clone(), edited(&whole[name], &before[name], value));
            }
            Value::Object(fields)
        }
        (Value::Array(items), Value::Array(old), Value::Array(new)) if items.len() == old.len() => {
            let item = |(place, item): (usize, &Value)| {
                let is_named_alike = |old: &Value| old.get("name").is_some_and(|name| *name == item["name"]);
                let find = |is_it: &dyn Fn(&Value) -> bool| {
                    old.get(place).is_some_and(is_it).then_some(place).or_else(|| old.iter().position(is_it))
                };
                let is_changed_in_place = old.len() == new.len() && item.get("name").is_none();
                let origin = find(&|old| old == item).or_else(|| find(&is_named_alike));
                match origin.or(is_changed_in_place.then_some(place)) {
                    Some(origin) => edited(&items[origin], &old[origin], item),
                    None => item.clone(),
                }
            };
            new.iter().enumerate().map(item).collect()
        }
        _ => after.clone(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn values() -> impl Strategy<Value = Value> {
        (0..3).prop_map(Value::from).prop_recursive(3, 16, 3, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
                prop::collection::btree_map("a|b|name", inner, 0..3).prop_map(Value::from_iter),
            ]
        })
    }

    #[test]
    fn an_edit_keeps_the_fields_that_the_struct_does_not_know() {
        let whole = json!({"x": 1, "gone": 2, "list": [{"name": "a", "x": 1, "image": "old"}, {"name": "b", "x": 2}]});
        let before = json!({"gone": 2, "default": 0, "list": [{"name": "a", "image": "old"}, {"name": "b"}]});
        let after =
            json!({"default": 0, "list": [{"name": "new"}, {"name": "a", "image": "new"}, {"name": "b"}]});
        let list = json!([{"name": "new"}, {"name": "a", "x": 1, "image": "new"}, {"name": "b", "x": 2}]);
        assert_eq!(edited(&whole, &before, &after), json!({"x": 1, "list": list}));
    }

    #[test]
    fn items_of_one_name_keep_their_own_unknown_fields() {
        let whole = json!([{"name": "v", "at": "a", "x": 1}, {"name": "v", "at": "b", "x": 2}]);
        let before = json!([{"name": "v", "at": "a"}, {"name": "v", "at": "b"}]);
        let after = json!([{"name": "new"}, before[0], before[1]]);
        assert_eq!(edited(&whole, &before, &after), json!([{"name": "new"}, whole[0], whole[1]]));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_replacing_patch_and_an_edit_both_lead_from_old_to_new(old in values(), new in values()) {
            let mut patched = old.clone();
            json_patch::merge(&mut patched, &replacing(&old, new.clone()));
            prop_assert_eq!(&patched, &new);
            prop_assert_eq!(edited(&old, &old, &new), new);
        }
    }
}
