//! Declaring one feed, or one set of feeds.

use std::sync::Arc;

use kubebus_protocol::{Feed, Verb};

use super::worker::Worker;
use crate::{
    cache::{Data, FeedSet, Shape, Store},
    model::{Key, Object},
    pass::{Child, WORKER_LABEL},
};

/// A feed or a set of feeds being declared. `T` is a narrow struct with only the fields that the worker
/// reads; it must be `Deserialize + PartialEq`.
///
/// ```
/// use kubebus_runtime::{Feed, Key, Metadata, Worker};
///
/// #[derive(serde::Deserialize, PartialEq)]
/// struct Pod {
///     metadata: Metadata,
/// }
///
/// // One key for each namespace that has pods, and an index to list a namespace's pods by.
/// let pods = Worker::new("pod-counter", "1.0.0")
///     .feed::<Pod>(Feed::new("v1", "Pod"))
///     .keys(|pod| [Key::from(pod.namespace.as_str())])
///     .index("namespace", |pod| [pod.namespace.clone()])
///     .build();
/// ```
#[must_use = "a feed is followed only once it is built"]
pub struct Declaration<'w, T, Source> {
    worker: &'w mut Worker,
    source: Source,
    pub(crate) shape: Shape<T>,
    /// Each subresource and verb that the worker may use on the feed's objects.
    rights: Vec<(&'static str, Verb)>,
    is_of_children: bool,
}

impl<'w, T: Data, Source> Declaration<'w, T, Source> {
    pub(super) fn new(worker: &'w mut Worker, source: Source) -> Self {
        Self { worker, source, shape: Shape::default(), rights: Vec::new(), is_of_children: false }
    }

    /// Says which keys an object stands for. They exist while the object does. When it changes, the keys
    /// of both its old and its new state run. A feed that is only read needs no keys, as reads are tracked.
    pub fn keys<I: IntoIterator<Item = Key>>(
        mut self,
        keys: impl Fn(&Object<T>) -> I + Send + Sync + 'static,
    ) -> Self {
        self.shape.keys.push(Box::new(move |object| keys(object).into_iter().collect()));
        self
    }

    /// Adds an index, for [`Context::list`]. An object may have any number of values in it.
    pub fn index<I>(
        mut self,
        name: &'static str,
        values: impl Fn(&Object<T>) -> I + Send + Sync + 'static,
    ) -> Self
    where
        I: IntoIterator<Item: AsRef<str>>,
    {
        let values = move |object: &Object<T>| {
            values(object).into_iter().map(|value| value.as_ref().to_owned()).collect()
        };
        self.shape.indexes.push((name, Box::new(values)));
        self
    }
}

impl<T: Data> Declaration<'_, T, Feed> {
    /// Narrows the feed that a type declared, as in `.narrow(|feed| feed.namespace("shop"))`.
    pub fn narrow(self, narrow: impl FnOnce(Feed) -> Feed) -> Self {
        Self { source: narrow(self.source), ..self }
    }

    /// Declares what the worker does to these objects, for its [chart values](Worker::chart_values). Each verb
    /// brings the right to get them too.
    pub fn may(self, verbs: impl IntoIterator<Item = Verb>) -> Self {
        self.may_on("", verbs)
    }

    /// As [`Self::may`], for a subresource such as `status` or `scale`.
    pub fn may_on(mut self, subresource: &'static str, verbs: impl IntoIterator<Item = Verb>) -> Self {
        self.rights.extend(verbs.into_iter().map(|verb| (subresource, verb)));
        self
    }

    pub(crate) fn managed(self) -> Self {
        let declaration = self.keys(|object| [object.key()]).may([Verb::Patch, Verb::Event]);
        // Some clusters demand the last from whoever makes a child block its owner's deletion.
        declaration.may_on("status", [Verb::Patch]).may_on("finalizers", [Verb::Replace])
    }

    pub(crate) fn owned(self) -> Self {
        Self { is_of_children: true, ..self.may([Verb::Create, Verb::Apply, Verb::Delete]) }
    }

    /// Finishes the declaration. The feed is followed once the worker runs.
    pub fn build(self) -> Store<T> {
        let Self { worker, source: mut feed, shape, rights, is_of_children } = self;
        if is_of_children {
            let comma = if feed.labels.is_empty() { "" } else { "," };
            feed.labels = format!("{}{comma}{WORKER_LABEL}={}", feed.labels, worker.name);
            let controller = |child: &Object<Child>| child.controller().map(|owner| owner.uid.clone());
            let children = worker.feed(feed.clone()).index(Child::BY_CONTROLLER, controller).build();
            worker.upkeep.children.push(children);
        }
        rights.into_iter().for_each(|(subresource, verb)| worker.grants.allow(&feed, subresource, verb));
        let store = Store::new(feed, Arc::new(shape));
        worker.registry.add(store.cache.clone());
        worker.declared.push(store.cache.clone());
        store
    }
}

impl<T: Data> Declaration<'_, T, ()> {
    /// Finishes the declaration of a set, which begins empty.
    pub fn build(self) -> FeedSet<T> {
        let set = FeedSet::new(self.worker.registry.clone(), self.shape);
        let swept = set.clone();
        self.worker.sweeps.push(Box::new(move || swept.sweep()));
        set
    }
}
