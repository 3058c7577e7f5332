//! One request to the writer and its answer, with their telemetry.

use std::time::{Duration, Instant};

use kubebus_bus::{Bus, Error};
use kubebus_protocol::{Code, Done, Intent, Refusal, Request};
use kubebus_telemetry::{conventions, trace};
use tracing::{Span, field::Empty};

/// How long past an intent's deadline the writer's answer is waited for.
const ANSWER_TIME: Duration = Duration::from_millis(500);

pub(super) async fn exchange(bus: &Bus, request: &Request) -> Result<Done, Refusal> {
    let subject = bus.subjects().write(bus.identity());
    let timeout = request.intent.timeout() + ANSWER_TIME;
    // A heartbeat whose trace is not sampled gets no span.
    let unexported = request.intent.heartbeat.then(|| trace::parent_of(&Span::current())).flatten();
    let unexported = unexported.filter(|parent| trace::is_unsampled(parent));
    let span = if unexported.is_some() { Span::none() } else { span(&subject, &request.intent) };
    let traceparent = unexported.or_else(|| trace::parent_of(&span));
    let began = Instant::now();
    let outcome =
        bus.request(subject.clone(), request, traceparent.as_deref(), timeout).await.map_err(refusal);
    let error = outcome.as_ref().err().map(|refusal| refusal.code.as_str());
    error.inspect(|error| conventions::failed(&span, error));
    conventions::sent("send", &subject, 1, began, error);
    outcome
}

fn refusal(error: Error) -> Refusal {
    match error {
        Error::Refused(refusal) => refusal,
        Error::NoResponders(_) => Refusal::new(Code::Unavailable, "no writer is running"),
        Error::Timeout(_) => Refusal::new(Code::Timeout, "the writer did not answer in time"),
        Error::TooLarge(_) => Refusal::new(Code::TooLarge, error),
        error => Refusal::new(Code::Unavailable, error),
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
