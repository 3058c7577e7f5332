//! A worker and some objects, with no server.

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
    sync::Arc,
    time::Duration,
};

use futures::executor::block_on;
use jiff::Timestamp;
use kubebus_protocol::{Intent, Refusal, Target, Verb};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;

use super::{
    objects::{Id, is_kind},
    writes::Cluster,
};
use crate::{
    api::Worker,
    cache::Registry,
    model::{Halt, Key, Plan, RecordedPass},
    pass::{Checks, Context, Link, Reconcile, Upkeep},
};

const MAX_ROUNDS: usize = 50;
/// 2025-01-01T00:00:00Z, so that a test does not depend on when it runs.
const START: i64 = 1_735_689_600;

type Decide = Box<dyn FnMut(&Context) -> Result<Plan, Halt>>;

/// Why a test cannot go on. `Debug` shows the same text as `Display`, for `unwrap` and `?`.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The text or the object will not do.
    #[error("{0}")]
    BadInput(String),
    /// Nothing more is written, but the pass over this key does not finish.
    #[error("the pass over {0} does not finish: {1}")]
    Halted(Key, #[source] Halt),
    /// The worker keeps writing. This is one of its last writes.
    #[error("the worker never settles: after {MAX_ROUNDS} rounds it still sends a {} of {}: {}", .0.verb.as_str(), .0.target, .0.body)]
    Restless(Box<Intent>),
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Runs a worker's passes over objects in memory.
///
/// The objects get a uid, a resourceVersion and a generation, and finalizers and owners work as in a cluster.
/// There are no defaults, no validation, no webhooks and no other controllers. A clean-up is not run, but counts
/// as done. If the worker declares any rights, it has only those.
pub struct Offline {
    registry: Arc<Registry>,
    upkeep: Upkeep,
    decide: Decide,
    cluster: Arc<Mutex<Cluster>>,
    has_had_a_key: bool,
}

impl Offline {
    /// Takes the worker and the function that [`Worker::run`] would. The clock stands at 2025-01-01T00:00:00Z.
    pub fn new(worker: Worker, decide: impl FnMut(&Context) -> Result<Plan, Halt> + 'static) -> Self {
        let mut cluster = Cluster::default();
        cluster.grants = worker.grants;
        cluster.objects.now = Timestamp::from_second(START).unwrap_or_default();
        let cluster = Arc::new(Mutex::new(cluster));
        Self {
            registry: worker.registry,
            upkeep: worker.upkeep,
            decide: Box::new(decide),
            cluster,
            has_had_a_key: false,
        }
    }

    /// As [`Self::new`], for a [`Reconcile`]. If it awaits Tokio's I/O, enter a multi-threaded runtime first.
    pub fn with(worker: Worker, reconciler: impl Reconcile) -> Self {
        let mut memories = HashMap::new();
        Self::new(worker, move |cx| {
            block_on(reconciler.reconcile(cx, memories.entry(cx.key().clone()).or_default()))
        })
    }

    /// Adds an object, or replaces the one of its name.
    pub fn add(&mut self, object: impl Serialize) -> Result<(), Error> {
        let object = serde_json::to_value(object).map_err(|error| Error::BadInput(error.to_string()))?;
        let target = Target::of(&object);
        if [&target.api_version, &target.kind, &target.name].iter().any(|part| part.is_empty()) {
            return Err(Error::BadInput(format!(
                "an object needs an apiVersion, a kind and a metadata.name: {object}"
            )));
        }
        if let Some(namespace) =
            object["metadata"].get("namespace").filter(|it| !it.is_string() && !it.is_null())
        {
            return Err(Error::BadInput(format!(
                "{target}: its namespace is {namespace}, which is not text; quote it"
            )));
        }
        self.cluster.lock().objects.store(object);
        Ok(())
    }

    /// Adds each document of a YAML or JSON text, and each item of a `List`, as `kubectl get -o yaml` prints.
    pub fn add_yaml(&mut self, text: &str) -> Result<(), Error> {
        let documents =
            serde_saphyr::from_multiple::<Value>(text).map_err(|error| Error::BadInput(error.to_string()))?;
        documents.iter().try_for_each(|document| match document["items"].as_array() {
            Some(items) if document["kind"] == "List" => items.iter().try_for_each(|item| self.add(item)),
            _ => self.add(document),
        })
    }

    /// One object. The kind is `Deployment`, or where that is not enough `Deployment.apps`.
    pub fn get(&self, kind: &str, key: &str) -> Option<Value> {
        Some(self.find(kind, key).ok()?.1)
    }

    /// The objects of a kind, in the order of their keys.
    pub fn list(&self, kind: &str) -> Vec<Value> {
        let cluster = self.cluster.lock();
        cluster
            .objects
            .all
            .iter()
            .filter(|(id, _)| is_kind(id, kind))
            .map(|(_, object)| object.clone())
            .collect()
    }

    /// Changes an object by a merge patch, as a user or another controller would. It may set the status too.
    pub fn patch(&mut self, kind: &str, key: &str, patch: Value) -> Result<(), Error> {
        let (_, mut object) = self.find(kind, key)?;
        json_patch::merge(&mut object, &patch);
        self.add(object)
    }

    /// Asks for an object's deletion.
    pub fn delete(&mut self, kind: &str, key: &str) -> Result<(), Error> {
        let (id, _) = self.find(kind, key)?;
        self.cluster.lock().objects.delete(&id);
        Ok(())
    }

    fn find(&self, kind: &str, key: &str) -> Result<(Id, Value), Error> {
        let cluster = self.cluster.lock();
        let found = cluster.objects.all.iter().find(|(id, _)| is_kind(id, kind) && id.1.as_str() == key);
        let absent = || Error::BadInput(format!("there is no {kind} {key}"));
        found.map(|(id, object)| (id.clone(), object.clone())).ok_or_else(absent)
    }

    /// Refuses the worker's writes to one object from now on, or with `None` allows them again.
    pub fn refuse(&mut self, kind: &str, key: &str, refusal: impl Into<Option<Refusal>>) {
        let refusals = &mut self.cluster.lock().refusals;
        let object = (kind.to_owned(), Key::from(key));
        refusals.remove(&object);
        refusals.extend(refusal.into().map(|refusal| (object, refusal)));
    }

    /// Sets the clock. It moves only when it is told to.
    pub fn set_time(&mut self, now: Timestamp) {
        self.cluster.lock().objects.now = now;
    }

    /// Moves the clock on.
    pub fn advance(&mut self, by: Duration) {
        let now = &mut self.cluster.lock().objects.now;
        *now = now.checked_add(by).unwrap_or(Timestamp::MAX);
    }

    /// The context of a pass over `key`, for calling a part of the worker's function.
    pub fn context(&self, key: &str) -> Context {
        let now = self.fill_caches();
        Context::new(self.registry.clone(), Link::Offline(self.cluster.clone()), key.into(), now)
    }

    /// Gives the time.
    fn fill_caches(&self) -> Timestamp {
        let mut cluster = self.cluster.lock();
        self.registry.caches().iter().for_each(|cache| cluster.fill(&**cache));
        cluster.objects.now
    }

    /// Runs one pass, and gives its plan without carrying it out.
    pub fn pass(&mut self, key: &str) -> Result<Plan, Halt> {
        let cx = self.context(key);
        (self.decide)(&cx)
    }

    /// Runs every key and carries out its plan, until a whole round writes nothing. Gives the writes that were
    /// made. Events and heartbeats do not count as unrest, and timers do not fire.
    pub fn settle(&mut self) -> Result<Vec<Intent>, Error> {
        self.cluster.lock().writes.clear();
        let mut checks = HashMap::<Key, Checks>::new();
        let mut round = 0;
        loop {
            round += 1;
            let before = self.cluster.lock().writes.len();
            let mut halted = None;
            let mut is_unfinished = false;
            for key in self.keys()? {
                let cx = self.context(key.as_str());
                let decided = (self.decide)(&cx);
                let checks = checks.entry(key.clone()).or_default();
                let halt = block_on(self.upkeep.carry_out(&cx, decided, checks)).err();
                is_unfinished |= std::mem::take(&mut checks.needs_another_pass);
                halted = halted.or(halt.map(|halt| Error::Halted(key, halt)));
            }
            let writes = &self.cluster.lock().writes;
            match writes[before..].iter().find(|write| write.verb != Verb::Event && !write.heartbeat) {
                None if is_unfinished && round < MAX_ROUNDS => {}
                None => return halted.map_or_else(|| Ok(writes.clone()), Err),
                Some(write) if round >= MAX_ROUNDS => return Err(Error::Restless(Box::new(write.clone()))),
                Some(_) => {}
            }
        }
    }

    /// The keys to run. A test in which a mistake in the objects leaves some out would pass for no reason.
    fn keys(&mut self) -> Result<BTreeSet<Key>, Error> {
        self.fill_caches();
        if let Some(unknown) = self.registry.caches().iter().find_map(|cache| cache.unreadable()) {
            return Err(Error::BadInput(unknown.to_string()));
        }
        let keys = BTreeSet::from_iter(self.registry.keys());
        self.has_had_a_key |= !keys.is_empty();
        let why = "no object stands for a key, so nothing would run; check each one's apiVersion, kind and namespace";
        if self.has_had_a_key { Ok(keys) } else { Err(Error::BadInput(why.into())) }
    }

    /// Runs a recorded pass again, at its time and with its reads and answers, and gives the plan. Anything else
    /// that the worker reads is unknown. The objects of this test play no part.
    pub fn replay(&mut self, pass: &RecordedPass) -> Result<Plan, Halt> {
        let link = Link::Offline(Arc::new(pass.clone()));
        let cx = Context::new(self.registry.clone(), link, pass.key.as_str().into(), pass.time);
        // The replay fills the caches in its own way.
        self.cluster.lock().objects.revision += 1;
        (self.decide)(&cx)
    }
}
