//! What operators and writers say about guards: holds and fights.

use std::{collections::BTreeMap, fmt};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{intent::Target, names::Name};

/// The identity under which operators' commands connect. Only it may send an [`Order`].
pub const OPERATOR: &str = "operator";
/// The key, in a writer's member details, of its [`Report`] in JSON.
pub const REPORT_KEY: &str = "guards";
/// The section of a worker's bucket that holds the members and claims of its shadows.
pub const SHADOW_SECTION: &str = "shadow";

/// Who stopped a worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum HeldBy {
    /// The breaker, after too many deletions. The worker's Leases are still renewed.
    Breaker,
    /// An operator. The worker writes nothing. A value from a later release reads as this one.
    #[default]
    #[serde(other)]
    Operator,
}

/// What stops a worker's writes until an operator resumes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Hold {
    /// Who stopped it.
    pub by: HeldBy,
    /// Why; may be empty.
    pub reason: String,
    /// When, by a writer's clock.
    pub since: Option<Timestamp>,
}

impl Hold {
    /// A hold whose reason is cut to 256 bytes.
    pub fn new(by: HeldBy, reason: &str, since: Option<Timestamp>) -> Self {
        Self { by, reason: reason[..reason.floor_char_boundary(256)].into(), since }
    }

    /// What to tell an operator about the worker that has this hold.
    pub fn explain(&self, worker: &Name) -> String {
        format!("{worker} is {self}; `kubebus resume {worker}` lets it write")
    }
}

impl fmt::Display for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.by == HeldBy::Breaker { "held by the breaker" } else { "paused" })?;
        if let Some(since) = self.since {
            write!(f, " since {since:.0}")?;
        }
        if self.reason.is_empty() { Ok(()) } else { write!(f, ": {}", self.reason) }
    }
}

/// An operator's request to the writers. The answer is the [`Hold`] that the worker had before, if any.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "order", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Order {
    /// Stops a worker's writes.
    Pause {
        /// The worker, which need not be running.
        worker: Name,
        /// Why, for other operators.
        #[serde(default)]
        reason: String,
    },
    /// Ends a worker's hold, and forgets its deletions and fights.
    Resume {
        /// The worker.
        worker: Name,
        /// Deletions that the breaker will not count, within the next hour.
        #[serde(default)]
        allow_deletions: u32,
    },
}

/// Fields of one object that a worker keeps setting, and another controller keeps changing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fight {
    /// Our side.
    pub worker: Name,
    /// The object.
    pub target: Target,
    /// The paths of the first few fields.
    #[serde(default)]
    pub fields: Vec<String>,
    /// The other side's field manager; empty if the API server does not record it.
    #[serde(default)]
    pub rival: String,
    /// How long the worker must wait between writes to the object.
    #[serde(default)]
    pub pause_seconds: u64,
}

impl Fight {
    /// A fight with no pause yet.
    pub fn new(worker: Name, target: Target, fields: Vec<String>, rival: String) -> Self {
        Self { worker, target, fields, rival, pause_seconds: 0 }
    }

    /// Who does what, as in `helm keeps reverting spec.replicas`.
    pub fn cause(&self) -> String {
        let rival = if self.rival.is_empty() { "another controller" } else { &self.rival };
        format!("{rival} keeps reverting {}", self.fields.join(", "))
    }
}

impl fmt::Display for Fight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { worker, target, pause_seconds, .. } = self;
        write!(f, "{worker} is in a fight over {target}: {}; backing off {pause_seconds}s", self.cause())
    }
}

/// What the guards of one writer replica, or of all, are doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Report {
    /// The workers that are stopped.
    pub holds: BTreeMap<Name, Hold>,
    /// The first few fights.
    pub fights: Vec<Fight>,
    /// How many more fights there are.
    pub more_fights: usize,
    /// Why holds cannot be read from Kubernetes or stored there; empty if they can.
    pub problem: String,
}

impl Report {
    /// The report in one writer's member details. A writer has none until it has read the holds.
    pub fn of(details: &BTreeMap<String, String>) -> Option<Self> {
        serde_json::from_str(details.get(REPORT_KEY)?).ok()
    }

    /// What the member details of the active writers say together.
    pub fn merged<'a>(writers: impl IntoIterator<Item = &'a BTreeMap<String, String>>) -> Self {
        let mut all = Self::default();
        for one in writers.into_iter().filter_map(Self::of) {
            all.holds.extend(one.holds);
            all.fights.extend(one.fights);
            all.more_fights = all.more_fights.max(one.more_fights);
            all.problem = all.problem.max(one.problem);
        }
        all.fights.sort_by(|a, b| (&a.worker, &a.target).cmp(&(&b.worker, &b.target)));
        all.fights.dedup_by(|a, b| (&a.worker, &a.target) == (&b.worker, &b.target));
        all
    }

    /// A sentence for each thing that an operator should know. They hold text from objects.
    pub fn lines(&self) -> Vec<String> {
        let holds = self.holds.iter().map(|(worker, hold)| hold.explain(worker));
        let more = (self.more_fights > 0).then(|| format!("and {} more fights", self.more_fights));
        let problem = (!self.problem.is_empty()).then(|| self.problem.clone());
        holds.chain(self.fights.iter().map(Fight::to_string)).chain(more).chain(problem).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn replicas_that_report_the_same_give_one_line_each() {
        let target = Target::new("v1", "ConfigMap", "ns", "a");
        let report = json!({
            "holds": {"tidy": {"by": "breaker", "reason": "too many", "since": "2027-01-15T08:00:00.5Z"}},
            "fights": [{"worker": "w", "target": target, "fields": ["data.k"], "rival": "helm", "pause_seconds": 4}],
        });
        let [one, junk] = [report.to_string(), "[".into()].map(|text| [(REPORT_KEY.into(), text)].into());
        assert_eq!(
            Report::merged([&one, &junk, &one, &BTreeMap::new()]).lines(),
            [
                "tidy is held by the breaker since 2027-01-15T08:00:00Z: too many; `kubebus resume tidy` lets it write",
                "w is in a fight over ConfigMap ns/a: helm keeps reverting data.k; backing off 4s",
            ]
        );
    }

    #[test]
    fn an_order_is_a_flat_map() {
        let bytes = crate::codec::encode(&json!({"order": "resume", "worker": "w", "later": 1})).unwrap();
        let resume = Order::Resume { worker: "w".parse().unwrap(), allow_deletions: 0 };
        assert_eq!(crate::codec::decode::<Order>(&bytes).unwrap(), resume);
    }
}
