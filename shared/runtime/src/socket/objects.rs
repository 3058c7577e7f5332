//! What is cached of an object for a worker that has no struct here, and what the worker is sent of it.

use kubebus_protocol::Target;
use serde::Deserialize;
use serde_json::{Value, json};

use super::fields::{narrowed, texts_at};
use crate::model::{Key, Managed, Object};

pub(super) type Cached = Object<Managed<Kept>>;

/// It is made by [`Narrowing::keep`], and never decoded.
#[derive(Deserialize, PartialEq)]
pub(super) struct Kept {
    /// The declared fields, as JSON. Text takes a fraction of the memory that a tree would.
    fields: Box<str>,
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
            || object.to_string(),
            |paths| {
                let lifecycle = ["metadata.generation", "metadata.deletionTimestamp"];
                let paths =
                    paths.iter().map(String::as_str).chain(lifecycle.into_iter().filter(|_| self.is_managed));
                narrowed(object, &Vec::from_iter(paths)).unwrap_or(json!({})).to_string()
            },
        );
        let kept = Kept {
            fields: fields.into(),
            keys: self.keys.iter().flat_map(|source| source.values(object)).collect(),
            values: self.indexes.iter().map(|source| source.values(object)).collect(),
        };
        Managed::new(kept, if self.is_managed { object } else { &Value::Null })
    }
}

/// The declared fields and the object's identity, each in its usual place.
pub(super) fn to_json(object: &Cached) -> Value {
    let Target { api_version, kind, namespace, name } = object.target();
    let namespace = Some(namespace).filter(|namespace| !namespace.is_empty());
    let metadata = json!({"namespace": namespace, "name": name, "uid": object.uid, "resourceVersion": object.resource_version});
    let mut whole = serde_json::from_str(&object.fields).unwrap_or_default();
    json_patch::merge(&mut whole, &json!({"apiVersion": api_version, "kind": kind, "metadata": metadata}));
    whole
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
}
