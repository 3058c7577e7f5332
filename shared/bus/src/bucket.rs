//! A JetStream KV bucket with MessagePack values.

use std::{collections::BTreeSet, fmt::Display, time::Duration};

use async_nats::{
    header::NATS_EXPECTED_LAST_SUBJECT_SEQUENCE,
    jetstream::stream::{Config, DiscardPolicy},
};
use futures::future::try_join_all;
use kubebus_protocol::{Code, Done, Name, Refusal, codec, guard::SHADOW_SECTION, header::PROTOCOL};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Bus, Delivery, Error, Replay, Role, header, jetstream::TIMEOUT, protocol_headers};

/// A value and the revision that stored it.
#[derive(Clone, Debug)]
pub struct Entry<T> {
    /// The value.
    pub value: T,
    /// Its revision, for compare-and-set.
    pub revision: u64,
}

/// Decodes an entry, unless it is of another protocol version. One with no version is of the first.
pub(crate) fn read_value<T: DeserializeOwned>(
    version: Option<&str>,
    payload: &[u8],
) -> Result<T, codec::Error> {
    codec::check_version(version.or(Some("1")))?;
    codec::decode(payload)
}

/// A bucket that keeps the last value of each key. Keys are subject tokens joined by dots: build them
/// from outside names with [`token`](kubebus_protocol::names::token).
#[derive(Clone)]
pub struct Bucket {
    bus: Bus,
    stream: String,
    prefix: String,
    timeout: Duration,
    expiry: Option<Duration>,
    /// Set for a section, whose bucket only that owner makes.
    section_of: Option<String>,
}

impl Bucket {
    /// The bucket of a worker or service. Keys under `member.` and `claim.` are taken. A shadow's
    /// own bucket is the part under `shadow.`, so that it never meets the live worker.
    pub fn of(bus: &Bus, owner: &Name) -> Self {
        let mut bucket = Self::named(bus, &bus.subjects().bucket(owner));
        if bus.is_shadow() && owner == bus.identity() {
            bucket.prefix = format!("{}{SHADOW_SECTION}.", bucket.prefix);
        }
        bucket
    }

    /// The bucket for what concerns the whole cluster, which only the watcher and the writer use.
    pub fn of_cluster(bus: &Bus) -> Self {
        Self::named(bus, &bus.subjects().cluster_bucket())
    }

    /// The keys under `<section>.` in the bucket of `owner`, as a bucket of their own. NATS permissions
    /// can open a section to others, and keep the rest closed.
    pub fn section(bus: &Bus, owner: &str, section: &str) -> Result<Self, Error> {
        let whole = Self::of(bus, &owner.parse()?);
        Ok(Self { prefix: format!("{}{section}.", whole.prefix), section_of: Some(owner.into()), ..whole })
    }

    fn named(bus: &Bus, name: &str) -> Self {
        let stream = format!("KV_{name}");
        let prefix = format!("$KV.{name}.");
        Self { bus: bus.clone(), stream, prefix, timeout: TIMEOUT, expiry: None, section_of: None }
    }

    /// The same bucket, with another deadline for its writes.
    pub fn within(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub(crate) fn bus(&self) -> &Bus {
        &self.bus
    }

    /// The same bucket, reached over another connection.
    pub(crate) fn over(&self, bus: Bus) -> Self {
        Self { bus, ..self.clone() }
    }

    /// The same bucket, whose writes expire. Readers are not told of an expiry.
    pub fn expiring(self, after: Duration) -> Self {
        Self { expiry: Some(after), ..self }
    }

    /// Makes the bucket exist. A worker asks the writer, and so can have only its own made.
    pub async fn ensure(&self) -> Result<(), Error> {
        if let Some(owner) = &self.section_of {
            let why = format!("{owner} has no bucket yet; start `kubebus {owner}`");
            return Err(Refusal::new(Code::Unavailable, why).into());
        }
        if self.bus.role() == Role::Core {
            let config = Config {
                max_messages_per_subject: 1,
                discard: DiscardPolicy::New,
                allow_message_ttl: true,
                ..self.bus.stream_config(&self.stream, &format!("{}>", self.prefix))
            };
            return self.bus.create_stream(&config).await;
        }
        let subject = self.bus.subjects().enrol(self.bus.identity());
        match self.bus.request::<Done>(subject, &Done::default(), None, TIMEOUT).await {
            Err(Error::NoResponders(_)) => {
                Err(Refusal::new(Code::Unavailable, "no writer is running; start `kubebus writer`").into())
            }
            answer => answer.map(drop),
        }
    }

    /// Stores a value, and gives its revision.
    pub async fn put(&self, key: &str, value: &impl Serialize) -> Result<u64, Error> {
        self.write(key, value, None).await
    }

    /// Stores a value only if the key is at `revision`; 0 means that it must not exist.
    pub async fn update(&self, key: &str, value: &impl Serialize, revision: u64) -> Result<u64, Error> {
        self.write(key, value, Some(revision)).await
    }

    /// As [`Self::update`], but also if the key no longer exists. A reader is not told of an expiry, and it may
    /// be reading from a server in which a crash has revived the key.
    pub(crate) async fn update_unless_rewritten(
        &self,
        key: &str,
        value: &impl Serialize,
        revision: u64,
    ) -> Result<u64, Error> {
        match self.update(key, value, revision).await {
            Err(Error::Conflict) if revision != 0 => self.update(key, value, 0).await,
            stored => stored,
        }
    }

    async fn write(&self, key: &str, value: &impl Serialize, expected: Option<u64>) -> Result<u64, Error> {
        let mut headers = protocol_headers(None);
        if let Some(revision) = expected {
            headers.insert(NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, revision.to_string());
        }
        if let Some(expiry) = self.expiry {
            headers = crate::expiring(headers, expiry);
        }
        let (subject, payload) = (format!("{}{key}", self.prefix), codec::encode(value)?.into());
        // NATS passes no `$KV` subject from one domain to another.
        let Some(routed) = self.bus.in_domain(&subject) else {
            return self.bus.store(subject, headers, payload, self.timeout).await;
        };
        // In another domain, a write to a bucket that does not exist is never answered. So a slow write asks.
        let is_absent = async {
            tokio::time::sleep(self.timeout / 4).await;
            matches!(self.bus.stream_state(&self.stream).await, Err(Error::NoStream))
        };
        tokio::select! {
            stored = self.bus.store(routed, headers, payload, self.timeout) => stored,
            true = is_absent => Err(Error::NoStream),
        }
    }

    /// Reads a key. The answer may be stale; a compare-and-set on its revision succeeds only if it is not.
    pub async fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<Entry<T>>, Error> {
        let stored = self.bus.last_on(&self.stream, &format!("{}{key}", self.prefix)).await?;
        let Some(stored) = stored else { return Ok(None) };
        let value = read_value(header(Some(&stored.headers), PROTOCOL), &stored.payload)?;
        Ok(Some(Entry { value, revision: stored.sequence }))
    }

    fn filters(&self, patterns: &[impl Display]) -> Vec<String> {
        patterns.iter().map(|pattern| format!("{}{pattern}", self.prefix)).collect()
    }

    pub(crate) async fn replay(&self, patterns: &[impl Display]) -> Result<Replay, Error> {
        Replay::open(&self.bus, &self.stream, &self.filters(patterns)).await
    }

    /// The subjects of the keys that match any of `patterns`.
    pub(crate) async fn subjects(&self, patterns: &[impl Display]) -> Result<BTreeSet<String>, Error> {
        let filters = self.filters(patterns);
        let lists = filters.iter().map(|filter| self.bus.stored_subjects(&self.stream, filter));
        Ok(try_join_all(lists).await?.into_iter().flatten().collect())
    }

    #[doc(hidden)]
    pub async fn tail(&self, patterns: &[&str]) -> Result<Replay, Error> {
        self.replay(patterns).await
    }

    #[doc(hidden)]
    pub fn key_of<'a>(&self, delivery: &'a Delivery) -> &'a str {
        delivery.subject.strip_prefix(&self.prefix).unwrap_or_default()
    }
}
