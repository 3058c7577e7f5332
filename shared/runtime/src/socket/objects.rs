//! What is cached of an object for a worker that has no struct here, and what the worker is sent of it.

use std::borrow::Cow;

use kubebus_protocol::fields::{narrowed, texts_at};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::model::{Key, Managed, Object};

pub(super) type Cached = Object<Managed<Kept>>;

/// It is made by [`Narrowing::keep`], and never decoded.
#[derive(Deserialize, PartialEq)]
pub(super) struct Kept {
    /// The declared fields outside `metadata` and inside it, less the object's identity, each as `,"name":value`.
    /// Text takes a fraction of the memory that a tree would, and is sent as it is.
    outer: Box<str>,
    metadata: Box<str>,
    /// The resourceVersion, if it is declared, so that a new one counts as a change.
    version: Option<Box<str>>,
    pub keys: Box<[String]>,
    /// Its values in each index.
    pub values: Box<[Vec<String>]>,
}

/// Where an object's keys, or its values in an index, come from.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Source {
    /// As the worker wrote it. An index goes by this.
    pub name: String,
    /// Whether each value is put after the object's namespace, as in a key.
    in_namespace: bool,
    place: Place,
}

#[derive(Clone, Debug)]
enum Place {
    Path(String),
    Owner(String),
}

impl TryFrom<String> for Source {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let (in_namespace, rest) =
            name.strip_prefix("namespace/").map_or((false, &*name), |rest| (true, rest));
        let (in_namespace, place) = match rest.split_once(':').filter(|(_, argument)| !argument.is_empty()) {
            _ if name == "self" => (true, Place::Path("metadata.name".into())),
            _ if name == "namespace" => (false, Place::Path("metadata.namespace".into())),
            Some(("owner", kind)) => (true, Place::Owner(kind.into())),
            Some(("label", label)) => (in_namespace, Place::Path(format!("metadata.labels.{label}"))),
            Some(("field", path)) => (in_namespace, Place::Path(path.into())),
            _ => {
                return Err(format!(
                    "{name:?} is none of self, namespace, owner:KIND, label:NAME and field:PATH"
                ));
            }
        };
        Ok(Self { name, in_namespace, place })
    }
}

impl Source {
    pub fn path(&self) -> Option<&String> {
        if let Place::Path(path) = &self.place { Some(path) } else { None }
    }

    fn values(&self, object: &Value) -> Vec<String> {
        let values = match &self.place {
            Place::Path(path) => texts_at(object, path),
            Place::Owner(kind) => {
                let owners = object["metadata"]["ownerReferences"].as_array().into_iter().flatten();
                owners
                    .filter(|owner| owner["kind"] == *kind)
                    .flat_map(|owner| texts_at(owner, "name"))
                    .collect()
            }
        };
        let namespace =
            object["metadata"]["namespace"].as_str().filter(|_| self.in_namespace).unwrap_or_default();
        values.iter().map(|value| Key::new(namespace, value).to_string()).collect()
    }
}

pub(super) struct Narrowing {
    /// With `None`, the whole object is kept.
    pub fields: Option<Vec<String>>,
    pub keys: Vec<Source>,
    pub indexes: Vec<Source>,
    pub is_managed: bool,
}

impl Narrowing {
    pub fn keep(&self, object: &Value) -> Managed<Kept> {
        let fields = self.fields.as_ref().map_or_else(
            || Cow::Borrowed(object),
            |paths| {
                let lifecycle = ["metadata.generation", "metadata.deletionTimestamp"];
                let paths =
                    paths.iter().map(String::as_str).chain(lifecycle.into_iter().filter(|_| self.is_managed));
                Cow::Owned(narrowed(object, &Vec::from_iter(paths)).unwrap_or_default())
            },
        );
        let kept = Kept {
            outer: members(&fields, &["apiVersion", "kind", "metadata"]),
            metadata: members(&fields["metadata"], &["namespace", "name", "uid", "resourceVersion"]),
            version: fields["metadata"]["resourceVersion"].as_str().map(Box::from),
            keys: self.keys.iter().flat_map(|source| source.values(object)).collect(),
            values: self.indexes.iter().map(|source| source.values(object)).collect(),
        };
        Managed::new(kept, if self.is_managed { object } else { &Value::Null })
    }
}

fn members(map: &Value, except: &[&str]) -> Box<str> {
    let fields = map.as_object().into_iter().flatten().filter(|(name, _)| !except.contains(&name.as_str()));
    fields.map(|(name, value)| format!(",{}:{value}", json!(name))).collect()
}

/// The declared fields and the object's identity, each in its usual place, as JSON.
pub(super) fn to_json(object: &Cached) -> String {
    let Object { api_version, kind, namespace, name, uid, resource_version, data } = object;
    let [api_version, kind, name, uid, version] =
        [api_version, kind, name, uid, resource_version].map(|text| json!(text));
    let namespace =
        if namespace.is_empty() { String::new() } else { format!(r#""namespace":{},"#, json!(namespace)) };
    let Kept { outer, metadata, .. } = &**data;
    format!(
        r#"{{"apiVersion":{api_version},"kind":{kind},"metadata":{{{namespace}"name":{name},"uid":{uid},"resourceVersion":{version}{metadata}}}{outer}}}"#
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_source_gives_its_values() {
        let owners = json!([{"kind": "Job", "name": "j"}, {"kind": "Node", "name": "n"}]);
        let metadata =
            json!({"namespace": "shop", "name": "p", "labels": {"a.b/c": "web"}, "ownerReferences": owners});
        let pod = json!({"metadata": metadata, "spec": {"nodeName": "n"}});
        let values =
            |name: &str| Source::try_from(name.to_owned()).map(|source| source.values(&pod).join(" "));
        for (name, expected) in [
            ("self", "shop/p"),
            ("namespace", "shop"),
            ("owner:Job", "shop/j"),
            ("label:a.b/c", "web"),
            ("namespace/label:a.b/c", "shop/web"),
            ("field:spec.nodeName", "n"),
            ("label:absent", ""),
            ("label:A.b/c", ""),
        ] {
            assert_eq!(values(name).as_deref(), Ok(expected));
        }
        assert!(["name", "label:", "owner"].map(values).iter().all(Result::is_err));
    }

    #[test]
    fn a_whole_object_is_sent_as_it_came_and_only_then_is_its_version_a_change() {
        let metadata = json!({"name": "a\"b", "uid": "u", "resourceVersion": "1", "labels": {"\\": "\n"}});
        let object = json!({"apiVersion": "v1", "kind": "Role", "metadata": metadata, "\"": [null]});
        let mut newer = object.clone();
        newer["metadata"]["resourceVersion"] = "2".into();
        let keep = |fields, object| {
            Narrowing { fields, keys: vec![], indexes: vec![], is_managed: false }.keep(object)
        };
        let sent = to_json(&Object::with_data(&object, keep(None, &object)));
        assert_eq!(serde_json::from_str::<Value>(&sent).unwrap(), object);
        assert!(keep(None, &object) != keep(None, &newer));
        assert!(keep(Some(vec![]), &object) == keep(Some(vec![]), &newer));
    }
}
