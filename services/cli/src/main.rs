//! The `kubebus` command: every service, and the operator's commands.

mod args;
mod crds;
mod hold;
mod inspect;
mod lead;
mod local_nats;
mod manifests;
mod probe;
mod services;
mod up;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use tokio::runtime::Builder;

use crate::{
    args::{Cli, Command},
    services::serve,
};

/// A failure that is printed as one line.
type Error = Box<dyn std::error::Error + Send + Sync>;

/// The C library's allocator took a quarter of the CPU time of a busy service.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    kubebus_telemetry::install_crypto_provider();
    let command = Cli::parse().command;
    // A service runs on one thread and scales by replicas: with more, it spends a fifth more CPU on handing
    // messages between them. A command that prints needs more, to answer NATS while its reader is slow.
    let threads = matches!(command, Command::Up(_) | Command::Inspect(_))
        || std::env::var_os("TOKIO_WORKER_THREADS").is_some();
    let mut runtime = if threads { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    let runtime = runtime.enable_all().build().map_err(Error::from);
    runtime.and_then(|runtime| runtime.block_on(run(command))).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

async fn run(command: Command) -> Result<ExitCode, Error> {
    match command {
        Command::Up(options) => up::run(*options).await,
        Command::Inspect(command) => inspect::run(command, Cli::command).await,
        Command::Crds(options) => crds::run(options).await,
        Command::Pause(options) => hold::pause(options).await,
        Command::Resume(options) => hold::resume(options).await,
        Command::Probe(options) => probe::run(options).await,
        Command::Watcher { options, kubernetes, process } => {
            serve("watcher", process, |host| kubebus_watcher::run(host, options, kubernetes)).await
        }
        Command::Writer { options, kubernetes, process } => {
            serve("writer", process, |host| kubebus_writer::run(host, options, kubernetes)).await
        }
        Command::HashChecker { options, nodes, process } => {
            serve("hash-checker", process, |host| kubebus_hash_checker::run(host, options, nodes)).await
        }
        Command::Manifests(command) => manifests::run(command).await,
        Command::LeaseRenewer { options, nodes, process } => {
            serve("lease-renewer", process, |host| kubebus_lease_renewer::run(host, options, nodes)).await
        }
        Command::LeaderPool { options, process } => {
            serve("leader-pool", process, |host| kubebus_leader_pool::run(host, options)).await
        }
        Command::Lead(options) => lead::lead(options).await,
        Command::Retire(options) => lead::retire(options).await,
        Command::LeadGuard => lead::guard().await,
        Command::ClusterAggregator { options, process } => {
            serve("cluster-aggregator", process, |host| kubebus_cluster_aggregator::run(host, options)).await
        }
        Command::PpsReconciler { options, process } => {
            serve("pps-reconciler", process, |host| kubebus_pps_reconciler::run(host, options)).await
        }
        Command::PodSimulator { nodes, process } => {
            serve("pod-simulator", process, |host| kubebus_pod_simulator::run(host, nodes)).await
        }
    }
}
