//! Read your writes: what a key has written, until its caches show it.

use std::{sync::Arc, time::Duration};

use kubebus_protocol::{Cause, Code, Done, Intent, Refusal, Target, Verb, refusal};
use tokio::time::Instant;

use super::{
    client::Writer,
    selection::{belongs, may_enter},
};
use crate::{
    cache::{AnyCache, Cached, Correction},
    model::Key,
};

/// How long a key waits for its caches before it asks the API server.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);

/// What a cache must show. ResourceVersions of one kind are ordered as numbers wherever they are numbers.
#[derive(Clone, Debug, PartialEq)]
enum Until {
    /// This version or a later one.
    Reached(u64),
    /// Anything newer than this uid and version.
    Left(String, String),
    /// Some object of that name.
    Present,
}

impl Until {
    /// What follows from an intent's outcome. A conflict also shows that the cache is late.
    fn after(intent: &Intent, outcome: &Result<Done, Refusal>) -> Option<Self> {
        let left = || Self::Left(intent.uid.clone(), intent.resource_version.clone());
        match (outcome, intent.verb) {
            _ if !intent.is_write() || intent.verb == Verb::Event => None,
            // An eviction or a binding changes the object that it names, and is answered with no version.
            (_, Verb::Create) if !intent.subresource.is_empty() => {
                outcome.as_ref().err().is_none_or(|refusal| refusal.code.is_stale_read()).then(left)
            }
            (Ok(done), Verb::Create) => {
                Some(done.resource_version.parse().map_or(Self::Present, Self::Reached))
            }
            // An unchanged version means a write that changed nothing, so there is nothing to wait for.
            // Removing the last finalizer answers the same way, and the deletion then wakes the key.
            (Ok(done), verb) if verb != Verb::Delete && done.resource_version == intent.resource_version => {
                None
            }
            (Ok(done), verb) if verb != Verb::Delete => {
                Some(done.resource_version.parse().map_or_else(|_| left(), Self::Reached))
            }
            (Ok(_), _) => Some(left()),
            (Err(refusal), Verb::Create) => (refusal.code == Code::AlreadyExists).then_some(Self::Present),
            (Err(refusal), _) => refusal.code.is_stale_read().then(left),
        }
    }

    fn is_met(&self, cached: &Cached) -> bool {
        let version = cached.object.as_ref().and_then(|(_, version)| version.parse::<u64>().ok());
        match (self, &cached.object) {
            (Self::Reached(wanted), _) => cached.reflects.max(version.unwrap_or(0)) >= *wanted,
            (Self::Present, object) => object.is_some(),
            (Self::Left(..), None) => true,
            (Self::Left(uid, read), Some(held)) => match (version, read.parse::<u64>()) {
                (Some(version), Ok(read)) => version > read,
                _ => (uid, read) != (&held.0, &held.1),
            },
        }
    }
}

/// A write that one cache has yet to show.
pub(crate) struct PendingWrite {
    pub cache: Arc<dyn AnyCache>,
    pub key: Key,
    target: Target,
    until: Until,
    /// Whether the cache is sure to change. If not, the write may have changed nothing, or not this feed.
    certain: bool,
    pub deadline: Instant,
}

impl PendingWrite {
    /// What each of `caches` must show after an intent.
    pub fn after(
        caches: &[Arc<dyn AnyCache>],
        intent: &Intent,
        outcome: &Result<Done, Refusal>,
    ) -> Vec<Self> {
        let Some(until) = Until::after(intent, outcome) else { return Vec::new() };
        let mut target = intent.target.clone();
        if let (true, Ok(done)) = (target.name.is_empty(), outcome) {
            target.name.clone_from(&done.name);
        }
        let key = Key::new(&target.namespace, &target.name);
        let deadline = Instant::now() + PATIENCE;
        let changed = outcome.as_ref().is_ok_and(|done| done.resource_version != intent.resource_version);
        let is_whole_object = match intent.verb {
            Verb::Create => intent.subresource.is_empty(),
            verb => matches!(verb, Verb::Replace | Verb::Apply),
        };
        let pending = |cache: &Arc<dyn AnyCache>| {
            let feed = cache.feed();
            let is_selected = !feed.labels.is_empty() || (!feed.fields.is_empty() && !feed.is_named());
            let shows = !is_selected
                || cache.cached(&key).object.is_some()
                || (is_whole_object && belongs(feed, &intent.body));
            let until = match &until {
                _ if shows => until.clone(),
                _ if !changed || intent.verb == Verb::Delete || !may_enter(feed, intent) => return None,
                Until::Left(..) => Until::Present,
                _ if intent.verb == Verb::Create => return None,
                until => until.clone(),
            };
            let certain = shows && changed && intent.subresource != "eviction";
            Some(Self {
                cache: cache.clone(),
                key: key.clone(),
                target: target.clone(),
                until,
                certain,
                deadline,
            })
        };
        caches.iter().filter(|cache| cache.feed().may_hold(&target)).filter_map(pending).collect()
    }

    /// Whether a change is this write coming back.
    pub fn made(&self, cause: &Cause) -> bool {
        cause.object.as_ref() == Some(&self.target)
            && cause.resource_version.parse().is_ok_and(|version| self.until == Until::Reached(version))
    }

    pub fn is_shown(&self) -> bool {
        self.until.is_met(&self.cache.cached(&self.key))
    }

    /// Reads the object afresh. Gives `None` if the cache turns out to be right, or if it may well be and the
    /// worker has no right to find out.
    pub async fn correct(&self, writer: &Writer) -> Result<Option<Correction>, Refusal> {
        let feed = self.cache.feed();
        let mut target = self.target.clone();
        if !feed.version.is_empty() && !feed.group.is_empty() {
            target.api_version = format!("{}/{}", feed.group, feed.version);
        }
        let object = match writer.get_json(target).await {
            Err(refusal) if refusal.code == Code::Forbidden && !self.certain => return Ok(None),
            Err(refusal) if refusal.code == Code::Forbidden => {
                let Self { target, .. } = self;
                return Err(refusal!(
                    Forbidden,
                    "the cache lacks the last write to {target}, and the worker may not get it"
                ));
            }
            got => got?.filter(|object| belongs(feed, object)),
        };
        let version = object.as_ref().and_then(|object| object["metadata"]["resourceVersion"].as_str());
        let cached = self.cache.cached(&self.key).object;
        let right = cached.as_ref().map(|(_, version)| version.as_str()) == version;
        Ok((!right).then(|| self.cache.correction(self.key.clone(), object.as_ref())))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn until(verb: Verb, outcome: Result<&str, Code>) -> Option<Until> {
        let outcome = outcome.map_err(|code| Refusal::new(code, "")).map(|version| {
            let mut done = Done::default();
            done.resource_version = version.into();
            done
        });
        Until::after(&Intent::new(verb, Target::default(), Value::Null).against("u", "5"), &outcome)
    }

    fn cached(version: Option<&str>, reflects: u64) -> Cached {
        Cached { object: version.map(|version| ("u".into(), version.into())), reflects }
    }

    #[test]
    fn a_write_is_shown_by_its_version_or_by_a_cache_that_has_passed_it() {
        let patched = until(Verb::Patch, Ok("9")).unwrap();
        assert!(!patched.is_met(&cached(Some("5"), 8)));
        assert!(!patched.is_met(&cached(None, 8)));
        assert!(patched.is_met(&cached(Some("9"), 0)));
        assert!(patched.is_met(&cached(None, 10)), "written, and deleted since");
    }

    #[test]
    fn a_deletion_or_a_conflict_is_shown_by_leaving_the_version_read() {
        for left in [until(Verb::Delete, Ok("")).unwrap(), until(Verb::Patch, Err(Code::Conflict)).unwrap()] {
            assert!(!left.is_met(&cached(Some("5"), 5)));
            assert!(!left.is_met(&cached(Some("4"), 4)));
            assert!(left.is_met(&cached(Some("6"), 6)));
            assert!(left.is_met(&cached(None, 6)));
        }
    }

    #[test]
    fn what_changes_nothing_is_not_waited_for() {
        assert_eq!(until(Verb::Patch, Ok("5")), None);
        assert_eq!(until(Verb::Get, Ok("9")), None);
        assert_eq!(until(Verb::Event, Ok("9")), None);
        assert_eq!(until(Verb::Patch, Err(Code::Forbidden)), None);
    }
}
