//! One pass over one key: wait for its own writes, decide, send the plan.

use std::{any::Any, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::FutureExt;
use kubebus_bus::Claim;
use kubebus_protocol::{Cause, Code, Refusal};
use kubebus_telemetry::{
    conventions,
    metrics::{self, KeyValue},
    trace,
};
use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::{
    children::Checks,
    context::Context,
    link::{Link, Live},
    reconcile::Reconcile,
    recorder::Recorder,
    retry::Failures,
    troubles::{Obstacle, Outcome},
    upkeep::Upkeep,
};
use crate::{
    cache::Registry,
    model::{Halt, Key, Plan, Stop},
    schedule::{MAX_TRIGGERS, Part, Trigger},
    write::{PATIENCE, PendingWrite, Writer},
};

pub(super) const DECISION_TIME: Duration = Duration::from_secs(60);
const MAX_ASKS: usize = 256;
/// A shadow's writes never land, so a key that looks again to see their effect would plan them without end.
const SHADOW_REST: Duration = Duration::from_secs(60);
/// Nothing wakes a key when its worker is resumed, so one that was told of the hold looks again this often.
const HELD_REST: Duration = Duration::from_secs(3);
/// The wait before the pass that confirms that a child is no longer wanted.
const SECOND_LOOK: Duration = Duration::from_millis(50);
const MAX_TIMER: Duration = Duration::from_secs(365 * 24 * 3600);

metrics::declare! {
    PASSES = counter("kubebus.reconciles", "Passes over a key, by outcome");
    DURATION = duration("kubebus.reconcile.duration", "The time of one pass, its writes included");
    LATENCY = duration("kubebus.change_to_write.duration",
        "From a change reaching a worker to its writes being done");
}

/// What is kept of a key between passes, while this replica owns it.
#[derive(Default)]
pub(crate) struct KeyState<M> {
    memory: M,
    pending: Vec<PendingWrite>,
    checks: Checks,
    /// The triggers of passes that did not finish, so that the eventual write names its real cause.
    triggers: Vec<Arc<Trigger>>,
    failures: Failures,
    /// The end of a pause that the writer asked for. A new change does not end the pause early. The key's
    /// own timer does, because a heartbeat may depend on it.
    not_before: Option<Instant>,
}

/// How a pass ended.
pub(crate) struct End {
    pub timer: Option<Instant>,
    /// Whether nothing is left to wait for, so that a key which no longer exists can be forgotten.
    pub settled: bool,
    /// `None` if the key only waited for its turn.
    pub(super) outcome: Option<Outcome>,
}

/// What all the passes of one replica share.
pub(crate) struct Replica {
    pub registry: Arc<Registry>,
    pub writer: Writer,
    pub upkeep: Upkeep,
    pub recorder: Recorder,
}

pub(crate) struct Pass {
    pub replica: Arc<Replica>,
    pub claim: Claim,
    pub key: Key,
}

impl<M> KeyState<M> {
    /// Lets the key run although the writer asked it to wait.
    pub fn end_pause(&mut self) {
        self.not_before = None;
    }

    /// Forgets the writes that the caches show, and has the key woken when another one arrives.
    fn await_caches(&mut self, registry: &Registry, key: &Key) {
        // Each write that is not shown yet is noted and then checked again, so that its arrival is not missed.
        self.pending.retain(|pending| !pending.is_shown());
        self.pending.retain(|pending| {
            registry.schedule.note(key, Part::Version(&pending.key).of(pending.cache.id()));
            !pending.is_shown()
        });
    }
}

/// Puts first the trigger that best explains a write: the oldest change, but not one that the key made.
fn rank(triggers: &mut [Arc<Trigger>], is_echo: impl Fn(&Cause) -> bool) {
    triggers.sort_by_key(|trigger| (trigger.cause.object.is_none(), is_echo(&trigger.cause)));
}

impl Pass {
    pub async fn run<R: Reconcile>(
        self,
        reconciler: &R,
        state: &mut KeyState<R::Memory>,
        triggers: Vec<Arc<Trigger>>,
    ) -> End {
        state.triggers.extend(triggers);
        rank(&mut state.triggers, |cause| state.pending.iter().any(|pending| pending.made(cause)));
        state.triggers.truncate(MAX_TRIGGERS);
        if let Some(until) = self.wait(state) {
            return End { timer: Some(until), settled: false, outcome: None };
        }
        self.replica.registry.schedule.lock().dependencies.forget(&self.key);
        let span = self.span(&state.triggers);
        self.reconcile(reconciler, state).instrument(span).await
    }

    /// Until when the key must wait for the writer or for its caches, unless they catch up sooner.
    fn wait<M>(&self, state: &mut KeyState<M>) -> Option<Instant> {
        state.await_caches(&self.replica.registry, &self.key);
        let waits = state.pending.iter().map(|pending| pending.deadline).chain(state.not_before);
        waits.filter(|until| *until > Instant::now()).min()
    }

    fn span(&self, triggers: &[Arc<Trigger>]) -> Span {
        let span = tracing::info_span!(
            parent: None,
            "reconcile",
            otel.kind = "consumer",
            otel.status_code = tracing::field::Empty,
            error.type = tracing::field::Empty,
            messaging.system = "nats",
            messaging.operation.name = "reconcile",
            messaging.operation.type = "process",
            kubebus.worker = self.replica.writer.bus.identity().as_str(),
            kubebus.key = self.key.as_str(),
        );
        if triggers.iter().all(|trigger| trigger.cause.trigger == "timer") {
            trace::sample_as_heartbeat(&span);
        }
        let parents = Vec::from_iter(triggers.iter().filter_map(|trigger| trigger.traceparent.as_deref()));
        trace::continue_from_any(&span, &parents);
        span
    }

    async fn reconcile<R: Reconcile>(self, reconciler: &R, state: &mut KeyState<R::Memory>) -> End {
        let began = Instant::now();
        let Replica { registry, writer, upkeep, recorder } = &*self.replica;
        let cause = state.triggers.first().map(|trigger| trigger.cause.clone()).unwrap_or_default();
        let live =
            Arc::new(Live { writer: writer.clone(), claim: self.claim, cause, sent: Default::default() });
        let mut cx =
            Context::new(registry.clone(), Link::Live(live.clone()), self.key, jiff::Timestamp::now());
        let mut timer = None;
        let result = async {
            correct(&mut cx, writer, &mut state.pending).await?;
            cx.tape = recorder.tape_for(&cx.key);
            let decided = decide(reconciler, &mut cx, &mut state.memory).await;
            if let Some(tape) = cx.tape.take() {
                Box::pin(recorder.publish(writer, &cx, tape, &decided)).await;
            }
            let again_in = decided.as_ref().ok().and_then(|plan| plan.again_in);
            timer = again_in.map(|delay| Instant::now() + delay.min(MAX_TIMER));
            upkeep.carry_out(&cx, decided, &mut state.checks).await
        };
        let result = result.await;
        let sent = std::mem::take(&mut *live.sent.lock());
        timer = timer.into_iter().chain(sent.met_a_hold.then(|| Instant::now() + HELD_REST)).min();
        let second_look =
            std::mem::take(&mut state.checks.needs_another_pass).then(|| Instant::now() + SECOND_LOOK);
        timer = timer.into_iter().chain(second_look).min();
        for new in sent.pending {
            state.pending.retain(|old| old.key != new.key || old.cache.id() != new.cache.id());
            state.pending.push(new);
        }

        if sent.written.is_some() && writer.bus.is_shadow() {
            timer = timer.map(|timer| timer.max(Instant::now() + SHADOW_REST));
        }

        let worker = KeyValue::new("worker", writer.bus.identity().to_string());
        let ended = match &result {
            Ok(()) => Outcome::Done(sent.written),
            Err(halt) => {
                let object = sent.written.or_else(|| live.cause.object.clone());
                Outcome::Stopped(Obstacle::of(halt, !sent.about_a_secret, object))
            }
        };
        let (outcome, retry) = match result {
            Ok(()) => {
                if let Some(first) =
                    state.triggers.first().filter(|first| sent.wrote_anything && first.cause.object.is_some())
                {
                    LATENCY.record(first.at.elapsed().as_secs_f64(), std::slice::from_ref(&worker));
                }
                state.triggers = Vec::new();
                state.failures = Failures::default();
                ("done", None)
            }
            Err(Halt(Stop::Unknown(unknown))) => {
                tracing::debug!(key = %cx.key, "waiting: {unknown}");
                ("unknown", None)
            }
            Err(halt) => fail(&cx, writer, state, &halt, reconciler.max_backoff()),
        };
        state.not_before = state.not_before.map(|until| timer.map_or(until, |timer| until.min(timer)));
        DURATION.record(began.elapsed().as_secs_f64(), std::slice::from_ref(&worker));
        PASSES.add(1, &[worker, KeyValue::new("outcome", outcome)]);

        // A key that no longer exists gets one more look, after which it can be forgotten.
        let last_look =
            (!state.pending.is_empty() && !cx.registry.has_key(&cx.key)).then(|| Instant::now() + PATIENCE);
        let timer = [timer, retry, last_look].into_iter().flatten().min();
        End { timer, settled: outcome == "done" && timer.is_none(), outcome: Some(ended) }
    }
}

/// Lays the API server's state over the objects that the caches are still late with.
async fn correct(cx: &mut Context, writer: &Writer, pending: &mut Vec<PendingWrite>) -> Result<(), Refusal> {
    while let Some(late) = pending.get(cx.corrections.len()) {
        match late.correct(writer).await? {
            Some(correction) => cx.corrections.push(correction),
            None => _ = pending.remove(cx.corrections.len()),
        }
    }
    Ok(())
}

async fn decide<R: Reconcile>(
    reconciler: &R,
    cx: &mut Context,
    memory: &mut R::Memory,
) -> Result<Plan, Halt> {
    while cx.answers.len() <= MAX_ASKS {
        let deciding = AssertUnwindSafe(async { reconciler.reconcile(cx, memory).await }).catch_unwind();
        // The limit cannot end a function that never awaits, so the dispatcher looks out for one.
        cx.registry.schedule.lock().deciding.insert(cx.key.clone(), Instant::now());
        let decided = tokio::time::timeout(DECISION_TIME, deciding).await;
        cx.registry.schedule.lock().deciding.remove(&cx.key);
        match decided {
            Ok(Ok(Err(Halt(Stop::Ask(intent))))) => {
                let answer = cx.send((*intent).clone()).await;
                cx.answers.push((*intent, answer));
            }
            Ok(Ok(decided)) => return decided,
            Ok(Err(panic)) => {
                *memory = R::Memory::default();
                return Err(Halt::failed(format_args!("the worker panicked: {}", panic_text(&*panic))));
            }
            Err(_) => return Err(Halt::failed(format_args!("no decision within {DECISION_TIME:?}"))),
        }
    }
    Err(Halt::failed(format_args!("the pass asked more than {MAX_ASKS} questions")))
}

pub(super) fn panic_text(panic: &(dyn Any + Send)) -> &str {
    panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(panic.downcast_ref::<&str>().copied())
        .unwrap_or_default()
}

/// Logs a failure, and gives its outcome and when to try again.
fn fail<M>(
    cx: &Context,
    writer: &Writer,
    state: &mut KeyState<M>,
    halt: &Halt,
    longest: Duration,
) -> (&'static str, Option<Instant>) {
    let now = Instant::now();
    let is_worth_a_warning = state.failures.count(halt, now);
    let worker = writer.bus.identity().as_str();
    let attempt = state.failures.count;
    if is_worth_a_warning {
        tracing::warn!(worker, key = %cx.key, attempt, "reconcile failed: {halt}");
    } else {
        tracing::debug!(worker, key = %cx.key, attempt, "reconcile failed: {halt}");
    }
    let mut retry = now + state.failures.backoff(halt, longest);
    let mut outcome = "failed";
    if let Stop::Refused(refusal) = &halt.0 {
        outcome = refusal.code.as_str();
        // An overloaded API server asks for waits that would outlast a Lease.
        state.not_before = Some(now + refusal.retry_after().min(longest));
        if refusal.code == Code::Conflict && !state.pending.is_empty() {
            // A newer version shows that it was a race. Without one, the usual backoff holds.
            let soon = now + state.failures.race_backoff();
            state.not_before = Some(soon);
            state.await_caches(&cx.registry, &cx.key);
            retry = if state.pending.is_empty() { soon } else { retry };
        }
    }
    conventions::failed(&Span::current(), outcome);
    (outcome, Some(retry))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_echo_of_a_write_does_not_hide_a_change_that_was_merged_with_it() {
        let change = |version| Trigger::new(Cause::change(Default::default(), version, false), None);
        let mut triggers = [Trigger::plain("timer"), change("7"), change("8"), change("9")];
        rank(&mut triggers, |cause| cause.resource_version == "7");
        assert_eq!(triggers.map(|trigger| trigger.cause.resource_version.clone()), ["8", "9", "7", ""]);
    }
}
