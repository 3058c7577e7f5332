//! Which of a replica's keys are failing, waiting or hot. No I/O.

use std::{collections::HashMap, time::Duration};

use kubebus_protocol::{
    Code, Target,
    keys::{State, Summary, Trouble},
};
use tokio::time::Instant;

use crate::model::{Halt, Key, Stop};

/// A key that has lost a race or two is in no trouble.
const BRIEF: Duration = Duration::from_secs(2);
/// A key is hot if so many of its passes write within [`HEAT_WINDOW`].
const HOT_PASSES: u32 = 30;
const HEAT_WINDOW: Duration = Duration::from_secs(10);
/// How many keys of each state go out with every renewal.
const SUMMARIZED: usize = 2;
const MAX_QUOTED: usize = 500;

/// How a pass ended.
pub(super) enum Outcome {
    /// It was done. If it wrote anything but a heartbeat, this is the last object.
    Done(Option<Target>),
    Stopped(Obstacle),
}

/// Why a pass stopped.
pub(super) struct Obstacle {
    state: State,
    why: String,
    object: Option<Target>,
    /// The refusal of a guard.
    guard: Option<Code>,
}

impl Obstacle {
    /// `quotable` is whether the words of the halt may leave the process.
    pub fn of(halt: &Halt, quotable: bool, object: Option<Target>) -> Self {
        let (state, code, gist) = match &halt.0 {
            Stop::Unknown(unknown) => (State::Waiting, None, format!("{} is unknown", unknown.what)),
            Stop::Refused(refusal) if refusal.code.is_guard() => {
                (State::Waiting, Some(refusal.code), refusal.code.to_string())
            }
            Stop::Refused(refusal) => (State::Failing, None, refusal.code.to_string()),
            Stop::Failed(_) | Stop::Ask(_) => (State::Failing, None, "the worker's own code fails".into()),
        };
        let why = match quotable || code.is_some() {
            true => kubebus_protocol::abridged(halt.to_string(), MAX_QUOTED),
            false => format!("{gist}; only its log says why, as the pass dealt with a Secret"),
        };
        Self { state, why, object, guard: code }
    }
}

/// Passes of one key that ended alike.
struct Run {
    last: Obstacle,
    attempts: u32,
    since: Instant,
}

/// The passes of one key that wrote.
struct Heat {
    object: Target,
    /// When the present window began, and its passes.
    window: (Instant, u32),
    /// Since when each window has been full, and the passes of those before the present one.
    hot: Option<(Instant, u32)>,
}

impl Heat {
    /// Begins a new window if it is time to, and says whether there is still anything to remember.
    fn advance(&mut self, now: Instant) -> bool {
        let (began, passes) = self.window;
        if now - began >= HEAT_WINDOW {
            self.hot = self.so_far().filter(|_| passes >= HOT_PASSES);
            self.window = (now, 0);
        }
        self.window.1 > 0 || self.hot.is_some()
    }

    /// Since when it has been hot, and its passes since then.
    fn so_far(&self) -> Option<(Instant, u32)> {
        let (began, passes) = self.window;
        let (since, earlier) = self.hot.or((passes >= HOT_PASSES).then_some((began, 0)))?;
        Some((since, earlier.saturating_add(passes)))
    }
}

/// A key in trouble, before it is put into words.
pub(super) struct Entry<'a> {
    pub key: &'a Key,
    pub state: State,
    pub since: Instant,
    pub object: Option<&'a Target>,
    attempts: u32,
    obstacle: Option<&'a Obstacle>,
}

impl Entry<'_> {
    /// Why its last pass stopped; empty for a hot key.
    pub fn cause(&self) -> &str {
        self.obstacle.map_or("", |obstacle| &obstacle.why)
    }

    fn is_guarded(&self) -> bool {
        self.obstacle.is_some_and(|obstacle| obstacle.guard.is_some())
    }

    pub fn describe(&self, now: Instant) -> Trouble {
        let lasted = now - self.since;
        let mut trouble = Trouble::default();
        trouble.key = format!("{:.MAX_QUOTED$}", self.key.as_str());
        trouble.state = self.state;
        trouble.attempts = self.attempts;
        trouble.since = jiff::Timestamp::now().checked_sub(lasted).unwrap_or_default();
        trouble.seconds = lasted.as_secs();
        trouble.object = self.object.cloned();
        trouble.guarded = self.is_guarded();
        trouble.why = match self.object.filter(|_| self.state == State::Hot) {
            Some(object) => format!(
                "it has written {object} in {} passes within {} s",
                self.attempts,
                lasted.as_secs() + 1
            ),
            None => self.cause().into(),
        };
        trouble
    }
}

/// It has an entry only for a key that stopped in its last pass, or that wrote in the last few seconds.
#[derive(Default)]
pub(super) struct Troubles {
    stopped: HashMap<Key, Run>,
    writing: HashMap<Key, Heat>,
}

impl Troubles {
    pub fn note(&mut self, key: &Key, outcome: Outcome, now: Instant) {
        let earlier = self.stopped.remove(key);
        match outcome {
            Outcome::Done(None) => {}
            Outcome::Done(Some(object)) => match self.writing.get_mut(key) {
                Some(heat) => (heat.object, heat.window.1) = (object, heat.window.1.saturating_add(1)),
                None => _ = self.writing.insert(key.clone(), Heat { object, window: (now, 1), hot: None }),
            },
            Outcome::Stopped(last) => {
                let run = match earlier {
                    Some(run) if run.last.state == last.state => Run { last, ..run },
                    // The retries of a failing key use up the budget, which must not hide why it fails.
                    Some(run) if last.guard == Some(Code::OverBudget) => run,
                    _ => Run { last, attempts: 0, since: now },
                };
                self.stopped.insert(key.clone(), Run { attempts: run.attempts.saturating_add(1), ..run });
            }
        }
    }

    pub fn forget_failure(&mut self, key: &Key) {
        self.stopped.remove(key);
    }

    pub fn retain(&mut self, keep: impl Fn(&Key) -> bool) {
        self.stopped.retain(|key, _| keep(key));
        self.writing.retain(|key, _| keep(key));
    }

    /// Call this about once a second.
    pub fn advance(&mut self, now: Instant) {
        self.writing.retain(|_, heat| heat.advance(now));
    }

    /// Every key in trouble, once, in no order.
    pub fn all(&self, now: Instant) -> impl Iterator<Item = Entry<'_>> {
        let has_lasted = move |run: &Run| now - run.since >= BRIEF;
        let stopped = self.stopped.iter().filter(move |(_, run)| has_lasted(run)).map(|(key, run)| Entry {
            key,
            state: run.last.state,
            since: run.since,
            object: run.last.object.as_ref(),
            attempts: run.attempts,
            obstacle: Some(&run.last),
        });
        stopped.chain(self.writing.iter().filter_map(move |(key, heat)| {
            let (since, attempts) =
                heat.so_far().filter(|_| !self.stopped.get(key).is_some_and(has_lasted))?;
            Some(Entry {
                key,
                state: State::Hot,
                since,
                object: Some(&heat.object),
                attempts,
                obstacle: None,
            })
        }))
    }

    pub fn summary(&self, now: Instant) -> Summary {
        let mut summary = Summary::default();
        [summary.failing, summary.waiting, summary.hot] = State::ALL.map(|state| {
            let mut entries = Vec::from_iter(self.all(now).filter(|entry| entry.state == state));
            let count = entries.len();
            entries.retain(|entry| !entry.is_guarded());
            summary.oldest.extend(oldest(entries, SUMMARIZED).iter().map(|entry| entry.describe(now)));
            count
        });
        summary
    }
}

/// The entries that have been in trouble for longest, in that order.
pub(super) fn oldest(mut entries: Vec<Entry<'_>>, count: usize) -> Vec<Entry<'_>> {
    if entries.len() > count {
        entries.select_nth_unstable_by_key(count, |entry| entry.since);
        entries.truncate(count);
    }
    entries.sort_by_key(|entry| (entry.since, entry.key));
    entries
}

#[cfg(test)]
mod tests {
    use kubebus_protocol::{FeedState, Refusal};

    use super::*;
    use crate::model::Unknown;

    const SECOND: Duration = Duration::from_secs(1);

    fn refused(code: Code) -> Outcome {
        Outcome::Stopped(Obstacle::of(&Refusal::new(code, "why").into(), true, None))
    }

    /// Ends one pass each second, and tells of the key a second after the last.
    fn after(outcomes: impl IntoIterator<Item = Outcome>) -> Vec<String> {
        let (mut troubles, mut now) = (Troubles::default(), Instant::now());
        for outcome in outcomes {
            troubles.note(&"k".into(), outcome, now);
            now += SECOND;
        }
        let told = |it: Trouble| format!("{} {} {}s {}", it.state.as_str(), it.attempts, it.seconds, it.why);
        troubles.all(now).map(|entry| told(entry.describe(now))).collect()
    }

    #[test]
    fn a_key_is_in_trouble_once_its_passes_have_ended_alike_for_two_seconds() {
        use Code::*;
        assert!(after([refused(Conflict)]).is_empty());
        assert!(after([refused(Invalid), refused(Invalid), Outcome::Done(None)]).is_empty());
        assert_eq!(after([Conflict, Invalid].map(refused)), ["failing 2 2s invalid: why"]);
        assert_eq!(after([Invalid, OverBudget, OverBudget].map(refused)), ["failing 3 3s invalid: why"]);
        assert_eq!(after([Invalid, Held, Held].map(refused)), ["waiting 2 2s held: why"]);
    }

    #[test]
    fn nothing_is_quoted_of_a_pass_that_dealt_with_a_secret() {
        let unknown = Unknown::new("Secret a/b", "marker", FeedState::Live);
        for halt in [Halt::failed("marker"), Refusal::new(Code::Invalid, "marker").into(), unknown.into()] {
            assert!(Obstacle::of(&halt, true, None).why.contains("marker"));
            assert!(!Obstacle::of(&halt, false, None).why.contains("marker"));
        }
    }

    #[test]
    fn a_key_is_hot_while_it_keeps_writing_and_is_then_forgotten() {
        let (mut troubles, mut now) = (Troubles::default(), Instant::now());
        let mut write = |each_second, seconds| {
            for _ in 0..seconds {
                (0..each_second)
                    .for_each(|_| troubles.note(&"k".into(), Outcome::Done(Some(Target::default())), now));
                now += SECOND;
                troubles.advance(now);
            }
            (troubles.summary(now).hot, troubles.writing.len())
        };
        assert_eq!(write(2, 29), (0, 1));
        assert_eq!(write(25, 15), (1, 1));
        assert_eq!(write(0, 20), (0, 0));
    }
}
