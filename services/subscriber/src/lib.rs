//! `kubebus subscribe`: keeps a log of the changes of one kind, as CloudEvents, and may post them to a webhook.
//!
//! ```text
//! the feed and its history ── source ── keeper ──► the log ── webhook ──► a URL
//!                                          └─────► the checkpoint
//! ```
//!
//! One replica owns the log and the others stand by. What a new owner needs is in the checkpoint and the log.

mod checkpoint;
mod event;
mod keeper;
mod logged;
mod options;
mod overrun;
mod source;
mod start;
mod webhook;

use std::{convert::Infallible, sync::Arc, time::Duration};

use kubebus_bus::{Backoff, Bus, Claims, Error, Host, Member, Role, Task};
use kubebus_protocol::{
    Name, Spread,
    subscription::{DEFINITION, Definition, REPORT, Report},
};
use kubebus_telemetry::{
    Check,
    metrics::{self, KeyValue},
};
pub use options::Options;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::{checkpoint::Progress, webhook::Endpoint};

const CLAIM: &str = "log";
/// The key, in a replica's details, of the JSON of [`Subscription::seen`].
const SEEN: &str = "seen";
/// How often a replica looks at the log, and how often the owner stores a checkpoint.
const TICK: Duration = Duration::from_secs(2);
/// How long the owner may take to finish its posts and store its checkpoint.
const STOP_TIME: Duration = Duration::from_secs(15);

metrics::declare! {
    STALLED = gauge("kubebus.subscription.stalled", "1 while changes are not logged one by one");
    STUCK = gauge("kubebus.subscription.stuck", "Objects whose next event the webhook has not accepted");
    BACKLOG = gauge("kubebus.subscription.backlog", "Events that have yet to reach the webhook");
}

/// What the parts of one replica share.
struct Subscription {
    bus: Bus,
    member: Member,
    definition: Definition,
    endpoint: Option<Endpoint>,
    /// The furthest that this replica has seen the log get. NATS does not tell that it has lost something.
    seen: Mutex<Progress>,
    report: Mutex<Report>,
    /// Ends the time for which this replica leaves the webhook to others.
    resting: Mutex<Option<Task>>,
}

/// Runs one replica until the host shuts down.
pub async fn run(host: Host, options: Options) -> Result<(), Error> {
    if host.shadow {
        return Err(Error::Config("--shadow is for workers; try a subscription under another name".into()));
    }
    let endpoint = Endpoint::new(&options.webhook)?;
    let check = host.health.check(format!("{}: log", options.name));
    let Some(bus) = host.connect(options.name.as_str(), Role::Worker).await? else { return Ok(()) };
    let defined = host.shutdown.run_until_cancelled(start::define(&bus, &options, &check)).await;
    let Some(definition) = defined.transpose()? else { return Ok(()) };

    let member = Member::join(&bus, host.member, env!("CARGO_PKG_VERSION"), true, &host.health);
    member.set_detail(DEFINITION, json!(definition).to_string());
    let subscription = Arc::new(Subscription {
        bus,
        member,
        definition,
        endpoint,
        seen: Mutex::default(),
        report: Mutex::default(),
        resting: Mutex::default(),
    });
    keeper::declare_metrics(&subscription);
    let result = tokio::select! {
        result = subscription.serve(&check, &host.shutdown) => result,
        never = source::keep_wanting(&subscription) => match never {},
    };
    subscription.member.leave().await;
    result
}

impl Subscription {
    fn name(&self) -> &Name {
        self.bus.identity()
    }

    fn label(&self) -> KeyValue {
        KeyValue::new("subscription", self.name().to_string())
    }

    fn log_stream(&self) -> String {
        self.bus.subjects().log_stream(self.name())
    }

    fn set_problem(&self, problem: impl ToString) {
        self.report.lock().problem = problem.to_string();
    }

    fn saw(&self, progress: Progress) {
        let mut seen = self.seen.lock();
        *seen = progress.max(*seen);
    }

    async fn serve(self: &Arc<Self>, check: &Check, shutdown: &CancellationToken) -> Result<(), Error> {
        let claims = Claims::start(&self.member, Spread::Independent);
        let admitted = shutdown.run_until_cancelled(start::admit(self, claims.roster(), check)).await;
        let Some(id) = admitted.transpose()? else { return Ok(()) };
        tracing::info!("logging {} in the stream {}", self.definition, self.log_stream());
        self.member.warm();
        claims.want([CLAIM.into()].into());
        tokio::select! {
            () = self.own(&claims, shutdown) => Ok(()),
            error = start::stay_admitted(self, claims.roster(), id) => Err(error),
            never = self.tell(check) => match never {},
        }
    }

    /// Keeps the log whenever this replica has the claim. After any failure it loads the checkpoint again.
    async fn own(self: &Arc<Self>, claims: &Claims, shutdown: &CancellationToken) {
        let mut owned = claims.owned();
        let mut backoff = Backoff::up_to(TICK);
        loop {
            let taken = async { owned.wait_for(|owned| !owned.is_empty()).await.ok()?.get(CLAIM).cloned() };
            let Some(Some(claim)) = shutdown.run_until_cancelled(taken).await else { return };
            // A replica that has just started cannot know by itself that NATS has lost something.
            for (_, other) in claims.roster().view().borrow().active() {
                self.saw(
                    other
                        .entry
                        .details
                        .get(SEEN)
                        .and_then(|text| serde_json::from_str(text).ok())
                        .unwrap_or_default(),
                );
            }
            let began = Instant::now();
            let stop = CancellationToken::new();
            let stopping = async {
                shutdown.run_until_cancelled(claim.ending()).await;
                stop.cancel();
                sleep(STOP_TIME).await;
            };
            let kept = tokio::select! {
                kept = keeper::keep(self, &claim, &stop) => kept,
                () = stopping => Ok(()),
            };
            if let Err(error) = kept {
                tracing::debug!("loading the checkpoint again: {error}");
                self.set_problem(format_args!("cannot keep the log: {error}"));
                if began.elapsed() > STOP_TIME {
                    backoff.reset();
                }
                backoff.wait().await;
            }
            if stop.is_cancelled() || !owned.borrow().contains_key(CLAIM) {
                *self.report.lock() = Report::default();
            }
        }
    }

    /// Keeps the replica's readiness, metrics and details current. It is ready once the log has its first syncs.
    async fn tell(&self, check: &Check) -> Infallible {
        let mut is_open = false;
        loop {
            if let Ok(Some(progress)) = checkpoint::progress(self).await {
                self.saw(progress);
                if !std::mem::replace(&mut is_open, true) {
                    tracing::info!("the objects that exist are in the log, and their changes will follow");
                }
            }
            let report = self.report.lock().clone();
            match report.problem.as_str() {
                "" if is_open => check.pass(),
                "" => check.wait("waiting for the objects that exist to be logged"),
                problem => check.fail(problem),
            }
            let label = [self.label()];
            let backlog = report.webhook.clone().unwrap_or_default();
            STALLED.record((!report.problem.is_empty()).into(), &label);
            STUCK.record(backlog.stuck as i64, &label);
            BACKLOG.record(backlog.events.cast_signed(), &label);
            self.member.set_detail(REPORT, json!(report).to_string());
            self.member.set_detail(SEEN, json!(*self.seen.lock()).to_string());
            sleep(if is_open { TICK } else { TICK / 8 }).await;
        }
    }
}
