//! The receiving end of OTLP over HTTP, which can be made to stop answering.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use axum::{Router, extract::DefaultBodyLimit, routing::post};
use bytes::Bytes;
use kubebus_sandbox::Port;
use opentelemetry_proto::tonic::{
    collector::{metrics::v1::ExportMetricsServiceRequest, trace::v1::ExportTraceServiceRequest},
    common::v1::{KeyValue, any_value::Value},
    resource::v1::Resource,
    trace::v1::Span,
};
use parking_lot::{Mutex, MutexGuard};
use prost::Message;
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Debug)]
pub struct Exported {
    pub service: String,
    pub span: Span,
    pub attributes: BTreeMap<String, String>,
}

impl Exported {
    pub fn has(&self, attribute: &str, value: &str) -> bool {
        self.attributes.get(attribute).is_some_and(|found| found == value)
    }
}

#[derive(Default)]
pub struct Received {
    pub spans: Vec<Exported>,
    /// The services that have exported metrics.
    pub measured: BTreeSet<String>,
    /// While set, a request is read and never answered.
    pub dead: bool,
    /// The services that wait for an answer about spans.
    pub stuck: BTreeSet<String>,
}

pub struct Collector {
    port: Port,
    received: Arc<Mutex<Received>>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

pub fn texts(attributes: &[KeyValue]) -> BTreeMap<String, String> {
    let text = |attribute: &KeyValue| match attribute.value.as_ref()?.value.as_ref()? {
        Value::StringValue(text) => Some(text.clone()),
        Value::IntValue(number) => Some(number.to_string()),
        _ => None,
    };
    attributes.iter().filter_map(|attribute| Some((attribute.key.clone(), text(attribute)?))).collect()
}

fn service(resource: Option<Resource>) -> String {
    texts(&resource.unwrap().attributes)["service.name"].clone()
}

impl Received {
    fn take_spans(&mut self, body: Bytes) {
        for batch in ExportTraceServiceRequest::decode(body).unwrap().resource_spans {
            let service = service(batch.resource);
            self.stuck.extend(self.dead.then(|| service.clone()));
            for span in batch.scope_spans.into_iter().flat_map(|scope| scope.spans) {
                self.spans.push(Exported {
                    service: service.clone(),
                    attributes: texts(&span.attributes),
                    span,
                });
            }
        }
    }

    fn take_metrics(&mut self, body: Bytes) {
        let batches = ExportMetricsServiceRequest::decode(body).unwrap().resource_metrics;
        self.measured.extend(batches.into_iter().map(|batch| service(batch.resource)));
    }
}

impl Collector {
    pub async fn start() -> Self {
        let port = Port::reserve();
        let received = Arc::new(Mutex::new(Received::default()));
        let route = |take: fn(&mut Received, Bytes)| {
            let received = received.clone();
            post(move |body: Bytes| async move {
                take(&mut received.lock(), body);
                if received.lock().dead {
                    std::future::pending::<()>().await;
                }
            })
        };
        let routes = Router::new()
            .route("/v1/traces", route(Received::take_spans))
            .route("/v1/metrics", route(Received::take_metrics))
            .layer(DefaultBodyLimit::disable());
        let listener = tokio::net::TcpListener::bind(port.address()).await.unwrap();
        let server = tokio::spawn(axum::serve(listener, routes).into_future());
        Self { port, received, _server: AbortOnDropHandle::new(server) }
    }

    /// The value for `OTEL_EXPORTER_OTLP_ENDPOINT`.
    pub fn endpoint(&self) -> String {
        format!("http://{}", self.port)
    }

    pub fn received(&self) -> MutexGuard<'_, Received> {
        self.received.lock()
    }
}

/// Each span from `last` up to its trace's root, root first. Gives `None` while one is missing.
pub fn ancestry(spans: &[Exported], last: &Exported) -> Option<Vec<Exported>> {
    let mut chain = vec![last.clone()];
    while !chain[0].span.parent_span_id.is_empty() {
        let child = &chain[0].span;
        let parent = spans
            .iter()
            .find(|it| it.span.span_id == child.parent_span_id && it.span.trace_id == child.trace_id);
        chain.insert(0, parent?.clone());
    }
    Some(chain)
}
