//! The promises of the bus, the watcher, the writer and the runtime.

mod claims;
mod feeds;
mod limits;
mod passes;
mod recovery;
mod start_up;
mod supervision;
mod writes;

use std::{collections::BTreeMap, sync::Arc};

use clap::Parser;
use kubebus_bus::{
    Bus, Role,
    feed::{Change, Sink, Status, follow},
};
use kubebus_protocol::feed::Op;
use kubebus_runtime::{Feed, Host, Process};
use kubebus_sandbox::eventually_eq;
use kubebus_telemetry::Health;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::harness::Suite;

pub const WIDGET: &str = "example.com/v1";

pub fn register(suite: &mut Suite) {
    recovery::register(suite);
    start_up::register(suite);
    claims::register(suite);
    feeds::register(suite);
    passes::register(suite);
    writes::register(suite);
    limits::register(suite);
    supervision::register(suite);
}

/// What a worker inside the test process runs with.
pub fn host(nats_url: &str) -> Host {
    let process = Process::parse_from(["test", "--nats-url", nats_url, "--cluster", "default"]);
    Host::new(process.bus, process.member, Health::default(), CancellationToken::new())
}

pub async fn connect(nats_url: &str, identity: &str, role: Role) -> Bus {
    host(nats_url).connect(identity, role).await.unwrap().unwrap()
}

pub fn config_map(namespace: &str, name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": namespace, "name": name}, "data": data})
}

pub fn config_maps(namespace: &str) -> Feed {
    Feed::new("v1", "ConfigMap").namespace(namespace)
}

/// A CRD whose last version is the stored one.
pub fn widgets(versions: &[&str]) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version = |name: &&str| json!({"name": name, "served": true, "storage": Some(name) == versions.last(), "schema": schema, "subresources": {"status": {}}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "widgets.example.com"},
        "spec": {
            "group": "example.com",
            "scope": "Namespaced",
            "names": {"kind": "Widget", "plural": "widgets"},
            "versions": Vec::from_iter(versions.iter().map(version)),
        },
    })
}

/// A consumer of one feed that keeps everything it was told.
pub struct Consumer {
    pub seen: Arc<Mutex<Seen>>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
pub struct Seen {
    pub status: Status,
    pub statuses: Vec<Status>,
    pub objects: BTreeMap<String, Change>,
    pub changes: Vec<Change>,
    /// The names and resourceVersions at each moment when the feed was complete.
    pub snapshots: Vec<BTreeMap<String, u64>>,
}

struct Recorder(Arc<Mutex<Seen>>);

impl Seen {
    fn snapshot(&mut self) {
        if self.status.state.is_complete() {
            let versions = self
                .objects
                .iter()
                .map(|(name, change)| (name.clone(), change.resource_version.parse().unwrap()));
            self.snapshots.push(versions.collect());
        }
    }
}

impl Sink for Recorder {
    fn restart(&mut self) {
        self.0.lock().objects.clear();
    }

    fn change(&mut self, change: Change) {
        let mut seen = self.0.lock();
        seen.changes.push(change.clone());
        _ = if change.op == Op::Delete {
            seen.objects.remove(&change.name)
        } else {
            seen.objects.insert(change.name.clone(), change)
        };
        seen.snapshot();
    }

    fn status(&mut self, status: &Status) {
        let mut seen = self.0.lock();
        seen.status = status.clone();
        seen.statuses.push(status.clone());
        seen.snapshot();
    }
}

impl Consumer {
    pub fn start(bus: &Bus, feed: Feed) -> Self {
        let bus = bus.clone();
        let seen = Arc::<Mutex<Seen>>::default();
        let mut recorder = Recorder(seen.clone());
        let task = tokio::spawn(async move { match follow(&bus, &feed, &mut recorder).await {} });
        Self { seen, _task: AbortOnDropHandle::new(task) }
    }

    pub async fn becomes(&self, word: &str) -> Status {
        eventually_eq("the feed's state", word, async || self.seen.lock().status.word()).await;
        self.seen.lock().status.clone()
    }

    /// Waits until the feed is complete with exactly these objects, in the order of their names.
    pub async fn holds(&self, names: &[&str]) {
        let expected = Some(Vec::from_iter(names.iter().map(|name| name.to_string())));
        eventually_eq("the feed's objects", expected, async || {
            let seen = self.seen.lock();
            seen.status.state.is_complete().then(|| Vec::from_iter(seen.objects.keys().cloned()))
        })
        .await;
    }

    pub fn last_change(&self, name: &str) -> Change {
        self.seen.lock().changes.iter().rfind(|change| change.name == name).unwrap().clone()
    }

    pub fn body(&self, name: &str) -> Value {
        kubebus_protocol::codec::decode(&self.last_change(name).body).unwrap()
    }
}
