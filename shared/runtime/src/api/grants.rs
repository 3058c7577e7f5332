//! The rights that a worker declares, and the chart values that grant them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use kubebus_protocol::{Feed, Grant, Intent, Verb, feed::kind_name};
use serde_json::{Value, json};

use super::worker::Worker;
use crate::model::{Kind, json::without_nulls, regular_plural};

/// A group, a kind, a subresource and a namespace.
type Scope = [String; 4];

#[derive(Default)]
pub(crate) struct Grants {
    /// By the kind's name with its group, for the kinds that a type declared.
    plurals: HashMap<String, String>,
    verbs: BTreeMap<Scope, BTreeSet<&'static str>>,
}

/// Where RBAC looks for the right to use a verb on a kind, and what it calls that right.
fn right(group: &str, kind: &str, subresource: &str, namespace: &str, verb: Verb) -> (Scope, &'static str) {
    let scope = [group, kind, subresource, namespace].map(String::from);
    match verb {
        Verb::Event => (["", "Event", "", namespace].map(String::from), "create"),
        Verb::Replace => (scope, "update"),
        Verb::Apply => (scope, "patch"),
        verb => (scope, verb.as_str()),
    }
}

impl Grants {
    pub(super) fn feed_of<K: Kind>(&mut self) -> Feed {
        let feed = K::feed();
        self.set_plural(&feed, &K::plural());
        feed
    }

    /// An empty one leaves the plural as it is.
    pub fn set_plural(&mut self, feed: &Feed, plural: &str) {
        self.plurals.extend((!plural.is_empty()).then(|| (feed.kind_name(), plural.into())));
    }

    pub(super) fn plural(&self, group: &str, kind: &str) -> String {
        self.plurals.get(&kind_name(group, kind)).cloned().unwrap_or_else(|| regular_plural(kind))
    }

    /// The runtime gets an object when a cache is late with a write to it, so each verb brings that right too.
    pub fn allow(&mut self, feed: &Feed, subresource: &str, verb: Verb) {
        let get = (verb != Verb::Event).then_some(("", Verb::Get));
        for (subresource, verb) in get.into_iter().chain([(subresource, verb)]) {
            let (scope, verb) = right(&feed.group, &feed.kind, subresource, &feed.namespace, verb);
            self.verbs.entry(scope).or_default().insert(verb);
        }
    }

    /// Whether the worker declared the right to an intent, or declared no rights at all.
    pub fn cover(&self, Intent { target, subresource, verb, .. }: &Intent) -> bool {
        self.verbs.is_empty()
            || ["", &target.namespace].into_iter().any(|namespace| {
                let (scope, verb) = right(target.group(), &target.kind, subresource, namespace, *verb);
                self.verbs.get(&scope).is_some_and(|verbs| verbs.contains(verb))
            })
    }

    fn list(&self) -> impl Iterator<Item = Grant> {
        self.verbs.iter().map(|([group, kind, subresource, namespace], verbs)| {
            let mut grant = Grant::default();
            let slash = if subresource.is_empty() { "" } else { "/" };
            grant.resource = format!("{}{slash}{subresource}", self.plural(group, kind));
            (grant.group, grant.kind, grant.namespace) = (group.clone(), kind.clone(), namespace.clone());
            grant.verbs = verbs.iter().map(ToString::to_string).collect();
            grant
        })
    }

    /// What a replica tells `kubebus doctor`.
    pub(super) fn to_detail(&self) -> Option<String> {
        (!self.verbs.is_empty()).then(|| json!(Vec::from_iter(self.list())).to_string())
    }
}

fn unless_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

impl Worker {
    /// The values for the Helm chart that admit this worker, as YAML: its feeds, its rights and its webhooks.
    /// Feeds of a [`FeedSet`](crate::FeedSet) are not known in advance, and so are not in it.
    pub fn chart_values(&self) -> String {
        let feeds = BTreeSet::from_iter(self.declared.iter().map(|cache| cache.feed()));
        let feed = |feed: &&Feed| {
            let name = feed.fields.strip_prefix("metadata.name=").filter(|_| feed.is_named());
            let is_narrowed = !feed.labels.is_empty() || !feed.fields.is_empty();
            json!({
                "group": unless_empty(&feed.group),
                "version": unless_empty(&feed.version),
                "kind": feed.kind,
                "resource": self.grants.plural(&feed.group, &feed.kind),
                "namespace": unless_empty(&feed.namespace),
                "name": name,
                "metadataOnly": feed.metadata_only.then_some(true),
                "id": is_narrowed.then(|| feed.id()),
            })
        };
        let rule = |Grant { group, resource, namespace, verbs, .. }| json!({"apiGroups": [group], "resources": [resource], "verbs": verbs, "namespace": unless_empty(&namespace)});
        let [mutating, validating] = self.hooks.registrations(&self.name, &self.grants);
        let lists = [
            ("feeds", feeds.iter().map(feed).collect()),
            ("rules", self.grants.list().map(rule).collect()),
            ("mutatingWebhooks", mutating),
            ("validatingWebhooks", validating),
        ];
        // JSON is YAML, and keeps each entry on one line.
        let mut text = format!("workers:\n  {}:\n", Value::from(self.name.as_str()));
        for (name, entries) in lists.into_iter().filter(|(_, entries): &(_, Vec<Value>)| !entries.is_empty())
        {
            text += &format!("    {name}:\n");
            text.extend(entries.into_iter().map(|entry| format!("      - {}\n", without_nulls(entry))));
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(serde::Deserialize, PartialEq)]
    struct Octopus {}

    impl Kind for Octopus {
        fn feed() -> Feed {
            Feed::new("sea.io/v1", "Octopus")
        }

        fn plural() -> String {
            "octopi".into()
        }
    }

    #[test]
    fn the_values_have_each_feed_once_and_only_the_declared_rights() {
        let mut worker = Worker::new("no", "1");
        _ = worker.own::<Octopus>().narrow(|feed| feed.namespace("reef")).build();
        _ = worker.feed::<Value>(Feed::new("v1", "Node")).may_on("status", [Verb::Patch]).build();
        let id = Feed::new("sea.io/v1", "Octopus").namespace("reef").labels("kubebus.io/worker=no").id();
        let expected = json!({
            "feeds": [
                {"version": "v1", "kind": "Node", "resource": "nodes"},
                {"group": "sea.io", "version": "v1", "kind": "Octopus", "resource": "octopi", "namespace": "reef", "id": id},
            ],
            "rules": [
                {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]},
                {"apiGroups": [""], "resources": ["nodes/status"], "verbs": ["patch"]},
                {"apiGroups": ["sea.io"], "resources": ["octopi"], "verbs": ["create", "delete", "get", "patch"], "namespace": "reef"},
            ],
        });
        let values: Value = serde_saphyr::from_str(&worker.chart_values()).unwrap();
        assert_eq!(values, json!({"workers": {"no": expected}}));
    }
}
