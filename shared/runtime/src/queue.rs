//! The key queue: de-duplicated, one pass at a time for each key, with timers.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    sync::Arc,
};

use kubebus_protocol::intent::Cause;
use tokio::time::Instant;

use crate::Key;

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

#[derive(Default)]
struct Entry {
    /// Not empty if the key must run (again).
    triggers: Vec<Arc<Trigger>>,
    running: bool,
    timer: Option<Instant>,
}

/// Holds at most one entry for each key, so it is bounded by the number of keys.
#[derive(Default)]
pub(crate) struct Queue {
    entries: HashMap<Key, Entry>,
    /// Keys whose timer fired, and the others. They take turns, so that a burst of new objects cannot
    /// hold up heartbeats, nor heartbeats the burst.
    lines: [VecDeque<Key>; 2],
    turn: usize,
    timers: BTreeSet<(Instant, Key)>,
}

impl Queue {
    pub fn push(&mut self, key: Key, trigger: Arc<Trigger>) {
        self.enter(key, trigger, 1);
    }

    fn enter(&mut self, key: Key, trigger: Arc<Trigger>, line: usize) {
        let entry = self.entries.entry(key.clone()).or_default();
        if entry.triggers.is_empty() && !entry.running {
            self.lines[line].push_back(key);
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
            self.enter(key, Trigger::plain("timer"), 0);
        }
        self.turn = 1 - self.turn;
        let key = self.lines[self.turn].pop_front().or_else(|| self.lines[1 - self.turn].pop_front())?;
        let entry = self.entries.get_mut(&key)?;
        entry.running = true;
        if let Some(due) = entry.timer.take() {
            self.timers.remove(&(due, key.clone()));
        }
        Some((key, std::mem::take(&mut entry.triggers)))
    }

    pub fn finish(&mut self, key: &Key, timer: Option<Instant>) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        entry.running = false;
        if !entry.triggers.is_empty() {
            self.lines[1].push_back(key.clone());
        } else if let Some(due) = timer {
            entry.timer = timer;
            self.timers.insert((due, key.clone()));
        } else {
            self.entries.remove(key);
        }
    }

    /// Forgets other keys. One that is running stays until it is finished.
    pub fn retain(&mut self, keep: impl Fn(&Key) -> bool) {
        self.entries.retain(|key, entry| {
            if !keep(key) {
                entry.triggers.clear();
                return entry.running;
            }
            true
        });
        self.lines.iter_mut().for_each(|line| line.retain(|key| self.entries.contains_key(key)));
        self.timers.retain(|(_, key)| self.entries.contains_key(key));
    }

    /// Whether a key is running or must run. A timer does not count.
    pub fn is_busy(&self, key: &Key) -> bool {
        self.entries.get(key).is_some_and(|entry| entry.running || !entry.triggers.is_empty())
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due)
    }

    pub fn waiting(&self) -> usize {
        self.lines.iter().map(VecDeque::len).sum()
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
        let (mut queue, key, now) = (Queue::default(), Key::from("a"), Instant::now());
        queue.push(key.clone(), Trigger::plain("x"));
        assert!(queue.is_busy(&key));
        queue.pop(now).unwrap();
        assert!(queue.is_busy(&key));
        queue.finish(&key, Some(now + SECOND));
        assert!(!queue.is_busy(&key));
    }

    #[test]
    fn a_pass_replaces_the_timer_of_the_one_before() {
        let (mut queue, key, now) = (Queue::default(), Key::from("a"), Instant::now());
        for timer in [now + SECOND, now + 5 * SECOND] {
            queue.push(key.clone(), Trigger::plain("x"));
            queue.pop(now).unwrap();
            queue.finish(&key, Some(timer));
        }
        assert_eq!(pop(&mut queue, now + 4 * SECOND), None);
        assert_eq!(pop(&mut queue, now + 5 * SECOND).unwrap(), "a");
    }

    #[test]
    fn a_due_timer_does_not_wait_behind_a_burst() {
        let (mut queue, now) = (Queue::default(), Instant::now());
        queue.push("lease".into(), Trigger::plain("x"));
        queue.pop(now).unwrap();
        queue.finish(&"lease".into(), Some(now));
        (0..100).for_each(|n| queue.push(n.to_string().into(), Trigger::plain("x")));
        assert!([pop(&mut queue, now), pop(&mut queue, now)].contains(&Some("lease".into())));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_trigger_is_followed_by_one_pass_and_passes_of_a_key_never_overlap(
            steps in prop::collection::vec((0..5u8, 0..4u8), 0..80),
        ) {
            let (mut queue, now) = (Queue::default(), Instant::now());
            let (mut owed, mut running) = (BTreeSet::new(), BTreeSet::new());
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
        }
    }
}
