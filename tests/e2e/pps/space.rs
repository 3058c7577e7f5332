//! One scenario's namespace, where the test plays the workload's controller and the kubelet.

use http::Method;
use kubebus_sandbox::{Api, ApiError, eventually, eventually_eq};
use serde_json::{Value, json};

pub const ALPHA: &str = "apps.kruise.io/v1alpha1";
pub const BETA: &str = "apps.kruise.io/v1beta1";
pub const STATE: &str = "PersistentPodState";
pub const HOST: &str = "kubernetes.io/hostname";
pub const ZONE: &str = "topology.kubernetes.io/zone";
pub const SWITCH: &str = "kruise.io/auto-generate-persistent-pod-state";
pub const REQUIRED: &str = "kruise.io/required-persistent-topology";
pub const PREFERRED: &str = "kruise.io/preferred-persistent-topology";
pub const SAVED: &str = "kruise.io/persistent-pod-annotations";
pub const MARKER: &str = "kruise.io/injected-persistent-pod-state";

/// The annotations of a workload whose pods must stay in their zone.
pub fn zoned() -> Value {
    json!({SWITCH: "true", REQUIRED: ZONE})
}

pub fn merged(mut object: Value, patch: Value) -> Value {
    json_patch::merge(&mut object, &patch);
    object
}

fn text<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

/// The API version, kind and key of an object.
fn address(object: &Value) -> (&str, &str, String) {
    let key = format!("{}/{}", text(object, "/metadata/namespace"), text(object, "/metadata/name"));
    (text(object, "/apiVersion"), text(object, "/kind"), key)
}

pub struct Space<'a> {
    pub api: &'a Api,
    pub namespace: &'static str,
    /// The version at which PersistentPodStates are read and written.
    pub api_version: &'static str,
}

impl<'a> Space<'a> {
    pub fn new(api: &'a Api, namespace: &'static str, api_version: &'static str) -> Self {
        Self { api, namespace, api_version }
    }

    pub fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.namespace)
    }

    pub fn keys_field(&self) -> &'static str {
        if self.api_version == BETA { "keys" } else { "nodeTopologyKeys" }
    }

    pub async fn workload(&self, kind: (&str, &str), name: &str, annotations: Value, spec: Value) -> Value {
        let metadata = json!({"namespace": self.namespace, "name": name, "annotations": annotations});
        self.api
            .create(json!({"apiVersion": kind.0, "kind": kind.1, "metadata": metadata, "spec": spec}))
            .await
    }

    /// `spec` with the selector and template that a StatefulSet needs.
    pub fn with_template(name: &str, spec: Value) -> Value {
        let labels = json!({"app": name});
        let pod =
            json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "c", "image": "none"}]}});
        merged(json!({"selector": {"matchLabels": labels}, "template": pod}), spec)
    }

    pub async fn stateful_set(&self, name: &str, annotations: Value, spec: Value) -> Value {
        self.workload(("apps/v1", "StatefulSet"), name, annotations, Self::with_template(name, spec)).await
    }

    pub async fn shard_set(&self, name: &str, annotations: Value, spec: Value) -> Value {
        self.workload(("demo.example.com/v1", "ShardSet"), name, annotations, spec).await
    }

    pub async fn patch(&self, object: &Value, patch: Value) -> Value {
        self.try_patch(object, patch).await.unwrap()
    }

    pub async fn try_patch(&self, object: &Value, patch: Value) -> Result<Value, ApiError> {
        let (api_version, kind, key) = address(object);
        self.api.request(Method::PATCH, &self.api.path(api_version, kind, &key).await, Some(&patch)).await
    }

    pub async fn delete(&self, object: &Value) {
        let (api_version, kind, key) = address(object);
        assert!(self.api.delete_now(api_version, kind, &key).await, "{kind} {key} did not exist");
    }

    /// The object as admission would leave it.
    pub async fn dry_run(&self, object: &Value) -> Result<Value, ApiError> {
        let (api_version, kind, key) = address(object);
        let path = self.api.path(api_version, kind, &key).await;
        let collection = path.rsplit_once('/').unwrap().0;
        self.api.request(Method::POST, &format!("{collection}?dryRun=All"), Some(object)).await
    }

    /// The manifest of one of a workload's pods.
    pub fn pod(&self, workload: &Value, name: &str) -> Value {
        let owner =
            merged(reference(workload), json!({"uid": workload["metadata"]["uid"], "controller": true}));
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"namespace": self.namespace, "name": name, "ownerReferences": [owner]},
            "spec": {"containers": [{"name": "c", "image": "none"}]},
        })
    }

    /// Creates a pod that is Ready on `node`.
    pub async fn run(&self, workload: &Value, name: &str, node: &str) -> Value {
        let pod =
            self.api.create(merged(self.pod(workload, name), json!({"spec": {"nodeName": node}}))).await;
        let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
        self.api.patch_status("v1", "Pod", &address(&pod).2, json!({"status": status})).await
    }

    /// The zone that a new pod of this name would be pinned to; null if none.
    pub async fn pinned_zone(&self, workload: &Value, name: &str) -> Result<Value, ApiError> {
        Ok(self.dry_run(&self.pod(workload, name)).await?["spec"]["nodeSelector"][ZONE].take())
    }

    /// A spec that requires these labels.
    pub fn requiring(&self, keys: &[&str]) -> Value {
        json!({"requiredPersistentTopology": {self.keys_field(): keys}})
    }

    /// The manifest of a hand-written PersistentPodState.
    pub fn state_for(&self, name: &str, workload: &Value, spec: Value) -> Value {
        json!({
            "apiVersion": self.api_version,
            "kind": STATE,
            "metadata": {"namespace": self.namespace, "name": name},
            "spec": merged(json!({"targetRef": reference(workload)}), spec),
        })
    }

    /// Creates a PersistentPodState that requires the zone, and has `more` in its spec.
    pub async fn hand_written(&self, name: &str, workload: &Value, more: Value) -> Value {
        self.api.create(self.state_for(name, workload, merged(self.requiring(&[ZONE]), more))).await
    }

    pub async fn state(&self, name: &str) -> Option<Value> {
        self.api.get(self.api_version, STATE, &self.key(name)).await
    }

    pub async fn generated(&self, name: &str) -> Value {
        eventually(&format!("{} to be generated", self.key(name)), async || self.state(name).await).await
    }

    pub async fn field_becomes(&self, name: &str, pointer: &str, expected: Value) {
        let key = self.key(name);
        let field = async || self.api.field(self.api_version, STATE, &key, pointer).await;
        eventually_eq(&format!("{pointer} of {key}"), expected, field).await;
    }

    /// Each record as `pod@node`, in order, less those that `settle` made.
    pub async fn records(&self, name: &str) -> String {
        let records = self.api.field(self.api_version, STATE, &self.key(name), "/status/podStates").await;
        let records = records.as_object().into_iter().flatten().filter(|(pod, _)| !pod.ends_with("-probe"));
        records
            .map(|(pod, record)| format!("{pod}@{}", text(record, "/nodeName")))
            .collect::<Vec<_>>()
            .join(" ")
    }

    pub async fn records_become(&self, name: &str, expected: &str) {
        eventually_eq(&format!("the records of {}", self.key(name)), expected, async || {
            self.records(name).await
        })
        .await;
    }

    /// Waits until every earlier change to a pod is reflected in the records, by waiting for a later one.
    pub async fn settle(&self, name: &str, workload: &Value) {
        let probe = format!("p{}-probe", fastrand::u32(..));
        self.run(workload, &probe, "n1").await;
        self.field_becomes(name, &format!("/status/podStates/{probe}/nodeName"), json!("n1")).await;
    }

    /// Waits for a warning about the object of this name, and returns its message.
    pub async fn warning(&self, name: &str, reason: &str) -> String {
        eventually(&format!("a {reason} Event on {}", self.key(name)), async || {
            let events = self.api.list("v1", "Event", self.namespace).await;
            let about = |event: &&Value| event["involvedObject"]["name"] == name && event["reason"] == reason;
            let event = events.iter().filter(about).find(|event| event["type"] == "Warning")?;
            Some(text(event, "/message").to_owned())
        })
        .await
    }
}

fn reference(object: &Value) -> Value {
    json!({"apiVersion": object["apiVersion"], "kind": object["kind"], "name": object["metadata"]["name"]})
}
