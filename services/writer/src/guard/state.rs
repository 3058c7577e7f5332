//! What one replica's guards know, and what follows from it. No I/O.

use std::time::Duration;

use kubebus_protocol::{Code, HeldBy, Hold, Intent, Name, Refusal, Verb, guard::Report};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{
    breaker::Breaker,
    budget::{Budgets, LONGEST_WAIT},
    fights::{Fights, Write},
    holds::Holds,
    limits::Limits,
};
use crate::classify::keeps_a_lease;

/// How soon a worker that is resumed writes again.
const HELD_WAIT: Duration = Duration::from_secs(3);
const MAX_REPORTED: usize = 20;

/// What a replica tells the others, as each sees only some of a worker's intents.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum News {
    Deleting(String),
    NotDeleted(String),
    Wrote(Box<Write>),
    Paused,
    Resumed { allow_deletions: u32 },
}

pub(super) struct State {
    pub limits: Limits,
    /// The number of writer replicas on duty, over which each budget is split.
    pub replicas: u32,
    stored: Holds,
    /// The breaker's holds that are not in Kubernetes yet.
    pub unsaved: Holds,
    budgets: Budgets,
    pub breaker: Breaker,
    pub fights: Fights,
}

impl State {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            replicas: 1,
            stored: Holds::new(),
            unsaved: Holds::new(),
            budgets: Budgets::default(),
            breaker: Breaker::default(),
            fights: Fights::default(),
        }
    }

    pub fn hold(&self, worker: &Name) -> Option<&Hold> {
        self.stored.get(worker).or(self.unsaved.get(worker))
    }

    /// Refuses a write from a worker that is stopped.
    pub fn check_hold(&self, worker: &Name, intent: &Intent) -> Result<(), Refusal> {
        match self.hold(worker) {
            Some(hold) if intent.is_write() && !(hold.by == HeldBy::Breaker && keeps_a_lease(intent)) => {
                Err(Refusal::new(Code::Held, hold.explain(worker)).after(HELD_WAIT))
            }
            _ => Ok(()),
        }
    }

    /// Decides whether an intent may join the queue, and charges it to its worker's budget.
    pub fn admit(&mut self, worker: &Name, intent: &Intent, now: Instant) -> Result<(), Refusal> {
        self.check_hold(worker, intent)?;
        if !intent.is_write() || keeps_a_lease(intent) {
            return Ok(());
        }
        if matches!(intent.verb, Verb::Replace | Verb::Patch | Verb::Apply)
            && let Some((fight, left)) = self.fights.check(worker, &intent.uid, &intent.subresource, now)
        {
            let message =
                format_args!("{}, so writes to it are {}s apart", fight.cause(), fight.pause_seconds);
            return Err(Refusal::new(Code::Fight, message).after(left.min(LONGEST_WAIT)));
        }
        let Some(rate) = self.limits.write_budget(worker) else { return Ok(()) };
        self.budgets.spend(worker, Duration::from_secs(self.replicas.into()) / rate, now).map_err(|wait| {
            let message = format_args!("{worker} may write {rate} times a second; see --write-budget");
            Refusal::new(Code::OverBudget, message).after(wait)
        })
    }

    pub fn hear(&mut self, worker: &Name, news: &News, now: Instant) {
        match news {
            News::Deleting(object) => self.breaker.count(worker, object, now),
            News::NotDeleted(object) => self.breaker.uncount(worker, object),
            News::Wrote(write) => {
                self.limits.fight_limit(worker).map(|limit| self.fights.wrote(worker, write, limit, now));
            }
            News::Paused => {}
            News::Resumed { allow_deletions } => {
                self.forget(worker);
                self.breaker.allow(worker, *allow_deletions, now);
            }
        }
    }

    fn forget(&mut self, worker: &Name) {
        self.unsaved.remove(worker);
        self.breaker.forget(worker);
        self.fights.forget(worker);
    }

    /// Takes in the holds that Kubernetes has. A worker whose hold is gone begins with a clean record, or
    /// its next deletion would trip the breaker again.
    pub fn set_stored(&mut self, stored: Holds) {
        for (worker, hold) in &stored {
            self.unsaved.remove(worker);
            if self.stored.remove(worker).as_ref() != Some(hold) {
                tracing::warn!("{worker} is {hold}");
            }
        }
        for worker in std::mem::replace(&mut self.stored, stored).into_keys() {
            tracing::info!("{worker} is resumed");
            self.forget(&worker);
        }
    }

    pub fn prune(&mut self, now: Instant) {
        self.budgets.prune(now);
        self.breaker.prune(now);
        self.fights.prune(now);
    }

    pub fn report(&self) -> Report {
        let mut report = Report::default();
        report.holds = self.unsaved.clone().into_iter().chain(self.stored.clone()).collect();
        let mut fights = Vec::from_iter(self.fights.current());
        fights.sort_by_key(|fight| (&fight.worker, &fight.target));
        report.more_fights = fights.len().saturating_sub(MAX_REPORTED);
        report.fights = fights.into_iter().take(MAX_REPORTED).cloned().collect();
        report
    }
}

#[cfg(test)]
mod tests {
    use kubebus_protocol::{guard::Hold, intent::Target};
    use serde_json::json;

    use super::*;
    use crate::guard::{breaker::Verdict, limits::tests::options};

    fn worker() -> Name {
        "w".parse().unwrap()
    }

    fn held(by: HeldBy) -> Holds {
        [(worker(), Hold::new(by, "", None))].into()
    }

    fn patch() -> Intent {
        Intent::new(Verb::Patch, Target::new("v1", "Pod", "ns", "a"), json!({})).against("u", "1")
    }

    /// The refusals of a write, a dry run, a get, a heartbeat, a new Lease and the deletion of one.
    fn refusals(state: &mut State, now: Instant) -> [Option<Code>; 6] {
        let lease =
            |verb| Intent::new(verb, Target::new("coordination.k8s.io/v1", "Lease", "ns", "a"), json!({}));
        let get = Intent::get(Target::default());
        [
            patch(),
            patch().dry_run(),
            get,
            lease(Verb::Replace).heartbeat(),
            lease(Verb::Create),
            lease(Verb::Delete),
        ]
        .map(|intent| state.admit(&worker(), &intent, now).err().map(|refusal| refusal.code))
    }

    #[test]
    fn only_an_operator_stops_leases_and_nothing_stops_reads() {
        let mut state = State::new(options(&["--write-budget=1"]));
        let now = Instant::now();
        while state.admit(&worker(), &patch(), now).is_ok() {}
        let over = Some(Code::OverBudget);
        let stop = Some(Code::Held);
        assert_eq!(refusals(&mut state, now), [over, None, None, None, None, over]);
        state.set_stored(held(HeldBy::Breaker));
        assert_eq!(refusals(&mut state, now), [stop, None, None, None, None, stop]);
        state.set_stored(held(HeldBy::Operator));
        assert_eq!(refusals(&mut state, now), [stop, None, None, stop, stop, stop]);
    }

    #[test]
    fn a_budget_is_split_between_replicas() {
        let mut state = State::new(options(&["--write-budget=10"]));
        let now = Instant::now();
        state.replicas = 4;
        assert_eq!((0..999).filter(|_| state.admit(&worker(), &patch(), now).is_ok()).count(), 25);
    }

    #[test]
    fn a_trip_holds_before_it_is_stored_and_its_removal_clears_the_count() {
        let mut state = State::new(options(&[]));
        let now = Instant::now();
        state.breaker.count(&worker(), "a", now);
        state.unsaved = held(HeldBy::Breaker);
        for stored in [Holds::new(), held(HeldBy::Breaker), held(HeldBy::Breaker)] {
            state.set_stored(stored);
            assert!(state.check_hold(&worker(), &patch()).is_err());
            assert_eq!(state.breaker.attempt(&worker(), "b", 1, now), Verdict::Trips);
        }
        state.set_stored(Holds::new());
        assert_eq!(state.check_hold(&worker(), &patch()), Ok(()));
        assert_eq!(state.breaker.attempt(&worker(), "b", 1, now), Verdict::Counted);
    }
}
