//! Keeps trouble with one of a worker's [destinations](kubebus_protocol::Intent::destination) from its others.
//! No I/O.
//!
//! Destinations whose calls are slow share a part of the worker's slots. A destination that the API server keeps
//! throttling is left alone for as long as it asks.

use std::{collections::HashMap, time::Duration};

use kubebus_protocol::{Refusal, refusal};
use tokio::time::Instant;

const SLOW: Duration = Duration::from_secs(1);
/// How long a destination counts as slow after a slow call, unless a quick one follows.
const SLOW_FOR: Duration = Duration::from_secs(60);
/// One 429 may come from one server that is stopping, and says nothing about the next call.
const THROTTLES_TO_PAUSE: u32 = 3;
const MAX_REMEMBERED: usize = 1024;

#[derive(Default)]
pub(super) struct Destinations(HashMap<u64, Destination>);

#[derive(Default)]
struct Destination {
    /// When each call in flight began, oldest first.
    calls: Vec<Instant>,
    slow_until: Option<Instant>,
    /// How many of the latest calls in a row got 429, and when the last one's wait ends.
    throttled: Option<(u32, Instant)>,
}

impl Destination {
    fn is_slow(&self, now: Instant) -> bool {
        self.slow_until.is_some_and(|until| now < until)
            || self.calls.first().is_some_and(|began| now - *began >= SLOW)
    }
}

impl Destinations {
    /// Refuses a call to a destination that is paused, or that is slow while `slow_slots` slow calls are in flight.
    pub fn check(&self, destination: u64, slow_slots: usize, now: Instant) -> Result<(), Refusal> {
        let Some(known) = self.0.get(&destination) else { return Ok(()) };
        if let Some((THROTTLES_TO_PAUSE.., until)) = known.throttled
            && now < until
        {
            return Err(refusal!(Busy, "the API server keeps answering 429 to such calls").after(until - now));
        }
        let slow_calls =
            || self.0.values().filter(|other| other.is_slow(now)).map(|slow| slow.calls.len()).sum::<usize>();
        if known.is_slow(now) && slow_calls() >= slow_slots {
            return Err(
                refusal!(Busy, "the API server is slow with such calls, perhaps for a webhook").after(SLOW)
            );
        }
        Ok(())
    }

    pub fn begin(&mut self, destination: u64, now: Instant) {
        if self.0.len() >= MAX_REMEMBERED {
            self.0.retain(|_, known| !known.calls.is_empty());
        }
        self.0.entry(destination).or_default().calls.push(now);
    }

    /// `throttle` is the wait that the API server asked for, if it answered 429.
    pub fn end(&mut self, destination: u64, began: Instant, throttle: Option<Duration>, now: Instant) {
        let Some(known) = self.0.get_mut(&destination) else { return };
        known.calls.iter().position(|call| *call == began).map(|at| known.calls.remove(at));
        known.slow_until = (now - began >= SLOW).then(|| now + SLOW_FOR);
        let in_a_row = known.throttled.map_or(0, |(count, _)| count);
        known.throttled = throttle.map(|wait| (in_a_row.saturating_add(1), now + wait));
        if known.calls.is_empty() && known.slow_until.is_none() && known.throttled.is_none() {
            self.0.remove(&destination);
        }
    }

    /// Whether anything would be lost by forgetting them all.
    pub fn matter(&self, now: Instant) -> bool {
        self.0
            .values()
            .any(|known| known.is_slow(now) || known.throttled.is_some_and(|(_, until)| now < until))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn slow_destinations_share_their_slots_and_a_quick_one_is_not_limited() {
        let start = Instant::now();
        let mut all = Destinations::default();
        [1, 2].into_iter().for_each(|destination| all.begin(destination, start));
        let admitted =
            |all: &Destinations, now| [1, 2, 3].map(|destination| all.check(destination, 2, now).is_ok());
        assert_eq!(admitted(&all, start + SECOND / 2), [true; 3]);
        assert_eq!(admitted(&all, start + SECOND), [false, false, true]);

        let later = start + 10 * SECOND;
        all.end(1, start, None, later);
        assert_eq!(admitted(&all, later), [true; 3]);
        all.begin(1, later);
        assert_eq!(admitted(&all, later), [false, false, true], "it is known to be slow");
        all.end(1, later, None, later);
        assert!(!all.0.contains_key(&1), "a quick call clears its record");
    }

    #[test]
    fn only_three_throttles_in_a_row_pause_a_destination() {
        let now = Instant::now();
        let mut all = Destinations::default();
        let pause = Some(5 * SECOND);
        let admitted = [pause, pause, None, pause, pause, pause].map(|throttle| {
            all.begin(1, now);
            all.end(1, now, throttle, now);
            all.check(1, 9, now).is_ok()
        });
        assert_eq!(admitted, [true, true, true, true, true, false]);
        assert_eq!(all.check(1, 9, now + SECOND).unwrap_err().retry_after(), 4 * SECOND);
        assert!(all.check(2, 9, now).is_ok() && all.check(1, 9, now + 5 * SECOND).is_ok());
    }
}
