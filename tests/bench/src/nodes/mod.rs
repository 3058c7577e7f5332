//! Simulated nodes under the real controller manager, with its default timings, while replicas are killed.

pub mod record;

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use kubebus_sandbox::{Api, Builder, PATIENCE, Service, eventually_within};
use serde_json::Value;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

use self::record::Record;

const SERVICES: [&str; 3] = ["watcher", "writer", "lease-renewer"];
/// Added to the time that the nodes get to turn Ready.
const PATIENCE_PER_NODE: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    /// How many nodes.
    #[arg(long, default_value = "1000")]
    nodes: NonZeroUsize,
    /// How long they must stay Ready. All kills fall in the first half, since a lapse takes 50 s to show.
    #[arg(long, default_value = "3m", value_parser = humantime::parse_duration)]
    duration: Duration,
}

/// One replica, with what its killed processes had used.
struct Replica {
    service: Service,
    peak_rss: u64,
    cpu_time: Duration,
}

impl Replica {
    /// Counts the current process. Call it once, at the end of that process's life.
    fn measure(&mut self) {
        self.peak_rss = self.peak_rss.max(self.service.peak_rss());
        self.cpu_time += self.service.cpu_time();
    }
}

pub async fn run(sandbox: Builder, Args { nodes, duration }: Args) -> bool {
    let (sandbox, nodes) = (sandbox.controller_manager().start().await, nodes.get());
    let mut pairs = SERVICES.map(|name| {
        [1, 2].map(|number| {
            let service = sandbox.kubebus([name]).name(format!("{name} {number}")).spawn();
            Replica { service, peak_rss: 0, cpu_time: Duration::ZERO }
        })
    });
    for replica in pairs.as_flattened() {
        replica.service.ready().await;
    }

    let api = sandbox.api();
    let record = Arc::new(Mutex::new(Record::default()));
    let watches = [
        follow(api, "v1", "Node", &record, |record, event| record.node(event)).await,
        follow(api, "coordination.k8s.io/v1", "Lease", &record, |record, event| {
            record.lease(event, Instant::now())
        })
        .await,
    ];
    let created = Instant::now();
    api.create_nodes("node", nodes).await;
    let limit = PATIENCE + PATIENCE_PER_NODE.mul_f64(nodes as f64);
    eventually_within("every node to be Ready and have a Lease", limit, async || {
        let counts = record.lock().unwrap().ready_and_leased();
        if counts == (nodes, nodes) { Ok(()) } else { Err(counts) }
    })
    .await;
    println!("{nodes} nodes were created, Ready and leased in {:.1?}", created.elapsed());

    let start = Instant::now();
    for (turn, pair) in (1..).zip(&mut pairs) {
        sleep_until(start + duration * turn / 6).await;
        // The busier one, so as not to kill a watcher that holds no feed.
        let victim = pair.iter_mut().max_by_key(|replica| replica.service.cpu_time()).expect("two replicas");
        victim.measure();
        victim.service.kill();
        println!("{:>6.1} s  killed {}", start.elapsed().as_secs_f64(), victim.service.name());
        tokio::time::sleep(duration / 12).await;
        victim.service.restart();
        victim.service.ready().await;
        println!("{:>6.1} s  {} is back", start.elapsed().as_secs_f64(), victim.service.name());
    }
    sleep_until(start + duration).await;

    assert!(
        !watches.iter().any(JoinHandle::is_finished),
        "the API server ended a watch, so events are missing"
    );
    let passed = report(&record.lock().unwrap(), start.elapsed());
    println!("\n{:<16} {:>12} {:>8}", "process", "peak RSS, MB", "CPU, s");
    for replica in pairs.as_flattened_mut() {
        replica.measure();
        let (megabytes, seconds) = (replica.peak_rss as f64 / 1e6, replica.cpu_time.as_secs_f64());
        println!("{:<16} {megabytes:>12.1} {seconds:>8.1}", replica.service.name());
    }
    if !passed {
        sandbox.print_log_tails();
    }
    passed
}

/// Feeds the API server's own watch of a kind into the record.
pub async fn follow(
    api: &Api,
    api_version: &str,
    kind: &str,
    record: &Arc<Mutex<Record>>,
    note: fn(&mut Record, &Value),
) -> JoinHandle<()> {
    let (mut events, record) = (api.watch(api_version, kind, "").await, record.clone());
    tokio::spawn(async move {
        while let Some(event) = events.next().await {
            note(&mut record.lock().unwrap(), &event);
        }
    })
}

fn report(record: &Record, elapsed: Duration) -> bool {
    let (gap, node) = record.longest_gap(Instant::now());
    let lapsed = record.lapsed();
    println!("\nran for              {elapsed:.0?}");
    println!("renewals seen        {}", record.renewals());
    println!("longest renewal gap  {gap:.1?} ({node})");
    println!("went NotReady        {}", lapsed.len());
    if !lapsed.is_empty() {
        println!("among them           {}", lapsed.iter().take(10).cloned().collect::<Vec<_>>().join(", "));
    }
    lapsed.is_empty()
}
