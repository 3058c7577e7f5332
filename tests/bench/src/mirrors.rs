//! One manifest edit on many simulated nodes, while their Leases are renewed; then a restart.

use std::collections::HashMap;
use std::fs;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use kubebus_sandbox::{Builder, PATIENCE, Sandbox, eventually_within};
use serde_json::Value;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::nodes::{follow, record::Record};

/// A Lease is renewed every 10 s. One that misses a whole turn is late.
const LATE: Duration = Duration::from_secs(20);
const PATIENCE_PER_NODE: Duration = Duration::from_millis(300);

#[derive(clap::Args)]
pub struct Args {
    /// How many nodes.
    #[arg(long, default_value = "1000")]
    nodes: NonZeroUsize,
}

/// What the API server's watch showed of the pods.
#[derive(Default)]
struct Pods {
    /// By name, the image of each pod that was created, with "-" for a deletion.
    history: HashMap<String, Vec<String>>,
}

impl Pods {
    fn note(&mut self, event: &Value) {
        let text = |pointer| event.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let step = match text("/type") {
            "ADDED" => text("/object/spec/containers/0/image"),
            "DELETED" => "-",
            _ => return,
        };
        self.history.entry(text("/object/metadata/name").into()).or_default().push(step.into());
    }

    fn running(&self, image: &str) -> usize {
        self.history.values().filter(|steps| steps.last().is_some_and(|last| last == image)).count()
    }

    fn replaced_once(&self) -> usize {
        self.history.values().filter(|steps| **steps == ["agent:1", "-", "agent:2"]).count()
    }
}

pub fn manifest(image: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Pod\nmetadata: {{name: agent}}\nspec:\n  containers: [{{name: main, image: '{image}'}}]\n"
    )
}

pub async fn run(sandbox: Builder, Args { nodes }: Args) -> bool {
    let (sandbox, nodes) = (sandbox.controller_manager().start().await, nodes.get());
    let limit = PATIENCE + PATIENCE_PER_NODE.mul_f64(nodes as f64);
    let api = sandbox.api();
    let _others = sandbox.start_services(["watcher", "writer", "lease-renewer"]).await;
    let mut checkers = sandbox.start_services(["hash-checker", "hash-checker"]).await;
    api.create_nodes("node", nodes).await;
    eventually_within("every node to be Ready", limit, async || api.ready_nodes().await == nodes).await;
    println!("{nodes} nodes are Ready");

    let (record, pods) = (Arc::new(Mutex::new(Record::default())), Arc::new(Mutex::new(Pods::default())));
    let (mut events, noted) = (api.watch("v1", "Pod", "default").await, pods.clone());
    let watches = [
        follow(api, "v1", "Node", &record, |record, event| record.node(event)).await,
        follow(api, "coordination.k8s.io/v1", "Lease", &record, |record, event| {
            record.lease(event, Instant::now())
        })
        .await,
        tokio::spawn(async move {
            while let Some(event) = events.next().await {
                noted.lock().unwrap().note(&event);
            }
        }),
    ];

    let dir = sandbox.dir().join("manifests");
    fs::create_dir(&dir).expect("make the directory");
    let command = sandbox.kubebus(["manifests", "publish", "--node-selector=type=kwok", "--dir"]);
    let mut publisher = command.arg(&dir).start().await;
    for (image, what) in [("agent:1", "created"), ("agent:2", "replaced")] {
        let began = Instant::now();
        fs::write(dir.join("agent.yaml"), manifest(image)).expect("write the manifest");
        eventually_within("every mirror pod", limit, async || {
            let running = pods.lock().unwrap().running(image);
            if running == nodes { Ok(()) } else { Err(running) }
        })
        .await;
        println!("{nodes} mirror pods were {what} in {:.1?}", began.elapsed());
    }
    println!("a check took {:.0?}", clean_check(&sandbox, limit).await);
    let peak_rss = checkers.iter().map(|checker| checker.peak_rss()).max().unwrap_or_default();

    for service in checkers.iter_mut().chain([&mut publisher]) {
        service.kill();
        service.restart();
    }
    let began = Instant::now();
    clean_check(&sandbox, limit).await;
    println!(
        "both replicas and the publisher were killed; the check was clean after {:.1?}",
        began.elapsed()
    );
    // Long enough for a stray write to show, and for every Lease to have another turn.
    tokio::time::sleep(LATE).await;

    assert!(
        !watches.iter().any(JoinHandle::is_finished),
        "the API server ended a watch, so events are missing"
    );
    let mut writes = 0.0;
    for checker in &checkers {
        writes += checker.metrics().await.sum("kubebus_mirror_writes_total", &[]);
    }
    let (record, once) = (record.lock().unwrap(), pods.lock().unwrap().replaced_once());
    let (gap, node) = record.longest_gap(Instant::now());
    println!("\nreplaced exactly once     {once} of {nodes}");
    println!("writes after the restart  {writes:.0}");
    println!("longest renewal gap       {gap:.1?} ({node})");
    println!("went NotReady             {}", record.lapsed().len());
    println!("peak RSS of a replica     {:.1} MB", peak_rss as f64 / 1e6);
    let passed = once == nodes && writes == 0.0 && gap < LATE && record.lapsed().is_empty();
    if !passed {
        sandbox.print_log_tails();
    }
    passed
}

/// Waits for a check with no findings, and gives how long that one took.
async fn clean_check(sandbox: &Sandbox, limit: Duration) -> Duration {
    eventually_within("a clean check", limit, async || {
        let began = Instant::now();
        let output = sandbox.kubebus(["manifests", "check"]).output().await;
        if output.code == Some(0) { Ok(began.elapsed()) } else { Err(format!("{:.400}", output.stdout)) }
    })
    .await
}
