//! Keys: the units of work.

use std::sync::Arc;

use derive_more::{AsRef, Debug, Display, From};
use kubebus_protocol::shard::shard_of;

/// What a worker reconciles, and how an object is looked up: `namespace/name`, or `name` for a
/// cluster-scoped object. A worker's keys may be any text.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, AsRef, Debug, Display, From)]
#[as_ref(str)]
#[debug("{_0:?}")]
#[from(&str, String)]
pub struct Key(Arc<str>);

impl Key {
    /// The key of an object. `namespace` is empty for a cluster-scoped one.
    pub fn new(namespace: &str, name: &str) -> Self {
        if namespace.is_empty() { name.into() } else { format!("{namespace}/{name}").into() }
    }

    /// What stands before the first `/`; empty if there is none.
    pub fn namespace(&self) -> &str {
        self.0.split_once('/').map_or("", |(namespace, _)| namespace)
    }

    /// What stands after the first `/`; the whole key if there is none.
    pub fn name(&self) -> &str {
        self.0.split_once('/').map_or(&self.0, |(_, name)| name)
    }

    /// The key as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn shard(&self) -> usize {
        shard_of(&self.0)
    }
}
