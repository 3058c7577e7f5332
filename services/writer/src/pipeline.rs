//! The way of one intent, from its message to its reply:
//!
//! | Step | What happens | Where |
//! |---|---|---|
//! | Read | Is the worker served, and the message readable? | [`Pipeline::read`] |
//! | Admit | Is the intent valid, and do the guards let it in? | [`admit`](crate::admit), [`guard`](crate::guard) |
//! | Queue | It waits for a slot. | [`queue`](crate::queue) |
//! | Fence | Does the sender still own its claim? Do the guards still agree? | [`fence`](crate::fence), [`guard`](crate::guard) |
//! | Call | The API server checks the preconditions, and writes. | [`call`](crate::call) |
//! | Record | The guards learn the outcome; metrics; the audit record. | [`record`](crate::record) |
//! | Reply | | [`Pipeline::finish`] |

use std::{convert::Infallible, sync::Arc};

use async_nats::Message;
use kubebus_bus::Bus;
use kubebus_kube::Api;
use kubebus_protocol::{Code, Diff, Done, Intent, Name, Refusal, Request, Verb, audit::Record, refusal};
use kubebus_telemetry::conventions;
use serde_json::Value;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout_at},
};
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::{
    admit::{Policy, validate},
    call::{Caller, EarlierVersions, Executor},
    classify::{has_fields, is_deletion, is_heartbeat},
    fence::Fence,
    guard::{Findings, Guards},
    options::Options,
    queue::{Lanes, Ticket},
    record::{Effect, Recorder, diff_of, telemetry},
};

type Outcome = Result<Done, Refusal>;

/// The parts that an intent goes through, in that order.
pub(crate) struct Pipeline {
    pub policy: Policy,
    pub guards: Guards,
    lanes: Lanes,
    fence: Fence,
    earlier: EarlierVersions,
    executor: Executor,
    pub recorder: Recorder,
    bus: Bus,
}

/// A request that has been read, and not yet answered.
struct Incoming {
    worker: Name,
    request: Request,
    /// About how many bytes it takes in memory.
    weight: usize,
    reply_to: String,
    received: Instant,
}

impl Pipeline {
    pub fn new(
        bus: &Bus,
        api: &Api,
        options: &Options,
        policy: Policy,
        guards: Guards,
        recorder: Recorder,
    ) -> Self {
        Self {
            policy,
            guards,
            lanes: Lanes::new(options),
            fence: Fence::new(bus.clone()),
            earlier: EarlierVersions::new(bus.clone()),
            executor: Executor::new(api.clone()),
            recorder,
            bus: bus.clone(),
        }
    }

    /// Refuses an intent at once, or gives it a task. Each task has a ticket, so their number is bounded.
    ///
    /// A panic in such a task costs only its intent, whose worker times out. Ending the process for it
    /// would let one bad intent stop every replica in turn.
    pub async fn accept(self: &Arc<Self>, message: Message, tasks: &TaskTracker) {
        let Some(incoming) = self.read(&message).await else { return };
        let span = telemetry::span(&message, &incoming.worker, &incoming.request.intent);
        match self.admit(&incoming) {
            // The future is large, and a box keeps it from being copied on its way into the task.
            Ok(ticket) => {
                _ = tasks.spawn(Box::pin(self.clone().carry_out(incoming, ticket)).instrument(span))
            }
            Err(refusal) => self.finish(incoming, Err(refusal), Effect::default()).instrument(span).await,
        }
    }

    /// Gives `None` for a message that is not a request from a worker that is served.
    async fn read(&self, message: &Message) -> Option<Incoming> {
        let Some((worker, reply_to)) = self.bus.sender_of(message) else {
            telemetry::dropped(1, "reply-subject");
            return None;
        };
        match self.policy.check(&worker).and_then(|()| Bus::read_weighed::<Request>(message)) {
            Ok((mut request, weight)) => {
                conventions::consumed(&message.subject);
                request.intent.dry_run |= request.shadow && request.intent.is_write();
                Some(Incoming { worker, request, weight, reply_to, received: Instant::now() })
            }
            Err(refusal) => {
                telemetry::dropped(1, refusal.code.as_str());
                self.bus.reply::<Done>(reply_to, Err(refusal)).await;
                None
            }
        }
    }

    fn admit(&self, Incoming { worker, request, weight, .. }: &Incoming) -> Result<Ticket, Refusal> {
        let intent = &request.intent;
        validate(intent)?;
        self.policy.kinds.check(intent.target.group(), &intent.target.kind)?;
        // In this order, an intent that the queue refuses costs its worker no budget.
        let ticket = self.lanes.enter(worker, request, *weight)?;
        self.guards.admit(worker, request)?;
        Ok(ticket)
    }

    async fn carry_out(self: Arc<Self>, incoming: Incoming, ticket: Ticket) {
        let Incoming { worker, request, received, .. } = &incoming;
        let intent = &request.intent;
        let caller =
            Caller { worker, user: self.policy.user(worker), deadline: *received + intent.timeout() };
        let mut findings = Findings::Nothing;
        let mut effect = Effect::default();

        let steps = async {
            let mut slot = ticket.turn().await?;
            let doomed = self.find_doomed(&caller, intent, &mut effect).await;
            // These two come after the wait, so that they judge by the latest state.
            self.fence.check(worker, request.claim.as_ref()).await?;
            findings = self.guards.before(&self.executor, doomed.as_ref(), &caller, intent).await?;
            let mut outcome = self.call(&caller, request, &mut effect.diff).await;
            if let Ok(done) = &mut outcome {
                done.held = intent.asks_hold.then(|| self.guards.is_held(worker));
            }
            // An eviction's 429 is about one pod's disruption budget, not about the server's load.
            let throttled = outcome.as_ref().err().filter(|refusal| refusal.code == Code::Busy);
            slot.throttle = throttled.filter(|_| intent.subresource != "eviction").map(Refusal::retry_after);
            outcome
        };
        let late = |_| Err(refusal!(Timeout, "not done within {:?}", intent.timeout()));
        let outcome = tokio::select! {
            outcome = timeout_at(caller.deadline, Box::pin(steps)) => outcome.unwrap_or_else(late),
            // Another replica can do it, so the worker need not wait for the deadline.
            () = self.bus.off_duty() => Err(refusal!(Unavailable, "this writer cannot reach the API server")),
        };
        drop(ticket);

        self.guards.after(worker, request, findings, &outcome, effect.diff.as_ref()).await;
        self.finish(incoming, outcome, effect).await;
    }

    /// The object that an intent is about to delete. The audit record keeps it too, if the worker may read it.
    async fn find_doomed(&self, caller: &Caller<'_>, intent: &Intent, effect: &mut Effect) -> Option<Value> {
        if !intent.is_write() || !is_deletion(intent) {
            return None;
        }
        let (doomed, may_read) = tokio::join!(
            self.earlier.find(&self.executor, caller, intent),
            self.earlier.may_read(&self.executor, caller, intent)
        );
        effect.last_state = doomed.clone().filter(|_| may_read);
        doomed
    }

    /// Makes the API call, and sets `diff` if the audit record or a shadow needs one.
    async fn call(&self, caller: &Caller<'_>, request: &Request, diff: &mut Option<Diff>) -> Outcome {
        let intent = &request.intent;
        if intent.verb == Verb::Event {
            return self.executor.record_event(caller, intent).await;
        }
        // A diff shows values, so a shadow gets one only if it was allowed the whole object.
        let for_shadow = request.shadow && intent.return_object;
        let for_audit = intent.is_write() && !is_heartbeat(intent);
        if !has_fields(intent) || !(for_shadow || for_audit) {
            return self.executor.run(caller, intent).await;
        }

        let writing = self.executor.exchange(caller, intent);
        let (before, answer) = if intent.verb == Verb::Create {
            (Some(Value::Null), writing.await)
        } else if self.earlier.is_likely_in_a_feed(intent) {
            // The feed is asked first. The write can replace the object there only after passing through
            // the API server and the watcher, so the question nearly always wins.
            tokio::join!(biased; self.earlier.in_a_feed(caller, intent), writing)
        } else {
            let before = self.earlier.find(&self.executor, caller, intent).await;
            (before, writing.await)
        };
        let diff = diff.insert(diff_of(intent, before.as_ref(), answer.as_ref().ok().map(|(_, body)| body)));
        let (mut done, _) = answer?;
        done.diff = for_shadow.then(|| diff.clone().fit(&intent.target));
        Ok(done)
    }

    async fn finish(&self, incoming: Incoming, mut outcome: Outcome, effect: Effect) {
        let Incoming { worker, request, reply_to, received, .. } = incoming;
        self.recorder.record(&worker, &request, &outcome, effect, received.elapsed());
        // A client takes a code that it does not know for an outage.
        if let Err(Refusal { code: code @ Code::FieldConflict, .. }) = &mut outcome
            && !request.knows_field_conflict
        {
            *code = Code::Conflict;
        }
        self.bus.reply(reply_to, outcome).await;
    }

    /// Records the Events that the guards raise. The writer makes them as itself, and they skip the steps
    /// above, because the worker concerned may be stopped or have no right to make Events.
    pub async fn raise(&self, mut alarms: mpsc::Receiver<Intent>) -> Infallible {
        let writer = self.bus.identity();
        while let Some(intent) = alarms.recv().await {
            let caller = Caller { worker: writer, user: None, deadline: Instant::now() + intent.timeout() };
            let outcome = self.executor.record_event(&caller, &intent).await;
            if outcome.as_ref().is_ok_and(|done| done.resource_version.is_empty()) {
                continue;
            }
            tracing::warn!("{}: {}", intent.target, intent.body["message"].as_str().unwrap_or_default());
            if let Err(refusal) = &outcome {
                tracing::warn!("cannot record an Event: {refusal}");
            }
            self.recorder.audit.record(Record::new(writer, &intent.into(), &outcome, jiff::Timestamp::now()));
        }
        std::future::pending().await
    }
}
