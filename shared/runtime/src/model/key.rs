//! Keys: the units of work.

use std::{fmt, sync::Arc};

use kubebus_protocol::shard::shard_of;

/// What a worker reconciles, and how an object is looked up: `namespace/name`, or `name` for a
/// cluster-scoped object. A worker's keys may be any text.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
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

impl From<&str> for Key {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl From<String> for Key {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

impl AsRef<str> for Key {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
