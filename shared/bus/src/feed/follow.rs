//! The consumer's end of a feed.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use kubebus_protocol::{
    Done, Feed, FeedState, Want,
    feed::{MARK_INTERVAL, STALL_AFTER},
};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{Change, Incoming, Status, history::Position, progress::Progress};
use crate::{Backoff, Bus, Error, Replay};

/// What receives a feed.
pub trait Sink: Send {
    /// A replay of the stream begins. Collect its changes apart from earlier ones, and use them in their
    /// place once the status is complete.
    fn restart(&mut self);
    /// An object changed.
    fn change(&mut self, change: Change);
    /// The feed's status changed.
    fn status(&mut self, status: &Status);
    /// Every change up to this resourceVersion has been delivered.
    fn reflects(&mut self, _resource_version: u64) {}
    /// Every change up to this point of the feed has been delivered.
    fn reached(&mut self, _position: &Position) {}
    /// A mark arrived.
    fn mark(&mut self) {}
}

/// Asks the watcher for `feed` and delivers it to `sink`, through every outage, until dropped.
pub async fn follow(bus: &Bus, feed: &Feed, sink: &mut impl Sink) -> Infallible {
    let follower = Follower {
        bus,
        feed,
        wants_mark: Notify::new(),
        miscounted: AtomicBool::new(false),
        answer: Mutex::new(None),
    };
    tokio::select! {
        never = follower.keep_wanting() => never,
        never = follower.keep_reading(Reporter { sink, last: Status::default() }) => never,
    }
}

struct Follower<'a> {
    bus: &'a Bus,
    feed: &'a Feed,
    wants_mark: Notify,
    /// Whether a replay has diverged since the last want.
    miscounted: AtomicBool,
    /// Why the last want was not accepted, if it was not.
    answer: Mutex<Option<Status>>,
}

struct Reporter<'a, S> {
    sink: &'a mut S,
    last: Status,
}

impl<S: Sink> Reporter<'_, S> {
    fn report(&mut self, status: &Status) {
        if *status != self.last {
            self.last = status.clone();
            self.sink.status(status);
        }
    }
}

impl Follower<'_> {
    async fn keep_wanting(&self) -> Infallible {
        let subject = self.bus.subjects().want(self.bus.identity(), &self.feed.id());
        let mut mark = false;
        loop {
            let mut want = Want::new(self.feed.clone(), mark);
            want.miscounted = self.miscounted.swap(false, Ordering::Relaxed);
            let next = Instant::now() + MARK_INTERVAL;
            let answer = match self.bus.request::<Done>(subject.clone(), &want, None, MARK_INTERVAL).await {
                Err(Error::Refused(refusal)) if !refusal.code.is_transient() => {
                    Some(Status::unknown(FeedState::Forbidden, refusal.message))
                }
                Err(Error::NoResponders(_)) => {
                    Some(Status::unknown(FeedState::Syncing, "no watcher is running"))
                }
                Err(error) => Some(Status::unknown(FeedState::Syncing, error)),
                Ok(_) => None,
            };
            *self.answer.lock() = answer;
            tokio::time::sleep(Duration::from_millis(10)).await;
            mark = tokio::time::timeout_at(next, self.wants_mark.notified()).await.is_ok();
        }
    }

    async fn keep_reading(&self, mut reporter: Reporter<'_, impl Sink>) -> Infallible {
        let mut backoff = Backoff::up_to(Duration::from_secs(1));
        loop {
            let Err(error) = self.read(&mut reporter).await;
            if reporter.last.state.is_complete() {
                backoff.reset();
            }
            let answer = self.answer.lock().clone();
            reporter.report(&match error {
                Error::NoStream => {
                    answer.unwrap_or(Status::unknown(FeedState::Syncing, "waiting for the watcher"))
                }
                Error::Broken(STALLED) => self.stalled(),
                error => Status::unknown(FeedState::Syncing, error),
            });
            self.wants_mark.notify_one();
            backoff.wait().await;
        }
    }

    fn stalled(&self) -> Status {
        let answer = self.answer.lock().clone();
        let status = answer.unwrap_or(Status::unknown(FeedState::Syncing, "no mark came from the watcher"));
        Status { stalled: status.state == FeedState::Syncing, ..status }
    }

    async fn read(&self, reporter: &mut Reporter<'_, impl Sink>) -> Result<Infallible, Error> {
        let stream = self.bus.subjects().feed_stream(&self.feed.id());
        let prefix = self.bus.subjects().feed_prefix(&self.feed.id());
        let mut replay = Replay::open(self.bus, &stream, &[]).await?;
        let subscribed_at = self.bus.stream_state(&stream).await?.last_seq;
        let mut progress = Progress::new(subscribed_at);
        if reporter.last.stalled {
            progress.doubt(reporter.last.clone());
        }
        reporter.sink.restart();
        let mut last_mark = Instant::now();
        let mut was_complete = false;
        let mut position = Position::default();
        loop {
            reporter.report(&progress.status);
            if std::mem::take(&mut progress.wants_mark) {
                self.wants_mark.notify_one();
            }
            let delivery = replay.next().await?;
            if last_mark.elapsed() > STALL_AFTER {
                // A reader that fell behind may have missed tombstones that expired, so it starts over.
                if was_complete {
                    return Err(Error::Broken(STALLED));
                }
                progress.doubt(self.stalled());
            }
            if let Some(delivery) = delivery {
                let message = Incoming::read(&prefix, &delivery);
                if progress.observe(&message, delivery.sequence) {
                    last_mark = Instant::now();
                    reporter.sink.mark();
                }
                position.sequence = delivery.sequence;
                match message {
                    Incoming::Change(change) => reporter.sink.change(change),
                    Incoming::Mark(mark) => position.listing = mark.listing,
                    Incoming::Erased | Incoming::Foreign(_) => {}
                }
            }
            if let Some(version) = replay.is_caught_up().then(|| progress.caught_up()).flatten() {
                was_complete = true;
                reporter.report(&progress.status);
                reporter.sink.reflects(version);
                reporter.sink.reached(&position);
            }
            // A damaged copy of the stream may drop every mark. While the stream stands still, though, no
            // watcher is at work, and reading it again would not help.
            if last_mark.elapsed() > STALL_AFTER && replay.is_caught_up() {
                let state = self.bus.stream_state(&stream).await;
                if state.is_ok_and(|state| state.last_seq != subscribed_at) {
                    return Err(Error::Broken(STALLED));
                }
            }
            if progress.has_diverged() {
                self.miscounted.store(true, Ordering::Relaxed);
                return Err(Error::Broken("the stream holds other objects than were delivered"));
            }
        }
    }
}

const STALLED: &str = "the feed stalled";
