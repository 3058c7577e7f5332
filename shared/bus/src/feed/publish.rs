//! The watcher's end of a feed.

use std::time::Duration;

use async_nats::jetstream::stream::Config;
use bytes::Bytes;
use kubebus_protocol::{Feed, FeedId, Mark, Op, Outline, codec, header::OP};
use kubebus_telemetry::conventions;
use serde_json::json;

use super::{Census, Change, Incoming, history::Copier};
use crate::{Appender, Bus, Claim, Error, Outgoing, Replay, StreamState, expiring, protocol_headers};

/// The most changes to pass to [`Publisher::publish`] at once.
pub const MAX_BATCH: usize = 500;
/// Far longer than a consumer can lag without counting as stalled.
const TOMBSTONE_LIFE: Duration = Duration::from_secs(600);
/// Of a larger object a tombstone keeps only the outline, so that deleting it frees its space.
const MAX_TOMBSTONE: usize = 64 << 10;
/// Room for the headers that make a message part of a batch, and for NATS's framing.
const HEADER_ROOM: usize = 256;
const FEED_METADATA: &str = "kubebus.feed";

/// The feeds that have a stream on this cluster's bus.
pub async fn feeds(bus: &Bus) -> Result<Vec<Feed>, Error> {
    let streams = bus.streams(&bus.subjects().scoped("obj.>")).await?;
    Ok(streams.values().filter_map(described_by).collect())
}

/// The feed that a stream with this metadata holds.
pub fn described_by(metadata: &std::collections::BTreeMap<String, String>) -> Option<Feed> {
    serde_json::from_str(metadata.get(FEED_METADATA)?).ok()
}

fn erasure(subject: String) -> Outgoing {
    let mut headers = protocol_headers(None);
    headers.insert(OP, Op::Delete.as_str());
    (subject, expiring(headers, TOMBSTONE_LIFE), Bytes::new())
}

/// The right to append to a feed's stream. After any error but [a full store](Error::is_store_full) it
/// must be dropped, and the feed taken anew.
pub struct Publisher {
    bus: Bus,
    id: FeedId,
    appender: Appender,
    history: Copier,
}

impl Publisher {
    /// Takes over a feed's stream, creating it if need be, and fences any predecessor with `fence`.
    pub async fn take(bus: &Bus, claim: &Claim, fence: &Mark) -> Result<Self, Error> {
        let id = fence.feed.id();
        let stream = bus.subjects().feed_stream(&id);
        let config = Config {
            max_messages_per_subject: 1,
            allow_atomic_publish: true,
            allow_message_ttl: true,
            metadata: [(FEED_METADATA.into(), json!(fence.feed).to_string())].into(),
            ..bus.stream_config(&stream, &format!("{}>", bus.subjects().feed_prefix(&id)))
        };
        bus.create_stream(&config).await?;
        let appender = Appender::take(bus, claim, &stream).await?;
        let mut publisher = Self { bus: bus.clone(), id, appender, history: Copier::new(bus, &fence.feed) };
        publisher.mark(fence).await?;
        Ok(publisher)
    }

    /// Shows `each` every object that the stream holds, without its body, and erases foreign messages.
    pub async fn inventory(&mut self, mut each: impl FnMut(Change)) -> Result<(), Error> {
        self.read_back(|change| each(Change { body: Bytes::new(), ..change })).await
    }

    /// As [`Self::inventory`], with the bodies.
    pub async fn read_back(&mut self, mut each: impl FnMut(Change)) -> Result<(), Error> {
        self.history.listing_begins();
        let subjects = self.bus.subjects();
        let prefix = subjects.feed_prefix(&self.id);
        let marks = subjects.mark(&self.id);
        let mut replay = Replay::open(&self.bus, &subjects.feed_stream(&self.id), &[]).await?;
        let mut foreign = Vec::new();
        loop {
            let delivery = replay.next().await?.ok_or(Error::Broken("the stream lacks its last message"))?;
            match Incoming::read(&prefix, &delivery) {
                Incoming::Change(change) if change.op != Op::Delete => each(change),
                Incoming::Foreign(_) if *delivery.subject != marks => {
                    foreign.push(delivery.subject.to_string())
                }
                _ => {}
            }
            if delivery.sequence >= self.appender.last() {
                break;
            }
        }
        for subject in &foreign {
            tracing::warn!(subject, "erasing a message that no watcher published");
        }
        self.erase(&foreign).await
    }

    /// The subjects on which one server's copy of the stream holds an object that is not among `objects`.
    ///
    /// After a crash, NATS revives a message that was replaced by one which has since expired. For a feed that
    /// is the last state of an object whose tombstone has gone. NATS chooses the copy that is read.
    pub async fn find_revived(&self, objects: &Census) -> Result<Vec<String>, Error> {
        let subjects = self.bus.subjects();
        let prefix = subjects.feed_prefix(&self.id);
        let mut replay = Replay::headers(&self.bus, &subjects.feed_stream(&self.id)).await?;
        let mut revived = Vec::new();
        while let Some(delivery) = replay.next().await? {
            if let Incoming::Change(change) = Incoming::read(&prefix, &delivery)
                && change.op != Op::Delete
                && !objects.has(&change)
            {
                revived.push(delivery.subject.to_string());
            }
            if delivery.sequence >= self.appender.last() {
                break;
            }
        }
        Ok(revived)
    }

    /// Removes what these subjects hold, from every copy of the stream. Consumers see no change.
    pub async fn erase(&mut self, subjects: &[String]) -> Result<(), Error> {
        for batch in subjects.chunks(MAX_BATCH) {
            self.appender.append(batch.iter().cloned().map(erasure).collect()).await?;
        }
        Ok(())
    }

    #[doc(hidden)]
    pub async fn survey(&mut self, each: impl FnMut(Change)) -> Result<(), Error> {
        self.inventory(each).await
    }

    /// The body last published for an object, for the tombstone of a deletion that no watch saw.
    pub async fn last_body(&self, namespace: &str, name: &str) -> Result<Bytes, Error> {
        let subjects = self.bus.subjects();
        let stream = subjects.feed_stream(&self.id);
        let subject = subjects.object(&self.id, namespace, name);
        Ok(self.bus.last_on(&stream, &subject).await?.map(|stored| stored.payload).unwrap_or_default())
    }

    /// The number of messages in the stream.
    pub async fn messages(&self) -> Result<u64, Error> {
        Ok(self.state().await?.messages)
    }

    /// How much the stream holds.
    pub async fn state(&self) -> Result<StreamState, Error> {
        self.bus.stream_state(&self.bus.subjects().feed_stream(&self.id)).await
    }

    /// Publishes a mark.
    pub async fn mark(&mut self, mark: &Mark) -> Result<(), Error> {
        let mut headers = protocol_headers(None);
        headers.insert(OP, Op::Mark.as_str());
        let message = (self.bus.subjects().mark(&self.id), headers, codec::encode(mark)?.into());
        self.appender.append(vec![message.clone()]).await?;
        self.history.marked(mark, message, self.appender.last());
        Ok(())
    }

    /// Publishes changes, all or none. An object too large for the server is withheld.
    pub async fn publish(&mut self, changes: Vec<Change>) -> Result<(), Error> {
        let limit = self.bus.client().max_payload();
        let messages = changes.into_iter().map(|mut change| {
            let mut headers = change.headers();
            let header_size: usize =
                headers.iter().map(|(name, values)| AsRef::<str>::as_ref(name).len() + values[0].as_str().len() + 4).sum();
            let most = if change.op == Op::Delete { MAX_TOMBSTONE.min(limit) } else { limit };
            let fits = |body: &[u8]| body.len() + header_size + HEADER_ROOM <= most;
            if !fits(&change.body) {
                change.body = Outline::of(&change.body).filter(|outline| fits(outline)).unwrap_or_default().into();
                if change.op == Op::Put {
                    tracing::warn!(
                        feed = %self.id, namespace = change.namespace, name = change.name,
                        "withholding an object over NATS's max_payload of {limit} bytes; raise that limit to carry it"
                    );
                    headers.insert(OP, Op::Withheld.as_str());
                }
            }
            let headers = if change.op == Op::Delete { expiring(headers, TOMBSTONE_LIFE) } else { headers };
            (self.bus.subjects().object(&self.id, &change.namespace, &change.name), headers, change.body)
        });
        let messages: Vec<_> = messages.collect();
        let count = messages.len();
        let began = std::time::Instant::now();
        let stored = self.append_changes(messages).await;
        let error = stored.as_ref().err().map(|error| match error {
            Error::Conflict => "conflict",
            Error::Timeout(_) => "timeout",
            _ => "unavailable",
        });
        conventions::sent("publish", self.id.as_str(), count, began, error);
        stored
    }

    /// Says whether the watch's changes go to the feed's history too.
    pub fn keep_history(&mut self, is_wanted: bool) {
        self.history.set_wanted(is_wanted);
    }

    async fn append_changes(&mut self, messages: Vec<Outgoing>) -> Result<(), Error> {
        let copies = self.history.copy(&messages);
        self.appender.append(messages).await?;
        self.history.changed(copies, self.appender.last());
        Ok(())
    }
}
