//! What a worker can send. A field that is not known here is refused, since it may be a misspelt instruction.

use kubebus_protocol::{Feed, Target, Verb, intent::PatchType};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use super::objects::Source;
use crate::model::Condition;

pub(super) const PROTOCOL: u64 = 1;

/// What it takes to route a line. A line that has this much costs at most its own job.
#[derive(Deserialize)]
pub(super) struct Head {
    pub r#type: String,
    pub id: Option<u64>,
    pub protocol: Option<u64>,
}

impl Head {
    pub fn of(line: &str) -> Result<Self, String> {
        serde_json::from_str(line)
            .map_err(|error| format!("the worker wrote a line that is no message ({error}): {line:.200}"))
    }

    pub fn ends_a_job(&self) -> bool {
        matches!(self.r#type.as_str(), "plan" | "done" | "refusal" | "failure")
    }
}

/// Decodes a line as the variant that its `type` names, so that an error has the path of the field.
pub(super) fn decode<T: DeserializeOwned>(line: &str) -> Result<T, String> {
    let bad = |error: &dyn std::fmt::Display| format!("the worker sent a bad message: {error}");
    let mut fields: Map<String, Value> = serde_json::from_str(line).map_err(|error| bad(&error))?;
    fields.remove("id");
    let name = fields.remove("type").and_then(|name| name.as_str().map(String::from)).unwrap_or_default();
    fields.retain(|_, value| !value.is_null());
    serde_path_to_error::deserialize(Value::from_iter([(name, fields)])).map_err(|error| bad(&error))
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Greeting {
    Hello(Hello),
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Hello {
    pub protocol: u64,
    pub version: String,
    pub concurrency: Option<u16>,
    pub feeds: Vec<Declared>,
    pub rights: Vec<Right>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Role {
    #[default]
    Watch,
    Manage,
    Own,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Declared {
    api_version: String,
    kind: String,
    pub plural: String,
    namespace: String,
    label_selector: String,
    field_selector: String,
    metadata_only: bool,
    pub role: Role,
    pub fields: Option<Vec<String>>,
    pub keys: Vec<Source>,
    pub indexes: Vec<Source>,
    pub finalizers: Vec<String>,
    pub validate: bool,
}

impl Declared {
    pub fn feed(&self) -> Feed {
        let feed = Feed::new(&self.api_version, &self.kind).namespace(&self.namespace);
        let mut feed = feed.labels(&self.label_selector).fields(&self.field_selector);
        feed.metadata_only = self.metadata_only;
        feed
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Right {
    pub api_version: String,
    pub kind: String,
    pub plural: String,
    pub namespace: String,
    pub subresource: String,
    pub verb: Verb,
}

/// A message about a job: a read, or its end.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Message {
    Get { feed: usize, key: String },
    List { feed: usize, index: String, value: String },
    All { feed: usize },
    Served { feed: usize },
    Fresh { target: Target },
    MayAct { target: Target },
    Ask { intent: Write },
    Plan(Box<Planned>),
    Done {},
    Refusal { message: String },
    Failure { message: String },
}

/// An intent, less the preconditions, which come from what the pass read.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Write {
    pub verb: Verb,
    /// A create's is in its body.
    pub target: Option<Target>,
    #[serde(default)]
    pub subresource: String,
    #[serde(default)]
    pub body: Value,
    #[serde(default)]
    pub patch_type: PatchType,
    #[serde(default)]
    pub force: bool,
    #[serde(default)]
    pub reason: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Planned {
    pub intents: Vec<Write>,
    pub again_in_ms: Option<u64>,
    pub finalizers: Vec<String>,
    pub children: Option<Vec<Value>>,
    pub spared: Vec<Target>,
    pub report_children: Option<String>,
    pub status: Option<Value>,
    pub conditions: Vec<Condition>,
}
