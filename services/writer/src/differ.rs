//! Works out which fields a write changed.
//!
//! An intent does not carry the object that was read. That is usually still the last message of its
//! subject in some feed, which costs the API server nothing; otherwise it is got. Neither may fail a write.
//! Where a feed of the whole kind had the last object, the write does not wait for the feed's answer.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use kubebus_bus::Bus;
use kubebus_protocol::{
    codec,
    diff::Diff,
    feed::{Feed, split_api_version},
    intent::{Intent, PatchType, Verb},
    names::Name,
    reply::{Code, Done, Refusal},
};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::{Instant, timeout, timeout_at};

use crate::execute::{Caller, Executor};

const FEED_TIME: Duration = Duration::from_millis(250);
const GET_TIME: Duration = Duration::from_secs(1);
/// How often, at most, a miss has the feeds listed again.
const RELIST_AFTER: Duration = Duration::from_secs(2);
const MAX_FEEDS_TRIED: usize = 3;
const MAX_CURRENT: usize = 1024;
/// So that a worker which may write and not read leaves few denials in the cluster's audit log.
const DENIAL_KEPT: Duration = Duration::from_secs(60);
const MAX_DENIALS: usize = 10_000;

pub(crate) struct Differ {
    bus: Bus,
    feeds: Arc<Mutex<Vec<Feed>>>,
    listed: Mutex<Option<Instant>>,
    /// The feeds with no selector that had the very version wanted when last asked.
    current: Mutex<HashSet<Feed>>,
    /// When a worker was last refused a get of a kind in a namespace.
    denials: Mutex<HashMap<(Name, String, String), Instant>>,
}

fn version_of(object: &Value) -> &str {
    object["metadata"]["resourceVersion"].as_str().unwrap_or_default()
}

/// Most of the deadline is the write's.
fn patience(caller: &Caller<'_>) -> Duration {
    caller.deadline.saturating_duration_since(Instant::now()) / 8
}

/// Whether the API server answers with the object as it is afterwards.
fn has_fields(intent: &Intent) -> bool {
    match intent.verb {
        Verb::Create => intent.subresource.is_empty(),
        verb => matches!(verb, Verb::Replace | Verb::Patch | Verb::Apply),
    }
}

/// What an intent asks for, where there is no result to compare with.
pub(crate) fn asked(intent: &Intent, before: Option<&Value>) -> Diff {
    match before {
        _ if !has_fields(intent) => Diff::default(),
        _ if intent.verb == Verb::Create => Diff::between(&Value::Null, &intent.body),
        Some(before) if intent.verb == Verb::Replace => Diff::between(before, &intent.body),
        Some(before) if intent.verb == Verb::Patch && intent.patch_type == PatchType::Merge => {
            let mut after = before.clone();
            json_patch::merge(&mut after, &intent.body);
            Diff::between(before, &after)
        }
        _ => Diff::asked_by(&intent.body),
    }
}

impl Differ {
    pub fn new(bus: Bus) -> Self {
        let differ = Self {
            bus,
            feeds: Arc::default(),
            listed: Mutex::default(),
            current: Mutex::default(),
            denials: Mutex::default(),
        };
        differ.relist();
        differ
    }

    /// Carries out an intent, and says what it changed or, if it was refused, would have. The diff is
    /// whole: [`Diff::fit`] it before it leaves the process.
    pub async fn run(
        &self,
        executor: &Executor,
        caller: &Caller<'_>,
        intent: &Intent,
    ) -> (Result<Done, Refusal>, Option<Diff>) {
        if !has_fields(intent) {
            return (executor.run(caller, intent).await, None);
        }
        let writing = executor.exchange(caller, intent);
        let (before, written) = match intent.verb {
            Verb::Create => (Some(Value::Null), writing.await),
            // The question is sent first, and the write's echo is three hops behind it.
            _ if !intent.dry_run
                && self.feeds_for(intent).first().is_some_and(|feed| self.current.lock().contains(feed)) =>
            {
                let (found, written) = tokio::join!(biased; self.in_a_feed(caller, intent), writing);
                (found.filter(|object| version_of(object) == intent.resource_version), written)
            }
            _ => (self.before(executor, caller, intent).await, writing.await),
        };
        let (outcome, after) = match written {
            Ok((done, body)) => (Ok(done), before.as_ref().and_then(|_| serde_json::from_slice(&body).ok())),
            Err(refusal) => (Err(refusal), None),
        };
        let diff = match (&before, after) {
            (Some(before), Some(after)) => Diff::between(before, &after),
            _ => asked(intent, before.as_ref()),
        };
        (outcome, Some(diff))
    }

    /// The object at the version that the intent was computed from.
    pub async fn before(&self, executor: &Executor, caller: &Caller<'_>, intent: &Intent) -> Option<Value> {
        let wanted = &intent.resource_version;
        if let Some(object) = self.in_a_feed(caller, intent).await {
            return (version_of(&object) == wanted).then_some(object);
        }
        let got =
            timeout(GET_TIME.min(patience(caller)), self.get(executor, caller, intent)).await.ok()??;
        (wanted.is_empty() || version_of(&got) == wanted).then_some(got)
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
    async fn in_a_feed(&self, caller: &Caller<'_>, intent: &Intent) -> Option<Value> {
        let (target, subjects) = (&intent.target, self.bus.subjects());
        let deadline = Instant::now() + FEED_TIME.min(patience(caller));
        let number = |version: &str| version.parse::<u64>().ok();
        for feed in self.feeds_for(intent) {
            let (id, wanted) = (feed.id(), number(&intent.resource_version)?);
            let (stream, subject) =
                (subjects.feed_stream(&id), subjects.object(&id, &target.namespace, &target.name));
            if let Ok(Ok(Some(stored))) = timeout_at(deadline, self.bus.last_message(&stream, &subject)).await
                && let Ok(object) = codec::decode::<Value>(&stored.payload)
                && object["apiVersion"] == target.api_version
                && number(version_of(&object)) >= Some(wanted)
            {
                let (mut current, whole) =
                    (self.current.lock(), feed.labels.is_empty() && feed.fields.is_empty());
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
        let (bus, known) = (self.bus.clone(), self.feeds.clone());
        tokio::spawn(async move {
            if let Ok(mut feeds) = kubebus_bus::feed::feeds(&bus).await {
                feeds.sort_by_key(|feed| feed.labels.len() + feed.fields.len());
                *known.lock() = feeds;
            }
        });
    }

    async fn get(&self, executor: &Executor, caller: &Caller<'_>, intent: &Intent) -> Option<Value> {
        let target = &intent.target;
        let asker = (caller.worker.clone(), target.kind_name(), target.namespace.clone());
        // Leases share their capacity with heartbeats, and are taken by the thousand.
        if asker.1 == "Lease.coordination.k8s.io"
            || self.denials.lock().get(&asker).is_some_and(|at| at.elapsed() < DENIAL_KEPT)
        {
            return None;
        }
        let subresource = if intent.subresource == "scale" { "scale" } else { "" };
        let outcome = executor.run(caller, &Intent::get(target.clone()).subresource(subresource)).await;
        if outcome.as_ref().is_err_and(|refusal| refusal.code == Code::Forbidden) {
            let mut denials = self.denials.lock();
            if denials.len() >= MAX_DENIALS {
                denials.clear();
            }
            denials.insert(asker, Instant::now());
        }
        outcome.ok()?.object
    }
}

#[cfg(test)]
mod tests {
    use kubebus_protocol::intent::Target;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_refused_write_is_compared_with_what_was_read_where_that_is_known() {
        let patch = Intent::new(Verb::Patch, Target::default(), json!({"spec": {"n": 2, "same": 1}}));
        let known = asked(&patch, Some(&json!({"spec": {"n": 1, "same": 1}})));
        assert_eq!(Vec::from_iter(known.fields.iter().map(ToString::to_string)), ["spec.n: 1 -> 2"]);
        let unknown = asked(&patch, None);
        assert_eq!((unknown.fields.len(), unknown.before_unknown), (2, true));
        let delete = Intent::new(Verb::Delete, Target::default(), Value::Null).grace_seconds(0);
        assert_eq!(asked(&delete, None), Diff::default());
    }
}
