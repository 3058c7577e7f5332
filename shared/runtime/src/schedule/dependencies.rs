//! Which keys read what in their last pass.

use std::collections::{HashMap, HashSet};

use kubebus_bus::hash;

use crate::model::Key;

/// A part of a store that can be read and can change.
#[derive(Hash)]
pub(crate) enum Part<'a> {
    /// The declared fields of one object.
    Object(&'a Key),
    /// The resourceVersion of one object.
    Version(&'a Key),
    /// The objects under one value of the index at this position.
    Indexed(usize, &'a str),
    Everything,
    /// Whether the feed is complete, and at which version it is served.
    Status,
    /// Never changes: it shows that a key still uses a feed that was started on demand.
    Use,
}

/// A hash of a store and a part of it. A collision costs only a needless pass.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Topic(u64);

impl Topic {
    /// Changes when a feed set stops a feed, and so has room for another.
    pub const ROOM_FOR_A_FEED: Self = Self(0);
}

impl Part<'_> {
    pub fn of(self, store: u64) -> Topic {
        Topic(hash((store, self)))
    }
}

#[derive(Default)]
pub(crate) struct Dependencies {
    by_topic: HashMap<Topic, HashSet<Key>>,
    by_key: HashMap<Key, Vec<Topic>>,
}

impl Dependencies {
    pub fn note(&mut self, key: &Key, topic: Topic) {
        if self.by_topic.entry(topic).or_default().insert(key.clone()) {
            self.by_key.entry(key.clone()).or_default().push(topic);
        }
    }

    pub fn forget(&mut self, key: &Key) {
        for topic in self.by_key.remove(key).unwrap_or_default() {
            if self.by_topic.get_mut(&topic).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
                self.by_topic.remove(&topic);
            }
        }
    }

    pub fn of(&self, topic: Topic) -> impl Iterator<Item = &Key> {
        self.by_topic.get(&topic).into_iter().flatten()
    }

    pub fn keys(&self) -> Vec<Key> {
        self.by_key.keys().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forgotten_key_leaves_nothing_behind() {
        let mut readers = Dependencies::default();
        let [a, b] = ["a", "b"].map(Key::from);
        readers.note(&a, Part::Everything.of(1));
        readers.note(&a, Part::Object(&a).of(1));
        readers.note(&b, Part::Everything.of(1));
        assert_eq!(readers.of(Part::Everything.of(2)).count(), 0);
        readers.forget(&a);
        assert_eq!(Vec::from_iter(readers.of(Part::Everything.of(1))), [&b]);
        readers.forget(&b);
        assert!(readers.by_topic.is_empty() && readers.by_key.is_empty());
    }
}
