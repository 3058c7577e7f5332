//! What the parts of one running worker share.

use std::{collections::HashSet, sync::Arc};

use kubebus_bus::Bus;
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};
use tokio_util::sync::CancellationToken;

use crate::{
    Key, Writer,
    queue::{Queue, Trigger},
    readers::{Readers, Topic},
    sync::AnyCache,
};

/// A cache's lock may be held while the schedule is locked, but never the other way round.
pub(crate) struct Engine {
    pub name: String,
    pub version: String,
    pub schedule: Mutex<Schedule>,
    /// Tells the dispatcher that the queue has grown.
    pub work: Notify,
    pub stopped: CancellationToken,
    caches: Mutex<Arc<Vec<Arc<dyn AnyCache>>>>,
    /// Keys that exist though no cached object stands for them.
    held: Mutex<HashSet<Key>>,
    bus: SetOnce<Bus>,
}

#[derive(Default)]
pub(crate) struct Schedule {
    pub queue: Queue,
    pub readers: Readers,
    /// A bit for each shard that this replica holds.
    pub shards: u64,
}

pub(crate) fn is_in(shards: u64, key: &Key) -> bool {
    shards == u64::MAX || (shards != 0 && shards >> key.shard() & 1 == 1)
}

impl Engine {
    pub fn new(name: &str, version: &str) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            version: version.into(),
            schedule: Mutex::default(),
            work: Notify::new(),
            stopped: CancellationToken::new(),
            caches: Mutex::default(),
            held: Mutex::default(),
            bus: SetOnce::new(),
        })
    }

    /// Starts the caches added so far. Later ones start at once.
    pub fn start(self: &Arc<Self>, bus: &Bus) {
        let caches = self.caches.lock();
        _ = self.bus.set(bus.clone());
        for cache in caches.iter() {
            tokio::spawn(cache.clone().follow(self.clone(), bus.clone()));
        }
    }

    pub fn add(self: &Arc<Self>, cache: Arc<dyn AnyCache>) {
        let mut caches = self.caches.lock();
        if let Some(bus) = self.bus.get() {
            tokio::spawn(cache.clone().follow(self.clone(), bus.clone()));
        }
        Arc::make_mut(&mut caches).push(cache);
    }

    pub fn remove(&self, id: u64) {
        Arc::make_mut(&mut self.caches.lock()).retain(|cache| cache.id() != id);
    }

    pub fn caches(&self) -> Arc<Vec<Arc<dyn AnyCache>>> {
        self.caches.lock().clone()
    }

    /// Queues those of `keys` that are this replica's, and the keys that read any of `topics`.
    pub fn wake(
        &self,
        keys: impl IntoIterator<Item = Key>,
        topics: impl IntoIterator<Item = Topic>,
        trigger: &Arc<Trigger>,
    ) {
        let Schedule { queue, readers, shards } = &mut *self.schedule.lock();
        let before = queue.waiting();
        let reading = topics.into_iter().flat_map(|topic| readers.of(topic).cloned());
        for key in keys.into_iter().chain(reading).filter(|key| is_in(*shards, key)) {
            queue.push(key, trigger.clone());
        }
        if queue.waiting() > before {
            self.work.notify_one();
        }
    }

    /// Notes a read. This comes before the read itself, so that no change falls between the two.
    pub fn note(&self, key: &Key, topic: Topic) {
        self.schedule.lock().readers.note(key, topic);
    }

    pub fn keys_with_reads(&self) -> Vec<Key> {
        self.schedule.lock().readers.keys()
    }

    /// Every key that exists, some perhaps twice.
    pub fn keys(&self) -> Vec<Key> {
        let held = Vec::from_iter(self.held.lock().iter().cloned());
        self.caches().iter().flat_map(|cache| cache.keys()).chain(held).collect()
    }

    pub fn has_key(&self, key: &Key) -> bool {
        self.caches().iter().any(|cache| cache.has_key(key)) || self.held.lock().contains(key)
    }
}

/// Reaches a worker from outside a pass, as a webhook or a background task must.
#[derive(Clone)]
pub struct Handle(pub(crate) Arc<Engine>);

impl Handle {
    /// Runs a key soon, if it is this replica's. Call it on every replica.
    pub fn wake(&self, key: Key) {
        self.0.wake([key], [], &Trigger::plain("wake"));
    }

    /// Wakes a key, and makes it exist until it is released: whichever replica gains its shard runs it.
    /// This is for keys that no cached object stands for.
    pub fn hold(&self, key: Key) {
        self.0.held.lock().insert(key.clone());
        self.wake(key);
    }

    /// Undoes [`Self::hold`], and wakes the key once more.
    pub fn release(&self, key: Key) {
        self.0.held.lock().remove(&key);
        self.wake(key);
    }

    /// The worker's connection, once it is running and connected.
    pub async fn bus(&self) -> Bus {
        self.0.bus.wait().await.clone()
    }

    /// A client that sends intents as this worker, once it is running and connected.
    pub async fn writer(&self) -> Writer {
        Writer::new(self.bus().await, &self.0.version)
    }
}
