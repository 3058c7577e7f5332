//! Keeping room in NATS's store for membership, without which nothing runs.
//!
//! NATS cannot set space aside for a bucket: once the store is full, it refuses renewals like anything else.
//! Feeds are what fills it, and they can be rebuilt, so a feed is evicted: its stream is deleted. That needs
//! no claim and no space.
//!
//! A client can see an account's limit, so a feed is evicted before that is reached. It cannot see a server's
//! limit, so there the eviction follows NATS's first refusals.

use std::{convert::Infallible, time::Duration};

use async_nats::jetstream::stream::Info;
use kubebus_bus::{Bus, Error};
use kubebus_protocol::{FeedId, feed::DOES_NOT_FIT, refusal};
use kubebus_telemetry::metrics;
use serde_json::Value;
use tokio::time::{sleep, timeout};

/// The space that feeds leave free, unless that is more than a tenth of the account's limit.
const RESERVE: u64 = 32 << 20;
/// Evicting a smaller feed frees nothing worth having.
const WORTH_EVICTING: u64 = 1 << 20;
/// How long the servers of a cluster take to tell one another how much an account uses.
const ACCOUNTING_LAG: Duration = Duration::from_secs(3);
/// Longer than the pause between two attempts at a renewal or a batch.
const NEXT_REFUSAL: Duration = Duration::from_secs(2);
/// Longer than a relay takes to notice that its stream is gone.
const NOTICE_TIME: Duration = Duration::from_secs(15);

metrics::declare! { EVICTIONS = counter("kubebus.feed.evictions", "Times that a feed did not fit in NATS's store"); }

/// What matters of a stream in the account.
#[derive(Debug)]
struct Usage {
    stream: String,
    /// Of all its copies.
    bytes: u64,
    /// For one of this cluster's feeds: whether nobody reads it, and when it was made.
    feed: Option<(bool, i64)>,
}

/// The feed to evict. Of those that are large, it is one that nobody reads, or else the newest. So it is the
/// newcomer that yields, and every replica makes the same choice.
fn victim(streams: &[Usage]) -> Option<&str> {
    let feeds = || streams.iter().filter(|usage| usage.feed.is_some());
    let large = WORTH_EVICTING.max(feeds().map(|usage| usage.bytes).max()? / 4);
    feeds()
        .filter(|usage| usage.bytes >= large)
        .max_by_key(|usage| usage.feed)
        .map(|usage| usage.stream.as_str())
}

fn is_crowded(streams: &[Usage], limit: u64) -> bool {
    streams.iter().map(|usage| usage.bytes).sum::<u64>() > limit - RESERVE.min(limit / 10)
}

/// The account's limit on the bytes of all copies, from the answer to `$JS.API.INFO`. The limit of a tier, such
/// as `R3`, is for one copy.
fn limit_of(account: &Value) -> Option<u64> {
    let limit = |of: &Value| of["limits"]["max_storage"].as_u64().filter(|limit| *limit > 0);
    let tiers = account["tiers"].as_object().into_iter().flatten().filter(|(_, tier)| tier["streams"] != 0);
    let of_tiers =
        tiers.filter_map(|(name, tier)| limit(tier)?.checked_mul(name.strip_prefix('R')?.parse().ok()?));
    of_tiers.reduce(u64::saturating_add).or(limit(account))
}

/// The error with which a relay learns that its feed has no room.
fn does_not_fit(remedy: &str) -> Error {
    EVICTIONS.add(1, &[]);
    refusal!(TooLarge, "{DOES_NOT_FIT}; narrow the feed, or {remedy}").into()
}

#[derive(Clone)]
pub(crate) struct Room {
    pub bus: Bus,
    max_feed_bytes: u64,
}

impl Room {
    pub fn new(bus: Bus, max_feed_mib: u32) -> Self {
        EVICTIONS.add(0, &[]);
        Self { bus, max_feed_bytes: u64::from(max_feed_mib) << 20 }
    }

    /// Makes room for a feed that has `stored` bytes to store `more`, or fails with [`does_not_fit`].
    pub async fn make(&self, feed: &FeedId, stored: u64, more: u64) -> Result<(), Error> {
        if stored + more > self.max_feed_bytes {
            return Err(does_not_fit("raise the watcher's --max-feed-mib"));
        }
        // These calls need JetStream's own leader, which publishing does not, so they may fail without harm.
        let Ok(Some(limit)) = self.limit().await else { return Ok(()) };
        let own = self.bus.subjects().feed_stream(feed);
        let Ok(streams) = self.streams(&own, more).await else { return Ok(()) };
        match victim(&streams).filter(|_| is_crowded(&streams, limit)) {
            Some(stream) if stream == own => Err(does_not_fit("raise the account's limit")),
            Some(stream) => self.evict(stream).await,
            None => Ok(()),
        }
    }

    /// Says why a feed cannot be published for lack of room, if that is what is behind a relay's `error`. A relay
    /// is not told when a replica evicts its feed, and only finds the stream gone.
    pub async fn shortage(&self, feed: &FeedId, error: &Error) -> Option<String> {
        if let Error::Refused(refusal) = error {
            return Some(refusal.message.clone());
        }
        if error.is_stream_full() {
            return Some(does_not_fit("raise the watcher's --nats-stream-mib").to_string());
        }
        self.bus.last_overflow().filter(|at| at.elapsed() < NOTICE_TIME)?;
        let is_gone = matches!(
            self.bus.stream_state(&self.bus.subjects().feed_stream(feed)).await,
            Err(Error::NoStream)
        );
        is_gone.then(|| does_not_fit("raise NATS's max_file_store").to_string())
    }

    /// Evicts a feed whenever NATS refuses this replica's messages for lack of space.
    pub async fn keep(&self) -> Infallible {
        loop {
            self.bus.overflow().await;
            if let Err(error) = self.recover().await {
                tracing::warn!("cannot make room in NATS's store: {error}");
            }
        }
    }

    async fn recover(&self) -> Result<(), Error> {
        let limit = self.limit().await?;
        let streams = self.streams("", 0).await?;
        let Some(stream) = victim(&streams) else {
            sleep(ACCOUNTING_LAG).await;
            return Ok(());
        };
        // Another replica may have made room since the refusal. So unless the list itself shows that the store
        // is full, it takes a refusal that is newer than the list.
        if !limit.is_some_and(|limit| is_crowded(&streams, limit)) {
            sleep(limit.map_or(Duration::ZERO, |_| ACCOUNTING_LAG)).await;
            if timeout(NEXT_REFUSAL, self.bus.overflow()).await.is_err() {
                return Ok(());
            }
        }
        self.evict(stream).await
    }

    async fn evict(&self, stream: &str) -> Result<(), Error> {
        tracing::warn!("NATS's store is full, so the stream {stream} is deleted");
        self.bus.delete_stream(stream).await
    }

    async fn limit(&self) -> Result<Option<u64>, Error> {
        Ok(limit_of(&self.bus.api("INFO", "").await?))
    }

    /// Every stream of the account, as it will be once `growing` has stored `more`.
    async fn streams(&self, growing: &str, more: u64) -> Result<Vec<Usage>, Error> {
        let ours = self.bus.subjects().feed_stream_prefix();
        let usage = |Info { config, state, created, .. }| Usage {
            bytes: (state.bytes + if config.name == growing { more } else { 0 }) * config.num_replicas as u64,
            feed: config
                .name
                .starts_with(&ours)
                .then(|| (state.consumer_count == 0, created.unix_timestamp())),
            stream: config.name,
        };
        Ok(self.bus.list_streams(">").await?.found.into_iter().map(|stream| usage(stream.info)).collect())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn usage(stream: &str, mib: u64, feed: Option<(bool, i64)>) -> Usage {
        Usage { stream: stream.into(), bytes: mib << 20, feed }
    }

    #[test]
    fn the_victim_is_a_large_feed_that_nobody_reads_or_else_the_newest() {
        let mut streams = vec![
            usage("audit", 900, None),
            usage("pods", 400, Some((false, 1))),
            usage("tail", 150, Some((false, 2))),
            usage("small", 9, Some((true, 3))),
        ];
        assert_eq!(victim(&streams), Some("tail"));
        streams.push(usage("unread", 100, Some((true, 0))));
        assert_eq!(victim(&streams), Some("unread"));
        assert_eq!(victim(&[usage("audit", 900, None), usage("nodes", 0, Some((false, 1)))]), None);
    }

    #[test]
    fn feeds_leave_32_mib_free_or_a_tenth_of_a_small_limit() {
        let crowded = |used, limit: u64| is_crowded(&[usage("s", used, None)], limit << 20);
        assert_eq!(
            [crowded(968, 1000), crowded(969, 1000), crowded(90, 100), crowded(91, 100)],
            [false, true, false, true]
        );
    }

    #[test]
    fn the_limit_is_the_account_s_or_that_of_the_tiers_in_use() {
        let limited = |bytes: i64, streams| json!({"limits": {"max_storage": bytes}, "streams": streams});
        assert_eq!([limited(-1, 1), limited(50, 1)].each_ref().map(limit_of), [None, Some(50)]);
        assert_eq!(limit_of(&json!({"tiers": {"R1": limited(7, 0), "R3": limited(10, 4)}})), Some(30));
    }
}
