//! Stands in for the kubelet of simulated nodes: it gives their pods addresses, makes them Running and Ready,
//! restores them after a lapse, and completes their deletion.
//!
//! This file is the whole of the wiring that a worker needs. What a pod does next is in `pod`, and the status that
//! shows it in `status`.

mod address;
mod delays;
mod pod;
mod status;

use std::time::Duration;

use ipnet::IpNet;
use kubebus_runtime::{
    Condition, Conditions, Context, Error, Feed, Halt, Host, Intent, Metadata, NodeSelection, Object, Plan,
    Store, Worker, protocol::names::sha256_hex,
};
use serde::Deserialize;

use crate::{
    address::{Address, BY_IP, DEFAULT_RANGE},
    pod::{Pod, Step},
};

/// Only these fields are cached, and a change to any other, such as a heartbeat, runs no key.
#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
struct Node {
    metadata: Metadata,
    spec: NodeSpec,
    status: NodeStatus,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
struct NodeSpec {
    #[serde(rename = "podCIDR")]
    pod_cidr: String,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
struct NodeStatus {
    conditions: Conditions,
    addresses: Vec<NodeAddress>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
struct NodeAddress {
    r#type: String,
    address: String,
}

/// Runs one replica until the host shuts down.
pub async fn run(host: Host, selection: NodeSelection) -> Result<(), Error> {
    selection.check()?;
    let mut worker = Worker::new("pod-simulator", env!("CARGO_PKG_VERSION"));
    let nodes = worker.feed::<Node>(selection.feed()).build();
    let pods = worker
        .feed::<Pod>(Feed::new("v1", "Pod"))
        .keys(|pod| [pod.key()])
        .index(BY_IP, |pod| pod.held_ip().map(str::to_owned))
        .build();
    worker.run(host, move |cx| reconcile(cx, &pods, &nodes, &selection)).await
}

fn reconcile(
    cx: &Context,
    pods: &Store<Pod>,
    nodes: &Store<Node>,
    selection: &NodeSelection,
) -> Result<Plan, Halt> {
    let Some(pod) = cx.get(pods, cx.key())? else { return Ok(Plan::none()) };
    let next = pod.next_step(&pod.uid);
    let is_addressed = |ip| address::users(cx, pods, ip).map(|users| users.len() == 1);
    if next.is_none() && (!pod.needs_ip() || pod.held_ip().map_or(Ok(false), is_addressed)?) {
        return Ok(Plan::none());
    }
    let step = next.map(|(step, _)| step);

    // A pod with no grace left was either removed a moment ago, or its deletion was cut off. A get tells
    // which, and spares a second delete in the usual case.
    if step == Some(Step::FinishRemoval)
        && cx.fresh::<Pod>(pod.target())?.is_none_or(|fresh| fresh.uid != pod.uid)
    {
        return Ok(Plan::none());
    }

    // Reading the node is all it takes for this pod to be looked at again when the node changes.
    let node = cx.get(nodes, &pod.spec.node_name.as_str().into())?;
    let is_alive = |node: &Object<Node>| {
        selection.selects(&node.name, &node.metadata.labels, &node.metadata.annotations)
            && node.status.conditions.get("Ready").is_none_or(Condition::is_true)
    };
    let Some(node) = node.filter(|node| is_alive(node)) else { return Ok(Plan::none()) };

    let now = cx.now();
    let wait = next.map(|(_, due)| now.duration_until(due)).filter(|wait| wait.is_positive());
    let mut ip = None;
    if pod.needs_ip() {
        let range = node.spec.pod_cidr.parse().ok().or(selection.cidr).unwrap_or(DEFAULT_RANGE);
        let can_move = |other: &Pod| {
            let node = cx.get(nodes, &other.spec.node_name.as_str().into());
            other.needs_ip() && node.is_ok_and(|node| node.is_some_and(|node| is_alive(&node)))
        };
        match address::find(cx, pods, &pod, range, can_move)? {
            Address::Settled => {}
            Address::Sure(free) if step == Some(Step::Start) && wait.is_none() => ip = Some(free),
            Address::Sure(free) | Address::Choice(free) => {
                return Ok(pod
                    .patch_status(status::addressed(Some(free)))
                    .because("it needs an IP of its own")
                    .into());
            }
            Address::Contested => return Ok(Plan::none()),
            // One that runs already goes on without an address.
            Address::Exhausted if step.is_some() && !pod.is_pending() && wait.is_none() => {}
            Address::Exhausted => {
                return Ok(wait
                    .into_iter()
                    .fold(exhausted(&pod, range), |plan, wait| plan.again_in(wait.unsigned_abs())));
            }
        }
    }
    let Some(step) = step else { return Ok(Plan::none()) };
    if let Some(wait) = wait {
        return Ok(Plan::none().again_in(wait.unsigned_abs()));
    }

    // Feeds are not ordered with one another: this pod may be unready because of a lapse that the node's
    // feed has yet to show, or be terminating on a node that has become a real one.
    if !matches!(step, Step::Start | Step::Complete)
        && !cx.fresh(node.target())?.is_some_and(|node| is_alive(&node))
    {
        return Ok(Plan::none().again_in(Duration::from_secs(5)));
    }

    // Each of these carries the pod's uid and resourceVersion, so it cannot hit a successor of the same name.
    let patch = |status, reason| pod.patch_status(status).strategic().because(reason);
    let internal = node.status.addresses.iter().find(|address| address.r#type == "InternalIP");
    let host_ip = internal.and_then(|internal| internal.address.parse().ok()).or(selection.node_ip);
    let write: Intent = match step {
        Step::Start => patch(pod.started(ip, host_ip, now), "scheduled to a simulated node"),
        Step::Restore => patch(pod.with_readiness(now), "unready on a Ready node"),
        Step::Withdraw => patch(pod.with_readiness(now), "the pod, a container or a readiness gate has failed"),
        Step::Complete => patch(pod.ended(0, now), "a Job's pod has run"),
        Step::Stop { exit_code } => patch(pod.ended(exit_code, now), "it is deleted, so its containers stop"),
        Step::Refuse => match pod.withdrawn(now) {
            Some(status) => patch(status, "kubebus cannot run on a simulated node"),
            None => pod.warning("NotSimulated", "this pod of kubebus is on a simulated node, where it cannot run; taint the node, and delete the pod"),
        },
        Step::Remove | Step::FinishRemoval => {
            pod.delete().grace_seconds(0).because("terminating on a simulated node")
        }
    };
    let fault = pod.delays().fault().filter(|_| step == Step::Start);
    Ok(Plan::from(write).write_all(fault.map(|message| pod.warning("InvalidDelay", &message))))
}

/// The search was tracked, so the pod runs again when one of the addresses is freed.
fn exhausted(pod: &Object<Pod>, range: IpNet) -> Plan {
    let message = format!(
        "{} has no free address; delete some pods, or use a node with a wider podCIDR, or one with none and a wider --cidr",
        range.trunc()
    );
    Plan::none()
        .write_if(pod.held_ip().is_some(), || {
            pod.patch_status(status::addressed(None)).because("another pod has its IP")
        })
        .write(pod.warning("NoFreeAddress", &message))
}

/// A number that looks random, and is the same on every replica.
fn dice(seed: &[&str]) -> u64 {
    u64::from_str_radix(&sha256_hex(seed.join("/").as_bytes())[..16], 16).unwrap_or(0)
}
