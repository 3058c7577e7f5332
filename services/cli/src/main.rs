//! The `kubebus` command: every service, and the operator's commands.

mod args;
mod console;
mod crds;
mod hold;
mod inspect;
mod lead;
mod local_nats;
mod manifests;
mod probe;
mod services;
mod unsubscribe;
mod up;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use tokio::runtime::Builder;

use crate::args::{Cli, Command};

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
        Command::Run(options) => options.run().await.map(|()| ExitCode::SUCCESS),
        Command::Subscribe(service) => {
            service.serve("subscriber", |host, own, ()| kubebus_subscriber::run(host, own)).await
        }
        Command::Unsubscribe(options) => unsubscribe::run(options).await,
        Command::Console(service) => service.serve("console", |host, own, ()| console::run(host, own)).await,
        Command::Crds(options) => crds::run(options).await,
        Command::Pause(options) => hold::pause(options).await,
        Command::Resume(options) => hold::resume(options).await,
        Command::Probe(options) => probe::run(options).await,
        Command::Watcher(service) => service.serve("watcher", kubebus_watcher::run).await,
        Command::Writer(service) => service.serve("writer", kubebus_writer::run).await,
        Command::HashChecker(service) => service.serve("hash-checker", kubebus_hash_checker::run).await,
        Command::Manifests(command) => manifests::run(command).await,
        Command::LeaseRenewer(service) => service.serve("lease-renewer", kubebus_lease_renewer::run).await,
        Command::LeaderPool(service) => {
            service.serve("leader-pool", |host, own, ()| kubebus_leader_pool::run(host, own)).await
        }
        Command::Lead(options) => lead::lead(options).await,
        Command::Retire(options) => lead::retire(options).await,
        Command::LeadGuard => lead::guard().await,
        Command::ClusterAggregator(service) => {
            service
                .serve("cluster-aggregator", |host, own, ()| kubebus_cluster_aggregator::run(host, own))
                .await
        }
        Command::PpsReconciler(service) => {
            service.serve("pps-reconciler", |host, own, ()| kubebus_pps_reconciler::run(host, own)).await
        }
        Command::PodSimulator(service) => {
            service.serve("pod-simulator", |host, own, ()| kubebus_pod_simulator::run(host, own)).await
        }
    }
}
