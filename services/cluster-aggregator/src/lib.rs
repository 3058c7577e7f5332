//! Keeps the status of Cluster API Clusters in step with everything below them.
//!
//! ```text
//! MachineDeployments, MachinePools, MachineSets, Machines --label--> Cluster <--reference-- ClusterClass,
//!                                                                              control plane of any kind
//! ```
//!
//! A key is a Cluster. `feeds` gathers its inputs, and `status` decides in a pure function. Start at [`run`].

mod contract;
mod crds;
mod feeds;
mod objects;
mod status;

use kubebus_runtime::{Context, Halt, Host, Plan, Reconcile, Worker, testing::Offline};

pub use crds::crds;
use feeds::Feeds;
use status::Concessions;

/// The flags of `kubebus cluster-aggregator`.
#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "cluster-aggregator")]
#[command(next_help_heading = "cluster-aggregator")]
#[non_exhaustive]
pub struct Options {
    /// Whether Cluster API's own controller writes Cluster status too. Where it does, its mistakes are left
    /// uncorrected, since it would undo the correction
    #[arg(long, env = "KUBEBUS_CLUSTER_API_CONTROLLER", value_enum, value_name = "WHETHER", default_value_t)]
    cluster_api_controller: Upstream,
}

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
enum Upstream {
    /// It does for each Cluster that carries its finalizer
    #[default]
    Auto,
    /// It does for every Cluster
    Present,
    /// It does for none
    Absent,
}

struct Aggregator(Feeds, Upstream);

impl Reconcile for Aggregator {
    type Memory = Concessions;

    async fn reconcile(&self, cx: &Context, concessions: &mut Concessions) -> Result<Plan, Halt> {
        self.0.plan(cx, self.1, concessions)
    }
}

fn declare() -> (Worker, Feeds) {
    let mut worker = Worker::new("cluster-aggregator", env!("CARGO_PKG_VERSION"));
    let feeds = Feeds::declare(&mut worker);
    (worker, feeds)
}

/// The worker with no server, to replay a recorded pass or to try it on objects in memory.
pub fn offline(options: Options) -> Offline {
    let (worker, feeds) = declare();
    Offline::with(worker, Aggregator(feeds, options.cluster_api_controller))
}

/// Runs one replica until the host shuts down.
pub async fn run(host: Host, options: Options) -> Result<(), kubebus_runtime::Error> {
    let (worker, feeds) = declare();
    let idleness = feeds.report_idleness();
    tokio::select! {
        ended = worker.run_with(host, Aggregator(feeds, options.cluster_api_controller)) => ended,
        () = idleness => Ok(()),
    }
}

/// For fuzzing: reads each line as a time and as a version, and gives the versions in order.
#[doc(hidden)]
pub fn read_times_and_versions(text: &str) -> Vec<(String, i32)> {
    text.lines().for_each(|line| drop(objects::time::parse(line)));
    let counts = text.lines().map(|line| objects::VersionCount { version: line.into(), replicas: 1 });
    status::versions::sum(counts.collect()).into_iter().map(|count| (count.version, count.replicas)).collect()
}
