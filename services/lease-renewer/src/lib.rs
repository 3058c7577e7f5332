//! lease-renewer: stands in for the kubelet of simulated nodes, so that they are and stay Ready.
//!
//! [`lease`] and [`status`] decide. This module remembers each Lease from the writer's replies, so Leases
//! need no watch and a stalled feed stops no renewal.

mod lease;
mod status;

use std::time::Duration;

use kubebus_runtime::{
    Code, Context, Error, Halt, Host, Intent, NodeSelection, Object, Plan, Reconcile, Selector, Store,
    Target, Worker,
};
use serde_json::Value;
use tokio::{sync::Semaphore, time::Instant};

use crate::{
    lease::{Schedule, Step},
    status::Node,
};

/// Enough to read, write, lose a race, and read and write again.
const MAX_STEPS: usize = 8;
const DEFERRAL: Duration = Duration::from_secs(1);

/// lease-renewer's own flags.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "lease-renewer")]
#[group(id = "lease-renewer")]
#[non_exhaustive]
pub struct Options {
    /// The duration of each node's Lease, which is renewed every quarter of it
    #[arg(long, env = "KUBEBUS_NODE_LEASE_DURATION_SECONDS", default_value_t = 40, value_parser = clap::value_parser!(u32).range(1..=86_400), value_name = "SECONDS")]
    pub node_lease_duration_seconds: u32,
    /// Nodes that one replica works on at once
    #[arg(long, env = "KUBEBUS_NODE_LEASE_PARALLELISM", default_value_t = 48, value_parser = clap::value_parser!(u16).range(1..), value_name = "N")]
    pub node_lease_parallelism: u16,
    /// Renew the Leases of nodes whose labels match, but leave their status alone
    #[arg(long, env = "KUBEBUS_DISREGARD_STATUS_WITH_LABEL_SELECTOR", value_name = "SELECTOR")]
    pub disregard_status_with_label_selector: Option<Selector>,
    /// Renew the Leases of nodes whose annotations match, but leave their status alone
    #[arg(long, env = "KUBEBUS_DISREGARD_STATUS_WITH_ANNOTATION_SELECTOR", value_name = "SELECTOR")]
    pub disregard_status_with_annotation_selector: Option<Selector>,
}

/// Runs one replica until the host shuts down.
pub async fn run(host: Host, options: Options, selection: NodeSelection) -> Result<(), Error> {
    selection.check()?;
    let mut worker = Worker::new("lease-renewer", env!("CARGO_PKG_VERSION"))
        .concurrency(options.node_lease_parallelism.into());
    let chosen = selection.clone();
    let nodes =
        worker.feed(selection.feed()).keys(move |node| selects(&chosen, node).then(|| node.key())).build();
    let schedule = Schedule { duration_seconds: options.node_lease_duration_seconds };
    let other_writes = Semaphore::new((usize::from(options.node_lease_parallelism) * 3).div_ceil(4));
    let renewer = Renewer { nodes: nodes.last_known(), selection, schedule, options, other_writes };
    worker.run_with(host, renewer).await
}

fn selects(selection: &NodeSelection, node: &Object<Node>) -> bool {
    selection.selects(&node.name, &node.metadata.labels, &node.metadata.annotations)
}

struct Renewer {
    nodes: Store<Node>,
    selection: NodeSelection,
    schedule: Schedule,
    options: Options,
    /// Lets at most three quarters of the passes write anything but a Lease. If those hang, renewals go on.
    other_writes: Semaphore,
}

#[derive(Default)]
struct Memory {
    /// The Lease as this replica last wrote it. It is kept as text, a fifth of the size of a tree.
    own: Option<String>,
    /// The spec last read, and when it was first seen so. Another holder's expiry counts from then.
    unchanged: Option<(String, Instant)>,
    /// How many writes of the Lease in a row timed out or were slow. The Lease was read between them, so after
    /// two it is the write that is slow, and not the writer that is gone.
    slow_writes: u32,
}

impl Memory {
    fn observe(&mut self, lease: Option<&Value>) -> Duration {
        let spec = lease.map(|lease| lease["spec"].to_string());
        self.unchanged.take_if(|(seen, _)| Some(&*seen) != spec.as_ref());
        spec.map_or(Duration::ZERO, |spec| self.unchanged.get_or_insert((spec, Instant::now())).1.elapsed())
    }
}

async fn read(cx: &Context, target: Target) -> Result<Option<Value>, Halt> {
    match cx.send(Intent::get(target).within(lease::CALL_TIME)).await {
        Ok(done) => Ok(done.object),
        Err(refusal) if refusal.code == Code::NotFound => Ok(None),
        Err(refusal) => Err(refusal.into()),
    }
}

impl Renewer {
    fn status_write(&self, node: &Object<Node>, cx: &Context) -> Option<Intent> {
        let matches = |selector: &Option<Selector>, map| {
            selector.as_ref().is_some_and(|s| !s.is_empty() && s.matches(map))
        };
        let disregarded = matches(&self.options.disregard_status_with_label_selector, &node.metadata.labels)
            || matches(&self.options.disregard_status_with_annotation_selector, &node.metadata.annotations);
        status::repair(node, !disregarded, self.selection.node_ip, cx.now())
    }

    /// Sends a write that is not a Lease's, if there is room. Whatever becomes of it, the key runs again at
    /// the node's next renewal.
    async fn finish(&self, cx: &Context, write: Option<Intent>) -> Plan {
        let mut retry = Duration::MAX;
        match (write, self.other_writes.try_acquire()) {
            (None, _) => {}
            (Some(_), Err(_)) => retry = DEFERRAL,
            (Some(write), Ok(_room)) => match cx.send(write).await {
                Ok(_) => {}
                Err(refusal) if refusal.code.is_stale_read() => retry = DEFERRAL / 10,
                Err(refusal) if refusal.code.is_transient() => retry = DEFERRAL.max(refusal.retry_after()),
                Err(refusal) => tracing::warn!(node = %cx.key(), "cannot write: {refusal}"),
            },
        }
        let renewal = self.schedule.until_next_renewal(cx.key().name(), cx.now()).saturating_sub(elapsed(cx));
        Plan::none().again_in(renewal.min(retry))
    }
}

impl Reconcile for Renewer {
    type Memory = Memory;

    fn max_backoff(&self) -> Duration {
        self.schedule.interval() / 4
    }

    async fn reconcile(&self, cx: &Context, memory: &mut Memory) -> Result<Plan, Halt> {
        let Some(mut node) = cx.get(&self.nodes, cx.key())?.filter(|node| selects(&self.selection, node))
        else {
            return Ok(Plan::none());
        };
        let mut known = memory.own.as_deref().and_then(|text| serde_json::from_str(text).ok());
        let mut node_confirmed = false;
        for _ in 0..MAX_STEPS {
            let (lease, unchanged_for) = match known.take() {
                Some(lease) => (Some(lease), Duration::ZERO),
                None => {
                    memory.own = None;
                    let lease = read(cx, lease::target(&node.name)).await?;
                    let unchanged_for = memory.observe(lease.as_ref());
                    (lease, unchanged_for)
                }
            };
            let decide = |node: &Object<Node>| {
                if node.is_machine() {
                    return Step::Kubelet;
                }
                self.schedule.decide(&node.as_owner(), lease.as_ref(), unchanged_for, jiff::Timestamp::now())
            };
            let mut step = decide(&node);
            if matches!(step, Step::Acquire(_)) && !std::mem::replace(&mut node_confirmed, true) {
                // The cache may be stalled, and a Lease must never be made for a node that is gone.
                let fresh = read(cx, node.target()).await?;
                let fresh = fresh.as_ref().map(Object::from_json).transpose().map_err(Halt::failed)?;
                let Some(fresh) = fresh.filter(|node| selects(&self.selection, node)) else {
                    return Ok(Plan::none().again_in(self.schedule.interval()));
                };
                node = fresh.into();
                step = decide(&node);
            }
            let written = match step {
                Step::Current => lease,
                Step::Renew(intent) | Step::Acquire(intent) => {
                    let mut body = intent.body.clone();
                    let intent =
                        if memory.slow_writes >= 2 { intent.within(lease::SLOW_CALL_TIME) } else { intent };
                    let began = Instant::now();
                    match cx.send(intent).await {
                        Ok(done) => {
                            memory.slow_writes *= u32::from(began.elapsed() >= lease::CALL_TIME);
                            body["metadata"]["uid"] = done.uid.into();
                            body["metadata"]["resourceVersion"] = done.resource_version.into();
                            Some(body)
                        }
                        Err(refusal) if matches!(refusal.code, Code::Conflict | Code::AlreadyExists) => {
                            continue;
                        }
                        Err(refusal) if refusal.code == Code::Timeout => {
                            memory.slow_writes = memory.slow_writes.saturating_add(1);
                            memory.own = None;
                            return Err(refusal.into());
                        }
                        Err(refusal) => {
                            memory.own.take_if(|_| !refusal.code.is_transient());
                            return Err(refusal.into());
                        }
                    }
                }
                Step::Wait(delay) => return Ok(Plan::none().again_in(delay)),
                Step::Kubelet => {
                    let message =
                        "the node is selected as simulated, but it has or had a kubelet, so it is left alone";
                    return Ok(self.finish(cx, Some(node.warning("LeaseHeldByKubelet", message))).await);
                }
            };
            memory.own = written.map(|lease| lease.to_string());
            memory.unchanged = None;
            return Ok(self.finish(cx, self.status_write(&node, cx)).await);
        }
        Err(Halt::failed("the Lease keeps changing"))
    }
}

/// How long the pass has taken.
fn elapsed(cx: &Context) -> Duration {
    jiff::Timestamp::now().duration_since(cx.now()).try_into().unwrap_or_default()
}
