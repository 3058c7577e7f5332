//! Keeps a store in step with its feed, and runs the keys that a change concerns.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use kubebus_bus::{
    Bus,
    feed::{Change, Sink, Status, follow},
};
use kubebus_protocol::{Cause, FeedState, Op, Outline, Target, codec, feed::DID_YOU_MEAN};
use kubebus_telemetry::{
    conventions,
    metrics::{self, KeyValue},
};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{
    store::Cache,
    table::{Placement, Slot, Table, Unreadable, differs},
};
use crate::{
    model::{Key, Object},
    schedule::{Part, Schedule, Trigger},
};

metrics::declare! {
    COMPLETE = gauge("kubebus.cache.complete", "1 while a worker's cache has all of its feed");
    STALLED = gauge("kubebus.cache.stalled", "1 while a worker gets no marks of its feed");
    OBJECTS = gauge("kubebus.cache.objects", "Objects in a worker's cache");
    MARKS = counter("kubebus.cache.marks", "Marks that a worker received");
    UNREADABLE = counter("kubebus.cache.unreadable", "Object versions that a worker could not read");
}

/// What a worker can cache: a narrow struct that decodes from an object.
pub trait Data: DeserializeOwned + PartialEq + Send + Sync + 'static {}

impl<T: DeserializeOwned + PartialEq + Send + Sync + 'static> Data for T {}

/// Runs a worker's `Deserialize`. A panic there costs one object, as an error does.
pub(crate) fn decoded<T, E: ToString>(decode: impl FnOnce() -> Result<T, E>) -> Result<T, String> {
    let result =
        catch_unwind(AssertUnwindSafe(decode)).map_err(|_| "the worker panicked while decoding it")?;
    result.map_err(|error| error.to_string())
}

/// Keeps `cache` in step with its feed until it is stopped, and then empties it.
pub(super) async fn keep_in_step<T: Data>(
    cache: Arc<Cache<T>>,
    schedule: Arc<Schedule>,
    bus: Bus,
    stopped: CancellationToken,
) {
    let worker = bus.identity().as_str();
    let labels =
        [KeyValue::new("worker", worker.to_owned()), KeyValue::new("feed", cache.feed.id().to_string())];
    COMPLETE.record(0, &labels);
    STALLED.record(0, &labels);
    MARKS.add(0, &labels);
    UNREADABLE.add(0, &labels);
    let mut updater = Updater { cache: &cache, schedule: &schedule, worker, loading: None, labels };
    let following = cache.stop.run_until_cancelled(follow(&bus, &cache.feed, &mut updater));
    stopped.run_until_cancelled(following).await;
    let mut state = cache.state.write();
    state.table = Table::default();
    state.status = Status::default();
    state.loaded = false;
    OBJECTS.record(0, &updater.labels);
    // A feed that is no longer wanted lacks nothing, and must not look stalled.
    COMPLETE.record(1, &updater.labels);
    STALLED.record(0, &updater.labels);
}

struct Updater<'a, T> {
    cache: &'a Cache<T>,
    schedule: &'a Schedule,
    worker: &'a str,
    /// The table being filled by a new replay. It replaces the one in use once it is complete.
    loading: Option<Table<T>>,
    labels: [KeyValue; 2],
}

impl<T: Data> Updater<'_, T> {
    fn decode(&self, change: &Change, body: &[u8]) -> Result<Arc<Object<T>>, String> {
        let whole = || codec::decode::<Value>(body).map_err(|error| error.to_string());
        let data = match &self.cache.shape.narrow {
            Some(narrow) => narrow(&whole()?),
            // The second way is slower, and names the field that is wrong.
            None => decoded(|| codec::decode(body)).or_else(|_| {
                whole().and_then(|whole| decoded(|| serde_path_to_error::deserialize(&whole)))
            })?,
        };
        let object = Object {
            data,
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
        let Change { uid, resource_version, .. } = change.clone();
        Some(Slot::Unreadable(Box::new(Unreadable { uid, resource_version, why, stand_in })))
    }

    /// Runs the keys that an object stands or stood for, and those that read it.
    fn announce(&self, key: &Key, placements: &[Placement], trigger: &Arc<Trigger>) {
        let values = placements.iter().flat_map(|placement| &placement.values);
        let parts = values
            .map(|(index, value)| Part::Indexed(*index, value))
            .chain([Part::Object(key), Part::Everything]);
        let keys = placements.iter().flat_map(|placement| placement.keys.iter().cloned());
        self.schedule.wake(keys, parts.map(|part| part.of(self.cache.id)), trigger);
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
        let Self { worker, cache: Cache { feed, .. }, .. } = *self;
        match new.state {
            _ if new.word() == old.word() => {}
            FeedState::Live => tracing::info!(worker, "feed {feed} is live"),
            FeedState::NotServed if !new.detail.contains(DID_YOU_MEAN) => tracing::info!(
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
        self.loading = Some(Table::default());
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
        let mut state = self.cache.state.write();
        let differs = differs(state.table.objects.get(&key), slot.as_ref());
        let placements = state.table.set(&self.cache.shape, &key, slot);
        drop(state);
        let cause = self.cause(&key, &change.api_version, &change.resource_version, change.op == Op::Delete);
        let trigger = Trigger::new(cause, change.traceparent);
        if differs {
            self.announce(&key, &placements, &trigger);
            self.cache.changes.send_replace(());
        }
        self.schedule.wake([], [Part::Version(&key).of(self.cache.id)], &trigger);
    }

    fn status(&mut self, status: &Status) {
        let complete = status.state.is_complete();
        let mut state = self.cache.state.write();
        let replaced =
            self.loading.take_if(|_| complete).map(|table| std::mem::replace(&mut state.table, table));
        state.loaded |= complete;
        let old = std::mem::replace(&mut state.status, status.clone());
        drop(state);
        self.log(&old, status);
        COMPLETE.record(complete.into(), &self.labels);
        STALLED.record(status.stalled.into(), &self.labels);
        // A replica that is starting has no shard, so nothing to wake. Gaining one wakes all its keys.
        if let Some(replaced) = replaced.filter(|_| self.schedule.lock().shards != 0) {
            self.announce_differences(&replaced);
        }
        if complete || status.state != old.state {
            // A forbidden feed stays so until someone acts, so every key runs, in case it reports that on its
            // object. Any other state wakes only the keys that wait for this feed.
            let everyone = if status.state == FeedState::Forbidden {
                self.schedule.lock().dependencies.keys()
            } else {
                Vec::new()
            };
            self.schedule.wake(everyone, [Part::Status.of(self.cache.id)], &Trigger::plain("feed"));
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
