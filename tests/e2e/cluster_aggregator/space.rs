//! A namespace for one scenario, with a Cluster named `c`.

use kubebus_sandbox::{Api, condition, eventually_eq};
use serde_json::{Value, json};

pub const V1BETA2: &str = "cluster.x-k8s.io/v1beta2";
pub const CLUSTER_LABEL: &str = "cluster.x-k8s.io/cluster-name";

pub struct Space<'a> {
    pub api: &'a Api,
    pub name: String,
}

impl<'a> Space<'a> {
    pub async fn empty(api: &'a Api, name: &str) -> Self {
        api.create_namespace(name).await;
        Self { api, name: name.into() }
    }

    /// `cluster` holds the fields of the Cluster.
    pub async fn new(api: &'a Api, name: &str, cluster: Value) -> Self {
        let space = Self::empty(api, name).await;
        space.add("Cluster", "c", cluster).await;
        space
    }

    pub fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.name)
    }

    /// Creates an object that carries the label of `c`, unless `fields` say otherwise.
    pub async fn add(&self, kind: &str, name: &str, fields: Value) -> Value {
        let metadata = json!({"name": name, "labels": {CLUSTER_LABEL: "c"}});
        let mut object = json!({"apiVersion": V1BETA2, "kind": kind, "metadata": metadata});
        json_patch::merge(&mut object, &fields);
        self.create(object).await
    }

    /// Creates an object here, and then gives it its status.
    pub async fn create(&self, mut object: Value) -> Value {
        object["metadata"]["namespace"] = self.name.clone().into();
        let status = object.as_object_mut().unwrap().remove("status");
        let created = self.api.create(object).await;
        let Some(status) = status else { return created };
        let [version, kind, name] = ["/apiVersion", "/kind", "/metadata/name"]
            .map(|field| created.pointer(field).unwrap().as_str().unwrap());
        self.api.patch_status(version, kind, &self.key(name), json!({"status": status})).await
    }

    /// The metadata of an object that `c` owns.
    pub async fn owned(&self) -> Value {
        let uid = &self.cluster("c").await["metadata"]["uid"];
        json!({"ownerReferences": [{"apiVersion": V1BETA2, "kind": "Cluster", "name": "c", "uid": uid}]})
    }

    pub async fn patch(&self, kind: &str, name: &str, patch: Value) {
        self.api.patch(V1BETA2, kind, &self.key(name), patch).await;
    }

    pub async fn set_status(&self, kind: &str, name: &str, status: Value) {
        self.api.patch_status(V1BETA2, kind, &self.key(name), json!({"status": status})).await;
    }

    pub async fn delete(&self, kind: &str, name: &str) {
        assert!(self.api.delete(V1BETA2, kind, &self.key(name)).await);
    }

    pub async fn cluster(&self, name: &str) -> Value {
        self.api.get(V1BETA2, "Cluster", &self.key(name)).await.unwrap()
    }

    /// Waits until a condition of `c` reads `status reason: message`, or `status reason` with no message.
    pub async fn says(&self, name: &str, expected: &str) {
        let what = format!("{name} in {}", self.name);
        eventually_eq(&what, expected, async || summary(condition(&self.cluster("c").await, name))).await;
    }

    /// Waits until a field of a Cluster's status has this value.
    pub async fn has(&self, cluster: &str, pointer: &str, expected: Value) {
        let what = format!("{pointer} of {}", self.key(cluster));
        let field =
            async || self.cluster(cluster).await["status"].pointer(pointer).cloned().unwrap_or_default();
        eventually_eq(&what, expected, field).await;
    }
}

pub fn summary(condition: &Value) -> String {
    match ["status", "reason", "message"].map(|field| condition[field].as_str()) {
        [Some(status), Some(reason), Some("")] => format!("{status} {reason}"),
        [Some(status), Some(reason), Some(message)] => format!("{status} {reason}: {message}"),
        _ => "absent".into(),
    }
}

/// A condition as another controller would report it.
pub fn reported(name: &str, status: &str, message: &str) -> Value {
    let time = "2025-01-01T00:00:00Z";
    json!({"type": name, "status": status, "reason": "Reported", "message": message, "lastTransitionTime": time})
}

/// A status with one condition.
pub fn reporting(name: &str, status: &str, message: &str) -> Value {
    json!({"conditions": [reported(name, status, message)]})
}
