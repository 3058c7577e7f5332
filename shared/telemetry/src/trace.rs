//! Carries a trace across the bus as a W3C `traceparent`.

use opentelemetry::{
    Context,
    trace::{SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId, TraceState},
};
use opentelemetry_sdk::trace::{IdGenerator, RandomIdGenerator};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// One in this many heartbeats is exported as a trace.
const HEARTBEAT_SAMPLING: u32 = 100;

/// The `traceparent` that continues `span`, if it is part of a trace.
pub fn parent_of(span: &Span) -> Option<String> {
    let context = span.context();
    let span = context.span();
    let ids = span.span_context();
    ids.is_valid()
        .then(|| format!("00-{}-{}-{:02x}", ids.trace_id(), ids.span_id(), ids.trace_flags().to_u8()))
}

/// Makes a span that has not been entered continue a trace. A malformed `traceparent` is ignored.
pub fn continue_from(span: &Span, traceparent: &str) {
    if let Some(parent) = parse(traceparent) {
        _ = span.set_parent(Context::new().with_remote_span_context(parent));
    }
}

/// Records on `span` that another trace led to it too.
pub fn link(span: &Span, traceparent: &str) {
    if let Some(other) = parse(traceparent) {
        span.add_link(other);
    }
}

/// Makes a span that has not been entered continue one of several traces, and links it to the others.
/// The first that is exported is preferred, so that a change is not lost by merging with a heartbeat.
pub fn continue_from_any(span: &Span, traceparents: &[&str]) {
    let exported = traceparents.iter().find(|parent| parse(parent).is_some_and(|parent| parent.is_sampled()));
    let Some(parent) = exported.or(traceparents.first()) else { return };
    continue_from(span, parent);
    traceparents.iter().filter(|other| *other != parent).for_each(|other| link(span, other));
}

/// Makes a span that has not been entered begin a trace that is exported only one time in a hundred.
pub fn sample_as_heartbeat(span: &Span) {
    if fastrand::u32(..HEARTBEAT_SAMPLING) != 0 {
        continue_from(span, &unsampled());
    }
}

/// Whether a `traceparent` belongs to a trace that is not exported. A heartbeat in one needs no span.
pub fn is_unsampled(traceparent: &str) -> bool {
    traceparent.ends_with("-00")
}

/// A `traceparent` for a new trace that has an id but is not exported, for work as frequent as heartbeats.
pub fn unsampled() -> String {
    let ids = RandomIdGenerator::default();
    format!("00-{}-{}-00", ids.new_trace_id(), ids.new_span_id())
}

/// The id of the trace that the running code is part of.
pub fn current_id() -> Option<String> {
    Context::map_current(|context| {
        let span = context.span();
        span.span_context().is_valid().then(|| span.span_context().trace_id().to_string())
    })
}

pub(crate) fn random_id() -> String {
    RandomIdGenerator::default().new_span_id().to_string()
}

fn parse(traceparent: &str) -> Option<SpanContext> {
    let mut parts = traceparent.split('-').skip(1);
    let trace = TraceId::from_hex(parts.next()?).ok()?;
    let span = SpanId::from_hex(parts.next()?).ok()?;
    let flags = TraceFlags::new(u8::from_str_radix(parts.next()?, 16).ok()?);
    Some(SpanContext::new(trace, span, flags, true, TraceState::NONE)).filter(SpanContext::is_valid)
}

#[cfg(test)]
mod tests {
    use opentelemetry::trace::TracerProvider;
    use tracing_subscriber::layer::SubscriberExt;

    use super::*;

    /// The `traceparent` of a span that `begin` has placed.
    fn placed(begin: impl FnOnce(&Span)) -> SpanContext {
        let tracer = opentelemetry_sdk::trace::SdkTracerProvider::builder().build().tracer("test");
        let subscriber =
            tracing_subscriber::registry().with(tracing_opentelemetry::layer().with_tracer(tracer));
        tracing::subscriber::with_default(subscriber, || {
            let span = tracing::info_span!("pass");
            begin(&span);
            parse(&parent_of(&span).unwrap()).unwrap()
        })
    }

    #[test]
    fn a_change_that_is_merged_with_a_heartbeat_keeps_its_trace() {
        let change = "00-0000000000000000000000000000002a-0000000000000007-01";
        let span = placed(|span| continue_from_any(span, &[&unsampled(), change]));
        assert_eq!((span.trace_id(), span.is_sampled()), (TraceId::from(42), true));
        assert!(!placed(|span| continue_from_any(span, &[&unsampled()])).is_sampled());
    }

    #[test]
    fn about_one_heartbeat_in_a_hundred_is_exported() {
        fastrand::seed(1);
        let exported = (0..2000).filter(|_| placed(sample_as_heartbeat).is_sampled()).count();
        assert!((8..=40).contains(&exported), "{exported}");
    }

    #[test]
    fn only_a_well_formed_traceparent_is_continued() {
        let parent = parse("00-0000000000000000000000000000002a-0000000000000007-01").unwrap();
        assert!(parent.is_sampled());
        assert_eq!(parent.trace_id(), TraceId::from(42));
        assert!(!parse(&unsampled()).unwrap().is_sampled());
        for bad in ["", "00", "00-x-y-01", "00-0-0-01"] {
            assert!(parse(bad).is_none(), "{bad}");
        }
    }
}
