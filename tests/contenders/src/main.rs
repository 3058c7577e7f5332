//! The programs that `kubebus-bench compare` measures, besides `kubebus` itself and those in `go`.
//!
//! Each prints `loaded` once its caches are.

mod direct;
mod job;
mod sums;
mod workers;

use clap::Parser;
use kubebus_runtime::Process;

type Error = Box<dyn std::error::Error + Send + Sync>;

#[derive(Parser)]
enum Command {
    /// A kube-rs controller that sums MachineDeployments into their Cluster's status.
    DirectClusters,
    /// A kube-rs controller that answers a label on pods with an annotation.
    DirectPods { job: String },
    /// A client that renews every node's Lease as fast as it can.
    BareLeases { concurrency: usize },
    /// A worker that sums MachineDeployments into their Cluster's status.
    WorkerClusters {
        #[command(flatten)]
        process: Process,
    },
    /// A worker that answers a label on pods with an annotation.
    WorkerPods {
        job: String,
        #[command(flatten)]
        process: Process,
    },
    /// A worker that reconciles every ConfigMap again and again, and waits 50 ms each time.
    WorkerSlow {
        #[command(flatten)]
        process: Process,
    },
}

// The allocator and the runtime are those of `kubebus`, for the direct controllers too.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    kubebus_runtime::telemetry::install_crypto_provider();
    match Command::parse() {
        Command::DirectClusters => direct::clusters::run().await,
        Command::DirectPods { job } => direct::pods::run(job::Job::new(&job)).await,
        Command::BareLeases { concurrency } => direct::leases::run(concurrency).await,
        Command::WorkerClusters { process } => process.run("bench-clusters", sums::run).await,
        Command::WorkerPods { job, process } => process.run(&job, |host| workers::pods(host, &job)).await,
        Command::WorkerSlow { process } => process.run("bench-slow", workers::slow).await,
    }
}
