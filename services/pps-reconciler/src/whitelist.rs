//! Which kinds of workload are supported: the two StatefulSets, and those that a ConfigMap lists.

use std::collections::BTreeMap;

use kubebus_runtime::Feed;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::objects::Reference;

pub(crate) const CONFIG_MAP: &str = "kruise-configuration";
pub(crate) const DATA_KEY: &str = "PPS_Watch_Custom_Workload_WhiteList";
/// Each kind costs a feed.
const MAX_KINDS: usize = 200;

/// The API versions at which the two kinds called StatefulSet are read.
pub(crate) const NATIVE: &str = "apps/v1";
pub(crate) const ADVANCED: &str = "apps.kruise.io/v1beta1";
pub(crate) const STATEFUL_SET: &str = "StatefulSet";

/// The API version at which `target` is read, if its kind needs no whitelist.
pub(crate) fn built_in(target: &Reference) -> Option<&'static str> {
    match (target.group(), target.kind.as_str()) {
        ("apps", STATEFUL_SET) => Some(NATIVE),
        ("apps.kruise.io", STATEFUL_SET) => Some(ADVANCED),
        _ => None,
    }
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub(crate) struct ConfigMap {
    data: Data,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
struct Data {
    #[serde(rename = "PPS_Watch_Custom_Workload_WhiteList")]
    whitelist: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{DATA_KEY} is not JSON: {0}")]
    Syntax(#[from] serde_json::Error),
    #[error("{DATA_KEY}: {field} must be {expected}")]
    Type { field: String, expected: &'static str },
    #[error("{DATA_KEY} lists more than {MAX_KINDS} kinds")]
    TooLong,
}

/// The custom kinds, by group and kind, each with the version to watch.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Whitelist(BTreeMap<(String, String), String>);

impl Whitelist {
    pub fn of(config: Option<&ConfigMap>) -> Result<Self, Error> {
        config.and_then(|config| config.data.whitelist.as_deref()).map_or(Ok(Self::default()), Self::parse)
    }

    /// Reads the list as Go's JSON decoder would: names in any case, and `null` for anything.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let wrong = |field: String, expected| Error::Type { field, expected };
        let root: Value = serde_json::from_str(text)?;
        let entries = match &root {
            Value::Null => &Value::Null,
            Value::Object(root) => member(root, "workloads"),
            _ => return Err(wrong("the value".into(), "an object")),
        };
        if !entries.is_null() && !entries.is_array() {
            return Err(wrong("workloads".into(), "a list"));
        }
        let mut kinds = BTreeMap::new();
        for (index, entry) in entries.as_array().into_iter().flatten().enumerate() {
            let entry = match entry {
                Value::Null => continue,
                Value::Object(entry) => entry,
                _ => return Err(wrong(format!("workloads[{index}]"), "an object")),
            };
            let text = |name| match member(entry, name) {
                Value::Null => Ok(String::new()),
                Value::String(text) => Ok(text.clone()),
                _ => Err(wrong(format!("workloads[{index}].{name}"), "a string")),
            };
            let version = text("version")?;
            let watched: &mut String = kinds.entry((text("group")?, text("kind")?)).or_default();
            if watched.is_empty() {
                *watched = version;
            }
        }
        kinds.retain(|(_, kind), _| !kind.is_empty());
        if kinds.len() > MAX_KINDS { Err(Error::TooLong) } else { Ok(Self(kinds)) }
    }

    /// The feed of `target`'s kind, if that is supported.
    pub fn feed_of(&self, target: &Reference) -> Option<Feed> {
        if let Some(api_version) = built_in(target) {
            return Some(Feed::new(api_version, STATEFUL_SET));
        }
        self.0.get_key_value(&(target.group().to_owned(), target.kind.clone())).map(feed)
    }

    pub fn supports(&self, target: &Reference) -> bool {
        self.feed_of(target).is_some()
    }

    /// The feeds of the listed kinds that are not built in.
    pub fn custom_feeds(&self) -> impl Iterator<Item = Feed> {
        let is_built_in =
            |feed: &Feed| feed.kind == STATEFUL_SET && ["apps", "apps.kruise.io"].contains(&&*feed.group);
        self.0.iter().map(feed).filter(move |feed| !is_built_in(feed))
    }
}

/// An entry with no version is followed at the one that the cluster prefers.
fn feed(((group, kind), version): (&(String, String), &String)) -> Feed {
    match version.as_str() {
        "" => Feed::preferred(group, kind),
        version => Feed::new(&format!("{group}/{version}"), kind),
    }
}

fn member<'a>(object: &'a Map<String, Value>, name: &str) -> &'a Value {
    object.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map_or(&Value::Null, |(_, value)| value)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{parse, reference};

    #[test]
    fn both_stateful_sets_are_supported_at_any_version_without_a_list() {
        let none = Whitelist::default();
        assert!(none.supports(&reference("apps/v1beta2", "StatefulSet", "a")));
        assert!(none.supports(&reference("apps.kruise.io/v1alpha1", "StatefulSet", "a")));
        assert!(!none.supports(&reference("apps/v1", "Deployment", "a")));
        assert!(!none.supports(&reference("example.com/v1", "StatefulSet", "a")));
    }

    #[test]
    fn names_of_members_have_any_case_but_kinds_are_exact() {
        let text =
            r#"{"Workloads": [{"Group": "a.io", "VERSION": "v1", "kind": "Set", "note": 1}], "x": []}"#;
        let list = Whitelist::parse(text).unwrap();
        assert!(list.supports(&reference("a.io/v2", "Set", "a")));
        assert!(!list.supports(&reference("a.io/v1", "set", "a")));
        assert_eq!(list.custom_feeds().collect::<Vec<_>>(), [Feed::new("a.io/v1", "Set")]);
        let wildcard = Whitelist::parse(r#"{"workloads": [{"group": "*", "kind": "*"}]}"#).unwrap();
        assert!(!wildcard.supports(&reference("a.io/v1", "Set", "a")));
    }

    #[test]
    fn an_entry_without_a_version_is_followed_at_the_preferred_one() {
        let list =
            Whitelist::parse(r#"{"workloads": [{"group": "a.io", "kind": "Set"}, {}, null]}"#).unwrap();
        assert!(list.supports(&reference("a.io/v1", "Set", "a")));
        assert_eq!(list.custom_feeds().collect::<Vec<_>>(), [Feed::preferred("a.io", "Set")]);
    }

    #[test]
    fn nothing_at_all_is_an_empty_list() {
        assert_eq!(Whitelist::of(None).unwrap(), Whitelist::default());
        assert_eq!(Whitelist::of(Some(&parse(json!({"data": {"x": "{"}})))).unwrap(), Whitelist::default());
        for text in ["{}", "null", " {\"workloads\": null}\r\n"] {
            assert_eq!(Whitelist::parse(text).unwrap(), Whitelist::default());
        }
    }

    #[test]
    fn a_malformed_list_is_an_error_that_names_the_place() {
        let many: Vec<_> = (0..=MAX_KINDS).map(|n| json!({"kind": n.to_string()})).collect();
        for (text, cause) in [
            ("", "is not JSON"),
            ("{", "line 1 column 1"),
            ("[]", "the value must be an object"),
            (r#"{"workloads": {}}"#, "workloads must be a list"),
            (r#"{"workloads": ["Set"]}"#, "workloads[0] must be an object"),
            (r#"{"workloads": [{}, {"kind": 1}]}"#, "workloads[1].kind must be a string"),
            (&json!({"workloads": many}).to_string(), "more than 200 kinds"),
        ] {
            let error =
                Whitelist::of(Some(&parse(json!({"data": {DATA_KEY: text}})))).unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
