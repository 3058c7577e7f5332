//! The OpenTelemetry providers.

use std::time::Duration;

use opentelemetry::{KeyValue, global, trace::TracerProvider};
use opentelemetry_sdk::{
    Resource,
    logs::SdkLoggerProvider,
    metrics::SdkMeterProvider,
    resource::{EnvResourceDetector, TelemetryResourceDetector},
    trace::{SdkTracer, SdkTracerProvider},
};

use crate::{
    Error,
    export::{Exporters, variable},
};

pub(crate) struct Providers {
    traces: SdkTracerProvider,
    metrics: SdkMeterProvider,
    /// There is one only if logs are exported.
    pub(crate) logs: Option<SdkLoggerProvider>,
    pub(crate) registry: prometheus::Registry,
}

/// Each step overrides those before it, so the user's variables have the last word.
fn resource(service: &str) -> Resource {
    Resource::builder_empty()
        .with_service_name(service.to_owned())
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .with_attribute(KeyValue::new("service.instance.id", crate::trace::random_id()))
        .with_detector(Box::new(TelemetryResourceDetector))
        .with_detector(Box::new(EnvResourceDetector::new()))
        .with_attributes(variable("OTEL_SERVICE_NAME").map(|name| KeyValue::new("service.name", name)))
        .build()
}

impl Providers {
    /// Spans get ids even with no endpoint, so logs and audit records can always be joined by trace.
    /// Exporters run on their own threads behind bounded queues, so a dead collector delays nothing.
    pub(crate) fn new(service: &str, exporters: &mut Exporters) -> Result<Self, Error> {
        let resource = resource(service);
        let mut traces = SdkTracerProvider::builder().with_resource(resource.clone());
        if let Some(exporter) = exporters.spans() {
            traces = traces.with_batch_exporter(exporter);
        }
        let logs = exporters.logs().map(|exporter| {
            SdkLoggerProvider::builder().with_resource(resource.clone()).with_batch_exporter(exporter).build()
        });

        let registry = prometheus::Registry::new();
        let scrape =
            opentelemetry_prometheus::exporter().with_registry(registry.clone()).scope_info_enabled(false);
        let scrape = scrape.build().map_err(|error| Error::Export(error.to_string()))?;
        let mut metrics = SdkMeterProvider::builder().with_resource(resource).with_reader(scrape);
        if let Some(exporter) = exporters.metrics() {
            metrics = metrics.with_periodic_exporter(exporter);
        }
        let metrics = metrics.build();
        global::set_meter_provider(metrics.clone());
        Ok(Self { traces: traces.build(), metrics, logs, registry })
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
            _ = self.logs.map(|logs| logs.shutdown());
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
        let providers = Providers::new("test", &mut Exporters::default()).unwrap();
        let counter = crate::metrics::counter("flood", "Names without end");
        (0..5000).for_each(|name| counter.add(1, &[KeyValue::new("name", name)]));
        let page = prometheus::TextEncoder::new().encode_to_string(&providers.registry.gather()).unwrap();
        let series = page.lines().filter(|line| line.starts_with("flood_total{"));
        let counts: Vec<u64> = series.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
        assert_eq!((counts.len(), counts.iter().sum()), (2001, 5000));
        assert!(page.contains(r#"flood_total{otel_metric_overflow="true"} 3000"#));
    }
}
