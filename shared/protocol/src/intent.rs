//! Intents: what a worker asks the writer to do.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use strum::IntoStaticStr;

use crate::member::ClaimRef;
pub use crate::target::Target;

/// How long an intent may take unless it says otherwise.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest that an intent may ask for.
pub const MAX_TIMEOUT: Duration = Duration::from_secs(60);

/// What an intent does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Verb {
    /// Reads the object from the API server, not from a cache.
    #[default]
    Get,
    /// Creates the object in the body.
    Create,
    /// Replaces the whole object.
    Replace,
    /// Patches the object, as [`Intent::patch_type`] says.
    Patch,
    /// Applies the body to an existing object on the server, with the worker as field manager.
    Apply,
    /// Deletes the object.
    Delete,
    /// Records an Event about the object. The body is an [`EventBody`].
    Event,
}

impl Verb {
    /// The verb as it is spelled on the wire.
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// Whether it changes an existing object, and so must name the uid and resourceVersion that were read.
    pub fn needs_preconditions(self) -> bool {
        matches!(self, Self::Replace | Self::Patch | Self::Apply | Self::Delete)
    }
}

/// The format of a patch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PatchType {
    /// JSON merge patch (RFC 7386).
    #[default]
    Merge,
    /// Strategic merge patch, which only built-in kinds accept.
    Strategic,
    /// JSON patch (RFC 6902).
    Json,
}

/// The content of an Event.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct EventBody {
    /// `Warning` if set, else `Normal`.
    pub warning: bool,
    /// A short word in upper camel case.
    pub reason: String,
    /// The text for an operator.
    pub message: String,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// One call to the API server, as data.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[must_use = "an intent does nothing until it is in a plan or is sent"]
pub struct Intent {
    /// What to do.
    pub verb: Verb,
    /// The object to do it to.
    pub target: Target,
    /// Such as `status`; empty for the object itself.
    #[serde(default, skip_serializing_if = "is_default")]
    pub subresource: String,
    /// The object, the patch or the Event; for a delete, optional `DeleteOptions`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub body: Value,
    /// The format of a patch's body.
    #[serde(default, skip_serializing_if = "is_default")]
    pub patch_type: PatchType,
    /// The uid that was read.
    #[serde(default, skip_serializing_if = "is_default")]
    pub uid: String,
    /// The resourceVersion that was read.
    #[serde(default, skip_serializing_if = "is_default")]
    pub resource_version: String,
    /// Runs admission and validation, and stores nothing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub dry_run: bool,
    /// Lets an apply take fields from other managers.
    #[serde(default, skip_serializing_if = "is_default")]
    pub force: bool,
    /// Says that the body of a create or an apply is all that the worker sets on the object.
    #[serde(default, skip_serializing_if = "is_default")]
    pub whole: bool,
    /// Asks for [`Done::held`](crate::Done::held) in the reply.
    #[serde(default, skip_serializing_if = "is_default")]
    pub asks_hold: bool,
    /// Asks for the resulting object in the reply. A get always has it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub return_object: bool,
    /// Marks the renewal of a Lease, which is counted but not audited.
    #[serde(default, skip_serializing_if = "is_default")]
    pub heartbeat: bool,
    /// Why, for the audit record.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: String,
    /// The deadline, counted from when the writer receives the intent; 0 means [`DEFAULT_TIMEOUT`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub timeout_ms: u64,
}

impl Intent {
    /// An intent with no options. A verb that changes an existing object also needs [`Self::against`].
    pub fn new(verb: Verb, target: Target, body: Value) -> Self {
        Self { verb, target, body, ..Self::default() }
    }

    /// Reads an object afresh.
    pub fn get(target: Target) -> Self {
        Self::new(Verb::Get, target, Value::Null)
    }

    /// Creates an object from its manifest.
    pub fn create(object: Value) -> Self {
        Self::new(Verb::Create, Target::of(&object), object)
    }

    /// Records a Warning Event about an object. Repeats of one Event are merged.
    pub fn warning(about: Target, uid: &str, reason: &str, message: &str) -> Self {
        let body = serde_json::json!({"warning": true, "reason": reason, "message": message});
        Self { uid: uid.into(), ..Self::new(Verb::Event, about, body) }.because(reason)
    }

    /// Records a Normal Event about an object. Repeats of one Event are merged.
    pub fn notice(about: Target, uid: &str, reason: &str, message: &str) -> Self {
        let mut intent = Self::warning(about, uid, reason, message);
        intent.body["warning"] = false.into();
        intent
    }

    /// Makes the write conditional on the object that was read.
    pub fn against(self, uid: &str, resource_version: &str) -> Self {
        Self { uid: uid.into(), resource_version: resource_version.into(), ..self }
    }

    /// Addresses a subresource.
    pub fn subresource(self, name: &str) -> Self {
        Self { subresource: name.into(), ..self }
    }

    /// Sends the patch as a strategic merge patch.
    pub fn strategic(self) -> Self {
        Self { patch_type: PatchType::Strategic, ..self }
    }

    /// Sends the patch as a JSON patch.
    pub fn json_patch(self) -> Self {
        Self { patch_type: PatchType::Json, ..self }
    }

    /// Sets the grace period of a delete.
    pub fn grace_seconds(self, seconds: u32) -> Self {
        self.delete_option("gracePeriodSeconds", seconds.into())
    }

    /// Sets the propagation policy of a delete: `Foreground`, `Background` or `Orphan`.
    pub fn propagation(self, policy: &str) -> Self {
        self.delete_option("propagationPolicy", policy.into())
    }

    fn delete_option(mut self, name: &str, value: Value) -> Self {
        if self.verb == Verb::Delete && (self.body.is_null() || self.body.is_object()) {
            self.body[name] = value;
        }
        self
    }

    /// Makes it a server dry run, and asks for the object that would result.
    pub fn dry_run(self) -> Self {
        Self { dry_run: true, return_object: true, ..self }
    }

    /// Lets an apply take fields from other managers.
    pub fn force(self) -> Self {
        Self { force: true, ..self }
    }

    /// Says that the body of this create or apply is all that the worker sets on the object. A whole apply
    /// removes what the worker set earlier and now leaves out, even if a create or a patch set it.
    pub fn whole(self) -> Self {
        Self { whole: true, ..self }
    }

    /// Asks for the resulting object in the reply.
    pub fn returning(self) -> Self {
        Self { return_object: true, ..self }
    }

    /// Marks the renewal of a Lease.
    pub fn heartbeat(self) -> Self {
        Self { heartbeat: true, ..self }
    }

    /// Says why, for the audit record.
    pub fn because(self, reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), ..self }
    }

    /// Sets the deadline, up to [`MAX_TIMEOUT`].
    pub fn within(self, timeout: Duration) -> Self {
        Self { timeout_ms: u64::try_from(timeout.as_millis()).unwrap_or(u64::MAX).max(1), ..self }
    }

    /// The time that the intent may take.
    pub fn timeout(&self) -> Duration {
        if self.timeout_ms == 0 {
            DEFAULT_TIMEOUT
        } else {
            Duration::from_millis(self.timeout_ms).min(MAX_TIMEOUT)
        }
    }

    /// Its verb, kind, subresource and namespace. Webhooks and flow control select calls by these, so intents
    /// with one destination are usually slow or throttled together.
    pub fn destination(&self) -> impl std::hash::Hash + '_ {
        (self.verb, self.target.group(), &self.target.kind, &self.subresource, &self.target.namespace)
    }

    /// Whether it can change anything in the cluster.
    pub fn is_write(&self) -> bool {
        self.verb != Verb::Get && !self.dry_run
    }
}

/// What made a worker look at a key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Cause {
    /// `changed` or `deleted` with an object; else a word such as `timer`, `retry` or `takeover`.
    pub trigger: String,
    /// The object that changed.
    #[serde(skip_serializing_if = "is_default")]
    pub object: Option<Target>,
    /// The resourceVersion that it changed to.
    #[serde(skip_serializing_if = "is_default")]
    pub resource_version: String,
}

impl Cause {
    /// A cause that involves no object.
    pub fn new(trigger: &str) -> Self {
        Self { trigger: trigger.into(), ..Self::default() }
    }

    /// A change of an object.
    pub fn change(object: Target, resource_version: &str, deleted: bool) -> Self {
        let trigger = if deleted { "deleted" } else { "changed" };
        Self { trigger: trigger.into(), object: Some(object), resource_version: resource_version.into() }
    }
}

/// The message sent to the writer: an intent, and who sends it why.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Request {
    /// What to do.
    pub intent: Intent,
    /// The claim that makes the sender the key's owner. A program with a single replica needs none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub claim: Option<ClaimRef>,
    /// What led to it.
    #[serde(default)]
    pub cause: Cause,
    /// The key being reconciled.
    #[serde(default, skip_serializing_if = "is_default")]
    pub key: String,
    /// The version of the worker.
    #[serde(default, skip_serializing_if = "is_default")]
    pub version: String,
    /// Set by a shadow. The writer makes the intent a dry run, and queues it apart from live work.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shadow: bool,
    /// Says that the sender knows [`Code::FieldConflict`](crate::Code::FieldConflict). Others are told `Conflict`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub knows_field_conflict: bool,
}

impl From<Intent> for Request {
    fn from(intent: Intent) -> Self {
        Self { intent, ..Self::default() }
    }
}
