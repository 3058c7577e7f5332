//! A pool's Lease: what is read of it, and the intents that write it as client-go would.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use kubebus_runtime::{
    Feed, Intent, Key, Metadata, Object, Target, Verb,
    protocol::pool::{TERM_ANNOTATION, join_kinds, split_kinds},
};
use serde::Deserialize;
use serde_json::{Value, json};

const API_VERSION: &str = "coordination.k8s.io/v1";
/// The kinds that the pool's leaders have applied.
const KINDS_ANNOTATION: &str = "kubebus.io/kinds";

/// A Lease as the API server gives it.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct Stored {
    metadata: Metadata,
    spec: Spec,
}

/// When any of this changes, the wait for the Lease to expire starts again.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct Spec {
    /// Empty if it has none.
    #[serde(rename = "holderIdentity")]
    pub holder: String,
    #[serde(rename = "leaseDurationSeconds")]
    pub duration_seconds: u32,
    #[serde(rename = "acquireTime")]
    pub acquired: Option<Timestamp>,
    #[serde(rename = "renewTime")]
    pub renewed: Option<Timestamp>,
    #[serde(rename = "leaseTransitions")]
    pub transitions: i32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Lease {
    pub uid: String,
    /// Its resourceVersion.
    pub version: u64,
    pub spec: Spec,
    pub term: Option<u64>,
    pub kinds: BTreeSet<String>,
}

/// The duration of a Lease held for a candidate. client-go compares renewals by whole seconds, so it may
/// begin its wait up to a second before the last one.
pub(crate) fn duration_seconds(timeout: Duration) -> u32 {
    u32::try_from(timeout.as_millis().div_ceil(1000) + 1).unwrap_or(u32::MAX)
}

pub(crate) fn feed(namespace: &str) -> Feed {
    Feed::new(API_VERSION, "Lease").namespace(namespace)
}

pub(crate) fn target(key: &Key) -> Target {
    Target::new(API_VERSION, "Lease", key.namespace(), key.name())
}

/// Creates the Lease with no holder, so that the first term has a resourceVersion to replace.
pub(crate) fn create(key: &Key) -> Intent {
    let metadata = json!({
        "namespace": key.namespace(),
        "name": key.name(),
        "labels": {"app.kubernetes.io/managed-by": "kubebus"},
    });
    Intent::create(json!({"apiVersion": API_VERSION, "kind": "Lease", "metadata": metadata}))
}

impl Lease {
    /// Gives `None` if the resourceVersion is not a number, which a term must be.
    pub fn read(object: &Object<Stored>) -> Option<Self> {
        let annotations = &object.metadata.annotations;
        Some(Self {
            uid: object.uid.clone(),
            version: object.resource_version.parse().ok()?,
            spec: object.spec.clone(),
            term: annotations.get(TERM_ANNOTATION).and_then(|term| term.parse().ok()),
            kinds: annotations.get(KINDS_ANNOTATION).map(|kinds| split_kinds(kinds)).unwrap_or_default(),
        })
    }

    /// How long it must go unchanged to count as expired. Without a duration, client-go's default applies.
    pub fn duration(&self) -> Duration {
        Duration::from_secs(match self.spec.duration_seconds {
            0 if !self.spec.holder.is_empty() => 15,
            seconds => seconds.into(),
        })
    }

    /// Stores this state, if the Lease is still at this uid and version.
    pub fn write(&self, key: &Key) -> Intent {
        let time = |time: Option<Timestamp>| time.map(|time| format!("{time:.6}"));
        let patch = json!({
            "metadata": {"annotations": {
                TERM_ANNOTATION: self.term.map(|term| term.to_string()),
                KINDS_ANNOTATION: (!self.kinds.is_empty()).then(|| join_kinds(&self.kinds)),
            }},
            "spec": {
                "holderIdentity": self.spec.holder,
                "leaseDurationSeconds": self.spec.duration_seconds,
                "acquireTime": time(self.spec.acquired),
                "renewTime": time(self.spec.renewed),
                "leaseTransitions": self.spec.transitions,
            },
        });
        self.with_preconditions(Verb::Patch, key, patch)
    }

    pub fn delete(&self, key: &Key) -> Intent {
        self.with_preconditions(Verb::Delete, key, Value::Null)
    }

    fn with_preconditions(&self, verb: Verb, key: &Key, body: Value) -> Intent {
        Intent::new(verb, target(key), body).against(&self.uid, &self.version.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_is_conditional_and_has_the_six_digits_that_the_api_server_demands() {
        let stored = json!({
            "metadata": {"uid": "u", "resourceVersion": "7", "annotations": {"kubebus.io/term": "5"}},
            "spec": {"holderIdentity": "a", "leaseDurationSeconds": 4, "renewTime": "2026-01-02T03:04:05.000000Z"},
        });
        let lease = Lease::read(&Object::from_json(&stored).unwrap()).unwrap();
        let intent = lease.write(&"n/l".into());
        assert_eq!((intent.uid.as_str(), intent.resource_version.as_str()), ("u", "7"));
        assert_eq!(intent.body["spec"]["renewTime"], "2026-01-02T03:04:05.000000Z");
        assert_eq!(intent.body["metadata"]["annotations"]["kubebus.io/term"], "5");
    }

    #[test]
    fn a_lease_outlasts_its_candidate_s_timeout_by_a_second() {
        assert_eq!([500, 2500, 15_000].map(|ms| duration_seconds(Duration::from_millis(ms))), [2, 4, 16]);
    }
}
