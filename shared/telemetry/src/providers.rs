//! The OpenTelemetry providers, and their export over OTLP.

use std::time::Duration;

use opentelemetry::{KeyValue, global, trace::TracerProvider};
use opentelemetry_otlp::{MetricExporter, SpanExporter};
use opentelemetry_sdk::{
    Resource,
    metrics::SdkMeterProvider,
    trace::{SdkTracer, SdkTracerProvider},
};

use crate::Error;

pub(crate) struct Providers {
    traces: SdkTracerProvider,
    metrics: SdkMeterProvider,
    pub(crate) registry: prometheus::Registry,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Whether the standard variables ask for `signal` (`TRACES`, `METRICS`) to be exported.
fn exported(signal: &str) -> Result<bool, Error> {
    let setting = |name: &str| {
        variable(&format!("OTEL_EXPORTER_OTLP_{signal}_{name}"))
            .or(variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
    };
    let wanted = setting("ENDPOINT").is_some()
        && variable(&format!("OTEL_{signal}_EXPORTER")).is_none_or(|exporter| exporter != "none")
        && variable("OTEL_SDK_DISABLED").is_none_or(|disabled| !disabled.eq_ignore_ascii_case("true"));
    match setting("PROTOCOL") {
        Some(protocol) if wanted && protocol != "http/protobuf" => Err(Error::Export(format!(
            "OTLP is sent as http/protobuf (usually port 4318), not as {protocol}"
        ))),
        _ => Ok(wanted),
    }
}

fn failed(error: impl ToString) -> Error {
    Error::Export(error.to_string())
}

impl Providers {
    /// Spans get ids even with no endpoint, so logs and audit records can always be joined by trace.
    /// Exporters run on their own threads behind bounded queues, so a dead collector delays nothing.
    pub(crate) fn new(service: &str) -> Result<Self, Error> {
        let resource = Resource::builder()
            .with_service_name(variable("OTEL_SERVICE_NAME").unwrap_or_else(|| service.into()))
            .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
            .with_attribute(KeyValue::new("service.instance.id", crate::trace::random_id()))
            .build();

        let mut traces = SdkTracerProvider::builder().with_resource(resource.clone());
        if exported("TRACES")? {
            traces = traces.with_batch_exporter(SpanExporter::builder().with_http().build().map_err(failed)?);
        }

        let registry = prometheus::Registry::new();
        let scrape =
            opentelemetry_prometheus::exporter().with_registry(registry.clone()).scope_info_enabled(false);
        let mut metrics =
            SdkMeterProvider::builder().with_resource(resource).with_reader(scrape.build().map_err(failed)?);
        if exported("METRICS")? {
            metrics = metrics
                .with_periodic_exporter(MetricExporter::builder().with_http().build().map_err(failed)?);
        }
        let metrics = metrics.build();
        global::set_meter_provider(metrics.clone());
        Ok(Self { traces: traces.build(), metrics, registry })
    }

    pub(crate) fn tracer(&self) -> SdkTracer {
        self.traces.tracer("kubebus")
    }

    pub(crate) async fn finish(self) {
        let (done, flushed) = tokio::sync::oneshot::channel();
        // Not `spawn_blocking`: the runtime would wait for that at exit, however dead the collector.
        std::thread::spawn(move || {
            _ = self.traces.shutdown();
            _ = self.metrics.shutdown();
            _ = done.send(());
        });
        _ = tokio::time::timeout(Duration::from_secs(2), flushed).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_metric_stops_at_2000_series_and_loses_no_count() {
        let providers = Providers::new("test").unwrap();
        let counter = crate::metrics::counter("flood", "Names without end");
        (0..5000).for_each(|name| counter.add(1, &[KeyValue::new("name", name)]));
        let page = prometheus::TextEncoder::new().encode_to_string(&providers.registry.gather()).unwrap();
        let series = page.lines().filter(|line| line.starts_with("flood_total{"));
        let counts: Vec<u64> = series.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
        assert_eq!((counts.len(), counts.iter().sum()), (2001, 5000));
        assert!(page.contains(r#"flood_total{otel_metric_overflow="true"} 3000"#));
    }
}
