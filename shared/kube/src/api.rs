//! Untyped calls to the API server, each with a deadline and a size limit, and never retried here.

use std::{error::Error as _, time::Duration};

use bytes::Bytes;
use http::{Method, Request, Response, header};
use http_body_util::{BodyExt, Limited};
use hyper_util::{
    client::legacy::{Builder, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt},
    config::{KubeConfigOptions, Kubeconfig},
};
use kubebus_telemetry::conventions::HttpCall;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{Error, Options};

pub(crate) const SHORT_CALL: Duration = Duration::from_secs(10);
/// Above a page of 500 objects of the largest size that etcd stores.
const MAX_ANSWER: usize = 1 << 30;

/// A client of one API server.
#[derive(Clone)]
pub struct Api {
    client: Client,
    server: http::Uri,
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

/// The API server's account of a refusal. Unlike kube's type of this name, it includes the headers.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Status {
    /// The HTTP status.
    pub code: u16,
    /// Such as `AlreadyExists`.
    pub reason: String,
    /// The cause.
    pub message: String,
    details: Details,
    /// The value of `Retry-After`.
    #[serde(skip)]
    pub retry_after: Option<Duration>,
    /// The text of its `Warning` headers.
    #[serde(skip)]
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Details {
    name: String,
}

impl Answer {
    /// The body, read as JSON.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        serde_json::from_slice(&self.body).map_err(Failure::garbled)
    }
}

impl Status {
    /// Whether it is about an object. A 404 that is not says that the kind is not served.
    pub fn names_an_object(&self) -> bool {
        !self.details.name.is_empty()
    }
}

/// A call that did not succeed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// The server answered with an error.
    #[error("the API server answered {}: {}", .0.code, .0.message)]
    Refused(Box<Status>),
    /// No complete, readable answer came.
    #[error("{0}")]
    Unreachable(String),
    /// The deadline passed.
    #[error("the API server did not answer in time")]
    Timeout,
}

impl Failure {
    /// The HTTP status, or 0 if there was no answer.
    pub fn code(&self) -> u16 {
        if let Self::Refused(status) = self { status.code } else { 0 }
    }

    /// An answer that cannot be read.
    pub fn garbled(error: impl std::fmt::Display) -> Self {
        Self::Unreachable(format!("cannot read the API server's answer: {error}"))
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

async fn load(options: &Options) -> Result<Config, Box<dyn std::error::Error>> {
    let choice = KubeConfigOptions { context: options.context.clone(), ..Default::default() };
    Ok(match &options.kubeconfig {
        Some(path) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &choice).await?,
        // A broken KUBECONFIG must not fall back to the pod's ServiceAccount, which may be another cluster's.
        None if options.names_a_cluster() => Config::from_kubeconfig(&choice).await?,
        None => Config::infer().await?,
    })
}

fn client(mut config: Config) -> Result<Client, kube::Error> {
    if config.proxy_url.is_some() {
        config.default_retry = false;
        return Client::try_from(config);
    }
    // kube's own connector leaves Nagle's algorithm on, which delays a connection's first write by 40 ms.
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let connections = Builder::new(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build::<_, Body>(config.rustls_https_connector_with_connector(tcp)?);
    let service = tower::ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(tower::BoxError::from)
        .service(connections);
    Ok(Client::new(service, config.default_namespace))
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

async fn read(response: Response<Body>) -> Result<Bytes, Failure> {
    Ok(Limited::new(response.into_body(), MAX_ANSWER).collect().await.map_err(Failure::garbled)?.to_bytes())
}

impl Api {
    /// Reads the kubeconfig. It does not connect.
    pub async fn new(options: &Options) -> Result<Self, Error> {
        let config = load(options).await.map_err(|error| Error::Kubeconfig(error.to_string()))?;
        let server = config.cluster_url.clone();
        Ok(Self { client: client(config).map_err(|error| Error::Kubeconfig(error.to_string()))?, server })
    }

    /// Begins the telemetry of a request, and passes its trace on to the API server.
    fn observe(&self, request: &mut Request<Vec<u8>>) -> HttpCall {
        let scheme = self.server.scheme_str().unwrap_or("https");
        let host = self.server.host().unwrap_or_default();
        let port = self.server.port_u16().unwrap_or(if scheme == "http" { 80 } else { 443 });
        let url = || {
            format!("{scheme}://{host}:{port}{}{}", self.server.path().trim_end_matches('/'), request.uri())
        };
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
            let response = self.client.send(request.map(Body::from)).await;
            call.end(response.as_ref().ok().map(|response| response.status().as_u16()));
            let response = response.map_err(|error| {
                let root =
                    std::iter::successors(error.source(), |error| (*error).source()).last().unwrap_or(&error);
                Failure::Unreachable(format!("cannot reach the API server at {}: {root}", self.server))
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
            let body = read(response).await?;
            let status = serde_json::from_slice(&body).unwrap_or_else(|_| Status {
                message: String::from_utf8_lossy(&body).trim().chars().take(300).collect(),
                ..Status::default()
            });
            Err(Failure::Refused(Box::new(Status {
                code,
                warnings,
                retry_after: wait.map(Duration::from_secs),
                ..status
            })))
        };
        tokio::time::timeout(timeout, exchange).await.unwrap_or(Err(Failure::Timeout))
    }

    /// Sends a request, and reads the whole answer.
    pub async fn call(
        &self,
        request: http::Result<Request<Vec<u8>>>,
        timeout: Duration,
    ) -> Result<Answer, Failure> {
        let exchange = async {
            let response = self.open(request, timeout).await?;
            Ok(Answer { warnings: warnings(&response), body: read(response).await? })
        };
        tokio::time::timeout(timeout, exchange).await.unwrap_or(Err(Failure::Timeout))
    }

    /// Gets a small JSON document, or `None` for a 404.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, Failure> {
        match self.call(Call::default().to(path, None), SHORT_CALL).await {
            Ok(answer) => answer.json(),
            Err(failure) if failure.code() == 404 => Ok(None),
            Err(failure) => Err(failure),
        }
    }

    /// Fails unless the server is ready. If it does not let us read `/readyz`, it counts as ready.
    pub(crate) async fn check_ready(&self) -> Result<(), Failure> {
        match self.call(Call::default().to("/readyz", None), SHORT_CALL).await {
            Err(failure) if failure.code() >= 500 => {
                Err(Failure::Unreachable("the API server is not ready".into()))
            }
            Err(failure) if !matches!(failure.code(), 403 | 404) => Err(failure),
            _ => Ok(()),
        }
    }
}
