//! The Kubernetes API, in JSON.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{AsyncBufReadExt, StreamExt, future};
use http::Method;
use kube::config::{KubeConfigOptions, Kubeconfig};
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::metrics::Metrics;
use crate::wait::PATIENCE;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');

/// A call that failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{call}: {code} {message}")]
pub struct ApiError {
    /// The method and path.
    pub call: String,
    /// The HTTP status; 0 if there was no answer.
    pub code: u16,
    /// What the server said, or why it said nothing.
    pub message: String,
}

#[derive(Clone)]
struct Resource {
    plural: String,
    namespaced: bool,
}

/// A client for any kind. A `key` is `namespace/name`, or `name` for a kind without namespaces.
///
/// No call is retried. Clones are cheap.
#[derive(Clone)]
pub struct Api {
    client: kube::Client,
    resources: Arc<Mutex<HashMap<(String, String), Resource>>>,
}

impl Api {
    /// A client with the identity in a kubeconfig.
    pub async fn connect(kubeconfig: &Path) -> Self {
        let file = Kubeconfig::read_from(kubeconfig).expect("read a kubeconfig");
        let config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
        let mut config = config.expect("load a kubeconfig");
        config.proxy_url = None;
        config.default_retry = false;
        Self { client: config.try_into().expect("make a client"), resources: Arc::default() }
    }

    /// The client underneath.
    pub fn client(&self) -> kube::Client {
        self.client.clone()
    }

    /// Creates an object, and returns it as stored.
    pub async fn create(&self, object: Value) -> Value {
        must(self.try_create(object).await)
    }

    /// [`create`](Self::create), for when a refusal is expected.
    pub async fn try_create(&self, object: Value) -> Result<Value, ApiError> {
        self.request(Method::POST, &self.collection_of(&object).await?, Some(&object)).await
    }

    /// An object; `None` if it does not exist.
    pub async fn get(&self, api_version: &str, kind: &str, key: &str) -> Option<Value> {
        found(self.request(Method::GET, &self.path(api_version, kind, key).await, None).await)
    }

    /// One field of an object by JSON pointer, such as `/status/phase`; null if either does not exist.
    pub async fn field(&self, api_version: &str, kind: &str, key: &str, pointer: &str) -> Value {
        let object = self.get(api_version, kind, key).await;
        object.and_then(|object| object.pointer(pointer).cloned()).unwrap_or_default()
    }

    /// The objects of a namespace; of all namespaces if it is empty.
    pub async fn list(&self, api_version: &str, kind: &str, namespace: &str) -> Vec<Value> {
        let path = must(self.collection(api_version, kind, namespace).await);
        let mut list = must(self.request(Method::GET, &path, None).await);
        serde_json::from_value(list["items"].take()).unwrap_or_default()
    }

    /// Each change from now on, as `{type, object}`. It ends when the server closes the watch.
    pub async fn watch(&self, api_version: &str, kind: &str, namespace: &str) -> BoxStream<'static, Value> {
        let path = must(self.collection(api_version, kind, namespace).await);
        let list = must(self.request(Method::GET, &format!("{path}?limit=1"), None).await);
        let version = text(&list["metadata"]["resourceVersion"]);
        let request = http::Request::get(format!("{path}?watch=true&resourceVersion={version}")).body(vec![]);
        let body = self.client.request_stream(request.expect("a request")).await.expect("start a watch");
        let events = body.lines().map(|line| serde_json::from_str(&line.ok()?).ok());
        events.scan((), |(), event| future::ready(event)).boxed()
    }

    /// Applies a JSON merge patch, and returns the object.
    pub async fn patch(&self, api_version: &str, kind: &str, key: &str, patch: Value) -> Value {
        must(self.request(Method::PATCH, &self.path(api_version, kind, key).await, Some(&patch)).await)
    }

    /// Applies a JSON merge patch to the status subresource. The patch starts at the top: `{"status": ...}`.
    pub async fn patch_status(&self, api_version: &str, kind: &str, key: &str, patch: Value) -> Value {
        let path = self.path(api_version, kind, key).await + "/status";
        must(self.request(Method::PATCH, &path, Some(&patch)).await)
    }

    /// Replaces an object, and returns it as stored.
    pub async fn replace(&self, object: Value) -> Value {
        must(self.request(Method::PUT, &self.path_of(&object).await, Some(&object)).await)
    }

    /// Asks for an object's deletion, and says whether it existed. A pod on a node gets its grace period.
    pub async fn delete(&self, api_version: &str, kind: &str, key: &str) -> bool {
        self.delete_with(api_version, kind, key, json!({})).await
    }

    /// [`delete`](Self::delete) with no grace period.
    pub async fn delete_now(&self, api_version: &str, kind: &str, key: &str) -> bool {
        self.delete_with(api_version, kind, key, json!({"gracePeriodSeconds": 0})).await
    }

    async fn delete_with(&self, api_version: &str, kind: &str, key: &str, options: Value) -> bool {
        let path = self.path(api_version, kind, key).await;
        found(self.request(Method::DELETE, &path, Some(&options)).await).is_some()
    }

    /// Creates or updates an object by server-side apply, and returns it as stored.
    pub async fn apply(&self, object: Value) -> Value {
        let path = self.path_of(&object).await + "?fieldManager=sandbox&force=true";
        parse(must(self.call(Method::PATCH, &path, "application/apply-patch+yaml", Some(&object)).await))
    }

    /// The API server's metrics.
    pub async fn metrics(&self) -> Metrics {
        Metrics::new(must(self.get_text("/metrics").await))
    }

    /// Any call. The body of a PATCH is a JSON merge patch.
    pub async fn request(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value, ApiError> {
        let media_type =
            if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        self.call(method, path, media_type, body).await.map(parse)
    }

    /// The path of an object, for [`request`](Self::request).
    pub async fn path(&self, api_version: &str, kind: &str, key: &str) -> String {
        let (namespace, name) = key.split_once('/').unwrap_or(("", key));
        let namespaced = must(self.resource(api_version, kind).await).namespaced;
        assert!(!namespaced || !namespace.is_empty(), "the key of a {kind} is namespace/name, not {key:?}");
        let collection = must(self.collection(api_version, kind, namespace).await);
        format!("{collection}/{}", utf8_percent_encode(name, ESCAPED))
    }

    async fn path_of(&self, object: &Value) -> String {
        let name = utf8_percent_encode(text(&object["metadata"]["name"]), ESCAPED);
        format!("{}/{name}", must(self.collection_of(object).await))
    }

    async fn collection_of(&self, object: &Value) -> Result<String, ApiError> {
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or("default");
        self.collection(text(&object["apiVersion"]), text(&object["kind"]), namespace).await
    }

    async fn collection(&self, api_version: &str, kind: &str, namespace: &str) -> Result<String, ApiError> {
        let Resource { plural, namespaced } = self.resource(api_version, kind).await?;
        let root = root(api_version);
        Ok(if namespaced && !namespace.is_empty() {
            format!("{root}/namespaces/{namespace}/{plural}")
        } else {
            format!("{root}/{plural}")
        })
    }

    async fn resource(&self, api_version: &str, kind: &str) -> Result<Resource, ApiError> {
        let known = self.resources.lock().get(&(api_version.into(), kind.into())).cloned();
        match known {
            Some(resource) => Ok(resource),
            None => self.discover(api_version, kind).await,
        }
    }

    /// Asks the server about a kind, and remembers the answer.
    async fn discover(&self, api_version: &str, kind: &str) -> Result<Resource, ApiError> {
        let root = root(api_version);
        let served = self.request(Method::GET, &root, None).await?;
        let mut entries = served["resources"].as_array().into_iter().flatten();
        let Some(entry) = entries.find(|entry| entry["kind"] == kind && !text(&entry["name"]).contains('/'))
        else {
            return Err(ApiError {
                call: format!("GET {root}"),
                code: 404,
                message: format!("no kind {kind:?}"),
            });
        };
        let resource =
            Resource { plural: text(&entry["name"]).into(), namespaced: entry["namespaced"] == true };
        self.resources.lock().insert((api_version.into(), kind.into()), resource.clone());
        Ok(resource)
    }

    /// Succeeds if the server lists a kind now, whatever it said before.
    pub(crate) async fn serves(&self, api_version: &str, kind: &str) -> Result<(), ApiError> {
        self.discover(api_version, kind).await.map(drop)
    }

    pub(crate) async fn get_text(&self, path: &str) -> Result<String, ApiError> {
        self.call(Method::GET, path, "application/json", None).await
    }

    async fn call(
        &self,
        method: Method,
        path: &str,
        media_type: &str,
        body: Option<&Value>,
    ) -> Result<String, ApiError> {
        let failed = |code, message| ApiError { call: format!("{method} {path}"), code, message };
        let body = body.map(Value::to_string).unwrap_or_default().into_bytes();
        let answer = async {
            loop {
                let request =
                    http::Request::builder().method(&method).uri(path).header("content-type", media_type);
                match self
                    .client
                    .request_text(request.body(body.clone()).map_err(kube::Error::HttpError)?)
                    .await
                {
                    // A kind's cache is loading, as after a change of its CRD. kubectl too would ask again.
                    Err(kube::Error::Api(status))
                        if status.code == 429 && status.message.contains("(re)initializing") =>
                    {
                        tokio::time::sleep(Duration::from_millis(100)).await;
                    }
                    answer => return answer,
                }
            }
        };
        match tokio::time::timeout(PATIENCE, answer).await {
            Ok(Ok(text)) => Ok(text),
            Ok(Err(kube::Error::Api(status))) => Err(failed(status.code, status.message)),
            Ok(Err(error)) => Err(failed(0, error.to_string())),
            Err(_) => Err(failed(0, format!("no answer in {PATIENCE:?}"))),
        }
    }
}

fn root(api_version: &str) -> String {
    format!("/{}/{api_version}", if api_version.contains('/') { "apis" } else { "api" })
}

fn parse(body: String) -> Value {
    serde_json::from_str(&body).unwrap_or(Value::String(body))
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn must<T>(result: Result<T, ApiError>) -> T {
    result.unwrap_or_else(|error| panic!("{error}"))
}

fn found(result: Result<Value, ApiError>) -> Option<Value> {
    match result {
        Err(ApiError { code: 404, .. }) => None,
        other => Some(must(other)),
    }
}
