//! Readiness and liveness: named checks that log once when they fail and once when they recover.

use std::{
    fmt,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

/// The readiness checks of a process. It is ready when there are some and none has a problem.
#[derive(Clone, Default)]
pub struct Health(Arc<Mutex<Vec<Weak<Condition>>>>);

struct Condition {
    name: String,
    state: Mutex<State>,
}

#[derive(PartialEq)]
enum State {
    Waiting(String),
    Failing(String),
    Stuck(String),
    Passing,
}

/// One condition of readiness. It begins unmet, and counts until it is dropped.
pub struct Check(Arc<Condition>);

impl Health {
    /// Adds a check.
    pub fn check(&self, name: impl Into<String>) -> Check {
        let condition =
            Arc::new(Condition { name: name.into(), state: Mutex::new(State::Waiting("starting".into())) });
        let mut checks = self.0.lock();
        checks.retain(|check| check.strong_count() > 0);
        checks.push(Arc::downgrade(&condition));
        Check(condition)
    }

    /// What keeps the process from being ready, a line each.
    pub fn problems(&self) -> Vec<String> {
        let checks = self.checks();
        if checks.is_empty() {
            return vec!["not running".into()];
        }
        let unmet = checks.iter().filter_map(|check| match &*check.state.lock() {
            State::Waiting(why) | State::Failing(why) | State::Stuck(why) => {
                Some(format!("{}: {why}", check.name))
            }
            State::Passing => None,
        });
        unmet.collect()
    }

    /// The problems that only a restart will mend, a line each.
    pub fn reasons_to_restart(&self) -> Vec<String> {
        let stuck = |check: &Arc<Condition>| match &*check.state.lock() {
            State::Stuck(why) => Some(format!("{}: {why}", check.name)),
            _ => None,
        };
        self.checks().iter().filter_map(stuck).collect()
    }

    fn checks(&self) -> Vec<Arc<Condition>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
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

    /// The condition is not met, and a restart would mend that, so `/healthz` fails too. Never call this for
    /// a server that is down.
    pub fn stuck(&self, why: impl fmt::Display) {
        self.set(State::Stuck(why.to_string()));
    }

    fn set(&self, new: State) {
        let name = &self.0.name;
        let mut state = self.0.state.lock();
        match (&*state, &new) {
            (State::Failing(_), State::Waiting(_)) => return,
            (State::Failing(_) | State::Stuck(_), State::Passing) => tracing::info!("{name}: recovered"),
            (State::Waiting(_) | State::Passing, State::Failing(why) | State::Stuck(why)) => {
                tracing::warn!("{name}: {why}")
            }
            _ => {}
        }
        *state = new;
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
        assert!(health.reasons_to_restart().is_empty());
        api.stuck("wedged");
        assert_eq!(health.reasons_to_restart(), ["API server: wedged"]);
        drop(api);
        assert!(health.problems().is_empty());
    }
}
