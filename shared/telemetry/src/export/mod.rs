//! Export over OTLP, as the standard `OTEL_*` variables ask. No setting and no collector can stop the process.

mod settings;
mod transport;
mod watched;

use opentelemetry_otlp::{LogExporter, MetricExporter, SpanExporter};

pub(crate) use self::settings::variable;
use self::{
    settings::Settings,
    transport::Transport,
    watched::{Build, Watched},
};

/// Makes the exporters that the variables ask for.
#[derive(Default)]
pub(crate) struct Exporters {
    /// What is wrong with the variables, to be logged once there is a log.
    warnings: Vec<String>,
    /// The signals that were asked for, and whether each one's exporter could be made.
    signals: Vec<(&'static str, bool)>,
}

/// The three builders share no trait that chooses the protocol.
macro_rules! build {
    ($exporter:ty) => {
        |transport: &Transport| {
            let builder = <$exporter>::builder();
            Ok(match transport.is_grpc() {
                true => transport.in_runtime(|| Ok(transport.grpc(builder.with_tonic())?.build()?))?,
                false => transport.http(builder.with_http())?.build()?,
            })
        }
    };
}

impl Exporters {
    pub fn spans(&mut self) -> Option<Watched<SpanExporter>> {
        self.make("traces", build!(SpanExporter))
    }

    pub fn metrics(&mut self) -> Option<Watched<MetricExporter>> {
        self.make("metrics", build!(MetricExporter))
    }

    pub fn logs(&mut self) -> Option<Watched<LogExporter>> {
        self.make("logs", build!(LogExporter))
    }

    fn make<E>(&mut self, signal: &'static str, build: Build<E>) -> Option<Watched<E>> {
        let settings = Settings::read(signal, variable, &mut self.warnings)?;
        let made = Watched::new(signal, Transport::new(settings), build);
        self.signals.push((signal, made.is_ok()));
        let warning = |error| format!("{signal} are not exported: {error}; check the OTEL_* variables");
        made.map_err(|error| self.warnings.push(warning(error))).ok()
    }

    /// Logs the warnings, and starts the count of failures. Call it once there is a log and a meter.
    pub fn report(mut self) {
        self.warnings.dedup();
        self.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        self.signals.iter().for_each(|(signal, is_made)| watched::count(signal, (!is_made).into()));
    }
}
