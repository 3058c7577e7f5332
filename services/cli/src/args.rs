//! The command line.

use clap::{Parser, Subcommand};
use kubebus_runtime::NodeSelection;

use crate::services::Service;

/// Kubernetes controllers as an event-driven pipeline over NATS JetStream
#[derive(Parser)]
#[command(name = "kubebus", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the watcher, the writer and the workers in one process
    Up(Box<crate::up::Options>),
    #[command(flatten)]
    Inspect(crate::inspect::Command),
    /// Serve a live, read-only picture of the pipeline to a browser
    Console(Box<Service<crate::console::Options>>),
    /// Print or install minimal CRDs, for clusters without Cluster API or OpenKruise
    Crds(crate::crds::Options),
    /// Exit with 0 if a service is ready, and else say why it is not
    Probe(crate::probe::Options),
    /// Publish changes of Kubernetes objects as feeds
    Watcher(Service<kubebus_watcher::Options, kubebus_kube::Options>),
    /// Carry out workers' intents on the API server
    Writer(Service<kubebus_writer::Options, kubebus_kube::Options>),
    /// Manage mirror pods on simulated nodes, and audit them on all others
    HashChecker(Service<kubebus_hash_checker::Options, NodeSelection>),
    /// Publish static pod manifests, and check their mirror pods
    #[command(subcommand)]
    Manifests(crate::manifests::Command),
    /// Keep simulated nodes Ready
    LeaseRenewer(Service<kubebus_lease_renewer::Options, NodeSelection>),
    /// Hold the Leases of pools for their candidates
    LeaderPool(Service<kubebus_leader_pool::Options>),
    /// Stand for a pool, and run a command or apply a folder while leading
    Lead(crate::lead::Lead),
    /// Delete what one version of a pool applied, once it has no candidates
    Retire(crate::lead::Retire),
    #[command(name = kubebus_leader_pool::guard::SUBCOMMAND, hide = true)]
    LeadGuard,
    /// Keep the status of Cluster API Clusters in step with everything below them
    ClusterAggregator(Service<kubebus_cluster_aggregator::Options>),
    /// Return the pods of StatefulSet-like workloads to where they ran
    PpsReconciler(Service<kubebus_pps_reconciler::Options>),
    /// Run the pods of simulated nodes
    PodSimulator(Service<NodeSelection>),
    /// Run a worker that is written in Python, Go or another language
    Run(Box<kubebus_runtime::Run>),
    /// Keep a log of a kind's changes for any NATS client, and post them to a webhook
    Subscribe(Box<Service<kubebus_subscriber::Options>>),
    /// Delete a subscription's log, with its consumers
    Unsubscribe(crate::unsubscribe::Options),
    /// Stop a worker's writes until it is resumed
    Pause(crate::hold::Pause),
    /// Let a worker write again after a pause, or after the breaker held it
    Resume(crate::hold::Resume),
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_command_line_is_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn every_flag_has_a_variable() {
        let mut commands = vec![Cli::command()];
        while let Some(command) = commands.pop() {
            for flag in command.get_arguments().filter(|argument| !argument.is_positional()) {
                let variable = flag.get_env().and_then(|name| name.to_str()).unwrap_or_default();
                assert!(
                    variable.starts_with("KUBEBUS_"),
                    "{} has {flag} with no variable",
                    command.get_name()
                );
            }
            commands.extend(command.get_subcommands().cloned());
        }
    }
}
