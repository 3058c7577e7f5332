//! An exporter whose failures are counted and logged, and which takes up renewed certificates.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use opentelemetry_sdk::{
    Resource,
    error::{OTelSdkError, OTelSdkResult},
    logs::{LogBatch, LogExporter},
    metrics::{Temporality, data::ResourceMetrics, exporter::PushMetricExporter},
    trace::{SpanData, SpanExporter},
};
use parking_lot::Mutex;

use super::transport::{Failure, Transport};
use crate::metrics::{self, KeyValue};

metrics::declare! { FAILURES = counter("kubebus.otlp.failures", "Batches of telemetry that did not reach the collector"); }

pub(super) fn count(signal: &'static str, failures: u64) {
    FAILURES.add(failures, &[KeyValue::new("signal", signal)]);
}

pub(super) type Build<E> = fn(&Transport) -> Result<E, Failure>;

#[derive(Debug)]
pub(crate) struct Watched<E> {
    signal: &'static str,
    transport: Transport,
    build: Build<E>,
    resource: Resource,
    current: Mutex<Arc<E>>,
    is_failing: AtomicBool,
}

impl<E> Watched<E> {
    pub(super) fn new(signal: &'static str, transport: Transport, build: Build<E>) -> Result<Self, Failure> {
        let current = Mutex::new(Arc::new(build(&transport)?));
        let resource = Resource::builder_empty().build();
        Ok(Self { signal, transport, build, resource, current, is_failing: AtomicBool::new(false) })
    }

    fn current(&self) -> Arc<E> {
        self.current.lock().clone()
    }

    /// Logs the first failure of a run. After a failure the certificates are read again, for the next batch.
    fn note(&self, outcome: OTelSdkResult, set_resource: fn(&mut E, &Resource)) -> OTelSdkResult {
        let signal = self.signal;
        let was_failing = self.is_failing.swap(outcome.is_err(), Ordering::Relaxed);
        let Err(error) = &outcome else {
            if was_failing {
                tracing::info!("{signal} are exported again");
            }
            return outcome;
        };
        count(signal, 1);
        if !was_failing {
            let cause = self.transport.cause.lock().clone().unwrap_or_else(|| match error {
                OTelSdkError::InternalFailure(cause) => cause.clone(),
                error => error.to_string(),
            });
            tracing::warn!(
                "cannot export {signal}: {cause}; check the collector and the OTEL_EXPORTER_OTLP_* variables"
            );
        }
        if self.transport.has_files()
            && let Ok(mut renewed) = (self.build)(&self.transport)
        {
            set_resource(&mut renewed, &self.resource);
            *self.current.lock() = Arc::new(renewed);
        }
        outcome
    }

    fn keep_resource(&mut self, resource: &Resource, set_resource: fn(&mut E, &Resource)) {
        self.resource = resource.clone();
        if let Some(exporter) = Arc::get_mut(self.current.get_mut()) {
            set_resource(exporter, resource);
        }
    }
}

impl<E: SpanExporter> SpanExporter for Watched<E> {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.note(self.current().export(batch).await, E::set_resource)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.keep_resource(resource, E::set_resource);
    }
}

impl<E: LogExporter> LogExporter for Watched<E> {
    async fn export(&self, batch: LogBatch<'_>) -> OTelSdkResult {
        self.note(self.current().export(batch).await, E::set_resource)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.keep_resource(resource, E::set_resource);
    }
}

impl<E: PushMetricExporter> PushMetricExporter for Watched<E> {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        self.note(self.current().export(metrics).await, |_, _| {})
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.current().force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.current().shutdown_with_timeout(timeout)
    }

    fn temporality(&self) -> Temporality {
        self.current().temporality()
    }
}
