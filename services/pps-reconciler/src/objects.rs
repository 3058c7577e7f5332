//! References between objects, and the parts of pods, nodes and namespaces that this worker reads.

use std::collections::BTreeMap;

use derive_more::Display;
use kubebus_runtime::{Key, Object};
use serde::{Deserialize, Serialize};

/// Labels or annotations.
pub(crate) type Strings = BTreeMap<String, String>;

/// Names a workload within a namespace.
#[derive(Clone, Debug, Default, Deserialize, Display, Serialize, PartialEq)]
#[display("{kind} {name}")]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Reference {
    pub api_version: String,
    pub kind: String,
    pub name: String,
}

impl Reference {
    pub fn group(&self) -> &str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }

    /// Whether both name the same workload, at whatever version.
    pub fn matches(&self, other: &Self) -> bool {
        (self.group(), &self.kind, &self.name) == (other.group(), &other.kind, &other.name)
    }

    /// `namespace/name/kind/group`, which is equal for references that match.
    pub fn key_in(&self, namespace: &str) -> Key {
        format!("{namespace}/{}/{}/{}", self.name, self.kind, self.group()).into()
    }

    /// Undoes [`Self::key_in`], but for the version.
    pub fn from_key(key: &Key) -> Option<Self> {
        let (name, kind) = key.name().split_once('/')?;
        let (kind, group) = kind.split_once('/')?;
        Some(Self { api_version: format!("{group}/"), kind: kind.into(), name: name.into() })
    }

    pub fn to<T>(object: &Object<T>) -> Self {
        Self { api_version: object.api_version.clone(), kind: object.kind.clone(), name: object.name.clone() }
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub(crate) struct Owner {
    #[serde(flatten)]
    pub reference: Reference,
    pub uid: String,
    pub controller: Option<bool>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Metadata {
    pub name: String,
    pub generation: i64,
    pub annotations: Strings,
    pub owner_references: Vec<Owner>,
    pub deletion_timestamp: Option<String>,
}

impl Metadata {
    pub fn controller(&self) -> Option<&Owner> {
        self.owner_references.iter().find(|owner| owner.controller == Some(true))
    }

    pub fn is_terminating(&self) -> bool {
        self.deletion_timestamp.is_some()
    }
}

/// Marks a namespace that has a PersistentPodState.
pub(crate) const NAMESPACE_LABEL: &str = "kubebus.io/persistent-pod-states";

#[derive(Debug, Deserialize, PartialEq)]
pub(crate) struct Namespace {
    metadata: Labelled,
}

impl Namespace {
    pub fn is_labelled(&self) -> bool {
        self.metadata.labels.contains_key(NAMESPACE_LABEL)
    }
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub(crate) struct Pod {
    pub metadata: Metadata,
    pub spec: PodSpec,
    status: PodStatus,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodSpec {
    pub node_name: String,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
struct PodStatus {
    phase: String,
    conditions: Vec<Condition>,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
}

impl Pod {
    /// Whether the workload with this uid owns the pod, as controller or not, and the pod has not ended.
    pub fn is_active_in(&self, workload_uid: &str) -> bool {
        self.metadata.owner_references.iter().any(|owner| owner.uid == workload_uid)
            && !self.metadata.is_terminating()
            && !matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    /// The node on which the pod is Ready.
    pub fn ready_on(&self) -> Option<&str> {
        let ready = self.status.conditions.iter().any(|c| c.r#type == "Ready" && c.status == "True");
        (ready && !self.spec.node_name.is_empty()).then_some(&self.spec.node_name)
    }
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub(crate) struct Node {
    pub metadata: Labelled,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub(crate) struct Labelled {
    pub labels: Strings,
}

impl Node {
    pub fn satisfies(&self, selector: &Strings) -> bool {
        selector.iter().all(|(key, value)| self.metadata.labels.get(key) == Some(value))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{parse, reference};

    #[test]
    fn references_match_by_group_kind_and_name_alone() {
        let web = reference("apps/v1", "StatefulSet", "web");
        assert!(web.matches(&reference("apps/v1beta2", "StatefulSet", "web")));
        assert!(!web.matches(&reference("apps.kruise.io/v1", "StatefulSet", "web")));
        assert!(!web.matches(&reference("apps/v1", "statefulset", "web")));
        assert!(!web.matches(&reference("apps/v1", "StatefulSet", "Web")));
        assert!(!web.matches(&reference("apps", "StatefulSet", "web")));
        assert!(web.matches(&Reference::from_key(&web.key_in("shop")).unwrap()));
        assert_eq!(Reference::from_key(&Key::new("shop", "web")), None);
    }

    #[test]
    fn a_pod_is_active_while_it_is_owned_and_has_not_ended() {
        let pod = |phase: &str, deleted: Value| -> Pod {
            let metadata = json!({"ownerReferences": [{"uid": "u"}], "deletionTimestamp": deleted});
            parse(json!({"metadata": metadata, "status": {"phase": phase}}))
        };
        assert!(pod("Pending", Value::Null).is_active_in("u"));
        assert!(!pod("Running", Value::Null).is_active_in("other"));
        assert!(!pod("Running", json!("2026-01-01T00:00:00Z")).is_active_in("u"));
        assert!(!pod("Succeeded", Value::Null).is_active_in("u"));
        assert!(!pod("Failed", Value::Null).is_active_in("u"));
    }

    #[test]
    fn a_pod_is_ready_only_with_a_node_and_the_condition() {
        let pod = |node: &str, ready: &str| -> Pod {
            let conditions =
                json!([{"type": "Initialized", "status": "True"}, {"type": "Ready", "status": ready}]);
            parse(json!({"spec": {"nodeName": node}, "status": {"conditions": conditions}}))
        };
        assert_eq!(pod("n1", "True").ready_on(), Some("n1"));
        assert_eq!(pod("n1", "False").ready_on(), None);
        assert_eq!(pod("", "True").ready_on(), None);
    }
}
