//! Scale runs and measurements on the sandbox: one subcommand, and one module, for each.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used, reason = "a panic is how a run fails")]

mod clusters;
mod compare;
mod console;
mod failover;
mod half_alive;
mod languages;
mod large;
mod mirrors;
mod nodes;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use kubebus_sandbox::Sandbox;

/// Measures kubebus on a local cluster. A run exits with 1 if a promise was broken.
#[derive(Parser)]
struct Args {
    /// The binary to measure [default: the kubebus beside this program]
    #[arg(long, global = true, value_name = "PATH")]
    kubebus: Option<PathBuf>,
    #[command(subcommand)]
    run: Run,
}

#[derive(Subcommand)]
enum Run {
    /// A fleet of Clusters converges under two replicas, and restarting them writes nothing.
    Clusters(clusters::Args),
    /// kubebus beside direct controllers and kwok, as a table and a chart.
    Compare(compare::Args),
    /// How long the console's pages take with 1,000 feeds and 10,000 failing keys.
    Console(console::Args),
    /// Leases stay fresh while one writer cannot reach the API server, and while each NATS server is cut off.
    HalfAlive(half_alive::Args),
    /// The pod counter in Rust, Python and Go, beside kopf: from a change to its write, and memory.
    Languages(languages::Args),
    /// The watcher's memory while it lists large objects, and whether another feed notices.
    Large(large::Args),
    /// One manifest edit replaces each mirror pod once, with Leases on time, and a restart replaces none.
    Mirrors(mirrors::Args),
    /// A pool's standby takes over after SIGKILL and SIGTERM, beside kube-scheduler's.
    Failover(failover::Args),
    /// Simulated nodes stay Ready while a replica of each service is killed in turn.
    Nodes(nodes::Args),
}

#[tokio::main]
async fn main() -> ExitCode {
    let args = Args::parse();
    let beside = || std::env::current_exe().expect("find this program").with_file_name("kubebus");
    let kubebus = args.kubebus.unwrap_or_else(beside);
    let Ok(kubebus) = kubebus.canonicalize() else {
        eprintln!("error: {} does not exist; build it, or name another with --kubebus", kubebus.display());
        return ExitCode::from(2);
    };
    let sandbox = Sandbox::builder().kubebus(&kubebus);
    let passed = match args.run {
        Run::Clusters(args) => clusters::run(sandbox, args).await,
        Run::Compare(args) => compare::run(sandbox, &kubebus, args).await,
        Run::Console(args) => console::run(sandbox, args).await,
        Run::HalfAlive(args) => half_alive::run(sandbox, args).await,
        Run::Languages(args) => languages::run(sandbox, args).await,
        Run::Large(args) => large::run(sandbox, args).await,
        Run::Mirrors(args) => mirrors::run(sandbox, args).await,
        Run::Failover(args) => failover::run(sandbox, args).await,
        Run::Nodes(args) => nodes::run(sandbox, args).await,
    };
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
