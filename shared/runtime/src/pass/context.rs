//! What a pass sees: its key, the time, and tracked reads.

use std::{pin::pin, sync::Arc, time::Duration};

use jiff::Timestamp;
use kubebus_bus::Claim;
use kubebus_protocol::{Cause, Code, Done, Feed, Intent, Refusal, Request, Target};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use crate::{
    cache::{Correction, Data, FeedSet, Registry, Store, View},
    model::{Halt, Key, Object, Stop, Unknown},
    schedule::{Part, Topic},
    write::{PendingWrite, Writer, decode, found},
};

/// A little longer than the writer takes to find that a call is slow, and to limit those like it.
const STEP_ASIDE_AFTER: Duration = Duration::from_millis(1500);

/// What a pass has sent.
#[derive(Default)]
pub(crate) struct Sent {
    pub pending: Vec<PendingWrite>,
    /// Whether there was a write that is not a heartbeat.
    pub wrote: bool,
    /// Whether an intent was about a Secret, whose values a refusal may quote.
    pub about_a_secret: bool,
}

/// One pass over one key. When anything read through it changes, the key runs again.
pub struct Context {
    pub(crate) registry: Arc<Registry>,
    pub(crate) writer: Writer,
    pub(crate) claim: Claim,
    pub(crate) key: Key,
    pub(crate) cause: Cause,
    pub(crate) now: Timestamp,
    pub(crate) corrections: Vec<Correction>,
    pub(crate) answers: Vec<(Intent, Result<Done, Refusal>)>,
    pub(crate) sent: Mutex<Sent>,
}

impl Context {
    /// The key being reconciled.
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// The wall-clock time at which the pass began.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// One object, or `None` if it is absent.
    pub fn get<T: Data>(&self, store: &Store<T>, key: &Key) -> Result<Option<Arc<Object<T>>>, Unknown> {
        self.view(store, Part::Object(key))?.get(key)
    }

    /// The objects under one value of a declared index, in the order of their keys.
    pub fn list<T: Data>(
        &self,
        store: &Store<T>,
        index: &str,
        value: impl AsRef<str>,
    ) -> Result<Vec<Arc<Object<T>>>, Unknown> {
        let index = store.index(index)?;
        let value = value.as_ref();
        self.view(store, Part::Indexed(index, value))?.list(index, value)
    }

    /// Every object, in the order of their keys. Any change in the feed then runs this key again.
    pub fn all<T: Data>(&self, store: &Store<T>) -> Result<Vec<Arc<Object<T>>>, Unknown> {
        self.view(store, Part::Everything)?.all()
    }

    /// The apiVersion at which a store's kind is served, or `None` if the cluster has no such kind.
    /// Other reads of a kind that is not served find no objects.
    pub fn served<T: Data>(&self, store: &Store<T>) -> Result<Option<String>, Unknown> {
        self.registry.schedule.note(&self.key, Part::Status.of(store.cache.id));
        store.served()
    }

    /// The store of one of a set's feeds, which is started if need be and runs while some key reads it.
    pub fn store<T: Data>(&self, set: &FeedSet<T>, feed: &Feed) -> Result<Store<T>, Unknown> {
        let store = set.start(feed, false).or_else(|_| {
            // The key must wait for room. There may have been some just before this note, so try again.
            self.registry.schedule.note(&self.key, Topic::ROOM_FOR_A_FEED);
            set.start(feed, false)
        })?;
        self.registry.schedule.note(&self.key, Part::Use.of(store.cache.id));
        Ok(store)
    }

    fn view<'a, T: Data>(&'a self, store: &'a Store<T>, part: Part<'_>) -> Result<View<'a, T>, Unknown> {
        self.registry.schedule.note(&self.key, part.of(store.cache.id));
        store.view(&self.corrections).or_else(|_| {
            // The key must wait for the feed. It may have become live just before this note, so look again.
            self.registry.schedule.note(&self.key, Part::Status.of(store.cache.id));
            store.view(&self.corrections)
        })
    }

    /// Reads an object from the API server. Feeds are not ordered with one another, so confirm with this
    /// before deleting or forgetting anything because of another object's state or absence.
    ///
    /// A kind that is not served halts the pass; it does not read as absent. The read is not tracked.
    pub fn fresh<T: DeserializeOwned>(&self, target: Target) -> Result<Option<Object<T>>, Halt> {
        Ok(found(self.ask(Intent::get(target))?)?.as_ref().map(decode).transpose()?)
    }

    /// The outcome of a get or a dry run. A transient refusal halts the pass.
    ///
    /// The first call halts the pass. The runtime then gets the answer and calls the worker's function
    /// again, which must ask exactly the same. So the function itself never awaits.
    pub fn ask(&self, intent: Intent) -> Result<Result<Done, Refusal>, Halt> {
        match self.answers.iter().find(|(asked, _)| *asked == intent) {
            Some((_, Err(refusal))) if refusal.code.is_transient() => Err(refusal.clone().into()),
            Some((_, answer)) => Ok(answer.clone()),
            None if intent.is_write() => {
                Err(Halt::failed("only a get or a dry run can be asked; put a write in the plan"))
            }
            None => Err(Halt(Stop::Ask(Box::new(intent)))),
        }
    }

    /// Sends an intent now, under the key's claim, for a [`Reconcile`](crate::Reconcile) that needs the
    /// outcome to go on.
    pub async fn send(&self, intent: Intent) -> Result<Done, Refusal> {
        if !self.claim.is_acting() {
            return Err(Refusal::new(Code::Retry, "this replica is paused until it reaches NATS again"));
        }
        let mut request = Request::from(intent);
        request.claim = Some(self.claim.reference().clone());
        request.cause = self.cause.clone();
        request.key = self.key.to_string();
        let outcome = self.deliver(&mut request).await;
        if outcome.is_ok() {
            tracing::debug!(key = %self.key, "sent {} of {}", request.intent.verb.as_str(), request.intent.target);
        }
        let intent = &request.intent;
        // No cache will ever show a shadow's write.
        let shows = outcome.is_err() || !self.writer.bus.is_shadow();
        let pending =
            if shows { PendingWrite::after(&self.registry.caches(), intent, &outcome) } else { Vec::new() };
        let mut sent = self.sent.lock();
        sent.pending.extend(pending);
        sent.wrote |= intent.is_write() && !intent.heartbeat;
        sent.about_a_secret |= intent.target.is_secret();
        outcome
    }

    /// A pass that waits long for a call lets another key run meanwhile. Not so for a Lease: when those are
    /// slow, more of them at once would only make each miss its short deadline.
    async fn deliver(&self, request: &mut Request) -> Result<Done, Refusal> {
        let is_lease = request.intent.target.kind == "Lease";
        let mut delivering = pin!(self.writer.deliver(request));
        if let Ok(outcome) = tokio::time::timeout(STEP_ASIDE_AFTER, &mut delivering).await {
            return outcome;
        }
        let _aside = (!is_lease).then(|| self.registry.schedule.step_aside());
        delivering.await
    }
}
