//! Keys that would wait for ever, run without end, or never run.

use std::time::Duration;

use clap::Parser;
use kubebus_runtime::{Feed, Metadata, Plan, Process, Worker};
use kubebus_sandbox::{Sandbox, Service, consistently, eventually};
use serde_json::{Value, json};

use super::{Running, mark_done};
use crate::foundation::{config_map, config_maps, host};
use crate::harness::{Group, Suite};

/// Set in the process that runs the worker which never decides.
const WORKER_PROCESS: &str = "STUCK_WORKER";

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Rig::start, |rig| &rig.sb)
            .shared(a_decision_that_never_returns_fails_the_liveness_probe)
            .shared(a_shadow_that_asks_for_a_zero_timer_makes_one_dry_run)
            .shared(a_key_at_the_limit_of_feeds_is_woken_when_there_is_room)
            .shared(a_finalizer_gets_its_pass_from_the_next_owner),
    );
    if std::env::var_os(WORKER_PROCESS).is_some() {
        suite.test(run_stuck_worker);
    }
}

struct Rig {
    _services: (Service, Service),
    sb: Sandbox,
}

impl Rig {
    async fn start() -> Self {
        let sb = crate::sandbox().start().await;
        let services = tokio::join!(
            sb.kubebus(["watcher", "--allow-kinds=ConfigMap"]).start(),
            sb.kubebus(["writer", "--allow-worker=*"]).start()
        );
        Self { _services: services, sb }
    }
}

async fn run_stuck_worker() {
    let worker = Worker::new("stuck", "test");
    worker.handle().add_key("endless".into());
    let never = |_: &kubebus_runtime::Context| loop {
        std::thread::park();
    };
    Process::parse_from(["stuck"]).run("stuck", async |host| worker.run(host, never).await).await.unwrap();
}

async fn a_decision_that_never_returns_fails_the_liveness_probe(Rig { sb, .. }: &Rig) {
    let command = sb.command(std::env::current_exe().unwrap(), ["--nocapture", "run_stuck_worker"]);
    let worker = command.env(WORKER_PROCESS, "1").env("TOKIO_WORKER_THREADS", "4").spawn();
    eventually("the worker to serve", async || worker.get("/healthz").await).await;
    let failure = eventually("the probe to fail", async || worker.get("/healthz").await.err()).await;
    assert!(failure.contains("503") && failure.contains("endless"), "{failure}");
}

async fn a_shadow_that_asks_for_a_zero_timer_makes_one_dry_run(Rig { sb, .. }: &Rig) {
    sb.api().create_namespace("eager").await;
    sb.api().create(config_map("eager", "a", Value::Null)).await;
    let mut host = host(&sb.nats_url());
    host.shadow = true;
    let shadow = Running::over_maps("eager", host, |map| mark_done(map).again_in(Duration::ZERO));
    eventually("a pass", async || shadow.passes() > 0).await;
    consistently("no second pass", Duration::from_secs(3), async || shadow.passes() == 1).await;
}

async fn a_key_at_the_limit_of_feeds_is_woken_when_there_is_room(Rig { sb, .. }: &Rig) {
    let mut worker = Worker::new("greedy", "test");
    let feeds = worker.feed_set::<Value>().build();
    // The watcher refuses these, so they cost little.
    feeds.keep((0..256).map(|number| Feed::new("v1", "Pod").namespace(&format!("n{number}"))));
    worker.handle().add_key("one-more".into());
    let set = feeds.clone();
    let (refuse, refused) = tokio::sync::watch::channel(false);
    let running = Running::start(worker, host(&sb.nats_url()), move |cx| {
        let store = cx.store(&set, &config_maps("default")).inspect_err(|_| _ = refuse.send(true))?;
        cx.all(&store)?;
        Ok(Plan::none())
    });
    eventually("the limit to be met", async || *refused.borrow()).await;
    feeds.keep([]);
    eventually("the key to get its feed", async || running.passes() > 0).await;
}

/// A deletion alone is seen by no replica that starts later. This is the documented way to be sure of a pass.
async fn a_finalizer_gets_its_pass_from_the_next_owner(Rig { sb, .. }: &Rig) {
    #[derive(PartialEq, serde::Deserialize)]
    struct Finalized {
        metadata: Metadata,
    }
    sb.api().create_namespace("tidy").await;
    let mut object = config_map("tidy", "a", Value::Null);
    object["metadata"]["finalizers"] = json!(["example.com/tidy"]);
    sb.api().create(object).await;
    sb.api().delete("v1", "ConfigMap", "tidy/a").await;

    let mut worker = Worker::new("tidy", "test");
    let maps = worker.feed::<Finalized>(config_maps("tidy")).keys(|map| [map.key()]).build();
    let _running = Running::start(worker, host(&sb.nats_url()), move |cx| {
        let ending = cx.get(&maps, cx.key())?.filter(|map| map.metadata.deletion_timestamp.is_some());
        Ok(Plan::none().write_all(ending.map(|map| map.patch(json!({"metadata": {"finalizers": null}})))))
    });
    eventually("the object to go", async || sb.api().get("v1", "ConfigMap", "tidy/a").await.is_none()).await;
}
