//! `kubebus manifests`: publishing static pod directories, and printing what hash-checker finds.

use std::{io::ErrorKind, process::ExitCode};

use kubebus_bus::Bus;
use kubebus_hash_checker::{
    check::{self, Outcome},
    publish,
};

use crate::{
    Error,
    inspect::{count, print::Page},
    services::Service,
};

/// The identity of `check` on the bus.
const IDENTITY: &str = "check";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Keep a static pod directory published; needs no Kubernetes credentials
    Publish(Service<publish::Options>),
    /// Print the current findings; exit with 0 if clean, 1 if there are findings, 2 if it cannot be told
    Check {
        /// The format
        #[arg(short, long, env = "KUBEBUS_OUTPUT", default_value = "table", value_name = "FORMAT")]
        output: Format,
        #[command(flatten)]
        options: check::Options,
        #[command(flatten)]
        bus: kubebus_bus::Options,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
    Yaml,
}

pub async fn run(command: Command) -> Result<ExitCode, Error> {
    match command {
        Command::Publish(service) => {
            service.serve("manifests", |host, own, ()| publish::run(host, own)).await
        }
        Command::Check { output, options, bus } => {
            let outcome = match Bus::connect_once(&bus, IDENTITY).await {
                Ok(bus) => check::run(&bus, &options).await,
                Err(error) => Outcome::cannot_tell(&options, error),
            };
            let page = match output {
                Format::Table => table(&outcome),
                Format::Yaml => Page::yaml(&outcome.findings)?,
                Format::Json => Page::json(&outcome.findings)?,
            };
            match page.print() {
                Err(error) if error.kind() != ErrorKind::BrokenPipe => {
                    eprintln!("error: cannot print the findings: {error}");
                    Ok(ExitCode::from(2))
                }
                _ => Ok(outcome.exit_code().into()),
            }
        }
    }
}

fn table(outcome: &Outcome) -> Page {
    let mut page = Page::default();
    if outcome.findings.is_empty() {
        page.line(format_args!("No findings on {}.", count(outcome.nodes, "node")));
    }
    let rows = outcome.findings.iter().map(|found| {
        [&found.node, &found.file, &found.pod, found.finding.as_str(), &found.detail].map(String::from)
    });
    page.table(["NODE", "FILE", "POD", "FINDING", "DETAIL"], rows);
    page
}
