//! How late a change reaches a cache when the watcher is far from NATS.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use clap::Parser;
use kubebus_runtime::{Bus, Feed, Key, Process, StandaloneStore, Store};
use kubebus_sandbox::{Api, PATIENCE, eventually};
use serde::Deserialize;
use serde_json::json;
use tokio::time::{Instant, timeout};

use super::figure::{Figure, Samples, Target};
use super::stage::{Setup, at_rate};

const ROUND_TRIP: Duration = Duration::from_millis(200);
const RATES: [usize; 2] = [8, 50];
const SECONDS: usize = 8;

#[derive(Deserialize, PartialEq)]
struct Nothing {}

pub async fn run(setup: &Setup) -> Vec<Figure> {
    let sandbox = setup.sandbox.clone().start().await;
    let link = sandbox.nats().proxy().await;
    link.delay(ROUND_TRIP / 2);
    let _watcher = sandbox.kubebus(["watcher"]).nats_url(link.nats_url()).start().await;
    let options = Process::parse_from(["bench", "--nats-url", &sandbox.nats_url()]).bus;
    let bus = Bus::connect_once(&options, "bench-distance").await.expect("connect to NATS");
    let feed = Feed::new("v1", "ConfigMap").namespace("default");
    let maps = StandaloneStore::<Nothing>::start(&bus, feed).expect("follow a valid feed");
    eventually("the feed to be live", async || maps.served().is_ok()).await;

    let (mut figures, mut made) = (Vec::new(), 0);
    for rate in RATES {
        let mut medians = Samples::default();
        for _ in 0..setup.runs {
            let numbers = made..made + rate * SECONDS;
            made = numbers.end;
            medians.push(lateness(sandbox.api(), &maps, rate, numbers).await.median());
        }
        let work = format!("NATS 200 ms from the watcher, {rate} changes a second: round trips late");
        figures.push(Figure::new(work, &medians).target(Target::NeverOver(1.5)));
    }
    figures
}

/// For each new ConfigMap, the round trips from just before its creation until the cache has it.
async fn lateness(api: &Api, maps: &Store<Nothing>, rate: usize, numbers: Range<usize>) -> Samples {
    let (count, mut changes, sent) = (numbers.len(), maps.changes(), RefCell::new(HashMap::new()));
    let creating = at_rate(rate as f64, numbers, async |number| {
        let name = format!("m{number}");
        sent.borrow_mut().insert(Key::new("default", &name), Instant::now());
        api.create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}})).await;
    });
    let seeing = async {
        let mut late = Samples::default();
        while late.0.len() < count {
            changes.changed().await.expect("the cache was stopped");
            for (_, began) in sent.borrow_mut().extract_if(|key, _| matches!(maps.get(key), Ok(Some(_)))) {
                late.push(began.elapsed().div_duration_f64(ROUND_TRIP));
            }
        }
        late
    };
    tokio::join!(creating, timeout(PATIENCE, seeing)).1.expect("a change did not arrive")
}
