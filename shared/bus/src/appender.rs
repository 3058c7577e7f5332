//! Appending to a stream that one claim owns.
//!
//! One atomic batch is in flight at a time, and each expects the stream's last sequence. So the stream
//! has no gaps, and an owner that was replaced is refused.
//!
//! Two things look simpler and are not safe. Sending a second expectation before the first is answered:
//! if another owner slips in one message, the first is refused but the second is stored. And
//! `Nats-Expected-Last-Msg-Id`: a single refusal of it stops a replicated stream.

use async_nats::{
    HeaderMap,
    header::{
        NATS_BATCH_COMMIT, NATS_BATCH_COMMIT_FINAL, NATS_BATCH_ID, NATS_BATCH_SEQUENCE,
        NATS_EXPECTED_LAST_SEQUENCE,
    },
};
use bytes::Bytes;
use tokio::sync::watch;

use crate::{Bus, Claim, Error, jetstream::TIMEOUT, random_id};

/// A subject, headers and a body.
pub type Outgoing = (String, HeaderMap, Bytes);

/// The right to append to a stream. After any error but [a full store](Error::is_store_full) it must be dropped.
pub struct Appender {
    bus: Bus,
    claim: Claim,
    breaks: watch::Receiver<u64>,
    last: u64,
}

impl Appender {
    /// Takes over a stream.
    ///
    /// The last sequence is read before the claim is proved. If the claim moves after that, the next
    /// owner's first message lands either first, so that ours is refused, or second, so that our next is.
    pub async fn take(bus: &Bus, claim: &Claim, stream: &str) -> Result<Self, Error> {
        let breaks = bus.breaks();
        let last = bus.stream_state(stream).await?.last_seq;
        if !claim.prove().await {
            return Err(Error::Conflict);
        }
        Ok(Self { bus: bus.clone(), claim: claim.clone(), breaks, last })
    }

    /// The sequence of the stream's last message.
    pub fn last(&self) -> u64 {
        self.last
    }

    /// Stores the messages, all or none.
    pub async fn append(&mut self, mut messages: Vec<Outgoing>) -> Result<(), Error> {
        if !self.claim.is_acting() && !self.claim.prove().await {
            return Err(Error::Conflict);
        }
        if self.breaks.has_changed().unwrap_or(true) {
            return Err(Error::Disconnected);
        }
        let batch = random_id();
        let count = messages.len();
        for (position, (_, headers, _)) in (1..).zip(&mut messages) {
            if position == 1 {
                headers.insert(NATS_EXPECTED_LAST_SEQUENCE, self.last.to_string());
            }
            // A lone message is atomic as it is, and costs the server less without a batch's staging.
            if count > 1 {
                headers.insert(NATS_BATCH_ID, batch.as_str());
                headers.insert(NATS_BATCH_SEQUENCE, position.to_string());
                if position == count {
                    headers.insert(NATS_BATCH_COMMIT, NATS_BATCH_COMMIT_FINAL);
                }
            }
        }
        let Some((subject, headers, body)) = messages.pop() else { return Ok(()) };
        for (subject, headers, body) in messages {
            self.bus.client().publish_with_headers(subject, headers, body).await.map_err(Error::nats)?;
        }
        let stored = self.bus.store(subject, headers, body, TIMEOUT).await?;
        if stored != self.last + count as u64 {
            return Err(Error::Conflict);
        }
        self.last = stored;
        Ok(())
    }
}
