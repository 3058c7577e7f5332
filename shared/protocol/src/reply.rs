//! The answers of the writer and the watcher.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use strum::{Display, IntoStaticStr};

use crate::diff::Diff;

/// An answer on the wire: `{"ok": {...}}` or `{"refused": {...}}`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", try_from = "Fields<T>")]
pub enum Reply<T = Done> {
    /// It was done.
    Ok(T),
    /// It was not done, or after [`Code::Timeout`] and [`Code::Unavailable`] not certainly.
    Refused(Refusal),
}

/// A [`Reply`] as a map, since an enum would refuse a field that a later release puts beside its own.
#[derive(Deserialize)]
#[serde(bound = "T: Deserialize<'de>")]
struct Fields<T> {
    #[serde(default, deserialize_with = "present")]
    ok: Option<T>,
    refused: Option<Refusal>,
}

fn present<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(value: D) -> Result<Option<T>, D::Error> {
    T::deserialize(value).map(Some)
}

impl<T> TryFrom<Fields<T>> for Reply<T> {
    type Error = &'static str;

    fn try_from(Fields { ok, refused }: Fields<T>) -> Result<Self, Self::Error> {
        refused.map(Self::Refused).or(ok.map(Self::Ok)).ok_or("the answer has neither `ok` nor `refused`")
    }
}

impl<T> From<Result<T, Refusal>> for Reply<T> {
    fn from(result: Result<T, Refusal>) -> Self {
        result.map_or_else(Self::Refused, Self::Ok)
    }
}

impl<T> From<Reply<T>> for Result<T, Refusal> {
    fn from(reply: Reply<T>) -> Self {
        match reply {
            Reply::Ok(done) => Ok(done),
            Reply::Refused(refusal) => Err(refusal),
        }
    }
}

/// The result of an intent. Requests that have no result answer with the empty one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Done {
    /// The object's name, after a create with `generateName`.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// The object's uid.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub uid: String,
    /// The object's resourceVersion: unchanged after a no-op, and empty after some deletes.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub resource_version: String,
    /// The API server's warnings.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// The object less its `managedFields`, if it was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub object: Option<Value>,
    /// What the write would change, for a shadow that asked for the object.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diff: Option<Diff>,
    /// Set by the dry run of a whole apply, if the real one would change nothing.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unchanged: bool,
    /// Whether the worker's writes are stopped, if the intent asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held: Option<bool>,
}

/// Why a request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, Display, IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Code {
    /// The API server has no such object, or no such namespace to create it in.
    NotFound,
    /// The object to create exists.
    AlreadyExists,
    /// The object is no longer the one that was read.
    Conflict,
    /// The request is malformed, or the API server's validation rejects it.
    Invalid,
    /// RBAC or admission rejects it.
    Forbidden,
    /// kubebus is not configured to serve this worker or this kind.
    NotAllowed,
    /// The cluster has no such kind at that version.
    NotServed,
    /// The request or its answer exceeds a size limit.
    TooLarge,
    /// The sender's claim has passed to another member.
    Deposed,
    /// The writer has not yet seen the sender's claim.
    Retry,
    /// A queue is full or the API server is throttling: wait for [`Refusal::retry_after`].
    Busy,
    /// An operator or the breaker has stopped the worker's writes until it is resumed.
    Held,
    /// The worker has used its write budget: wait for [`Refusal::retry_after`].
    OverBudget,
    /// Another controller keeps reverting the worker's writes to the object: wait for
    /// [`Refusal::retry_after`].
    Fight,
    /// The deadline passed. A write may have landed.
    Timeout,
    /// An apply without `force` would change a field that another manager owns. The message names both.
    FieldConflict,
    /// A server could not be reached or failed. A write may have landed. A code from a later release
    /// reads as this one.
    #[serde(other)]
    Unavailable,
}

impl Code {
    /// The code as it is spelled on the wire.
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// Whether the sender's view of the object is out of date.
    pub fn is_stale_read(self) -> bool {
        matches!(self, Self::NotFound | Self::AlreadyExists | Self::Conflict)
    }

    /// Whether it says nothing about the request, which may succeed as it is a moment later.
    pub fn is_transient(self) -> bool {
        self.is_guard()
            || matches!(self, Self::Deposed | Self::Retry | Self::Busy | Self::Timeout | Self::Unavailable)
    }

    /// Whether one of the writer's guards refused. Nothing was written.
    pub fn is_guard(self) -> bool {
        matches!(self, Self::Held | Self::OverBudget | Self::Fight)
    }
}

/// A typed refusal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{code}: {message}")]
#[non_exhaustive]
pub struct Refusal {
    /// The kind of refusal.
    pub code: Code,
    /// The cause, in the API server's words where it refused.
    #[serde(default)]
    pub message: String,
    /// How long to wait before trying again; 0 leaves that to the sender.
    #[serde(default)]
    pub retry_after_ms: u64,
    /// The API server's warnings.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// The HTTP status with which the API server refused, if it did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
}

/// A [`Refusal`] with a formatted message: `refusal!(Busy, "the queue of {worker} is full")`.
#[macro_export]
macro_rules! refusal {
    ($code:ident, $($message:tt)+) => {
        $crate::Refusal::new($crate::Code::$code, format_args!($($message)+))
    };
}

/// Cuts a message to `bytes` by leaving out its middle. The API server quotes a whole object, and then the cause.
pub fn abridged(mut text: String, bytes: usize) -> String {
    const MARK: &str = " … ";
    if text.len() > bytes {
        let half = bytes.saturating_sub(MARK.len()) / 2;
        text.replace_range(text.floor_char_boundary(half)..text.ceil_char_boundary(text.len() - half), MARK);
    }
    text
}

impl Refusal {
    /// A refusal whose message is cut to 8 KiB.
    pub fn new(code: Code, message: impl fmt::Display) -> Self {
        let message = abridged(message.to_string(), 8192);
        Self { code, message, retry_after_ms: 0, warnings: Vec::new(), status: None }
    }

    /// Asks the sender to wait.
    pub fn after(self, wait: Duration) -> Self {
        Self { retry_after_ms: u64::try_from(wait.as_millis()).unwrap_or(u64::MAX), ..self }
    }

    /// How long the sender is asked to wait, at most five minutes.
    pub fn retry_after(&self) -> Duration {
        Duration::from_millis(self.retry_after_ms.min(300_000))
    }
}
