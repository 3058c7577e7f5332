//! From the API server's JSON to a feed's message.

use kubebus_bus::feed::Change;
use kubebus_kube::{Failure, strip_managed_fields};
use kubebus_protocol::{Feed, Op, Outline, codec, secret::COPIES};
use serde::Deserialize;
use serde_json::{Map, Value, value::RawValue};

/// A reader of Secrets' metadata must not get their values.
fn strip_copies(feed: &Feed, metadata: Option<&mut Value>) {
    if feed.metadata_only
        && feed.kind_name() == "Secret"
        && let Some(Value::Object(annotations)) =
            metadata.and_then(|metadata| metadata.get_mut("annotations"))
    {
        annotations.retain(|name, _| !COPIES.contains(&name.as_str()));
    }
}

/// The metadata that identifies a version of an object.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ObjectVersion {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub resource_version: String,
}

impl ObjectVersion {
    pub fn of(object: &RawValue) -> Result<Self, Failure> {
        #[derive(Deserialize)]
        struct Object {
            metadata: ObjectVersion,
        }
        Ok(serde_json::from_str::<Object>(object.get()).map_err(Failure::garbled)?.metadata)
    }

    /// The change that publishes `object`. It stays untyped, as a struct would drop fields that it does
    /// not know. It gains the kind that list items lack, and loses `managedFields`.
    pub fn change(self, mut op: Op, object: &RawValue, api_version: &str, feed: &Feed) -> Change {
        let kind = feed.kind.as_str();
        let body = match serde_json::from_str::<Map<String, Value>>(object.get()) {
            Ok(mut fields) => {
                fields.insert("apiVersion".into(), api_version.into());
                fields.insert("kind".into(), kind.into());
                strip_managed_fields(fields.get_mut("metadata"));
                strip_copies(feed, fields.get_mut("metadata"));
                codec::encode(&fields).ok()
            }
            Err(error) => {
                tracing::warn!(
                    kind,
                    namespace = self.namespace,
                    name = self.name,
                    "withholding an object: {error}"
                );
                op = if op == Op::Put { Op::Withheld } else { op };
                serde_json::from_str::<Outline>(object.get())
                    .ok()
                    .and_then(|outline| codec::encode(&outline).ok())
            }
        };
        let Self { namespace, name, uid, resource_version } = self;
        let body = body.unwrap_or_default().into();
        Change {
            op,
            namespace,
            name,
            uid,
            resource_version,
            api_version: api_version.into(),
            traceparent: None,
            body,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn put(json: String) -> (Op, Value) {
        let object = RawValue::from_string(json).unwrap();
        let change =
            ObjectVersion::of(&object).unwrap().change(Op::Put, &object, "g/v1", &Feed::new("g/v1", "Thing"));
        (change.op, codec::decode(&change.body).unwrap())
    }

    #[test]
    fn an_object_keeps_everything_but_its_managed_fields() {
        let spec = json!({"big": i64::MAX, "ratio": 0.5, "none": null, "list": [true]});
        let (op, body) =
            put(json!({"metadata": {"name": "a", "managedFields": [{}]}, "spec": spec}).to_string());
        assert_eq!(op, Op::Put);
        assert_eq!(
            body,
            json!({"apiVersion": "g/v1", "kind": "Thing", "metadata": {"name": "a"}, "spec": spec})
        );
    }

    #[test]
    fn an_object_too_deep_to_read_is_withheld_with_its_labels() {
        let deep = "[".repeat(5000) + &"]".repeat(5000);
        let (op, body) =
            put(format!(r#"{{"metadata": {{"name": "a", "labels": {{"x": "y"}}}}, "spec": {deep}}}"#));
        assert_eq!(
            (op, &body["metadata"]["labels"], &body["spec"]),
            (Op::Withheld, &json!({"x": "y"}), &Value::Null)
        );
    }
}
