//! Feeds that are added and dropped while a worker runs.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use educe::Educe;
use kubebus_protocol::{Feed, FeedState};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{any::AnyCache, registry::Registry, store::Store, table::Shape, updater::Data};
use crate::{
    model::Unknown,
    schedule::{Part, Topic, Trigger},
};

/// Which feeds are followed can depend on what users put in their objects, so the number is bounded.
const MAX_FEEDS: usize = 256;
/// How long a feed that was started on demand outlives its last reader.
pub(crate) const UNUSED_FOR: Duration = Duration::from_secs(60);

/// Stores of one type for feeds that are known only at run time.
///
/// [`Context::store`](crate::Context::store) starts a feed on demand. [`Self::keep`] starts feeds on
/// every replica before any key needs them. Use that if the feed's objects stand for keys, if a webhook
/// reads it, or to have it loaded before a takeover.
#[derive(Educe)]
#[educe(Clone(bound(false)))]
pub struct FeedSet<T>(pub(crate) Arc<Feeds<T>>);

pub(crate) struct Feeds<T> {
    registry: Arc<Registry>,
    shape: Arc<Shape<T>>,
    running: Mutex<BTreeMap<Feed, Running<T>>>,
}

struct Running<T> {
    store: Store<T>,
    kept: bool,
    used: Instant,
}

impl<T: Data> FeedSet<T> {
    pub(crate) fn new(registry: Arc<Registry>, shape: Shape<T>) -> Self {
        Self(Arc::new(Feeds { registry, shape: Arc::new(shape), running: Mutex::default() }))
    }

    /// Keeps these feeds running, and stops those that the last call kept and this one does not.
    pub fn keep(&self, feeds: impl IntoIterator<Item = Feed>) {
        let feeds: BTreeSet<_> = feeds.into_iter().collect();
        self.stop(|feed, running| running.kept && !feeds.contains(feed));
        for feed in &feeds {
            if let Err(error) = self.start(feed, true) {
                tracing::warn!("{error}");
            }
        }
    }

    /// The store of a feed that is running.
    pub fn get(&self, feed: &Feed) -> Option<Store<T>> {
        self.0.running.lock().get(feed).map(|running| running.store.clone())
    }

    pub(crate) fn start(&self, feed: &Feed, keep: bool) -> Result<Store<T>, Unknown> {
        let mut running = self.0.running.lock();
        if let Some(running) = running.get_mut(feed) {
            running.kept |= keep;
            running.used = Instant::now();
            return Ok(running.store.clone());
        }
        feed.validate().map_err(|error| Unknown::new(feed, error, FeedState::Forbidden))?;
        if running.len() >= MAX_FEEDS {
            return Err(Unknown::new(
                feed,
                format_args!("{MAX_FEEDS} feeds are followed already"),
                FeedState::Forbidden,
            ));
        }
        let store = Store::new(feed.clone(), self.0.shape.clone());
        self.0.registry.add(store.cache.clone());
        running.insert(feed.clone(), Running { store: store.clone(), kept: keep, used: Instant::now() });
        Ok(store)
    }

    /// Stops the feeds that are neither kept nor read.
    pub(crate) fn sweep(&self) {
        self.stop(|_, running| {
            let usage = Part::Use.of(running.store.cache.id);
            !running.kept
                && running.used.elapsed() > UNUSED_FOR
                && self.0.registry.schedule.lock().dependencies.of(usage).next().is_none()
        });
    }

    fn stop(&self, unwanted: impl Fn(&Feed, &Running<T>) -> bool) {
        let stopped: Vec<_> =
            self.0.running.lock().extract_if(.., |feed, running| unwanted(feed, running)).collect();
        for (_, Running { store, .. }) in stopped {
            let keys = store.cache.keys();
            self.0.registry.remove(store.cache.id);
            store.cache.stop.cancel();
            let topics = [Part::Use, Part::Status].map(|part| part.of(store.cache.id));
            let topics = topics.into_iter().chain([Topic::ROOM_FOR_A_FEED]);
            self.0.registry.schedule.wake(keys, topics, &Trigger::plain("feed"));
        }
    }
}
