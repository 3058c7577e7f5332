//! Subscriptions: what defines one, and what its replicas tell operators.

use std::{collections::HashMap, fmt};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::feed::Feed;

/// The question for the writer that makes a subscription's streams. It carries a [`Definition`].
pub const SUBSCRIBE: &str = "subscribe";
/// The question for the watcher that deletes them. It carries the subscription's name.
pub const UNSUBSCRIBE: &str = "unsubscribe";
/// The key of the JSON of a [`Definition`], in the metadata of a log and in the details of a replica.
pub const DEFINITION: &str = "kubebus.subscription";
/// The key, in the metadata of a log, of an id that is new whenever the stream is made.
pub const LOG_ID: &str = "kubebus.log";
/// The key, in a replica's details, of the JSON of a [`Report`].
pub const REPORT: &str = "subscription";
/// What stands for the webhook in a list of consumers.
pub const WEBHOOK: &str = "(webhook)";

/// What the command line of `kubebus subscribe` says.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Definition {
    /// The objects.
    pub feed: Feed,
    /// The [paths](crate::fields) of the fields that matter, sorted; empty for whole objects.
    pub fields: Vec<String>,
    /// How long an event is kept.
    pub retain_seconds: u64,
    /// The most that the log may store.
    pub max_bytes: u64,
    /// The webhook's origin, and a short hash in place of the rest of its URL, which may be a secret.
    pub webhook: String,
}

impl Definition {
    /// The definition that a log with this metadata was last given.
    pub fn of_log(metadata: &HashMap<String, String>) -> Option<Self> {
        serde_json::from_str(metadata.get(DEFINITION)?).ok()
    }

    /// The most that the objects may take, so that a `sync` of each leaves room in the log.
    pub fn max_object_bytes(&self) -> u64 {
        self.max_bytes / 2
    }
}

impl fmt::Display for Definition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.feed)?;
        if self.fields.is_empty() { Ok(()) } else { write!(f, " ({})", self.fields.join(", ")) }
    }
}

/// What a replica says about its subscription.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Report {
    /// Why changes are not being logged one by one; empty if they are.
    pub problem: String,
    /// The paths that none of the objects has.
    pub unmatched_fields: Vec<String>,
    /// How the webhook is doing, if there is one.
    pub webhook: Option<Backlog>,
}

/// What has yet to reach a webhook.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Backlog {
    /// How many events.
    pub events: u64,
    /// How many objects have an event that failed.
    pub stuck: usize,
    /// The few of them that have been stuck for longest.
    pub oldest: Vec<Stuck>,
}

/// An object whose next event the webhook has not accepted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stuck {
    /// Its namespace and name.
    pub object: String,
    /// How often the event was posted.
    pub attempts: u32,
    /// When it first failed.
    pub since: Timestamp,
    /// Why it last failed.
    pub error: String,
}

impl fmt::Display for Stuck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (attempt {}, since {:.0}): {}", self.object, self.attempts, self.since, self.error)
    }
}
