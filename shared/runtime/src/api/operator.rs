//! Declaring an operator: the kind that it manages, the kinds that it owns, and its clean-ups.

use std::{fmt::Display, sync::Arc};

use futures::TryFutureExt;
use kubebus_protocol::{Feed, Verb};
use serde::Serialize;

use super::{declaration::Declaration, worker::Worker};
use crate::{
    cache::{Data, Store},
    model::{Kind, Managed, Object},
    pass::CleanUp,
};

impl Worker {
    /// Declares the feed of a type that knows its kind.
    pub fn watch<K: Kind + Data>(&mut self) -> Declaration<'_, K, Feed> {
        let feed = self.grants.feed_of::<K>();
        self.feed(feed)
    }

    /// Declares the kind that this worker is the controller for. Each object is a key, and can begin a
    /// [plan](Object::plan) with children, a finalizer and a status.
    pub fn manage<K: Kind + Data>(&mut self) -> Declaration<'_, Managed<K>, Feed> {
        let feed = self.grants.feed_of::<K>();
        self.feed(feed).managed()
    }

    /// Declares a kind of [child](crate::Plan::children). The store has only the objects that this worker made.
    pub fn own<K: Kind + Data>(&mut self) -> Declaration<'_, K, Feed> {
        self.watch().owned()
    }

    /// Declares what the worker does to a kind that it does not follow, as [`Declaration::may`] does.
    pub fn may<K: Kind>(&mut self, verbs: impl IntoIterator<Item = Verb>) {
        let feed = self.grants.feed_of::<K>();
        verbs.into_iter().for_each(|verb| self.grants.allow(&feed, "", verb));
    }

    /// Declares what must be done before `finalizer` is removed from an object that is being deleted.
    ///
    /// `work` may await, for up to a minute. It is retried until it succeeds, and may run again after that, so
    /// it must be safe to repeat. It does not run in a shadow, or while the worker is paused or held.
    pub fn clean_up<K: Data, F, E: Display + 'static>(
        &mut self,
        store: &Store<Managed<K>>,
        finalizer: &str,
        work: impl Fn(Arc<Object<Managed<K>>>) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = Result<(), E>> + Send + 'static,
    {
        let work = Arc::new(work);
        let work = move |object| work(object).map_err(|error| error.to_string());
        self.upkeep.clean_ups.push(CleanUp::new(store.clone(), finalizer, work));
    }

    /// Declares a CustomResourceDefinition, which `--print-crds` prints.
    pub fn crd(&mut self, definition: impl Serialize) {
        self.crds.extend(serde_json::to_value(definition));
    }
}
