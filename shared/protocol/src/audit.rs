//! The records of the audit stream.

use std::hash::Hash;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    diff::Diff,
    intent::{Cause, Request, Target, Verb},
    names::Name,
    reply::{Code, Done, Refusal},
};

/// One write or refusal. Heartbeats, gets and dry runs have none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    /// When the writer answered, by its own clock.
    pub time: Timestamp,
    /// Who asked.
    pub worker: Name,
    /// The worker's version.
    #[serde(default)]
    pub version: String,
    /// The key that it was reconciling.
    #[serde(default)]
    pub key: String,
    /// What it asked for.
    pub verb: Verb,
    /// The object.
    pub target: Target,
    /// The subresource, if any.
    #[serde(default)]
    pub subresource: String,
    /// The worker's reason.
    #[serde(default)]
    pub reason: String,
    /// What made the worker look.
    #[serde(default)]
    pub cause: Cause,
    /// The object's uid.
    #[serde(default)]
    pub uid: String,
    /// The resourceVersion written against.
    #[serde(default)]
    pub read_version: String,
    /// The resourceVersion that resulted.
    #[serde(default)]
    pub written_version: String,
    /// Set if the write was refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refusal: Option<Refusal>,
    /// The trace that holds the change, the reconcile and the API call.
    #[serde(default)]
    pub trace_id: String,
    /// The fields that the write changed or, if it was refused, would have.
    #[serde(default)]
    pub diff: Diff,
    /// For a refusal that was repeated, how often the writer replica had made it by this time. It is absent
    /// the first time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    /// For a deletion or an eviction that may have landed: the object as it was just before. It is absent if the worker
    /// may not read the object, or if that is too large or could not be found. A Secret's values are hidden.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_state: Option<Value>,
}

impl Record {
    /// The record of `request` and its outcome. Text that the worker chose is cut to 1 KiB.
    pub fn new(worker: &Name, request: &Request, outcome: &Result<Done, Refusal>, time: Timestamp) -> Self {
        let cut = |text: &str| text[..text.floor_char_boundary(1024)].to_owned();
        let intent = &request.intent;
        let done = outcome.as_ref().ok();
        let mut target = intent.target.clone();
        if let Some(done) = done.filter(|_| target.name.is_empty()) {
            target.name.clone_from(&done.name);
        }
        let mut refusal = outcome.as_ref().err().cloned();
        // Validation and admission may quote the object that they reject.
        if let Some(refusal) = &mut refusal
            && target.is_secret()
            && matches!(refusal.code, Code::Invalid | Code::Forbidden | Code::Unavailable)
        {
            refusal.message = "the message is not kept for a Secret".into();
            refusal.warnings = Vec::new();
        }
        Self {
            time,
            worker: worker.clone(),
            version: cut(&request.version),
            key: cut(&request.key),
            verb: intent.verb,
            target,
            subresource: cut(&intent.subresource),
            reason: cut(&intent.reason),
            cause: request.cause.clone(),
            uid: cut(done.map(|done| &done.uid).filter(|uid| !uid.is_empty()).unwrap_or(&intent.uid)),
            read_version: cut(&intent.resource_version),
            written_version: done.map(|done| done.resource_version.clone()).unwrap_or_default(),
            refusal,
            trace_id: String::new(),
            diff: Diff::default(),
            count: None,
            last_state: None,
        }
    }

    /// Whether it is of a delete or an eviction, done or refused.
    pub fn is_deletion(&self) -> bool {
        self.verb == Verb::Delete || (self.verb == Verb::Create && self.subresource == "eviction")
    }

    /// What is equal in two refusals of one object if the second only repeats the first; `None` for a write
    /// that was done.
    ///
    /// The message of a server in trouble has ports and times in it, so it does not count. The version counts
    /// only for a guard: an object that changes all the time would otherwise lose its history to conflicts.
    pub fn refusal_identity(&self) -> Option<impl Hash + Eq + '_> {
        let Refusal { code, message, .. } = self.refusal.as_ref()?;
        let version = code.is_guard().then_some(&self.read_version);
        let message = (code.is_guard() || !code.is_transient()).then_some(message);
        Some((&self.worker, self.verb, &self.subresource, &self.reason, code, version, message))
    }
}
