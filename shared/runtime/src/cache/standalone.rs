//! A store outside any worker.

use std::{ops::Deref, sync::Arc};

use kubebus_bus::Bus;
use kubebus_protocol::feed::{Feed, Invalid};
use tokio_util::sync::DropGuard;

use super::{registry::Registry, store::Store, table::Shape, updater::Data};

/// The cache of one feed, for a program that has no keys to shard, such as a pool's leader. It derefs to
/// its [`Store`], and follows the feed until it is dropped.
pub struct StandaloneStore<T> {
    store: Store<T>,
    _stop: DropGuard,
}

impl<T: Data> StandaloneStore<T> {
    /// Starts following `feed`, under the identity of `bus`.
    pub fn start(bus: &Bus, feed: Feed) -> Result<Self, Invalid> {
        feed.validate()?;
        let registry = Registry::default();
        let store = Store::new(feed, Arc::new(Shape::new()));
        registry.add(store.cache.clone());
        registry.start(bus);
        Ok(Self { store, _stop: registry.stopped.drop_guard() })
    }
}

impl<T> Deref for StandaloneStore<T> {
    type Target = Store<T>;

    fn deref(&self) -> &Store<T> {
        &self.store
    }
}
