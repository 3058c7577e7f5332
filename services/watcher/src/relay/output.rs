//! What a relay writes into its feed's stream: changes in batches, and marks.

use std::{collections::HashMap, pin::pin, sync::atomic::Ordering, time::Duration};

use kubebus_bus::{
    Claim, Error,
    feed::{Census, Change, MAX_BATCH, Publisher},
    hash, random_id,
};
use kubebus_protocol::{FeedState, Mark, Op, feed::MARK_INTERVAL};
use kubebus_telemetry::metrics::{self, KeyValue};
use tokio::time::Instant;

use crate::{room::Room, wants::Wanted};

/// A lone NATS server stages each batch in files, which takes about this long.
const STAGING_TIME: Duration = Duration::from_millis(4);
/// From this many changes on, a batch costs NATS less CPU, however near it is.
const LARGE_BATCH: usize = 12;
const MAX_BATCH_BYTES: usize = 4 << 20;
/// How much is published between two looks at the room that is left.
const UNCHECKED_BYTES: usize = 1 << 20;
/// While the store is full, a message is offered this often, this many times.
const OFFER_PAUSE: Duration = Duration::from_millis(100);
const OFFERS: usize = 100;

metrics::declare! { CHANGES = counter("kubebus.feed.changes", "Changes published"); }

/// The objects in a stream, by namespace and name.
pub(super) type Inventory = HashMap<(String, String), Stored>;

/// An object in a stream, with a hash in place of its body.
pub(super) struct Stored {
    change: Change,
    body: u64,
}

impl Stored {
    /// Whether the stream has the object as it is listed. Its version does not tell: when a schema gains a
    /// default, the API server shows that at the old version. An object that was withheld is tried again, as
    /// NATS's limit may have been raised.
    pub fn is(&self, listed: &Change) -> bool {
        self.change.op == listed.op && self.body == hash(&listed.body) && !listed.body.is_empty()
    }
}

/// Whether `count` changes are stored sooner as one batch, or else one by one at a `round_trip` each.
fn is_worth_a_batch(count: usize, round_trip: Duration) -> bool {
    count >= LARGE_BATCH || round_trip * count.saturating_sub(1) as u32 >= STAGING_TIME
}

/// Counts the times that one message was refused for lack of space, while [`Room`] evicts a feed.
#[derive(Default)]
struct Offers(usize);

impl Offers {
    async fn must_repeat(&mut self, outcome: Result<(), Error>) -> Result<bool, Error> {
        match outcome {
            Err(error) if error.is_store_full() && self.0 < OFFERS => {
                self.0 += 1;
                tokio::time::sleep(OFFER_PAUSE).await;
                Ok(true)
            }
            outcome => outcome.map(|()| false),
        }
    }
}

/// After any error the stream's state is in doubt, so this must be dropped and the feed taken anew.
pub(super) struct Output<'a> {
    wanted: &'a Wanted,
    room: &'a Room,
    publisher: Publisher,
    /// The bytes published since the room was last looked at.
    unchecked: usize,
    /// How long NATS has lately taken to store one message.
    round_trip: Duration,
    /// What the next mark will say.
    pub mark: Mark,
    mark_due: Instant,
    /// When the stream may next be searched for revived objects.
    search_due: Instant,
    objects: Census,
    pub labels: [KeyValue; 1],
}

impl<'a> Output<'a> {
    /// Takes over the feed's stream, and fences whoever had it before.
    pub async fn take(room: &'a Room, claim: &Claim, wanted: &'a Wanted) -> Result<Self, Error> {
        let mut mark = Mark::default();
        mark.feed = wanted.feed.clone();
        mark.listing = random_id();
        mark.detail = "listing".into();
        Ok(Self {
            wanted,
            room,
            publisher: Publisher::take(&room.bus, claim, &mark).await?,
            unchecked: 0,
            round_trip: Duration::ZERO,
            mark,
            mark_due: Instant::now() + MARK_INTERVAL,
            search_due: Instant::now(),
            objects: Census::default(),
            labels: [KeyValue::new("feed", wanted.feed.id().to_string())],
        })
    }

    /// Tells consumers that a listing begins, and gives what the stream has so far.
    pub async fn begin_listing(&mut self) -> Result<Inventory, Error> {
        self.mark.listing = random_id();
        // A feed that may be listed but not watched would otherwise flap between the two states.
        if self.mark.state != FeedState::Forbidden {
            self.declare(FeedState::Syncing, "listing".into()).await?;
        }
        let mut stored = Inventory::new();
        let note = |mut change: Change| {
            let body = hash(std::mem::take(&mut change.body));
            stored.insert((change.namespace.clone(), change.name.clone()), Stored { change, body });
        };
        self.publisher.read_back(note).await?;
        self.objects = Census::default();
        stored.values().for_each(|stored| self.objects.note(&stored.change));
        Ok(stored)
    }

    /// Whether the stream has fewer messages than its objects and its mark need.
    pub async fn has_lost_messages(&self) -> Result<bool, Error> {
        Ok(self.publisher.messages().await? <= self.objects.count())
    }

    /// Publishes the deletions that no watch saw.
    pub async fn publish_deletions(&mut self, gone: Inventory) -> Result<(), Error> {
        let mut gone = gone.into_values().peekable();
        while gone.peek().is_some() {
            let mut tombstones = Vec::new();
            let mut bytes = 0;
            while let Some(Stored { change, .. }) =
                gone.next_if(|_| tombstones.len() < 100 && bytes < MAX_BATCH_BYTES)
            {
                let body = self.publisher.last_body(&change.namespace, &change.name).await?;
                bytes += body.len();
                tombstones.push(Change { op: Op::Delete, traceparent: None, body, ..change });
            }
            self.publish(tombstones).await?;
            // A mark may be due by now.
            self.marking(async {}).await?;
        }
        Ok(())
    }

    pub async fn publish(&mut self, changes: Vec<Change>) -> Result<(), Error> {
        let count = changes.len();
        self.mark.changes += count as u64;
        let one_by_one = !is_worth_a_batch(count, self.round_trip);
        let mut batch = Vec::new();
        let mut bytes = 0;
        for (position, change) in (1..).zip(changes) {
            self.objects.note(&change);
            bytes += change.body.len();
            batch.push(change);
            if position == count || one_by_one || batch.len() == MAX_BATCH || bytes >= MAX_BATCH_BYTES {
                CHANGES.add(batch.len() as u64, &self.labels);
                self.publish_batch(std::mem::take(&mut batch)).await?;
                bytes = 0;
            }
        }
        Ok(())
    }

    async fn publish_batch(&mut self, batch: Vec<Change>) -> Result<(), Error> {
        let more: usize =
            batch.iter().filter(|change| change.op != Op::Delete).map(|change| change.body.len()).sum();
        self.unchecked += more;
        if self.unchecked >= UNCHECKED_BYTES {
            self.unchecked = 0;
            let stored = self.publisher.state().await?.bytes;
            self.room.make(&self.wanted.feed.id(), stored, more as u64).await?;
        }
        let mut offers = Offers::default();
        let began = Instant::now();
        while offers.must_repeat(self.publisher.publish(batch.clone()).await).await? {}
        if batch.len() == 1 {
            self.note_round_trip(began);
        }
        Ok(())
    }

    fn note_round_trip(&mut self, began: Instant) {
        self.round_trip = (self.round_trip * 3 + began.elapsed()) / 4;
    }

    /// Publishes a mark at once if the feed's state is new.
    pub async fn declare(&mut self, state: FeedState, detail: String) -> Result<(), Error> {
        let feed = &self.wanted.feed;
        match state {
            _ if (state, &detail) == (self.mark.state, &self.mark.detail) => return Ok(()),
            _ if state == self.mark.state => tracing::debug!("feed {feed} is {}: {detail}", state.as_str()),
            FeedState::Live => tracing::info!(objects = self.objects.count(), "feed {feed} is live"),
            FeedState::Forbidden => tracing::warn!("feed {feed} is forbidden: {detail}"),
            _ => tracing::info!("feed {feed} is {}: {detail}", state.as_str()),
        }
        self.mark.state = state;
        self.mark.detail = detail;
        self.publish_mark().await
    }

    async fn publish_mark(&mut self) -> Result<(), Error> {
        let mut mark = self.mark.clone();
        mark.objects = self.objects.count();
        if mark.state != FeedState::Live {
            mark.resource_version.clear();
            mark.api_version.clear();
        }
        self.mark_due = Instant::now() + MARK_INTERVAL;
        // A subscriber reads the feed up to a mark first, so its history need not begin any sooner.
        self.publisher.keep_history(self.wanted.history.load(Ordering::Relaxed));
        let mut offers = Offers::default();
        let began = Instant::now();
        while offers.must_repeat(self.publisher.mark(&mark).await).await? {}
        self.note_round_trip(began);
        Ok(())
    }

    /// Awaits `work`, publishing marks meanwhile when they are due or asked for.
    pub async fn marking<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Error> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                () = tokio::time::sleep_until(self.mark_due) => {}
                () = self.wanted.mark.notified() => {}
                done = &mut work => return Ok(done),
            }
            self.erase_revived().await?;
            self.publish_mark().await?;
        }
    }

    /// If a consumer has miscounted, erases the deleted objects that a crash of NATS has revived. The feed waits
    /// meanwhile, so this gets at most a tenth of the time, however often consumers ask.
    async fn erase_revived(&mut self) -> Result<(), Error> {
        let began = Instant::now();
        let may_search = self.mark.state.is_complete() && began >= self.search_due;
        if !may_search || !self.wanted.miscounted.swap(false, Ordering::Relaxed) {
            return Ok(());
        }
        // A copy that cannot be read is no reason to list again. A consumer that still miscounts says so.
        let revived = self.publisher.find_revived(&self.objects).await.unwrap_or_default();
        self.search_due = began + 10 * began.elapsed();
        if !revived.is_empty() {
            let feed = &self.wanted.feed;
            tracing::warn!(%feed, "erasing {} deleted objects that a NATS server still has", revived.len());
        }
        self.publisher.erase(&revived).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_further_nats_is_the_fewer_changes_make_a_batch() {
        let fewest = |micros| (1..).find(|count| is_worth_a_batch(*count, Duration::from_micros(micros)));
        assert_eq!([0, 400, 2_000, 200_000].map(fewest), [12, 11, 3, 2].map(Some));
    }
}
