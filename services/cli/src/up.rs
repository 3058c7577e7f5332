//! `kubebus up`: the services in one process. They still meet only on NATS.

use std::{path::PathBuf, process::ExitCode};

use clap::ValueEnum;
use kubebus_runtime::{Host, NodeSelection, Process};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::{Error, local_nats::LocalNats};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Service {
    Watcher,
    Writer,
    HashChecker,
    LeaseRenewer,
    LeaderPool,
    ClusterAggregator,
    PpsReconciler,
    PodSimulator,
}

#[derive(clap::Args)]
#[group(id = "up")]
pub struct Options {
    /// Run only these. Naming only workers still runs the watcher and the writer [default: all]
    #[arg(long, env = "KUBEBUS_ONLY", value_delimiter = ',', value_name = "SERVICES")]
    only: Vec<Service>,
    /// The nats-server to run on loopback when no NATS URL is given
    #[arg(long, env = "KUBEBUS_NATS_SERVER", default_value = "nats-server", value_name = "PROGRAM")]
    nats_server: PathBuf,
    #[command(flatten)]
    services: Services,
    #[command(flatten)]
    process: Process,
}

#[derive(Clone, clap::Args)]
struct Services {
    #[command(flatten)]
    kubernetes: kubebus_kube::Options,
    #[command(flatten)]
    watcher: kubebus_watcher::Options,
    #[command(flatten)]
    writer: kubebus_writer::Options,
    #[command(flatten)]
    nodes: NodeSelection,
    #[command(flatten)]
    hash_checker: kubebus_hash_checker::Options,
    #[command(flatten)]
    lease_renewer: kubebus_lease_renewer::Options,
    #[command(flatten)]
    leader_pool: kubebus_leader_pool::Options,
    #[command(flatten)]
    cluster_aggregator: kubebus_cluster_aggregator::Options,
    #[command(flatten)]
    pps_reconciler: kubebus_pps_reconciler::Options,
}

impl Service {
    fn is_worker(self) -> bool {
        !matches!(self, Self::Watcher | Self::Writer)
    }

    fn is_chosen(self, only: &[Self]) -> bool {
        only.is_empty()
            || only.contains(&self)
            || (!self.is_worker() && only.iter().all(|named| named.is_worker()))
    }

    async fn run(self, host: Host, with: Services) -> Result<(), Error> {
        match self {
            Self::Watcher => kubebus_watcher::run(host, with.watcher, with.kubernetes).await?,
            Self::Writer => kubebus_writer::run(host, with.writer, with.kubernetes).await?,
            Self::HashChecker => kubebus_hash_checker::run(host, with.hash_checker, with.nodes).await?,
            Self::LeaderPool => kubebus_leader_pool::run(host, with.leader_pool).await?,
            Self::LeaseRenewer => kubebus_lease_renewer::run(host, with.lease_renewer, with.nodes).await?,
            Self::ClusterAggregator => kubebus_cluster_aggregator::run(host, with.cluster_aggregator).await?,
            Self::PpsReconciler => kubebus_pps_reconciler::run(host, with.pps_reconciler).await?,
            Self::PodSimulator => kubebus_pod_simulator::run(host, with.nodes).await?,
        }
        Ok(())
    }
}

pub async fn run(Options { only, nats_server, services, process }: Options) -> Result<ExitCode, Error> {
    let all = async |mut host: Host| -> Result<(), Error> {
        let starting = host.health.check("up");
        let mut nats = None;
        if host.bus.given_url().is_none() {
            host.bus.nats_url = Some(nats.insert(LocalNats::start(&nats_server).await?).url.clone());
        }
        // Workers stop first, as they need the writer to finish what they have in flight.
        let mut groups = [true, false].map(|workers| {
            let mut tasks = JoinSet::new();
            let mut host = host.clone();
            host.shutdown = CancellationToken::new();
            host.shadow &= workers;
            let chosen = Service::value_variants()
                .iter()
                .filter(|service| service.is_worker() == workers && service.is_chosen(&only));
            chosen.for_each(|service| _ = tasks.spawn(service.run(host.clone(), services.clone())));
            (host.shutdown, tasks)
        });
        let [(_, workers), (_, core)] = &mut groups;
        let nats_exit = async {
            match &mut nats {
                Some(nats) => nats.exited().await,
                None => std::future::pending().await,
            }
        };
        let registered = async {
            // Each service adds its own checks as it starts; until then this one keeps the process unready.
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
            starting.pass();
            host.shutdown.cancelled().await;
        };
        let result = tokio::select! {
            () = registered => Ok(()),
            error = nats_exit => Err(error),
            Some(ended) = workers.join_next() => ended?,
            Some(ended) = core.join_next() => ended?,
        };
        for (shutdown, mut tasks) in groups {
            shutdown.cancel();
            while tasks.join_next().await.is_some() {}
        }
        if let Some(nats) = nats {
            nats.stop().await;
        }
        result
    };
    process.run("kubebus", all).await?;
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::{Service::*, *};

    #[test]
    fn workers_bring_the_watcher_and_the_writer_unless_either_is_named() {
        let chosen =
            |only: &[Service]| [Watcher, Writer, LeaseRenewer].map(|service| service.is_chosen(only));
        assert_eq!(chosen(&[]), [true, true, true]);
        assert_eq!(chosen(&[LeaseRenewer]), [true, true, true]);
        assert_eq!(chosen(&[Watcher, Writer]), [true, true, false]);
        assert_eq!(chosen(&[Writer, LeaseRenewer]), [false, true, true]);
    }
}
