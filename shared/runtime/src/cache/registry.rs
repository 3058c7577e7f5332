//! All the caches of one replica, and so all the keys that exist.

use std::{collections::HashSet, sync::Arc};

use kubebus_bus::Bus;
use kubebus_protocol::Feed;
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio_util::sync::CancellationToken;

use super::any::AnyCache;
use crate::{model::Key, schedule::Schedule};

#[derive(Default)]
pub(crate) struct Registry {
    /// Where a change in any cache wakes keys.
    pub schedule: Arc<Schedule>,
    /// Stops every cache.
    pub stopped: CancellationToken,
    /// Keys that exist though no cached object stands for them.
    pub added_keys: Mutex<HashSet<Key>>,
    /// Set by [`Self::start`].
    pub bus: SetOnce<Bus>,
    caches: Mutex<Arc<Vec<Arc<dyn AnyCache>>>>,
}

impl Registry {
    /// Starts the caches added so far. Later ones start at once.
    pub fn start(&self, bus: &Bus) {
        let caches = self.caches.lock();
        _ = self.bus.set(bus.clone());
        for cache in caches.iter() {
            cache.clone().start(self.schedule.clone(), bus.clone(), self.stopped.clone());
        }
    }

    pub fn add(&self, cache: Arc<dyn AnyCache>) {
        let mut caches = self.caches.lock();
        if let Some(bus) = self.bus.get() {
            cache.clone().start(self.schedule.clone(), bus.clone(), self.stopped.clone());
        }
        Arc::make_mut(&mut caches).push(cache);
    }

    pub fn remove(&self, id: u64) {
        Arc::make_mut(&mut self.caches.lock()).retain(|cache| cache.id() != id);
    }

    pub fn caches(&self) -> Arc<Vec<Arc<dyn AnyCache>>> {
        self.caches.lock().clone()
    }

    /// Every key that exists, some perhaps twice.
    pub fn keys(&self) -> Vec<Key> {
        let added = self.added_keys.lock().clone();
        self.caches().iter().flat_map(|cache| cache.keys()).chain(added).collect()
    }

    /// Whether every cache of `feed` has this object. Each follows the feed at its own pace.
    pub fn all_show(&self, feed: &Feed, key: &Key, uid: &str) -> bool {
        let shows = |cache: &Arc<dyn AnyCache>| cache.cached(key).object.is_some_and(|(held, _)| held == uid);
        self.caches().iter().filter(|cache| cache.feed() == feed).all(shows)
    }

    pub fn has_key(&self, key: &Key) -> bool {
        self.caches().iter().any(|cache| cache.has_key(key)) || self.added_keys.lock().contains(key)
    }
}
