//! What JetStream says about this cluster's streams.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use kubebus_bus::{Bus, Error, Listing, StreamInfo};

/// This cluster's streams, buckets included.
pub type Streams = Listing<StreamInfo>;

pub async fn list(bus: &Bus) -> Result<Streams, Error> {
    let mut all = matching(bus, &bus.subjects().scoped(">")).await?;
    let buckets = buckets(bus).await?;
    all.found.extend(buckets.found);
    all.missing.extend(buckets.missing);
    Ok(all)
}

pub async fn buckets(bus: &Bus) -> Result<Streams, Error> {
    matching(bus, "$KV.>").await
}

async fn matching(bus: &Bus, subjects: &str) -> Result<Streams, Error> {
    let ours = bus.subjects().cluster_bucket();
    let is_ours = |name: &str| {
        let rest = name.trim_start_matches("KV_").strip_prefix(&ours);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('_'))
    };
    let mut all = bus.list_streams(subjects).await?;
    all.found.retain(|stream| is_ours(&stream.info.config.name));
    all.missing.retain(|name| is_ours(name));
    Ok(all)
}

/// The last message on a subject, and its age. Both times are the server's, so this machine's clock plays
/// no part.
pub async fn last(bus: &Bus, stream: &StreamInfo, subject: &str) -> Result<Option<(Bytes, Duration)>, Error> {
    let last = bus.last_on(&stream.info.config.name, subject).await?;
    Ok(last.map(|message| {
        let age = stream.answered.as_nanosecond() - message.time.unix_timestamp_nanos();
        (message.payload, Duration::from_nanos(age.try_into().unwrap_or_default()))
    }))
}

/// Who reads a stream, each with the messages that its slowest replica has yet to be sent.
pub async fn readers(bus: &Bus, stream: &StreamInfo) -> Result<BTreeMap<String, u64>, Error> {
    let consumers = bus.list_consumers(&stream.info.config.name).await?.found;
    let mut readers = BTreeMap::new();
    for consumer in consumers.into_iter().filter(|consumer| consumer.push_bound) {
        let lag = readers.entry(consumer.config.description.unwrap_or_default()).or_default();
        *lag = consumer.num_pending.max(*lag);
    }
    Ok(readers)
}
