//! Keeps a store in step with its feed, and runs the keys that a change concerns.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, LazyLock},
};

use futures::future::BoxFuture;
use kubebus_bus::{
    Bus,
    feed::{Change, Sink, Status, follow},
};
use kubebus_protocol::{
    codec,
    feed::{Feed, FeedState, Op, Outline},
    intent::{Cause, Target},
};
use kubebus_telemetry::{
    conventions,
    metrics::{self, Counter, Gauge, KeyValue},
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{
    Key, Object,
    engine::Engine,
    queue::Trigger,
    readers::Part,
    store::{Cache, Correction},
    table::{Placement, Slot, Table, Unreadable, differs},
    written::Cached,
};

static COMPLETE: LazyLock<Gauge<i64>> = LazyLock::new(|| {
    metrics::gauge("kubebus.cache.complete", "1 while a worker's cache has all of its feed")
});
static STALLED: LazyLock<Gauge<i64>> =
    LazyLock::new(|| metrics::gauge("kubebus.cache.stalled", "1 while a worker gets no marks of its feed"));
static OBJECTS: LazyLock<Gauge<i64>> =
    LazyLock::new(|| metrics::gauge("kubebus.cache.objects", "Objects in a worker's cache"));
static MARKS: LazyLock<Counter<u64>> =
    LazyLock::new(|| metrics::counter("kubebus.cache.marks", "Marks that a worker received"));
static UNREADABLE: LazyLock<Counter<u64>> = LazyLock::new(|| {
    metrics::counter("kubebus.cache.unreadable", "Object versions that a worker could not read")
});

/// What a worker can cache: a narrow struct that decodes from an object.
pub trait Data: DeserializeOwned + PartialEq + Send + Sync + 'static {}

impl<T: DeserializeOwned + PartialEq + Send + Sync + 'static> Data for T {}

/// Runs a worker's `Deserialize`. A panic there costs one object, as an error does.
fn decoded<T, E: ToString>(decode: impl FnOnce() -> Result<T, E>) -> Result<T, String> {
    let result =
        catch_unwind(AssertUnwindSafe(decode)).map_err(|_| "the worker panicked while decoding it")?;
    result.map_err(|error| error.to_string())
}

/// A cache, whatever its type.
pub(crate) trait AnyCache: Send + Sync {
    fn id(&self) -> u64;
    fn feed(&self) -> &Feed;
    fn follow(self: Arc<Self>, engine: Arc<Engine>, bus: Bus) -> BoxFuture<'static, ()>;
    /// Why the cache has neither loaded nor been refused, if so.
    fn unsettled(&self) -> Option<String>;
    fn keys(&self) -> Vec<Key>;
    fn has_key(&self, key: &Key) -> bool;
    fn cached(&self, key: &Key) -> Cached;
    fn correction(&self, key: Key, object: Option<&Value>) -> Correction;
}

impl<T: Data> AnyCache for Cache<T> {
    fn id(&self) -> u64 {
        self.id
    }

    fn feed(&self) -> &Feed {
        &self.feed
    }

    fn follow(self: Arc<Self>, engine: Arc<Engine>, bus: Bus) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let labels = [
                KeyValue::new("worker", engine.name.clone()),
                KeyValue::new("feed", self.feed.id().to_string()),
            ];
            COMPLETE.record(0, &labels);
            STALLED.record(0, &labels);
            MARKS.add(0, &labels);
            UNREADABLE.add(0, &labels);
            let mut sink = Updater { cache: &self, engine: &engine, loading: None, labels };
            let following = self.stop.run_until_cancelled(follow(&bus, &self.feed, &mut sink));
            engine.stopped.run_until_cancelled(following).await;
            let mut state = self.state.write();
            (state.table, state.status, state.loaded) = (Table::new(), Status::default(), false);
            OBJECTS.record(0, &sink.labels);
            // A feed that is no longer wanted lacks nothing, and must not look stalled.
            COMPLETE.record(1, &sink.labels);
            STALLED.record(0, &sink.labels);
        })
    }

    fn unsettled(&self) -> Option<String> {
        let state = self.state.read();
        let settled = state.loaded || state.status.state == FeedState::Forbidden;
        (!settled).then(|| format!("{} is {} ({})", self.feed, state.status.word(), state.status.detail))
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
        let slot: Option<Slot<T>> = object.map(|object| match decoded(|| Object::from_json(object)) {
            Ok(object) => Slot::Known(Arc::new(object)),
            Err(why) => Slot::Unreadable(Box::new(Unreadable {
                uid: String::new(),
                resource_version: String::new(),
                why,
                stand_in: self.state.read().table.objects.get(&key).and_then(Slot::placed_by).cloned(),
            })),
        });
        Correction { store: self.id, key, slot: Box::new(slot) }
    }
}

struct Updater<'a, T> {
    cache: &'a Cache<T>,
    engine: &'a Engine,
    /// The second cache, which replaces the first once it is complete.
    loading: Option<Table<T>>,
    labels: [KeyValue; 2],
}

impl<T: Data> Updater<'_, T> {
    fn decode(&self, change: &Change, body: &[u8]) -> Result<Arc<Object<T>>, String> {
        let object = Object {
            data: decoded(|| codec::decode(body))?,
            api_version: change.api_version.clone(),
            kind: self.cache.feed.kind.clone(),
            namespace: change.namespace.clone(),
            name: change.name.clone(),
            uid: change.uid.clone(),
            resource_version: change.resource_version.clone(),
        };
        self.cache.shape.place(&object).ok_or("the worker's keys or index function panicked on it")?;
        Ok(Arc::new(object))
    }

    fn slot(&self, key: &Key, change: &Change) -> Option<Slot<T>> {
        let why = match change.op {
            Op::Delete => return None,
            Op::Put => match self.decode(change, &change.body) {
                Ok(object) => return Some(Slot::Known(object)),
                Err(why) => why,
            },
            _ => "it is too large or too deep for the bus".into(),
        };
        tracing::warn!(feed = %self.cache.feed, %key, "cannot read an object, so its keys wait: {why}");
        UNREADABLE.add(1, &self.labels);
        let last = self.cache.state.read().table.objects.get(key).and_then(Slot::placed_by).cloned();
        let stand_in = last.or_else(|| self.decode(change, &Outline::of(&change.body)?).ok());
        let (uid, resource_version) = (change.uid.clone(), change.resource_version.clone());
        Some(Slot::Unreadable(Box::new(Unreadable { uid, resource_version, why, stand_in })))
    }

    /// Runs the keys that an object stands or stood for, and those that read it.
    fn announce(&self, key: &Key, placements: &[Placement], trigger: &Arc<Trigger>) {
        let values = placements.iter().flat_map(|placement| &placement.values);
        let parts = values
            .map(|(index, value)| Part::Indexed(*index, value))
            .chain([Part::Object(key), Part::Everything]);
        let keys = placements.iter().flat_map(|placement| placement.keys.iter().cloned());
        self.engine.wake(keys, parts.map(|part| part.of(self.cache.id)), trigger);
    }

    fn cause(&self, key: &Key, api_version: &str, resource_version: &str, deleted: bool) -> Cause {
        Cause::change(
            Target::new(api_version, &self.cache.feed.kind, key.namespace(), key.name()),
            resource_version,
            deleted,
        )
    }

    fn announce_differences(&self, old: &Table<T>) {
        let state = self.cache.state.read();
        let new = &state.table.objects;
        for key in new.keys().chain(old.objects.keys().filter(|key| !new.contains_key(key))) {
            let slots = [old.objects.get(key), new.get(key)];
            if let (true, Some(latest)) = (differs(slots[0], slots[1]), slots[1].or(slots[0])) {
                let placements: Vec<_> =
                    slots.iter().flatten().map(|slot| slot.placement(&self.cache.shape)).collect();
                let cause =
                    self.cause(key, &state.status.api_version, latest.identity().1, slots[1].is_none());
                self.announce(key, &placements, &Trigger::new(cause, None));
            }
        }
    }

    fn log(&self, old: &Status, new: &Status) {
        let (worker, feed) = (&self.engine.name, &self.cache.feed);
        match new.state {
            _ if new.word() == old.word() => {}
            FeedState::Live => tracing::info!(worker, "feed {feed} is live"),
            FeedState::NotServed => tracing::info!(
                worker,
                "feed {feed} is not served: it has no objects until the kind is installed"
            ),
            FeedState::Syncing if !new.stalled => {
                tracing::info!(worker, "feed {feed} is syncing: {}", new.detail)
            }
            _ => tracing::warn!(worker, "feed {feed} is {}: {}", new.word(), new.detail),
        }
    }
}

impl<T: Data> Sink for Updater<'_, T> {
    fn restart(&mut self) {
        self.loading = Some(Table::new());
    }

    fn change(&mut self, change: Change) {
        let [_, feed] = &self.labels;
        conventions::consumed(&feed.value.as_str());
        let key = Key::new(&change.namespace, &change.name);
        let slot = self.slot(&key, &change);
        if let Some(table) = &mut self.loading {
            table.set(&self.cache.shape, &key, slot);
            return;
        }
        let (differs, placements) = {
            let table = &mut self.cache.state.write().table;
            (differs(table.objects.get(&key), slot.as_ref()), table.set(&self.cache.shape, &key, slot))
        };
        let cause = self.cause(&key, &change.api_version, &change.resource_version, change.op == Op::Delete);
        let trigger = Trigger::new(cause, change.traceparent);
        if differs {
            self.announce(&key, &placements, &trigger);
            self.cache.changes.send_replace(());
        }
        self.engine.wake([], [Part::Version(&key).of(self.cache.id)], &trigger);
    }

    fn status(&mut self, status: &Status) {
        let complete = status.state.is_complete();
        let (old, replaced) = {
            let state = &mut *self.cache.state.write();
            let replaced =
                self.loading.take_if(|_| complete).map(|table| std::mem::replace(&mut state.table, table));
            state.loaded |= complete;
            (std::mem::replace(&mut state.status, status.clone()), replaced)
        };
        self.log(&old, status);
        COMPLETE.record(complete.into(), &self.labels);
        STALLED.record(status.stalled.into(), &self.labels);
        if let Some(replaced) = replaced {
            self.announce_differences(&replaced);
        }
        if complete || status.state != old.state {
            // Being forbidden lasts, so a worker may have to say so on its objects. A stall passes quietly.
            let everyone =
                if status.state == FeedState::Forbidden { self.engine.keys_with_reads() } else { Vec::new() };
            self.engine.wake(everyone, [Part::Status.of(self.cache.id)], &Trigger::plain("feed"));
        }
        self.cache.changes.send_replace(());
    }

    fn reflects(&mut self, resource_version: u64) {
        self.cache.state.write().reflects = resource_version;
    }

    fn mark(&mut self) {
        MARKS.add(1, &self.labels);
        OBJECTS.record(self.cache.state.read().table.objects.len() as i64, &self.labels);
    }
}
