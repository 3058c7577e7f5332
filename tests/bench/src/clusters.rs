//! A fleet of Cluster API Clusters under two replicas of cluster-aggregator.

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::time::Duration;

use futures::future::join_all;
use futures::stream::{self, BoxStream, StreamExt};
use kubebus_sandbox::{Api, Builder, PATIENCE, Service, condition, eventually};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

const V1BETA2: &str = "cluster.x-k8s.io/v1beta2";
const CONCURRENT_CLUSTERS: usize = 16;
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

/// The Clusters, as the API server's own watch shows them.
struct Fleet<'a> {
    api: &'a Api,
    events: BoxStream<'static, Value>,
    clusters: usize,
    machines: usize,
    changes_made: usize,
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

    let events = api.watch(V1BETA2, "Cluster", "").await;
    let mut fleet = Fleet { api, events, clusters, machines, changes_made: 0 };
    let start = Instant::now();
    let pipeline = ["watcher", "writer"].map(|name| sandbox.kubebus([name]).spawn());
    let mut replicas =
        [1, 2].map(|n| sandbox.kubebus(["cluster-aggregator"]).name(format!("replica {n}")).spawn());
    fleet.converge().await;
    println!(
        "converged from a cold start in {:.1?}, with {} writes",
        start.elapsed(),
        status_writes(api).await
    );

    let mut times = Vec::new();
    for _ in 0..changes.get() {
        sleep(BETWEEN_CHANGES).await;
        times.push(fleet.time_one_change().await);
    }
    times.sort();
    let [p50, p90, p99] = [50, 90, 99].map(|percent| times[(times.len() * percent).div_ceil(100) - 1]);
    println!("a lone change shows after: p50 {p50:.1?}, p90 {p90:.1?}, p99 {p99:.1?}");
    print_usage(pipeline.iter().chain(&replicas));

    let before = status_writes(api).await;
    replicas.iter_mut().for_each(Service::restart);
    let start = Instant::now();
    join_all(replicas.iter().map(Service::ready)).await;
    eventually("as many passes as there are Clusters", async || {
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

impl Fleet<'_> {
    async fn next(&mut self) -> Value {
        let event = timeout(PATIENCE, self.events.next()).await.expect("no Cluster changes any more");
        event.expect("the API server ended the watch")["object"].take()
    }

    async fn converge(&mut self) {
        let mut right = HashSet::new();
        while right.len() < self.clusters {
            let cluster = self.next().await;
            let workers = &cluster["status"]["workers"];
            let is_right = workers["replicas"] == self.machines
                && workers["readyReplicas"] == self.machines
                && workers["desiredReplicas"] == self.machines + 1
                && condition(&cluster, "WorkerMachinesUpToDate")["reason"] == "UpToDate";
            let name = cluster["metadata"]["name"].to_string();
            if is_right {
                right.insert(name)
            } else {
                right.remove(&name)
            };
        }
    }

    /// From just before a MachineDeployment's status is patched to the watch event of its Cluster.
    async fn time_one_change(&mut self) -> Duration {
        self.changes_made += 1;
        let (name, count) = (format!("c{}", self.changes_made % self.clusters), self.changes_made);
        let start = Instant::now();
        let patch = json!({"status": {"availableReplicas": count}});
        self.api.patch_status(V1BETA2, "MachineDeployment", &format!("default/{name}"), patch).await;
        while self.next().await["status"]["workers"]["availableReplicas"] != count {}
        start.elapsed()
    }
}

async fn create(api: &Api, number: usize, machines: usize) {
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
