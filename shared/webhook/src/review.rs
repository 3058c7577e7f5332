//! The AdmissionReview protocol over HTTP.
//!
//! kube-core's review types would change the answers: they refuse a request that lacks fields we never read,
//! and they parse the object, so that a patch would be made against a copy and not against what was sent.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::middleware::from_fn;
use axum::routing::post;
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use kubebus_telemetry::conventions::observe_request;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

/// An update carries two objects, each of at most the API server's 3 MiB.
pub(super) const MAX_BODY_BYTES: usize = 7 << 20;
/// Bounds the memory that bodies take.
const MAX_REQUESTS: usize = 64;
/// Less than the 10 s that the API server waits, so that the user sees our reason and not a timeout.
const DEADLINE: Duration = Duration::from_secs(8);

#[derive(Deserialize)]
struct Review {
    request: Request,
}

/// What the API server asks about.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    uid: String,
    /// `CREATE`, `UPDATE`, `DELETE` or `CONNECT`.
    pub operation: String,
    /// Empty for a cluster-scoped object.
    #[serde(default)]
    pub namespace: String,
    /// Empty for the object itself.
    #[serde(default)]
    pub sub_resource: String,
    /// The object as it would be stored.
    #[serde(default)]
    pub object: Value,
    /// The object that an update replaces.
    #[serde(default)]
    pub old_object: Value,
}

impl Request {
    /// Decodes [`Self::object`].
    pub fn read<T: DeserializeOwned>(&self) -> Result<T, Refusal> {
        decode(&self.object)
    }

    /// Decodes [`Self::old_object`], if this is an update.
    pub fn read_old<T: DeserializeOwned>(&self) -> Result<Option<T>, Refusal> {
        (self.operation == "UPDATE").then(|| decode(&self.old_object)).transpose()
    }
}

fn decode<T: DeserializeOwned>(object: &Value) -> Result<T, Refusal> {
    let kind = object["kind"].as_str().unwrap_or("object");
    serde_path_to_error::deserialize(object)
        .map_err(|error| Refusal::Invalid(format!("the request holds no valid {kind}: {error}")))
}

/// Why a request is not allowed.
#[derive(Debug, PartialEq)]
pub enum Refusal {
    /// The object is wrong.
    Invalid(String),
    /// What the answer depends on is unknown for now.
    Unknown(String),
}

/// The two webhooks.
pub trait Admission: Send + Sync + 'static {
    /// The URL path of [`Self::mutate`].
    const MUTATE_PATH: &str;
    /// The URL path of [`Self::validate`].
    const VALIDATE_PATH: &str;

    /// The object as it should be stored, or `None` to leave it as it is.
    fn mutate(&self, request: &Request) -> impl Future<Output = Result<Option<Value>, Refusal>> + Send;

    /// Allows or refuses the request.
    fn validate(&self, request: &Request) -> impl Future<Output = Result<(), Refusal>> + Send;
}

#[derive(Clone, Copy)]
enum Hook {
    Mutate,
    Validate,
}

struct Shared<A> {
    admission: A,
    requests: Semaphore,
}

pub(super) fn router<A: Admission>(admission: A) -> Router {
    let route =
        |hook| post(move |State(shared): State<Arc<Shared<A>>>, body: Body| answer(shared, hook, body));
    Router::new()
        .route(A::MUTATE_PATH, route(Hook::Mutate))
        .route(A::VALIDATE_PATH, route(Hook::Validate))
        .route_layer(from_fn(observe_request))
        .with_state(Arc::new(Shared { admission, requests: Semaphore::new(MAX_REQUESTS) }))
}

async fn answer<A: Admission>(shared: Arc<Shared<A>>, hook: Hook, body: Body) -> (StatusCode, Json<Value>) {
    let deadline = tokio::time::Instant::now() + DEADLINE;
    let arrival = async { (shared.requests.acquire().await, read(body).await) };
    let (_permit, request) = match tokio::time::timeout_at(deadline, arrival).await {
        Ok((permit, Ok(request))) => (permit, request),
        Ok((_, Err((code, message)))) => return (code, review("", refused(code, &message))),
        Err(_) => {
            let code = StatusCode::REQUEST_TIMEOUT;
            return (code, review("", refused(code, "the request could not be read in time")));
        }
    };
    let decision = async {
        match hook {
            Hook::Mutate => shared.admission.mutate(&request).await,
            Hook::Validate => shared.admission.validate(&request).await.map(|()| None),
        }
    };
    let late = |_| Err(Refusal::Unknown("no decision in time; try again".into()));
    let response = match tokio::time::timeout_at(deadline, decision).await.unwrap_or_else(late) {
        Ok(None) => json!({"allowed": true}),
        Ok(Some(changed)) => {
            let patch = json!(json_patch::diff(&request.object, &changed)).to_string();
            json!({"allowed": true, "patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(patch)})
        }
        Err(Refusal::Invalid(message)) => refused(StatusCode::BAD_REQUEST, &message),
        Err(Refusal::Unknown(message)) => refused(StatusCode::SERVICE_UNAVAILABLE, &message),
    };
    (StatusCode::OK, review(&request.uid, response))
}

async fn read(body: Body) -> Result<Request, (StatusCode, String)> {
    let body = Limited::new(body, MAX_BODY_BYTES).collect().await.map_err(|error| {
        if error.is::<LengthLimitError>() {
            (StatusCode::PAYLOAD_TOO_LARGE, format!("the request is larger than {MAX_BODY_BYTES} bytes"))
        } else {
            (StatusCode::BAD_REQUEST, format!("cannot read the request: {error}"))
        }
    })?;
    let review: Review = serde_json::from_slice(&body.to_bytes()).map_err(|error| {
        (StatusCode::BAD_REQUEST, format!("the request is not an AdmissionReview: {error}"))
    })?;
    Ok(review.request)
}

fn refused(code: StatusCode, message: &str) -> Value {
    tracing::info!(code = code.as_u16(), reason = message, "refused an admission request");
    json!({"allowed": false, "status": {"code": code.as_u16(), "message": message}})
}

fn review(uid: &str, mut response: Value) -> Json<Value> {
    response["uid"] = uid.into();
    Json(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}))
}
