//! The entries of `status.conditions`.

use derive_more::Deref;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The API server allows a message 32 KiB.
const MAX_MESSAGE: usize = 32_768;

/// One entry of `status.conditions`.
///
/// ```
/// use kubebus_runtime::Condition;
///
/// let ready = Condition::new("Ready", false, "Starting").message("0 of 2 pods are ready");
/// assert_eq!(ready.status, "False");
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Condition {
    /// What it is about, such as `Ready`.
    pub r#type: String,
    /// `True`, `False` or `Unknown`.
    pub status: String,
    /// A word in upper camel case.
    pub reason: String,
    /// The text for a person.
    pub message: String,
    /// The object's generation when it was judged. [`Plan::condition`](crate::Plan::condition) fills it in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// When `status` last changed. [`Plan::condition`](crate::Plan::condition) fills it in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_transition_time: Option<Timestamp>,
}

impl Condition {
    /// A condition that is true or false, or with `None` unknown.
    pub fn new(r#type: &str, holds: impl Into<Option<bool>>, reason: &str) -> Self {
        let status = holds.into().map_or("Unknown", |holds| if holds { "True" } else { "False" });
        Self { r#type: r#type.into(), status: status.into(), reason: reason.into(), ..Self::default() }
    }

    /// Sets the message, cut to what the API server allows.
    pub fn message(self, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE));
        Self { message, ..self }
    }

    /// Whether its status is `True`.
    pub fn is_true(&self) -> bool {
        self.status == "True"
    }

    /// With `now` as its transition time, in the whole seconds that Kubernetes keeps.
    pub(crate) fn since(self, now: Timestamp) -> Self {
        Self { last_transition_time: Timestamp::from_second(now.as_second()).ok(), ..self }
    }
}

/// The `status.conditions` of a narrow struct.
#[derive(Clone, Debug, Default, PartialEq, Deref, Serialize, Deserialize)]
pub struct Conditions(Vec<Condition>);

impl Conditions {
    /// The condition of one type.
    pub fn get(&self, r#type: &str) -> Option<&Condition> {
        self.iter().find(|condition| condition.r#type == r#type)
    }

    /// Whether the condition of this type is there, and true.
    pub fn is_true(&self, r#type: &str) -> bool {
        self.get(r#type).is_some_and(Condition::is_true)
    }

    /// Those of `wanted` that would change a status, with their transition time. A strategic patch of a built-in
    /// kind takes this list, and leaves the other conditions alone.
    pub fn transitions(&self, wanted: impl IntoIterator<Item = Condition>, now: Timestamp) -> Vec<Condition> {
        let changes = |new: &Condition| self.get(&new.r#type).is_none_or(|old| old.status != new.status);
        wanted.into_iter().filter(changes).map(|new| new.since(now)).collect()
    }
}
