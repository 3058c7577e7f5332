//! Stands in for the kubelet of simulated nodes: it makes their pods Running and Ready, restores them after
//! a lapse, and completes their deletion.
//!
//! This file is the whole of the wiring that a worker needs. What a pod's status should be is in `pod`.

mod pod;

use kubebus_runtime::{
    Condition, Context, Error, Feed, Halt, Host, Metadata, NodeSelection, Object, Plan, Store, Worker,
};
use serde::Deserialize;

use crate::pod::{Pod, Status, Step};

/// Only these fields are cached, and a change to any other, such as a heartbeat, runs no key.
#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
struct Node {
    metadata: Metadata,
    status: Status,
}

/// Runs one replica until the host shuts down.
pub async fn run(host: Host, selection: NodeSelection) -> Result<(), Error> {
    let mut worker = Worker::new("pod-simulator", env!("CARGO_PKG_VERSION"));
    let nodes = worker.feed::<Node>(selection.feed()).build();
    let pods = worker.feed::<Pod>(Feed::new("v1", "Pod")).keys(|pod| [pod.key()]).build();
    worker.run(host, move |cx| reconcile(cx, &pods, &nodes, &selection)).await
}

fn reconcile(
    cx: &Context,
    pods: &Store<Pod>,
    nodes: &Store<Node>,
    selection: &NodeSelection,
) -> Result<Plan, Halt> {
    let Some(pod) = cx.get(pods, cx.key())? else { return Ok(Plan::none()) };
    let Some(step) = pod.next_step() else { return Ok(Plan::none()) };

    // A pod with no grace left was either removed a moment ago, or its deletion was cut off. A get tells
    // which, and spares a second delete in the usual case.
    if step == Step::FinishRemoval && cx.fresh::<Pod>(pod.target())?.is_none_or(|fresh| fresh.uid != pod.uid)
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

    // Feeds are not ordered with one another: this pod may be unready because of a lapse that the node's
    // feed has yet to show, or be terminating on a node that has become a real one.
    if matches!(step, Step::Restore | Step::Refuse | Step::Remove | Step::FinishRemoval)
        && !cx.fresh(node.target())?.is_some_and(|node| is_alive(&node))
    {
        return Ok(Plan::none().again_in(std::time::Duration::from_secs(5)));
    }

    // Each of these carries the pod's uid and resourceVersion, so it cannot hit a successor of the same name.
    let now = cx.now();
    Ok(Plan::from(match step {
        Step::Start => {
            pod.patch_status(pod.started(now)).strategic().because("scheduled to a simulated node")
        }
        Step::Restore => pod.patch_status(pod.restored(now)).strategic().because("unready on a Ready node"),
        Step::Complete => pod.patch_status(pod.completed(now)).strategic().because("a Job's pod has run"),
        Step::Refuse => match pod.withdrawn(now) {
            Some(patch) => pod.patch_status(patch).strategic().because("kubebus cannot run on a simulated node"),
            None => pod.warning("NotSimulated", "this pod of kubebus is on a simulated node, where it cannot run; taint the node, and delete the pod"),
        },
        Step::Remove | Step::FinishRemoval => {
            pod.delete().grace_seconds(0).because("terminating on a simulated node")
        }
    }))
}
