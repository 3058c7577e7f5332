//! The fields in which two versions of an object differ.

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{intent::Target, path::FieldPath};

/// They name the object, or change with every write.
const IGNORED: [&str; 9] = [
    "apiVersion",
    "kind",
    "metadata.creationTimestamp",
    "metadata.generation",
    "metadata.managedFields",
    "metadata.name",
    "metadata.namespace",
    "metadata.resourceVersion",
    "metadata.uid",
];
/// The fields by which Kubernetes commonly tells the items of a list apart.
const ITEM_KEYS: [&str; 4] = ["name", "type", "key", "uid"];

const MAX_FIELDS: usize = 100;
const MAX_TEXT: usize = 1024;
const MAX_BYTES: usize = 16 << 10;
/// How many characters of a value are displayed.
const SHOWN: usize = 120;

/// What stands for a value of a Secret.
pub const HIDDEN: &str = "(hidden)";

/// One field that differs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Field {
    /// The text of its [`FieldPath`].
    pub path: String,
    /// Its earlier value, if it had one.
    pub before: Option<Value>,
    /// Its later value, if it has one.
    pub after: Option<Value>,
}

/// How an object changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Diff {
    /// The fields that differ. A null counts as absent.
    pub fields: Vec<Field>,
    /// How many more were left out for their size.
    pub omitted: usize,
    /// Set if the earlier version was not at hand. The fields are then those that a write asked for.
    pub before_unknown: bool,
}

/// The value of `key` in each item, and the items by it, if it tells them all apart.
fn keyed<'a>(items: &'a [Value], key: &str) -> Option<(Vec<&'a str>, HashMap<&'a str, &'a Value>)> {
    let names: Vec<_> = items.iter().map(|item| item.get(key)?.as_str()).collect::<Option<_>>()?;
    let by_name: HashMap<_, _> = names.iter().copied().zip(items).collect();
    (by_name.len() == items.len()).then_some((names, by_name))
}

/// Whether a value is a map with entries, whose fields can be named one by one.
fn has_fields(value: &Value) -> bool {
    value.as_object().is_some_and(|map| !map.is_empty())
}

impl Diff {
    /// Compares two versions of an object. `before` is null for an object that is new.
    pub fn between(before: &Value, after: &Value) -> Self {
        let mut diff = Self::default();
        diff.compare(&FieldPath::default(), before, after);
        diff
    }

    /// The fields that the body of a write sets or removes: an object, or a patch of any type.
    pub fn asked_by(body: &Value) -> Self {
        let mut diff = Self { before_unknown: true, ..Self::default() };
        match body {
            Value::Array(operations) => {
                for operation in operations.iter().filter(|operation| operation["op"] != "test") {
                    let pointer = operation["path"].as_str().unwrap_or_default();
                    let keys =
                        pointer.split('/').skip(1).map(|key| key.replace("~1", "/").replace("~0", "~"));
                    let path = keys.fold(FieldPath::default(), |path, key| path.field(&key));
                    diff.leaves(&path, &operation["value"]);
                }
            }
            _ if has_fields(body) => diff.leaves(&FieldPath::default(), body),
            _ => {}
        }
        diff
    }

    fn push(&mut self, path: &FieldPath, before: &Value, after: &Value) {
        let present = |value: &Value| (!value.is_null()).then(|| value.clone());
        self.fields.push(Field { path: path.to_string(), before: present(before), after: present(after) });
    }

    fn leaves(&mut self, path: &FieldPath, value: &Value) {
        match value {
            _ if IGNORED.contains(&path.as_str()) => {}
            Value::Object(map) if !map.is_empty() => {
                // Keys that begin with `$` are the directives of a strategic merge patch.
                for (key, value) in map.iter().filter(|(key, _)| !key.starts_with('$')) {
                    self.leaves(&path.field(key), value);
                }
            }
            _ => self.push(path, &Value::Null, value),
        }
    }

    fn compare(&mut self, path: &FieldPath, before: &Value, after: &Value) {
        if before == after || IGNORED.contains(&path.as_str()) {
            return;
        }
        let sides = [before, after];
        if sides.iter().all(|side| side.is_object() || side.is_null()) && sides.into_iter().any(has_fields) {
            let keys = sides.into_iter().filter_map(Value::as_object).flat_map(|map| map.keys());
            for key in BTreeSet::from_iter(keys) {
                self.compare(&path.field(key), &before[key], &after[key]);
            }
        } else if self.compare_items(path, before, after).is_none() {
            self.push(path, before, after);
        }
    }

    /// Gives `None` unless both are lists whose items can be paired.
    fn compare_items(&mut self, path: &FieldPath, before: &Value, after: &Value) -> Option<()> {
        let [old, new] = [before, after].map(|side| match side {
            Value::Null => Some(&[][..]),
            _ => side.as_array().map(Vec::as_slice),
        });
        let old = old?;
        let new = new?;
        if old.is_empty() && new.is_empty() {
            return None;
        }
        let paired = ITEM_KEYS.into_iter().find_map(|key| Some((key, keyed(old, key)?, keyed(new, key)?)));
        let Some((key, (old_names, old_items), (new_names, new_items))) = paired else {
            (old.len() == new.len()).then_some(())?;
            for (index, (old, new)) in old.iter().zip(new).enumerate() {
                self.compare(&path.index(index), old, new);
            }
            return Some(());
        };
        let found = self.fields.len();
        for name in new_names.iter().chain(old_names.iter().filter(|name| !new_items.contains_key(*name))) {
            let path = path.item(key, name);
            match (old_items.get(name), new_items.get(name)) {
                (Some(old), Some(new)) => self.compare(&path, old, new),
                (old, new) => self.push(&path, old.unwrap_or(&&Value::Null), new.unwrap_or(&&Value::Null)),
            }
        }
        // If no item differs, their order does.
        if self.fields.len() == found && old_names != new_names {
            self.push(&path.index("*").field(key), &old_names.into(), &new_names.into());
        }
        Some(())
    }

    /// Makes the diff of `target` fit to be stored or shown. A Secret's values become [`HIDDEN`], a value
    /// over 1 KiB becomes the part of its text where it first differs, and fields beyond 100 or 16 KiB are left out.
    pub fn fit(mut self, target: &Target) -> Self {
        let all = self.fields.len();
        let mut bytes = 0;
        self.fields.truncate(MAX_FIELDS);
        self.fields.retain_mut(|field| {
            field.path.truncate(field.path.floor_char_boundary(MAX_TEXT));
            bytes += field.path.len();
            if target.is_secret() {
                [&mut field.before, &mut field.after]
                    .into_iter()
                    .flatten()
                    .for_each(|value| *value = HIDDEN.into());
            }
            bytes += field.shorten();
            bytes <= MAX_BYTES
        });
        self.omitted += all - self.fields.len();
        self
    }
}

impl Field {
    /// Cuts the values to 1 KiB if either is longer, and gives their size.
    fn shorten(&mut self) -> usize {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let texts = [&self.before, &self.after].map(|side| side.as_ref().map(text));
        let skip = match &texts {
            [Some(a), Some(b)] if a.len().max(b.len()) > MAX_TEXT => {
                let common = a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count();
                a.floor_char_boundary(common.saturating_sub(MAX_TEXT / 4))
            }
            _ => 0,
        };
        let mut bytes = 0;
        for (value, text) in [&mut self.before, &mut self.after].into_iter().zip(texts) {
            let Some(text) = text else { continue };
            bytes += text.len().min(MAX_TEXT);
            if skip > 0 || text.len() > MAX_TEXT {
                let mut part = format!("{}{}", if skip > 0 { "..." } else { "" }, &text[skip..]);
                if part.len() > MAX_TEXT {
                    part.replace_range(part.floor_char_boundary(MAX_TEXT - 3).., "...");
                }
                *value = Some(part.into());
            }
        }
        bytes
    }

    /// The values before and after, each as JSON that is short enough for a line. Long ones begin a little
    /// before their first difference.
    pub fn shown(&self) -> [String; 2] {
        let texts = [&self.before, &self.after].map(|side| side.as_ref().map(Value::to_string));
        let common = match &texts {
            [Some(a), Some(b)] => a.chars().zip(b.chars()).take_while(|(a, b)| a == b).count(),
            _ => 0,
        };
        let skip = if common > SHOWN / 2 { common - SHOWN / 6 } else { 0 };
        texts.map(|text| match text {
            None => "(none)".into(),
            Some(text) if text.chars().count() <= SHOWN => text,
            Some(text) => {
                let mut rest = text.chars().skip(skip);
                let part: String = rest.by_ref().take(SHOWN).collect();
                let dots = |cut| if cut { "..." } else { "" };
                format!("{}{part}{}", dots(skip > 0), dots(rest.next().is_some()))
            }
        })
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [before, after] = self.shown();
        write!(f, "{}: {before} -> {after}", self.path)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn lines(diff: &Diff) -> Vec<String> {
        diff.fields.iter().map(Field::to_string).collect()
    }

    fn between(before: Value, after: Value) -> Vec<String> {
        lines(&Diff::between(&before, &after))
    }

    #[test]
    fn fields_are_named_down_to_their_leaves() {
        let before =
            json!({"metadata": {"resourceVersion": "1", "labels": {"a.io/b": "x"}}, "spec": {"n": 1}});
        let after = json!({"metadata": {"resourceVersion": "2"}, "spec": {"n": 2, "m": {"deep": true}}});
        assert_eq!(
            between(before, after),
            [r#"metadata.labels["a.io/b"]: "x" -> (none)"#, "spec.m.deep: (none) -> true", "spec.n: 1 -> 2"]
        );
    }

    #[test]
    fn items_are_paired_by_name_wherever_they_stand() {
        let ready = |status| json!({"type": "Ready", "status": status});
        assert_eq!(
            between(
                json!({"c": [ready("False"), {"type": "Old"}]}),
                json!({"c": [{"type": "New"}, ready("True")]})
            ),
            [
                r#"c[type=New]: (none) -> {"type":"New"}"#,
                r#"c[type=Ready].status: "False" -> "True""#,
                r#"c[type=Old]: {"type":"Old"} -> (none)"#
            ]
        );
        assert_eq!(
            between(
                json!({"c": [{"name": "a"}, {"name": "b"}]}),
                json!({"c": [{"name": "b"}, {"name": "a"}]})
            ),
            [r#"c[*].name: ["a","b"] -> ["b","a"]"#]
        );
        assert_eq!(between(json!({"c": [1, 2]}), json!({"c": [1, 3]})), ["c[1]: 2 -> 3"]);
        assert_eq!(between(json!({"c": [1]}), json!({"c": [1, 2]})), ["c: [1] -> [1,2]"]);
    }

    #[test]
    fn a_patch_of_any_type_says_what_it_asks_for() {
        let merge = json!({"metadata": {"name": "a"}, "spec": {"gone": null, "n": 1, "$patch": "replace"}});
        assert_eq!(lines(&Diff::asked_by(&merge)), ["spec.gone: (none) -> (none)", "spec.n: (none) -> 1"]);
        let operations =
            json!([{"op": "test", "path": "/x"}, {"op": "add", "path": "/l/a~1b", "value": 1}, 7]);
        assert_eq!(lines(&Diff::asked_by(&operations))[0], r#"l["a/b"]: (none) -> 1"#);
    }

    #[test]
    fn no_value_of_a_secret_is_kept() {
        let secret = |text| json!({"metadata": {"annotations": {"copy": text}}, "data": {"password": text}});
        let diff = Diff::between(&secret("old"), &secret("new")).fit(&Target::new("v1", "Secret", "n", "s"));
        assert_eq!(
            lines(&diff),
            [
                r#"data.password: "(hidden)" -> "(hidden)""#,
                r#"metadata.annotations.copy: "(hidden)" -> "(hidden)""#
            ]
        );
    }

    #[test]
    fn a_huge_diff_is_cut_and_says_by_how_much() {
        let data: Value = (0..500).map(|n| (format!("key{n}"), "é".repeat(5000))).collect();
        let diff = Diff::between(&Value::Null, &data).fit(&Target::default());
        assert_eq!((diff.fields.len(), diff.omitted), (15, 485));
        assert!(crate::codec::encode(&diff).unwrap().len() < MAX_BYTES + 1024);
    }

    #[test]
    fn long_values_are_shown_where_they_differ() {
        for length in [300, 505, 3000] {
            let text = |middle| json!({"t": format!("{}{middle}{}", "é".repeat(length), "z".repeat(length))});
            let [before, after] =
                Diff::between(&text("OLD"), &text("NEW")).fit(&Target::default()).fields[0].shown();
            assert!(
                before.starts_with("...é") && before.contains("OLD") && after.contains("NEW"),
                "{before}"
            );
        }
    }

    fn values() -> impl Strategy<Value = Value> {
        prop_oneof![(0..3).prop_map(Value::from), "[ab]".prop_map(Value::from)].prop_recursive(
            3,
            24,
            3,
            |inner| {
                prop_oneof![
                    prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
                    prop::collection::btree_map("name|x|y", inner, 0..3).prop_map(Value::from_iter),
                ]
            },
        )
    }

    proptest! {
            #![proptest_config(crate::seeded())]

            #[test]
            fn a_diff_is_empty_only_for_equal_values_and_reverses(a in values(), b in values()) {
    let forth = Diff::between(&a, &b);
    let back = Diff::between(&b, &a);
                prop_assert_eq!(forth.fields.is_empty(), a == b);
                prop_assert_eq!(forth.fields.len(), back.fields.len());
                for Field { path, before, after } in forth.fields {
                    prop_assert_ne!(&before, &after);
                    let reversed = Field { path, before: after, after: before };
                    prop_assert!(back.fields.contains(&reversed));
                }
            }
        }
}
