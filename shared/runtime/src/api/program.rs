//! The whole `main` of a worker: its flags, its webhooks, and what it can print about itself.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use super::{
    Failure,
    process::Process,
    webhooks::Webhooks,
    worker::{Pure, Worker},
};
use crate::{
    model::{Halt, Plan},
    pass::{Context, Reconcile},
};

/// The flags of a program that is one worker. Parse them alone with [`Program::from_args`], or flatten them into
/// a command line of your own.
#[derive(Clone, clap::Parser)]
#[command(about = None, long_about = None)]
#[group(id = "program")]
#[non_exhaustive]
pub struct Program {
    /// Print the Helm chart's values that admit this worker, and exit
    #[arg(long, env = "KUBEBUS_PRINT_VALUES", conflicts_with = "print_crds")]
    pub print_values: bool,
    /// Print this worker's CustomResourceDefinitions, and exit
    #[arg(long, env = "KUBEBUS_PRINT_CRDS")]
    pub print_crds: bool,
    /// How to serve the webhooks.
    #[command(flatten)]
    pub webhooks: Webhooks,
    /// The flags that every service has.
    #[command(flatten)]
    pub process: Process,
}

impl Program {
    /// Reads the program's arguments and variables, and exits with a message if they are wrong.
    pub fn from_args() -> Self {
        clap::Parser::parse()
    }

    /// Runs one replica and its webhooks until SIGTERM or SIGINT, or prints what the flags ask for.
    pub async fn run(
        self,
        worker: Worker,
        decide: impl Fn(&Context) -> Result<Plan, Halt> + Send + Sync + 'static,
    ) -> ExitCode {
        self.run_with(worker, Pure(decide)).await
    }

    /// As [`Self::run`], for a [`Reconcile`].
    pub async fn run_with(self, worker: Worker, reconciler: impl Reconcile) -> ExitCode {
        let print = |text: String| io::stdout().write_all(text.as_bytes()).map_err(Failure::from);
        let result = match (self.print_values, self.print_crds) {
            (true, _) => print(worker.chart_values()),
            (_, true) if worker.crds.is_empty() => {
                Err("the worker declares no CRD with `Worker::crd`".into())
            }
            (_, true) => print(worker.crds.iter().map(|crd| format!("---\n{crd:#}\n")).collect()),
            _ => {
                let name = worker.name.clone();
                self.process
                    .run(&name, async |host| self.webhooks.serve(host, worker, reconciler).await)
                    .await
            }
        };
        result.map_or_else(
            |error| {
                eprintln!("error: {error}");
                ExitCode::FAILURE
            },
            |()| ExitCode::SUCCESS,
        )
    }
}
