//! The throughput of 1, 2 and 4 replicas of a worker whose reconcile waits 50 ms.

use std::time::Duration;

use futures::future::join_all;
use kubebus_sandbox::eventually_eq;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::figure::{Figure, Samples, Target};
use super::stage::{RUST, Setup, passes, pipeline};

const KEYS: usize = 1000;
const WINDOW: Duration = Duration::from_secs(4);

pub async fn run(setup: &Setup) -> Vec<Figure> {
    let sandbox = setup.sandbox.clone().start().await;
    let map = |number| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("key-{number}")}});
    sandbox.api().create_all((0..KEYS).map(map).collect()).await;
    let _pipeline = pipeline(&sandbox).await;
    let mut rates = <[Samples; 3]>::default();
    for step in [0, 1, 2].repeat(setup.runs) {
        let count = 1 << step;
        let replicas = join_all((0..count).map(|_| sandbox.command(&*RUST, ["worker-slow"]).start())).await;
        for replica in &replicas {
            let shards = async || replica.metrics().await.sum("kubebus_shards", &[]);
            eventually_eq("an even share of the shards", 64.0 / f64::from(count), shards).await;
        }
        let done = async || join_all(replicas.iter().map(passes)).await.iter().sum::<f64>();
        let (before, began) = (done().await, Instant::now());
        sleep(WINDOW).await;
        rates[step].push((done().await - before) / began.elapsed().as_secs_f64());
        join_all(replicas.iter().map(|replica| replica.terminate())).await;
    }
    let figure = |step: usize| {
        Figure::new(format!("Passes of 50 ms a second, {} replicas", 1 << step), &rates[step])
            .beside("1 replica", &rates[0])
    };
    vec![figure(1), figure(2).target(Target::AtLeast(3.6))]
}
