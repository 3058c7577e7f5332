//! A fleet of Cluster API Clusters under two replicas of cluster-aggregator.

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::time::Duration;

use futures::future::{join_all, ready};
use futures::stream::{self, StreamExt};
use kubebus_sandbox::{Api, Builder, PATIENCE, Service, condition, eventually_within};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

pub const V1BETA2: &str = "cluster.x-k8s.io/v1beta2";
const CONCURRENT_CLUSTERS: usize = 16;
/// Added to the time that the fleet gets to converge, and to be gone through after the restart.
const PATIENCE_PER_CLUSTER: Duration = Duration::from_millis(500);
/// Long enough for one change to be over before the next is made.
const BETWEEN_CHANGES: Duration = Duration::from_millis(50);
/// How long writes are counted after the restarted replicas have been through the fleet.
const QUIET_PERIOD: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Args {
    /// How many Clusters.
    #[arg(long, default_value = "1000")]
    clusters: NonZeroUsize,
    /// How many stand-alone Machines each has, beside one MachineDeployment.
    #[arg(long, default_value = "10")]
    machines: NonZeroUsize,
    /// How many lone changes to time.
    #[arg(long, default_value = "200")]
    changes: NonZeroUsize,
}

pub async fn run(sandbox: Builder, Args { clusters, machines, changes }: Args) -> bool {
    let (clusters, machines) = (clusters.get(), machines.get());
    let sandbox = sandbox.start().await;
    let api = sandbox.api();
    sandbox.kubebus(["crds", "--install"]).output().await.success();
    let start = Instant::now();
    stream::iter(0..clusters)
        .for_each_concurrent(CONCURRENT_CLUSTERS, |number| create(api, number, machines))
        .await;
    println!("created {clusters} Clusters with {} Machines in {:.1?}", clusters * machines, start.elapsed());

    let start = Instant::now();
    let pipeline = ["watcher", "writer"].map(|name| sandbox.kubebus([name]).spawn());
    let mut replicas =
        [1, 2].map(|n| sandbox.kubebus(["cluster-aggregator"]).name(format!("replica {n}")).spawn());
    let limit = PATIENCE + PATIENCE_PER_CLUSTER.mul_f64(clusters as f64);
    timeout(limit, converge(api, clusters, machines)).await.expect("the Clusters did not converge");
    println!(
        "converged from a cold start in {:.1?}, with {} writes",
        start.elapsed(),
        status_writes(api).await
    );

    let times = time_changes(api, clusters, changes.get()).await;
    let [p50, p90, p99] = [50, 90, 99].map(|percent| times[(times.len() * percent).div_ceil(100) - 1]);
    println!("a lone change shows after: p50 {p50:.1?}, p90 {p90:.1?}, p99 {p99:.1?}");
    print_usage(pipeline.iter().chain(&replicas));

    let before = status_writes(api).await;
    replicas.iter_mut().for_each(Service::restart);
    let start = Instant::now();
    join_all(replicas.iter().map(Service::ready)).await;
    eventually_within("as many passes as there are Clusters", limit, async || {
        let pages = join_all(replicas.iter().map(Service::metrics)).await;
        let passes = pages.iter().map(|page| page.sum("kubebus_reconciles_total", &[("outcome", "done")]));
        passes.sum::<f64>() >= clusters as f64
    })
    .await;
    println!(
        "\nkilled and restarted both replicas; they had made {clusters} passes after {:.1?}",
        start.elapsed()
    );
    sleep(QUIET_PERIOD).await;
    let needless = status_writes(api).await - before;
    println!("writes since the restart: {needless}");
    if needless != 0.0 {
        sandbox.print_log_tails();
    }
    needless == 0.0
}

/// Waits until every Cluster has the right status.
async fn converge(api: &Api, clusters: usize, machines: usize) {
    // The API server ends a watch that falls behind, as one may in this burst.
    loop {
        let changes = api.watch(V1BETA2, "Cluster", "").await.map(|mut event| event["object"].take());
        let mut states = stream::iter(api.list(V1BETA2, "Cluster", "").await).chain(changes);
        let mut right = HashSet::new();
        while let Some(cluster) = states.next().await {
            let workers = &cluster["status"]["workers"];
            let is_right = workers["replicas"] == machines
                && workers["readyReplicas"] == machines
                && workers["desiredReplicas"] == machines + 1
                && condition(&cluster, "WorkerMachinesUpToDate")["reason"] == "UpToDate";
            let name = cluster["metadata"]["name"].to_string();
            _ = if is_right { right.insert(name) } else { right.remove(&name) };
            if right.len() == clusters {
                return;
            }
        }
    }
}

/// Times each change from just before a MachineDeployment's status is patched to the watch event of its
/// Cluster. The shortest comes first.
async fn time_changes(api: &Api, clusters: usize, changes: usize) -> Vec<Duration> {
    let (mut events, mut times) = (api.watch(V1BETA2, "Cluster", "").await, Vec::new());
    for count in 1..=changes {
        sleep(BETWEEN_CHANGES).await;
        let (start, patch) = (Instant::now(), json!({"status": {"availableReplicas": count}}));
        api.patch_status(V1BETA2, "MachineDeployment", &format!("default/c{}", count % clusters), patch)
            .await;
        let shows = |event: Value| ready(event["object"]["status"]["workers"]["availableReplicas"] == count);
        let shown = timeout(PATIENCE, events.by_ref().any(shows)).await.expect("a change did not show");
        assert!(shown, "the API server ended the watch");
        times.push(start.elapsed());
    }
    times.sort();
    times
}

pub async fn create(api: &Api, number: usize, machines: usize) {
    let cluster = format!("c{number}");
    let labels = json!({"cluster.x-k8s.io/cluster-name": cluster});
    let object = |kind, name: &str, spec| json!({"apiVersion": V1BETA2, "kind": kind, "metadata": {"name": name, "labels": labels}, "spec": spec});
    let uid = api.create(object("Cluster", &cluster, json!({}))).await["metadata"]["uid"].take();
    api.create(object("MachineDeployment", &cluster, json!({"replicas": 1}))).await;
    let conditions =
        ["Ready", "UpToDate"].map(|name| json!({"type": name, "status": "True", "reason": name}));
    for name in (0..machines).map(|number| format!("{cluster}-{number}")) {
        let mut machine = object("Machine", &name, json!({"version": "v1.34.0"}));
        machine["metadata"]["ownerReferences"] =
            json!([{"apiVersion": V1BETA2, "kind": "Cluster", "name": cluster, "uid": uid}]);
        api.create(machine).await;
        api.patch_status(
            V1BETA2,
            "Machine",
            &format!("default/{name}"),
            json!({"status": {"conditions": conditions}}),
        )
        .await;
    }
}

/// Counts the writes that changed nothing too, which no watch would show.
async fn status_writes(api: &Api) -> f64 {
    let labels = [("resource", "clusters"), ("subresource", "status"), ("verb", "PATCH")];
    api.metrics().await.sum("apiserver_request_total", &labels)
}

fn print_usage<'a>(services: impl Iterator<Item = &'a Service>) {
    println!("\n{:<16} {:>12} {:>8}", "process", "peak RSS, MB", "CPU, s");
    for service in services {
        let (megabytes, seconds) = (service.peak_rss() as f64 / 1e6, service.cpu_time().as_secs_f64());
        println!("{:<16} {megabytes:>12.1} {seconds:>8.1}", service.name());
    }
}
