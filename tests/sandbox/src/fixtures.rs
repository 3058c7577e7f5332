//! Objects that many tests need.

use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::api::{Api, ApiError, must, text};
use crate::wait::{PATIENCE, Patience};

const CONCURRENT_CREATES: usize = 16;

/// A Node with no machine behind it, annotated so that lease-renewer selects it.
pub fn simulated_node(name: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": name,
            "annotations": {"kwok.x-k8s.io/node": "fake"},
            "labels": {"kubernetes.io/hostname": name, "type": "kwok"},
        },
    })
}

/// An object's status condition of this type; null if it has none.
pub fn condition<'a>(object: &'a Value, condition_type: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == condition_type).unwrap_or(&Value::Null)
}

/// Whether an object's `Ready` condition is `True`.
pub fn is_ready(object: &Value) -> bool {
    condition(object, "Ready")["status"] == "True"
}

impl Api {
    /// Makes a namespace and its default ServiceAccount, without which pods are refused. Either may exist.
    pub async fn create_namespace(&self, name: &str) {
        self.ensure(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})).await;
        self.create_service_account(name, "default").await;
    }

    pub(crate) async fn create_service_account(&self, namespace: &str, name: &str) {
        let metadata = json!({"namespace": namespace, "name": name});
        self.ensure(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})).await;
    }

    async fn ensure(&self, object: Value) {
        match self.try_create(object).await {
            Err(ApiError { code: 409, .. }) => {}
            other => drop(must(other)),
        }
    }

    /// Creates many objects, several at a time, and returns them as stored, in order.
    pub async fn create_all(&self, objects: Vec<Value>) -> Vec<Value> {
        stream::iter(objects).map(|object| self.create(object)).buffered(CONCURRENT_CREATES).collect().await
    }

    /// Creates simulated nodes called `PREFIX-0`, `PREFIX-1` and so on, and returns their names.
    pub async fn create_nodes(&self, prefix: &str, count: usize) -> Vec<String> {
        let names: Vec<_> = (0..count).map(|index| format!("{prefix}-{index}")).collect();
        self.create_all(names.iter().map(|name| simulated_node(name)).collect()).await;
        names
    }

    /// How many nodes are Ready.
    pub async fn ready_nodes(&self) -> usize {
        self.list("v1", "Node", "").await.iter().filter(|node| is_ready(node)).count()
    }

    /// Applies each document of a YAML or JSON text in order, and returns the objects as stored.
    /// After a CRD it waits until that is served.
    pub async fn apply_yaml(&self, yaml: &str) -> Vec<Value> {
        let documents: Vec<Value> =
            serde_saphyr::from_multiple(yaml).unwrap_or_else(|error| panic!("bad YAML: {error}"));
        let mut stored = Vec::new();
        for object in documents.into_iter().filter(|document| !document.is_null()) {
            let is_crd = object["kind"] == "CustomResourceDefinition";
            stored.push(if is_crd { self.install_crd(object).await } else { self.apply(object).await });
        }
        stored
    }

    /// Applies a CRD, and waits until each of its served versions is.
    pub async fn install_crd(&self, crd: Value) -> Value {
        let crd = self.apply(crd).await;
        let spec = &crd["spec"];
        let kind = text(&spec["names"]["kind"]);
        for version in spec["versions"].as_array().expect("a CRD has versions") {
            if version["served"] == true {
                let api_version = format!("{}/{}", text(&spec["group"]), text(&version["name"]));
                let what = format!("{api_version} {kind} to be served");
                let mut patience = Patience::new(&what, PATIENCE);
                while patience.attempt(self.serves(&api_version, kind)).await.is_none() {}
            }
        }
        crd
    }
}
