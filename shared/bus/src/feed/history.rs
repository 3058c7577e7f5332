//! A feed's history: a second stream with the changes of the last minutes, none of them merged.
//!
//! The watcher copies each change there after the feed has stored it, and only while a want asks for that.
//! Copying never delays the feed, so a copy can be lost. Each therefore has a [`Link`] to the change before it,
//! by which a reader knows that it has missed none.

use std::{sync::Arc, time::Duration};

use async_nats::jetstream::stream::Config;
use kubebus_protocol::{Feed, Mark, header::LINK};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::{Bus, Delivery, Error, Outgoing, Task, jetstream::TIMEOUT};

const KEPT_FOR: Duration = Duration::from_secs(600);
const MAX_BYTES: i64 = 64 << 20;
const QUEUE: usize = 4096;
const QUEUE_BYTES: usize = 16 << 20;
const METADATA: &str = "kubebus.history";

/// The feeds whose history has a stream on this cluster's bus.
pub async fn feeds(bus: &Bus) -> Result<Vec<Feed>, Error> {
    let streams = bus.streams(&bus.subjects().scoped("history.>")).await?;
    Ok(streams.values().filter_map(|metadata| serde_json::from_str(metadata.get(METADATA)?).ok()).collect())
}

/// A point in a feed. A reader that is there has every change up to it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// The id of the listing that the feed's watch began with.
    pub listing: String,
    /// A sequence in the feed's stream.
    pub sequence: u64,
}

/// Where a message of the history belongs in the feed.
#[derive(Debug)]
pub struct Link {
    /// The point that the message leads to.
    pub position: Position,
    /// The sequence of the last change before it.
    previous: u64,
}

/// What a message of the history is to a reader.
#[derive(Debug, PartialEq)]
pub enum Relation {
    /// It has no news: the reader is past it.
    Past,
    /// It comes next.
    Next,
    /// The reader has missed changes, and must read the feed itself.
    Beyond,
    /// It is from another listing, and seems to be older. A watcher that was replaced may still send some.
    Stray,
}

impl Link {
    /// The link of a message in a history.
    pub fn of(delivery: &Delivery) -> Option<Self> {
        let mut parts = delivery.header(LINK)?.split(' ');
        let position = Position { listing: parts.next()?.into(), sequence: parts.next()?.parse().ok()? };
        Some(Self { position, previous: parts.next()?.parse().ok()? })
    }

    /// What the message is to a reader that is `at` a position.
    pub fn seen_from(&self, at: &Position) -> Relation {
        match (self.position.listing == at.listing, self.position.sequence > at.sequence) {
            (true, true) if self.previous <= at.sequence => Relation::Next,
            (_, true) => Relation::Beyond,
            (true, false) => Relation::Past,
            (false, false) => Relation::Stray,
        }
    }
}

type Batch = (Vec<Outgoing>, OwnedSemaphorePermit);

/// The watcher's end of a history.
pub(super) struct Copier {
    bus: Bus,
    feed: Feed,
    listing: String,
    /// Whether changes come from a watch. Those that a listing finds may be merged, and are not copied.
    is_watching: bool,
    last_change: u64,
    room: Arc<Semaphore>,
    queue: Option<(mpsc::Sender<Batch>, Task)>,
}

impl Copier {
    pub fn new(bus: &Bus, feed: &Feed) -> Self {
        Self {
            bus: bus.clone(),
            feed: feed.clone(),
            listing: String::new(),
            is_watching: false,
            last_change: 0,
            room: Arc::new(Semaphore::new(QUEUE_BYTES)),
            queue: None,
        }
    }

    pub fn set_wanted(&mut self, is_wanted: bool) {
        if is_wanted != self.queue.is_some() {
            self.queue = is_wanted.then(|| {
                let (sender, batches) = mpsc::channel(QUEUE);
                (sender, Task::spawn("history", store_all(self.bus.clone(), self.feed.clone(), batches)))
            });
        }
    }

    pub fn listing_begins(&mut self) {
        self.is_watching = false;
    }

    /// What to give to [`Self::changed`] once the feed has stored these changes.
    pub fn copy(&self, changes: &[Outgoing]) -> Vec<Outgoing> {
        if self.is_watching && self.queue.is_some() { changes.to_vec() } else { Vec::new() }
    }

    /// Notes that the feed has stored changes, the last of them at `last`.
    pub fn changed(&mut self, mut copies: Vec<Outgoing>, last: u64) {
        let first = last + 1 - copies.len() as u64;
        for (sequence, copy) in (first..).zip(&mut copies) {
            self.link(copy, sequence);
            self.last_change = sequence;
        }
        self.last_change = last;
        self.send(copies);
    }

    /// Notes that the feed has stored a mark. Its copy tells a reader that no change was lost before it.
    pub fn marked(&mut self, mark: &Mark, mut message: Outgoing, sequence: u64) {
        self.listing.clone_from(&mark.listing);
        self.is_watching |= mark.state.is_complete();
        if self.queue.is_some() {
            self.link(&mut message, sequence);
            self.send(vec![message]);
        }
    }

    fn link(&self, (_, headers, _): &mut Outgoing, sequence: u64) {
        headers.insert(LINK, format!("{} {sequence} {}", self.listing, self.last_change));
    }

    fn send(&self, copies: Vec<Outgoing>) {
        let bytes = copies.iter().map(|(.., body)| body.len()).sum::<usize>().min(QUEUE_BYTES);
        if let Some((queue, _)) = self.queue.as_ref().filter(|_| !copies.is_empty())
            && let Ok(room) = self.room.clone().try_acquire_many_owned(bytes as u32)
        {
            _ = queue.try_send((copies, room));
        }
    }
}

async fn store_all(bus: Bus, feed: Feed, mut queue: mpsc::Receiver<Batch>) {
    let id = feed.id();
    let [from, to] = [bus.subjects().feed_prefix(&id), bus.subjects().history_prefix(&id)];
    let config = Config {
        max_age: KEPT_FOR,
        max_bytes: MAX_BYTES,
        // The copy of a deletion has its expiry.
        allow_message_ttl: true,
        metadata: [(METADATA.into(), json!(feed).to_string())].into(),
        ..bus.stream_config(&bus.subjects().history_stream(&id), &format!("{to}>"))
    };
    let mut batches = Vec::new();
    let mut exists = false;
    let mut has_warned = false;
    while queue.recv_many(&mut batches, QUEUE).await > 0 {
        let stored = async {
            if !exists {
                bus.create_stream(&config).await?;
            }
            let all = Vec::from_iter(batches.iter_mut().flat_map(|(copies, _)| std::mem::take(copies)));
            let mut copies = all.into_iter().peekable();
            while let Some((subject, headers, body)) = copies.next() {
                let subject = subject.replacen(&from, &to, 1);
                // Waiting for the last one keeps the rest from piling up in the server.
                match copies.peek() {
                    Some(_) => bus
                        .client()
                        .publish_with_headers(subject, headers, body)
                        .await
                        .map_err(Error::nats)?,
                    None => _ = bus.store(subject, headers, body, TIMEOUT).await?,
                }
            }
            Ok::<_, Error>(())
        };
        let stored = stored.await;
        batches.clear();
        exists = stored.is_ok();
        if let Some(error) = stored.err().filter(|_| !has_warned) {
            tracing::warn!(%feed, "cannot keep the history, which needs {} MiB in NATS: {error}", MAX_BYTES >> 20);
        }
        has_warned = !exists;
    }
}

#[cfg(test)]
mod tests {
    use super::{Relation::*, *};

    #[test]
    fn a_message_is_next_only_if_the_reader_has_the_change_before_it() {
        let at = Position { listing: "a".into(), sequence: 10 };
        let seen = |listing: &str, sequence, previous| {
            Link { position: Position { listing: listing.into(), sequence }, previous }.seen_from(&at)
        };
        assert_eq!([seen("a", 11, 10), seen("a", 15, 3)], [Next, Next]);
        assert_eq!([seen("a", 10, 9), seen("a", 12, 11)], [Past, Beyond]);
        assert_eq!([seen("b", 11, 10), seen("b", 9, 8)], [Beyond, Stray]);
    }
}
