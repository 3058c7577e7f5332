//! The type of every field of a Pod, read once from the JSON schema that `k8s-openapi` has for it.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use k8s_openapi::{api::core::v1::Pod, schemars::schema_for};
use serde_json::Value;

use super::{entries, text_of};

#[derive(Debug, PartialEq)]
pub(super) enum Shape {
    Any,
    Bool,
    Int32,
    Int64,
    String,
    IntOrString,
    Quantity,
    Time,
    List(Box<Shape>),
    Map(Box<Shape>),
    /// The name of the type, and its fields.
    Struct(String, BTreeMap<String, Shape>),
}

pub(super) static POD: LazyLock<Shape> = LazyLock::new(|| {
    let root = schema_for!(Pod).to_value();
    shape("Pod", &root, &root)
});

/// The shape of `schema`, which describes the type called `name`. References are looked up in `root`.
fn shape(name: &str, schema: &Value, root: &Value) -> Shape {
    // A reference reads `#/$defs/io.k8s.api.core.v1.Container`.
    if let Some(pointer) = text_of(&schema["$ref"]).strip_prefix('#') {
        let name = pointer.rsplit('.').next().unwrap_or_default();
        return root.pointer(pointer).map_or(Shape::Any, |schema| shape(name, schema, root));
    }
    let inner = |schema| shape("", schema, root);
    match (name, text_of(&schema["type"])) {
        ("IntOrString", _) => Shape::IntOrString,
        ("Quantity", _) => Shape::Quantity,
        ("Time", _) => Shape::Time,
        (_, "boolean") => Shape::Bool,
        (_, "integer") if schema["format"] == "int32" => Shape::Int32,
        (_, "integer") => Shape::Int64,
        (_, "string") => Shape::String,
        (_, "array") => Shape::List(inner(&schema["items"]).into()),
        _ if schema["additionalProperties"].is_object() => {
            Shape::Map(inner(&schema["additionalProperties"]).into())
        }
        _ if schema["properties"].is_object() => {
            let fields = entries(&schema["properties"]).map(|(field, schema)| (field.clone(), inner(schema)));
            Shape::Struct(name.into(), fields.collect())
        }
        _ => Shape::Any,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The paths at which any value is accepted.
    fn untyped(shape: &Shape, path: &str) -> Vec<String> {
        match shape {
            Shape::Any => vec![path.into()],
            Shape::List(inner) | Shape::Map(inner) => untyped(inner, path),
            Shape::Struct(_, fields) => {
                fields.iter().flat_map(|(name, shape)| untyped(shape, &format!("{path}.{name}"))).collect()
            }
            _ => Vec::new(),
        }
    }

    #[test]
    fn every_field_of_a_pod_has_its_type() {
        let Shape::Struct(_, pod) = &*POD else { panic!("{:?}", *POD) };
        let Shape::Struct(name, spec) = &pod["spec"] else { panic!("{pod:?}") };
        assert_eq!(name, "PodSpec");
        assert_eq!(spec["hostPID"], Shape::Bool);
        assert_eq!(spec["overhead"], Shape::Map(Box::new(Shape::Quantity)));
        let untyped = untyped(&POD, "");
        assert!(untyped.iter().all(|path| path.ends_with(".managedFields.fieldsV1")), "{untyped:?}");
    }
}
