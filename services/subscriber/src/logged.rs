//! The objects as the log last showed them, and the events that bring that up to date. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use kubebus_bus::feed::Change;
use kubebus_protocol::{Op, codec, fields::narrowed};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::event::{Event, Type};

/// What a `sync` takes in the log besides its object's body, rounded up.
const ENVELOPE_BYTES: u64 = 800;

/// A namespace and a name.
pub(crate) type Key = (String, String);
pub(crate) type Objects = BTreeMap<Key, Version>;

/// One state of one object.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Version {
    pub api_version: String,
    pub uid: String,
    pub resource_version: String,
    /// The JSON of the object, or of its chosen fields; `None` if it is too large for an event.
    pub body: Option<String>,
}

impl Version {
    /// The state that a change leaves, or for a deletion the object's last.
    pub fn of(change: &Change, fields: &[String], max_body: usize) -> Self {
        let paths = Vec::from_iter(fields.iter().map(String::as_str));
        let object = (change.op == Op::Put).then(|| codec::decode::<Value>(&change.body).ok()).flatten();
        let kept = object.map(|object| match paths.is_empty() {
            true => object,
            false => narrowed(&object, &paths).unwrap_or(json!({})),
        });
        Self {
            api_version: change.api_version.clone(),
            uid: change.uid.clone(),
            resource_version: change.resource_version.clone(),
            body: kept.map(|kept| kept.to_string()).filter(|body| body.len() <= max_body),
        }
    }

    /// The room that its `sync` takes.
    pub fn bytes(&self, (namespace, name): &Key) -> u64 {
        ENVELOPE_BYTES
            + (4 * (namespace.len() + name.len()) + self.body.as_ref().map_or(0, String::len)) as u64
    }

    fn differs_from(&self, other: &Self) -> bool {
        match (&self.body, &other.body) {
            (Some(ours), Some(theirs)) => ours != theirs,
            _ => self.resource_version != other.resource_version,
        }
    }
}

#[derive(Default)]
pub(crate) struct Logged {
    objects: Objects,
    /// The objects that differ from the checkpoint.
    unsaved: BTreeSet<Key>,
    bytes: u64,
}

impl Logged {
    pub fn from_checkpoint(objects: Objects) -> Self {
        let bytes = objects.iter().map(|(key, version)| version.bytes(key)).sum();
        Self { objects, unsaved: BTreeSet::new(), bytes }
    }

    pub fn objects(&self) -> &Objects {
        &self.objects
    }

    /// What the objects would take with this one as it is now.
    pub fn bytes_with(&self, key: &Key, version: &Version) -> u64 {
        self.bytes + version.bytes(key) - self.objects.get(key).map_or(0, |old| old.bytes(key))
    }

    /// Notes what an event has said of an object, and gives what was known before.
    pub fn set(&mut self, key: &Key, version: Option<Version>) -> Option<Version> {
        self.unsaved.insert(key.clone());
        self.bytes += version.as_ref().map_or(0, |new| new.bytes(key));
        let old = match version {
            Some(version) => self.objects.insert(key.clone(), version),
            None => self.objects.remove(key),
        };
        old.inspect(|old| self.bytes -= old.bytes(key))
    }

    pub fn take_unsaved(&mut self) -> BTreeSet<Key> {
        std::mem::take(&mut self.unsaved)
    }

    /// The events that take an object to `now`, which is `None` if it is gone. A new uid gives two.
    pub fn change(&mut self, key: &Key, now: Option<Version>) -> Vec<Event> {
        let event = |r#type, before, after| Event::new(r#type, key.clone(), before, after);
        match (self.objects.get(key), now) {
            (None, None) => Vec::new(),
            (Some(old), Some(new)) if old.uid != new.uid => {
                let mut events = self.change(key, None);
                events.extend(self.change(key, Some(new)));
                events
            }
            (Some(old), Some(new)) if !old.differs_from(&new) => Vec::new(),
            (Some(_), Some(new)) => vec![event(Type::Updated, self.set(key, Some(new.clone())), Some(new))],
            (None, Some(new)) => vec![event(Type::Created, self.set(key, Some(new.clone())), Some(new))],
            (Some(_), None) => vec![event(Type::Deleted, self.set(key, None), None)],
        }
    }

    /// The events that take every object to its state in `now`.
    pub fn catch_up(&mut self, mut now: Objects) -> impl Iterator<Item = Event> {
        let keys = BTreeSet::from_iter(self.objects.keys().chain(now.keys()).cloned());
        let events = keys.into_iter().flat_map(move |key| self.change(&key, now.remove(&key)));
        events.map(|event| Event { merged: true, ..event })
    }

    pub fn syncs(&self) -> impl Iterator<Item = Event> {
        self.objects
            .iter()
            .map(|(key, version)| Event::new(Type::Sync, key.clone(), None, Some(version.clone())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn version(uid: u8, value: u8) -> Version {
        Version { uid: uid.to_string(), body: Some(value.to_string()), ..Version::default() }
    }

    #[test]
    fn replaying_the_events_gives_the_objects_and_each_begins_where_the_last_ended() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut logged = Logged::default();
        let (mut cluster, mut replayed) = (Objects::new(), Objects::new());
        for _ in 0..2000 {
            let changes = random.usize(1..3);
            let mut key = Key::default();
            for _ in 0..changes {
                key.1 = random.u8(..4).to_string();
                cluster.remove(&key);
                cluster
                    .extend(random.bool().then(|| (key.clone(), version(random.u8(..2), random.u8(8..12)))));
            }
            let events = match changes {
                1 => logged.change(&key, cluster.get(&key).cloned()),
                _ => logged.catch_up(cluster.clone()).collect(),
            };
            for Event { key, before, after, merged, .. } in events {
                assert_eq!((replayed.remove(&key), merged), (before.clone(), changes > 1));
                assert!(
                    before != after && before.zip(after.as_ref()).is_none_or(|(old, new)| old.uid == new.uid)
                );
                replayed.extend(after.map(|after| (key, after)));
            }
            assert_eq!(replayed, cluster);
            assert_eq!(logged.bytes, Logged::from_checkpoint(cluster.clone()).bytes);
        }
    }

    #[test]
    fn an_object_without_a_body_changes_only_with_its_version() {
        let large = |at: &str| Some(Version { resource_version: at.into(), ..Version::default() });
        let mut logged = Logged::default();
        assert_eq!(["1", "1", "2"].map(|at| logged.change(&Key::default(), large(at)).len()), [1, 0, 1]);
    }
}
