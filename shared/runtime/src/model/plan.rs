//! What a pass decides, or why it could not.

use std::{fmt, time::Duration};

use derive_more::{Display, Error, From};
use kubebus_protocol::{Intent, Refusal};
use serde::{Deserialize, Serialize};

use super::{Desired, Unknown};

/// The intents to send, in order, and when to look again unasked.
///
/// Several intents may be made from one read of an object: each lands on what the one before it left. A
/// replacement or a JSON patch lands only as the first, and otherwise the key decides again.
///
/// The first refusal ends the plan, and the key is retried with backoff. A refused Event does not,
/// and heartbeats still go after a refusal by one of the writer's guards.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[must_use]
pub struct Plan {
    /// The intents.
    pub intents: Vec<Intent>,
    /// The timer. Each pass replaces the previous one.
    pub again_in: Option<Duration>,
    /// The children, finalizers, status and conditions that an object should have.
    pub desired: Desired,
}

impl Plan {
    /// Nothing to do.
    pub fn none() -> Self {
        Self::default()
    }

    /// Adds an intent.
    pub fn write(self, intent: Intent) -> Self {
        self.write_all([intent])
    }

    /// Adds an intent if `needed`.
    pub fn write_if(self, needed: bool, intent: impl FnOnce() -> Intent) -> Self {
        self.write_all(needed.then(intent))
    }

    /// Adds intents.
    pub fn write_all(mut self, intents: impl IntoIterator<Item = Intent>) -> Self {
        self.intents.extend(intents);
        self
    }

    /// Runs the key again after `delay` at the latest.
    pub fn again_in(self, delay: Duration) -> Self {
        Self { again_in: Some(self.again_in.map_or(delay, |earlier| earlier.min(delay))), ..self }
    }
}

impl From<Intent> for Plan {
    fn from(intent: Intent) -> Self {
        Self::none().write(intent)
    }
}

/// Why a pass stopped without a plan. Pass it up with `?`.
#[derive(Debug, Display, Error, From)]
#[from(Unknown, Refusal)]
pub struct Halt(#[error(not(source))] pub(crate) Stop);

#[derive(Debug, Display, From)]
pub(crate) enum Stop {
    /// The key waits until the thing is known.
    Unknown(Unknown),
    /// The pass runs again with the answer to this.
    #[display("waiting for an answer about {}", _0.target)]
    Ask(Box<Intent>),
    Refused(Refusal),
    Failed(String),
}

impl Halt {
    /// The pass failed. This is logged, and the key is retried with backoff.
    pub fn failed(why: impl fmt::Display) -> Self {
        Self(Stop::Failed(why.to_string()))
    }

    /// What the key waits for, if the pass stopped at a read that is unknown.
    pub fn unknown(&self) -> Option<&Unknown> {
        if let Stop::Unknown(unknown) = &self.0 { Some(unknown) } else { None }
    }
}
