//! What the owner of a node's key remembers between passes. Losing it costs dry runs and history, no more.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use kubebus_runtime::bus::delay_after;
use serde_json::Value;

use crate::{compare::Difference, finding::Kind};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LAST_RETRY: Duration = Duration::from_secs(60);

/// A call to the API server whose answer is remembered.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Call {
    pub pod: String,
    /// The manifest's hash.
    pub hash: String,
    pub purpose: Purpose,
}

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) enum Purpose {
    Create,
    /// A dry run under the real name, to learn why there is no mirror pod.
    Explain,
    /// A dry run to compare with the mirror pod of this uid.
    Compare(String),
}

/// The pod that a dry run gave and the server's warnings, or why the call failed.
pub(crate) type Answer = Result<Arc<Admitted>, String>;

#[derive(Debug)]
pub(crate) struct Admitted {
    pub pod: Value,
    pub warnings: Vec<String>,
}

struct Remembered {
    answer: Answer,
    /// When to ask again, and how many times in a row it has been asked.
    retry: Option<(Instant, u32)>,
}

/// A mirror pod's hash, and how it differed from its manifest when it was last known not to be stale.
pub(super) struct Baseline {
    pub mirror_hash: String,
    pub manifest_hash: String,
    pub departures: Vec<Difference>,
}

/// A finding that has been seen in every pass since `since`.
pub(super) struct Standing {
    pub since: Instant,
    /// The detail that its Event had.
    pub announced: Option<String>,
}

#[derive(Default)]
pub(crate) struct Memory {
    answers: HashMap<Call, Remembered>,
    /// By the mirror pod's key.
    pub(super) baselines: HashMap<String, Baseline>,
    /// By kind, file and pod.
    pub(super) standing: HashMap<(Kind, String, String), Standing>,
}

impl Memory {
    /// Remembers an answer. A successful dry run for a comparison is kept until the manifest or the mirror
    /// pod changes. Any other call is repeated, less and less often.
    pub fn record(&mut self, call: Call, answer: Answer, now: Instant) {
        let lasts = answer.is_ok() && matches!(call.purpose, Purpose::Compare(_));
        let before = self.answers.get(&call).and_then(|before| before.retry);
        let attempts = before.map_or(1, |(_, attempts)| attempts.saturating_add(1));
        let due = now + delay_after(attempts, FIRST_RETRY, LAST_RETRY, 0.0);
        self.answers.insert(call, Remembered { answer, retry: (!lasts).then_some((due, attempts)) });
    }

    /// Remembers that a server could not be reached. The wait stays short, so work resumes soon after it is back.
    pub fn record_outage(&mut self, call: Call, cause: String, now: Instant) {
        self.answers.insert(call, Remembered { answer: Err(cause), retry: Some((now + FIRST_RETRY, 1)) });
    }

    /// The last answer, and when it is to be asked again.
    pub(super) fn recall(&self, call: &Call) -> Option<(Answer, Option<Instant>)> {
        self.answers.get(call).map(|known| (known.answer.clone(), known.retry.map(|(at, _)| at)))
    }

    pub(super) fn keep_answers(&mut self, used: &HashSet<Call>) {
        self.answers.retain(|call, _| used.contains(call));
    }
}
