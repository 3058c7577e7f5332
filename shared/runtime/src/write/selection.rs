//! Whether an object is in a feed that has selectors, and whether a write may bring it there.

use std::collections::BTreeMap;

use kubebus_protocol::{Feed, Intent, Selector, Verb};
use serde::Deserialize;
use serde_json::{Value, json};

/// The terms of a feed's field selector: a path, whether it is negated, and a value.
fn field_terms(feed: &Feed) -> impl Iterator<Item = (&str, bool, &str)> {
    feed.fields.split(',').filter(|term| !term.is_empty() && !feed.is_named()).map(|term| {
        let (negated, (path, wanted)) = match term.split_once("!=") {
            Some(parts) => (true, parts),
            None => (false, term.split_once("==").or(term.split_once('=')).unwrap_or_default()),
        };
        (path.trim(), negated, wanted)
    })
}

fn field_matches(object: &Value, (path, negated, wanted): (&str, bool, &str)) -> bool {
    let held = match path.split('.').fold(object, |value, field| &value[field]) {
        Value::String(text) => text.clone(),
        Value::Null if wanted == "false" => wanted.into(),
        Value::Null => String::new(),
        other => other.to_string(),
    };
    (held == wanted) != negated
}

/// Whether an object matches a feed's selectors.
pub(crate) fn belongs(feed: &Feed, object: &Value) -> bool {
    let labels = BTreeMap::deserialize(&object["metadata"]["labels"]).unwrap_or_default();
    feed.labels.parse::<Selector>().is_ok_and(|selector| selector.matches(&labels))
        && field_terms(feed).all(|term| field_matches(object, term))
}

/// Whether a patch or a binding may bring an object into a feed: it sets something that a selector asks about, and
/// nothing that it sets keeps the object out. Only the whole object could tell for certain.
pub(super) fn may_enter(feed: &Feed, intent: &Intent) -> bool {
    let selector = feed.labels.parse::<Selector>().unwrap_or_default();
    let pointer = |path: &str| format!("/{}", path.replace('.', "/"));
    if let Some(operations) = intent.body.as_array() {
        let labels = (!selector.is_empty()).then_some("metadata.labels");
        let asked = Vec::from_iter(field_terms(feed).map(|(path, ..)| path).chain(labels).map(pointer));
        let mut paths = operations.iter().filter_map(|operation| operation["path"].as_str());
        return paths
            .any(|path| asked.iter().any(|asked| path.starts_with(asked) || asked.starts_with(path)));
    }
    let binding = json!({"spec": {"nodeName": intent.body["target"]["name"]}});
    let patch = if (intent.verb, intent.subresource.as_str()) == (Verb::Create, "binding") {
        &binding
    } else {
        &intent.body
    };
    let given = patch.pointer("/metadata/labels");
    let labels = selector.about(|key| given.is_some_and(|given| given.is_null() || given.get(key).is_some()));
    let set = given.and_then(Value::as_object).into_iter().flatten();
    let set = set.filter_map(|(key, value)| Some((key.clone(), value.as_str()?.into()))).collect();
    let fields =
        Vec::from_iter(field_terms(feed).filter(|(path, ..)| patch.pointer(&pointer(path)).is_some()));
    !(labels.is_empty() && fields.is_empty())
        && labels.matches(&set)
        && fields.iter().all(|term| field_matches(patch, *term))
}

#[cfg(test)]
mod tests {
    use kubebus_protocol::Target;

    use super::*;

    #[test]
    fn only_a_patch_that_satisfies_a_part_of_a_selector_may_enter_its_feed() {
        let feed = Feed::new("v1", "Pod").labels("team=a,!old").fields("status.phase=Running");
        let enters = |body| may_enter(&feed, &Intent::new(Verb::Patch, Target::default(), body));
        let label = |labels| enters(json!({"metadata": {"labels": labels}}));
        assert!(label(json!({"team": "a"})) && label(json!({"old": null})));
        assert!(!label(json!({"team": "b"})) && !label(json!({"other": "x"})) && !label(Value::Null));
        assert!(
            enters(json!({"status": {"phase": "Running"}}))
                && !enters(json!({"status": {"phase": "Failed"}}))
        );
        let add = |path| enters(json!([{"op": "add", "path": path, "value": "a"}]));
        assert!(add("/metadata/labels/team") && add("/status") && !add("/spec/priority"));
    }

    #[test]
    fn an_object_belongs_to_a_feed_by_labels_and_fields() {
        let pods = || Feed::new("v1", "Pod");
        let pod = json!({"metadata": {"labels": {"a": "1"}}, "spec": {"nodeName": "n"}});
        assert!(belongs(&pods().labels("a=1").fields("spec.nodeName!=,status.phase!=Failed"), &pod));
        assert!(!belongs(&pods().labels("a=2"), &pod));
        assert!(!belongs(&pods().fields("spec.nodeName==m"), &pod));
    }
}
