//! One cache of one feed: its objects, its indexes, and the keys that they stand for.

use std::{
    collections::{BTreeSet, HashMap},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use educe::Educe;
use kubebus_protocol::{Feed, FeedState};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::model::{Key, Object, Unknown};

type Mapping<T, V> = Box<dyn Fn(&Object<T>) -> Vec<V> + Send + Sync>;
type Narrow<T> = Box<dyn Fn(&Value) -> T + Send + Sync>;

/// What a worker declared about a feed's objects.
#[derive(Educe)]
#[educe(Default(bound(false)))]
pub(crate) struct Shape<T> {
    pub keys: Vec<Mapping<T, Key>>,
    pub indexes: Vec<(&'static str, Mapping<T, String>)>,
    /// Takes the place of `T`'s own decoding, where the fields are chosen at run time.
    pub narrow: Option<Narrow<T>>,
}

impl<T: DeserializeOwned> Shape<T> {
    pub fn read(&self, whole: &Value) -> Result<Object<T>, serde_json::Error> {
        self.narrow
            .as_ref()
            .map_or_else(|| Object::from_json(whole), |narrow| Ok(Object::with_data(whole, narrow(whole))))
    }
}

/// The keys and index values of an object.
#[derive(Default)]
pub(crate) struct Placement {
    pub keys: Vec<Key>,
    pub values: Vec<(usize, String)>,
}

impl<T> Shape<T> {
    /// Gives `None` if one of the worker's functions panics.
    pub fn place(&self, object: &Object<T>) -> Option<Placement> {
        let values = self.indexes.iter().enumerate();
        catch_unwind(AssertUnwindSafe(|| Placement {
            keys: self.keys.iter().flat_map(|keys| keys(object)).collect(),
            values: values
                .flat_map(|(at, (_, index))| index(object).into_iter().map(move |value| (at, value)))
                .collect(),
        }))
        .ok()
    }
}

pub(crate) enum Slot<T> {
    Known(Arc<Object<T>>),
    Unreadable(Box<Unreadable<T>>),
}

/// An object that exists, but was withheld or cannot be decoded.
pub(crate) struct Unreadable<T> {
    pub uid: String,
    pub resource_version: String,
    pub why: String,
    /// Its last readable state or its outline, which says which keys and lists must wait for it.
    pub stand_in: Option<Arc<Object<T>>>,
}

impl<T> Slot<T> {
    pub fn read(&self, feed: &Feed, key: &Key) -> Result<&Arc<Object<T>>, Unknown> {
        match self {
            Self::Known(object) => Ok(object),
            Self::Unreadable(object) => {
                Err(Unknown::new(format_args!("{} {key}", feed.kind), &object.why, FeedState::Live))
            }
        }
    }

    pub fn placed_by(&self) -> Option<&Arc<Object<T>>> {
        match self {
            Self::Known(object) => Some(object),
            Self::Unreadable(unreadable) => unreadable.stand_in.as_ref(),
        }
    }

    /// The uid and resourceVersion.
    pub fn identity(&self) -> (&str, &str) {
        match self {
            Self::Known(object) => (&object.uid, &object.resource_version),
            Self::Unreadable(unreadable) => (&unreadable.uid, &unreadable.resource_version),
        }
    }

    pub fn placement(&self, shape: &Shape<T>) -> Placement {
        self.placed_by().and_then(|object| shape.place(object)).unwrap_or_default()
    }
}

/// Whether a pass could tell two states of an object apart, other than by resourceVersion.
pub(crate) fn differs<T: PartialEq>(old: Option<&Slot<T>>, new: Option<&Slot<T>>) -> bool {
    match (old, new) {
        (Some(Slot::Known(old)), Some(Slot::Known(new))) => {
            old.uid != new.uid || old.api_version != new.api_version || old.data != new.data
        }
        (None, None) => false,
        _ => true,
    }
}

#[derive(Educe)]
#[educe(Default(bound(false)))]
pub(crate) struct Table<T> {
    pub objects: HashMap<Key, Slot<T>>,
    index: HashMap<(usize, String), BTreeSet<Key>>,
    /// How many objects stand for each key.
    pub keys: HashMap<Key, usize>,
}

impl<T> Table<T> {
    /// Stores or removes an object, and gives the placements of its old and new state.
    pub fn set(&mut self, shape: &Shape<T>, key: &Key, slot: Option<Slot<T>>) -> [Placement; 2] {
        let old = self.objects.remove(key).map(|old| old.placement(shape)).unwrap_or_default();
        for value in &old.values {
            if self.index.get_mut(value).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
                self.index.remove(value);
            }
        }
        for key in &old.keys {
            match self.keys.get_mut(key) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = self.keys.remove(key),
            }
        }
        let new = slot.as_ref().map(|slot| slot.placement(shape)).unwrap_or_default();
        for value in &new.values {
            self.index.entry(value.clone()).or_default().insert(key.clone());
        }
        for key in &new.keys {
            *self.keys.entry(key.clone()).or_default() += 1;
        }
        self.objects.extend(slot.map(|slot| (key.clone(), slot)));
        [old, new]
    }

    pub fn indexed(&self, index: usize, value: &str) -> impl Iterator<Item = &Key> {
        self.index.get(&(index, value.to_owned())).into_iter().flatten()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn shape() -> Shape<u8> {
        let mut shape = Shape::default();
        shape.keys.push(Box::new(|object: &Object<u8>| vec![(10 / object.data).to_string().into()]));
        shape.indexes.push(("value", Box::new(|object| vec![object.data.to_string()])));
        shape
    }

    fn known(data: u8, version: &str) -> Slot<u8> {
        Slot::Known(Arc::new(Object { data, resource_version: version.into(), ..Object::default() }))
    }

    #[test]
    fn a_panic_in_a_mapping_is_contained() {
        assert!(shape().place(&Object::default()).is_none());
    }

    #[test]
    fn a_new_version_with_equal_fields_is_no_difference() {
        assert!(!differs(Some(&known(1, "1")), Some(&known(1, "2"))));
        assert!(differs(Some(&known(1, "1")), Some(&known(2, "2"))));
        let recreated = Slot::Known(Arc::new(Object { data: 1, uid: "new".into(), ..Object::default() }));
        assert!(differs(Some(&known(1, "1")), Some(&recreated)));
    }

    proptest! {
            #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

            #[test]
            fn indexes_and_keys_depend_only_on_the_objects_now_held(
                changes in prop::collection::vec(("[a-d]", prop::option::of(1..4u8)), 0..40),
            ) {
    let shape = shape();
    let mut table = Table::default();
    let mut rebuilt = Table::default();
                for (name, data) in &changes {
                    table.set(&shape, &name.as_str().into(), data.map(|data| known(data, "")));
                }
                for (name, data) in changes.into_iter().collect::<HashMap<_, _>>() {
                    rebuilt.set(&shape, &name.into(), data.map(|data| known(data, "")));
                }
                prop_assert_eq!((table.index, table.keys), (rebuilt.index, rebuilt.keys));
            }
        }
}
