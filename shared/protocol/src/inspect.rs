//! What the watcher and the writer tell an operator.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{feed::kind_name, names::Name};

/// The key, in a writer's member details, of the JSON of a map from worker to [`Traffic`].
pub const TRAFFIC: &str = "traffic";
/// The seconds that [`Traffic`] covers.
pub const TRAFFIC_SECONDS: u64 = 60;

/// One worker's intents in the last [`TRAFFIC_SECONDS`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Traffic {
    /// Writes that were done, heartbeats aside.
    pub writes: u64,
    /// Heartbeats that were done.
    pub heartbeats: u64,
    /// Refused writes and heartbeats, by code.
    pub refusals: BTreeMap<String, u64>,
    /// The API server's words for one right that the worker turned out to lack.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lacks: Option<String>,
}

impl Traffic {
    /// Adds the counts of another second or another replica.
    pub fn add(&mut self, other: &Self) {
        self.writes = self.writes.saturating_add(other.writes);
        self.heartbeats = self.heartbeats.saturating_add(other.heartbeats);
        self.lacks = other.lacks.clone().or(self.lacks.take());
        for (code, count) in &other.refusals {
            let sum = self.refusals.entry(code.clone()).or_default();
            *sum = sum.saturating_add(*count);
        }
    }
}

/// The question `kind`, for the watcher. The answer is a list of [`Kind`], best match first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lookup {
    /// A kind as kubectl takes it: `po`, `pods`, `Pod`, `deployments.apps`, `deployments.v1.apps`.
    pub spelling: String,
}

/// A kind that the cluster serves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Kind {
    /// The API group; empty for the core group.
    pub group: String,
    /// The version, if the spelling named one.
    pub version: String,
    /// The kind, as in a manifest.
    pub kind: String,
    /// Whether its objects are in namespaces.
    pub namespaced: bool,
}

impl Kind {
    /// The kind with its group, such as `Deployment.apps`.
    pub fn kind_name(&self) -> String {
        kind_name(&self.group, &self.kind)
    }
}

/// The question `checkup`, for the watcher and the writer. The answer is a list of [`Finding`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Checkup {
    /// The workers that are running.
    pub workers: Vec<Name>,
}

impl Checkup {
    /// Whether `worker` is running.
    pub fn runs(&self, worker: &str) -> bool {
        self.workers.iter().any(|running| running.as_str() == worker)
    }
}

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Level {
    /// The check passed.
    Ok,
    /// Something does not work.
    Problem,
    /// Something may not work, or could not be checked. A level from a later release reads as this one.
    #[serde(other)]
    Warning,
}

/// The result of one check.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// How much it matters.
    pub level: Level,
    /// What was checked: `nats`, `services`, `feeds`, `events`, `rbac`, `crds` or `webhooks`.
    pub area: String,
    /// What was found.
    pub message: String,
    /// What to do about it; empty if the check passed.
    #[serde(default)]
    pub fix: String,
}

impl Finding {
    /// A check that passed.
    pub fn ok(area: &str, message: impl Into<String>) -> Self {
        Self { level: Level::Ok, ..Self::problem(area, message, "") }
    }

    /// Something that may not work, or could not be checked.
    pub fn warning(area: &str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { level: Level::Warning, ..Self::problem(area, message, fix) }
    }

    /// Something that does not work.
    pub fn problem(area: &str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { level: Level::Problem, area: area.into(), message: message.into(), fix: fix.into() }
    }
}
