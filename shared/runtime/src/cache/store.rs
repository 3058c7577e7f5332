//! Stores: the warm cache of a feed, and reading it.

use std::{
    any::Any,
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use educe::Educe;
use kubebus_bus::feed::Status;
use kubebus_protocol::{Feed, FeedState};
use parking_lot::{RwLock, RwLockReadGuard};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::table::{Shape, Slot, Table};
use crate::model::{Key, Object, Unknown};

/// The cache of one feed. In a pass, read it through the [`Context`](crate::Context), so that a change
/// runs the key again; the methods here are for webhooks and background tasks.
#[derive(Educe)]
#[educe(Clone(bound(false)))]
pub struct Store<T> {
    pub(crate) cache: Arc<Cache<T>>,
    last_known: bool,
}

pub(crate) struct Cache<T> {
    pub id: u64,
    pub feed: Feed,
    pub shape: Arc<Shape<T>>,
    pub state: RwLock<State<T>>,
    pub changes: watch::Sender<()>,
    pub stop: CancellationToken,
}

#[derive(Educe)]
#[educe(Default(bound(false)))]
pub(crate) struct State<T> {
    pub table: Table<T>,
    pub status: Status,
    /// Whether the table was ever complete.
    pub loaded: bool,
    /// The table reflects every change up to this resourceVersion.
    pub reflects: u64,
}

/// An object as the API server has it. One pass reads this in place of a cache that is late with it.
pub(crate) struct Correction {
    pub store: u64,
    pub key: Key,
    /// An `Option<Slot<T>>`, for the `T` of that store.
    pub slot: Box<dyn Any + Send + Sync>,
}

impl<T: 'static> Store<T> {
    pub(crate) fn new(feed: Feed, shape: Arc<Shape<T>>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let state = RwLock::default();
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let changes = watch::Sender::new(());
        Self {
            cache: Arc::new(Cache { id, feed, shape, state, changes, stop: CancellationToken::new() }),
            last_known: false,
        }
    }

    /// The feed.
    pub fn feed(&self) -> &Feed {
        &self.cache.feed
    }

    /// The same cache, read as it last was while its feed is stalled, forbidden or loading again. Reads
    /// are unknown only until it is first complete. What it shows may be out of date, so never delete or
    /// forget anything because of it.
    pub fn last_known(&self) -> Self {
        Self { cache: self.cache.clone(), last_known: true }
    }

    /// A receiver that changes when an object's declared fields or the feed's status do.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.cache.changes.subscribe()
    }

    /// The apiVersion at which the kind is served, or `None` if the cluster has no such kind.
    pub fn served(&self) -> Result<Option<String>, Unknown> {
        Ok(Some(self.view(&[])?.state.status.api_version.clone()).filter(|version| !version.is_empty()))
    }

    /// One object, or `None` if it is absent.
    pub fn get(&self, key: &Key) -> Result<Option<Arc<Object<T>>>, Unknown> {
        self.view(&[])?.get(key)
    }

    /// The objects under one value of a declared index, in the order of their keys.
    pub fn list(&self, index: &str, value: impl AsRef<str>) -> Result<Vec<Arc<Object<T>>>, Unknown> {
        self.view(&[])?.list(self.index(index)?, value.as_ref())
    }

    /// Every object, in the order of their keys.
    pub fn all(&self) -> Result<Vec<Arc<Object<T>>>, Unknown> {
        self.view(&[])?.all()
    }

    pub(crate) fn index(&self, name: &str) -> Result<usize, Unknown> {
        self.cache.shape.indexes.iter().position(|(known, _)| *known == name).ok_or_else(|| {
            tracing::error!(feed = %self.feed(), "the worker reads the index {name:?}, which it did not declare");
            Unknown::new(self.feed(), format_args!("there is no index {name:?}"), FeedState::Forbidden)
        })
    }

    pub(crate) fn view<'a>(&'a self, corrections: &'a [Correction]) -> Result<View<'a, T>, Unknown> {
        let state = self.cache.state.read();
        if state.status.state.is_complete() || (self.last_known && state.loaded) {
            return Ok(View { cache: &self.cache, state, corrections });
        }
        let Status { detail, state, .. } = &state.status;
        Err(Unknown::new(self.feed(), if detail.is_empty() { state.as_str() } else { detail }, *state))
    }
}

/// A readable cache, with the corrections of one pass laid over it.
pub(crate) struct View<'a, T> {
    cache: &'a Cache<T>,
    state: RwLockReadGuard<'a, State<T>>,
    corrections: &'a [Correction],
}

impl<T: 'static> View<'_, T> {
    fn corrected(&self) -> impl Iterator<Item = (&Key, Option<&Slot<T>>)> {
        let own = self.corrections.iter().filter(|correction| correction.store == self.cache.id);
        own.filter_map(|correction| {
            Some((&correction.key, correction.slot.downcast_ref::<Option<Slot<T>>>()?.as_ref()))
        })
    }

    pub fn get(&self, key: &Key) -> Result<Option<Arc<Object<T>>>, Unknown> {
        let corrected = self.corrected().find(|(corrected, _)| *corrected == key);
        let slot = corrected.map_or_else(|| self.state.table.objects.get(key), |(_, slot)| slot);
        slot.map(|slot| slot.read(&self.cache.feed, key).cloned()).transpose()
    }

    pub fn list(&self, index: usize, value: &str) -> Result<Vec<Arc<Object<T>>>, Unknown> {
        let mut keys: BTreeSet<_> = self.state.table.indexed(index, value).collect();
        for (key, slot) in self.corrected() {
            let placed = slot.map(|slot| slot.placement(&self.cache.shape)).unwrap_or_default();
            let listed = placed.values.iter().any(|(at, listed)| *at == index && listed == value);
            _ = if listed { keys.insert(key) } else { keys.remove(key) };
        }
        self.collect(keys)
    }

    pub fn all(&self) -> Result<Vec<Arc<Object<T>>>, Unknown> {
        self.collect(self.state.table.objects.keys().chain(self.corrected().map(|(key, _)| key)).collect())
    }

    fn collect(&self, keys: BTreeSet<&Key>) -> Result<Vec<Arc<Object<T>>>, Unknown> {
        keys.into_iter().filter_map(|key| self.get(key).transpose()).collect()
    }
}
