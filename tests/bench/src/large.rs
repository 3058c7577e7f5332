//! A feed of large objects, beside one that is in use.

use kubebus_sandbox::{Builder, eventually_within};
use serde_json::json;
use tokio::time::{Duration, Instant};

const MEMORY_LIMIT: u64 = 256 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// How many ConfigMaps of 1 MB.
    #[arg(long, default_value_t = 500)]
    objects: usize,
}

pub async fn run(sandbox: Builder, Args { objects }: Args) -> bool {
    let sandbox = sandbox.nats_config("max_payload: 4MB").start().await;
    let data = json!({"k": "x".repeat(1_000_000)});
    for number in 0..objects {
        let metadata = json!({"name": format!("c{number}")});
        sandbox
            .api()
            .create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}))
            .await;
    }
    let [first, second, _writer, renewer] =
        sandbox.start_services(["watcher", "watcher", "writer", "lease-renewer"]).await;
    // Until the second watcher has settled in, the feed of nodes may move to it.
    tokio::time::sleep(Duration::from_secs(8)).await;
    let said_before = renewer.log().len();

    let began = Instant::now();
    let tail = sandbox.kubebus(["tail", "cm"]).spawn();
    eventually_within("the feed to be live", Duration::from_secs(300), async || {
        tail.log().contains("following")
    })
    .await;
    println!("{objects} ConfigMaps of 1 MB were loaded in {:.1?}", began.elapsed());
    let peak = first.peak_rss().max(second.peak_rss());
    let interruptions = renewer.log()[said_before..].matches("feed Node is").count();
    let revocations = (first.log() + &second.log()).matches("was revoked").count();
    println!("the watcher's peak memory        {} MiB", peak >> 20);
    println!("changes of the other feed's state {interruptions}");
    println!("watchers revoked                 {revocations}");
    peak < MEMORY_LIMIT && interruptions + revocations == 0
}
