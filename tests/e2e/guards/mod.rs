//! The writer's guards and shadows, always with two writer replicas.

mod deletions;
mod fights;
mod leases;
mod pause;
mod shadow;

use kubebus_bus::{Bucket, Bus, Roster};
use kubebus_protocol::{guard::Report, member::MemberState};
use kubebus_runtime::{Done, Host, Intent, Object, Process, Refusal, Writer, telemetry::Health};
use kubebus_sandbox::{Sandbox, Service, eventually, eventually_eq};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::harness::{Group, Suite};

const MEMBER_TIMEOUT: &str = "--member-timeout=6s";

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Fleet::start, |fleet| &fleet.rig.sb)
            .shared(leases::nodes_join_on_a_tiny_budget)
            .shared(deletions::built_in_bulk_work_is_not_counted)
            .shared(deletions::a_runaway_deleter_is_held_until_it_is_resumed)
            .shared(deletions::an_operator_can_allow_a_number_of_deletions)
            .shared(fights::a_fight_is_damped_and_the_rival_is_named)
            .shared(fights::following_a_flapping_input_is_no_fight)
            .shared(leases::a_held_worker_keeps_its_heartbeat)
            .shared(leases::a_budget_covers_both_replicas)
            .exclusive(shadow::a_shadow_shows_its_diffs_and_changes_nothing)
            .exclusive(leases::a_flood_leaves_leases_on_time),
    );
    pause::register(suite);
}

/// A [`Rig`] with tight limits, the watcher, and simulated nodes that may not be Ready yet.
struct Fleet {
    nodes: Vec<String>,
    simulator: Service,
    _services: [Service; 2],
    rig: Rig,
}

impl Fleet {
    async fn start() -> Self {
        let rig = Rig::start(&[
            "--write-concurrency=3",
            "--delete-limit=tidy=40,sweeper=10,pod-simulator=3,hash-checker=3",
            "--write-budget=eager=5,flood=off,lease-renewer=1",
        ])
        .await;
        let nodes = rig.sb.api().create_nodes("node", 16).await;
        let start = |args: &[&str]| rig.sb.kubebus(args).arg(MEMBER_TIMEOUT).start();
        let (watcher, renewer, simulator) = tokio::join!(
            start(&["watcher"]),
            start(&["lease-renewer", "--node-lease-duration-seconds=16"]),
            start(&["pod-simulator"]),
        );
        Self { nodes, simulator, _services: [watcher, renewer], rig }
    }
}

struct Rig {
    sb: Sandbox,
    writers: [Service; 2],
    roster: Roster,
}

fn process(sb: &Sandbox) -> Process {
    clap::Parser::parse_from(["worker", "--nats-url", &sb.nats_url(), MEMBER_TIMEOUT])
}

async fn connect(sb: &Sandbox, identity: &str) -> Bus {
    Bus::connect_once(&process(sb).bus, identity).await.unwrap()
}

fn config_map(namespace: &str, name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": namespace, "name": name}})
}

fn object(stored: &Value) -> Object<Value> {
    Object::from_json(stored).unwrap()
}

/// Sends an intent until a guard or the API server has judged it, however slow the machine.
async fn verdict(writer: &Writer, intent: Intent) -> Result<Done, Refusal> {
    let judged = async || match writer.send(intent.clone()).await {
        Err(refusal) if refusal.code.is_transient() && !refusal.code.is_guard() => Err(refusal),
        outcome => Ok(outcome),
    };
    eventually("an answer from a writer", judged).await
}

impl Rig {
    async fn start(flags: &[&str]) -> Self {
        let sb = crate::sandbox().start().await;
        let writer = || sb.kubebus([&["writer", "--allow-worker=*", MEMBER_TIMEOUT], flags].concat()).start();
        let writers = tokio::join!(writer(), writer()).into();
        let roster = Roster::follow(Bucket::of(&connect(&sb, "operator").await, &"writer".parse().unwrap()));
        Self { sb, writers, roster }
    }

    /// For a worker that runs inside the test.
    fn host(&self) -> Host {
        let Process { bus, member, .. } = process(&self.sb);
        Host::new(bus, member, Health::default(), CancellationToken::new())
    }

    async fn client(&self, worker: &str) -> Writer {
        Writer::new(connect(&self.sb, worker).await, "test")
    }

    async fn run(&self, args: &[&str]) -> String {
        self.sb.kubebus(args).output().await.success()
    }

    async fn all_turn_ready(&self, nodes: &[String]) {
        eventually_eq("every node is Ready", nodes.len(), async || self.sb.api().ready_nodes().await).await;
    }

    /// What `kubebus status` reads.
    fn report(&self) -> Report {
        let view = self.roster.view().borrow().clone();
        let active = view.members.values().filter(|seen| seen.entry.state == MemberState::Active);
        Report::merged(active.map(|seen| &seen.entry.details))
    }

    fn lines_about(&self, worker: &str) -> Vec<String> {
        self.report().lines().into_iter().filter(|line| line.starts_with(&format!("{worker} "))).collect()
    }

    /// A worker's intents with this outcome, on each replica.
    async fn intents(&self, worker: &str, outcome: &str) -> [f64; 2] {
        let (a, b) = tokio::join!(self.writers[0].metrics(), self.writers[1].metrics());
        [a, b]
            .map(|metrics| metrics.sum("kubebus_intents_total", &[("worker", worker), ("outcome", outcome)]))
    }

    async fn event(&self, namespace: &str, reason: &str) -> Value {
        let find = async || {
            self.sb
                .api()
                .list("v1", "Event", namespace)
                .await
                .into_iter()
                .find(|event| event["reason"] == reason)
        };
        eventually(&format!("a {reason} Event"), find).await
    }
}
