//! The whole `main` of a worker: its flags, its webhooks, and what it can print about itself.

use std::{
    io::{self, Write},
    net::SocketAddr,
    path::PathBuf,
    process::ExitCode,
};

use kubebus_webhook::{Endpoint, serve_during};

use super::{
    process::Process,
    worker::{Pure, Worker},
};
use crate::{
    model::{Halt, Plan},
    pass::{Context, Reconcile},
};

type Failure = Box<dyn std::error::Error + Send + Sync>;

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
    /// The webhooks' certificate chain, in PEM; without one, they are not served
    #[arg(long, env = "KUBEBUS_WEBHOOK_CERT", value_name = "FILE", requires = "webhook_key")]
    pub webhook_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, env = "KUBEBUS_WEBHOOK_KEY", value_name = "FILE", requires = "webhook_cert")]
    pub webhook_key: Option<PathBuf>,
    /// Where the webhooks listen, if there is a certificate
    #[arg(long, env = "KUBEBUS_WEBHOOK_ADDR", value_name = "ADDR", default_value = "0.0.0.0:9443")]
    pub webhook_addr: SocketAddr,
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
            _ => self.serve(worker, reconciler).await,
        };
        result.map_or_else(
            |error| {
                eprintln!("error: {error}");
                ExitCode::FAILURE
            },
            |()| ExitCode::SUCCESS,
        )
    }

    async fn serve(self, mut worker: Worker, reconciler: impl Reconcile) -> Result<(), Failure> {
        let name = worker.name.clone();
        let hooks = std::mem::take(&mut worker.hooks);
        let service = async |host: kubebus_bus::Host| -> Result<(), Failure> {
            let endpoint = match self.webhook_cert.zip(self.webhook_key) {
                // A webhook's changes would not go through the writer, and a shadow must change nothing.
                _ if hooks.is_empty() || host.shadow => None,
                Some((cert, key)) => Some(Endpoint::open(&cert, &key, self.webhook_addr).await?),
                None => {
                    tracing::warn!("no --webhook-cert, so the webhooks are not served");
                    None
                }
            };
            let shutdown = host.shutdown.clone();
            Ok(serve_during(endpoint, hooks, &shutdown, worker.run_with(host, reconciler)).await?)
        };
        self.process.run(&name, service).await
    }
}
