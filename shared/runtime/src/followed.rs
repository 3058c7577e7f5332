//! A store outside any worker.

use std::{ops::Deref, sync::Arc};

use kubebus_bus::Bus;
use kubebus_protocol::feed::{Feed, Invalid};
use tokio_util::sync::DropGuard;

use crate::{Store, engine::Engine, sync::Data, table::Shape};

/// The cache of one feed, for a program that has no keys to shard, such as a pool's leader. It derefs to
/// its [`Store`], and follows the feed until it is dropped.
pub struct Followed<T> {
    store: Store<T>,
    _stop: DropGuard,
}

impl<T: Data> Followed<T> {
    /// Starts following `feed`, under the identity of `bus`.
    pub fn start(bus: &Bus, feed: Feed) -> Result<Self, Invalid> {
        feed.validate()?;
        let (engine, store) =
            (Engine::new(bus.identity().as_str(), ""), Store::new(feed, Arc::new(Shape::new())));
        engine.add(store.cache.clone());
        engine.start(bus);
        Ok(Self { store, _stop: engine.stopped.clone().drop_guard() })
    }
}

impl<T> Deref for Followed<T> {
    type Target = Store<T>;

    fn deref(&self) -> &Store<T> {
        &self.store
    }
}
