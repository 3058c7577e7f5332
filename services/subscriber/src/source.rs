//! Where changes come from: the feed's history one by one, and the whole feed wherever the history has a break.

use std::{convert::Infallible, sync::Arc, time::Duration};

use kubebus_bus::{
    Backoff, Bus, Error, Replay, Start, Task,
    feed::{
        self, Change, Incoming, Status,
        history::{Link, Position, Relation},
    },
};
use kubebus_protocol::{Done, Feed, Op, Want, feed::MARK_INTERVAL};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep, sleep_until},
};

use crate::{
    Subscription, event,
    logged::{Key, Objects, Version},
};

pub(crate) const QUEUE: usize = 64;
/// How long a history may lack marks before the feed itself is read.
const PATIENCE: Duration = Duration::from_secs(6);
const TOO_LARGE_PAUSE: Duration = Duration::from_secs(15);

/// How far the changes have been taken in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Place {
    pub feed: Position,
    /// Where in the history to go on. This only saves reading: the links show whether anything is missing.
    pub history: u64,
}

pub(crate) enum Input {
    /// The next change: what it left of the object, which is `None` if that is gone.
    Change { key: Key, now: Option<Version>, traceparent: Option<String>, place: Place },
    /// Every object, after changes were missed.
    Everything(Objects, Place),
}

pub(crate) async fn want(bus: &Bus, feed: &Feed) -> Result<(), Error> {
    let subject = bus.subjects().want(bus.identity(), &feed.id());
    bus.request::<Done>(subject, &Want::with_history(feed.clone()), None, MARK_INTERVAL).await.map(drop)
}

/// Every replica does this, so that the history goes on while the log passes from one to another.
pub(crate) async fn keep_wanting(subscription: &Subscription) -> Infallible {
    loop {
        let next = Instant::now() + MARK_INTERVAL;
        _ = want(&subscription.bus, &subscription.definition.feed).await;
        sleep_until(next).await;
    }
}

/// The largest body that the subscription's events carry.
pub(crate) fn max_body(subscription: &Subscription) -> usize {
    let half_of_the_log = usize::try_from(subscription.definition.max_object_bytes()).unwrap_or(usize::MAX);
    event::max_body(subscription.bus.client().max_payload().min(half_of_the_log))
}

/// Gives every change after `place`, through every outage. Without a place it begins with every object.
pub(crate) fn start(subscription: &Arc<Subscription>, place: Option<Place>) -> (mpsc::Receiver<Input>, Task) {
    let (inputs, receiver) = mpsc::channel(QUEUE);
    let source = Source { subscription: subscription.clone(), inputs, silences: 0 };
    (receiver, Task::spawn("source", source.run(place)))
}

struct Source {
    subscription: Arc<Subscription>,
    inputs: mpsc::Sender<Input>,
    /// How often in a row the feed was complete and its history then had nothing.
    silences: u32,
}

impl Source {
    async fn run(mut self, mut place: Option<Place>) {
        let mut backoff = Backoff::up_to(Duration::from_secs(1));
        loop {
            let mut at = match place.take() {
                Some(place) => place,
                None => self.read_everything().await,
            };
            let mut heard = Instant::now();
            while let Err(error) = self.follow(&mut at, &mut heard).await {
                // A reader that could not reach NATS has not heard silence, and may find all that it missed.
                if !matches!(error, Error::NoStream) {
                    self.subscription.set_problem(format_args!("cannot read the feed's history: {error}"));
                    heard = Instant::now();
                } else if heard.elapsed() > PATIENCE {
                    break;
                }
                backoff.wait().await;
            }
            backoff.reset();
        }
    }

    /// Passes on the history's changes, until it has a break or falls silent.
    async fn follow(&mut self, at: &mut Place, heard: &mut Instant) -> Result<(), Error> {
        let Subscription { bus, definition, .. } = &*self.subscription;
        let id = definition.feed.id();
        let prefix = bus.subjects().history_prefix(&id);
        let stream = bus.subjects().history_stream(&id);
        let mut replay = Replay::open_at(bus, &stream, &[], Start::After(at.history)).await?;
        while heard.elapsed() < PATIENCE || !replay.is_caught_up() {
            let Some(delivery) = replay.next().await? else { continue };
            let Some(link) = Link::of(&delivery) else { continue };
            match link.seen_from(&at.feed) {
                Relation::Beyond => break,
                Relation::Stray => continue,
                Relation::Past => {}
                Relation::Next => {
                    *at = Place { feed: link.position, history: delivery.sequence };
                    match Incoming::read(&prefix, &delivery) {
                        Incoming::Change(change) => {
                            let now = version(&self.subscription, &change);
                            let Change { namespace, name, traceparent, .. } = change;
                            let input =
                                Input::Change { key: (namespace, name), now, traceparent, place: at.clone() };
                            _ = self.inputs.send(input).await;
                        }
                        Incoming::Mark(mark) if mark.state.is_complete() => self.subscription.set_problem(""),
                        Incoming::Mark(mark) => {
                            self.subscription.set_problem(unknown(mark.state.as_str(), &mark.detail))
                        }
                        Incoming::Erased | Incoming::Foreign(_) => break,
                    }
                }
            }
            *heard = Instant::now();
            self.silences = 0;
        }
        Ok(())
    }

    async fn read_everything(&mut self) -> Place {
        let Subscription { bus, definition, .. } = &*self.subscription;
        let stream = bus.subjects().history_stream(&definition.feed.id());
        loop {
            let history = bus.stream_state(&stream).await.map_or(0, |state| state.last_seq);
            let (done, finished) = oneshot::channel();
            let mut reader = Reader {
                subscription: &self.subscription,
                objects: Objects::new(),
                bytes: 0,
                done: Some(done),
            };
            let position = tokio::select! {
                never = feed::follow(bus, &definition.feed, &mut reader) => match never {},
                position = finished => position,
            };
            if let Ok(position) = position {
                self.silences += 1;
                self.subscription.set_problem(if self.silences > 2 { NO_HISTORY } else { "" });
                let place = Place { feed: position, history };
                _ = self.inputs.send(Input::Everything(reader.objects, place.clone())).await;
                return place;
            }
            drop(reader);
            self.subscription.set_problem(format_args!(
                "the objects take more than {:.1} MiB, which is half of the log; raise --max-mib, or choose less with --field, -n or -l",
                definition.max_object_bytes() as f64 / f64::from(1 << 20)
            ));
            sleep(TOO_LARGE_PAUSE).await;
        }
    }
}

const NO_HISTORY: &str = "the watcher keeps no history of the feed, so changes are late and merged; upgrade the watcher, or read its log";

fn unknown(state: &str, detail: &str) -> String {
    format!("the feed is {state}: {detail}")
}

fn version(subscription: &Subscription, change: &Change) -> Option<Version> {
    (change.op != Op::Delete)
        .then(|| Version::of(change, &subscription.definition.fields, max_body(subscription)))
}

/// Collects a whole feed. It drops `done` if the objects are too many.
struct Reader<'a> {
    subscription: &'a Subscription,
    objects: Objects,
    bytes: u64,
    done: Option<oneshot::Sender<Position>>,
}

impl feed::Sink for Reader<'_> {
    fn restart(&mut self) {
        if self.done.is_some() {
            self.objects.clear();
            self.bytes = 0;
        }
    }

    fn change(&mut self, change: Change) {
        // What comes after the position that was given is read from the history.
        if self.done.is_none() {
            return;
        }
        let now = version(self.subscription, &change);
        let key = (change.namespace, change.name);
        self.bytes -= self.objects.remove(&key).map_or(0, |old| old.bytes(&key));
        self.bytes += now.as_ref().map_or(0, |now| now.bytes(&key));
        self.objects.extend(now.map(|now| (key, now)));
        if self.bytes > self.subscription.definition.max_object_bytes() {
            self.done = None;
        }
    }

    fn status(&mut self, status: &Status) {
        if !status.state.is_complete() && !status.is_routine() {
            self.subscription.set_problem(unknown(status.word(), &status.detail));
        }
    }

    fn reached(&mut self, position: &Position) {
        self.done.take().map(|done| done.send(position.clone()));
    }
}
