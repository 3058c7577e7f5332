//! A part that is up but useless gives up its work, and trouble in one place stays there.

mod absence;
mod buckets;
mod consumers;
mod listings;
mod own_writes;
mod passes;
mod replicas;
mod revived;
mod store;
mod writes;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use kubebus_bus::Role;
use kubebus_runtime::{Context, Halt, Host, Object, Plan, Worker, Writer};
use kubebus_sandbox::{Prometheus, Sandbox, Service, eventually, eventually_eq, is_ready};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::foundation::{config_maps, connect};
use crate::harness::Suite;

pub fn register(suite: &mut Suite) {
    passes::register(suite);
    writes::register(suite);
    replicas::register(suite);
    store::register(suite);
    absence::register(suite);
    listings::register(suite);
    own_writes::register(suite);
    buckets::register(suite);
    consumers::register(suite);
    revived::register(suite);
}

/// Waits until `doctor` has a warning or a problem that contains each of `words`, and gives all its findings.
async fn doctor_finds(sb: &Sandbox, words: &[&str]) -> Vec<Value> {
    eventually(&format!("the doctor to find {words:?}"), async || {
        let output = sb.kubebus(["doctor", "-o", "json"]).output().await;
        let findings: Vec<Value> = serde_json::from_str(&output.stdout).map_err(|_| output.stderr)?;
        let says = |finding: &Value| {
            finding["level"] != "ok"
                && words.iter().all(|word| finding["message"].as_str().unwrap().contains(word))
        };
        if findings.iter().any(says) { Ok(findings) } else { Err(json!(findings).to_string()) }
    })
    .await
}

/// A Prometheus with the chart's alert rules.
struct Alerts(Prometheus);

impl Alerts {
    /// Returns once each service has been scraped, so that a counter's first increase is seen.
    async fn over(sb: &Sandbox, services: &[&Service]) -> Self {
        let prometheus = Prometheus::start(sb, services.iter().copied()).await;
        let scraped = async || prometheus.query("up == 1").await.unwrap().len();
        eventually_eq("the services that were scraped", services.len(), scraped).await;
        Self(prometheus)
    }

    /// Waits until the alert fires, or only waits out its `for`.
    async fn raise(&self, alert: &str) {
        let query = format!(r#"ALERTS{{alertname="{alert}"}}"#);
        eventually(alert, async || !self.0.query(&query).await.unwrap().is_empty()).await;
    }
}

/// Shows that the watcher, the writer and lease-renewer all work.
async fn a_new_node_turns_ready(sb: &Sandbox, prefix: &str) {
    let name = sb.api().create_nodes(prefix, 1).await.remove(0);
    eventually(&format!("{name} to be Ready"), async || {
        is_ready(&sb.api().get("v1", "Node", &name).await.unwrap())
    })
    .await;
}

async fn client(sb: &Sandbox, worker: &str) -> Writer {
    Writer::new(connect(&sb.nats_url(), worker, Role::Worker).await, "test")
}

fn pod(namespace: &str, name: &str, node: &str) -> Value {
    let spec = json!({"nodeName": node, "containers": [{"name": "c", "image": "i"}]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

/// A worker that runs inside the test.
struct Running {
    passes: Arc<AtomicUsize>,
    _task: AbortOnDropHandle<()>,
}

/// The part of a ConfigMap that the workers here read.
#[derive(PartialEq, serde::Deserialize)]
struct Map {
    #[serde(default, rename = "data")]
    entries: Value,
}

impl Running {
    fn start(
        worker: Worker,
        host: Host,
        decide: impl Fn(&Context) -> Result<Plan, Halt> + Send + Sync + 'static,
    ) -> Self {
        let passes = Arc::<AtomicUsize>::default();
        let counter = passes.clone();
        let running =
            worker.run(host, move |cx| decide(cx).inspect(|_| _ = counter.fetch_add(1, Ordering::SeqCst)));
        Self { passes, _task: AbortOnDropHandle::new(tokio::spawn(async { running.await.unwrap() })) }
    }

    /// A worker whose keys are the ConfigMaps of the namespace that has its name.
    fn over_maps(
        name: &str,
        host: Host,
        decide: impl Fn(&Object<Map>) -> Plan + Send + Sync + 'static,
    ) -> Self {
        let mut worker = Worker::new(name, "test");
        let maps = worker.feed::<Map>(config_maps(name)).keys(|map| [map.key()]).build();
        Self::start(worker, host, move |cx| {
            Ok(cx.get(&maps, cx.key())?.map_or(Plan::none(), |map| decide(&map)))
        })
    }

    /// How many passes have come to a plan.
    fn passes(&self) -> usize {
        self.passes.load(Ordering::SeqCst)
    }
}

/// The plan of a worker that sets `done` in each ConfigMap.
fn mark_done(map: &Object<Map>) -> Plan {
    Plan::none().write_if(map.entries["done"] != "yes", || map.patch(json!({"data": {"done": "yes"}})))
}

async fn is_done(sb: &Sandbox, key: &str) -> bool {
    sb.api().field("v1", "ConfigMap", key, "/data/done").await == "yes"
}
