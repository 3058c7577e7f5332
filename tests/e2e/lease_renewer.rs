//! lease-renewer, with every service a process of its own.

use std::{collections::BTreeMap, time::Duration};

use futures::StreamExt;
use kubebus_sandbox::{
    Api, Launch, Sandbox, Service, condition, consistently, eventually, eventually_eq, is_ready,
    simulated_node,
};
use serde_json::{Value, json};

use crate::harness::{Group, Suite};

const LEASES: &str = "coordination.k8s.io/v1";
const HOLDER: &str = "kubebus/lease-renewer";
const INTERVAL: Duration = Duration::from_secs(2);

pub fn register(suite: &mut Suite) {
    suite.test(at_rest_each_node_costs_one_put_an_interval_through_restarts_and_a_wipe);
    suite.test(nodes_recover_from_a_lapse_and_from_deletions_that_the_feed_does_not_show);
    suite.group(
        Group::new(Rig::start, |rig| &rig.sb)
            .shared(selection_follows_the_annotation)
            .shared(a_kubelets_lease_gets_an_event_however_old)
            .shared(another_live_holder_is_waited_out)
            .shared(given_capacity_and_an_odd_name_are_kept)
            .shared(one_trace_spans_three_processes),
    );
}

fn renewer(sb: &Sandbox) -> Launch {
    sb.kubebus(["lease-renewer", "--node-lease-duration-seconds=8"])
}

async fn lease(api: &Api, node: &str) -> Value {
    api.get(LEASES, "Lease", &format!("kube-node-lease/{node}")).await.unwrap_or_default()
}

async fn node(api: &Api, name: &str) -> Value {
    api.get("v1", "Node", name).await.unwrap()
}

async fn turns_ready(api: &Api, name: &str) {
    eventually(&format!("{name} to be Ready"), async || is_ready(&node(api, name).await)).await;
}

async fn is_renewed(api: &Api, node: &str) {
    let before = lease(api, node).await["spec"]["renewTime"].clone();
    eventually(&format!("a renewal of {node}"), async || {
        lease(api, node).await["spec"]["renewTime"] != before
    })
    .await;
}

fn held_by(node: &str, holder: &str, seconds: u32) -> Value {
    json!({
        "apiVersion": LEASES,
        "kind": "Lease",
        "metadata": {"namespace": "kube-node-lease", "name": node},
        "spec": {"holderIdentity": holder, "leaseDurationSeconds": seconds, "renewTime": "2020-01-01T00:00:00.000000Z"},
    })
}

/// The three services, each with a detailed log in JSON.
struct Rig {
    watcher: Service,
    renewer: Service,
    writer: Service,
    api: Api,
    sb: Sandbox,
}

impl Rig {
    async fn start() -> Self {
        let sb = crate::sandbox().start().await;
        let verbose =
            |launch: Launch| launch.arg("--log-format=json").arg("--log=info,kubebus=debug").start();
        let (watcher, renewer, writer) = tokio::join!(
            verbose(sb.kubebus(["watcher"])),
            verbose(renewer(&sb)),
            verbose(sb.kubebus(["writer"]))
        );
        Self { watcher, renewer, writer, api: sb.api().clone(), sb }
    }
}

async fn selection_follows_the_annotation(Rig { api, .. }: &Rig) {
    let annotate = async |value: Value| {
        api.patch("v1", "Node", "real", json!({"metadata": {"annotations": {"kwok.x-k8s.io/node": value}}}))
            .await
    };
    api.create(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "real"}})).await;
    api.create(simulated_node("witness")).await;
    turns_ready(api, "witness").await;
    assert!(lease(api, "real").await.is_null() && !is_ready(&node(api, "real").await));
    annotate("fake".into()).await;
    turns_ready(api, "real").await;
    annotate(Value::Null).await;
    for _ in 0..2 {
        is_renewed(api, "witness").await;
    }
    let last = lease(api, "real").await;
    consistently("renewals to have stopped", 2 * INTERVAL, async || lease(api, "real").await == last).await;
}

async fn a_kubelets_lease_gets_an_event_however_old(Rig { api, .. }: &Rig) {
    let before = api.create(held_by("machine", "machine", 1)).await;
    api.create(simulated_node("machine")).await;
    let warnings = async || {
        api.list("v1", "Event", "default")
            .await
            .iter()
            .filter(|event| event["reason"] == "LeaseHeldByKubelet")
            .count()
    };
    eventually_eq("Events", 1, warnings).await;
    consistently("the dead machine to stay visible", 2 * INTERVAL, async || {
        lease(api, "machine").await == before
            && !is_ready(&node(api, "machine").await)
            && warnings().await == 1
    })
    .await;
}

async fn another_live_holder_is_waited_out(Rig { api, .. }: &Rig) {
    api.create(held_by("shared", "someone-else", 6)).await;
    api.create(simulated_node("shared")).await;
    let mut micros = 0;
    consistently(
        "a holder that renews, with a clock years behind, to keep it",
        Duration::from_secs(10),
        async || {
            micros += 1;
            let renewal = json!({"spec": {"renewTime": format!("2020-01-01T00:00:00.{micros:06}Z")}});
            api.patch(LEASES, "Lease", "kube-node-lease/shared", renewal).await["spec"]["holderIdentity"]
                == "someone-else"
        },
    )
    .await;
    assert!(!is_ready(&node(api, "shared").await));
    turns_ready(api, "shared").await;
    let spec = &lease(api, "shared").await["spec"];
    assert_eq!(
        json!([spec["holderIdentity"], spec["leaseTransitions"], spec["leaseDurationSeconds"]]),
        json!([HOLDER, 1, 8])
    );
}

async fn given_capacity_and_an_odd_name_are_kept(Rig { api, .. }: &Rig) {
    let name = format!("{}.{}", ["a"; 125].join("."), "end");
    let mut sized = simulated_node(&name);
    sized["metadata"]["labels"] = json!({});
    sized["status"] = json!({"capacity": {"cpu": "4", "example.com/gpu": "2"}});
    let uid = api.create(sized).await["metadata"]["uid"].clone();
    turns_ready(api, &name).await;
    let allocatable = json!({"cpu": "4", "example.com/gpu": "2", "memory": "1Ti", "pods": "1M"});
    assert_eq!(node(api, &name).await["status"]["allocatable"], allocatable);
    assert_eq!(
        lease(api, &name).await["metadata"]["ownerReferences"],
        json!([{"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid}])
    );
}

async fn one_trace_spans_three_processes(Rig { api, watcher, renewer, writer, .. }: &Rig) {
    let lines = |service: &Service| {
        Vec::from_iter(service.log().lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()))
    };
    api.create(simulated_node("first")).await;
    turns_ready(api, "first").await;
    api.create(simulated_node("traced")).await;
    let trace = eventually("the writer's line", async || {
        let write = lines(writer).into_iter().find(|line| line["message"] == "patch of Node traced")?;
        write["trace_id"].as_str().map(String::from)
    })
    .await;
    assert!(lines(watcher).iter().any(|line| line["trace_id"] == trace && line["name"] == "traced"));
    eventually("the worker's line", async || {
        lines(renewer).iter().any(|line| line["trace_id"] == trace && line["key"] == "traced")
    })
    .await;
}

async fn at_rest_each_node_costs_one_put_an_interval_through_restarts_and_a_wipe() {
    let sb = crate::sandbox().audit_log().start().await;
    let api = sb.api();
    let [_watcher, _writer] = sb.start_services(["watcher", "writer"]).await;
    let node_watches = async || {
        api.metrics().await.sum("apiserver_longrunning_requests", &[("resource", "nodes"), ("verb", "WATCH")])
    };
    let servers_own = node_watches().await;
    let mut replicas = Vec::from_iter((0..5).map(|_| renewer(&sb).spawn()));
    let names = api.create_nodes("node", 40).await;
    eventually_eq("ready nodes", 40, async || api.ready_nodes().await).await;
    let shared = async |replicas: &[Service]| {
        eventually("every replica to hold shards", async || {
            let mut shards = Vec::new();
            for replica in replicas {
                replica.ready().await;
                shards.push(replica.metrics().await.sum("kubebus_shards", &[]));
            }
            shards.iter().sum::<f64>() == 64.0 && !shards.contains(&0.0)
        })
        .await;
    };
    shared(&replicas).await;
    let ours =
        || {
            let entries = sb.control_plane().audit_log().into_iter();
            Vec::from_iter(entries.filter(|entry| {
                entry["userAgent"].as_str().is_some_and(|agent| agent.starts_with("kubebus/"))
            }))
        };
    let watched = |entry: &&Value| entry["verb"] == "watch" && entry["objectRef"]["resource"] != "nodes";
    assert_eq!(ours().iter().find(watched), None);
    eventually_eq("watches on nodes with five replicas", servers_own + 1.0, node_watches).await;

    let settled = ours().len();
    let mut renewals = api.watch(LEASES, "Lease", "kube-node-lease").await;
    assert!(replicas.pop().unwrap().terminate().await.success());
    replicas.truncate(2);
    replicas[0].kill();
    replicas[0].restart();
    shared(&replicas).await;
    sb.nats().wipe().await;
    for _ in 0..2 {
        futures::future::join_all(names.iter().map(|name| is_renewed(api, name))).await;
    }

    for entry in &ours()[settled..] {
        let verb = entry["verb"].as_str().unwrap();
        let resource = entry["objectRef"]["resource"].as_str().unwrap_or_default();
        assert!(
            matches!((verb, resource), ("get", _) | ("list" | "watch", "nodes") | ("update", "leases")),
            "{entry}"
        );
    }
    let mut times: BTreeMap<String, Vec<jiff::Timestamp>> = BTreeMap::new();
    while let Ok(Some(event)) = tokio::time::timeout(Duration::from_millis(20), renewals.next()).await {
        let lease = &event["object"];
        times
            .entry(lease["metadata"]["name"].to_string())
            .or_default()
            .push(lease["spec"]["renewTime"].as_str().unwrap().parse().unwrap());
    }
    assert!(!times.is_empty());
    for (name, times) in times {
        // Any three renewals fall into three different intervals, so they span more than one.
        assert!(
            times.windows(3).all(|three| three[2].duration_since(three[0]).unsigned_abs() > INTERVAL),
            "{name}: {times:?}"
        );
    }
}

async fn nodes_recover_from_a_lapse_and_from_deletions_that_the_feed_does_not_show() {
    let sb = crate::sandbox().node_grace(Duration::from_secs(12)).start().await;
    let api = sb.api();
    let (proxy, kubeconfig) = sb.control_plane().proxy().await;
    let (_watcher, _writer, mut replica) = tokio::join!(
        sb.kubebus(["watcher"]).kubeconfig(kubeconfig).start(),
        sb.kubebus(["writer"]).start(),
        renewer(&sb).start()
    );
    for name in ["steady", "loses-lease", "recreated", "deleted"] {
        api.create(simulated_node(name)).await;
        turns_ready(api, name).await;
    }

    // A restart waits for no expiry: the holder is the same, so the Lease never changes hands.
    replica.kill();
    replica.restart();
    is_renewed(api, "steady").await;
    assert_eq!(lease(api, "steady").await["spec"].get("leaseTransitions"), None);

    // Renewing alone would not undo what the node controller does after a lapse.
    replica.pause();
    eventually_eq("the lapse", "Unknown", async || {
        condition(&node(api, "steady").await, "Ready")["status"].clone()
    })
    .await;
    replica.resume();
    eventually_eq("ready nodes", 4, async || api.ready_nodes().await).await;
    eventually("the taints to go", async || node(api, "steady").await["spec"]["taints"].is_null()).await;
    assert_eq!(condition(&node(api, "steady").await, "MemoryPressure")["status"], "False");

    proxy.stall();
    api.delete(LEASES, "Lease", "kube-node-lease/loses-lease").await;
    api.delete("v1", "Node", "deleted").await;
    api.delete("v1", "Node", "recreated").await;
    api.create(simulated_node("recreated")).await;
    for name in ["loses-lease", "recreated"] {
        let uid = node(api, name).await["metadata"]["uid"].clone();
        eventually_eq("the Lease's owner", uid, async || {
            lease(api, name).await["metadata"]["ownerReferences"][0]["uid"].clone()
        })
        .await;
        turns_ready(api, name).await;
    }
    eventually("the deleted node's Lease to be collected", async || lease(api, "deleted").await.is_null())
        .await;
    consistently("no node, no Lease", 2 * INTERVAL, async || lease(api, "deleted").await.is_null()).await;
    is_renewed(api, "steady").await;
}
