//! A cached object, and the writes that can be made against it.

use std::collections::BTreeMap;

use derive_more::Deref;
use kubebus_protocol::{Intent, Target, Verb};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::Key;

/// An object's identity, and the fields of it that a worker declared as `T`. It derefs to `T`.
///
/// Every write made from it carries its uid and resourceVersion, so the write lands on exactly what was
/// read or not at all.
///
/// ```
/// use kubebus_runtime::Object;
/// use serde_json::{Value, json};
///
/// let metadata = json!({"namespace": "shop", "name": "web-0", "uid": "u", "resourceVersion": "7"});
/// let pod = Object::<Value>::from_json(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata}))?;
/// assert_eq!(pod.key().as_str(), "shop/web-0");
/// assert_eq!(pod.delete().resource_version, "7");
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Deref)]
pub struct Object<T> {
    /// The apiVersion at which it was read.
    pub api_version: String,
    /// Its kind.
    pub kind: String,
    /// Empty for a cluster-scoped object.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Its uid.
    pub uid: String,
    /// Its resourceVersion.
    pub resource_version: String,
    /// The declared fields. A change that leaves these equal runs no key.
    #[deref]
    pub data: T,
}

impl<T: DeserializeOwned> Object<T> {
    /// Reads an object as the API server or a manifest gives it.
    pub fn from_json(object: &Value) -> Result<Self, serde_json::Error> {
        Ok(Self::with_data(
            object,
            serde_path_to_error::deserialize(object).map_err(serde::de::Error::custom)?,
        ))
    }
}

impl<T> Object<T> {
    /// With the identity of `object`.
    pub(crate) fn with_data(object: &Value, data: T) -> Self {
        let text = |field| object["metadata"][field].as_str().unwrap_or_default().to_owned();
        let Target { api_version, kind, namespace, name } = Target::of(object);
        Self {
            api_version,
            kind,
            namespace,
            name,
            uid: text("uid"),
            resource_version: text("resourceVersion"),
            data,
        }
    }

    /// `namespace/name`, or `name`.
    pub fn key(&self) -> Key {
        Key::new(&self.namespace, &self.name)
    }

    /// The object as an intent names it.
    pub fn target(&self) -> Target {
        Target::new(&self.api_version, &self.kind, &self.namespace, &self.name)
    }

    fn with_preconditions(&self, verb: Verb, body: Value) -> Intent {
        Intent::new(verb, self.target(), body).against(&self.uid, &self.resource_version)
    }

    /// A JSON merge patch; see [`Intent::strategic`] and [`Intent::json_patch`] for the others.
    pub fn patch(&self, patch: Value) -> Intent {
        self.with_preconditions(Verb::Patch, patch)
    }

    /// A patch of the `status` subresource. The patch is of the whole object: `{"status": {...}}`.
    pub fn patch_status(&self, patch: Value) -> Intent {
        self.patch(patch).subresource("status")
    }

    /// A server-side apply of the fields that this worker owns.
    pub fn apply(&self, fields: Value) -> Intent {
        self.with_preconditions(Verb::Apply, fields)
    }

    /// A replacement. Fields that `whole` lacks are lost, so never build it from a narrow struct.
    pub fn replace(&self, whole: Value) -> Intent {
        self.with_preconditions(Verb::Replace, whole)
    }

    /// A deletion.
    pub fn delete(&self) -> Intent {
        self.with_preconditions(Verb::Delete, Value::Null)
    }

    /// A Warning Event about the object. It is recorded once, however often it is planned.
    pub fn warning(&self, reason: &str, message: &str) -> Intent {
        Intent::warning(self.target(), &self.uid, reason, message)
    }

    /// A Normal Event about the object. It is recorded once, however often it is planned.
    pub fn notice(&self, reason: &str, message: &str) -> Intent {
        Intent::notice(self.target(), &self.uid, reason, message)
    }

    /// An owner reference to this object.
    pub fn as_owner(&self) -> Owner {
        let Target { api_version, kind, name, .. } = self.target();
        Owner { api_version, kind, name, uid: self.uid.clone(), controller: false }
    }

    /// An owner reference that makes this object the controller of another.
    pub fn as_controller(&self) -> Owner {
        Owner { controller: true, ..self.as_owner() }
    }
}

/// The parts of `metadata` that most workers read. Declare a narrower struct to cache less.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    /// The labels.
    pub labels: BTreeMap<String, String>,
    /// The annotations.
    pub annotations: BTreeMap<String, String>,
    /// The owners.
    pub owner_references: Vec<Owner>,
    /// Set once the object is being deleted.
    pub deletion_timestamp: Option<jiff::Timestamp>,
}

/// [`Metadata`], to which it derefs, and the fields that change more often.
#[derive(Clone, Debug, Default, PartialEq, Deref, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct FullMetadata {
    #[deref]
    #[serde(flatten)]
    usual: Metadata,
    /// Counts the changes to the spec; 0 for a kind that has no such count.
    pub generation: i64,
    /// The finalizers.
    pub finalizers: Vec<String>,
    /// When the object was made.
    pub creation_timestamp: Option<jiff::Timestamp>,
}

/// An entry of `metadata.ownerReferences`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Owner {
    /// The owner's apiVersion.
    pub api_version: String,
    /// The owner's kind.
    pub kind: String,
    /// The owner's name.
    pub name: String,
    /// The owner's uid.
    pub uid: String,
    /// Whether the owner manages the object.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub controller: bool,
}
