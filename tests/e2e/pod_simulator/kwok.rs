//! What a user of kwok tests with: addresses, delays and failures.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::*;

const FLAGS: [&str; 5] = [
    "--manage-all-nodes=false",
    "--manage-single-node=",
    "--manage-nodes-with-annotation-selector=kwok.x-k8s.io/node=fake",
    "--cidr=10.128.0.1/21",
    "--node-ip=10.1.0.1",
];

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Rig::start, |rig| &rig.sandbox)
            .shared(pods_behind_a_service_are_its_endpoints)
            .shared(a_full_range_is_an_event_until_an_address_is_freed)
            .shared(a_pod_gives_way_to_one_on_a_real_node_that_has_its_address)
            .shared(a_failure_stays_until_it_is_mended)
            .shared(the_pod_of_any_job_runs_for_its_delay)
            .exclusive(a_thousand_pods_keep_distinct_addresses_through_a_restart_and_a_wipe),
    );
}

/// Two replicas of pod-simulator, and the simulated node `plain-0`, which has no podCIDR.
struct Rig {
    simulators: [Service; 2],
    _others: (Service, [Service; 2]),
    api: Api,
    sandbox: Sandbox,
}

impl Rig {
    async fn start() -> Self {
        let sandbox =
            crate::sandbox().controller_manager_arg("--controllers=endpointslice-controller").start().await;
        let core = sandbox.start_services(["watcher", "writer"]).await;
        let start = async |worker| sandbox.kubebus([worker].into_iter().chain(FLAGS)).start().await;
        let simulators = [start("pod-simulator").await, start("pod-simulator").await];
        let renewer = start("lease-renewer").await;
        sandbox.api().create_nodes("plain", 1).await;
        Self { simulators, _others: (renewer, core), api: sandbox.api().clone(), sandbox }
    }
}

fn bound(namespace: &str, name: &str, node: &str) -> Value {
    pod(namespace, name, json!({"nodeName": node}))
}

async fn node_with_range(api: &Api, name: &str, range: &str) {
    let mut node = simulated_node(name);
    node["spec"]["podCIDR"] = range.into();
    api.create(node).await;
}

/// The address of each pod that is Ready, by name.
async fn addresses(api: &Api, namespace: &str) -> BTreeMap<String, String> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let pods = api.list("v1", "Pod", namespace).await.into_iter().filter(is_ready);
    pods.map(|pod| (text(&pod["metadata"]["name"]), text(&pod["status"]["podIP"]))).collect()
}

async fn pods_behind_a_service_are_its_endpoints(Rig { api, .. }: &Rig) {
    api.create_namespace("service").await;
    let spec = json!({"selector": {"app": "web"}, "ports": [{"port": 80}]});
    let metadata = json!({"namespace": "service", "name": "web"});
    api.create(json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})).await;
    for name in ["a", "b", "c"] {
        let mut pod = bound("service", name, "plain-0");
        pod["metadata"]["labels"] = json!({"app": "web"});
        api.create(pod).await;
    }
    eventually_eq("ready endpoints in --cidr", 3, async || {
        let slices = api.list("discovery.k8s.io/v1", "EndpointSlice", "service").await;
        let endpoints = slices.iter().flat_map(|slice| slice["endpoints"].as_array()).flatten();
        let ready = endpoints
            .filter(|it| it["conditions"]["ready"] == true)
            .filter_map(|it| it["addresses"][0].as_str());
        BTreeSet::from_iter(ready.filter(|ip| ip.starts_with("10.128."))).len()
    })
    .await;
    assert_eq!(api.field("v1", "Pod", "service/a", "/status/hostIP").await, "10.1.0.1");
    let expected =
        json!([{"type": "InternalIP", "address": "10.1.0.1"}, {"type": "Hostname", "address": "plain-0"}]);
    eventually_eq("the node's addresses", expected, async || {
        api.field("v1", "Node", "plain-0", "/status/addresses").await
    })
    .await;
}

async fn a_full_range_is_an_event_until_an_address_is_freed(Rig { api, .. }: &Rig) {
    api.create_namespace("full").await;
    node_with_range(api, "small", "10.2.0.0/29").await;
    api.create_all((0..7).map(|n| bound("full", &format!("p{n}"), "small")).collect()).await;
    let all = BTreeSet::from_iter((1..=6).map(|n| format!("10.2.0.{n}")));
    let held = async || Vec::from_iter(addresses(api, "full").await.into_values());
    eventually("every address to be held once", async || {
        let held = held().await;
        assert_eq!(BTreeSet::from_iter(&held).len(), held.len(), "{held:?}");
        BTreeSet::from_iter(held) == all
    })
    .await;
    eventually("the Event", async || {
        let events = api.list("v1", "Event", "full").await;
        events.iter().any(|it| {
            it["reason"] == "NoFreeAddress" && it["message"].as_str().unwrap().contains("10.2.0.0/29")
        })
    })
    .await;
    let (first, _) = addresses(api, "full").await.pop_first().unwrap();
    api.delete_now("v1", "Pod", &format!("full/{first}")).await;
    eventually_eq("the last pod to start", all, async || BTreeSet::from_iter(held().await)).await;

    let (finished, ip) = addresses(api, "full").await.pop_first().unwrap();
    api.create(bound("full", "next", "small")).await;
    api.patch_status("v1", "Pod", &format!("full/{finished}"), json!({"status": {"phase": "Succeeded"}}))
        .await;
    assert_eq!(ready_pod(api, "full/next").await["status"]["podIP"], ip);
}

async fn a_pod_gives_way_to_one_on_a_real_node_that_has_its_address(Rig { api, .. }: &Rig) {
    api.create_namespace("overlap").await;
    let mut pods = Vec::new();
    for name in ["a", "b"] {
        pods.push(api.create(bound("overlap", name, &format!("overlap-{name}"))).await);
    }
    // The simulated one has the lower uid, which alone would let it stay.
    pods.sort_by_key(|pod| pod["metadata"]["uid"].to_string());
    let [simulated, real] =
        [0, 1].map(|place| format!("overlap/{}", pods[place]["metadata"]["name"].as_str().unwrap()));
    api.create(simulated_node(pods[0]["spec"]["nodeName"].as_str().unwrap())).await;
    let ip = ready_pod(api, &simulated).await["status"]["podIP"].take();
    api.patch_status("v1", "Pod", &real, json!({"status": {"phase": "Running", "podIP": ip}})).await;
    eventually("it to move", async || api.field("v1", "Pod", &simulated, "/status/podIP").await != ip).await;
}

async fn a_failure_stays_until_it_is_mended(Rig { api, .. }: &Rig) {
    api.create_namespace("failure").await;
    let gated = json!({"nodeName": "plain-0", "readinessGates": [{"conditionType": "example.com/gate"}]});
    api.create(pod("failure", "gated", gated)).await;
    api.create(bound("failure", "crashing", "plain-0")).await;
    for (key, healthy) in [("failure/gated", "conditions"), ("failure/crashing", "containerStatuses")] {
        let mut failed = ready_pod(api, key).await["status"][healthy].take();
        for entry in failed.as_array_mut().unwrap() {
            if entry["type"] == "example.com/gate" {
                entry["status"] = "False".into();
            } else if entry["name"] == "main" {
                entry["ready"] = false.into();
                entry["state"] = json!({"waiting": {"reason": "CrashLoopBackOff"}});
            }
        }
        let before = api.field("v1", "Pod", key, &format!("/status/{healthy}")).await;
        api.patch_status("v1", "Pod", key, json!({"status": {healthy: failed}})).await;
        let is_unready = async || !is_ready(&api.get("v1", "Pod", key).await.unwrap());
        eventually("the pod to be unready", is_unready).await;
        consistently("it stays so", Duration::from_secs(1), is_unready).await;
        api.patch_status("v1", "Pod", key, json!({"status": {healthy: before}})).await;
        ready_pod(api, key).await;
    }
}

async fn the_pod_of_any_job_runs_for_its_delay(Rig { api, .. }: &Rig) {
    api.create_namespace("delay").await;
    let mut pod = bound("delay", "task", "plain-0");
    pod["metadata"]["annotations"] =
        json!({"pod-complete.stage.kwok.x-k8s.io/delay": "3s", "pod-ready.stage.kwok.x-k8s.io/delay": "2s"});
    pod["metadata"]["ownerReferences"] =
        json!([{"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job", "name": "j", "uid": "u"}]);
    api.create(pod).await;
    let pod = eventually("the pod to succeed", async || {
        api.get("v1", "Pod", "delay/task").await.filter(|pod| pod["status"]["phase"] == "Succeeded")
    })
    .await;
    let run = &pod["status"]["containerStatuses"][0]["state"]["terminated"];
    let [created, started, finished] =
        [&pod["metadata"]["creationTimestamp"], &run["startedAt"], &run["finishedAt"]]
            .map(|time| time.as_str().unwrap().parse::<Timestamp>().unwrap().as_second());
    assert!(started >= created + 2 && finished >= started + 3, "{pod}");
}

/// Half of them crowd into the ranges of two nodes, where most first choices clash.
async fn a_thousand_pods_keep_distinct_addresses_through_a_restart_and_a_wipe(rig: &mut Rig) {
    let Rig { api, sandbox, simulators, .. } = rig;
    api.create_namespace("many").await;
    node_with_range(api, "left", "10.3.0.0/24").await;
    node_with_range(api, "right", "10.3.1.0/24").await;
    let on = |n: usize| bound("many", &format!("p{n}"), ["plain-0", "left", "plain-0", "right"][n % 4]);
    api.create_all((0..1000).map(on).collect()).await;
    let mut pause = tokio::time::interval(Duration::from_secs(2));
    let before = eventually("every pod to be Ready", async || {
        pause.tick().await;
        Some(addresses(api, "many").await).filter(|ready| ready.len() == 1000)
    })
    .await;
    assert_eq!(BTreeSet::from_iter(before.values()).len(), 1000);

    simulators.iter_mut().for_each(Service::restart);
    sandbox.nats().wipe().await;
    api.create_all((1000..1008).map(on).collect()).await;
    let after = eventually("the new pods to be Ready", async || {
        pause.tick().await;
        Some(addresses(api, "many").await).filter(|ready| ready.len() == 1008)
    })
    .await;
    assert_eq!(BTreeSet::from_iter(after.values()).len(), 1008);
    assert!(before.iter().all(|(name, ip)| after[name] == *ip));
}
