//! The writer's client.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use kubebus_bus::{Bus, Error};
use kubebus_protocol::{
    intent::{Intent, Request, Target},
    reply::{Code, Done, Refusal},
};
use kubebus_telemetry::{conventions, trace};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tracing::{Span, field::Empty};

use crate::{Object, shadow};

/// How long past an intent's deadline the writer's answer is waited for.
const ANSWER_TIME: Duration = Duration::from_millis(500);

/// Sends intents under a connection's identity, with no claim. In a pass, use the
/// [`Context`](crate::Context), which adds the key's claim and cause.
#[derive(Clone)]
pub struct Writer {
    bus: Bus,
    version: Arc<str>,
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
        match self.is_shadow() {
            true => Box::pin(shadow::send(self, self.bus.identity().as_str(), request.clone())).await,
            false => self.exchange(request).await,
        }
    }

    pub(crate) fn is_shadow(&self) -> bool {
        self.bus.is_shadow()
    }

    pub(crate) async fn exchange(&self, request: &mut Request) -> Result<Done, Refusal> {
        request.version = self.version.to_string();
        let (subject, timeout) =
            (self.bus.subjects().write(self.bus.identity()), request.intent.timeout() + ANSWER_TIME);
        let unexported = request.intent.heartbeat.then(|| trace::parent_of(&Span::current())).flatten();
        let unexported = unexported.filter(|parent| trace::is_unsampled(parent));
        let span = if unexported.is_some() { Span::none() } else { span(&subject, &request.intent) };
        let (traceparent, began) = (unexported.or_else(|| trace::parent_of(&span)), Instant::now());
        let outcome =
            self.bus.request(subject.clone(), &*request, traceparent.as_deref(), timeout).await.map_err(
                |error| match error {
                    Error::Refused(refusal) => refusal,
                    Error::NoResponders(_) => Refusal::new(Code::Unavailable, "no writer is running"),
                    Error::Timeout(_) => Refusal::new(Code::Timeout, "the writer did not answer in time"),
                    Error::TooLarge(_) => Refusal::new(Code::TooLarge, error),
                    error => Refusal::new(Code::Unavailable, error),
                },
            );
        let error = outcome.as_ref().err().map(|refusal| refusal.code.as_str());
        error.inspect(|error| conventions::failed(&span, error));
        conventions::sent("send", &subject, 1, began, error);
        outcome
    }

    /// Reads an object from the API server. A kind that is not served is a refusal, not an absence.
    pub async fn get<T: DeserializeOwned>(&self, target: Target) -> Result<Option<Object<T>>, Refusal> {
        self.get_json(target).await?.as_ref().map(decode).transpose()
    }

    pub(crate) async fn get_json(&self, target: Target) -> Result<Option<Value>, Refusal> {
        found(self.send(Intent::get(target)).await)
    }
}

fn span(subject: &str, intent: &Intent) -> Span {
    let span = tracing::info_span!(
        "send",
        otel.name = format!("send {subject}"),
        otel.kind = "producer",
        otel.status_code = Empty,
        error.type = Empty,
        messaging.system = "nats",
        messaging.destination.name = subject,
        messaging.operation.name = "send",
        messaging.operation.type = "send",
        kubebus.verb = intent.verb.as_str(),
        kubebus.kind = intent.target.kind,
        kubebus.namespace = intent.target.namespace,
        kubebus.name = intent.target.name,
    );
    if intent.heartbeat && Span::current().is_none() {
        trace::sample_as_heartbeat(&span);
    }
    span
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
    Object::from_json(object).map_err(|error| {
        Refusal::new(Code::Invalid, format_args!("cannot read {}: {error}", Target::of(object)))
    })
}
