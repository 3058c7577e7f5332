//! The write budget, and what no guard and no flood may do to Leases.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use futures::{StreamExt, future::join_all};
use jiff::Timestamp;
use kubebus_runtime::{Code, Feed, Intent, Plan, Worker};
use kubebus_sandbox::{PATIENCE, eventually, eventually_eq};
use serde::Deserialize;
use serde_json::json;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{Fleet, Rig, config_map};

const COORDINATION: &str = "coordination.k8s.io/v1";

/// lease-renewer may write once a second here.
pub async fn nodes_join_on_a_tiny_budget(Fleet { rig, nodes, .. }: &Fleet) {
    rig.all_turn_ready(nodes).await;
    let mut refused = Vec::new();
    for writer in &rig.writers {
        let metrics = writer.metrics().await;
        let of = |verb| [("worker", "lease-renewer"), ("outcome", "over-budget"), ("verb", verb)];
        refused.push(
            ["patch", "create", "heartbeat"].map(|verb| metrics.sum("kubebus_intents_total", &of(verb))),
        );
    }
    assert!(refused.iter().any(|[status, ..]| *status > 0.0), "the budget was never reached");
    assert!(refused.iter().all(|[_, leases @ ..]| *leases == [0.0; 2]), "{refused:?}");
}

/// A replica counts its peers whenever it reports a hold.
async fn replicas_know_of_each_other(rig: &Rig) {
    eventually_eq("the writers", 2, async || rig.roster.view().borrow().eligible().len()).await;
    rig.run(&["pause", "witness"]).await;
    for writer in &rig.writers {
        let held = async || writer.metrics().await.sum("kubebus_worker_held", &[("worker", "witness")]);
        eventually_eq("a report of the hold", 1.0, held).await;
    }
}

pub async fn a_budget_covers_both_replicas(Fleet { rig, .. }: &Fleet) {
    rig.sb.api().create_namespace("eager").await;
    replicas_know_of_each_other(rig).await;
    let eager = rig.client("eager").await;
    let began = Instant::now();
    let creates = (0..200).map(|n| eager.send(Intent::create(config_map("eager", &format!("c{n}")))));
    let refusals: Vec<_> = join_all(creates).await.into_iter().filter_map(Result::err).collect();
    let over: Vec<_> = refusals.iter().filter(|refusal| refusal.code == Code::OverBudget).collect();
    let admitted = 200 - over.len();
    let most = 5.0 * (10.0 + began.elapsed().as_secs_f64());
    assert!(admitted >= 50 && admitted as f64 <= most, "{admitted} of at most {most}");
    assert!(over.iter().all(|refusal| refusal.message.contains("--write-budget")));
    assert!(over.iter().any(|refusal| !refusal.retry_after().is_zero()));
}

/// The heartbeat comes after a write that is refused, and is due sooner than the refusal says to come back.
pub async fn a_held_worker_keeps_its_heartbeat(Fleet { rig, .. }: &Fleet) {
    #[derive(Deserialize, PartialEq)]
    struct Lease {}
    let api = rig.sb.api();
    api.create_namespace("beating").await;
    api.create(json!({"apiVersion": COORDINATION, "kind": "Lease", "metadata": {"namespace": "beating", "name": "a"}})).await;
    let mut holds = config_map("kube-system", "kubebus-holds");
    holds["data"] = json!({"beater": r#"{"by": "breaker"}"#});
    api.apply(holds).await;
    let everywhere = async || rig.writers.iter().all(|writer| writer.log().contains("beater is held"));
    eventually("both replicas find the hold", everywhere).await;

    let mut worker = Worker::new("beater", "test");
    let passes = Arc::new(AtomicU32::new(0));
    let feed = Feed::new(COORDINATION, "Lease").namespace("beating");
    let leases = worker.feed::<Lease>(feed).keys(|lease| [lease.key()]).build();
    let counted = passes.clone();
    let _running = AbortOnDropHandle::new(tokio::spawn(worker.run(rig.host(), move |cx| {
        let Some(lease) = cx.get(&leases, cx.key())? else { return Ok(Plan::none()) };
        let beats = counted.fetch_add(1, Ordering::Relaxed);
        let beat = lease.patch(json!({"spec": {"leaseTransitions": beats}})).heartbeat();
        let plan = Plan::from(Intent::create(config_map("beating", "never"))).write(beat);
        Ok(plan.again_in(Duration::from_millis(100)))
    })));
    // At one for each wait of 3 s, these would outlast the patience of `eventually`.
    let beats = async || api.field(COORDINATION, "Lease", "beating/a", "/spec/leaseTransitions").await;
    eventually("50 heartbeats", async || beats().await.as_u64() >= Some(50)).await;
    assert_eq!(api.get("v1", "ConfigMap", "beating/never").await, None);
}

/// The flood has no budget, and sends more than the writers' queues hold. Its calls hang in a webhook that
/// never answers, so it keeps every ordinary slot without taking the machine's CPU. The Leases last 16 s.
pub async fn a_flood_leaves_leases_on_time(Fleet { rig, nodes, .. }: &mut Fleet) {
    rig.all_turn_ready(nodes).await;
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let webhook = json!({
        "name": "silent.example.com",
        "clientConfig": {"url": format!("https://{}/", silent.local_addr().unwrap())},
        "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "flood"}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 30,
    });
    let (api_version, kind) = ("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration");
    let hooks = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "silent"}, "webhooks": [webhook]});
    rig.sb.api().create(hooks).await;
    rig.sb.api().create_namespace("flood").await;
    let flood = rig.client("flood").await;
    let mut map = config_map("flood", "");
    map["metadata"]["generateName"] = "c".into();
    let sender = async |_| {
        loop {
            if flood.send(Intent::create(map.clone()).within(Duration::from_secs(60))).await.is_err() {
                tokio::time::sleep(Duration::from_secs(3)).await;
            }
        }
    };
    let renewals = async {
        eventually("the queues overflow", async || rig.intents("flood", "busy").await != [0.0; 2]).await;
        let mut changes = rig.sb.api().watch(COORDINATION, "Lease", "kube-node-lease").await;
        let mut times = HashMap::<_, Vec<Timestamp>>::new();
        while times.values().filter(|times| times.len() >= 3).count() < nodes.len() {
            let lease = changes.next().await.unwrap()["object"].take();
            let renewed = lease["spec"]["renewTime"].as_str().unwrap().parse().unwrap();
            times.entry(lease["metadata"]["name"].to_string()).or_default().push(renewed);
        }
        times
    };
    let times = tokio::select! {
        _ = join_all((0..1100).map(sender)) => unreachable!(),
        times = tokio::time::timeout(PATIENCE, renewals) => times.expect("every Lease is renewed three times"),
    };
    let gaps = times.values().flat_map(|times| times.windows(2)).map(|pair| pair[1].duration_since(pair[0]));
    let longest = gaps.max().unwrap();
    println!("the longest time between renewals, which are due every 4 s: {longest:#}");
    assert!(longest.as_secs() < 16, "a Lease expired: {longest:#}");
    assert_eq!(rig.intents("lease-renewer", "busy").await, [0.0; 2]);
}
