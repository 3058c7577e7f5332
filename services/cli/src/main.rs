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

use clap::Parser;

use crate::{
    args::{Cli, Command},
    services::serve,
};

/// A failure that is printed as one line.
type Error = Box<dyn std::error::Error + Send + Sync>;

#[tokio::main]
async fn main() -> ExitCode {
    kubebus_telemetry::install_crypto_provider();
    run(Cli::parse().command).await.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

async fn run(command: Command) -> Result<ExitCode, Error> {
    match command {
        Command::Up(options) => up::run(*options).await,
        Command::Inspect(command) => inspect::run(command).await,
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
