//! Keeps one feed's stream equal to the cluster: take it, list, publish what differs, then watch.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    hash::{BuildHasher, RandomState},
    pin::pin,
    sync::LazyLock,
    time::Duration,
};

use kubebus_bus::{
    Backoff, Bus, Claim,
    feed::{Change, MAX_BATCH, Publisher},
    random_id,
};
use kubebus_kube::{Api, Failure, Found};
use kubebus_protocol::feed::{FeedState, MARK_INTERVAL, Mark, Op};
use kubebus_telemetry::metrics::{self, Counter, KeyValue};
use tokio::time::{Instant, sleep};

use crate::{
    object::Identity,
    source::{Event, Source},
    wants::Wanted,
};

/// NATS stages each batch in files of its own, which costs more than storing a few messages one by one.
const MIN_BATCH: usize = 12;
const MAX_BATCH_BYTES: usize = 4 << 20;
const DISCOVERY_POLL: Duration = Duration::from_secs(1);
/// After an outage longer than this the feed is listed again, so that it is not live while far behind.
const RESUME_WITHIN: Duration = Duration::from_secs(10);

static CHANGES: LazyLock<Counter<u64>> =
    LazyLock::new(|| metrics::counter("kubebus.feed.changes", "Changes published"));
static LISTINGS: LazyLock<Counter<u64>> =
    LazyLock::new(|| metrics::counter("kubebus.feed.listings", "Complete listings of a feed"));

#[derive(Debug, thiserror::Error)]
enum Error {
    /// The stream's state is in doubt, so the feed must be taken anew.
    #[error(transparent)]
    Bus(#[from] kubebus_bus::Error),
    #[error(transparent)]
    Api(#[from] Failure),
}

/// Whether a watch may go on from its version after this. After a timeout it is already far behind.
fn is_blip(failure: &Failure) -> bool {
    matches!(failure, Failure::Unreachable(_)) || matches!(failure.code(), 429 | 500..)
}

/// Relays a feed until it is aborted.
pub(crate) async fn run(api: Api, bus: Bus, claim: Claim, wanted: Wanted) {
    let (mut backoff, mut reported) = (Backoff::up_to(Duration::from_secs(3)), String::new());
    loop {
        let mut mark = Mark::default();
        (mark.feed, mark.listing, mark.detail) = (wanted.feed.clone(), random_id(), "listing".into());
        let began = Instant::now();
        let Err(error) = match Publisher::take(&bus, &claim, &mark).await {
            Ok(publisher) => {
                let labels = [KeyValue::new("feed", wanted.feed.id().to_string())];
                let (objects, hasher, mark_due) =
                    (HashSet::new(), RandomState::new(), Instant::now() + MARK_INTERVAL);
                Relay { api: &api, wanted: &wanted, publisher, mark, mark_due, objects, hasher, labels }
                    .run()
                    .await
            }
            Err(error) => Err(error),
        };
        if began.elapsed() > Duration::from_secs(10) {
            backoff.reset();
            reported.clear();
        }
        if std::mem::replace(&mut reported, error.to_string()) != reported {
            tracing::warn!(feed = %wanted.feed, "cannot publish, starting over: {error}");
        }
        backoff.wait().await;
    }
}

struct Relay<'a> {
    api: &'a Api,
    wanted: &'a Wanted,
    publisher: Publisher,
    mark: Mark,
    mark_due: Instant,
    /// A hash for each object in the stream, so that marks can count them.
    objects: HashSet<u64>,
    hasher: RandomState,
    labels: [KeyValue; 1],
}

impl Relay<'_> {
    async fn run(mut self) -> Result<Infallible, kubebus_bus::Error> {
        let mut backoff = Backoff::up_to(Duration::from_secs(5));
        loop {
            let began = Instant::now();
            match self.synchronise().await {
                Ok(()) => {}
                Err(Error::Bus(error)) => return Err(error),
                Err(Error::Api(failure)) => self.report(&failure).await?,
            }
            if began.elapsed() > RESUME_WITHIN {
                backoff.reset();
            }
            self.marking(backoff.wait()).await?;
        }
    }

    /// Returns when the kind must be looked up and listed again.
    async fn synchronise(&mut self) -> Result<(), Error> {
        let (api, feed) = (self.api, &self.wanted.feed);
        match self.marking(api.find(&feed.group, &feed.version, &feed.kind)).await?? {
            Found::Served(resource) if !resource.namespaced && !feed.namespace.is_empty() => Ok(self
                .declare(FeedState::Forbidden, format!("{} is not namespaced", feed.kind_name()))
                .await?),
            Found::Served(resource) => {
                let source = Source { api: api.clone(), feed: feed.clone(), resource };
                self.list(&source).await?;
                self.watch(&source).await
            }
            Found::Elsewhere(served) => Ok(self
                .declare(FeedState::Syncing, format!("the cluster serves {served}, but not {}", feed.version))
                .await?),
            Found::Absent => {
                let held = self.survey().await?;
                self.publish_deletions(held).await?;
                self.declare(FeedState::NotServed, "the kind is not installed".into()).await?;
                while self.marking(api.look_up(&feed.group, &feed.version, &feed.kind)).await??
                    == Found::Absent
                {
                    self.marking(sleep(DISCOVERY_POLL)).await?;
                }
                Ok(self.declare(FeedState::Syncing, "listing".into()).await?)
            }
        }
    }

    /// Begins a listing, and gives the objects that the stream holds.
    async fn survey(&mut self) -> Result<HashMap<(String, String), Change>, Error> {
        self.mark.listing = random_id();
        // A feed that may be listed but not watched would otherwise flap between the two states.
        if self.mark.state != FeedState::Forbidden {
            self.declare(FeedState::Syncing, "listing".into()).await?;
        }
        let mut held = HashMap::new();
        self.publisher
            .survey(|change| _ = held.insert((change.namespace.clone(), change.name.clone()), change))
            .await?;
        self.objects = held.keys().map(|key| self.hasher.hash_one(key)).collect();
        Ok(held)
    }

    async fn list(&mut self, source: &Source) -> Result<(), Error> {
        let mut page = self.marking(source.list("")).await??;
        let mut held = self.survey().await?;
        let (api_version, kind) = (&source.resource.api_version, &source.feed.kind);
        loop {
            let mut changes = Vec::new();
            for object in page.items.iter().flatten() {
                let listed = Identity::of(object)?;
                let same =
                    held.remove(&(listed.namespace.clone(), listed.name.clone())).is_some_and(|held| {
                        // A withheld object is tried again, as the server's limit may have been raised.
                        held.op == Op::Put
                            && (&held.uid, &held.resource_version, &held.api_version)
                                == (&listed.uid, &listed.resource_version, api_version)
                    });
                if !same {
                    changes.push(listed.change(Op::Put, object, api_version, kind));
                }
            }
            self.publish(changes).await?;
            if page.metadata.next.is_empty() {
                break;
            }
            page = self.marking(source.list(&page.metadata.next)).await??;
        }
        self.publish_deletions(held).await?;
        (self.mark.resource_version, self.mark.api_version) =
            (page.metadata.resource_version, api_version.clone());
        LISTINGS.add(1, &self.labels);
        Ok(())
    }

    /// Publishes the deletions that no watch saw.
    async fn publish_deletions(&mut self, gone: HashMap<(String, String), Change>) -> Result<(), Error> {
        let mut gone = gone.into_values().peekable();
        while gone.peek().is_some() {
            let mut tombstones = Vec::new();
            for change in gone.by_ref().take(100) {
                let body = self.publisher.last_body(&change.namespace, &change.name).await?;
                tombstones.push(Change { op: Op::Delete, traceparent: None, body, ..change });
            }
            self.publish(tombstones).await?;
            self.marking(async {}).await?;
        }
        Ok(())
    }

    async fn watch(&mut self, source: &Source) -> Result<(), Error> {
        let (mut backoff, mut last_live, mut renewal) =
            (Backoff::up_to(Duration::from_secs(2)), Instant::now(), false);
        loop {
            let began = Instant::now();
            let ended = self.watch_once(source, std::mem::replace(&mut renewal, true)).await;
            if self.mark.state == FeedState::Live {
                last_live = Instant::now();
            }
            match ended {
                Ok(true) if began.elapsed() > Duration::from_secs(1) => {
                    backoff.reset();
                    continue;
                }
                Ok(true) => {}
                Ok(false) => return Ok(self.declare(FeedState::Syncing, "listing".into()).await?),
                Err(Error::Api(failure)) if is_blip(&failure) && last_live.elapsed() < RESUME_WITHIN => {
                    self.report(&failure).await?;
                }
                Err(error) => return Err(error),
            }
            self.marking(backoff.wait()).await?;
        }
    }

    /// Relays one watch to its end. Gives `false` if it cannot be continued from the current version.
    async fn watch_once(&mut self, source: &Source, renewal: bool) -> Result<bool, Error> {
        let (feed, version) = (&source.feed, self.mark.resource_version.clone());
        if renewal {
            if feed.version.is_empty() {
                let found = self.marking(self.api.look_up(&feed.group, "", &feed.kind)).await??;
                if !matches!(found, Found::Served(now) if now.api_version == source.resource.api_version) {
                    return Ok(false);
                }
            }
            let damaged = self.publisher.messages().await? <= self.objects.len() as u64;
            if damaged || self.marking(source.is_behind(&version)).await?? {
                return Ok(false);
            }
        }
        let mut watch = self.marking(source.watch(&version)).await??;
        let mut events = Vec::new();
        // A version that has expired is refused inside the watch, at once. Waiting for that keeps a
        // resumed feed from being live for a moment while it is far behind.
        if renewal && self.mark.state != FeedState::Live {
            _ = tokio::time::timeout(
                Duration::from_millis(250),
                watch.events.recv_many(&mut events, MAX_BATCH),
            )
            .await;
        }
        loop {
            let (mut changes, mut spans, mut version, mut failed) = (Vec::new(), Vec::new(), None, None);
            for event in events.drain(..) {
                match event {
                    Event::Change(change, span) => {
                        version = Some(change.resource_version.clone());
                        changes.push(*change);
                        spans.push(span);
                    }
                    Event::Bookmark(reached) => version = Some(reached),
                    Event::Failed(failure) => failed = Some(failure),
                }
            }
            self.publish(changes).await?;
            drop(spans);
            if let Some(version) = version {
                self.mark.resource_version = version;
            }
            if let Some(failure) = failed {
                return Err(failure.into());
            }
            self.declare(FeedState::Live, String::new()).await?;
            if self.marking(watch.events.recv_many(&mut events, MAX_BATCH)).await? == 0 {
                return Ok(true);
            }
        }
    }

    async fn publish(&mut self, changes: Vec<Change>) -> Result<(), kubebus_bus::Error> {
        let (mut batch, mut bytes, count) = (Vec::new(), 0, changes.len());
        for (position, change) in (1..).zip(changes) {
            let object = self.hasher.hash_one((&change.namespace, &change.name));
            _ = if change.op == Op::Delete {
                self.objects.remove(&object)
            } else {
                self.objects.insert(object)
            };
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

    /// Tells consumers of a failure, and waits as long as the API server asks.
    async fn report(&mut self, failure: &Failure) -> Result<(), kubebus_bus::Error> {
        let refused = matches!(failure.code(), 400 | 403 | 405);
        self.declare(if refused { FeedState::Forbidden } else { FeedState::Syncing }, failure.to_string())
            .await?;
        let asked = if let Failure::Refused(status) = failure { status.retry_after } else { None };
        self.marking(sleep(asked.unwrap_or_default().min(Duration::from_secs(60)))).await
    }

    /// Publishes a mark at once if the feed's state is new.
    async fn declare(&mut self, state: FeedState, detail: String) -> Result<(), kubebus_bus::Error> {
        let feed = &self.wanted.feed;
        match state {
            _ if (state, &detail) == (self.mark.state, &self.mark.detail) => return Ok(()),
            _ if state == self.mark.state => tracing::debug!("feed {feed} is {}: {detail}", state.as_str()),
            FeedState::Live => tracing::info!(objects = self.objects.len(), "feed {feed} is live"),
            FeedState::Forbidden => tracing::warn!("feed {feed} is forbidden: {detail}"),
            _ => tracing::info!("feed {feed} is {}: {detail}", state.as_str()),
        }
        (self.mark.state, self.mark.detail) = (state, detail);
        self.publish_mark().await
    }

    async fn publish_mark(&mut self) -> Result<(), kubebus_bus::Error> {
        let mut mark = self.mark.clone();
        mark.objects = self.objects.len() as u64;
        if mark.state != FeedState::Live {
            (mark.resource_version, mark.api_version) = Default::default();
        }
        self.mark_due = Instant::now() + MARK_INTERVAL;
        self.publisher.mark(&mark).await
    }

    /// Awaits `work`, publishing marks meanwhile when they are due or asked for.
    async fn marking<T>(&mut self, work: impl Future<Output = T>) -> Result<T, kubebus_bus::Error> {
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
