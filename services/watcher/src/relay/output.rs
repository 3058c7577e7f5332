//! What a relay writes into its feed's stream: changes in batches, and marks.

use std::{collections::HashMap, pin::pin};

use kubebus_bus::{
    Bus, Claim, Error,
    feed::{Census, Change, MAX_BATCH, Publisher},
    random_id,
};
use kubebus_protocol::{FeedState, Mark, Op, feed::MARK_INTERVAL};
use kubebus_telemetry::metrics::{self, KeyValue};
use tokio::time::Instant;

use crate::wants::Wanted;

/// NATS stages each batch in files of its own, which costs more than storing a few messages one by one.
const MIN_BATCH: usize = 12;
const MAX_BATCH_BYTES: usize = 4 << 20;

metrics::declare! { CHANGES = counter("kubebus.feed.changes", "Changes published"); }

/// The objects in a stream, without their bodies, by namespace and name.
pub(super) type Inventory = HashMap<(String, String), Change>;

/// After any error the stream's state is in doubt, so this must be dropped and the feed taken anew.
pub(super) struct Output<'a> {
    wanted: &'a Wanted,
    publisher: Publisher,
    /// What the next mark will say.
    pub mark: Mark,
    mark_due: Instant,
    objects: Census,
    pub labels: [KeyValue; 1],
}

impl<'a> Output<'a> {
    /// Takes over the feed's stream, and fences whoever had it before.
    pub async fn take(bus: &Bus, claim: &Claim, wanted: &'a Wanted) -> Result<Self, Error> {
        let mut mark = Mark::default();
        mark.feed = wanted.feed.clone();
        mark.listing = random_id();
        mark.detail = "listing".into();
        Ok(Self {
            wanted,
            publisher: Publisher::take(bus, claim, &mark).await?,
            mark,
            mark_due: Instant::now() + MARK_INTERVAL,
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
        self.publisher
            .inventory(|change| _ = stored.insert((change.namespace.clone(), change.name.clone()), change))
            .await?;
        self.objects = Census::default();
        stored.values().for_each(|change| self.objects.note(change));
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
            for change in gone.by_ref().take(100) {
                let body = self.publisher.last_body(&change.namespace, &change.name).await?;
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
        let mut batch = Vec::new();
        let mut bytes = 0;
        for (position, change) in (1..).zip(changes) {
            self.objects.note(&change);
            bytes += change.body.len();
            batch.push(change);
            if position == count || count < MIN_BATCH || batch.len() == MAX_BATCH || bytes >= MAX_BATCH_BYTES
            {
                CHANGES.add(batch.len() as u64, &self.labels);
                self.publisher.publish(std::mem::take(&mut batch)).await?;
                bytes = 0;
            }
        }
        Ok(())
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
        self.publisher.mark(&mark).await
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
            self.publish_mark().await?;
        }
    }
}
