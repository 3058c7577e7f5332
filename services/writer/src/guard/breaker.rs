//! The breaker's count: the objects that each worker has destroyed in the last minute.

use std::{collections::HashMap, time::Duration};

use kubebus_protocol::{Intent, Name};
use serde_json::Value;
use tokio::time::Instant;

const WINDOW: Duration = Duration::from_secs(60);
const ALLOWED_FOR: Duration = Duration::from_secs(3600);

/// Whether anything is lost by deleting `object`. One that is terminating was doomed before, and a mirror
/// pod only reflects a file on its node.
pub(super) fn destroys(intent: &Intent, object: &Value) -> bool {
    let metadata = &object["metadata"];
    let is_mirror = intent.target.kind_name() == "Pod"
        && metadata["annotations"]["kubernetes.io/config.mirror"].is_string();
    !is_mirror && metadata["deletionTimestamp"].is_null()
}

#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    Counted,
    /// An earlier attempt on this object is already in the count.
    Repeat,
    Trips,
}

#[derive(Default)]
pub(super) struct Breaker(HashMap<Name, Deletions>);

#[derive(Default)]
struct Deletions {
    recent: HashMap<String, Instant>,
    /// Deletions that an operator has allowed, and until when.
    allowed: Option<(u32, Instant)>,
}

impl Deletions {
    fn prune(&mut self, now: Instant) {
        self.recent.retain(|_, at| now - *at < WINDOW);
        self.allowed.take_if(|(left, until)| *left == 0 || *until <= now);
    }
}

impl Breaker {
    /// Judges a deletion before it is sent, so that those in flight count too.
    pub fn attempt(&mut self, worker: &Name, object: &str, limit: u32, now: Instant) -> Verdict {
        let deletions = self.0.entry(worker.clone()).or_default();
        if deletions.recent.len() >= limit as usize {
            deletions.prune(now);
        }
        if deletions.recent.contains_key(object) {
            return Verdict::Repeat;
        }
        if deletions.recent.len() >= limit as usize && deletions.allowed.is_none() {
            return Verdict::Trips;
        }
        self.count(worker, object, now);
        Verdict::Counted
    }

    /// Counts a deletion that some replica has let through.
    pub fn count(&mut self, worker: &Name, object: &str, now: Instant) {
        let deletions = self.0.entry(worker.clone()).or_default();
        match &mut deletions.allowed {
            Some((left @ 1.., until)) if now < *until => *left -= 1,
            _ => _ = deletions.recent.insert(object.into(), now),
        }
    }

    /// Takes back a deletion that the API server refused.
    pub fn uncount(&mut self, worker: &Name, object: &str) {
        if let Some(deletions) = self.0.get_mut(worker)
            && deletions.recent.remove(object).is_none()
            && let Some((left, _)) = &mut deletions.allowed
        {
            *left = left.saturating_add(1);
        }
    }

    pub fn forget(&mut self, worker: &Name) {
        self.0.entry(worker.clone()).or_default().recent.clear();
    }

    pub fn allow(&mut self, worker: &Name, deletions: u32, now: Instant) {
        self.0.entry(worker.clone()).or_default().allowed = Some((deletions, now + ALLOWED_FOR));
    }

    pub fn prune(&mut self, now: Instant) {
        self.0.values_mut().for_each(|deletions| deletions.prune(now));
        self.0.retain(|_, deletions| !deletions.recent.is_empty() || deletions.allowed.is_some());
    }
}

#[cfg(test)]
mod tests {
    use kubebus_protocol::intent::Target;
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::classify::is_deletion;
    use crate::guard::seeded;
    use kubebus_protocol::Verb;

    fn worker() -> Name {
        "w".parse().unwrap()
    }

    /// How many of `objects` get through a limit of 3.
    fn through(breaker: &mut Breaker, objects: std::ops::Range<u32>, now: Instant) -> usize {
        objects.filter(|n| breaker.attempt(&worker(), &n.to_string(), 3, now) != Verdict::Trips).count()
    }

    #[test]
    fn it_trips_past_the_limit_within_one_minute_counting_other_replicas() {
        let mut breaker = Breaker::default();
        let now = Instant::now();
        breaker.count(&worker(), "elsewhere", now);
        assert_eq!(through(&mut breaker, 0..9, now), 2);
        assert_eq!(breaker.attempt(&"other".parse().unwrap(), "x", 3, now), Verdict::Counted);
        assert_eq!(through(&mut breaker, 10..19, now + WINDOW), 3);
    }

    #[test]
    fn retries_and_refused_deletions_do_not_add_up() {
        let mut breaker = Breaker::default();
        let now = Instant::now();
        for n in 0..50 {
            assert_ne!(breaker.attempt(&worker(), "timed out", 3, now), Verdict::Trips);
            assert_eq!(breaker.attempt(&worker(), &n.to_string(), 3, now), Verdict::Counted);
            breaker.uncount(&worker(), &n.to_string());
        }
    }

    #[test]
    fn an_allowance_is_used_once_and_lapses() {
        let mut breaker = Breaker::default();
        let now = Instant::now();
        breaker.allow(&worker(), 10, now);
        breaker.forget(&worker());
        assert_eq!(through(&mut breaker, 0..99, now), 13);
        breaker.allow(&worker(), 10, now);
        assert_eq!(through(&mut breaker, 100..199, now + ALLOWED_FOR), 3);
    }

    #[test]
    fn finishing_a_deletion_or_removing_a_mirror_pod_destroys_nothing() {
        let of = |kind| Intent::new(Verb::Delete, Target::new("v1", kind, "ns", "a"), Value::Null);
        let mirror = json!({"metadata": {"annotations": {"kubernetes.io/config.mirror": "hash"}}});
        assert!(destroys(&of("Pod"), &json!({"metadata": {}})));
        assert!(!destroys(&of("Pod"), &json!({"metadata": {"deletionTimestamp": "2027-01-15T08:00:00Z"}})));
        assert!(!destroys(&of("Pod"), &mirror));
        assert!(destroys(&of("ConfigMap"), &mirror));
    }

    #[test]
    fn an_eviction_is_a_deletion() {
        let create = Intent::new(Verb::Create, Target::default(), json!({}));
        assert!(!is_deletion(&create) && is_deletion(&create.subresource("eviction")));
    }

    proptest! {
            #![proptest_config(seeded())]

            #[test]
            fn a_worker_that_stays_under_the_limit_is_never_held(gaps in prop::collection::vec(20..90u64, 1..200)) {
    let mut breaker = Breaker::default();
    let mut now = Instant::now();
                for (n, gap) in (0..).zip(gaps) {
                    now += Duration::from_secs(gap);
                    prop_assert_eq!(through(&mut breaker, n..n + 1, now), 1);
                }
            }
        }
}
