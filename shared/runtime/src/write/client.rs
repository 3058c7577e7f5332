//! The writer's client.

use std::sync::Arc;

use kubebus_bus::Bus;
use kubebus_protocol::{Code, Done, Intent, Refusal, Request, Target, Verb, refusal};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{exchange::exchange, shadow};
use crate::model::Object;

/// Sends intents under a connection's identity, with no claim. In a pass, use the
/// [`Context`](crate::Context), which adds the key's claim and cause.
#[derive(Clone)]
pub struct Writer {
    pub(crate) bus: Bus,
    pub(crate) version: Arc<str>,
}

impl Writer {
    /// A client that names `version` in audit records.
    pub fn new(bus: Bus, version: &str) -> Self {
        Self { bus, version: version.into() }
    }

    /// Sends an intent or a whole request, and waits for its outcome until its deadline. A shadow's write
    /// is only a dry run.
    pub async fn send(&self, request: impl Into<Request>) -> Result<Done, Refusal> {
        self.deliver(&mut request.into()).await
    }

    pub(crate) async fn deliver(&self, request: &mut Request) -> Result<Done, Refusal> {
        request.version = self.version.to_string();
        request.knows_field_conflict = request.intent.verb == Verb::Apply;
        match self.bus.is_shadow() {
            true => Box::pin(shadow::send(&self.bus, request.clone())).await,
            false => exchange(&self.bus, request).await,
        }
    }

    /// Reads an object from the API server. A kind that is not served is a refusal, not an absence.
    pub async fn get<T: DeserializeOwned>(&self, target: Target) -> Result<Option<Object<T>>, Refusal> {
        self.get_json(target).await?.as_ref().map(decode).transpose()
    }

    pub(crate) async fn get_json(&self, target: Target) -> Result<Option<Value>, Refusal> {
        found(self.send(Intent::get(target)).await)
    }
}

/// The object in the outcome of a get.
pub(crate) fn found(outcome: Result<Done, Refusal>) -> Result<Option<Value>, Refusal> {
    match outcome {
        Ok(done) => done
            .object
            .map(Some)
            .ok_or_else(|| Refusal::new(Code::Unavailable, "the answer lacks the object")),
        Err(refusal) if refusal.code == Code::NotFound => Ok(None),
        Err(refusal) => Err(refusal),
    }
}

pub(crate) fn decode<T: DeserializeOwned>(object: &Value) -> Result<Object<T>, Refusal> {
    Object::from_json(object)
        .map_err(|error| refusal!(Invalid, "cannot read {}: {error}", Target::of(object)))
}
