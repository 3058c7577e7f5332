//! Which keys must run, and what wakes them.
//!
//! A key is woken by [`Schedule::wake`] or by its own timer in the [`queue`]. The callers of `wake` are:
//!
//! - the cache's updater, when an object that stands for the key changes, or something that the key read
//!   in its last pass does ([`dependencies`]);
//! - the dispatcher, when this replica gains the key's shard;
//! - a feed set, when it stops a feed that the key read;
//! - the worker itself, through its `Handle`.

mod dependencies;
mod queue;

use std::sync::Arc;

use dependencies::Dependencies;
pub(crate) use dependencies::{Part, Topic};
use parking_lot::{Mutex, MutexGuard};
use queue::Queue;
pub(crate) use queue::{MAX_TRIGGERS, Trigger};
use tokio::sync::Notify;

use crate::model::Key;

/// A cache's lock may be held while this is locked, but never the other way round.
#[derive(Default)]
pub(crate) struct Schedule {
    state: Mutex<State>,
    /// Tells the dispatcher that the queue has grown.
    pub work: Notify,
}

#[derive(Default)]
pub(crate) struct State {
    pub queue: Queue,
    pub dependencies: Dependencies,
    /// A bit for each shard that this replica owns.
    pub shards: u64,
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
        let State { queue, dependencies, shards } = &mut *self.lock();
        let before = queue.waiting();
        let reading = topics.into_iter().flat_map(|topic| dependencies.of(topic).cloned());
        for key in keys.into_iter().chain(reading).filter(|key| is_in(*shards, key)) {
            queue.push(key, trigger.clone());
        }
        if queue.waiting() > before {
            self.work.notify_one();
        }
    }

    /// Notes a read. This comes before the read itself, so that no change falls between the two.
    pub fn note(&self, key: &Key, topic: Topic) {
        self.lock().dependencies.note(key, topic);
    }
}
