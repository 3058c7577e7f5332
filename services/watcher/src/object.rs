//! From the API server's JSON to a feed's message.

use kubebus_bus::feed::Change;
use kubebus_kube::Failure;
use kubebus_protocol::{Feed, Op, Outline, codec};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::transcode::{Edits, pack};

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
}

/// The change that publishes `object`. It stays untyped, as a struct would drop fields that it does not know.
/// It gains the kind that list items lack, and loses `managedFields`.
pub(crate) fn change(
    mut op: Op,
    object: &RawValue,
    api_version: &str,
    feed: &Feed,
) -> Result<Change, Failure> {
    let kind = feed.kind.as_str();
    // A reader of Secrets' metadata must not get their values.
    let without_copies = feed.metadata_only && feed.kind_name() == "Secret";
    let (version, body) = match pack(object.get(), Edits { api_version, kind, without_copies }) {
        Ok(packed) => (codec::decode(&packed.metadata).map_err(Failure::garbled)?, packed.whole),
        Err(error) => {
            let version = ObjectVersion::of(object)?;
            tracing::warn!(
                kind,
                namespace = version.namespace,
                name = version.name,
                "withholding an object: {error}"
            );
            op = if op == Op::Put { Op::Withheld } else { op };
            let outline = serde_json::from_str::<Outline>(object.get()).ok();
            (version, outline.and_then(|outline| codec::encode(&outline).ok()).unwrap_or_default())
        }
    };
    let ObjectVersion { namespace, name, uid, resource_version } = version;
    Ok(Change {
        op,
        namespace,
        name,
        uid,
        resource_version,
        api_version: api_version.into(),
        traceparent: None,
        body: body.into(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn put(json: String) -> (Op, Value) {
        let object = RawValue::from_string(json).unwrap();
        let change = change(Op::Put, &object, "g/v1", &Feed::new("g/v1", "Thing")).unwrap();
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
