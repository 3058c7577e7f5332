//! The key queue: de-duplicated, one pass at a time for each key, with timers.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use kubebus_protocol::Cause;
use tokio::time::Instant;

use crate::model::Key;

/// How many merged triggers a pass keeps, as links of its span.
pub(crate) const MAX_TRIGGERS: usize = 8;

/// One reason to run a key.
#[derive(Debug)]
pub(crate) struct Trigger {
    pub cause: Cause,
    pub traceparent: Option<String>,
    pub at: Instant,
}

impl Trigger {
    pub fn new(cause: Cause, traceparent: Option<String>) -> Arc<Self> {
        Arc::new(Self { cause, traceparent, at: Instant::now() })
    }

    pub fn plain(word: &str) -> Arc<Self> {
        Self::new(Cause::new(word), None)
    }
}

/// The line of the keys whose timer fired.
const DUE: usize = 0;
/// The line of the others.
const TRIGGERED: usize = 1;

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Idle,
    Waiting {
        line: usize,
        ticket: u64,
    },
    Running {
        line: usize,
    },
}

#[derive(Default)]
struct Entry {
    /// Not empty if the key must run (again).
    triggers: Vec<Arc<Trigger>>,
    state: State,
    timer: Option<Instant>,
}

#[derive(Default)]
struct Line {
    waiting: BTreeMap<u64, Key>,
    tickets: u64,
    running: usize,
}

/// Has at most one entry for each key, so it is bounded by the number of keys.
#[derive(Default)]
pub(crate) struct Queue {
    entries: HashMap<Key, Entry>,
    /// Keys whose timer fired wait in one line, and all others in the second. The next key comes from the
    /// line that has fewer passes running. So a burst of new objects cannot delay heartbeats, and heartbeats
    /// cannot delay the burst. Taking turns would not do: the line with the slower passes would fill the room.
    lines: [Line; 2],
    last_served: usize,
    timers: BTreeSet<(Instant, Key)>,
}

impl Line {
    fn join(&mut self, key: Key) -> u64 {
        self.tickets += 1;
        self.waiting.insert(self.tickets, key);
        self.tickets
    }
}

impl Queue {
    pub fn push(&mut self, key: Key, trigger: Arc<Trigger>) {
        self.enter(key, trigger, TRIGGERED);
    }

    fn enter(&mut self, key: Key, trigger: Arc<Trigger>, line: usize) {
        let entry = self.entries.entry(key.clone()).or_default();
        if let (DUE, State::Waiting { line: TRIGGERED, ticket }) = (line, entry.state) {
            self.lines[TRIGGERED].waiting.remove(&ticket);
            entry.state = State::Idle;
        }
        if let State::Idle = entry.state {
            entry.state = State::Waiting { line, ticket: self.lines[line].join(key) };
        }
        if entry.triggers.len() < MAX_TRIGGERS
            && !entry.triggers.iter().any(|known| Arc::ptr_eq(known, &trigger))
        {
            entry.triggers.push(trigger);
        }
    }

    /// Starts the next key that is ready by `now`. It is not given out again until it is finished.
    pub fn pop(&mut self, now: Instant) -> Option<(Key, Vec<Arc<Trigger>>)> {
        while self.next_timer().is_some_and(|due| due <= now) {
            let (_, key) = self.timers.pop_first()?;
            self.enter(key, Trigger::plain("timer"), DUE);
        }
        let ready = [DUE, TRIGGERED].into_iter().filter(|line| !self.lines[*line].waiting.is_empty());
        let line = ready.min_by_key(|line| (self.lines[*line].running, *line == self.last_served))?;
        let (_, key) = self.lines[line].waiting.pop_first()?;
        let entry = self.entries.get_mut(&key)?;
        entry.state = State::Running { line };
        self.last_served = line;
        self.lines[line].running += 1;
        if let Some(due) = entry.timer.take() {
            self.timers.remove(&(due, key.clone()));
        }
        Some((key, std::mem::take(&mut entry.triggers)))
    }

    pub fn finish(&mut self, key: &Key, timer: Option<Instant>) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        let State::Running { line } = entry.state else { return };
        self.lines[line].running -= 1;
        // The timer is set even if the key must run again anyway, as its wait in the line may be longer.
        entry.timer = timer;
        self.timers.extend(timer.map(|due| (due, key.clone())));
        if !entry.triggers.is_empty() {
            entry.state = State::Waiting { line: TRIGGERED, ticket: self.lines[TRIGGERED].join(key.clone()) };
        } else if timer.is_some() {
            entry.state = State::Idle;
        } else {
            self.entries.remove(key);
        }
    }

    /// Forgets other keys. One that is running stays until it is finished.
    pub fn retain(&mut self, keep: impl Fn(&Key) -> bool) {
        self.entries.retain(|key, entry| {
            if !keep(key) {
                entry.triggers.clear();
                return matches!(entry.state, State::Running { .. });
            }
            true
        });
        self.lines.iter_mut().for_each(|line| line.waiting.retain(|_, key| self.entries.contains_key(key)));
        self.timers.retain(|(_, key)| self.entries.contains_key(key));
    }

    /// Whether a key is running or must run. A timer does not count.
    pub fn is_busy(&self, key: &Key) -> bool {
        self.entries.get(key).is_some_and(|entry| !matches!(entry.state, State::Idle))
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due)
    }

    pub fn waiting(&self) -> usize {
        self.lines.iter().map(|line| line.waiting.len()).sum()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn pop(queue: &mut Queue, now: Instant) -> Option<String> {
        queue.pop(now).map(|(key, _)| key.to_string())
    }

    #[test]
    fn a_key_is_busy_from_its_trigger_to_the_end_of_its_pass() {
        let mut queue = Queue::default();
        let key = Key::from("a");
        let now = Instant::now();
        queue.push(key.clone(), Trigger::plain("x"));
        assert!(queue.is_busy(&key));
        queue.pop(now).unwrap();
        assert!(queue.is_busy(&key));
        queue.finish(&key, Some(now + SECOND));
        assert!(!queue.is_busy(&key));
    }

    #[test]
    fn a_pass_replaces_the_timer_of_the_one_before() {
        let mut queue = Queue::default();
        let key = Key::from("a");
        let now = Instant::now();
        for timer in [now + SECOND, now + 5 * SECOND] {
            queue.push(key.clone(), Trigger::plain("x"));
            queue.pop(now).unwrap();
            queue.finish(&key, Some(timer));
        }
        assert_eq!(pop(&mut queue, now + 4 * SECOND), None);
        assert_eq!(pop(&mut queue, now + 5 * SECOND).unwrap(), "a");
    }

    #[test]
    fn a_due_timer_does_not_wait_behind_a_burst_even_if_its_key_was_triggered_meanwhile() {
        for (during_its_pass, afterwards) in [(false, false), (true, false), (false, true)] {
            let mut queue = Queue::default();
            let key = Key::from("lease");
            let now = Instant::now();
            queue.push(key.clone(), Trigger::plain("x"));
            queue.pop(now).unwrap();
            (0..100).for_each(|n| queue.push(n.to_string().into(), Trigger::plain("x")));
            if during_its_pass {
                queue.push(key.clone(), Trigger::plain("x"));
            }
            queue.finish(&key, Some(now + SECOND));
            if afterwards {
                queue.push(key.clone(), Trigger::plain("x"));
            }
            assert_eq!(pop(&mut queue, now).unwrap(), "0");
            assert_eq!(pop(&mut queue, now + SECOND).unwrap(), "lease");
            assert_eq!(queue.waiting(), 99);
        }
    }

    #[test]
    fn slow_passes_of_one_line_leave_half_of_the_room_to_the_other() {
        let mut queue = Queue::default();
        let now = Instant::now();
        let timed = Vec::from_iter((0..2).map(|n| Key::from(format!("timed-{n}"))));
        for key in &timed {
            queue.push(key.clone(), Trigger::plain("x"));
            queue.pop(now).unwrap();
        }
        timed.iter().for_each(|key| queue.finish(key, Some(now)));
        (0..100).for_each(|n| queue.push(n.to_string().into(), Trigger::plain("x")));
        (0..4).for_each(|_| drop(queue.pop(now)));
        for key in timed.iter().cycle().take(10) {
            queue.finish(key, Some(now));
            assert_eq!(queue.pop(now).unwrap().0, *key);
        }
    }

    proptest! {
            #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

            #[test]
            fn every_trigger_is_followed_by_one_pass_and_passes_of_a_key_never_overlap(
                steps in prop::collection::vec((0..5u8, 0..4u8), 0..80),
            ) {
    let mut queue = Queue::default();
    let now = Instant::now();
    let mut owed = BTreeSet::new();
    let mut running = BTreeSet::new();
                for (action, key) in steps {
                    let key = Key::from(key.to_string());
                    match action {
                        0 => {
                            queue.push(key.clone(), Trigger::plain("x"));
                            owed.insert(key);
                        }
                        1 => match queue.pop(now) {
                            Some((key, _)) => prop_assert!(owed.remove(&key) && running.insert(key)),
                            None => prop_assert!(owed.is_subset(&running)),
                        },
                        2 if running.remove(&key) => queue.finish(&key, None),
                        3 if running.remove(&key) => {
                            queue.finish(&key, Some(now));
                            owed.insert(key);
                        }
                        4 => {
                            queue.retain(|other| *other != key);
                            owed.remove(&key);
                        }
                        _ => {}
                    }
                }
                running.iter().for_each(|key| queue.finish(key, None));
                while let Some((key, _)) = queue.pop(now) {
                    prop_assert!(owed.remove(&key));
                    queue.finish(&key, None);
                }
                prop_assert!(owed.is_empty() && queue.entries.is_empty());
                prop_assert!(queue.lines.iter().all(|line| line.running == 0));
            }
        }
}
