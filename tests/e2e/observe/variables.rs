//! The standard `OTEL_*` variables.

use std::{collections::BTreeMap, fs, sync::Arc};

use axum::{Router, body::Body, response::IntoResponse};
use bytes::Bytes;
use http::{HeaderMap, StatusCode, Uri};
use http_body_util::{BodyExt, Full};
use kubebus_sandbox::{Launch, Port, Sandbox, Service, eventually};
use opentelemetry_proto::tonic::collector::{
    logs::v1::ExportLogsServiceRequest, metrics::v1::ExportMetricsServiceRequest,
    trace::v1::ExportTraceServiceRequest,
};
use parking_lot::Mutex;
use prost::Message;
use tokio_util::task::AbortOnDropHandle;

use super::collector::texts;
use crate::connecting::{pipeline, works};
use crate::harness::{Group, Suite};

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(async || crate::sandbox().start().await, |sb| sb)
            .shared(grpc_carries_traces_metrics_and_logs_over_mutual_tls)
            .shared(given_resource_attributes_are_kept_and_prometheus_turns_pushing_off)
            .shared(a_refusal_is_one_warning_and_a_count)
            .shared(an_untrusted_collector_is_named_and_a_renewed_authority_is_used)
            .shared(no_setting_stops_a_service),
    );
}

/// Keeps each request, over HTTP or gRPC, by the signal that its path names.
struct Receiver {
    port: Port,
    bodies: Arc<Mutex<BTreeMap<&'static str, Vec<Bytes>>>>,
    _task: AbortOnDropHandle<std::io::Result<()>>,
}

impl Receiver {
    async fn start(status: StatusCode) -> Self {
        let bodies = Arc::<Mutex<BTreeMap<_, Vec<_>>>>::default();
        let kept = bodies.clone();
        let receive = async move |uri: Uri, body: Bytes| {
            let signal =
                ["trace", "metrics", "logs"].into_iter().find(|name| uri.path().contains(name)).unwrap();
            // A message of gRPC's has five bytes before it, and its status comes last.
            let is_grpc = uri.path().ends_with("Service/Export");
            kept.lock().entry(signal).or_default().push(body.slice(if is_grpc { 5.. } else { 0.. }));
            if !is_grpc {
                return status.into_response();
            }
            let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
            let answer =
                Full::new(Bytes::from_static(&[0; 5])).with_trailers(std::future::ready(Some(Ok(trailers))));
            ([("content-type", "application/grpc")], Body::new(answer)).into_response()
        };
        let port = Port::reserve();
        let listener = tokio::net::TcpListener::bind(port.address()).await.unwrap();
        let task = tokio::spawn(axum::serve(listener, Router::new().fallback(receive)).into_future());
        Self { port, bodies, _task: AbortOnDropHandle::new(task) }
    }

    /// Waits for a request that contains `text`.
    async fn gets<M: Message + Default>(&self, signal: &str, text: &str) -> M {
        let has_text = |body: &&Bytes| String::from_utf8_lossy(body).contains(text);
        let found = async || self.bodies.lock().get(signal)?.iter().find(has_text).cloned();
        M::decode(eventually(&format!("{signal} with {text:?}"), found).await).unwrap()
    }
}

fn exporting(sb: &Sandbox, name: &str, endpoint: String) -> Launch {
    let launch = pipeline(sb, name).env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint);
    launch.env("OTEL_BSP_SCHEDULE_DELAY", "200").env("OTEL_METRIC_EXPORT_INTERVAL", "500")
}

fn with_certificate(sb: &Sandbox, launch: Launch) -> Launch {
    let own = sb.certificate("exporter");
    launch
        .env("OTEL_EXPORTER_OTLP_CERTIFICATE", sb.ca_file())
        .env("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", own.cert)
        .env("OTEL_EXPORTER_OTLP_CLIENT_KEY", own.key)
}

async fn failures(up: &Service, signal: &str) -> f64 {
    up.metrics().await.sum("kubebus_otlp_failures_total", &[("signal", signal)])
}

async fn grpc_carries_traces_metrics_and_logs_over_mutual_tls(sb: &Sandbox) {
    let receiver = Receiver::start(StatusCode::OK).await;
    let front = sb.tls_front(receiver.port.address(), true).await;
    let up = with_certificate(sb, exporting(sb, "grpc", front.url()));
    let up = up.env("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc").env("OTEL_LOGS_EXPORTER", "otlp").spawn();
    works(sb, &up).await;
    receiver.gets::<ExportTraceServiceRequest>("trace", "lease-renewer").await;
    receiver.gets::<ExportMetricsServiceRequest>("metrics", "kubebus.intents").await;
    receiver.gets::<ExportLogsServiceRequest>("logs", "is live").await;
    assert!(!up.log().contains("cannot export"), "{}", up.log());
}

async fn given_resource_attributes_are_kept_and_prometheus_turns_pushing_off(sb: &Sandbox) {
    let receiver = Receiver::start(StatusCode::OK).await;
    let front = sb.tls_front(receiver.port.address(), true).await;
    let up = with_certificate(sb, exporting(sb, "resource", front.url()))
        .env("OTEL_RESOURCE_ATTRIBUTES", "service.name=mine,service.version=7,service.instance.id=pod-1")
        .env("OTEL_METRICS_EXPORTER", "prometheus")
        .spawn();
    works(sb, &up).await;
    let spans: ExportTraceServiceRequest = receiver.gets("trace", "lease-renewer").await;
    let resource = texts(&spans.resource_spans[0].resource.as_ref().unwrap().attributes);
    assert_eq!(
        ["name", "version", "instance.id"].map(|name| &*resource[&format!("service.{name}")]),
        ["mine", "7", "pod-1"]
    );
    // At exit, whatever is exported at all is sent.
    up.terminate().await;
    assert_eq!(Vec::from_iter(receiver.bodies.lock().keys().copied()), ["trace"]);
}

async fn a_refusal_is_one_warning_and_a_count(sb: &Sandbox) {
    let receiver = Receiver::start(StatusCode::UNAUTHORIZED).await;
    let up = exporting(sb, "refused", format!("http://{}", receiver.port));
    let up = up.env("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip").start().await;
    eventually("three failures", async || failures(&up, "metrics").await >= 3.0).await;
    let log = up.log();
    let warnings = Vec::from_iter(log.lines().filter(|line| line.contains("cannot export metrics")));
    assert!(warnings.len() == 1 && warnings[0].contains("401"), "{log}");
    assert!(!log.contains("ERROR"), "{log}");
}

async fn an_untrusted_collector_is_named_and_a_renewed_authority_is_used(sb: &Sandbox) {
    let receiver = Receiver::start(StatusCode::OK).await;
    let front = sb.tls_front(receiver.port.address(), false).await;
    let authority = sb.certificate("stranger").cert;
    let up =
        exporting(sb, "untrusted", front.url()).env("OTEL_EXPORTER_OTLP_CERTIFICATE", &authority).spawn();
    assert!(up.logged("cannot export metrics").await.contains("certificate"));
    fs::copy(sb.ca_file(), authority).unwrap();
    up.logged("metrics are exported again").await;
    works(sb, &up).await;
    receiver.gets::<ExportTraceServiceRequest>("trace", "service.instance.id").await;
}

async fn no_setting_stops_a_service(sb: &Sandbox) {
    let nobody = Port::reserve();
    for (name, value, warning) in [
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "/no/such/file", "cannot read /no/such/file"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "lzma", "use gzip or none"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "thrift", "OTLP is sent as http/protobuf"),
    ] {
        let writer = sb
            .kubebus(["writer", "--cluster=settings"])
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{nobody}"));
        let writer = writer.env(name, value).start().await;
        assert!(writer.log().contains(warning), "{}", writer.log());
    }
}
