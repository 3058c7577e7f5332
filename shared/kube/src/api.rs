//! Untyped calls to the API server, each with a deadline and a size limit, and never retried here.

use std::{
    error::Error as _,
    pin::{Pin, pin},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use http::{Method, Request, Response, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use kube::client::Body;
use kubebus_telemetry::conventions::HttpCall;
use parking_lot::Mutex;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Notify;

use crate::{
    Error, Failure, Options,
    connect::Link,
    kubeconfig::{Settings, without_secrets},
};

pub(crate) const SHORT_CALL: Duration = Duration::from_secs(10);
/// Far above any one object, and above the discovery of a cluster with thousands of kinds.
const MAX_ANSWER: usize = 128 << 20;

/// A client of one API server.
#[derive(Clone)]
pub struct Api {
    link: Arc<Mutex<Link>>,
    pub(crate) origin: Arc<Origin>,
    /// Ends the calls that wait on connections which were given up.
    abandoned: Arc<Notify>,
}

/// What a renewal of the credentials must not change.
pub(crate) struct Origin {
    /// They name the context that was current at the start.
    pub options: Options,
    pub server: http::Uri,
    pub impersonation: Value,
    /// The server and any proxy, for messages.
    pub route: String,
}

/// A request, less its URI and its user. The default is a get.
#[derive(Debug, Default, PartialEq)]
pub struct Call {
    /// The HTTP method.
    pub method: Method,
    /// The media type of the body, unless that is plain JSON.
    pub content_type: Option<&'static str>,
    /// The body; null for none.
    pub body: Value,
}

impl Call {
    /// A create.
    pub fn post(body: Value) -> Self {
        Self { method: Method::POST, content_type: None, body }
    }

    /// A JSON merge patch.
    pub fn merge_patch(body: Value) -> Self {
        Self { method: Method::PATCH, content_type: Some("application/merge-patch+json"), body }
    }

    /// The request to `uri`, which impersonates `user` if there is one.
    pub fn to(self, uri: &str, user: Option<&str>) -> http::Result<Request<Vec<u8>>> {
        let content_type = self.content_type.unwrap_or("application/json");
        let mut request =
            Request::builder().method(self.method).uri(uri).header(header::CONTENT_TYPE, content_type);
        if let Some(user) = user {
            request = request.header("Impersonate-User", user);
        }
        request.body(if self.body.is_null() { Vec::new() } else { self.body.to_string().into_bytes() })
    }
}

/// A successful answer.
pub struct Answer {
    /// The body.
    pub body: Bytes,
    /// The text of its `Warning` headers.
    pub warnings: Vec<String>,
}

impl Answer {
    /// The body, read as JSON.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        serde_json::from_slice(&self.body).map_err(Failure::garbled)
    }
}

/// A query string, its `?` included, of the parameters that are not empty.
pub fn query(parameters: &[(&str, &str)]) -> String {
    let given = parameters.iter().filter(|(_, value)| !value.is_empty());
    let pairs: Vec<_> = given
        .map(|(name, value)| format!("{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC)))
        .collect();
    if pairs.is_empty() { String::new() } else { format!("?{}", pairs.join("&")) }
}

/// Removes `managedFields`, which are half of most objects, from an object's metadata.
pub fn strip_managed_fields(metadata: Option<&mut Value>) {
    metadata.and_then(Value::as_object_mut).map(|metadata| metadata.remove("managedFields"));
}

/// The quoted text of each `Warning: 299 - "text"` header.
fn warnings(response: &Response<Body>) -> Vec<String> {
    let texts = response.headers().get_all(header::WARNING).iter().take(256).filter_map(|value| {
        let line = String::from_utf8_lossy(value.as_bytes());
        let quoted = &line[line.find('"')?..];
        Some(serde_json::from_str(quoted).unwrap_or_else(|_| quoted.to_owned()))
    });
    texts.collect()
}

/// The body, or `None` if it is longer than `limit`.
async fn read(response: Response<Body>, limit: usize) -> Result<Option<Bytes>, Failure> {
    match Limited::new(response.into_body(), limit).collect().await {
        Ok(body) => Ok(Some(body.to_bytes())),
        Err(error) if error.is::<LengthLimitError>() => Ok(None),
        Err(error) => Err(Failure::garbled(error)),
    }
}

impl Api {
    /// Reads the kubeconfig. It does not connect.
    pub async fn new(options: &Options) -> Result<Self, Error> {
        let unusable = |error: tower::BoxError| Error::Kubeconfig(without_secrets(&*error));
        let settings = Settings::load(options).map_err(unusable)?;
        let link = Link::new(&settings).map_err(unusable)?;
        let server = settings.config.cluster_url.clone();
        let through = settings.proxy.as_ref().map(|proxy| format!(" through the proxy {}", proxy.uri()));
        let origin = Origin {
            options: Options { context: settings.context.clone(), ..options.clone() },
            impersonation: settings.impersonation(),
            route: format!("{server}{}", through.unwrap_or_default()),
            server,
        };
        Ok(Self { link: Arc::new(link.into()), origin: origin.into(), abandoned: Arc::default() })
    }

    /// Whether the kubeconfig has `as`, `as-groups` or the like. They are sent with every call, even one that
    /// impersonates another user.
    pub fn impersonates(&self) -> bool {
        !self.origin.impersonation.is_null()
    }

    pub(crate) fn link(&self) -> Link {
        self.link.lock().clone()
    }

    /// A separate client of the same server.
    pub(crate) fn with(&self, link: Link) -> Self {
        Self { link: Arc::new(link.into()), origin: self.origin.clone(), abandoned: Arc::default() }
    }

    /// Makes later calls, also those of clones, go through `link`. Open watches stay as they are.
    pub(crate) fn adopt(&self, link: Link) {
        *self.link.lock() = link;
    }

    /// Gives up every connection, and the calls that wait on them. If one has died silently, the others
    /// probably have too, and each would cost a call its whole deadline.
    pub(crate) fn abandon_connections(&self) {
        (self.link().reconnect)();
        self.abandoned.notify_waiters();
    }

    /// `work` is borrowed because it is large: taken by value, it would be stored twice in every caller's future.
    async fn within<T>(
        &self,
        timeout: Duration,
        work: Pin<&mut impl Future<Output = Result<T, Failure>>>,
    ) -> Result<T, Failure> {
        tokio::select! {
            done = tokio::time::timeout(timeout, work) => done.unwrap_or(Err(Failure::Timeout)),
            () = self.abandoned.notified() => Err(Failure::Timeout),
        }
    }

    /// Begins the telemetry of a request, and passes its trace on to the API server.
    fn observe(&self, request: &mut Request<Vec<u8>>) -> HttpCall {
        let server = &self.origin.server;
        let scheme = server.scheme_str().unwrap_or("https");
        let host = server.host().unwrap_or_default();
        let port = server.port_u16().unwrap_or(if scheme == "http" { 80 } else { 443 });
        let url =
            || format!("{scheme}://{host}:{port}{}{}", server.path().trim_end_matches('/'), request.uri());
        let call = HttpCall::begin(request.method().as_str(), host, port, url);
        if let Some(parent) = call.traceparent().and_then(|parent| parent.parse().ok()) {
            request.headers_mut().insert("traceparent", parent);
        }
        call
    }

    /// Sends a request, and gives a successful response before its body is read.
    pub async fn open(
        &self,
        request: http::Result<Request<Vec<u8>>>,
        timeout: Duration,
    ) -> Result<Response<Body>, Failure> {
        let mut request =
            request.map_err(|error| Failure::Unreachable(format!("cannot form the request: {error}")))?;
        let agent = header::HeaderValue::from_static(concat!("kubebus/", env!("CARGO_PKG_VERSION")));
        request.headers_mut().insert(header::USER_AGENT, agent);
        let exchange = async {
            let call = self.observe(&mut request);
            let response = self.link().client.send(request.map(Body::from)).await;
            call.end(response.as_ref().ok().map(|response| response.status().as_u16()));
            let response = response.map_err(|error| {
                let root =
                    std::iter::successors(error.source(), |error| (*error).source()).last().unwrap_or(&error);
                let root = without_secrets(root);
                Failure::Unreachable(format!("cannot reach the API server at {}: {root}", self.origin.route))
            })?;
            if response.status().is_success() {
                return Ok(response);
            }
            let code = response.status().as_u16();
            let warnings = warnings(&response);
            let wait = response
                .headers()
                .get(header::RETRY_AFTER)
                .and_then(|value| value.to_str().ok()?.parse().ok());
            let body = read(response, MAX_ANSWER).await?.unwrap_or_default();
            Err(Failure::of(code, &body, wait.map(Duration::from_secs), warnings))
        };
        self.within(timeout, pin!(exchange)).await
    }

    /// Sends a request, and reads the whole answer.
    pub async fn call(
        &self,
        request: http::Result<Request<Vec<u8>>>,
        timeout: Duration,
    ) -> Result<Answer, Failure> {
        let answer = self.call_up_to(MAX_ANSWER, request, timeout).await?;
        answer.ok_or_else(|| Failure::garbled(format_args!("it is over {} MiB", MAX_ANSWER >> 20)))
    }

    /// As [`Self::call`], but gives `None` as soon as the answer turns out to be longer than `bytes`.
    pub async fn call_up_to(
        &self,
        bytes: usize,
        request: http::Result<Request<Vec<u8>>>,
        timeout: Duration,
    ) -> Result<Option<Answer>, Failure> {
        let exchange = async {
            let response = self.open(request, timeout).await?;
            let warnings = warnings(&response);
            Ok(read(response, bytes).await?.map(|body| Answer { warnings, body }))
        };
        self.within(timeout, pin!(exchange)).await
    }

    /// Gets a small JSON document, or `None` for a 404. A proxy can give that too, so it proves no absence.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, Failure> {
        match self.fetch(path).await {
            Err(failure) if failure.code() == 404 => Ok(None),
            fetched => fetched,
        }
    }

    /// Gets a small JSON document that must exist.
    pub(crate) async fn fetch<T: DeserializeOwned>(&self, path: &str) -> Result<T, Failure> {
        self.call(Call::default().to(path, None), SHORT_CALL).await?.json()
    }

    /// The uid of the namespace `kube-system`, which tells clusters apart.
    pub(crate) async fn cluster_uid(&self) -> Result<String, Failure> {
        let namespace: Value = self.fetch("/api/v1/namespaces/kube-system").await?;
        let uid = namespace["metadata"]["uid"].as_str();
        uid.map(String::from).ok_or_else(|| Failure::garbled("it is not the namespace kube-system"))
    }

    /// Fails unless the server says that it is ready. If RBAC does not let us ask, it counts as ready.
    pub(crate) async fn check_ready(&self) -> Result<(), Failure> {
        match self.call(Call::default().to("/readyz", None), SHORT_CALL).await {
            Ok(answer) if answer.body == "ok" => Ok(()),
            Err(failure) if failure.code() == 403 => Ok(()),
            Err(failure) if failure.code() < 500 => Err(failure),
            _ => Err(Failure::Unreachable("the API server is not ready".into())),
        }
    }
}
