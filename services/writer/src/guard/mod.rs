//! The guards: holds, the write [`budget`], the [`breaker`] and the damping of [`fights`].
//!
//! The pipeline calls the guards three times for each intent, and a new guard hooks into whichever it needs:
//!
//! - [`Guards::admit`], before the queue. It cannot wait. The decision is [`State::admit`].
//! - [`Guards::before`], just before the API call. It may read the object.
//! - [`Guards::after`], with the outcome.
//!
//! Each guard keeps its counts and rules in a module of its own with no I/O, as a field of [`State`]. Its
//! flag goes in [`limits`]. [`sync`] keeps the state in step with Kubernetes and with the other replicas.

mod breaker;
mod budget;
mod fights;
mod holds;
mod limits;
mod managers;
mod state;
mod sync;

use std::time::Duration;

use kubebus_bus::{Bus, protocol_headers};
use kubebus_protocol::{Code, Diff, Done, HeldBy, Hold, Intent, Name, Refusal, Request, Verb, codec};
pub(crate) use limits::Limits;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub(crate) use sync::HoldSync;
use tokio::{
    sync::{Notify, mpsc},
    time::Instant,
};

use self::{
    breaker::Verdict,
    fights::Write,
    state::{News, State},
};
use crate::{
    call::{Caller, Executor},
    classify::{is_deletion, keeps_a_lease},
};

const MAX_ALARMS: usize = 256;

/// The message between replicas. If one is lost, the others' counts are off by one write for at most a
/// minute, and a new hold reaches them when they next read the ConfigMap.
#[derive(Serialize, Deserialize)]
struct Note {
    from: String,
    worker: Name,
    news: News,
}

pub(crate) struct Guards {
    bus: Bus,
    /// Tells this replica's notes from the others'.
    id: String,
    state: Mutex<State>,
    /// Makes [`HoldSync`] compare the holds with Kubernetes at once.
    sync: Notify,
    alarms: mpsc::Sender<Intent>,
}

/// What was found out before a write, for [`Guards::after`].
pub(crate) enum Findings {
    Nothing,
    /// The deletion of this object was counted.
    Deletion(String),
    /// The limit of reverts, and the object's `managedFields` if a fight is near.
    Change(u32, Value),
}

fn may_have_landed(outcome: &Result<Done, Refusal>) -> bool {
    outcome.as_ref().err().is_none_or(|refusal| matches!(refusal.code, Code::Timeout | Code::Unavailable))
}

/// Whether the API server answered 500, as it does for every write while a fail-closed webhook is down.
fn was_failed(outcome: &Result<Done, Refusal>) -> bool {
    outcome.as_ref().is_err_and(|refusal| refusal.status == Some(500))
}

impl Guards {
    /// Also gives the Events that the guards want recorded.
    pub fn new(bus: Bus, limits: Limits) -> (Self, mpsc::Receiver<Intent>) {
        let (alarms, events) = mpsc::channel(MAX_ALARMS);
        let state = Mutex::new(State::new(limits));
        (Self { bus, id: kubebus_bus::random_id(), state, sync: Notify::new(), alarms }, events)
    }

    /// Decides whether an intent may join the queue. It refuses and never waits: a worker has only so many
    /// passes at once, and one that waited here could keep a heartbeat from running.
    pub fn admit(&self, worker: &Name, request: &Request) -> Result<(), Refusal> {
        let mut state = self.state.lock();
        if let Some(claim) = request.claim.as_ref().filter(|_| request.intent.is_write()) {
            state.fights.sent_by(worker, &request.intent.uid, &claim.member);
        }
        state.admit(worker, &request.intent, Instant::now())
    }

    pub fn is_held(&self, worker: &Name) -> bool {
        self.state.lock().hold(worker).is_some()
    }

    /// The last check of an intent whose turn has come. `doomed` is the object that it would delete, if that was found.
    pub async fn before(
        &self,
        executor: &Executor,
        doomed: Option<&Value>,
        caller: &Caller<'_>,
        intent: &Intent,
    ) -> Result<Findings, Refusal> {
        let worker = caller.worker;
        let (delete_limit, fight_limit) = {
            let state = self.state.lock();
            state.check_hold(worker, intent)?;
            (state.limits.delete_limit(worker), state.limits.fight_limit(worker))
        };
        match (intent.verb, delete_limit, fight_limit) {
            _ if !intent.is_write() || keeps_a_lease(intent) => Ok(Findings::Nothing),
            (_, Some(limit), _) if is_deletion(intent) => {
                match would_destroy(executor, doomed, caller, intent).await? {
                    true => self.count_deletion(worker, intent, limit).await,
                    false => Ok(Findings::Nothing),
                }
            }
            (Verb::Replace | Verb::Patch | Verb::Apply, _, Some(limit)) => {
                let near = self.state.lock().fights.is_near(worker, &intent.uid, limit);
                // They are read before the write, which will take the fields from their managers.
                let managed = if near { managed_fields(executor, caller, intent).await } else { None };
                Ok(Findings::Change(limit, managed.unwrap_or_default()))
            }
            _ => Ok(Findings::Nothing),
        }
    }

    async fn count_deletion(&self, worker: &Name, intent: &Intent, limit: u32) -> Result<Findings, Refusal> {
        let object = format!("{} {}", intent.target, intent.uid);
        {
            let mut state = self.state.lock();
            state.check_hold(worker, intent)?;
            match state.breaker.attempt(worker, &object, limit, Instant::now()) {
                Verdict::Counted => {}
                Verdict::Repeat => return Ok(Findings::Nothing),
                Verdict::Trips => {
                    let reason =
                        format!("more than {limit} deletions in a minute, the next of {}", intent.target);
                    let hold = Hold::new(HeldBy::Breaker, &reason, Some(jiff::Timestamp::now()));
                    let message = hold.explain(worker);
                    state.unsaved.insert(worker.clone(), hold);
                    self.alarm(intent, "MassDeletion", &message);
                    self.sync.notify_one();
                    return state.check_hold(worker, intent).map(|()| Findings::Nothing);
                }
            }
        }
        self.tell(worker, News::Deleting(object.clone())).await;
        Ok(Findings::Deletion(object))
    }

    /// Learns from the outcome of an intent. It comes before the answer, so that the other replicas hear of
    /// a write before the worker's next one reaches them.
    pub async fn after(
        &self,
        worker: &Name,
        Request { intent, claim, .. }: &Request,
        findings: Findings,
        outcome: &Result<Done, Refusal>,
        diff: Option<&Diff>,
    ) {
        match findings {
            Findings::Deletion(object) if !may_have_landed(outcome) || was_failed(outcome) => {
                self.state.lock().breaker.uncount(worker, &object);
                self.tell(worker, News::NotDeleted(object)).await;
            }
            Findings::Change(limit, managed) if may_have_landed(outcome) => {
                let write = Write {
                    target: intent.target.clone(),
                    uid: intent.uid.clone(),
                    subresource: intent.subresource.clone(),
                    read_version: intent.resource_version.clone(),
                    written_version: outcome
                        .as_ref()
                        .map(|done| done.resource_version.clone())
                        .unwrap_or_default(),
                    member: claim.as_ref().map(|claim| claim.member.clone()).unwrap_or_default(),
                    changes: diff
                        .filter(|_| outcome.is_ok())
                        .and_then(|diff| managers::changes(diff, &managed)),
                };
                let (fight, alone) = {
                    let mut state = self.state.lock();
                    (state.fights.wrote(worker, &write, limit, Instant::now()), state.replicas == 1)
                };
                if let Some(fight) = fight {
                    self.alarm(intent, "Fight", &format!("{}, so {worker} is backing off", fight.cause()));
                }
                if !alone {
                    self.tell(worker, News::Wrote(write.into())).await;
                }
            }
            _ => {}
        }
    }

    fn alarm(&self, about: &Intent, reason: &str, message: &str) {
        // With the queue full, `status` and the metrics still tell.
        _ = self.alarms.try_send(Intent::warning(about.target.clone(), &about.uid, reason, message));
    }

    fn subject(&self) -> String {
        self.bus.subjects().scoped("notes.writer")
    }

    async fn tell(&self, worker: &Name, news: News) {
        let Ok(body) = codec::encode(&Note { from: self.id.clone(), worker: worker.clone(), news }) else {
            return;
        };
        let sent =
            self.bus.client().publish_with_headers(self.subject(), protocol_headers(None), body.into());
        _ = tokio::time::timeout(Duration::from_millis(100), sent).await;
    }
}

/// Whether a deletion counts. If the worker may not read the object, it does. If the API server is in
/// trouble, the deletion is refused and not counted, so that harmless ones cannot trip the breaker.
async fn would_destroy(
    executor: &Executor,
    doomed: Option<&Value>,
    caller: &Caller<'_>,
    intent: &Intent,
) -> Result<bool, Refusal> {
    if let Some(object) = doomed {
        return Ok(breaker::destroys(intent, object));
    }
    match executor.run(caller, &Intent::get(intent.target.clone())).await {
        Ok(done) if intent.verb == Verb::Delete && done.resource_version != intent.resource_version => {
            Ok(false)
        }
        Ok(done) => Ok(breaker::destroys(intent, &done.object.unwrap_or_default())),
        Err(refusal) if refusal.code.is_transient() => Err(refusal),
        Err(refusal) => Ok(refusal.code != Code::NotFound),
    }
}

async fn managed_fields(executor: &Executor, caller: &Caller<'_>, intent: &Intent) -> Option<Value> {
    let get = Intent::get(intent.target.clone());
    let patience = intent.timeout() / 4;
    let (_, body) = tokio::time::timeout(patience, executor.exchange(caller, &get)).await.ok()?.ok()?;
    Some(serde_json::from_slice::<Value>(&body).ok()?.pointer_mut("/metadata/managedFields")?.take())
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 64,
        ..Default::default()
    }
}
