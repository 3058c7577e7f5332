//! Reading a stream that only grows, such as a log or the audit, through every outage.

use std::time::Duration;

use jiff::Timestamp;

use crate::{Backoff, Bus, Delivery, Error, Replay, Start};

/// A reader that goes on where it was after an error. If the stream was wiped or rolled back meanwhile, it goes
/// on with the first message that is newer than the last one that it gave.
pub struct Scroll {
    bus: Bus,
    stream: String,
    filters: Vec<String>,
    start: Start,
    /// The sequence and time of the last message given.
    last: Option<(u64, Timestamp)>,
    replay: Option<Replay>,
    backoff: Option<Backoff>,
}

impl Scroll {
    /// A reader of the subjects that match `filters`, or of all if there are none.
    pub fn new(bus: &Bus, stream: String, filters: Vec<String>, start: Start) -> Self {
        Self { bus: bus.clone(), stream, filters, start, last: None, replay: None, backoff: None }
    }

    /// The next message, or `None` if there is none at present.
    pub async fn next_stored(&mut self) -> Result<Option<Delivery>, Error> {
        self.read(false).await
    }

    /// Waits for the next message. It gives `None` after a second without one.
    pub async fn next(&mut self) -> Result<Option<Delivery>, Error> {
        self.read(true).await
    }

    async fn read(&mut self, waits: bool) -> Result<Option<Delivery>, Error> {
        if let Some(backoff) = &mut self.backoff {
            backoff.wait().await;
        }
        let read = self.read_once(waits).await;
        let backoff = self.backoff.take().unwrap_or(Backoff::up_to(Duration::from_secs(2)));
        self.backoff = read.is_err().then_some(backoff);
        read
    }

    async fn read_once(&mut self, waits: bool) -> Result<Option<Delivery>, Error> {
        let mut replay = match self.replay.take() {
            Some(replay) => replay,
            None => Replay::open_at(&self.bus, &self.stream, &self.filters, self.resumption().await?).await?,
        };
        let delivery = if waits || !replay.is_caught_up() { replay.next().await? } else { None };
        self.replay = Some(replay);
        Ok(delivery.inspect(|delivery| self.last = Some((delivery.sequence, delivery.time))))
    }

    async fn resumption(&self) -> Result<Start, Error> {
        let Some((sequence, time)) = self.last else { return Ok(self.start) };
        let stored = self.bus.first_from(&self.stream, sequence, ">").await?;
        Ok(match stored {
            Some(stored) if stored.time.unix_timestamp_nanos() == time.as_nanosecond() => {
                Start::After(sequence)
            }
            _ => Start::At(time.checked_add(Duration::from_nanos(1)).unwrap_or(time)),
        })
    }
}
