//! Conditions, as objects report them.

use jiff::Timestamp;
use serde_json::Value;
use strum::{AsRefStr, EnumString};

use super::{items, text, timestamp};

#[derive(Clone, Copy, Debug, PartialEq, AsRefStr, EnumString)]
pub(crate) enum Status {
    True,
    False,
    Unknown,
}

/// Whether True (positive) or False (negative) is a condition's good state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Polarity {
    Positive,
    Negative,
}

/// What a condition says. Its type is the key that it is stored under.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Condition {
    pub status: Status,
    pub reason: String,
    pub message: String,
    /// Its `lastTransitionTime`.
    pub since: Option<Timestamp>,
}

impl Condition {
    pub(crate) fn new(status: Status, reason: &str, message: impl Into<String>) -> Self {
        Self { status, reason: reason.to_owned(), message: message.into(), since: None }
    }

    /// Reads one entry of a list. A status that is none of the three reads as Unknown.
    pub(crate) fn read(entry: &Value) -> Self {
        Self {
            status: entry["status"].as_str().and_then(|text| text.parse().ok()).unwrap_or(Status::Unknown),
            reason: text(&entry["reason"]).unwrap_or_default(),
            message: text(&entry["message"]).unwrap_or_default(),
            since: timestamp(&entry["lastTransitionTime"]),
        }
    }
}

/// The conditions of one object that matter to its Cluster.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Conditions(Vec<(&'static str, Condition)>);

impl Conditions {
    /// Keeps the first entry of each wanted type, so that a change to any other wakes nobody.
    pub(super) fn read(list: &Value, wanted: &[&'static str]) -> Self {
        let first = |&name| Some((name, Condition::read(items(list).find(|entry| entry["type"] == name)?)));
        Self(wanted.iter().filter_map(first).collect())
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Condition> {
        self.0.iter().find(|(kind, _)| *kind == name).map(|(_, condition)| condition)
    }

    pub(crate) fn is(&self, name: &str, status: Status) -> bool {
        self.get(name).is_some_and(|condition| condition.status == status)
    }
}
