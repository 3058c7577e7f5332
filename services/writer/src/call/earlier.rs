//! Finds the version of an object that an intent was computed from, for its audit record and for the breaker.
//!
//! An intent does not carry the object that was read. Usually it is still the last message of its subject
//! in some feed, which costs the API server nothing. Otherwise it is got from the API server. If both
//! fail, the write goes ahead without it.

use std::{collections::HashSet, sync::Arc, time::Duration};

use kubebus_bus::{Bus, Recent, Task};
use kubebus_protocol::{Code, Feed, Intent, Name, codec, feed::split_api_version};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::{Instant, timeout, timeout_at};

use super::execute::{Caller, Executor};

const FEED_TIME: Duration = Duration::from_millis(250);
const GET_TIME: Duration = Duration::from_secs(1);
/// How often, at most, a miss has the feeds listed again.
const RELIST_AFTER: Duration = Duration::from_secs(2);
const MAX_FEEDS_TRIED: usize = 3;
const MAX_CURRENT: usize = 1024;
/// So that a worker which may write and not read leaves few denials in the cluster's audit log.
const DENIAL_KEPT: Duration = Duration::from_secs(60);
const MAX_DENIALS: usize = 10_000;

pub(crate) struct EarlierVersions {
    bus: Bus,
    feeds: Arc<Mutex<Vec<Feed>>>,
    listed: Mutex<Option<Instant>>,
    /// The feeds with no selector that had the very version wanted when last asked.
    current: Mutex<HashSet<Feed>>,
    /// Each worker, kind and namespace for which a get was lately forbidden.
    denials: Recent<(Name, String, String)>,
    /// The same for a review. A worker that may get only some names fails that, and its gets may still pass.
    unreadable: Recent<(Name, String, String)>,
}

fn version_of(object: &Value) -> &str {
    object["metadata"]["resourceVersion"].as_str().unwrap_or_default()
}

/// How long a search may take. Most of the time left is kept for the write.
fn patience(caller: &Caller<'_>) -> Duration {
    caller.time_left() / 8
}

impl EarlierVersions {
    pub fn new(bus: Bus) -> Self {
        let versions = Self {
            bus,
            feeds: Arc::default(),
            listed: Mutex::default(),
            current: Mutex::default(),
            denials: Recent::new(MAX_DENIALS, DENIAL_KEPT),
            unreadable: Recent::new(MAX_DENIALS, DENIAL_KEPT),
        };
        versions.relist();
        versions
    }

    /// Whether [`Self::in_a_feed`] will probably find the version, so that a write need not wait for it.
    pub fn is_likely_in_a_feed(&self, intent: &Intent) -> bool {
        !intent.dry_run
            && self.feeds_for(intent).first().is_some_and(|feed| self.current.lock().contains(feed))
    }

    /// The version, if a feed still has it.
    pub async fn in_a_feed(&self, caller: &Caller<'_>, intent: &Intent) -> Option<Value> {
        self.search_feeds(caller, intent).await.filter(|object| version_of(object) == intent.resource_version)
    }

    /// The version, from a feed or else from the API server.
    pub async fn find(&self, executor: &Executor, caller: &Caller<'_>, intent: &Intent) -> Option<Value> {
        let wanted = &intent.resource_version;
        if let Some(object) = self.search_feeds(caller, intent).await {
            return (version_of(&object) == wanted).then_some(object);
        }
        let got =
            timeout(GET_TIME.min(patience(caller)), self.get(executor, caller, intent)).await.ok()??;
        (wanted.is_empty() || version_of(&got) == wanted).then_some(got)
    }

    /// Whether the worker is known to have the right to get an intent's object. A feed does not tell.
    pub async fn may_read(&self, executor: &Executor, caller: &Caller<'_>, intent: &Intent) -> bool {
        let target = &intent.target;
        let asker = (caller.worker.clone(), target.kind_name(), target.namespace.clone());
        if self.unreadable.contains(&asker) {
            return false;
        }
        let review = timeout(GET_TIME.min(patience(caller)), executor.review_reading(caller, intent)).await;
        if matches!(&review, Ok(Err(refusal)) if refusal.code == Code::Forbidden) {
            self.unreadable.insert(asker);
        }
        matches!(review, Ok(Ok(())))
    }

    /// The feeds that may hold an intent's object. A dry run may name no version, and a Scale is in no feed.
    fn feeds_for(&self, intent: &Intent) -> Vec<Feed> {
        let version = split_api_version(&intent.target.api_version).1;
        let fits = |feed: &&Feed| {
            feed.may_hold(&intent.target)
                && !feed.metadata_only
                && (feed.version.is_empty() || feed.version == version)
                && !intent.resource_version.is_empty()
                && intent.subresource != "scale"
        };
        self.feeds.lock().iter().filter(fits).take(MAX_FEEDS_TRIED).cloned().collect()
    }

    /// The object in a feed, at the version wanted or a later one.
    async fn search_feeds(&self, caller: &Caller<'_>, intent: &Intent) -> Option<Value> {
        let target = &intent.target;
        let subjects = self.bus.subjects();
        let deadline = Instant::now() + FEED_TIME.min(patience(caller));
        let number = |version: &str| version.parse::<u64>().ok();
        for feed in self.feeds_for(intent) {
            let wanted = number(&intent.resource_version)?;
            let id = feed.id();
            let stream = subjects.feed_stream(&id);
            let subject = subjects.object(&id, &target.namespace, &target.name);
            if let Ok(Ok(Some(stored))) = timeout_at(deadline, self.bus.last_on(&stream, &subject)).await
                && let Ok(object) = codec::decode::<Value>(&stored.payload)
                && object["apiVersion"] == target.api_version
                && number(version_of(&object)) >= Some(wanted)
            {
                let whole = feed.labels.is_empty() && feed.fields.is_empty();
                let mut current = self.current.lock();
                let reliable =
                    whole && version_of(&object) == intent.resource_version && current.len() < MAX_CURRENT;
                _ = if reliable { current.insert(feed) } else { current.remove(&feed) };
                return Some(object);
            }
            self.current.lock().remove(&feed);
        }
        self.relist();
        None
    }

    /// Lists the feeds in the background, the least narrowed first.
    fn relist(&self) {
        let mut listed = self.listed.lock();
        if listed.is_some_and(|at| at.elapsed() < RELIST_AFTER) {
            return;
        }
        *listed = Some(Instant::now());
        let bus = self.bus.clone();
        let known = self.feeds.clone();
        let listing = async move {
            if let Ok(mut feeds) = kubebus_bus::feed::feeds(&bus).await {
                feeds.sort_by_key(|feed| feed.labels.len() + feed.fields.len());
                *known.lock() = feeds;
            }
        };
        Task::spawn("list of feeds", listing).detach();
    }

    async fn get(&self, executor: &Executor, caller: &Caller<'_>, intent: &Intent) -> Option<Value> {
        let target = &intent.target;
        let asker = (caller.worker.clone(), target.kind_name(), target.namespace.clone());
        // Leases are taken by the thousand, and a get for each would use up the slots that heartbeats need.
        if asker.1 == "Lease.coordination.k8s.io" || self.denials.contains(&asker) {
            return None;
        }
        let subresource = if intent.subresource == "scale" { "scale" } else { "" };
        let outcome = executor.run(caller, &Intent::get(target.clone()).subresource(subresource)).await;
        if outcome.as_ref().is_err_and(|refusal| refusal.code == Code::Forbidden) {
            self.denials.insert(asker);
        }
        outcome.ok()?.object
    }
}
