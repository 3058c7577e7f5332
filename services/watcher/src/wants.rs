//! The feeds that workers have asked for lately.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use kubebus_kube::AllowList;
use kubebus_protocol::{Code, Feed, Refusal, Want, refusal};
use tokio::{sync::Notify, time::Instant};

const MAX_FEEDS: usize = 1000;

#[derive(Clone)]
pub(crate) struct Wanted {
    pub feed: Feed,
    /// Notified when a consumer has subscribed and waits for a mark.
    pub mark: Arc<Notify>,
    /// Whether its history is wanted too.
    pub history: Arc<AtomicBool>,
    /// Set when a consumer has found other objects than the marks count.
    pub miscounted: Arc<AtomicBool>,
    heard: Instant,
    history_heard: Instant,
}

/// One of the two streams that a feed can have.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stream {
    Feed,
    History,
}

pub(crate) struct Wants {
    allowed: AllowList,
    retire_after: Duration,
    feeds: BTreeMap<String, Wanted>,
}

impl Wants {
    pub fn new(allowed: AllowList, retire_after: Duration) -> Self {
        Self { allowed, retire_after, feeds: BTreeMap::new() }
    }

    /// Takes in a want that came on the subject of the feed `id`, and says whether the feed is new.
    pub fn hear(&mut self, id: &str, want: Want, now: Instant) -> Result<bool, Refusal> {
        let feed = want.feed;
        feed.validate().map_err(|error| Refusal::new(Code::Invalid, error))?;
        // NATS permissions grant a subject, so the body must not ask for something else.
        if feed.id().as_str() != id {
            return Err(refusal!(Invalid, "the id of this feed is {}, not {id}", feed.id()));
        }
        self.allowed.check(&feed.group, &feed.kind)?;
        let new = !self.feeds.contains_key(id);
        if new && self.feeds.len() >= MAX_FEEDS {
            return Err(refusal!(Busy, "the watcher has its limit of {MAX_FEEDS} feeds"));
        }
        let wanted = self.feeds.entry(id.into()).or_insert_with(|| Wanted {
            feed,
            mark: Arc::default(),
            history: Arc::default(),
            miscounted: Arc::default(),
            heard: now,
            history_heard: now,
        });
        wanted.heard = now;
        if want.history {
            wanted.history.store(true, Ordering::Relaxed);
            wanted.history_heard = now;
        }
        wanted.miscounted.fetch_or(want.miscounted, Ordering::Relaxed);
        if want.mark {
            wanted.mark.notify_one();
        }
        Ok(new)
    }

    pub fn get(&self, id: &str) -> Option<&Wanted> {
        self.feeds.get(id)
    }

    pub fn ids(&self) -> BTreeSet<String> {
        self.feeds.keys().cloned().collect()
    }

    /// Forgets the feeds and histories that nobody wants, and gives the test for streams to delete. Silence
    /// counts only once this replica has been `listening` without a break for long enough.
    pub fn retire(&mut self, now: Instant, listening: Duration) -> impl Fn(&Feed, Stream) -> bool + use<> {
        let certain = listening > self.retire_after;
        self.feeds.retain(|_, wanted| !certain || now - wanted.heard <= self.retire_after);
        let mut kept = BTreeSet::new();
        for wanted in self.feeds.values() {
            kept.insert((wanted.feed.id(), Stream::Feed));
            if certain && now - wanted.history_heard > self.retire_after {
                wanted.history.store(false, Ordering::Relaxed);
            }
            if wanted.history.load(Ordering::Relaxed) {
                kept.insert((wanted.feed.id(), Stream::History));
            }
        }
        let allowed = self.allowed.clone();
        move |feed, stream| {
            allowed.check(&feed.group, &feed.kind).is_err()
                || (certain && !kept.contains(&(feed.id(), stream)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    fn want(kind: &str) -> Want {
        Want::new(Feed::new("v1", kind), false)
    }

    #[test]
    fn a_want_must_be_allowed_and_be_for_the_feed_of_its_subject() {
        let mut wants = Wants::new("*".parse().unwrap(), MINUTE);
        let now = Instant::now();
        assert_eq!(wants.hear("Pod", want("Pod"), now), Ok(true));
        assert_eq!(wants.hear("Pod", want("Pod"), now), Ok(false));
        assert_eq!(wants.hear("Pod", want("Node"), now).unwrap_err().code, Code::Invalid);
        assert_eq!(wants.hear("Secret", want("Secret"), now).unwrap_err().code, Code::NotAllowed);
        assert_eq!(Vec::from_iter(wants.ids()), ["Pod"]);
    }

    #[test]
    fn silence_retires_a_feed_only_if_this_replica_was_listening() {
        let mut wants = Wants::new("*".parse().unwrap(), MINUTE);
        let start = Instant::now();
        wants.hear("Pod", want("Pod"), start).unwrap();
        wants.hear("Node", want("Node"), start + 2 * MINUTE).unwrap();
        let mut retired = |listening| {
            let retired = wants.retire(start + 2 * MINUTE, listening);
            Vec::from_iter(
                ["Pod", "Node", "Service", "Secret"]
                    .into_iter()
                    .filter(|kind| retired(&want(kind).feed, Stream::Feed)),
            )
        };
        assert_eq!(retired(MINUTE / 2), ["Secret"]);
        assert_eq!(retired(2 * MINUTE), ["Pod", "Service", "Secret"]);
    }

    #[test]
    fn a_history_is_retired_although_its_feed_is_still_wanted() {
        let mut wants = Wants::new("*".parse().unwrap(), MINUTE);
        let start = Instant::now();
        let pods = want("Pod").feed;
        wants.hear("Pod", Want::with_history(pods.clone()), start).unwrap();
        for (now, is_retired) in [(start + MINUTE, false), (start + 2 * MINUTE, true)] {
            wants.hear("Pod", want("Pod"), now).unwrap();
            let retired = wants.retire(now, 2 * MINUTE);
            assert_eq!(
                [Stream::Feed, Stream::History].map(|stream| retired(&pods, stream)),
                [false, is_retired]
            );
        }
    }
}
