//! Which events are due at the webhook. No I/O.
//!
//! Each object has a lane: the sequences of its events that the webhook has yet to accept. Only the first of a
//! lane is ever posted, so an object's events arrive in order, and one that fails holds up no other object.
//!
//! A receiver drops what it knows at a gap. So a gap waits for the events before it, and those after it wait too.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    time::Duration,
};

use kubebus_bus::delay_after;
use kubebus_protocol::{
    names::unescape,
    subscription::{Backlog, Stuck},
};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::endpoint::{Failure, Kind};

/// The most first attempts in flight, and also the most retries.
const AT_ONCE: usize = 16;
/// The log is read no further while this many objects wait.
const MAX_LANES: usize = 10_000;
const WAITS: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(30)];
/// After this many attempts an object is reported, and a gap that is rejected no longer holds up the rest.
const STUCK_AFTER: u32 = 3;
/// The lane of gaps, whose subject has an empty namespace and name.
const GAPS: &str = "=.=";

/// What has been posted, in few enough bytes for a checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cursor {
    /// Every event up to this one was accepted, except those in `waiting` and the later ones of their objects.
    read: u64,
    waiting: BTreeSet<u64>,
}

impl Cursor {
    pub fn first_unposted(&self) -> u64 {
        self.waiting.first().copied().unwrap_or(self.read + 1)
    }

    /// Forgets what lies beyond the end of a log that was rolled back.
    pub fn limit(&mut self, last: u64) {
        self.read = self.read.min(last);
        self.waiting.retain(|sequence| *sequence <= last);
    }
}

#[derive(Default)]
struct Lane {
    events: VecDeque<u64>,
    trouble: Option<(Stuck, Kind)>,
}

impl Lane {
    fn first(&self) -> u64 {
        self.events.front().copied().unwrap_or(0)
    }

    fn is_rejected(&self) -> bool {
        self.trouble
            .as_ref()
            .is_some_and(|(stuck, kind)| *kind == Kind::Rejected && stuck.attempts >= STUCK_AFTER)
    }
}

/// A post to make.
pub(super) struct Due {
    pub sequence: u64,
    object: String,
    is_retry: bool,
}

#[derive(Default)]
pub(crate) struct Lanes {
    /// The cursor that the lanes are being rebuilt from. Nothing is posted until that is done.
    resuming: Option<Cursor>,
    read: u64,
    lanes: HashMap<String, Lane>,
    fresh: VecDeque<String>,
    /// Whether the first gap has yet to join `fresh`.
    is_gap_held: bool,
    retries: BTreeSet<(Instant, String)>,
    /// First attempts, and retries.
    in_flight: [usize; 2],
}

impl Lanes {
    /// The log must be read again from the cursor's first unposted event on.
    pub fn resume(cursor: &Cursor) -> Self {
        Self {
            resuming: (!cursor.waiting.is_empty()).then(|| cursor.clone()),
            read: cursor.read,
            ..Self::default()
        }
    }

    pub fn cursor(&self) -> Cursor {
        self.resuming.clone().unwrap_or_else(|| Cursor {
            read: self.read,
            waiting: self.lanes.values().map(Lane::first).collect(),
        })
    }

    pub(super) fn may_read(&self) -> bool {
        let awaits_gap = self.lanes.get(GAPS).is_some_and(|lane| !lane.is_rejected());
        self.resuming.is_some() || (self.lanes.len() < MAX_LANES && !awaits_gap)
    }

    /// Takes in the log's next event.
    pub(super) fn read(&mut self, sequence: u64, object: &str) {
        let was_waiting = self.resuming.as_ref().is_some_and(|cursor| cursor.waiting.contains(&sequence));
        if let Some(lane) = self.lanes.get_mut(object) {
            lane.events.push_back(sequence);
        } else if sequence > self.read || was_waiting {
            self.lanes.insert(object.into(), Lane { events: [sequence].into(), trouble: None });
            self.queue(object.into());
        }
        if sequence >= self.read {
            self.read = sequence;
            self.resuming = None;
        }
    }

    fn queue(&mut self, object: String) {
        match object == GAPS {
            true => self.is_gap_held = true,
            false => self.fresh.push_back(object),
        }
    }

    pub(super) fn is_resuming(&self) -> bool {
        self.resuming.is_some()
    }

    /// Notes where the log begins. Events before that will not come, so there is no waiting for them.
    pub(super) fn log_begins_at(&mut self, first: u64) {
        self.resuming.take_if(|cursor| cursor.read < first);
    }

    /// When a retry will be due that there is room for.
    pub(super) fn next_retry(&self) -> Option<Instant> {
        self.retries.first().map(|(at, _)| *at).filter(|_| self.in_flight[1] < AT_ONCE)
    }

    pub(super) fn take_due(&mut self, now: Instant) -> Option<Due> {
        let gap = self.lanes.get(GAPS).map_or(0, Lane::first);
        if self.is_gap_held && self.lanes.values().all(|lane| lane.first() >= gap) {
            self.is_gap_held = false;
            self.fresh.push_back(GAPS.into());
        }
        let is_retry = self.next_retry().is_some_and(|at| at <= now);
        let object = match is_retry {
            true => self.retries.pop_first()?.1,
            false if self.resuming.is_none() && self.in_flight[0] < AT_ONCE => self.fresh.pop_front()?,
            false => return None,
        };
        let sequence = *self.lanes.get(&object)?.events.front()?;
        self.in_flight[usize::from(is_retry)] += 1;
        Some(Due { sequence, object, is_retry })
    }

    /// Takes in how a post ended. It gives the object if that is the only one that has just become stuck.
    pub(super) fn finish(&mut self, due: Due, outcome: Result<(), Failure>, now: Instant) -> Option<Stuck> {
        self.in_flight[usize::from(due.is_retry)] -= 1;
        let precedes_gap = self.lanes.get(GAPS).is_some_and(|gaps| due.sequence < gaps.first());
        let lane = self.lanes.get_mut(&due.object)?;
        // The gap tells the receiver of what it keeps rejecting, so that is given up.
        let is_given_up = precedes_gap && lane.is_rejected();
        let Some(Failure { kind, why, retry_after }) = outcome.err().filter(|_| !is_given_up) else {
            lane.events.pop_front();
            lane.trouble = None;
            match lane.events.is_empty() {
                true => drop(self.lanes.remove(&due.object)),
                false => self.queue(due.object),
            }
            return None;
        };
        let first =
            || Stuck { object: shown(&due.object), since: jiff::Timestamp::now(), ..Stuck::default() };
        let mut stuck = lane.trouble.take().map_or_else(first, |(stuck, _)| stuck);
        stuck.attempts = stuck.attempts.saturating_add(1);
        stuck.error = why;
        lane.trouble = Some((stuck.clone(), kind));
        let wait = retry_after.max(delay_after(stuck.attempts, WAITS[0], WAITS[1], 0.3));
        self.retries.insert((now + wait, due.object));
        // While the webhook is down, every object would have a line.
        (stuck.attempts == STUCK_AFTER && self.retries.len() <= 10).then_some(stuck)
    }

    /// What has yet to be accepted, of a log that ends at `last`.
    pub(super) fn backlog(&self, last: u64) -> Backlog {
        let troubled = self.lanes.values().filter_map(|lane| Some(&lane.trouble.as_ref()?.0));
        let mut stuck = Vec::from_iter(troubled.filter(|stuck| stuck.attempts >= STUCK_AFTER));
        stuck.sort_by_key(|stuck| stuck.since);
        Backlog {
            events: last.saturating_sub(self.read)
                + self.lanes.values().map(|lane| lane.events.len() as u64).sum::<u64>(),
            stuck: stuck.len(),
            oldest: stuck.into_iter().take(3).cloned().collect(),
        }
    }
}

/// The object that two tokens stand for.
fn shown(tokens: &str) -> String {
    let names = Vec::from_iter(tokens.split('.').map(|token| unescape(token).unwrap_or(token.into())));
    if tokens == GAPS { "a gap".into() } else { names.join("/").trim_start_matches('/').into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LATER: Duration = Duration::from_secs(60);

    fn failure(kind: Kind) -> Result<(), Failure> {
        Err(Failure { kind, why: "no".into(), retry_after: Duration::ZERO })
    }

    #[test]
    fn through_failures_and_handovers_each_event_is_accepted_once_and_in_order() {
        let mut random = fastrand::Rng::with_seed(1);
        let log = Vec::from_iter((0..500).map(|_| format!("ns.{}", random.u8(..20))));
        let mut lanes = Lanes::default();
        let mut now = Instant::now();
        let mut next = 1;
        let mut accepted = HashMap::<String, Vec<u64>>::new();
        for step in 0..20_000 {
            now += Duration::from_secs(1);
            if step < 10_000 && random.u16(..500) == 0 {
                lanes = Lanes::resume(&lanes.cursor());
                next = lanes.cursor().first_unposted();
            } else if let Some(object) = log.get(next as usize - 1).filter(|_| random.bool()) {
                lanes.read(next, object);
                next += 1;
            } else if let Some(due) = lanes.take_due(now) {
                let is_accepted = due.object != "ns.0" && random.bool();
                accepted.entry(due.object.clone()).or_default().extend(is_accepted.then_some(due.sequence));
                lanes.finish(due, if is_accepted { Ok(()) } else { failure(Kind::Rejected) }, now);
            }
        }
        assert_eq!(accepted.len(), 20);
        for (object, sequences) in accepted {
            let logged = (1..).zip(&log).filter(|(_, of)| **of == object && object != "ns.0");
            assert_eq!(sequences, Vec::from_iter(logged.map(|(sequence, _)| sequence)), "{object}");
        }
    }

    #[test]
    fn syncs_wait_for_their_gap_while_the_webhook_is_down_but_not_if_it_rejects_gaps() {
        let mut lanes = Lanes::default();
        let mut now = Instant::now();
        lanes.read(1, GAPS);
        for kind in
            [Kind::Unreachable, Kind::Unreachable, Kind::Unavailable, Kind::Unreachable, Kind::Rejected]
        {
            assert!(!lanes.may_read());
            let due = lanes.take_due(now).unwrap();
            lanes.finish(due, failure(kind), now);
            assert!(lanes.take_due(now).is_none(), "a retry waits");
            now += LATER;
        }
        assert!(lanes.may_read());
        let backlog = lanes.backlog(4);
        assert_eq!((backlog.events, backlog.stuck, backlog.oldest[0].object.as_str()), (4, 1, "a gap"));
    }

    #[test]
    fn a_gap_comes_after_every_earlier_event_but_those_that_are_rejected() {
        let mut lanes = Lanes::default();
        let mut now = Instant::now();
        (1..).zip(["=.down", "=.rejected", GAPS]).for_each(|(sequence, object)| lanes.read(sequence, object));
        let mut accepted = Vec::new();
        for round in 0..20 {
            now += LATER;
            while let Some(due) = lanes.take_due(now) {
                let outcome = match due.sequence {
                    1 if round < 10 => failure(Kind::Unreachable),
                    2 => failure(Kind::Rejected),
                    _ => Ok(()),
                };
                accepted.extend(outcome.is_ok().then_some(due.sequence));
                lanes.finish(due, outcome, now);
            }
        }
        assert_eq!((accepted, lanes.backlog(3).events), (vec![1, 3], 0));
    }

    #[test]
    fn waiting_events_are_forgotten_only_once_they_have_left_the_log() {
        let mut lanes = Lanes::resume(&Cursor { read: 9, waiting: [5].into() });
        lanes.log_begins_at(5);
        assert_eq!(lanes.cursor().first_unposted(), 5);
        lanes.log_begins_at(10);
        assert_eq!(lanes.cursor().first_unposted(), 10);
    }

    #[test]
    fn retries_that_hang_leave_room_for_other_objects() {
        let mut lanes = Lanes::default();
        let now = Instant::now();
        for sequence in 1..=40 {
            lanes.read(sequence, &format!("=.{sequence}"));
            let due = lanes.take_due(now).unwrap();
            lanes.finish(due, failure(Kind::Unavailable), now);
        }
        assert_eq!(std::iter::from_fn(|| lanes.take_due(now + LATER)).count(), AT_ONCE);
        lanes.read(41, "=.new");
        assert_eq!(lanes.take_due(now + LATER).unwrap().sequence, 41);
    }
}
