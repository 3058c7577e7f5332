//! Workers on the bus, written as a user would write them.

use std::{collections::BTreeMap, sync::OnceLock, time::Duration};

use kubebus_runtime::{Context, Error, Feed, Halt, Host, Plan, Reconcile, Worker};
use serde::{Deserialize, Deserializer};

use crate::job::Job;

static JOB: OnceLock<Job> = OnceLock::new();

#[derive(Deserialize, PartialEq)]
struct Pod {
    metadata: Narrow,
}

/// The one label and the one annotation that the job reads.
#[derive(Deserialize, PartialEq)]
struct Narrow {
    #[serde(default, deserialize_with = "own_entry")]
    labels: Option<String>,
    #[serde(default, deserialize_with = "own_entry")]
    annotations: Option<String>,
}

/// This stands in for a `serde(rename)`, which cannot follow a name that is given at run time.
fn own_entry<'de, D: Deserializer<'de>>(map: D) -> Result<Option<String>, D::Error> {
    let map = BTreeMap::<&str, &str>::deserialize(map)?;
    Ok(JOB
        .get()
        .and_then(|job| map.get(&*job.label).or(map.get(&*job.annotation)))
        .map(|value| value.to_string()))
}

pub async fn pods(host: Host, name: &str) -> Result<(), Error> {
    let (mut worker, job) = (Worker::new(name, "0"), JOB.get_or_init(|| Job::new(name)));
    let pods = worker.feed::<Pod>(Feed::new("v1", "Pod")).keys(|pod| [pod.key()]).build();
    let (watched, mut changes) = (pods.clone(), pods.changes());
    tokio::spawn(async move {
        while watched.served().is_err() && changes.changed().await.is_ok() {}
        println!("loaded");
    });
    let decide = move |cx: &Context| {
        let Some(pod) = cx.get(&pods, cx.key())? else { return Ok(Plan::none()) };
        let patch = job.patch(pod.metadata.labels.as_ref(), pod.metadata.annotations.as_ref());
        Ok(Plan::none().write_all(patch.map(|patch| pod.patch(patch))))
    };
    worker.run(host, decide).await
}

#[derive(Deserialize, PartialEq)]
struct Nothing {}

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
    worker.feed::<Nothing>(Feed::new("v1", "ConfigMap").namespace("default")).keys(|map| [map.key()]).build();
    worker.run_with(host, Slow).await
}
