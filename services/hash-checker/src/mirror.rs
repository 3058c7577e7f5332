//! Mirror pods: what is kept of one in the cache, and how one is made from a manifest.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::annotation;
use crate::manifest::{Manifest, text_of};

/// A pod in the cache. Of an ordinary pod nothing is kept, so its changes wake no key.
#[derive(Debug, Deserialize, PartialEq)]
#[serde(from = "Whole")]
pub(crate) struct Pod(pub Option<Box<Mirror>>);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Mirror {
    pub node: String,
    /// Its `config.mirror` annotation. Only if we made the mirror pod is this a manifest's hash.
    pub hash: String,
    pub from_file: bool,
    /// Set if the mirror is ours.
    pub scope: Option<String>,
    pub grace: Duration,
    /// The grace period in seconds, once the pod is being deleted.
    pub deletion_grace: Option<i64>,
    /// When that grace period ends.
    pub deadline: Option<Timestamp>,
    pub has_finalizers: bool,
    /// Labels, annotations and spec as JSON text, which is a tenth of the size of a parsed value.
    content: String,
}

#[derive(Deserialize)]
struct Whole {
    metadata: Metadata,
    #[serde(default)]
    spec: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    deletion_grace_period_seconds: Option<i64>,
    deletion_timestamp: Option<Timestamp>,
    finalizers: Vec<String>,
}

impl From<Whole> for Pod {
    fn from(Whole { metadata, spec }: Whole) -> Self {
        let Metadata { labels, annotations, deletion_grace_period_seconds, deletion_timestamp, finalizers } =
            metadata;
        Self(annotations.get(annotation::MIRROR).map(|hash| {
            Box::new(Mirror {
                node: text_of(&spec["nodeName"]).into(),
                hash: hash.clone(),
                from_file: annotations.get(annotation::SOURCE).is_some_and(|source| source == "file"),
                // A kubelet may have copied the scope from a manifest. Only our hashes have 64 digits.
                scope: annotations.get(annotation::SCOPE).filter(|_| hash.len() == 64).cloned(),
                grace: grace(&spec),
                deletion_grace: deletion_grace_period_seconds,
                deadline: deletion_timestamp,
                has_finalizers: !finalizers.is_empty(),
                content: json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": spec})
                    .to_string(),
            })
        }))
    }
}

impl Mirror {
    pub fn content(&self) -> Value {
        serde_json::from_str(&self.content).unwrap_or_default()
    }
}

/// How long a pod may take to stop, up to a day.
pub(crate) fn grace(spec: &Value) -> Duration {
    Duration::from_secs(spec["terminationGracePeriodSeconds"].as_u64().unwrap_or(30).min(86_400))
}

/// The `namespace/name` of a manifest's mirror pod.
pub(crate) fn key(manifest: &Manifest, node: &str) -> String {
    format!("{}-{node}", manifest.id())
}

/// Why a kubelet gets no mirror pod for a manifest that it runs, where a dry run would not show it.
pub(crate) fn impossible(manifest: &Manifest) -> Option<&'static str> {
    let metadata = &manifest.pod["metadata"];
    if metadata["annotations"].get(annotation::MIRROR).is_some() {
        return Some("a manifest with the annotation kubernetes.io/config.mirror gets no mirror pod");
    }
    metadata
        .get("resourceVersion")
        .map(|_| "the API server refuses to create a pod that has a resourceVersion")
}

/// Whether a pod ends for good once its containers have. A kubelet then no longer looks after its mirror pod.
pub(crate) fn runs_once(manifest: &Manifest) -> bool {
    matches!(text_of(&manifest.pod["spec"]["restartPolicy"]), "Never" | "OnFailure")
}

/// The pod that a kubelet would send, with our hash in place of its own.
pub(crate) fn build(manifest: &Manifest, seen: Timestamp, node: &str, node_uid: Option<&str>) -> Value {
    let mut metadata = manifest.pod["metadata"].as_object().cloned().unwrap_or_default();
    let mut spec = manifest.pod["spec"].as_object().cloned().unwrap_or_default();
    let mut annotations = manifest.pod["metadata"]["annotations"].as_object().cloned().unwrap_or_default();
    for (key, value) in [
        (annotation::HASH, manifest.hash.as_str()),
        (annotation::MIRROR, &manifest.hash),
        (annotation::SEEN, &format!("{seen:.9}")),
        (annotation::SOURCE, "file"),
    ] {
        annotations.insert(key.into(), value.into());
    }
    metadata.insert("annotations".into(), annotations.into());
    metadata.insert("name".into(), format!("{}-{node}", text_of(&manifest.pod["metadata"]["name"])).into());
    if let Some(uid) = node_uid {
        let owner = json!({"apiVersion": "v1", "kind": "Node", "name": node, "uid": uid, "controller": true});
        metadata.insert("ownerReferences".into(), json!([owner]));
    }
    spec.insert("nodeName".into(), node.into());
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
}

/// Gives a pod an unused name, since a dry run under the mirror's own name is refused.
pub(crate) fn rename_for_dry_run(pod: &mut Value) {
    let name = text_of(&pod["metadata"]["name"]);
    let stem = name[..name.floor_char_boundary(200)].trim_end_matches(['.', '-']);
    pod["metadata"]["name"] = format!("{stem}-kubebus-dry-run").into();
}
