//! What follows from a pass that failed: when the key is tried again, and when an operator hears of it. No I/O.

use std::time::Duration;

use kubebus_bus::delay_after;
use kubebus_protocol::{Code, keys::LASTING};
use tokio::time::Instant;

use crate::model::{Halt, Stop};

/// The ceiling while a server is unreachable, so that work resumes soon after it is back.
const MAX_TRANSIENT_BACKOFF: Duration = Duration::from_secs(3);
/// The ceiling after a race with another write. The next attempt has a newer object, so a long wait gains nothing.
const MAX_RACE_BACKOFF: Duration = Duration::from_millis(400);

/// The failures of one key in a row.
#[derive(Default)]
pub(super) struct Failures {
    pub count: u32,
    since: Option<Instant>,
    /// Whether they have lasted. A guard's refusals do not count, as the writer reports those.
    is_lasting: bool,
}

/// The wait after the `failures`th failure in a row: from 10 ms, doubling, less up to a quarter.
fn backoff(failures: u32, ceiling: Duration) -> Duration {
    delay_after(failures, Duration::from_millis(10), ceiling, 0.25)
}

impl Failures {
    /// Counts a failure, and says whether it is worth a warning.
    pub fn count(&mut self, halt: &Halt, now: Instant) -> bool {
        self.count = self.count.saturating_add(1);
        let has_lasted = now - *self.since.get_or_insert(now) >= LASTING;
        let code = if let Stop::Refused(refusal) = &halt.0 { Some(refusal.code) } else { None };
        let expected = code.is_some_and(|code| code.is_transient() || code.is_stale_read());
        let was_lasting =
            std::mem::replace(&mut self.is_lasting, has_lasted && !code.is_some_and(Code::is_guard));
        (self.is_lasting && !was_lasting) || (self.count.is_power_of_two() && (!expected || self.count >= 32))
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
    use kubebus_protocol::Refusal;

    use super::*;

    const MAX_BACKOFF: Duration = Duration::from_secs(30);

    /// Fails once a second for a while, and gives the seconds at which that was worth a warning.
    fn fail(failures: &mut Failures, code: Code) -> Vec<u64> {
        let start = Instant::now();
        let halt = Refusal::new(code, "why").into();
        (0..20).filter(|second| failures.count(&halt, start + Duration::from_secs(*second))).collect()
    }

    #[test]
    fn an_outage_is_reported_once_it_has_lasted_and_a_guard_s_refusal_is_not() {
        for (code, warnings) in
            [(Code::Unavailable, &[10][..]), (Code::Invalid, &[0, 1, 3, 7, 10, 15]), (Code::Held, &[])]
        {
            assert_eq!(fail(&mut Failures::default(), code), warnings);
        }
    }

    #[test]
    fn a_key_that_has_lost_many_races_tries_again_within_half_a_second() {
        let mut failures = Failures::default();
        fail(&mut failures, Code::Conflict);
        assert!(failures.race_backoff() < Duration::from_millis(500));
    }

    #[test]
    fn backoff_starts_at_10_ms_and_stops_at_its_ceiling() {
        assert!((7..=10).contains(&backoff(1, MAX_BACKOFF).as_millis()));
        assert!((MAX_BACKOFF * 3 / 4..=MAX_BACKOFF).contains(&backoff(u32::MAX, MAX_BACKOFF)));
    }
}
