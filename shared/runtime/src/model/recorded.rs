//! One pass, with all that it takes to run it again.

use jiff::Timestamp;
use kubebus_protocol::{Feed, Intent, Reply};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Plan, Unknown};

/// A pass as `kubebus record` saved it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RecordedPass {
    /// The worker's name.
    pub worker: String,
    /// The worker's version.
    pub version: String,
    /// The key.
    pub key: String,
    /// Whether some object stood for the key.
    pub key_exists: bool,
    /// When the pass began.
    pub time: Timestamp,
    pub(crate) reads: Vec<Read>,
    pub(crate) answers: Vec<Answer>,
    /// What the worker decided, unless it halted.
    pub plan: Option<Plan>,
    /// Why it halted, if it did.
    pub halt: Option<String>,
}

/// What a read asks of a feed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Query {
    Get(String),
    List { index: String, value: String },
    All,
    Served,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Read {
    pub feed: Feed,
    pub query: Query,
    /// Empty if the kind is not served.
    pub api_version: String,
    pub objects: Vec<Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unknown: Option<Unknown>,
}

/// An intent that was sent while the worker decided, and its outcome.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Answer {
    pub intent: Intent,
    pub outcome: Reply,
}

impl RecordedPass {
    /// The passes in the text of a recording.
    pub fn parse_all(text: &str) -> Result<Vec<Self>, serde_json::Error> {
        serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter().collect()
    }

    /// The whole objects that the pass read from its feeds.
    pub fn objects(&self) -> impl Iterator<Item = &Value> {
        self.reads.iter().flat_map(|read| &read.objects)
    }
}
