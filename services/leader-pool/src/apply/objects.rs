//! One round over a pool's objects: apply each manifest, then prune.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use futures::future::select_all;
use kubebus_runtime::{
    Code, Done, Feed, FeedState, Intent, Key, Object, Refusal, StandaloneStore, Target, Verb, Writer,
    bus::Bus,
    election::{Leadership, Pool, pools},
    json::content,
    protocol::{Cause, Request, pool::MAX_KINDS},
};
use serde_json::Value;
use tokio::sync::watch;

use super::{
    decide::{Leader, POOL_LABEL, metadata},
    manifest::Manifest,
};
use crate::VERSION;

/// How a round went. It did all that was asked if there are neither problems nor delays.
#[derive(Default)]
pub(crate) struct Outcome {
    /// What a person must fix.
    pub problems: Vec<String>,
    /// What another round may get past.
    pub delays: Vec<String>,
    /// What an older version has yet to give up. That is no trouble, or a rollout would never stop that version.
    pub awaited: Vec<String>,
    pub deleted: Vec<Target>,
}

enum Trouble {
    Problem(String),
    Delay(String),
    Awaited(String),
}

impl From<Refusal> for Trouble {
    fn from(refusal: Refusal) -> Self {
        let may_clear =
            refusal.code.is_transient() || matches!(refusal.code, Code::Conflict | Code::AlreadyExists);
        if may_clear { Self::Delay(refusal.to_string()) } else { Self::Problem(refusal.to_string()) }
    }
}

impl Outcome {
    fn note(&mut self, about: impl std::fmt::Display, trouble: Trouble) {
        match trouble {
            Trouble::Problem(why) => self.problems.push(format!("{about}: {why}")),
            Trouble::Delay(why) => self.delays.push(format!("{about}: {why}")),
            Trouble::Awaited(why) => self.awaited.push(format!("{about}: {why}")),
        }
    }
}

/// What this term has learnt about a manifest's object.
struct Applied {
    /// With the namespace that its kind turned out to need.
    target: Target,
    settled: Option<Value>,
}

/// A pool's objects, as one term sees them.
pub(crate) struct Objects<'a> {
    bus: &'a Bus,
    writer: Writer,
    leader: Leader<'a>,
    leadership: &'a Leadership,
    /// By kind. Each has the objects of all the pool's versions, which share its watch.
    feeds: BTreeMap<String, (StandaloneStore<Value>, watch::Receiver<()>)>,
    applied: HashMap<Target, Applied>,
    /// Whether it takes objects from older versions that have no candidate.
    pub takes_over: bool,
}

impl<'a> Objects<'a> {
    pub fn new(bus: &'a Bus, pool: &'a Pool, leadership: &'a Leadership) -> Self {
        let writer = Writer::new(bus.clone(), VERSION);
        let leader = Leader { pool, term: leadership.term() };
        Self {
            bus,
            writer,
            leader,
            leadership,
            feeds: BTreeMap::new(),
            applied: HashMap::new(),
            takes_over: false,
        }
    }

    /// Completes when a feed has changed since the last round began.
    pub async fn changed(&mut self) {
        if self.feeds.is_empty() {
            return std::future::pending().await;
        }
        _ = select_all(self.feeds.values_mut().map(|(_, changes)| Box::pin(changes.changed()))).await;
    }

    /// Applies `manifests`. If they are `complete` and every one succeeds, it prunes the rest.
    pub async fn round(&mut self, manifests: &[Manifest], complete: bool) -> Outcome {
        self.feeds.values_mut().for_each(|(_, changes)| changes.mark_unchanged());
        let mut outcome = Outcome::default();
        let mut kept = HashMap::new();
        let mut earlier = std::mem::take(&mut self.applied);
        // By name, not by uid: a wanted object may have been made again since it was applied.
        let name = |target: &Target| (target.kind_name(), Key::new(&target.namespace, &target.name));
        let mut wanted = HashSet::new();
        for manifest in manifests {
            let known = earlier.remove(&manifest.target);
            let mut applied = known.unwrap_or(Applied { target: manifest.target.clone(), settled: None });
            let result = self.apply(manifest, &mut applied, &mut kept).await;
            // After a problem nothing is pruned, so the object can safely be stamped as a leftover below.
            if !matches!(result, Err(Trouble::Problem(_))) {
                wanted.insert(name(&applied.target));
            }
            if let Err(trouble) = result {
                outcome.note(format_args!("{}: cannot apply {}", manifest.file, applied.target), trouble);
            }
            self.applied.entry(manifest.target.clone()).or_insert(applied);
        }
        let prune = complete && outcome.problems.is_empty() && outcome.delays.is_empty();
        let action = if prune { "prune" } else { "stamp" };
        for kind in self.leadership.kinds() {
            match self.cached(&kind) {
                Ok(objects) => {
                    for live in objects.iter().filter(|object| !wanted.contains(&name(&object.target()))) {
                        match self.sweep(live, prune).await {
                            Ok(deleted) => outcome.deleted.extend(deleted.then(|| live.target())),
                            Err(trouble) => {
                                outcome.note(format_args!("cannot {action} {}", live.target()), trouble)
                            }
                        }
                    }
                }
                Err(trouble) => outcome.note(format_args!("cannot list the pool's {kind} objects"), trouble),
            }
        }
        outcome
    }

    /// `kept` has the file of each uid applied so far, which shows two manifests of one object.
    async fn apply<'m>(
        &self,
        manifest: &'m Manifest,
        applied: &mut Applied,
        kept: &mut HashMap<String, &'m str>,
    ) -> Result<(), Trouble> {
        let decide = |applied: &Applied, live: Option<&Value>| {
            self.leader.apply(&applied.target, &manifest.object, live, applied.settled.as_ref())
        };
        let mut keep = |live: &Value| match kept.insert(metadata(live, "uid").into(), &manifest.file) {
            Some(other) => Err(Trouble::Problem(format!("{other} has it too"))),
            None => Ok(()),
        };
        // The feed only saves a read: a write is always decided on a fresh one.
        let kind = applied.target.kind_name();
        let key = Key::new(&applied.target.namespace, &applied.target.name);
        if let Some(cached) = self.feeds.get(&kind).and_then(|(feed, _)| feed.get(&key).ok().flatten())
            && decide(applied, Some(&cached.data)) == Ok(None)
        {
            return keep(&cached.data);
        }
        let live = self.read(&mut applied.target).await?;
        live.iter().try_for_each(&mut keep)?;
        // Recorded first, so that no object exists which a later leader would not look for.
        if !self.leadership.kinds().contains(&kind) && self.leadership.kinds().len() >= MAX_KINDS {
            return Err(Trouble::Problem(format!("the pool has applied {MAX_KINDS} kinds already")));
        } else if !self.leadership.record_kind(&kind).await {
            return Err(Trouble::Delay("leader-pool has not recorded its kind on the Lease".into()));
        }
        let mut decided = decide(applied, live.as_ref());
        if let Some(live) = live.as_ref().filter(|_| self.takes_over && decided.is_err())
            && let Some(older) = self.leader.predecessor(live)
        {
            self.require_no_candidates(older).await?;
            decided = self.leader.take_over(&applied.target, &manifest.object, live);
        }
        let Some(intent) = decided.map_err(Trouble::Problem)? else { return Ok(()) };
        let written = self.write(intent.returning()).await?.object.unwrap_or_default();
        applied.settled = Some(content(&written));
        if live.is_none() { keep(&written) } else { Ok(()) }
    }

    async fn require_no_candidates(&self, version: &str) -> Result<(), Trouble> {
        let all = pools(self.bus).await.map_err(|error| Trouble::Delay(error.to_string()))?;
        match all.iter().any(|other| other.pool == self.leader.pool.name() && other.version == version) {
            true => Err(Trouble::Awaited(format!(
                "it will be taken over once version {version} has no candidate"
            ))),
            false => Ok(()),
        }
    }

    /// As kubectl does, this takes `default` for a missing namespace and ignores a needless one.
    async fn read(&self, target: &mut Target) -> Result<Option<Value>, Refusal> {
        let mut read = self.writer.get::<Value>(target.clone()).await;
        if read.as_ref().is_err_and(|refusal| refusal.code == Code::Invalid) {
            let namespace = if target.namespace.is_empty() { "default" } else { "" };
            let other = Target { namespace: namespace.into(), ..target.clone() };
            let again = self.writer.get::<Value>(other.clone()).await;
            if !again.as_ref().is_err_and(|refusal| refusal.code == Code::Invalid) {
                *target = other;
                read = again;
            }
        }
        Ok(read?.map(|object| object.data))
    }

    fn cached(&mut self, kind: &str) -> Result<Vec<Arc<Object<Value>>>, Trouble> {
        if !self.feeds.contains_key(kind) {
            let (name, group) = kind.split_once('.').unwrap_or((kind, ""));
            let feed =
                Feed::preferred(group, name).labels(format_args!("{POOL_LABEL}={}", self.leader.pool.name()));
            let feed = StandaloneStore::start(self.bus, feed)
                .map_err(|error| Trouble::Problem(error.to_string()))?;
            let changes = feed.changes();
            self.feeds.insert(kind.into(), (feed, changes));
        }
        self.feeds[kind].0.all().map_err(|unknown| match unknown.state {
            FeedState::Forbidden | FeedState::Live => Trouble::Problem(unknown.why),
            _ => Trouble::Delay(unknown.why),
        })
    }

    /// Says whether it deleted the object.
    async fn sweep(&self, live: &Value, prune: bool) -> Result<bool, Trouble> {
        let Some(intent) = self.leader.leftover(live, prune).map_err(Trouble::Problem)? else {
            return Ok(false);
        };
        let deletes = intent.verb == Verb::Delete;
        match self.write(intent).await {
            Ok(_) => Ok(deletes),
            Err(refusal) if refusal.code == Code::NotFound => Ok(false),
            Err(refusal) => Err(refusal.into()),
        }
    }

    async fn write(&self, intent: Intent) -> Result<Done, Refusal> {
        if !self.leadership.is_held() {
            return Err(Refusal::new(Code::Deposed, "the term has ended"));
        }
        let line = format!("{} of {}: {}", intent.verb.as_str(), intent.target, intent.reason);
        let mut request = Request::from(intent);
        request.cause = Cause::new("apply");
        request.key = format!("{} term {}", self.leader.pool, self.leader.term);
        let done = self.writer.send(request).await?;
        tracing::info!("{line}");
        done.warnings.iter().for_each(|warning| tracing::warn!("{line}: {warning}"));
        Ok(done)
    }
}
