//! Instruments, served on `/metrics` and exported over OTLP.
//!
//! Create them after [`Telemetry::start`](crate::Telemetry::start); [`declare!`] does. Dots in a name
//! become underscores for Prometheus, a counter gains `_total` and a duration `_seconds`.

pub use opentelemetry::{
    KeyValue,
    metrics::{Counter, Gauge, Histogram, UpDownCounter},
};
use opentelemetry::{global, metrics::Meter};

const SECONDS: [f64; 14] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0];

fn meter() -> Meter {
    global::meter("kubebus")
}

/// A count that only grows.
pub fn counter(name: &'static str, description: &'static str) -> Counter<u64> {
    meter().u64_counter(name).with_description(description).build()
}

/// A value that is set.
pub fn gauge(name: &'static str, description: &'static str) -> Gauge<i64> {
    meter().i64_gauge(name).with_description(description).build()
}

/// A value that is added to and taken from.
pub fn level(name: &'static str, description: &'static str) -> UpDownCounter<i64> {
    meter().i64_up_down_counter(name).with_description(description).build()
}

/// A distribution of durations in seconds, from 1 ms to 30 s.
pub fn duration(name: &'static str, description: &'static str) -> Histogram<f64> {
    meter()
        .f64_histogram(name)
        .with_description(description)
        .with_unit("s")
        .with_boundaries(SECONDS.into())
        .build()
}

/// Declares instruments as statics that are made at their first use: `declare! { SENT = counter("sent", "Why"); }`.
#[macro_export]
#[doc(hidden)]
macro_rules! declare_metrics {
    (@counter) => { $crate::metrics::Counter<u64> };
    (@gauge) => { $crate::metrics::Gauge<i64> };
    (@level) => { $crate::metrics::UpDownCounter<i64> };
    (@duration) => { $crate::metrics::Histogram<f64> };
    ($($vis:vis $static:ident = $kind:ident($name:literal, $description:literal);)+) => {$(
        $vis static $static: std::sync::LazyLock<$crate::declare_metrics!(@$kind)> =
            std::sync::LazyLock::new(|| $crate::metrics::$kind($name, $description));
    )+};
}
#[doc(inline)]
pub use declare_metrics as declare;
