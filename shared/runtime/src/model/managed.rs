//! The objects that a worker is the controller for.

use derive_more::Deref;
use kubebus_protocol::Target;
use serde::{Deserialize, Deserializer, Serialize, de::DeserializeOwned, de::Error};
use serde_json::Value;

use super::{Object, Plan};

/// What the runtime must know of an object to give it children, a finalizer and a status.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Lifecycle {
    pub generation: Option<i64>,
    pub finalizers: Vec<String>,
    pub terminating: bool,
    pub status: Value,
}

/// The object that a plan is for, as the pass read it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Subject {
    pub target: Target,
    pub uid: String,
    pub resource_version: String,
    pub lifecycle: Lifecycle,
}

/// An object of a kind that [`Worker::manage`](crate::Worker::manage) declared. It derefs to `T`, which need not
/// have any metadata or status for a plan to keep them.
#[derive(Clone, Debug, PartialEq, Deref)]
pub struct Managed<T> {
    #[deref]
    declared: T,
    lifecycle: Lifecycle,
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Managed<T> {
    fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Self, D::Error> {
        let object = Value::deserialize(reader)?;
        Ok(Self::new(serde_path_to_error::deserialize(&object).map_err(D::Error::custom)?, &object))
    }
}

impl<T> Managed<T> {
    pub(crate) fn new(declared: T, object: &Value) -> Self {
        let metadata = &object["metadata"];
        let lifecycle = Lifecycle {
            generation: metadata["generation"].as_i64(),
            finalizers: Vec::deserialize(&metadata["finalizers"]).unwrap_or_default(),
            terminating: !metadata["deletionTimestamp"].is_null(),
            status: object["status"].clone(),
        };
        Self { declared, lifecycle }
    }

    /// Its `metadata.generation`.
    pub fn generation(&self) -> Option<i64> {
        self.lifecycle.generation
    }

    /// Whether it is being deleted.
    pub fn is_terminating(&self) -> bool {
        self.lifecycle.terminating
    }
}

impl<T> Object<Managed<T>> {
    /// Begins a plan that can give this object [children](Plan::children), a [finalizer](Plan::finalizer),
    /// a [status](Plan::status) and [conditions](Plan::condition).
    pub fn plan(&self) -> Plan {
        let mut plan = Plan::none();
        plan.desired.subject = Some(Box::new(self.subject()));
        plan
    }

    pub(crate) fn subject(&self) -> Subject {
        Subject {
            target: self.target(),
            uid: self.uid.clone(),
            resource_version: self.resource_version.clone(),
            lifecycle: self.lifecycle.clone(),
        }
    }
}

impl Subject {
    pub fn object(&self) -> Object<()> {
        let Target { api_version, kind, namespace, name } = self.target.clone();
        let (uid, resource_version) = (self.uid.clone(), self.resource_version.clone());
        Object { api_version, kind, namespace, name, uid, resource_version, data: () }
    }
}
