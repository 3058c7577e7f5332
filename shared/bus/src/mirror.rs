//! Loading the keys of a bucket, and then following their changes.

use std::{collections::HashMap, fmt::Display, time::Duration};

use bytes::Bytes;
use kubebus_protocol::{codec, header::PROTOCOL};
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::{Backoff, Bucket, Delivery, Error, Replay, bucket::read_value};

/// How long a load waits for a key that existed when it began. One that has expired since never comes.
const STRAGGLER_TIME: Duration = Duration::from_secs(1);

/// One revision of one key.
pub struct Record {
    /// The key.
    pub key: String,
    /// The revision, for compare-and-set.
    pub revision: u64,
    pub(crate) protocol: Option<String>,
    pub(crate) payload: Bytes,
}

impl Record {
    /// The value. Anyone who may write the key could have stored anything, so this can fail.
    pub fn value<T: DeserializeOwned>(&self) -> Result<T, codec::Error> {
        read_value(self.protocol.as_deref(), &self.payload)
    }
}

/// What a [`Mirror`] tells its reader.
pub enum Update {
    /// Every key that exists, oldest write first. This replaces all that came before.
    Loaded(Vec<Record>),
    /// A key was written.
    Changed(Record),
    /// Nothing was written for a second.
    Idle,
    /// What came before may be out of date, until the next [`Self::Loaded`].
    Lost(Error),
}

/// Follows some keys of a bucket through every outage, and waits for the bucket to exist.
pub struct Mirror {
    bucket: Bucket,
    patterns: Vec<String>,
    replay: Option<Replay>,
    backoff: Backoff,
    failed: bool,
}

impl Mirror {
    /// A mirror of the keys that match any of `patterns`, such as `member.*`. After a failure it tries
    /// again within `retry_within`.
    pub fn new(bucket: Bucket, patterns: &[&str], retry_within: Duration) -> Self {
        let patterns = patterns.iter().map(ToString::to_string).collect();
        Self { bucket, patterns, replay: None, backoff: Backoff::up_to(retry_within), failed: false }
    }

    /// Waits for the next update.
    pub async fn next(&mut self) -> Update {
        if std::mem::take(&mut self.failed) {
            self.backoff.wait().await;
        }
        self.read().await.unwrap_or_else(|error| {
            tracing::debug!("reading {} again: {error}", self.patterns.join(" and "));
            self.replay = None;
            self.failed = true;
            Update::Lost(error)
        })
    }

    /// Gives up the consumer, so that the next update is a new load.
    pub(crate) fn reload(&mut self) -> Update {
        self.replay = None;
        Update::Lost(Error::Broken("the consumer missed a key"))
    }

    async fn read(&mut self) -> Result<Update, Error> {
        if let Some(replay) = &mut self.replay {
            let changed = |delivery| Update::Changed(self.bucket.record(delivery));
            return Ok(replay.next().await?.map_or(Update::Idle, changed));
        }
        let (records, replay) = self.bucket.catch_up(&self.patterns).await?;
        self.replay = Some(replay);
        self.backoff.reset();
        Ok(Update::Loaded(records))
    }
}

impl Bucket {
    /// Reads the keys that match any of `patterns` once, oldest write first.
    pub async fn load(&self, patterns: &[&str]) -> Result<Vec<Record>, Error> {
        Ok(self.catch_up(patterns).await?.0)
    }

    /// Gives the keys, and the replay that has their next changes.
    async fn catch_up(&self, patterns: &[impl Display]) -> Result<(Vec<Record>, Replay), Error> {
        // While a key is being rewritten, the server counts neither its old value nor its new one as pending.
        // So a replay can seem caught up too early, and only the list of subjects says what must come.
        let (mut replay, mut awaited) = tokio::try_join!(self.replay(patterns), self.subjects(patterns))?;
        let mut latest = HashMap::new();
        let mut caught_up = None;
        while !replay.is_caught_up()
            || !awaited.is_empty() && caught_up.get_or_insert_with(Instant::now).elapsed() < STRAGGLER_TIME
        {
            if let Some(delivery) = replay.next().await? {
                awaited.remove(delivery.subject.as_str());
                latest.insert(delivery.subject.to_string(), delivery);
            }
        }
        let mut records = Vec::from_iter(latest.into_values().map(|delivery| self.record(delivery)));
        records.sort_by_key(|record| record.revision);
        Ok((records, replay))
    }

    fn record(&self, delivery: Delivery) -> Record {
        let protocol = delivery.header(PROTOCOL).map(String::from);
        Record {
            key: self.key_of(&delivery).into(),
            protocol,
            revision: delivery.sequence,
            payload: delivery.payload,
        }
    }
}
