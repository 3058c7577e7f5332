//! From just before a MachineDeployment's status is patched to the watch event of its Cluster.

use std::cell::RefCell;
use std::collections::HashMap;

use futures::{StreamExt, stream};
use kubebus_sandbox::{Builder, PATIENCE, Sandbox, Service};
use serde_json::json;
use tokio::time::{Instant, timeout};

use super::figure::{Figure, Samples, Target};
use super::stage::{GO, RUST, Setup, at_rate, loaded, passed, pipeline_with};
use crate::clusters::{V1BETA2, create};

const CLUSTERS: usize = 1000;
const WARM_UP_SECONDS: f64 = 2.0;
const LIGHT: Load = Load { rate: 40.0, changes: 500 };
const STEADY: Load = Load { rate: 100.0, changes: 1000 };
/// The share of controller-runtime's highest rate that counts as near saturation.
const NEAR_SATURATION: f64 = 0.75;

/// What the writer may do for the worker when it impersonates.
const RIGHTS: &str = "
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: bench-clusters}
rules: [{apiGroups: [cluster.x-k8s.io], resources: [clusters, clusters/status], verbs: [get, patch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: bench-clusters}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bench-clusters}
subjects: [{kind: ServiceAccount, namespace: kubebus, name: kubebus-bench-clusters}]
";

#[derive(Clone, Copy)]
struct Load {
    /// Changes a second.
    rate: f64,
    changes: usize,
}

#[derive(Clone, Copy, Debug)]
enum Contender {
    /// It does far more than the others, which only sum two counters.
    Aggregator,
    Worker,
    /// The worker, through a writer that impersonates it.
    ImpersonatedWorker,
    KubeRs,
    ControllerRuntime,
}

/// A contender's median and 99th percentile in each turn, in milliseconds.
#[derive(Default)]
struct Times {
    p50: Samples,
    p99: Samples,
}

impl Times {
    fn beside(&self, work: &str, name: &str, theirs: &Self, limits: [Option<f64>; 2]) -> [Figure; 2] {
        let figure = |percentile, ours, theirs, limit: Option<f64>| Figure {
            target: limit.map(Target::AtMost),
            ..Figure::new(format!("{work}: {percentile}, ms"), ours).beside(name, theirs)
        };
        [figure("p50", &self.p50, &theirs.p50, limits[0]), figure("p99", &self.p99, &theirs.p99, limits[1])]
    }
}

pub async fn run(setup: &Setup) -> Vec<Figure> {
    use Contender::*;
    let mut fleet = Fleet::start(setup.sandbox.clone()).await;
    let [ours, kube_rs, go] = fleet.turns([Aggregator, KubeRs, ControllerRuntime], STEADY, setup.runs).await;
    let (work, limits) = ("cluster-aggregator, change to status", [Some(1.2), Some(1.5)]);
    let mut figures = Vec::from(ours.beside(work, "kube-rs", &kube_rs, limits));
    figures.extend(ours.beside(work, "controller-runtime", &go, limits));

    let rate = (fleet.highest_rate(setup.runs).await * NEAR_SATURATION).round();
    for load in [LIGHT, Load { rate, changes: 2 * CLUSTERS }] {
        let [ours, go] = fleet.turns([Worker, ControllerRuntime], load, setup.runs).await;
        let work = format!("The same work, {} changes a second", load.rate);
        figures.extend(ours.beside(&work, "controller-runtime", &go, [Some(1.1); 2]));
    }
    figures
}

/// The light load, on three NATS servers with TLS, and with impersonation.
pub async fn run_as_shipped(setup: &Setup) -> Vec<Figure> {
    let mut fleet = Fleet::start(setup.sandbox.clone().nats_nodes(3).nats_tls()).await;
    fleet.sandbox.api().apply_yaml(RIGHTS).await;
    let contenders = [Contender::ImpersonatedWorker, Contender::ControllerRuntime];
    let [ours, go] = fleet.turns(contenders, LIGHT, setup.runs).await;
    ours.beside("The same work, as shipped", "controller-runtime", &go, [Some(1.3), None]).into()
}

/// Clusters with one MachineDeployment each.
struct Fleet {
    sandbox: Sandbox,
    /// The changes made so far. A change sets a counter to its own number.
    changes: usize,
}

impl Fleet {
    async fn start(sandbox: Builder) -> Self {
        let fleet = Self { sandbox: sandbox.start().await, changes: 0 };
        let api = fleet.sandbox.api();
        fleet.sandbox.kubebus(["crds", "--install"]).output().await.success();
        stream::iter(0..CLUSTERS).for_each_concurrent(16, |number| create(api, number, 0)).await;
        drop(fleet.launch(Contender::Aggregator).await);
        // Field tracking on a status with a dozen conditions costs more than two cores have at these rates.
        let untrack = async |(kind, number)| {
            let patch = json!({"metadata": {"managedFields": [{}]}});
            api.patch(V1BETA2, kind, &format!("default/c{number}"), patch).await;
        };
        let objects = (0..CLUSTERS).flat_map(|number| [("Cluster", number), ("MachineDeployment", number)]);
        stream::iter(objects).for_each_concurrent(16, untrack).await;
        fleet
    }

    async fn launch(&self, contender: Contender) -> Vec<Service> {
        let sandbox = &self.sandbox;
        let (launch, writer_flags) = match contender {
            Contender::Aggregator => (sandbox.kubebus(["cluster-aggregator"]), Some(&[][..])),
            Contender::Worker => (sandbox.command(&*RUST, ["worker-clusters"]), Some(&[][..])),
            Contender::ImpersonatedWorker => {
                (sandbox.command(&*RUST, ["worker-clusters"]), Some(&["--impersonate"][..]))
            }
            Contender::KubeRs => (sandbox.command(&*RUST, ["direct-clusters"]), None),
            Contender::ControllerRuntime => (sandbox.command(&*GO, ["clusters"]), None),
        };
        let Some(writer_flags) = writer_flags else {
            let direct = launch.spawn();
            loaded(&direct).await;
            return vec![direct];
        };
        let mut services = pipeline_with(sandbox, writer_flags).await;
        let worker = launch.spawn();
        passed(&worker, CLUSTERS).await;
        services.push(worker);
        services
    }

    async fn turns<const N: usize>(
        &mut self,
        contenders: [Contender; N],
        load: Load,
        runs: usize,
    ) -> [Times; N] {
        let mut all = contenders.map(|_| Times::default());
        for _ in 0..runs {
            for (contender, own) in contenders.into_iter().zip(&mut all) {
                let _running = self.launch(contender).await;
                self.time(Load { changes: (load.rate * WARM_UP_SECONDS) as usize, ..load }).await;
                let times = self.time(load).await;
                eprintln!("{contender:?}: p50 {:.2} ms, p99 {:.2} ms", times.median(), times.percentile(99));
                own.p50.push(times.median());
                own.p99.push(times.percentile(99));
            }
        }
        all
    }

    /// The changes a second that this machine can carry through controller-runtime.
    async fn highest_rate(&mut self, runs: usize) -> f64 {
        let _running = self.launch(Contender::ControllerRuntime).await;
        self.time(Load { changes: 200, ..STEADY }).await;
        let mut rates = Samples::default();
        for _ in 0..runs {
            let began = Instant::now();
            self.time(Load { rate: f64::INFINITY, changes: CLUSTERS }).await;
            rates.push(CLUSTERS as f64 / began.elapsed().as_secs_f64());
        }
        eprintln!("ControllerRuntime: bursts at {:.0?} changes a second", rates.0);
        rates.median()
    }

    /// The milliseconds that each change took.
    async fn time(&mut self, Load { rate, changes }: Load) -> Samples {
        let api = self.sandbox.api();
        let numbers = self.changes + 1..self.changes + 1 + changes;
        self.changes += changes;
        let (mut events, sent) = (api.watch(V1BETA2, "Cluster", "").await, RefCell::new(HashMap::new()));
        let changing = at_rate(rate, numbers, async |number| {
            let (key, patch) =
                (format!("default/c{}", number % CLUSTERS), json!({"status": {"availableReplicas": number}}));
            sent.borrow_mut().insert(number as u64, Instant::now());
            api.patch_status(V1BETA2, "MachineDeployment", &key, patch).await;
        });
        let seeing = async {
            let mut times = Samples::default();
            while times.0.len() < changes {
                let event = events.next().await.expect("the API server ended the watch");
                let shown = event["object"]["status"]["workers"]["availableReplicas"].as_u64();
                for number in shown.into_iter().flat_map(covered_by) {
                    let began = sent.borrow_mut().remove(&number);
                    times.0.extend(began.map(|began| began.elapsed().as_secs_f64() * 1e3));
                }
            }
            times
        };
        tokio::join!(changing, timeout(PATIENCE, seeing)).1.expect("a change did not show")
    }
}

/// The changes that are done once change `number` shows: itself, and the earlier ones to the same Cluster.
/// A controller that has fallen behind writes only the latest.
fn covered_by(number: u64) -> impl Iterator<Item = u64> {
    (0..=number).rev().step_by(CLUSTERS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_covers_the_earlier_ones_to_its_cluster() {
        assert_eq!(Vec::from_iter(covered_by(7)), [7]);
        assert_eq!(Vec::from_iter(covered_by(2007)), [2007, 1007, 7]);
    }
}
