//! Log lines, readable or JSON, each with the id of its trace.

use std::fmt::{self, Write};

use opentelemetry_appender_tracing::layer::OpenTelemetryTracingBridge;
use serde_json::{Map, Value};
use tracing::{Event, Level, Subscriber, field::Field};
use tracing_subscriber::{
    EnvFilter, Layer,
    filter::filter_fn,
    fmt::{
        FmtContext, FormatEvent, FormatFields,
        format::{Writer, debug_fn},
    },
    layer::SubscriberExt,
    registry::LookupSpan,
};

use crate::{Error, Options, providers::Providers, trace};

/// Libraries log each failed attempt; our checks say the same once, with advice.
const QUIET_LIBRARIES: &str = "async_nats=off,kube_client=off,opentelemetry=error";
/// To export what the exporter's own libraries log would never end.
const EXPORTERS_LIBRARIES: &str = "h2=off,hyper=off,opentelemetry=off,reqwest=off,tonic=off,tower=off";

/// How log lines are printed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    /// For people.
    #[default]
    Text,
    /// One JSON object a line.
    Json,
}

pub(crate) fn install(options: &Options, providers: &Providers) -> Result<(), Error> {
    let filter = |last_word: &str| {
        EnvFilter::builder()
            .parse(format!("{QUIET_LIBRARIES},{},{last_word}", options.log))
            .map_err(|error| Error::Filter(options.log.clone(), error.to_string()))
    };
    let exported = match &providers.logs {
        Some(logs) => Some(OpenTelemetryTracingBridge::new(logs).with_filter(filter(EXPORTERS_LIBRARIES)?)),
        None => None,
    };
    // No line shows a span's fields, so they are not formatted.
    let lines = tracing_subscriber::fmt::layer().fmt_fields(debug_fn(|_, _, _| Ok(())));
    let lines = lines.event_format(options.log_format).with_writer(std::io::stderr);
    let spans = tracing_opentelemetry::layer()
        .with_tracer(providers.tracer())
        .with_location(false)
        .with_threads(false)
        .with_tracked_inactivity(false)
        .with_filter(
            filter_fn(|site| site.is_span() && *site.level() <= Level::INFO).with_max_level_hint(Level::INFO),
        );
    // An embedding program that has its own subscriber keeps it.
    _ = tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(spans).with(exported).with(lines.with_filter(filter("")?)),
    );
    Ok(())
}

impl<S, N> FormatEvent<S, N> for LogFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, _: &FmtContext<'_, S, N>, mut out: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let mut fields = Map::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let text = format!("{value:?}");
            // A `&str` field arrives quoted.
            let text = serde_json::from_str::<String>(&text).unwrap_or(text);
            fields.insert(field.name().into(), text.into());
        });
        if let Some(id) = trace::current_id() {
            fields.insert("trace_id".into(), id.into());
        }
        let time = format!("{:.3}", jiff::Timestamp::now());
        let level = event.metadata().level();
        match self {
            Self::Json => {
                fields.insert("time".into(), time.into());
                fields.insert("level".into(), level.as_str().into());
                fields.insert("target".into(), event.metadata().target().into());
                writeln!(out, "{}", Value::Object(fields))
            }
            Self::Text => writeln!(out, "{time} {level:5} {}", readable(fields)),
        }
    }
}

/// The message and then the other fields, on one line and with no control character.
fn readable(mut fields: Map<String, Value>) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let mut line = fields.remove("message").as_ref().map(text).unwrap_or_default();
    for (name, value) in &fields {
        _ = write!(line, " {name}={}", text(value));
    }
    line.chars().fold(String::new(), |mut clean, c| {
        if c.is_control() {
            clean.extend(c.escape_default())
        } else {
            clean.push(c)
        }
        clean
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_from_objects_cannot_forge_a_line_or_drive_the_terminal() {
        let fields = Map::from_iter([("message".into(), "a\nb".into()), ("key".into(), "\u{1b}[2J".into())]);
        assert_eq!(readable(fields), "a\\nb key=\\u{1b}[2J");
    }
}
