//! Declaring a worker, and running one replica of it.

use std::{convert::Infallible, sync::Arc};

use kubebus_bus::{Claims, Host, Member, Role};
use kubebus_protocol::{Feed, Spread, feed::Invalid, grant::GRANTS};
use serde_json::Value;

use super::{admission::Hooks, declaration::Declaration, fitness, grants::Grants, handle::Handle};
use crate::{
    cache::{AnyCache, Data, Registry, UNUSED_FOR},
    model::{Halt, Plan},
    pass::{Context, Dispatcher, Reconcile, Recorder, Replica, Upkeep},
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

pub(super) struct Pure<F>(pub F);

impl<F: Fn(&Context) -> Result<Plan, Halt> + Send + Sync + 'static> Reconcile for Pure<F> {
    type Memory = ();

    async fn reconcile(&self, cx: &Context, _: &mut ()) -> Result<Plan, Halt> {
        self.0(cx)
    }
}

/// A worker being declared.
pub struct Worker {
    pub(super) name: String,
    version: String,
    pub(crate) registry: Arc<Registry>,
    concurrency: usize,
    pub(super) declared: Vec<Arc<dyn AnyCache>>,
    pub(super) sweeps: Vec<Box<dyn Fn() + Send + Sync>>,
    pub(crate) upkeep: Upkeep,
    pub(crate) grants: Grants,
    pub(crate) hooks: Hooks,
    pub(super) crds: Vec<Value>,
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
            upkeep: Upkeep { worker: name.into(), ..Upkeep::default() },
            grants: Grants::default(),
            hooks: Hooks::default(),
            crds: Vec::new(),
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
        Declaration::new(self, feed)
    }

    /// Declares a set of feeds that will be chosen at run time.
    pub fn feed_set<T: Data>(&mut self) -> Declaration<'_, T, ()> {
        Declaration::new(self, ())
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
    pub async fn run_with(mut self, host: Host, reconciler: impl Reconcile) -> Result<(), Error> {
        let upkeep = std::mem::take(&mut self.upkeep);
        let Self { name, version, registry, .. } = &self;
        let _stop_feeds = registry.stopped.clone().drop_guard();
        self.declared.iter().try_for_each(|cache| cache.feed().validate())?;
        let loaded = host.health.check(format!("{name}: feeds"));
        let Some(bus) = host.connect(name, Role::Worker).await? else { return Ok(()) };
        if host.shadow {
            tracing::info!(worker = name, "running as a shadow: every write is a dry run");
        }
        if !self.hooks.is_empty() {
            tracing::warn!("the webhooks are not served, because only `Program::run` serves them");
        }
        registry.start(&bus);
        let member = Member::join(&bus, host.member, version, true, &host.health);
        member.set_or_remove_detail(GRANTS, self.grants.to_detail());
        let writer = Writer::new(bus.clone(), version);
        let replica =
            Arc::new(Replica { registry: registry.clone(), writer, upkeep, recorder: Recorder::default() });
        let dispatcher = Dispatcher::new(replica.clone(), reconciler, self.concurrency);
        let claims = Claims::start(&member, Spread::Even);
        let unstuck = host.health.check(format!("{name}: passes"));
        tokio::select! {
            () = dispatcher.run(&member, &claims, unstuck, &host.shutdown) => {}
            never = fitness::keep(&self.declared, &member, claims.roster(), &loaded) => match never {},
            never = replica.recorder.listen(&bus, &registry.schedule) => match never {},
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
