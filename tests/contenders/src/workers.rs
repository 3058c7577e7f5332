//! Workers on the bus, written as a user would write them.

use std::time::Duration;

use kubebus_runtime::{Context, Error, Feed, Halt, Host, Metadata, Plan, Reconcile, Worker};
use serde::Deserialize;

use crate::job::Job;

#[derive(Deserialize, PartialEq)]
struct Described {
    metadata: Metadata,
}

pub async fn pods(host: Host, name: &str) -> Result<(), Error> {
    let (mut worker, job) = (Worker::new(name, "0"), Job::new(name));
    let pods = worker.feed::<Described>(Feed::new("v1", "Pod")).keys(|pod| [pod.key()]).build();
    let (watched, mut changes) = (pods.clone(), pods.changes());
    tokio::spawn(async move {
        while watched.served().is_err() && changes.changed().await.is_ok() {}
        println!("loaded");
    });
    let decide = move |cx: &Context| {
        let Some(pod) = cx.get(&pods, cx.key())? else { return Ok(Plan::none()) };
        let patch = job.patch(&pod.metadata.labels, &pod.metadata.annotations);
        Ok(Plan::none().write_all(patch.map(|patch| pod.patch(patch))))
    };
    worker.run(host, decide).await
}

struct Slow;

impl Reconcile for Slow {
    type Memory = ();

    async fn reconcile(&self, _: &Context, _: &mut ()) -> Result<Plan, Halt> {
        tokio::time::sleep(Duration::from_millis(50)).await;
        Ok(Plan::none().again_in(Duration::ZERO))
    }
}

pub async fn slow(host: Host) -> Result<(), Error> {
    let mut worker = Worker::new("bench-slow", "0");
    worker
        .feed::<Described>(Feed::new("v1", "ConfigMap").namespace("default"))
        .keys(|map| [map.key()])
        .build();
    worker.run_with(host, Slow).await
}
