//! The path of one intent, from its message to its answer.

use std::{
    convert::Infallible,
    sync::{Arc, LazyLock},
};

use async_nats::Message;
use kubebus_bus::{Bucket, Bus, header};
use kubebus_kube::{AllowList, Api};
use kubebus_protocol::{
    audit::Record,
    diff::Diff,
    header::TRACEPARENT,
    intent::{Intent, Request, Verb},
    names::Name,
    reply::{Code, Done, Refusal},
};
use kubebus_telemetry::{
    conventions,
    metrics::{self, Counter, Histogram, KeyValue},
    trace,
};
use tokio::{
    sync::{Semaphore, mpsc},
    time::Instant,
};
use tokio_util::task::TaskTracker;
use tracing::{Instrument, Span};

use crate::{
    Options,
    audit::Audit,
    call,
    claims::Rosters,
    differ::{self, Differ},
    events,
    execute::{Caller, Executor},
    guard::{Guards, Watch},
    lanes::{self, Lane, Ticket},
    policy::Policy,
    tally::Tally,
};

const ENROLMENTS_AT_ONCE: usize = 16;
/// API calls in flight for shadows, which take no slot from live work.
const SHADOW_CONCURRENCY: usize = 8;

static INTENTS: LazyLock<Counter<u64>> =
    LazyLock::new(|| metrics::counter("kubebus.intents", "Intents answered, by worker, verb and outcome"));
static DURATION: LazyLock<Histogram<f64>> = LazyLock::new(|| {
    metrics::duration("kubebus.intent.duration", "From receiving an intent to answering it")
});
static DROPPED: LazyLock<Counter<u64>> = LazyLock::new(|| {
    metrics::counter(
        "kubebus.intents.dropped",
        "Intents that were unreadable, part of a flood, from a worker not served, or not answerable",
    )
});

pub(crate) struct Door {
    bus: Bus,
    policy: Policy,
    kinds: AllowList,
    leases: Lane,
    others: Lane,
    shadows: Lane,
    pub guards: Guards,
    rosters: Rosters,
    executor: Executor,
    differ: Differ,
    pub tally: Tally,
    events: events::Recent,
    audit: Audit,
    enrolments: Arc<Semaphore>,
}

/// An intent that has been read.
struct Visit {
    worker: Name,
    reply: String,
    request: Request,
    received: Instant,
    /// Set once the intent has been to the API server.
    diff: Option<Diff>,
}

pub(crate) fn is_lease(intent: &Intent) -> bool {
    intent.target.kind == "Lease"
        && intent.target.group() == "coordination.k8s.io"
        && intent.verb != Verb::Event
}

/// Only the renewal of a Lease can be a heartbeat, or any write could be kept out of the audit stream.
fn is_heartbeat(intent: &Intent) -> bool {
    intent.heartbeat && is_lease(intent) && matches!(intent.verb, Verb::Replace | Verb::Patch)
}

fn span(message: &Message, worker: &Name, intent: &Intent) -> Span {
    let parent = header(message.headers.as_ref(), TRACEPARENT);
    if is_heartbeat(intent) && parent.is_some_and(trace::is_unsampled) {
        return Span::none();
    }
    let span = tracing::info_span!(
        parent: None,
        "write",
        otel.name = format!("process {}", message.subject),
        otel.kind = "consumer",
        otel.status_code = tracing::field::Empty,
        error.type = tracing::field::Empty,
        messaging.system = "nats",
        messaging.destination.name = message.subject.as_str(),
        messaging.operation.name = "process",
        messaging.operation.type = "process",
        kubebus.worker = worker.as_str(),
        kubebus.verb = intent.verb.as_str(),
    );
    match parent {
        Some(parent) => trace::continue_from(&span, parent),
        None if is_heartbeat(intent) => trace::sample_as_heartbeat(&span),
        None => {}
    }
    span
}

impl Door {
    pub fn new(
        bus: Bus,
        api: Api,
        audit: Audit,
        guards: Guards,
        options: &Options,
        kinds: AllowList,
    ) -> Self {
        DROPPED.add(0, &[KeyValue::new("reason", Code::Invalid.as_str())]);
        Self {
            policy: Policy::new(options),
            kinds,
            leases: Lane::new(options.lease_concurrency.into()),
            others: Lane::new(options.write_concurrency.into()),
            shadows: Lane::new(SHADOW_CONCURRENCY),
            guards,
            rosters: Rosters::new(bus.clone()),
            executor: Executor::new(api),
            differ: Differ::new(bus.clone()),
            tally: Tally::default(),
            events: events::Recent::default(),
            audit,
            enrolments: Arc::new(Semaphore::new(ENROLMENTS_AT_ONCE)),
            bus,
        }
    }

    /// Makes a worker's bucket, as workers may create nothing on NATS themselves.
    pub async fn enrol(&self, message: Message, tasks: &TaskTracker) {
        let Some((worker, reply)) = self.bus.sender_of(&message) else { return };
        let busy = |_| Refusal::new(Code::Busy, "the writer is making other buckets");
        let admitted = Bus::read::<Done>(&message).and(self.policy.check_enrolment(&worker));
        match admitted.and_then(|()| self.enrolments.clone().try_acquire_owned().map_err(busy)) {
            Ok(permit) => {
                let bus = self.bus.clone();
                tasks.spawn(async move {
                    let made = Bucket::of(&bus, &worker).ensure().await.map(|()| Done::default());
                    bus.reply(reply, made.map_err(|error| Refusal::new(Code::Unavailable, error))).await;
                    drop(permit);
                });
            }
            Err(refusal) => self.bus.reply::<Done>(reply, Err(refusal)).await,
        }
    }

    /// Refuses an intent without reading it, as its worker sends them faster than they can be read.
    pub async fn turn_away(&self, message: Message) {
        DROPPED.add(1, &[KeyValue::new("reason", Code::Busy.as_str())]);
        if let Some((worker, reply)) = self.bus.sender_of(&message) {
            self.bus.reply::<Done>(reply, Err(lanes::full(&worker))).await;
        }
    }

    /// Refuses an intent at once, or gives it a task. Tasks are bounded, as each holds a ticket.
    pub async fn admit(self: &Arc<Self>, message: Message, tasks: &TaskTracker) {
        let Some((worker, reply)) = self.bus.sender_of(&message) else {
            return DROPPED.add(1, &[KeyValue::new("reason", "reply-subject")]);
        };
        let (mut request, weight): (Request, _) =
            match self.policy.check(&worker).and_then(|()| Bus::read_weighed(&message)) {
                Ok(read) => read,
                Err(refusal) => {
                    DROPPED.add(1, &[KeyValue::new("reason", refusal.code.as_str())]);
                    return self.bus.reply::<Done>(reply, Err(refusal)).await;
                }
            };
        request.intent.dry_run |= request.shadow && request.intent.is_write();
        let span = span(&message, &worker, &request.intent);
        conventions::consumed(&message.subject);
        let visit = Visit { worker, reply, request, received: Instant::now(), diff: None };
        match self.ticket(&visit, weight) {
            Ok(ticket) => _ = tasks.spawn(self.clone().serve(visit, ticket).instrument(span)),
            Err(refusal) => self.answer(visit, Err(refusal)).instrument(span).await,
        }
    }

    fn ticket(&self, visit: &Visit, bytes: usize) -> Result<Ticket, Refusal> {
        let intent = &visit.request.intent;
        call::validate(intent)?;
        self.kinds.check(intent.target.group(), &intent.target.kind)?;
        self.guards.admit(&visit.worker, intent)?;
        let live = if is_lease(intent) { &self.leases } else { &self.others };
        if visit.request.shadow { &self.shadows } else { live }.enter(&visit.worker, bytes)
    }

    async fn serve(self: Arc<Self>, mut visit: Visit, mut ticket: Ticket) {
        let (worker, Request { intent, claim, shadow, .. }) = (&visit.worker, &visit.request);
        let caller =
            Caller { worker, user: self.policy.user(worker), deadline: visit.received + intent.timeout() };
        let mut watch = Watch::Nothing;
        let carrying_out = async {
            ticket.turn().await?;
            // After the wait, so that the claim is as fresh as it can be.
            if let Some(claim) = claim {
                self.rosters.check(worker, claim).await?;
            }
            watch = self.guards.before(&self.executor, &self.differ, &caller, intent).await?;
            let outcome = match intent.verb {
                Verb::Event => self.record_event(&caller, intent).await,
                // A diff holds values, so it goes only to a worker that was allowed the whole object.
                _ if *shadow && intent.return_object => {
                    let (mut outcome, diff) = self.differ.run(&self.executor, &caller, intent).await;
                    if let Ok(done) = &mut outcome {
                        done.diff = diff.map(|diff| diff.fit(&intent.target));
                    }
                    outcome
                }
                _ if is_heartbeat(intent) || !intent.is_write() => self.executor.run(&caller, intent).await,
                _ => {
                    let (outcome, diff) = self.differ.run(&self.executor, &caller, intent).await;
                    visit.diff = diff;
                    outcome
                }
            };
            // An eviction's 429 is about one pod's disruption budget, not about the server's load.
            if let Err(refusal) = &outcome
                && refusal.code == Code::Busy
                && intent.subresource != "eviction"
            {
                ticket.throttle(refusal.retry_after());
            }
            outcome
        };
        let late =
            |_| Err(Refusal::new(Code::Timeout, format_args!("not done within {:?}", intent.timeout())));
        let outcome = tokio::time::timeout_at(caller.deadline, carrying_out).await.unwrap_or_else(late);
        drop(ticket);
        self.guards.after(worker, intent, watch, &outcome, visit.diff.as_ref()).await;
        self.answer(visit, outcome).await;
    }

    /// Records the guards' Events. They are the writer's own, as the worker may have no right to any.
    pub async fn raise(&self, mut alarms: mpsc::Receiver<Intent>) -> Infallible {
        let writer = self.bus.identity();
        while let Some(intent) = alarms.recv().await {
            let caller = Caller { worker: writer, user: None, deadline: Instant::now() + intent.timeout() };
            let outcome = self.record_event(&caller, &intent).await;
            if outcome.as_ref().is_ok_and(|done| done.resource_version.is_empty()) {
                continue;
            }
            tracing::warn!("{}: {}", intent.target, intent.body["message"].as_str().unwrap_or_default());
            if let Err(refusal) = &outcome {
                tracing::warn!("cannot record an Event: {refusal}");
            }
            self.audit.record(Record::new(writer, &intent.into(), &outcome, jiff::Timestamp::now()));
        }
        std::future::pending().await
    }

    /// The outcome has no resourceVersion if the Event was already there.
    async fn record_event(&self, caller: &Caller<'_>, intent: &Intent) -> Result<Done, Refusal> {
        let create = events::creation(caller.worker, intent, jiff::Timestamp::now())?;
        if self.events.contains(&create) {
            return Ok(Done::default());
        }
        let mut done = match self.executor.run(caller, &create).await {
            Err(refusal) if refusal.code == Code::AlreadyExists => Done::default(),
            outcome => outcome?,
        };
        if create.is_write() {
            self.events.insert(&create);
        }
        done.uid.clear();
        Ok(done)
    }

    async fn answer(
        &self,
        Visit { worker, reply, request, received, diff }: Visit,
        outcome: Result<Done, Refusal>,
    ) {
        let intent = &request.intent;
        let verb = match intent.verb {
            _ if is_heartbeat(intent) => "heartbeat",
            _ if intent.dry_run => "dry-run",
            verb => verb.as_str(),
        };
        let result = outcome.as_ref().map_or_else(|refusal| refusal.code.as_str(), |_| "ok");
        let labels = [
            KeyValue::new("worker", worker.to_string()),
            KeyValue::new("verb", verb),
            KeyValue::new("outcome", result),
        ];
        INTENTS.add(1, &labels);
        DURATION.record(received.elapsed().as_secs_f64(), &labels[..2]);
        if outcome.is_err() {
            conventions::failed(&Span::current(), result);
        }
        tracing::debug!(%worker, outcome = result, "{verb} of {}", intent.target);

        let repeated_event =
            intent.verb == Verb::Event && outcome.as_ref().is_ok_and(|done| done.resource_version.is_empty());
        if intent.is_write() && !repeated_event {
            self.tally.count(&worker, is_heartbeat(intent), &outcome);
        }
        if intent.is_write()
            && !is_heartbeat(intent)
            && !repeated_event
            && !self.guards.is_repeat(&worker, intent, &outcome)
        {
            let mut record = Record::new(&worker, &request, &outcome, jiff::Timestamp::now());
            record.trace_id = trace::current_id().unwrap_or_default();
            record.diff = diff.unwrap_or_else(|| differ::asked(intent, None)).fit(&intent.target);
            self.audit.record(record);
        }
        self.bus.reply(reply, outcome).await;
    }
}
