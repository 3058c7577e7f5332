//! What every kubebus process has: logs, traces, metrics, health endpoints and graceful shutdown.
//!
//! Call [`Telemetry::start`] first in `main`, and [`Telemetry::finish`] last.

mod child;
pub mod conventions;
mod export;
mod health;
mod http;
mod log;
pub mod metrics;
mod providers;
mod task;
pub mod trace;

use std::net::SocketAddr;

pub use child::die_with_parent;
pub use health::{Check, Health};
pub use http::listen;
pub use log::LogFormat;
pub use task::Task;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// The flags of logging and of the HTTP endpoints.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Telemetry")]
#[group(id = "telemetry")]
#[non_exhaustive]
pub struct Options {
    /// Serve /healthz, /readyz and /metrics here, such as 127.0.0.1:8080, or `[::]:8080` for every address [default: not served]
    #[arg(long, env = "KUBEBUS_HTTP_ADDR", value_name = "ADDR")]
    pub http_addr: Option<SocketAddr>,
    /// How to print logs, which go to standard error
    #[arg(long, env = "KUBEBUS_LOG_FORMAT", value_enum, default_value_t)]
    pub log_format: LogFormat,
    /// What to log: a level, or directives such as info,kubebus_writer=debug
    #[arg(long, env = "KUBEBUS_LOG", default_value = "info", value_name = "FILTER")]
    pub log: String,
}

/// A failure to start telemetry.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// `--log` cannot be parsed.
    #[error("invalid --log filter {0:?}: {1}")]
    Filter(String, String),
    /// `--http-addr` cannot be bound.
    #[error("cannot listen on {0}: {1}; choose another --http-addr")]
    Listen(SocketAddr, std::io::Error),
    /// An exporter cannot be built.
    #[error("cannot set up telemetry export: {0}; check the OTEL_* variables")]
    Export(String),
    /// Signals cannot be caught.
    #[error("cannot catch signals: {0}")]
    Signals(std::io::Error),
}

/// The running telemetry of a process.
pub struct Telemetry {
    providers: providers::Providers,
    health: Health,
}

impl Telemetry {
    /// Installs the global logger, tracer and meter, and serves the HTTP endpoints if asked to.
    pub async fn start(service: &str, options: &Options) -> Result<Self, Error> {
        install_crypto_provider();
        let mut exporters = export::Exporters::default();
        let providers = providers::Providers::new(service, &mut exporters)?;
        log::install(options, &providers)?;
        exporters.report();
        let health = Health::default();
        if let Some(address) = options.http_addr {
            http::serve(address, health.clone(), providers.registry.clone()).await?;
        }
        Ok(Self { providers, health })
    }

    /// The checks behind `/readyz`.
    pub fn health(&self) -> &Health {
        &self.health
    }

    /// Exports what is buffered, waiting at most two seconds for a collector.
    pub async fn finish(self) {
        self.providers.finish().await;
    }
}

/// Makes `ring` the process's TLS provider, unless one is installed. Libraries panic where none is.
pub fn install_crypto_provider() {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but needs no C++ or CMake to build")]
    let provider = rustls::crypto::ring::default_provider();
    _ = provider.install_default();
}

/// A token that the first SIGTERM or SIGINT cancels. The second ends the process at once.
pub fn shutdown_on_signal() -> Result<CancellationToken, Error> {
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::Signals)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::Signals)?;
    let token = CancellationToken::new();
    let shutdown = token.clone();
    Task::spawn("signals", async move {
        loop {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            if shutdown.is_cancelled() {
                std::process::exit(130);
            }
            tracing::info!("shutting down");
            shutdown.cancel();
        }
    })
    .detach();
    Ok(token)
}
