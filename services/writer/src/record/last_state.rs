//! What an audit record keeps of an object that was deleted.

use kubebus_protocol::{Target, codec, diff::HIDDEN};
use serde_json::{Map, Value, json};

/// Larger objects would soon push everything else out of the audit stream.
const MAX_BYTES: usize = 256 << 10;

/// The object, or `None` if it is too large. Of a Secret, only what names it and its keys is kept.
pub(super) fn fit(mut object: Value) -> Option<Value> {
    if Target::of(&object).is_secret() {
        let keys = object["data"].as_object().into_iter().flatten();
        let data = Map::from_iter(keys.map(|(key, _)| (key.clone(), HIDDEN.into())));
        // Any annotation may be a copy of a value.
        object["metadata"].as_object_mut()?.remove("annotations");
        object = json!({"apiVersion": "v1", "kind": "Secret", "metadata": object["metadata"], "type": object["type"], "data": data});
    }
    (codec::encode(&object).ok()?.len() <= MAX_BYTES).then_some(object)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_keeps_no_value_and_a_large_object_nothing() {
        let object = |kind, value: &str| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "a", "annotations": {"copy": value}}, "data": {"k": value}});
        let secret = fit(object("Secret", "marker")).unwrap();
        assert!(secret["data"]["k"] == HIDDEN && !secret.to_string().contains("marker"));
        assert_eq!(fit(object("ConfigMap", "x")), Some(object("ConfigMap", "x")));
        assert_eq!(fit(object("ConfigMap", &"x".repeat(MAX_BYTES))), None);
    }
}
