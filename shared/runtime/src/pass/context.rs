//! What a pass sees: its key, the time, and tracked reads.

use std::sync::Arc;

use jiff::Timestamp;
use kubebus_protocol::{Cause, Done, Feed, Intent, Refusal, Target};
use serde::de::DeserializeOwned;

use super::{link::Link, tape::Tape};
use crate::{
    cache::{Correction, Data, FeedSet, Registry, Store, View},
    model::{Halt, Key, Object, Query, Stop, Unknown},
    schedule::{Part, Topic},
    write::{decode, found},
};

/// One pass over one key. When anything read through it changes, the key runs again.
///
/// In a test, get one from [`Offline`](crate::testing::Offline).
pub struct Context {
    pub(crate) registry: Arc<Registry>,
    pub(crate) link: Link,
    pub(crate) key: Key,
    pub(crate) now: Timestamp,
    pub(crate) corrections: Vec<Correction>,
    pub(crate) answers: Vec<(Intent, Result<Done, Refusal>)>,
    /// Present while the pass is being recorded.
    pub(crate) tape: Option<Tape>,
}

impl Context {
    pub(crate) fn new(registry: Arc<Registry>, link: Link, key: Key, now: Timestamp) -> Self {
        Self { registry, link, key, now, corrections: Vec::new(), answers: Vec::new(), tape: None }
    }

    /// The key being reconciled.
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// What woke the key. A decision must not rest on it, as changes are merged.
    pub(crate) fn cause(&self) -> Cause {
        if let Link::Live(live) = &self.link { live.cause.clone() } else { Cause::new("takeover") }
    }

    /// The wall-clock time at which the pass began.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// [`Self::now`] in whole seconds, as the types of k8s-openapi take it.
    ///
    /// ```
    /// # use kubebus_runtime::{Plan, Worker, testing::Offline};
    /// # let cx = Offline::new(Worker::new("w", "1"), |_| Ok(Plan::none())).context("key");
    /// let mut status = k8s_openapi::api::batch::v1::CronJobStatus::default();
    /// status.last_schedule_time = Some(cx.time());
    /// assert_eq!(serde_json::json!(status)["lastScheduleTime"], "2025-01-01T00:00:00Z");
    /// ```
    #[cfg(feature = "kube")]
    pub fn time(&self) -> k8s_openapi::apimachinery::pkg::apis::meta::v1::Time {
        k8s_openapi::jiff::Timestamp::from_second(self.now.as_second()).unwrap_or_default().into()
    }

    /// One object, or `None` if it is absent.
    pub fn get<T: Data>(&self, store: &Store<T>, key: &Key) -> Result<Option<Arc<Object<T>>>, Unknown> {
        let read = || self.view(store, Part::Object(key))?.get(key);
        self.observed(store, || Query::Get(key.to_string()), read, Option::as_slice)
    }

    /// The objects under one value of a declared index, in the order of their keys.
    pub fn list<T: Data>(
        &self,
        store: &Store<T>,
        index: &str,
        value: impl AsRef<str>,
    ) -> Result<Vec<Arc<Object<T>>>, Unknown> {
        let place = store.index(index)?;
        let value = value.as_ref();
        let read = || self.view(store, Part::Indexed(place, value))?.list(place, value);
        self.observed(store, || Query::List { index: index.into(), value: value.into() }, read, Vec::as_slice)
    }

    /// Every object, in the order of their keys. Any change in the feed then runs this key again.
    pub fn all<T: Data>(&self, store: &Store<T>) -> Result<Vec<Arc<Object<T>>>, Unknown> {
        self.observed(store, || Query::All, || self.view(store, Part::Everything)?.all(), Vec::as_slice)
    }

    /// The apiVersion at which a store's kind is served, or `None` if the cluster has no such kind.
    /// Other reads of a kind that is not served find no objects.
    pub fn served<T: Data>(&self, store: &Store<T>) -> Result<Option<String>, Unknown> {
        self.registry.schedule.note(&self.key, Part::Status.of(store.cache.id));
        self.observed(store, || Query::Served, || store.served(), |_| &[])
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

    /// Makes a read, with what a test or a recording needs around it.
    fn observed<T: Data, A>(
        &self,
        store: &Store<T>,
        query: impl Fn() -> Query,
        read: impl FnOnce() -> Result<A, Unknown>,
        objects: impl FnOnce(&A) -> &[Arc<Object<T>>],
    ) -> Result<A, Unknown> {
        let feed = store.feed();
        match &self.link {
            Link::Offline(stand_in) => stand_in.prepare(&*store.cache, &query())?,
            Link::Live(live) if feed.kind == "Secret" && !feed.metadata_only => {
                live.sent.lock().about_a_secret = true
            }
            Link::Live(_) => {}
        }
        let answer = read();
        if let Some(tape) = &self.tape {
            tape.note_read(store, query(), answer.as_ref().map(objects));
        }
        answer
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
        if intent.is_write() {
            return Err(Halt::failed("only a get or a dry run can be asked; put a write in the plan"));
        }
        let answer = match (&self.link, self.answers.iter().find(|(asked, _)| *asked == intent)) {
            (Link::Offline(stand_in), _) => {
                stand_in.check_answerable(&intent)?;
                stand_in.send(&intent)
            }
            (_, Some((_, answer))) => answer.clone(),
            (_, None) => return Err(Halt(Stop::Ask(Box::new(intent)))),
        };
        match answer {
            Err(refusal) if refusal.code.is_transient() => Err(refusal.into()),
            answer => Ok(answer),
        }
    }

    /// Whether the worker may now act on `object` outside Kubernetes. It may not in a shadow, while it is paused or
    /// held, or once the object is gone. After a hold the key runs again by itself.
    ///
    /// This asks the writer, as [`Self::fresh`] does, and so needs the right to get the object.
    pub fn may_act<T>(&self, object: &Object<T>) -> Result<bool, Halt> {
        let answer = self.ask(hold_question(object.target()))?;
        Ok(self.current_unless_stopped(answer)?.is_some_and(|current| current.uid == object.uid))
    }

    /// The object in the answer to a [`hold_question`], if it exists and the worker may act.
    pub(crate) fn current_unless_stopped(
        &self,
        answer: Result<Done, Refusal>,
    ) -> Result<Option<Object<()>>, Halt> {
        let is_shadow = matches!(&self.link, Link::Live(live) if live.writer.bus.is_shadow());
        match answer {
            Ok(Done { held: None, .. }) => {
                Err(Halt::failed("the writer is too old to say whether a worker is held"))
            }
            Ok(Done { held: Some(held), .. }) if held || is_shadow => Ok(None),
            Ok(Done { uid, resource_version, .. }) => {
                Ok(Some(Object { uid, resource_version, ..Object::default() }))
            }
            refused => Ok(found(refused).map(|_| None)?),
        }
    }

    /// Sends an intent now, under the key's claim, for a [`Reconcile`](crate::Reconcile) that needs the
    /// outcome to go on.
    pub async fn send(&self, intent: Intent) -> Result<Done, Refusal> {
        let taped = self.tape.as_ref().map(|tape| (tape, intent.clone()));
        let outcome = match &self.link {
            Link::Live(live) => live.send(&self.registry, &self.key, intent).await,
            Link::Offline(stand_in) => stand_in.send(&intent),
        };
        if let Some((tape, intent)) = taped {
            tape.note_answer(intent, outcome.clone());
        }
        outcome
    }
}

/// A get whose answer also says whether the worker is held.
pub(crate) fn hold_question(target: Target) -> Intent {
    let mut get = Intent::get(target);
    get.asks_hold = true;
    get
}
