//! A worker's keys that are in trouble, as its replicas tell operators.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::{intent::Target, names::Name};

/// The key, in a worker's details, of the JSON of a [`Summary`]. It is absent while all is well.
pub const KEYS: &str = "keys";
/// Races and outages hit many keys at once, so they are worth a warning only once they have lasted this long.
pub const LASTING: Duration = Duration::from_secs(10);
/// The most keys in one replica's answer.
pub const MAX_LISTED: usize = 1000;

/// What is wrong with a key.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum State {
    /// Its passes fail, or their writes are refused.
    #[default]
    Failing,
    /// Its passes keep writing.
    Hot,
    /// It waits for something that it cannot read, or for a guard. A state from a later release reads as this one.
    #[serde(other)]
    Waiting,
}

impl State {
    /// Every state, in the order in which they are shown.
    pub const ALL: [Self; 3] = [Self::Failing, Self::Waiting, Self::Hot];

    /// The state as it is spelled on the wire.
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// One key in trouble.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Trouble {
    /// The key.
    pub key: String,
    /// What is wrong.
    pub state: State,
    /// How many passes it has had in that state, on this replica.
    pub attempts: u32,
    /// When the first of them was.
    pub since: Timestamp,
    /// How long ago that is. Unlike `since`, it does not depend on the replica's clock being right.
    pub seconds: u64,
    /// The last error, what it waits for, or what it keeps writing.
    pub why: String,
    /// The object that it last tried to write, or else the one that woke it or that it stands for.
    pub object: Option<Target>,
    /// Whether it waits for one of the writer's guards.
    pub guarded: bool,
}

/// How many keys are in trouble, and the worst of them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Summary {
    /// How many fail.
    pub failing: usize,
    /// How many wait.
    pub waiting: usize,
    /// How many are hot.
    pub hot: usize,
    /// The few of each state that have been so for longest. Keys that wait for a guard are left out.
    pub oldest: Vec<Trouble>,
}

impl Summary {
    /// How many keys are in a state.
    pub fn count(&self, state: State) -> usize {
        match state {
            State::Failing => self.failing,
            State::Waiting => self.waiting,
            State::Hot => self.hot,
        }
    }

    /// Adds another replica's keys.
    pub fn add(&mut self, other: Self) {
        self.failing = self.failing.saturating_add(other.failing);
        self.waiting = self.waiting.saturating_add(other.waiting);
        self.hot = self.hot.saturating_add(other.hot);
        self.oldest.extend(other.oldest);
        self.oldest.sort_by_key(|trouble| std::cmp::Reverse(trouble.seconds));
    }
}

/// An operator's question to every replica of a worker, or the order to run keys now.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Question {
    /// Names the subject on which each replica sends its [`Answer`].
    pub id: Name,
    /// Which keys.
    #[serde(default)]
    pub choice: Choice,
    /// The most keys to list.
    #[serde(default)]
    pub limit: usize,
}

impl Question {
    /// A question about the keys in `choice`.
    pub fn new(id: Name, choice: Choice, limit: usize) -> Self {
        Self { id, choice, limit }
    }
}

/// Which of the keys in trouble are meant. The default is all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Choice {
    /// Only keys in this state.
    pub state: Option<State>,
    /// Only keys that begin with this namespace and a slash.
    pub namespace: String,
    /// Only keys that contain this, or whose `why` does.
    pub text: String,
    /// Only these keys, and those about `object`. An order runs these even if they are not in trouble.
    pub keys: Vec<String>,
    /// Only keys that are about this object, and `keys`.
    pub object: Option<Target>,
}

/// One replica's answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Answer {
    /// Its member id.
    pub replica: String,
    /// How many keys it has that are chosen, or has woken.
    pub total: usize,
    /// Those of them that have been in trouble for longest.
    pub keys: Vec<Trouble>,
}
