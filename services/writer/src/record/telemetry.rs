//! The span and the metrics of an intent.

use std::time::Duration;

use async_nats::Message;
use kubebus_bus::header;
use kubebus_protocol::{Done, Intent, Name, Refusal, header::TRACEPARENT};
use kubebus_telemetry::{
    conventions,
    metrics::{self, KeyValue},
    trace,
};
use tracing::Span;

use crate::classify::is_heartbeat;

metrics::declare! {
    INTENTS = counter("kubebus.intents", "Intents answered, by worker, verb and outcome");
    DURATION = duration("kubebus.intent.duration", "From receiving an intent to answering it");
    DROPPED = counter("kubebus.intents.dropped",
        "Intents that were unreadable, part of a flood, from a worker not served, or not answerable");
}

/// Counts messages that never became an intent.
pub(crate) fn dropped(count: u64, reason: &'static str) {
    DROPPED.add(count, &[KeyValue::new("reason", reason)]);
}

pub(crate) fn span(message: &Message, worker: &Name, intent: &Intent) -> Span {
    let parent = header(message.headers.as_ref(), TRACEPARENT);
    if is_heartbeat(intent) && parent.is_some_and(trace::is_unsampled) {
        return Span::none();
    }
    let span = tracing::info_span!(
        parent: None,
        "write",
        otel.name = format!("process {}", message.subject),
        otel.kind = "consumer",
        otel.status_code = tracing::field::Empty,
        error.type = tracing::field::Empty,
        messaging.system = "nats",
        messaging.destination.name = message.subject.as_str(),
        messaging.operation.name = "process",
        messaging.operation.type = "process",
        kubebus.worker = worker.as_str(),
        kubebus.verb = intent.verb.as_str(),
    );
    match parent {
        Some(parent) => trace::continue_from(&span, parent),
        None if is_heartbeat(intent) => trace::sample_as_heartbeat(&span),
        None => {}
    }
    span
}

pub(super) fn answered(worker: &Name, intent: &Intent, outcome: &Result<Done, Refusal>, took: Duration) {
    let verb = match intent.verb {
        _ if is_heartbeat(intent) => "heartbeat",
        _ if intent.dry_run => "dry-run",
        verb => verb.as_str(),
    };
    let result = outcome.as_ref().map_or_else(|refusal| refusal.code.as_str(), |_| "ok");
    let labels = [
        KeyValue::new("worker", worker.to_string()),
        KeyValue::new("verb", verb),
        KeyValue::new("outcome", result),
    ];
    INTENTS.add(1, &labels);
    DURATION.record(took.as_secs_f64(), &labels[..2]);
    if outcome.is_err() {
        conventions::failed(&Span::current(), result);
    }
    tracing::debug!(%worker, outcome = result, "{verb} of {}", intent.target);
}
