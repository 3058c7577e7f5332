//! What follows from a pass that failed: when the key is tried again, and when an operator hears of it. No I/O.

use std::time::Duration;

use kubebus_bus::delay_after;
use tokio::time::Instant;

use crate::model::{Halt, Stop};

/// The ceiling while a server is unreachable, so that work resumes soon after it is back.
const MAX_TRANSIENT_BACKOFF: Duration = Duration::from_secs(3);
/// The ceiling after a race with another write. The next attempt has a newer object, so a long wait gains nothing.
const MAX_RACE_BACKOFF: Duration = Duration::from_millis(400);
/// Races and outages hit many keys at once, so they are worth reporting only once they have lasted this long.
const LASTING: Duration = Duration::from_secs(10);

/// The failures of one key in a row.
#[derive(Default)]
pub(super) struct Failures {
    pub count: u32,
    since: Option<Instant>,
    /// The latest one, once they have lasted. A guard's refusals are reported by the writer instead.
    pub lasting: Option<String>,
}

/// The wait after the `failures`th failure in a row: from 10 ms, doubling, less up to a quarter.
fn backoff(failures: u32, ceiling: Duration) -> Duration {
    delay_after(failures, Duration::from_millis(10), ceiling, 0.25)
}

impl Failures {
    /// Counts a failure, and says whether it is worth a warning. `quotable` is whether its message may leave the
    /// process.
    pub fn count(&mut self, halt: &Halt, quotable: bool, now: Instant) -> bool {
        self.count = self.count.saturating_add(1);
        let has_lasted = now - *self.since.get_or_insert(now) >= LASTING;
        let (expected, cause) = match &halt.0 {
            Stop::Refused(refusal) => {
                let cause = if quotable { refusal.to_string() } else { refusal.code.to_string() };
                let expected = refusal.code.is_transient() || refusal.code.is_stale_read();
                (expected, (!refusal.code.is_guard()).then_some(cause))
            }
            _ => (false, Some("the worker's own code fails, as its log says".into())),
        };
        let was_reported = std::mem::replace(&mut self.lasting, cause.filter(|_| has_lasted)).is_some();
        (self.lasting.is_some() && !was_reported)
            || (self.count.is_power_of_two() && (!expected || self.count >= 32))
    }

    /// The wait before the key is tried again unasked. `longest` is the worker's own ceiling.
    pub fn backoff(&self, halt: &Halt, longest: Duration) -> Duration {
        let is_transient = matches!(&halt.0, Stop::Refused(refusal) if refusal.code.is_transient());
        backoff(self.count, if is_transient { MAX_TRANSIENT_BACKOFF.min(longest) } else { longest })
    }

    /// The wait after a conflict, once the cache has a newer object.
    pub fn race_backoff(&self) -> Duration {
        backoff(self.count, MAX_RACE_BACKOFF)
    }
}

#[cfg(test)]
mod tests {
    use kubebus_protocol::{Code, Refusal};

    use super::*;

    const MAX_BACKOFF: Duration = Duration::from_secs(30);

    /// Fails once a second for a while, and gives the seconds at which that was worth a warning.
    fn fail(failures: &mut Failures, code: Code, quotable: bool) -> Vec<u64> {
        let start = Instant::now();
        let halt = Refusal::new(code, "why").into();
        (0..20)
            .filter(|second| failures.count(&halt, quotable, start + Duration::from_secs(*second)))
            .collect()
    }

    #[test]
    fn an_outage_is_reported_once_it_has_lasted_and_a_guard_s_refusal_is_not() {
        for (code, quotable, warnings, lasting) in [
            (Code::Unavailable, true, &[10][..], Some("unavailable: why")),
            (Code::Invalid, false, &[0, 1, 3, 7, 10, 15], Some("invalid")),
            (Code::Held, true, &[], None),
        ] {
            let mut failures = Failures::default();
            assert_eq!(fail(&mut failures, code, quotable), warnings);
            assert_eq!(failures.lasting.as_deref(), lasting);
        }
    }

    #[test]
    fn a_key_that_has_lost_many_races_tries_again_within_half_a_second() {
        let mut failures = Failures::default();
        fail(&mut failures, Code::Conflict, true);
        assert!(failures.race_backoff() < Duration::from_millis(500));
    }

    #[test]
    fn backoff_starts_at_10_ms_and_stops_at_its_ceiling() {
        assert!((7..=10).contains(&backoff(1, MAX_BACKOFF).as_millis()));
        assert!((MAX_BACKOFF * 3 / 4..=MAX_BACKOFF).contains(&backoff(u32::MAX, MAX_BACKOFF)));
    }
}
