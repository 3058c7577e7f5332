//! The paths by which users choose fields, such as `spec.containers.image`.
//!
//! A path goes through a list to each of its items. It is matched against the names that an object has, so a name
//! with dots in it, as most labels have, needs no quoting. [`narrowed`] also takes the brackets of a
//! [`FieldPath`](crate::FieldPath), so that a path from a diff can be used as it is.

use serde_json::{Map, Value};

/// What is left of `path` below the field `name`, if it leads there.
fn below<'a>(path: &'a str, name: &str) -> Option<&'a str> {
    if let Some(quoted) = path.strip_prefix("[\"") {
        return next_step(quoted.strip_prefix(name)?.strip_prefix("\"]")?);
    }
    let (_, rest) = path.split_at_checked(name.len()).filter(|(head, _)| head.eq_ignore_ascii_case(name))?;
    next_step(rest)
}

/// What is left of `path` within the item at `position` of a list, if it leads there.
fn within<'a>(path: &'a str, position: usize, item: &Value) -> Option<&'a str> {
    let Some(brackets) = path.strip_prefix('[').filter(|rest| !rest.starts_with('"')) else {
        return Some(path);
    };
    let (choice, rest) = brackets.split_once(']')?;
    let is_chosen = match choice.split_once('=') {
        Some((key, wanted)) => texts_at(item, key) == [wanted],
        None => choice == "*" || choice.parse() == Ok(position),
    };
    next_step(rest).filter(|_| is_chosen)
}

fn chosen_by(path: &str) -> Option<&str> {
    Some(path.strip_prefix('[')?.split_once(']')?.0.split_once('=')?.0)
}

fn next_step(rest: &str) -> Option<&str> {
    if rest.is_empty() || rest.starts_with('[') { Some(rest) } else { rest.strip_prefix('.') }
}

/// Checks a path that a user wrote, and gives it without the first dot that kubectl's paths have.
pub fn parse(text: &str) -> Result<String, &'static str> {
    let is_name =
        |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "-_/:".contains(c));
    let are_names = |names: &str| names.split('.').all(is_name);
    let is_choice = |choice: &str| match (choice.strip_prefix('"'), choice.split_once('=')) {
        (Some(quoted), _) => quoted.strip_suffix('"').is_some_and(|name| !name.contains(['"', '\\'])),
        (_, Some((key, value))) => is_name(key) && !value.contains(['=', '"', '\'']),
        _ => choice == "*" || choice.parse::<usize>().is_ok(),
    };
    let is_bracket = |piece: &str| {
        piece.split_once(']').is_some_and(|(choice, rest)| {
            is_choice(choice) && (rest.is_empty() || rest.strip_prefix('.').is_some_and(are_names))
        })
    };
    let path = text.trim();
    let path = path.strip_prefix('.').unwrap_or(path);
    let mut pieces = path.split('[');
    if path.len() <= 512 && pieces.next().is_some_and(are_names) && pieces.all(is_bracket) {
        return Ok(path.into());
    }
    Err("expected a path such as status.phase, spec.containers.image or status.conditions[type=Ready].status")
}

/// `value` with only these fields, in either case, since Go's decoder ignores case.
/// A map that has none of them is left out, so that its coming is no change.
pub fn narrowed(value: &Value, paths: &[&str]) -> Option<Value> {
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
            let kept = items.iter().enumerate().filter_map(|(position, item)| {
                let mut inner = Vec::new();
                for path in paths {
                    let Some(rest) = within(path, position, item) else { continue };
                    inner.push(rest);
                    // An item that is chosen by a field keeps that field, so that a reader can tell which it is.
                    inner.extend(chosen_by(path));
                }
                (!inner.is_empty()).then(|| narrowed(item, &inner).unwrap_or(Map::new().into()))
            });
            let kept = Vec::from_iter(kept);
            (!kept.is_empty() || paths.iter().any(|path| !path.starts_with('['))).then(|| kept.into())
        }
        _ => None,
    }
}

/// The texts, numbers and Booleans at a path, as text.
pub fn texts_at(value: &Value, path: &str) -> Vec<String> {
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
    use proptest::prelude::*;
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

    #[test]
    fn brackets_choose_items_and_quote_names() {
        let object = json!({"c": [{"type": "A", "s": 1, "t": 2}, {"type": "B", "s": 3}], "l": {"a.io/b": "x", "c": "y"}});
        let kept = |path| narrowed(&object, &[&parse(path).unwrap()]).unwrap_or_default();
        assert_eq!(kept("c[type=A].s"), json!({"c": [{"type": "A", "s": 1}]}));
        assert_eq!(kept(".c[1]"), json!({"c": [{"type": "B", "s": 3}]}));
        assert_eq!(kept("c[*].s"), kept("c.s"));
        assert_eq!(kept("c[type=C].s"), Value::Null);
        assert_eq!(kept(r#"l["a.io/b"]"#), json!({"l": {"a.io/b": "x"}}));
    }

    #[test]
    fn a_path_that_could_match_nothing_is_refused() {
        for path in [
            "",
            ".",
            "a..b",
            "a.",
            "a[",
            "a[]",
            "a[x]",
            "a[0]b",
            "{.a}",
            "$.a",
            "a b",
            "a=b",
            "c[?(@.type==\"A\")]",
            "c[type='A']",
        ] {
            assert!(parse(path).is_err(), "{path}");
        }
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
        #![proptest_config(crate::seeded())]

        #[test]
        fn narrowing_keeps_what_is_at_the_path(value in values(), path in r"[aé](\.[aé]){0,2}") {
            let kept = narrowed(&value, &[&path]).unwrap_or_default();
            prop_assert_eq!(texts_at(&kept, &path), texts_at(&value, &path));
            prop_assert_eq!(narrowed(&kept, &[&path]).unwrap_or_default(), kept);
        }
    }
}
