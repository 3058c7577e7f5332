//! Reading a stream in order.
//!
//! The client's own ordered consumers resume by sequence after a break, which silently skips messages
//! if the stream was wiped or rolled back. A [`Replay`] fails instead.

use std::time::Duration;

use async_nats::{
    HeaderMap, Message, StatusCode, Subject, Subscriber,
    jetstream::consumer::{self, AckPolicy},
};
use bytes::Bytes;
use futures::StreamExt;
use jiff::Timestamp;
use serde_json::json;
use tokio::sync::watch;

use crate::{Bus, Error, header, idle::IdleCheck, random_id};

const HEARTBEAT: Duration = Duration::from_secs(1);
const SILENCE: Duration = Duration::from_secs(5);
/// How long the server keeps a consumer that nobody reads.
const ABANDONED: Duration = Duration::from_secs(10);

/// A message from a stream.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Delivery {
    /// The subject that it was published on.
    pub subject: Subject,
    /// Its headers.
    pub headers: Option<HeaderMap>,
    /// Its body.
    pub payload: Bytes,
    /// Its sequence in the stream.
    pub sequence: u64,
    /// When the server stored it.
    pub time: Timestamp,
}

/// Where to begin reading a stream.
#[derive(Clone, Copy, Debug)]
pub enum Start {
    /// With its first message.
    First,
    /// With the first message that has a greater sequence.
    After(u64),
    /// With the first message that is not older.
    At(Timestamp),
}

impl Delivery {
    /// The value of a header.
    pub fn header(&self, name: &str) -> Option<&str> {
        header(self.headers.as_ref(), name)
    }
}

/// A reader that gives every message in order, or an error after which it is useless.
pub struct Replay {
    bus: Bus,
    messages: Subscriber,
    breaks: watch::Receiver<u64>,
    delivered: u64,
    pending: u64,
    /// How many messages there were at the start; 0 once the server has been idle.
    backlog: u64,
    idle: IdleCheck,
}

impl Replay {
    /// Starts reading the subjects that match `filters`, or all of them if there are none.
    pub async fn open(bus: &Bus, stream: &str, filters: &[String]) -> Result<Self, Error> {
        Self::with(bus, stream, filters, Start::First, false).await
    }

    /// As [`Self::open`], from `start` on.
    pub async fn open_at(bus: &Bus, stream: &str, filters: &[String], start: Start) -> Result<Self, Error> {
        Self::with(bus, stream, filters, start, false).await
    }

    /// Starts reading every message's headers, without its body.
    pub async fn headers(bus: &Bus, stream: &str) -> Result<Self, Error> {
        Self::headers_at(bus, stream, Start::First).await
    }

    /// As [`Self::headers`], from `start` on.
    pub async fn headers_at(bus: &Bus, stream: &str, start: Start) -> Result<Self, Error> {
        Self::with(bus, stream, &[], start, true).await
    }

    async fn with(
        bus: &Bus,
        stream: &str,
        filters: &[String],
        start: Start,
        headers_only: bool,
    ) -> Result<Self, Error> {
        let breaks = bus.breaks();
        let name = random_id();
        let inbox = bus.client().new_inbox();
        // Not `push::Config`, which spells `mem_storage` in a way that the server refuses.
        let config = consumer::Config {
            name: Some(name.clone()),
            description: Some(bus.identity().to_string()),
            deliver_subject: Some(inbox.clone()),
            ack_policy: AckPolicy::None,
            filter_subjects: filters.to_vec(),
            headers_only,
            flow_control: true,
            idle_heartbeat: HEARTBEAT,
            inactive_threshold: ABANDONED,
            memory_storage: true,
            num_replicas: 1,
            ..Default::default()
        };
        let mut config = json!(config);
        match start {
            Start::First => {}
            Start::After(sequence) => {
                config["deliver_policy"] = "by_start_sequence".into();
                config["opt_start_seq"] = sequence.saturating_add(1).into();
            }
            Start::At(time) => {
                config["deliver_policy"] = "by_start_time".into();
                config["opt_start_time"] = json!(time);
            }
        }
        let messages = bus.client().subscribe(inbox).await.map_err(Error::nats)?;
        let request = json!({"stream_name": stream, "config": config}).to_string();
        let created: consumer::Info = bus.api(&format!("CONSUMER.CREATE.{stream}.{name}"), request).await?;
        let pending = created.num_pending + created.delivered.consumer_sequence;
        let idle = IdleCheck::new(stream);
        Ok(Self { bus: bus.clone(), messages, breaks, delivered: 0, pending, backlog: pending, idle })
    }

    /// Whether as many messages have come as there were at the start, and the server had nothing more when it
    /// last said. Its count alone falls to zero for a moment when a message is replaced.
    pub fn is_caught_up(&self) -> bool {
        self.pending == 0 && self.delivered >= self.backlog
    }

    /// The next message, or `None` after a second without one. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Result<Option<Delivery>, Error> {
        loop {
            let message = tokio::select! {
                biased;
                _ = self.breaks.changed() => return Err(Error::Disconnected),
                message = tokio::time::timeout(SILENCE, self.messages.next()) => message,
            };
            let message = message
                .map_err(|_| Error::Broken("NATS is out of reach, or the stream was deleted"))?
                .ok_or(Error::Disconnected)?;
            match message.status {
                None => return self.accept(message).map(Some),
                Some(StatusCode::IDLE_HEARTBEAT) if self.control(&message).await? => return Ok(None),
                Some(StatusCode::IDLE_HEARTBEAT) => {}
                Some(_) => return Err(Error::Broken("the server removed the consumer")),
            }
        }
    }

    /// Answers flow control, and says whether the message shows the consumer to be idle. An answer
    /// that is lost is asked for again by the next heartbeat.
    async fn control(&mut self, message: &Message) -> Result<bool, Error> {
        let header = |name| header(message.headers.as_ref(), name);
        if let Some(resume) = message.reply.as_deref().or(header("Nats-Consumer-Stalled")) {
            self.bus.client().publish(resume.to_owned(), Bytes::new()).await.map_err(Error::nats)?;
            return Ok(false);
        }
        if header("Nats-Last-Consumer").and_then(|sent| sent.parse().ok()) != Some(self.delivered) {
            return Err(Error::Broken("a message was lost"));
        }
        if let Some(position) = header("Nats-Last-Stream").and_then(|sequence| sequence.parse().ok()) {
            self.idle.heartbeat(&self.bus, position)?;
        }
        // Messages that expired before they were delivered would otherwise stay pending for ever.
        self.pending = 0;
        self.backlog = 0;
        Ok(true)
    }

    fn accept(&mut self, message: Message) -> Result<Delivery, Error> {
        let Some([sequence, delivered, nanoseconds, pending]) = message.reply.as_deref().and_then(position)
        else {
            return Err(Error::Broken("a message did not come from the stream"));
        };
        if delivered != self.delivered + 1 {
            return Err(Error::Broken("a message was lost"));
        }
        self.delivered = delivered;
        self.pending = pending;
        self.idle.delivery();
        Ok(Delivery {
            subject: message.subject,
            headers: message.headers,
            payload: message.payload,
            sequence,
            time: Timestamp::from_nanosecond(nanoseconds.into()).unwrap_or_default(),
        })
    }
}

/// The stream sequence, consumer sequence, time and pending count in a delivery's reply subject.
fn position(reply: &str) -> Option<[u64; 4]> {
    let tokens: Vec<_> = reply.strip_prefix("$JS.ACK.")?.split('.').collect();
    // The longer form begins with a domain and an account.
    let skip = if tokens.len() >= 9 { 2 } else { 0 };
    let number = |index: usize| tokens.get(skip + index)?.parse().ok();
    Some([number(3)?, number(4)?, number(5)?, number(6)?])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_the_reply_subject_are_read() {
        assert_eq!(position("$JS.ACK.s.c.1.20.3.1700000000.7"), Some([20, 3, 1700000000, 7]));
        assert_eq!(position("$JS.ACK._.acc.s.c.1.20.3.1700000000.7.x"), Some([20, 3, 1700000000, 7]));
        assert_eq!(position("inbox.1"), None);
    }
}
