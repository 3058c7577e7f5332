//! Which keys must run, and what wakes them.
//!
//! A key is woken by [`Schedule::wake`] or by its own timer in the [`queue`]. The callers of `wake` are:
//!
//! - the cache's updater, when an object that stands for the key changes, or something that the key read
//!   in its last pass does ([`dependencies`]);
//! - the dispatcher, when this replica gains the key's shard;
//! - a feed set, when it stops a feed that the key read, or has room for one that it asked for;
//! - the worker itself, through its `Handle`.

mod dependencies;
mod queue;

use std::{collections::HashMap, sync::Arc};

use dependencies::Dependencies;
pub(crate) use dependencies::{Part, Topic};
use parking_lot::{Mutex, MutexGuard};
use queue::Queue;
pub(crate) use queue::{MAX_TRIGGERS, Trigger};
use tokio::{sync::Notify, time::Instant};

use crate::model::Key;

/// A cache's lock may be held while this is locked, but never the other way round.
#[derive(Default)]
pub(crate) struct Schedule {
    state: Mutex<State>,
    /// Tells the dispatcher that the queue has grown, or that there is room for another pass.
    pub work: Notify,
}

#[derive(Default)]
pub(crate) struct State {
    pub queue: Queue,
    pub dependencies: Dependencies,
    /// A bit for each shard that this replica owns.
    pub shards: u64,
    /// How many passes have stepped aside.
    pub aside: usize,
    /// The keys that the worker's function is being called for, and since when.
    pub deciding: HashMap<Key, Instant>,
}

/// While this exists, one pass does not count against the worker's concurrency.
pub(crate) struct Aside<'a>(&'a Schedule);

impl Drop for Aside<'_> {
    fn drop(&mut self) {
        self.0.lock().aside -= 1;
    }
}

/// Whether a key is in one of `shards`. The first two tests save hashing the key.
pub(crate) fn is_in(shards: u64, key: &Key) -> bool {
    shards == u64::MAX || (shards != 0 && shards >> key.shard() & 1 == 1)
}

impl Schedule {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Queues those of `keys` that are this replica's, and the keys that read any of `topics`.
    pub fn wake(
        &self,
        keys: impl IntoIterator<Item = Key>,
        topics: impl IntoIterator<Item = Topic>,
        trigger: &Arc<Trigger>,
    ) {
        let State { queue, dependencies, shards, .. } = &mut *self.lock();
        let before = queue.waiting();
        let reading = topics.into_iter().flat_map(|topic| dependencies.of(topic).cloned());
        for key in keys.into_iter().chain(reading).filter(|key| is_in(*shards, key)) {
            queue.push(key, trigger.clone());
        }
        if queue.waiting() > before {
            self.work.notify_one();
        }
    }

    /// Makes room for another pass, while the caller's waits for a slow call.
    pub fn step_aside(&self) -> Aside<'_> {
        self.lock().aside += 1;
        self.work.notify_one();
        Aside(self)
    }

    /// Notes a read. This comes before the read itself, so that no change falls between the two.
    pub fn note(&self, key: &Key, topic: Topic) {
        self.lock().dependencies.note(key, topic);
    }
}
