//! The writer: the one door through which workers reach the API server.
//!
//! An intent is checked ([`policy`], [`call`], [`guard`]), waits its turn ([`lanes`]), has its claim checked
//! ([`claims`]), is sent ([`execute`]), answered, and recorded ([`audit`]). Nothing is stored or retried:
//! a level-triggered worker computes a better intent than any that could be replayed.

mod audit;
mod call;
mod checkup;
mod claims;
mod differ;
mod door;
mod events;
mod execute;
mod guard;
mod intake;
mod lanes;
mod policy;
mod tally;

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt};
use kubebus_bus::{Host, Member, Role};
pub use kubebus_kube::Error;
use kubebus_kube::{Api, Identity};
use kubebus_protocol::names::Name;
use tokio::task::unconstrained;
use tokio_util::task::TaskTracker;

use crate::{
    door::Door,
    guard::{Guards, Keeper},
    intake::Intake,
};

/// How long intents in flight may go on after a shutdown.
const DRAIN_TIME: Duration = Duration::from_secs(15);
/// How many arrivals are queued or turned away before the next intent is read.
const TAKEN_AT_ONCE: usize = 1024;

/// The writer's own flags.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Writer")]
#[group(id = "writer")]
#[non_exhaustive]
pub struct Options {
    /// Act as the ServiceAccount kubebus-<worker> for each worker, so that RBAC decides what it may do
    #[arg(long, env = "KUBEBUS_IMPERSONATE")]
    pub impersonate: bool,
    /// The namespace of the workers' ServiceAccounts
    #[arg(long, env = "KUBEBUS_IMPERSONATE_NAMESPACE", default_value = "kubebus", value_name = "NAME")]
    pub impersonate_namespace: Name,
    /// Without --impersonate, workers to serve besides the built-in ones; a name may end in *
    #[arg(long, env = "KUBEBUS_ALLOW_WORKER", value_delimiter = ',', value_parser = policy::pattern, value_name = "NAMES")]
    pub allow_worker: Vec<String>,
    /// API calls in flight, Leases aside
    #[arg(long, env = "KUBEBUS_WRITE_CONCURRENCY", default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..), value_name = "N")]
    pub write_concurrency: u16,
    /// API calls in flight that are reserved for Leases
    #[arg(long, env = "KUBEBUS_LEASE_CONCURRENCY", default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..), value_name = "N")]
    pub lease_concurrency: u16,
    /// How long audit records are kept; it applies when the audit stream is created
    #[arg(long, env = "KUBEBUS_AUDIT_AGE", default_value = "24h", value_parser = audit::age, value_name = "DURATION")]
    pub audit_age: Duration,
    #[command(flatten)]
    guards: guard::Options,
}

/// Runs one replica until the host shuts down.
pub async fn run(host: Host, options: Options, kubernetes: kubebus_kube::Options) -> Result<(), Error> {
    let started = host.health.check("writer");
    let api = Api::new(&kubernetes).await?;
    let Some(bus) = host.connect("writer", Role::Core).await? else { return Ok(()) };
    let established = host.shutdown.run_until_cancelled(Identity::establish(&api, &bus, &host.health)).await;
    let Some(identity) = established.transpose()? else { return Ok(()) };
    // Writers hold no claims. They are members so that operators can see them.
    let member = Member::join(&bus, host.member, env!("CARGO_PKG_VERSION"), false, &host.health);
    let _revoking = kubebus_bus::Claims::start(&member, kubebus_protocol::shard::Spread::Independent);

    let subscribe = async |topic: &str| {
        let subscribing =
            bus.client().queue_subscribe(bus.subjects().scoped(format_args!("{topic}.*")), "writer".into());
        subscribing.await.map_err(|error| kubebus_bus::Error::Client(error.to_string()))
    };
    let _answering = checkup::start(&bus, &api, &options);
    let (audit, recorder) = audit::start(bus.clone(), options.audit_age);
    let (guards, alarms) = Guards::new(bus.clone(), options.guards.clone());
    let door = Arc::new(Door::new(bus.clone(), api.clone(), audit, guards, &options, kubernetes.allow_kinds));
    let mut keeper = Keeper::start(&door.guards, api, &member).await?;
    if host.shutdown.run_until_cancelled(keeper.load(&started)).await.is_none() {
        member.leave().await;
        return Ok(());
    }
    let (mut intents, mut enrolments) = (subscribe("write").await?, subscribe("enrol").await?);
    let tasks = TaskTracker::new();
    started.pass();

    let mut intake = Intake::default();
    let serving = async {
        loop {
            let mut arrived = tokio::select! {
                Some(message) = intents.next() => Some(message),
                () = std::future::ready(()), if !intake.is_empty() => None,
                Some(message) = enrolments.next() => {
                    door.enrol(message, &tasks).await;
                    None
                }
                () = host.shutdown.cancelled() => break,
            };
            for _ in 0..TAKEN_AT_ONCE {
                let Some(message) =
                    arrived.take().or_else(|| unconstrained(intents.next()).now_or_never()?)
                else {
                    break;
                };
                if let Some(surplus) = intake.push(message) {
                    door.turn_away(surplus).await;
                }
            }
            if let Some(message) = intake.pop() {
                door.admit(message, &tasks).await;
            }
            tokio::task::consume_budget().await;
        }
    };
    let result = tokio::select! {
        () = serving => Ok(()),
        never = tally::publish(&door.tally, &member) => match never {},
        never = keeper.run() => match never {},
        never = door.raise(alarms) => match never {},
        error = identity.keep(&member) => Err(error),
    };

    // What NATS has already routed here is still answered, so a rolling restart costs workers no timeout.
    drop(enrolments);
    if result.is_ok() {
        let handing_over = async {
            _ = intents.drain().await;
            let mut left = futures::stream::iter(std::iter::from_fn(|| intake.pop())).chain(&mut intents);
            while let Some(message) = left.next().await {
                door.admit(message, &tasks).await;
            }
        };
        _ = tokio::time::timeout(Duration::from_secs(1), handing_over).await;
    }
    tasks.close();
    _ = tokio::time::timeout(DRAIN_TIME, tasks.wait()).await;
    drop(door);
    _ = tokio::time::timeout(Duration::from_secs(2), recorder).await;
    member.leave().await;
    bus.flush().await;
    result
}

/// For fuzzing: the body that the API server would get for an intent, unless that is refused.
#[doc(hidden)]
pub fn body_of(intent: &kubebus_protocol::intent::Intent) -> Option<serde_json::Value> {
    call::validate(intent).ok().map(|()| call::of(intent).body)
}
