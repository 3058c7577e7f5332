//! `kubebus manifests`: publishing static pod directories, and printing what hash-checker finds.

use std::{
    io::{ErrorKind, Write},
    process::ExitCode,
};

use comfy_table::{Table, presets};
use kubebus_bus::Bus;
use kubebus_hash_checker::{
    check::{self, Outcome},
    publish,
};
use kubebus_runtime::Process;

use crate::{Error, services::serve};

/// The identity of `check` on the bus.
const IDENTITY: &str = "check";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Keep a static pod directory published; needs no Kubernetes credentials
    Publish {
        #[command(flatten)]
        options: publish::Options,
        #[command(flatten)]
        process: Process,
    },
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
}

pub async fn run(command: Command) -> Result<ExitCode, Error> {
    match command {
        Command::Publish { options, process } => {
            serve("manifests", process, |host| publish::run(host, options)).await
        }
        Command::Check { output, options, bus } => {
            let outcome = match Bus::connect_once(&bus, IDENTITY).await {
                Ok(bus) => check::run(&bus, &options).await,
                Err(error) => Outcome::cannot_tell(&options, error),
            };
            let text = match output {
                Format::Table => table(&outcome),
                Format::Json => serde_json::to_string_pretty(&outcome.findings)?,
            };
            match writeln!(std::io::stdout(), "{text}") {
                Err(error) if error.kind() != ErrorKind::BrokenPipe => {
                    eprintln!("error: cannot print the findings: {error}");
                    Ok(ExitCode::from(2))
                }
                _ => Ok(outcome.exit_code().into()),
            }
        }
    }
}

fn table(outcome: &Outcome) -> String {
    if outcome.findings.is_empty() {
        let plural = if outcome.nodes == 1 { "" } else { "s" };
        return format!("No findings on {} node{plural}.", outcome.nodes);
    }
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(["NODE", "FILE", "POD", "FINDING", "DETAIL"]);
    for found in &outcome.findings {
        table
            .add_row([&found.node, &found.file, &found.pod, found.finding.as_str(), &found.detail].map(cell));
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// A file's name may hold anything, and must not drive the terminal.
fn cell(text: &str) -> String {
    if text.is_empty() { "-".into() } else { text.replace(char::is_control, "\u{fffd}") }
}
