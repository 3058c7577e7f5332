//! Reaching a running worker from outside a pass.

use std::sync::Arc;

use kubebus_bus::Bus;

use crate::{cache::Registry, model::Key, schedule::Trigger, write::Writer};

/// Reaches a worker from outside a pass, as a webhook or a background task must.
#[derive(Clone)]
pub struct Handle {
    pub(crate) registry: Arc<Registry>,
    pub(crate) version: String,
}

impl Handle {
    /// Runs a key soon, if it is this replica's. Call it on every replica.
    pub fn wake(&self, key: Key) {
        self.registry.schedule.wake([key], [], &Trigger::plain("wake"));
    }

    /// Wakes a key, and makes it exist until it is removed: whichever replica gains its shard runs it.
    /// This is for keys that no cached object stands for.
    pub fn add_key(&self, key: Key) {
        self.registry.added_keys.lock().insert(key.clone());
        self.wake(key);
    }

    /// Undoes [`Self::add_key`], and wakes the key once more.
    pub fn remove_key(&self, key: Key) {
        self.registry.added_keys.lock().remove(&key);
        self.wake(key);
    }

    #[doc(hidden)]
    pub fn hold(&self, key: Key) {
        self.add_key(key);
    }

    #[doc(hidden)]
    pub fn release(&self, key: Key) {
        self.remove_key(key);
    }

    /// The worker's connection, once it is running and connected.
    pub async fn bus(&self) -> Bus {
        self.registry.bus.wait().await.clone()
    }

    /// A client that sends intents as this worker, once it is running and connected.
    pub async fn writer(&self) -> Writer {
        Writer::new(self.bus().await, &self.version)
    }
}
