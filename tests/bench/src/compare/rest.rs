//! The CPU that a whole installation uses while nothing changes, beside release 1.

use std::path::Path;
use std::time::Duration;

use futures::future::join_all;
use kubebus_sandbox::{Service, eventually_eq};
use tokio::time::sleep;

use super::figure::{Figure, Samples, Target};
use super::stage::{Setup, cpu, total};

const NODES: usize = 30;
const TWICE: [&str; 4] = ["watcher", "writer", "lease-renewer", "leader-pool"];
const ONCE: [&str; 4] = ["hash-checker", "cluster-aggregator", "pps-reconciler", "pod-simulator"];
/// Long enough for every claim to be taken, and every first pass to end.
const SETTLING: Duration = Duration::from_secs(6);
/// Two renewals of each Lease.
const WINDOW: Duration = Duration::from_secs(20);

pub async fn run(setup: &Setup, release_1: &Path) -> Vec<Figure> {
    let sandbox = setup.sandbox.clone().nats_nodes(3).start().await;
    sandbox.kubebus(["crds", "--install"]).output().await.success();
    sandbox.api().create_nodes("node", NODES).await;
    let [mut whole, mut own] = <[[Samples; 2]; 2]>::default();
    for who in [0, 1].repeat(setup.runs) {
        sandbox.nats().wipe().await;
        let launch =
            |name| if who == 0 { sandbox.kubebus([name]) } else { sandbox.command(release_1, [name]) };
        let services =
            Vec::from_iter([TWICE, TWICE, ONCE].concat().into_iter().map(|name| launch(name).spawn()));
        join_all(services.iter().map(Service::ready)).await;
        eventually_eq("Ready nodes", NODES, async || sandbox.api().ready_nodes().await).await;
        sleep(SETTLING).await;
        let read =
            || [Some(&sandbox), None].map(|nats| total(cpu, &services, nats) / WINDOW.as_secs_f64() * 1e3);
        let before = read();
        sleep(WINDOW).await;
        let after = read();
        assert!(services.iter().all(|service| service.is_running()), "a service ended");
        whole[who].push(after[0] - before[0]);
        own[who].push(after[1] - before[1]);
    }
    let figure = |work: &str, [ours, theirs]: &[Samples; 2]| {
        Figure::new(format!("At rest on three NATS servers: {work}, millicores"), ours)
            .beside("release 1", theirs)
    };
    vec![figure("CPU", &whole).target(Target::AtMost(0.5)), figure("the services' part", &own)]
}
