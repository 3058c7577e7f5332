//! Spans and metrics that OpenTelemetry's conventions for messaging and HTTP define.
//!
//! A destination is a feed's id or a worker's write subject. An object's name is never a label.

use std::time::Instant;

use axum::{extract::Request, middleware::Next, response::Response};
use tracing::{Instrument, Span, field::Empty};

use crate::{
    metrics::{self, KeyValue},
    trace,
};

metrics::declare! {
    SENT = counter("messaging.client.sent.messages", "Changes and intents sent");
    CONSUMED = counter("messaging.client.consumed.messages", "Changes and intents received");
    SENDING = duration("messaging.client.operation.duration",
        "From sending a batch or an intent to its answer");
    CALLS = duration("http.client.request.duration", "From calling the API server to its status line");
    REQUESTS = duration("http.server.request.duration", "The time to answer a request");
}

fn messaging(operation: &'static str, kind: &'static str, destination: &str) -> Vec<KeyValue> {
    vec![
        KeyValue::new("messaging.system", "nats"),
        KeyValue::new("messaging.operation.name", operation),
        KeyValue::new("messaging.operation.type", kind),
        KeyValue::new("messaging.destination.name", destination.to_owned()),
    ]
}

/// Counts `messages` that one `operation` sent, and times it. `error` is a word from a fixed set.
pub fn sent(
    operation: &'static str,
    destination: &str,
    messages: usize,
    began: Instant,
    error: Option<&'static str>,
) {
    let mut labels = messaging(operation, "send", destination);
    labels.extend(error.map(|error| KeyValue::new("error.type", error)));
    SENT.add(messages as u64, &labels);
    SENDING.record(began.elapsed().as_secs_f64(), &labels);
}

/// Counts a message that was received.
pub fn consumed(destination: &str) {
    CONSUMED.add(1, &messaging("process", "process", destination));
}

/// Marks a span as failed. It must have the fields `otel.status_code` and `error.type`.
pub fn failed(span: &Span, error: &str) {
    span.record("otel.status_code", "error").record("error.type", error);
}

/// One call of an HTTP client. It is recorded when dropped: as a timeout, unless it was given an outcome.
pub struct HttpCall {
    span: Span,
    labels: Vec<KeyValue>,
    error: Option<String>,
    began: Instant,
}

impl HttpCall {
    /// Begins a call. It gets a span only within another, so that polling starts no traces.
    pub fn begin(method: &str, host: &str, port: u16, url: impl FnOnce() -> String) -> Self {
        let span = if Span::current().is_none() {
            Span::none()
        } else {
            tracing::info_span!(
                "API call",
                otel.name = method,
                otel.kind = "client",
                otel.status_code = Empty,
                error.type = Empty,
                http.request.method = method,
                http.response.status_code = Empty,
                server.address = host,
                server.port = i64::from(port),
                url.full = url(),
            )
        };
        let labels = vec![
            KeyValue::new("http.request.method", method.to_owned()),
            KeyValue::new("server.address", host.to_owned()),
            KeyValue::new("server.port", i64::from(port)),
        ];
        Self { span, labels, error: Some("timeout".into()), began: Instant::now() }
    }

    /// The `traceparent` for the request.
    pub fn traceparent(&self) -> Option<String> {
        trace::parent_of(&self.span)
    }

    /// Ends it with the server's status, or with none if the server could not be reached.
    pub fn end(mut self, status: Option<u16>) {
        self.error = Some("unreachable".into());
        if let Some(status) = status {
            self.span.record("http.response.status_code", i64::from(status));
            self.labels.push(KeyValue::new("http.response.status_code", i64::from(status)));
            self.error = (status >= 400).then(|| status.to_string());
        }
    }
}

impl Drop for HttpCall {
    fn drop(&mut self) {
        if let Some(error) = self.error.take() {
            failed(&self.span, &error);
            self.labels.push(KeyValue::new("error.type", error));
        }
        CALLS.record(self.began.elapsed().as_secs_f64(), &self.labels);
    }
}

/// Traces and times the requests of an HTTPS server: `router.route_layer(from_fn(observe_request))`.
/// The path is a label, so the routes must have no parameters.
pub async fn observe_request(request: Request, next: Next) -> Response {
    let route = request.uri().path().to_owned();
    let known = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
    let method = known.into_iter().find(|known| request.method() == *known).unwrap_or("_OTHER");
    let span = tracing::info_span!(
        parent: None,
        "request",
        otel.name = format!("{method} {route}"),
        otel.kind = "server",
        otel.status_code = Empty,
        error.type = Empty,
        http.request.method = method,
        http.response.status_code = Empty,
        http.route = route,
        url.path = route,
        url.scheme = "https",
    );
    if let Some(parent) = request.headers().get("traceparent").and_then(|value| value.to_str().ok()) {
        trace::continue_from(&span, parent);
    }
    let began = Instant::now();
    let response = next.run(request).instrument(span.clone()).await;
    let status = i64::from(response.status().as_u16());
    span.record("http.response.status_code", status);
    let mut labels = vec![
        KeyValue::new("http.request.method", method),
        KeyValue::new("http.response.status_code", status),
        KeyValue::new("http.route", route),
        KeyValue::new("url.scheme", "https"),
    ];
    if status >= 500 {
        failed(&span, &status.to_string());
        labels.push(KeyValue::new("error.type", status.to_string()));
    }
    REQUESTS.record(began.elapsed().as_secs_f64(), &labels);
    response
}
