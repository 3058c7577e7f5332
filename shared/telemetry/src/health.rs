//! Readiness: named checks that log once when they fail and once when they recover.

use std::{collections::BTreeMap, fmt, sync::Arc};

use parking_lot::Mutex;

/// The readiness checks of a process. It is ready when there are some and none has a problem.
#[derive(Clone, Default)]
pub struct Health(Arc<Mutex<Checks>>);

#[derive(Default)]
struct Checks {
    next_id: u64,
    entries: BTreeMap<u64, (String, State)>,
}

#[derive(PartialEq)]
enum State {
    Waiting(String),
    Failing(String),
    Passing,
}

/// One condition of readiness. It begins unmet, and counts until it is dropped.
pub struct Check {
    health: Health,
    id: u64,
}

impl Health {
    /// Adds a check.
    pub fn check(&self, name: impl Into<String>) -> Check {
        let mut checks = self.0.lock();
        checks.next_id += 1;
        let id = checks.next_id;
        checks.entries.insert(id, (name.into(), State::Waiting("starting".into())));
        Check { health: self.clone(), id }
    }

    /// What keeps the process from being ready, a line each.
    pub fn problems(&self) -> Vec<String> {
        let checks = self.0.lock();
        if checks.entries.is_empty() {
            return vec!["not running".into()];
        }
        let unmet = checks.entries.values().filter_map(|(name, state)| match state {
            State::Waiting(why) | State::Failing(why) => Some(format!("{name}: {why}")),
            State::Passing => None,
        });
        unmet.collect()
    }
}

impl Check {
    /// The condition is met.
    pub fn pass(&self) {
        self.set(State::Passing);
    }

    /// The condition is not met yet, as is normal for a moment. Nothing is logged.
    pub fn wait(&self, why: impl fmt::Display) {
        self.set(State::Waiting(why.to_string()));
    }

    /// The condition is not met. Only the first failure of a run is logged; `/readyz` has the latest.
    pub fn fail(&self, why: impl fmt::Display) {
        self.set(State::Failing(why.to_string()));
    }

    fn set(&self, new: State) {
        let mut checks = self.health.0.lock();
        let Some((name, state)) = checks.entries.get_mut(&self.id) else { return };
        match (&*state, &new) {
            (State::Failing(_), State::Waiting(_)) => return,
            (State::Failing(_), State::Passing) => tracing::info!("{name}: recovered"),
            (State::Waiting(_) | State::Passing, State::Failing(why)) => tracing::warn!("{name}: {why}"),
            _ => {}
        }
        *state = new;
    }
}

impl Drop for Check {
    fn drop(&mut self) {
        self.health.0.lock().entries.remove(&self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_ready_only_while_every_check_passes() {
        let health = Health::default();
        assert_eq!(health.problems(), ["not running"]);
        let nats = health.check("NATS");
        let api = health.check("API server");
        nats.pass();
        assert_eq!(health.problems(), ["API server: starting"]);
        api.fail("refused");
        api.wait("retrying");
        assert_eq!(health.problems(), ["API server: refused"]);
        drop(api);
        assert!(health.problems().is_empty());
    }
}
