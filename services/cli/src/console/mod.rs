//! `kubebus console`: read-only pages over what `status`, `doctor`, `keys`, `audit` and `why` print.
//!
//! [`observer`] keeps reading the bus, and the [`pages`] are rendered from what it last saw. The script in a page
//! only fetches that page again.

mod observer;
mod pages;
mod recent;
mod server;
mod trends;

use std::{net::SocketAddr, sync::Arc};

use kubebus_bus::Host;

use self::observer::Observer;
use crate::Error;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Console")]
#[group(id = "console")]
pub struct Options {
    /// Where to listen. There is no login, so whoever can reach it sees every write
    #[arg(long, env = "KUBEBUS_CONSOLE_ADDR", default_value = "127.0.0.1:8090", value_name = "ADDR")]
    addr: SocketAddr,
    /// Host names under which it may be opened, besides localhost and its own address
    #[arg(long, env = "KUBEBUS_CONSOLE_ALLOW_HOST", value_delimiter = ',', value_name = "NAMES")]
    allow_host: Vec<String>,
    /// A trace viewer: Jaeger's address, or any URL with {id} where a trace's id goes
    #[arg(long, env = "KUBEBUS_CONSOLE_TRACE_URL", value_parser = trace_url, value_name = "URL")]
    trace_url: Option<String>,
}

fn trace_url(text: &str) -> Result<String, &'static str> {
    match text.split_once("://") {
        Some(("http" | "https", _)) if text.contains("{id}") => Ok(text.into()),
        Some(("http" | "https", _)) => Ok(format!("{}/trace/{{id}}", text.trim_end_matches('/'))),
        _ => Err("expected a URL such as http://localhost:16686"),
    }
}

/// What every page is rendered from.
struct Console {
    options: Options,
    cluster: String,
    observer: Observer,
}

/// It is ready as soon as it listens, since saying that NATS is away is part of its job.
pub async fn run(host: Host, options: Options) -> Result<(), Error> {
    let listening = host.health.check("console");
    let listener = kubebus_telemetry::listen(options.addr).await;
    let listener = listener
        .map_err(|error| format!("cannot listen on {}: {error}; choose another --addr", options.addr))?;
    tracing::info!("the console is at http://{}", listener.local_addr()?);
    if !options.addr.ip().is_loopback() {
        tracing::warn!("the console has no login, and listens beyond loopback");
    }
    let console =
        Arc::new(Console { options, cluster: host.bus.cluster.to_string(), observer: Observer::default() });
    listening.pass();
    tokio::select! {
        served = axum::serve(listener, server::routes(console.clone())) => Ok(served?),
        error = console.observer.run(&host.bus) => Err(error.into()),
        () = host.shutdown.cancelled() => Ok(()),
    }
}
