//! From the bytes of a file to the static pod that the kubelet would make of it. Start at [`Manifest::parse`].

mod budget;
mod clean;
mod defaults;
mod dialect;
mod json;
mod quantity;
mod scalar;
mod schema;
#[cfg(test)]
mod tests;
mod text;
mod validate;
mod yaml;

use kubebus_runtime::protocol::names::sha256_hex;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use self::clean::{Quantities, clean};
use self::yaml::Document;
use crate::annotation;
use crate::path::Path;

/// The kubelet reads only files smaller than this.
pub(crate) const MAX_FILE: u64 = 10 << 20;
pub(crate) const CONTAINER_LISTS: [&str; 2] = ["containers", "initContainers"];

/// Kinds that an error may name. Any other text could be a private part of the file.
const COMMON_KINDS: &[&str] = &[
    "Config",
    "ConfigMap",
    "DaemonSet",
    "Deployment",
    "Job",
    "List",
    "PodList",
    "Secret",
    "Service",
    "StatefulSet",
];

/// Why a file gives no static pod. Errors are published, so none quotes a value from the file.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Error {
    #[error("the file is too large: the kubelet reads only files under 10 MiB")]
    TooLarge,
    #[error("the file is nested more than {} levels deep", budget::MAX_DEPTH)]
    TooDeep,
    #[error("the file is too large: it holds more than {} values", budget::MAX_VALUES)]
    TooManyValues,
    #[error("the file's aliases expand too far")]
    AliasExpansion,
    #[error("invalid YAML at line {line}: {cause}")]
    Yaml { line: usize, cause: String },
    #[error("invalid JSON (a file that opens with a brace must be JSON): {0}")]
    Json(String),
    #[error("the file, or its first document, is empty")]
    Empty,
    #[error("not a v1 Pod: {0}")]
    NotAPod(String),
    #[error("invalid Pod: {path} {rule}")]
    Invalid { path: String, rule: String },
}

impl Error {
    fn invalid(path: &Path<'_>, rule: impl Into<String>) -> Self {
        Self::Invalid { path: path.to_string(), rule: rule.into() }
    }
}

/// A static pod, before it is given to a node. This is a stored format.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Manifest {
    /// `metadata` and `spec` with their defaults, less all that the kubelet or the server overwrites.
    pub pod: Value,
    /// The SHA-256 of `pod` as compact JSON, with keys sorted and quantities by value.
    pub hash: String,
    pub unknown_fields: Vec<String>,
    pub extra_documents: bool,
    pub fixed_uid: bool,
}

impl Manifest {
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        if bytes.len() as u64 >= MAX_FILE {
            return Err(Error::TooLarge);
        }
        let Document { value, extra_documents } = if json::opens_with_brace(bytes) {
            Document { value: json::parse(bytes)?, extra_documents: false }
        } else {
            yaml::parse(bytes)?
        };
        let cleaned = clean(&without_type(value)?, Quantities::AsWritten, defaults::complete)?;
        validate::validate(&cleaned.pod)?;
        let fixed_uid = cleaned.pod["metadata"].get("uid").is_some();
        let pod = without_overwritten(cleaned.pod);
        let mut hashed = clean(&pod, Quantities::ByValue, |_, _| {})?.pod;
        hashed.sort_all_objects();
        let hash = sha256_hex(hashed.to_string().as_bytes());
        Ok(Self { pod, hash, unknown_fields: cleaned.unknown, extra_documents, fixed_uid })
    }

    /// The static pod's `namespace/name`. Two files with the same one are duplicates.
    pub fn id(&self) -> String {
        format!("{}/{}", text_of(&self.pod["metadata"]["namespace"]), text_of(&self.pod["metadata"]["name"]))
    }
}

/// A pod in the form in which two are compared, and the paths of its fields that are newer than our schema.
pub(crate) fn comparable(pod: &Value) -> Result<(Value, Vec<String>), Error> {
    let cleaned = clean(pod, Quantities::ByValue, |_, _| {})?;
    let mut pod = without_overwritten(cleaned.pod);
    let map = |field| pod["metadata"][field].as_object().cloned().unwrap_or_default();
    let labels = map("labels");
    let mut annotations = map("annotations");
    annotations.remove(annotation::MIRROR);
    pod["metadata"] = json!({"labels": labels, "annotations": annotations});
    Ok((pod, cleaned.unknown))
}

/// Checks and removes `apiVersion` and `kind`, whose names alone the kubelet reads in any letter case.
fn without_type(document: Value) -> Result<Value, Error> {
    let mut fields = match document {
        Value::Object(fields) => fields,
        Value::Null => return Err(Error::Empty),
        _ => return Err(Error::NotAPod("the document is not a mapping".into())),
    };
    let mut take = |name: &str| {
        let mut found = fields.remove(name);
        fields.retain(|key, value| {
            let matches = key.eq_ignore_ascii_case(name);
            if matches {
                found.get_or_insert_with(|| value.take());
            }
            !matches
        });
        found.unwrap_or_default()
    };
    let kind = take("kind");
    let version = take("apiVersion");
    Err(Error::NotAPod(match (text_of(&kind), text_of(&version)) {
        ("Pod", "v1") => return Ok(fields.into()),
        ("Pod", "") => "it has no apiVersion".into(),
        ("Pod", _) => "its apiVersion is not v1".into(),
        ("", _) => "it has no kind".into(),
        (kind, _) if COMMON_KINDS.contains(&kind) => format!("its kind is {kind}"),
        _ => "its kind is not exactly `Pod`".into(),
    }))
}

fn without_overwritten(mut pod: Value) -> Value {
    let mut take = |field| match pod.get_mut(field).map(Value::take) {
        Some(Value::Object(fields)) => fields,
        _ => Map::new(),
    };
    let mut metadata = take("metadata");
    let mut spec = take("spec");
    let kept = ["name", "namespace", "labels", "annotations", "finalizers", "resourceVersion"];
    metadata.retain(|field, _| kept.contains(&field.as_str()));
    metadata.entry("namespace").or_insert_with(|| "default".into());
    if let Some(Value::Object(annotations)) = metadata.get_mut("annotations") {
        annotations.retain(|key, _| !annotation::OVERWRITTEN.contains(&key.as_str()));
        if annotations.is_empty() {
            metadata.remove("annotations");
        }
    }
    spec.remove("nodeName");
    json!({"metadata": metadata, "spec": spec})
}

/// The items of a list. Any other value has none.
pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The entries of an object. Any other value has none.
pub(crate) fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// The text of a string. Any other value gives the empty string.
pub(crate) fn text_of(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
