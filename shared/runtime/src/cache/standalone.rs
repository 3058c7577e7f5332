//! A store outside any worker.

use std::sync::Arc;

use derive_more::Deref;
use kubebus_bus::Bus;
use kubebus_protocol::{Feed, feed::Invalid};
use tokio_util::sync::DropGuard;

use super::{registry::Registry, store::Store, updater::Data};

/// The cache of one feed, for a program that has no keys to shard, such as a pool's leader. It derefs to
/// its [`Store`], and follows the feed until it is dropped.
#[derive(Deref)]
pub struct StandaloneStore<T> {
    #[deref]
    store: Store<T>,
    _stop: DropGuard,
}

impl<T: Data> StandaloneStore<T> {
    /// Starts following `feed`, under the identity of `bus`.
    pub fn start(bus: &Bus, feed: Feed) -> Result<Self, Invalid> {
        feed.validate()?;
        let registry = Registry::default();
        let store = Store::new(feed, Arc::default());
        registry.add(store.cache.clone());
        registry.start(bus);
        Ok(Self { store, _stop: registry.stopped.drop_guard() })
    }
}
