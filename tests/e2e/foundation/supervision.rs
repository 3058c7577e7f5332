//! A panic in a background task is never silent.

use kubebus_runtime::{Plan, Worker};
use kubebus_sandbox::eventually_eq;
use serde::Deserialize;
use serde_json::json;

use super::{config_map, config_maps, host};
use crate::harness::Suite;

/// Set to the NATS URL in the process that runs the worker.
const WORKER_PROCESS: &str = "FRAGILE_WORKER_NATS_URL";

pub fn register(suite: &mut Suite) {
    suite.test(a_worker_whose_cache_stopped_following_does_not_live_on);
}

/// It panics when two versions of an object are compared, which the task that follows the feed does.
#[derive(Deserialize)]
struct Fragile {}

impl PartialEq for Fragile {
    fn eq(&self, _: &Self) -> bool {
        panic!("this panic is part of the test")
    }
}

async fn run_fragile_worker(nats_url: &str) {
    let mut worker = Worker::new("fragile", "test");
    let _maps = worker.feed::<Fragile>(config_maps("fragile")).keys(|map| [map.key()]).build();
    let decide = |cx: &kubebus_runtime::Context| {
        eprintln!("a pass over {}", cx.key());
        Ok(Plan::none())
    };
    worker.run(host(nats_url), decide).await.unwrap();
}

/// The worker needs a process of its own, so the test runs itself again.
async fn a_worker_whose_cache_stopped_following_does_not_live_on() {
    if let Ok(nats_url) = std::env::var(WORKER_PROCESS) {
        return run_fragile_worker(&nats_url).await;
    }
    let sb = crate::sandbox().start().await;
    sb.api().create_namespace("fragile").await;
    sb.api().create(config_map("fragile", "a", json!({}))).await;
    let _watcher = sb.kubebus(["watcher"]).start().await;
    let _writer = sb.kubebus(["writer", "--allow-worker=fragile"]).start().await;
    let this_test = ["--nocapture", "a_worker_whose_cache_stopped_following_does_not_live_on"];
    let worker =
        sb.command(std::env::current_exe().unwrap(), this_test).env(WORKER_PROCESS, sb.nats_url()).spawn();
    worker.logged("a pass over fragile/a").await;

    sb.api().patch("v1", "ConfigMap", "fragile/a", json!({"data": {"k": "v"}})).await;
    eventually_eq("the worker's exit code", Some(101), async || worker.exit_status()?.code()).await;
    assert!(worker.log().contains("this panic is part of the test"));
}
