//! The guards: holds, the write [`budget`], the [`breaker`] and the damping of [`fights`].
//!
//! [`state`] decides. This module fetches what it must know about a write, and [`keeper`] keeps it in step
//! with Kubernetes and with the other replicas.

mod breaker;
mod budget;
mod fights;
mod holds;
mod keeper;
mod limits;
mod rival;
mod state;

use std::time::Duration;

pub(crate) use keeper::Keeper;
use kubebus_bus::{Bus, protocol_headers};
use kubebus_protocol::{
    codec,
    diff::Diff,
    guard::{HeldBy, Hold},
    intent::{Intent, Verb},
    names::Name,
    reply::{Code, Done, Refusal},
};
pub(crate) use limits::Options;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::{
    sync::{Notify, mpsc},
    time::Instant,
};

use self::{
    breaker::Verdict,
    fights::Write,
    state::{News, State, keeps_a_lease},
};
use crate::{
    differ::Differ,
    execute::{Caller, Executor},
};

/// The longest that a guard asks a key to wait, so that it soon notices when the cause has gone.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
const MAX_ALARMS: usize = 256;

/// The message between replicas. One that is lost makes a guard later, and never stricter for long.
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
    /// Makes the keeper compare the holds with Kubernetes at once.
    sync: Notify,
    alarms: mpsc::Sender<Intent>,
}

/// What was found out before a write, for [`Guards::after`].
#[derive(Default)]
pub(crate) enum Watch {
    #[default]
    Nothing,
    /// The deletion of this object was counted.
    Deletion(String),
    /// The limit of reverts, and the object's `managedFields` if a fight is near.
    Change(u32, Value),
}

fn may_have_landed(outcome: &Result<Done, Refusal>) -> bool {
    outcome.as_ref().err().is_none_or(|refusal| matches!(refusal.code, Code::Timeout | Code::Unavailable))
}

impl Guards {
    /// Also gives the Events that the guards want recorded.
    pub fn new(bus: Bus, options: Options) -> (Self, mpsc::Receiver<Intent>) {
        let ((alarms, events), state) = (mpsc::channel(MAX_ALARMS), Mutex::new(State::new(options)));
        (Self { bus, id: kubebus_bus::random_id(), state, sync: Notify::new(), alarms }, events)
    }

    /// Decides whether an intent may join the queue. It never waits, as the slot of a worker that waits
    /// here could be needed for a heartbeat.
    pub fn admit(&self, worker: &Name, intent: &Intent) -> Result<(), Refusal> {
        self.state.lock().admit(worker, intent, Instant::now())
    }

    /// Whether a guard has refused this very write before. A worker that is stopped retries without end,
    /// which must not push an object's history out of the audit stream.
    pub fn is_repeat(&self, worker: &Name, intent: &Intent, outcome: &Result<Done, Refusal>) -> bool {
        let refusal = outcome.as_ref().err().filter(|refusal| refusal.code.is_guard());
        refusal.is_some_and(|refusal| self.state.lock().is_repeat(worker, intent, refusal))
    }

    /// The last check of an intent whose turn has come.
    pub async fn before(
        &self,
        executor: &Executor,
        differ: &Differ,
        caller: &Caller<'_>,
        intent: &Intent,
    ) -> Result<Watch, Refusal> {
        let worker = caller.worker;
        let (delete_limit, fight_limit) = {
            let state = self.state.lock();
            state.check_hold(worker, intent)?;
            (state.options.delete_limit(worker), state.options.fight_limit(worker))
        };
        match (intent.verb, delete_limit, fight_limit) {
            _ if !intent.is_write() || keeps_a_lease(intent) => Ok(Watch::Nothing),
            (_, Some(limit), _) if breaker::is_deletion(intent) => {
                match would_destroy(executor, differ, caller, intent).await? {
                    true => self.count_deletion(worker, intent, limit).await,
                    false => Ok(Watch::Nothing),
                }
            }
            (Verb::Replace | Verb::Patch | Verb::Apply, _, Some(limit)) => {
                let near = self.state.lock().fights.is_near(worker, &intent.uid, limit);
                // It must be now: the write is about to take the fields from their managers.
                let managed = if near { managed_fields(executor, caller, intent).await } else { None };
                Ok(Watch::Change(limit, managed.unwrap_or_default()))
            }
            _ => Ok(Watch::Nothing),
        }
    }

    async fn count_deletion(&self, worker: &Name, intent: &Intent, limit: u32) -> Result<Watch, Refusal> {
        let object = format!("{} {}", intent.target, intent.uid);
        {
            let mut state = self.state.lock();
            state.check_hold(worker, intent)?;
            match state.breaker.attempt(worker, &object, limit, Instant::now()) {
                Verdict::Counted => {}
                Verdict::Repeat => return Ok(Watch::Nothing),
                Verdict::Trips => {
                    let reason =
                        format!("more than {limit} deletions in a minute, the next of {}", intent.target);
                    let hold = Hold::new(HeldBy::Breaker, &reason, Some(jiff::Timestamp::now()));
                    let message = format!("{worker} is {hold}; `kubebus resume {worker}` lets it write");
                    state.unsaved.insert(worker.clone(), hold);
                    self.alarm(intent, "MassDeletion", &message);
                    self.sync.notify_one();
                    return state.check_hold(worker, intent).map(|()| Watch::Nothing);
                }
            }
        }
        self.tell(worker, News::Deleting(object.clone())).await;
        Ok(Watch::Deletion(object))
    }

    /// Learns from the outcome of an intent. It comes before the answer, so that the other replicas hear of
    /// a write before the worker's next one reaches them.
    pub async fn after(
        &self,
        worker: &Name,
        intent: &Intent,
        watch: Watch,
        outcome: &Result<Done, Refusal>,
        diff: Option<&Diff>,
    ) {
        match watch {
            Watch::Deletion(object) if !may_have_landed(outcome) => {
                self.state.lock().breaker.uncount(worker, &object);
                self.tell(worker, News::NotDeleted(object)).await;
            }
            Watch::Change(limit, managed) if may_have_landed(outcome) => {
                let write = Write {
                    target: intent.target.clone(),
                    uid: intent.uid.clone(),
                    subresource: intent.subresource.clone(),
                    read_version: intent.resource_version.clone(),
                    written_version: outcome
                        .as_ref()
                        .map(|done| done.resource_version.clone())
                        .unwrap_or_default(),
                    changes: diff.filter(|_| outcome.is_ok()).and_then(|diff| rival::changes(diff, &managed)),
                };
                let (fight, alone) = {
                    let mut state = self.state.lock();
                    (state.fights.wrote(worker, &write, limit, Instant::now()), state.replicas == 1)
                };
                if let Some(fight) = fight {
                    self.alarm(intent, "Fight", &format!("{}, so {worker} is backing off", fight.cause()));
                }
                if !alone {
                    self.tell(worker, News::Wrote(write)).await;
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

/// Whether a deletion counts. An object that the worker may not read does; a failure to find out is a
/// refusal, so that a slow API server cannot make harmless deletions trip the breaker.
async fn would_destroy(
    executor: &Executor,
    differ: &Differ,
    caller: &Caller<'_>,
    intent: &Intent,
) -> Result<bool, Refusal> {
    if let Some(object) = differ.before(executor, caller, intent).await {
        return Ok(breaker::destroys(intent, &object));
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
    let (get, patience) = (Intent::get(intent.target.clone()), intent.timeout() / 4);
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
