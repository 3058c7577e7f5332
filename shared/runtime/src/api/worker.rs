//! Declaring a worker, and running one replica of it.

use std::{convert::Infallible, sync::Arc};

use kubebus_bus::{Claims, Host, Member, Role};
use kubebus_protocol::{Feed, Spread, feed::Invalid};

use super::{fitness, handle::Handle};
use crate::{
    cache::{AnyCache, Data, FeedSet, Registry, Shape, Store, UNUSED_FOR},
    model::{Halt, Key, Object, Plan},
    pass::{Context, Dispatcher, Reconcile},
    write::Writer,
};

/// Why a worker cannot run. A server that is down is no error: the worker waits for it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A declared feed is malformed.
    #[error("cannot follow a feed: {0}")]
    Feed(#[from] Invalid),
    /// The bus's flags or its server will not do.
    #[error(transparent)]
    Bus(#[from] kubebus_bus::Error),
}

struct Pure<F>(F);

impl<F: Fn(&Context) -> Result<Plan, Halt> + Send + Sync + 'static> Reconcile for Pure<F> {
    type Memory = ();

    async fn reconcile(&self, cx: &Context, _: &mut ()) -> Result<Plan, Halt> {
        self.0(cx)
    }
}

/// A worker being declared.
pub struct Worker {
    name: String,
    version: String,
    registry: Arc<Registry>,
    concurrency: usize,
    declared: Vec<Arc<dyn AnyCache>>,
    sweeps: Vec<Box<dyn Fn() + Send + Sync>>,
}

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
    shape: Shape<T>,
}

impl<T: Data, Source> Declaration<'_, T, Source> {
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
    /// Finishes the declaration. The feed is followed once the worker runs.
    pub fn build(self) -> Store<T> {
        let store = Store::new(self.source, Arc::new(self.shape));
        self.worker.registry.add(store.cache.clone());
        self.worker.declared.push(store.cache.clone());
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

impl Worker {
    /// Begins a worker. Its name is its identity on the bus and in the cluster, and must be a DNS label.
    pub fn new(name: &str, version: &str) -> Self {
        Self {
            name: name.into(),
            version: version.into(),
            registry: Arc::default(),
            concurrency: 16,
            declared: Vec::new(),
            sweeps: Vec::new(),
        }
    }

    /// Sets how many keys one replica reconciles at once. The default is 16.
    ///
    /// A pass that has waited 1.5 s for the writer does not count, so that a few slow calls do not stop the
    /// other keys. With 1, there is only ever one pass.
    pub fn concurrency(self, keys: usize) -> Self {
        Self { concurrency: keys.max(1), ..self }
    }

    /// Declares a feed.
    pub fn feed<T: Data>(&mut self, feed: Feed) -> Declaration<'_, T, Feed> {
        Declaration { worker: self, source: feed, shape: Shape::default() }
    }

    /// Declares a set of feeds that will be chosen at run time.
    pub fn feed_set<T: Data>(&mut self) -> Declaration<'_, T, ()> {
        Declaration { worker: self, source: (), shape: Shape::default() }
    }

    /// A way to reach the worker from outside a pass.
    pub fn handle(&self) -> Handle {
        Handle { registry: self.registry.clone(), version: self.version.clone() }
    }

    /// Runs one replica until the host shuts down. `decide` is called for each key that may need work,
    /// and must do no I/O.
    pub async fn run(
        self,
        host: Host,
        decide: impl Fn(&Context) -> Result<Plan, Halt> + Send + Sync + 'static,
    ) -> Result<(), Error> {
        self.run_with(host, Pure(decide)).await
    }

    /// Runs one replica of a [`Reconcile`] until the host shuts down.
    pub async fn run_with(self, host: Host, reconciler: impl Reconcile) -> Result<(), Error> {
        let Self { name, version, registry, .. } = &self;
        let _stop_feeds = registry.stopped.clone().drop_guard();
        self.declared.iter().try_for_each(|cache| cache.feed().validate())?;
        let loaded = host.health.check(format!("{name}: feeds"));
        let Some(bus) = host.connect(name, Role::Worker).await? else { return Ok(()) };
        if host.shadow {
            tracing::info!(worker = name, "running as a shadow: every write is a dry run");
        }
        registry.start(&bus);
        let member = Member::join(&bus, host.member, version, true, &host.health);
        let dispatcher =
            Dispatcher::new(registry.clone(), Writer::new(bus, version), reconciler, self.concurrency);
        let claims = Claims::start(&member, Spread::Even);
        let unstuck = host.health.check(format!("{name}: passes"));
        tokio::select! {
            () = dispatcher.run(&member, &claims, unstuck, &host.shutdown) => {}
            never = fitness::keep(&self.declared, &member, claims.roster(), &loaded) => match never {},
            never = self.retire_unused_feeds() => match never {},
        }
        drop(claims);
        member.leave().await;
        Ok(())
    }

    async fn retire_unused_feeds(&self) -> Infallible {
        loop {
            tokio::time::sleep(UNUSED_FOR).await;
            self.sweeps.iter().for_each(|sweep| sweep());
        }
    }
}
