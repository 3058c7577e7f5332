//! What the runtime needs of a cache without knowing the type of its objects.

use std::sync::Arc;

use kubebus_bus::{Bus, Task, feed::Status};
use kubebus_protocol::{Feed, FeedState, Target};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{
    store::{Cache, Correction},
    table::{Slot, Table, Unreadable},
    updater::{Data, decoded, keep_in_step},
};
use crate::{
    model::{Key, Unknown},
    schedule::Schedule,
};

/// What a cache has of one object.
pub(crate) struct Cached {
    /// Its uid and resourceVersion.
    pub object: Option<(String, String)>,
    /// The cache reflects every change up to this resourceVersion.
    pub reflects: u64,
}

/// A cache, whatever its type.
pub(crate) trait AnyCache: Send + Sync {
    fn id(&self) -> u64;
    fn feed(&self) -> &Feed;
    /// Follows the feed in the background, until the cache is stopped or `stopped` is cancelled.
    fn start(self: Arc<Self>, schedule: Arc<Schedule>, bus: Bus, stopped: CancellationToken);
    /// Why the cache has neither loaded nor been refused, if so.
    fn unsettled(&self) -> Option<String>;
    /// Why the cache is not complete now, if so.
    fn incomplete(&self) -> Option<String>;
    /// One object that cannot be read, if there is any.
    fn unreadable(&self) -> Option<Unknown>;
    fn keys(&self) -> Vec<Key>;
    fn has_key(&self, key: &Key) -> bool;
    fn cached(&self, key: &Key) -> Cached;
    fn correction(&self, key: Key, object: Option<&Value>) -> Correction;
    /// Makes the cache complete with these objects and no others, where there is no bus.
    fn fill(&self, api_version: &str, objects: &mut dyn Iterator<Item = &Value>);
}

impl<T: Data> AnyCache for Cache<T> {
    fn id(&self) -> u64 {
        self.id
    }

    fn feed(&self) -> &Feed {
        &self.feed
    }

    fn start(self: Arc<Self>, schedule: Arc<Schedule>, bus: Bus, stopped: CancellationToken) {
        Task::spawn("cache", keep_in_step(self, schedule, bus, stopped)).detach();
    }

    fn unsettled(&self) -> Option<String> {
        let state = self.state.read();
        let settled = state.loaded || state.status.state == FeedState::Forbidden;
        drop(state);
        self.incomplete().filter(|_| !settled)
    }

    fn incomplete(&self) -> Option<String> {
        let status = &self.state.read().status;
        (!status.state.is_complete())
            .then(|| format!("{} is {} ({})", self.feed, status.word(), status.detail))
    }

    fn unreadable(&self) -> Option<Unknown> {
        self.state.read().table.objects.iter().find_map(|(key, slot)| slot.read(&self.feed, key).err())
    }

    fn keys(&self) -> Vec<Key> {
        self.state.read().table.keys.keys().cloned().collect()
    }

    fn has_key(&self, key: &Key) -> bool {
        self.state.read().table.keys.contains_key(key)
    }

    fn cached(&self, key: &Key) -> Cached {
        let state = self.state.read();
        let identity = state.table.objects.get(key).map(Slot::identity);
        Cached {
            object: identity.map(|(uid, version)| (uid.into(), version.into())),
            reflects: state.reflects,
        }
    }

    fn correction(&self, key: Key, object: Option<&Value>) -> Correction {
        let slot: Option<Slot<T>> = object.map(|object| self.slot(&key, object));
        Correction { store: self.id, key, slot: Box::new(slot) }
    }

    fn fill(&self, api_version: &str, objects: &mut dyn Iterator<Item = &Value>) {
        let mut table = Table::default();
        for object in objects {
            let Target { namespace, name, .. } = Target::of(object);
            let key = Key::new(&namespace, &name);
            table.set(&self.shape, &key, Some(self.slot(&key, object)));
        }
        let mut status = Status::default();
        status.state = FeedState::Live;
        status.api_version = api_version.into();
        let mut state = self.state.write();
        (state.table, state.status, state.loaded) = (table, status, true);
    }
}

impl<T: Data> Cache<T> {
    fn slot(&self, key: &Key, object: &Value) -> Slot<T> {
        match decoded(|| self.shape.read(object)) {
            Ok(object) => Slot::Known(Arc::new(object)),
            Err(why) => Slot::Unreadable(Box::new(Unreadable {
                uid: object["metadata"]["uid"].as_str().unwrap_or_default().into(),
                resource_version: String::new(),
                why,
                stand_in: self.state.read().table.objects.get(key).and_then(Slot::placed_by).cloned(),
            })),
        }
    }
}
