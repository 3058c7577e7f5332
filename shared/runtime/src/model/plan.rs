//! What a pass decides, or why it could not.

use std::{fmt, time::Duration};

use kubebus_protocol::{intent::Intent, reply::Refusal};

use super::Unknown;

/// The intents to send, in order, and when to look again unasked.
///
/// The first refusal ends the plan, and the key is retried with backoff. A refused Event does not,
/// and heartbeats still go after a refusal by one of the writer's guards.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct Plan {
    /// The intents.
    pub intents: Vec<Intent>,
    /// The timer. Each pass replaces the previous one.
    pub again_in: Option<Duration>,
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
#[derive(Debug)]
pub struct Halt(pub(crate) Stop);

#[derive(Debug)]
pub(crate) enum Stop {
    /// The key waits until the thing is known.
    Unknown(Unknown),
    /// The pass runs again with the answer to this.
    Ask(Box<Intent>),
    Refused(Refusal),
    Failed(String),
}

impl Halt {
    /// The pass failed. This is logged, and the key is retried with backoff.
    pub fn failed(why: impl fmt::Display) -> Self {
        Self(Stop::Failed(why.to_string()))
    }
}

impl From<Unknown> for Halt {
    fn from(unknown: Unknown) -> Self {
        Self(Stop::Unknown(unknown))
    }
}

impl From<Refusal> for Halt {
    fn from(refusal: Refusal) -> Self {
        Self(Stop::Refused(refusal))
    }
}

impl fmt::Display for Halt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Stop::Unknown(unknown) => unknown.fmt(f),
            Stop::Ask(intent) => write!(f, "waiting for an answer about {}", intent.target),
            Stop::Refused(refusal) => refusal.fmt(f),
            Stop::Failed(why) => f.write_str(why),
        }
    }
}

impl std::error::Error for Halt {}
