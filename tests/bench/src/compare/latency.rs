//! From just before a MachineDeployment's status is patched to the watch event of its Cluster.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;

use futures::{StreamExt, stream};
use kubebus_sandbox::{Api, PATIENCE, Sandbox, Service};
use serde_json::json;
use tokio::time::{Instant, timeout};

use super::figure::{Figure, Samples, Target};
use super::stage::{GO, RUST, Setup, at_100_a_second, loaded, passed, pipeline};
use crate::clusters::{V1BETA2, create};

const CLUSTERS: usize = 1000;
const WARM_UP: usize = 200;
const TIMED: usize = 1000;
const CONTENDERS: [&str; 3] = ["kubebus", "kube-rs", "controller-runtime"];

pub async fn run(setup: &Setup) -> Vec<Figure> {
    let sandbox = setup.sandbox.clone().start().await;
    let api = sandbox.api();
    sandbox.kubebus(["crds", "--install"]).output().await.success();
    stream::iter(0..CLUSTERS).for_each_concurrent(16, |number| create(api, number, 0)).await;
    drop(start(&sandbox, "kubebus").await);
    // Field tracking on a status with a dozen conditions costs more than two cores have at this rate.
    let untrack = async |(kind, number)| {
        api.patch(V1BETA2, kind, &format!("default/c{number}"), json!({"metadata": {"managedFields": [{}]}}))
            .await;
    };
    let objects = (0..CLUSTERS).flat_map(|number| [("Cluster", number), ("MachineDeployment", number)]);
    stream::iter(objects).for_each_concurrent(16, untrack).await;
    let (mut p50, mut p99) = <([Samples; 3], [Samples; 3])>::default();
    for turn in 0..setup.runs * 3 {
        let (who, first) = (turn % 3, 1 + turn * (WARM_UP + TIMED));
        let _running = start(&sandbox, CONTENDERS[who]).await;
        time(api, first..first + WARM_UP).await;
        let times = time(api, first + WARM_UP..first + WARM_UP + TIMED).await;
        eprintln!("{}: p50 {:.2} ms, p99 {:.2} ms", CONTENDERS[who], times.median(), times.percentile(99));
        p50[who].push(times.median());
        p99[who].push(times.percentile(99));
    }
    let figures = [("p50", &p50, 1.2), ("p99", &p99, 1.5)].map(|(name, times, limit)| {
        [1, 2].map(|who| {
            let figure = Figure::new(format!("Change to Cluster status: {name}, ms"), &times[0]);
            figure.beside(CONTENDERS[who], &times[who]).target(Target::AtMost(limit))
        })
    });
    figures.into_iter().flatten().collect()
}

async fn start(sandbox: &Sandbox, contender: &str) -> Vec<Service> {
    let direct = match contender {
        "kube-rs" => sandbox.command(&*RUST, ["direct-clusters"]).spawn(),
        "controller-runtime" => sandbox.command(&*GO, ["clusters"]).spawn(),
        _ => {
            let mut services = pipeline(sandbox).await;
            let worker = sandbox.kubebus(["cluster-aggregator"]).spawn();
            passed(&worker, CLUSTERS).await;
            services.push(worker);
            return services;
        }
    };
    loaded(&direct).await;
    vec![direct]
}

/// The milliseconds that each change took. A change sets a counter to its own number.
async fn time(api: &Api, numbers: Range<usize>) -> Samples {
    let (mut events, sent) = (api.watch(V1BETA2, "Cluster", "").await, RefCell::new(HashMap::new()));
    let changing = at_100_a_second(numbers.clone(), async |number| {
        let (key, patch) =
            (format!("default/c{}", number % CLUSTERS), json!({"status": {"availableReplicas": number}}));
        sent.borrow_mut().insert(number as u64, Instant::now());
        api.patch_status(V1BETA2, "MachineDeployment", &key, patch).await;
    });
    let seeing = async {
        let mut times = Samples::default();
        while times.0.len() < numbers.len() {
            let event = events.next().await.expect("the API server ended the watch");
            let shown = event["object"]["status"]["workers"]["availableReplicas"].as_u64();
            let began = shown.and_then(|number| sent.borrow_mut().remove(&number));
            times.0.extend(began.map(|began| began.elapsed().as_secs_f64() * 1e3));
        }
        times
    };
    tokio::join!(changing, timeout(PATIENCE, seeing)).1.expect("a change did not show")
}
