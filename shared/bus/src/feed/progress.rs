//! When a consumer may believe that it has every object of a feed.

use kubebus_protocol::{FeedState, Mark};

use super::{Census, Incoming};

/// How many marks in a row may disagree with our count of objects. A single one can be a race with the
/// server's count of pending messages.
const MAX_MISCOUNTS: u32 = 3;

/// A feed's state as one consumer knows it.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Status {
    /// Complete only if this consumer has everything. A stalled feed is [`FeedState::Syncing`].
    pub state: FeedState,
    /// Whether marks have stopped coming.
    pub stalled: bool,
    /// Why the feed is not live.
    pub detail: String,
    /// The apiVersion being served, while the feed is live.
    pub api_version: String,
}

impl Status {
    pub(super) fn unknown(state: FeedState, detail: impl ToString) -> Self {
        Self { state, detail: detail.to_string(), ..Self::default() }
    }

    /// Whether the detail tells only of a step that every feed goes through.
    pub fn is_routine(&self) -> bool {
        ["", "listing", "loading", "waiting for the watcher"].contains(&self.detail.as_str())
    }

    /// One word for the state, `stalled` included.
    pub fn word(&self) -> &'static str {
        if self.stalled { "stalled" } else { self.state.as_str() }
    }
}

/// The state of one replay of a feed's stream.
///
/// The stream keeps only the last message of each subject, so an object that changes during the replay
/// moves behind the mark and looks absent there. A mark therefore counts only if this consumer has as
/// many objects as it says, and takes effect only once nothing is pending.
#[derive(Default)]
pub(super) struct Progress {
    /// Marks up to this sequence may be older than the subscription, and so older than a rollback.
    subscribed_at: u64,
    objects: Census,
    candidate: Option<Status>,
    newest_version: u64,
    /// Whether the last message was a mark whose count differs from this consumer's.
    miscounted: bool,
    /// How many marks in a row differed with nothing pending.
    miscounts: u32,
    pub status: Status,
    /// Set when another mark would help.
    pub wants_mark: bool,
}

impl Progress {
    pub fn new(subscribed_at: u64) -> Self {
        let status = Status::unknown(FeedState::Syncing, "loading");
        Self { subscribed_at, status, wants_mark: true, ..Self::default() }
    }

    /// Takes in a message, and says whether it was a mark newer than the subscription.
    pub fn observe(&mut self, message: &Incoming, sequence: u64) -> bool {
        self.miscounted = false;
        match message {
            Incoming::Change(change) => {
                self.objects.note(change);
                self.newest_version = self.newest_version.max(change.resource_version.parse().unwrap_or(0));
            }
            Incoming::Mark(mark) if sequence > self.subscribed_at => {
                self.mark(mark);
                return true;
            }
            Incoming::Foreign(why) => self.doubt(Status::unknown(FeedState::Syncing, why)),
            Incoming::Mark(_) | Incoming::Erased => {}
        }
        false
    }

    fn mark(&mut self, mark: &Mark) {
        let status =
            Status { api_version: mark.api_version.clone(), ..Status::unknown(mark.state, &mark.detail) };
        if !mark.state.is_complete() {
            self.doubt(status);
        } else if mark.objects == self.objects.count() {
            self.newest_version = mark.resource_version.parse().unwrap_or(0);
            self.candidate = Some(status);
            self.miscounts = 0;
        } else {
            self.miscounted = true;
            self.wants_mark |= !self.status.state.is_complete();
        }
    }

    /// Whether this replay has objects that the stream lacks, or the reverse, and can never be complete.
    pub fn has_diverged(&self) -> bool {
        self.miscounts >= MAX_MISCOUNTS
    }

    /// Makes the feed unknown until the next complete mark.
    pub fn doubt(&mut self, status: Status) {
        self.status = status;
        self.candidate = None;
    }

    /// Notes that nothing is pending. If the feed is complete, gives the resourceVersion up to which
    /// every change has been delivered.
    pub fn caught_up(&mut self) -> Option<u64> {
        self.miscounts += u32::from(std::mem::take(&mut self.miscounted));
        if let Some(status) = self.candidate.take() {
            self.status = status;
        }
        self.status.state.is_complete().then_some(self.newest_version)
    }
}

#[cfg(test)]
mod tests {
    use kubebus_protocol::Op;

    use super::*;
    use crate::feed::Change;

    fn change(op: Op, name: &str, version: u64) -> Incoming {
        Incoming::Change(Change {
            op,
            namespace: String::new(),
            name: name.into(),
            uid: String::new(),
            resource_version: version.to_string(),
            api_version: String::new(),
            traceparent: None,
            body: Default::default(),
        })
    }

    fn mark(state: FeedState, objects: u64) -> Incoming {
        let mut mark = Mark::default();
        mark.state = state;
        mark.objects = objects;
        mark.resource_version = "10".into();
        Incoming::Mark(mark.into())
    }

    #[test]
    fn a_mark_from_before_the_subscription_proves_nothing() {
        let mut progress = Progress::new(5);
        assert!(!progress.observe(&mark(FeedState::Live, 0), 5));
        assert_eq!(progress.caught_up(), None);
        assert!(progress.observe(&mark(FeedState::Live, 0), 6));
        assert!(!progress.status.state.is_complete(), "not before nothing is pending");
        assert_eq!(progress.caught_up(), Some(10));
    }

    #[test]
    fn an_object_that_moved_behind_the_mark_does_not_look_absent() {
        let mut progress = Progress::new(0);
        progress.wants_mark = false;
        progress.observe(&change(Op::Put, "b", 2), 2);
        progress.observe(&mark(FeedState::Live, 2), 3);
        assert_eq!(progress.caught_up(), None);
        assert!(progress.wants_mark);
        progress.observe(&change(Op::Put, "a", 4), 4);
        progress.observe(&mark(FeedState::Live, 2), 5);
        progress.observe(&change(Op::Delete, "a", 12), 6);
        assert_eq!(progress.caught_up(), Some(12));
    }

    #[test]
    fn a_replay_that_missed_a_tombstone_diverges_but_one_that_lags_does_not() {
        let mut progress = Progress::new(0);
        progress.observe(&change(Op::Put, "ghost", 1), 1);
        for sequence in 1..9 {
            progress.observe(&mark(FeedState::Live, 0), 2 * sequence);
            progress.observe(&change(Op::Put, "ghost", 1), 2 * sequence + 1);
            progress.caught_up();
        }
        for sequence in 20..23 {
            assert!(!progress.has_diverged());
            progress.observe(&mark(FeedState::Live, 0), sequence);
            progress.caught_up();
        }
        assert!(progress.has_diverged());
    }

    #[test]
    fn a_foreign_message_or_an_incomplete_mark_makes_the_feed_unknown_until_the_next_live_mark() {
        for doubt in
            [Incoming::Foreign("junk".into()), mark(FeedState::Syncing, 0), mark(FeedState::Forbidden, 0)]
        {
            let mut progress = Progress::new(0);
            progress.observe(&mark(FeedState::Live, 0), 1);
            progress.caught_up().unwrap();
            progress.observe(&mark(FeedState::Live, 0), 2);
            progress.observe(&doubt, 3);
            assert_eq!(progress.caught_up(), None);
            progress.observe(&mark(FeedState::NotServed, 0), 4);
            assert!(progress.caught_up().is_some());
        }
    }
}
