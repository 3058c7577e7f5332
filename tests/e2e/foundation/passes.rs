//! The runtime, through workers written against its public API.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use kubebus_bus::{Bucket, Role, Roster};
use kubebus_protocol::shard::SHARDS;
use kubebus_runtime::{Context, Feed, Halt, Host, Key, Metadata, Plan, Store, Target, Worker};
use kubebus_sandbox::{Proxy, Sandbox, Service, consistently, eventually_eq};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::{config_map, config_maps, connect, host};
use crate::harness::{Group, Suite};

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Rig::start, |rig| &rig.sb)
            .shared(each_key_has_one_owner_and_is_handed_over)
            .shared(a_change_to_anything_read_runs_the_key)
            .shared(a_panic_or_a_bad_object_costs_one_key)
            .shared(feeds_and_gets_can_be_asked_for_in_a_pass)
            .exclusive(a_key_reads_its_own_writes_though_the_feed_is_late),
    );
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
struct Map {
    metadata: Metadata,
    data: Data,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
struct Data {
    count: String,
    /// Any other text makes the object undecodable.
    mode: Option<Mode>,
}

#[derive(PartialEq, Deserialize)]
#[serde(try_from = "String")]
enum Mode {
    Panic,
}

impl TryFrom<String> for Mode {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        assert_ne!(text, "panic while decoding", "this panic is part of the test");
        if text == "Panic" { Ok(Self::Panic) } else { Err(text) }
    }
}

type Log<T> = Arc<Mutex<Vec<T>>>;

/// A replica of a worker whose keys are the ConfigMaps of the namespace that has its name.
fn replica(
    sb: &Sandbox,
    name: &str,
    decide: impl Fn(&Context, &Store<Map>) -> Result<Plan, Halt> + Send + Sync + 'static,
) -> (Host, AbortOnDropHandle<()>) {
    let mut worker = Worker::new(name, "test");
    let host = host(&sb.nats_url());
    let maps = worker.feed::<Map>(config_maps(name)).keys(|map| [map.key()]);
    let maps = maps.index("group", |map| map.metadata.labels.get("group").cloned()).build();
    let running = worker.run(host.clone(), move |cx| decide(cx, &maps));
    (host, AbortOnDropHandle::new(tokio::spawn(async { running.await.unwrap() })))
}

async fn count(sb: &Sandbox, key: &str, expected: &str) {
    eventually_eq(key, expected, async || sb.api().field("v1", "ConfigMap", key, "/data/count").await).await;
}

/// A writer, and a watcher that reaches the API server through the proxy.
struct Rig {
    _services: (Service, Service),
    proxy: Proxy,
    sb: Sandbox,
}

impl Rig {
    async fn start() -> Self {
        let sb = crate::sandbox().start().await;
        let (proxy, kubeconfig) = sb.control_plane().proxy().await;
        let services = tokio::join!(
            sb.kubebus(["watcher"]).kubeconfig(kubeconfig).start(),
            sb.kubebus(["writer", "--allow-worker=*"]).start()
        );
        Self { _services: services, proxy, sb }
    }
}

/// Waits until a worker has so many replicas, all warm, that hold equal shares of the shards.
async fn shards_are_split(sb: &Sandbox, worker: &str, replicas: usize) {
    let bus = connect(&sb.nats_url(), "probe", Role::Worker).await;
    let roster = Roster::follow(Bucket::of(&bus, &worker.parse().unwrap()));
    eventually_eq("the shards of each replica", vec![SHARDS / replicas; replicas], async || {
        let view = roster.view().borrow().clone();
        let held = |member: &str| view.claims.values().filter(|claim| claim.entry.member == member).count();
        Vec::from_iter(view.active().filter(|(_, seen)| !seen.entry.cold).map(|(id, _)| held(id)))
    })
    .await;
}

async fn each_key_has_one_owner_and_is_handed_over(Rig { sb, .. }: &Rig) {
    const KEYS: usize = 40;
    const ROUNDS: usize = 10;
    let api = sb.api();
    let names = Vec::from_iter((0..KEYS).map(|number| format!("c{number}")));
    api.create_namespace("sharded").await;
    api.create_all(names.iter().map(|name| config_map("sharded", name, Value::Null)).collect()).await;
    let start = || {
        // The key of each pass, and the count that it read.
        let passes = Log::<(Key, String)>::default();
        let log = passes.clone();
        let running = replica(sb, "sharded", move |cx, maps| {
            let count = cx.get(maps, cx.key())?.map(|map| map.data.data.count.clone());
            log.lock().push((cx.key().clone(), count.unwrap_or_default()));
            Ok(Plan::none().again_in(Duration::from_millis(100)))
        });
        (passes, running)
    };
    let (first, _running) = start();
    // Two cold replicas would split the shards, and move them again when one of them is warm before the other.
    shards_are_split(sb, "sharded", 1).await;
    let (second, (leaving, left)) = start();
    shards_are_split(sb, "sharded", 2).await;

    let keys = |log: &Log<(Key, String)>| BTreeSet::from_iter(log.lock().iter().map(|(key, _)| key.clone()));
    let forget = || [&first, &second].map(|log| log.lock().clear());
    let every_key_runs_with = async |count: &str| {
        eventually_eq(&format!("the keys that ran with the count {count:?}"), KEYS, async || {
            let passes = [&first, &second].into_iter().flat_map(|log| log.lock().clone());
            BTreeSet::from_iter(passes.filter(|(_, read)| read == count).map(|(key, _)| key)).len()
        })
        .await;
    };
    // From here on every pass is remembered. Timers alone run the keys at first, and then changes do.
    forget();
    every_key_runs_with("").await;
    for round in (1..=ROUNDS).map(|round| round.to_string()) {
        let change = async |name| {
            api.patch("v1", "ConfigMap", &format!("sharded/{name}"), json!({"data": {"count": round}})).await
        };
        join_all(names.iter().map(change)).await;
        every_key_runs_with(&round).await;
    }
    let [ours, theirs] = [&first, &second].map(keys);
    assert!(!ours.is_empty() && !theirs.is_empty(), "one replica ran every key");
    assert!(ours.is_disjoint(&theirs), "both replicas ran {:?}", &ours & &theirs);

    leaving.shutdown.cancel();
    left.await.unwrap();
    forget();
    eventually_eq("the keys of the remaining replica", KEYS, async || keys(&first).len()).await;
}

fn grouped(namespace: &str, name: &str, data: Value) -> Value {
    let mut object = config_map(namespace, name, data);
    object["metadata"]["labels"] = json!({"group": "head"});
    object
}

/// Writes into each object how many others name it as their group.
fn count_members(cx: &Context, maps: &Store<Map>) -> Result<Plan, Halt> {
    let Some(map) = cx.get(maps, cx.key())? else { return Ok(Plan::none()) };
    assert!(map.data.data.mode != Some(Mode::Panic), "this panic is part of the test");
    let count = cx.list(maps, "group", &map.name)?.len().to_string();
    Ok(Plan::none().write_if(map.data.data.count != count, || map.patch(json!({"data": {"count": count}}))))
}

async fn a_change_to_anything_read_runs_the_key(Rig { sb, .. }: &Rig) {
    sb.api().create_namespace("tracked").await;
    let _running = replica(sb, "tracked", count_members);
    sb.api().create(config_map("tracked", "head", Value::Null)).await;
    count(sb, "tracked/head", "0").await;
    sb.api().create_all(["a", "b"].map(|name| grouped("tracked", name, Value::Null)).into()).await;
    count(sb, "tracked/head", "2").await;
    sb.api().patch("v1", "ConfigMap", "tracked/a", json!({"metadata": {"labels": {"group": "b"}}})).await;
    count(sb, "tracked/head", "1").await;
    count(sb, "tracked/b", "1").await;
    sb.api().delete("v1", "ConfigMap", "tracked/b").await;
    count(sb, "tracked/head", "0").await;
}

async fn a_panic_or_a_bad_object_costs_one_key(Rig { sb, .. }: &Rig) {
    sb.api().create_namespace("faulty").await;
    let objects = vec![
        config_map("faulty", "panics", json!({"mode": "Panic"})),
        config_map("faulty", "explosive", json!({"mode": "panic while decoding"})),
        grouped("faulty", "undecodable", json!({"mode": "?"})),
        config_map("faulty", "head", Value::Null),
        config_map("faulty", "sound", Value::Null),
    ];
    sb.api().create_all(objects).await;
    let _running = replica(sb, "faulty", count_members);
    count(sb, "faulty/sound", "0").await;
    consistently(
        "a list with an unreadable member to be unknown, not short",
        Duration::from_secs(1),
        async || sb.api().field("v1", "ConfigMap", "faulty/head", "/data/count").await.is_null(),
    )
    .await;
    for name in ["panics", "explosive", "undecodable"] {
        sb.api().patch("v1", "ConfigMap", &format!("faulty/{name}"), json!({"data": {"mode": null}})).await;
        count(sb, &format!("faulty/{name}"), "0").await;
    }
    count(sb, "faulty/head", "1").await;
}

async fn feeds_and_gets_can_be_asked_for_in_a_pass(Rig { sb, .. }: &Rig) {
    sb.api().create_namespace("dynamic").await;
    let mut worker = Worker::new("dynamic", "test");
    let maps = worker.feed::<Map>(config_maps("dynamic")).keys(|map| [map.key()]).build();
    let others = worker.feed_set::<BTreeMap<String, Value>>().build();
    let running = worker.run(host(&sb.nats_url()), move |cx| {
        let Some(map) = cx.get(&maps, cx.key())? else { return Ok(Plan::none()) };
        let accounts =
            cx.all(&cx.store(&others, &Feed::new("v1", "ServiceAccount").namespace(&map.namespace))?)?;
        let namespace = cx.fresh::<Value>(Target::new("v1", "Namespace", "", &map.name))?;
        let count = format!("{} {}", accounts.len(), namespace.is_some());
        Ok(Plan::none()
            .write_if(map.data.data.count != count, || map.patch(json!({"data": {"count": count}}))))
    });
    let _running = AbortOnDropHandle::new(tokio::spawn(running));
    sb.api()
        .create_all(["default", "nowhere"].map(|name| config_map("dynamic", name, Value::Null)).into())
        .await;
    count(sb, "dynamic/default", "1 true").await;
    sb.api().create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"namespace": "dynamic", "name": "x"}})).await;
    count(sb, "dynamic/nowhere", "2 false").await;
}

async fn a_key_reads_its_own_writes_though_the_feed_is_late(Rig { sb, proxy, .. }: &mut Rig) {
    sb.api().create_namespace("counting").await;
    sb.api().create(config_map("counting", "a", json!({"count": "0"}))).await;
    let read = Log::<u32>::default();
    let limit = Arc::new(Mutex::new(20));
    let log = read.clone();
    let ceiling = limit.clone();
    let _running = replica(sb, "counting", move |cx, maps| {
        let Some(map) = cx.get(&maps.last_known(), cx.key())? else { return Ok(Plan::none()) };
        let count: u32 = map.data.data.count.parse().unwrap();
        if count >= *ceiling.lock() {
            return Ok(Plan::none().again_in(Duration::from_millis(50)));
        }
        log.lock().push(count);
        Ok(Plan::from(map.patch(json!({"data": {"count": (count + 1).to_string()}})))
            .again_in(Duration::ZERO))
    });
    count(sb, "counting/a", "20").await;
    proxy.stall();
    *limit.lock() = 22;
    count(sb, "counting/a", "22").await;
    let mut read = read.lock().clone();
    // On a starved machine a paused replica retries a write that it never sent.
    let passes = read.len();
    read.dedup();
    assert_eq!(read, Vec::from_iter(0..22));
    assert!(passes <= 26, "{passes} passes made 22 writes");
}
