//! Static pod directories on the bus: the stored formats, and both ends.
//!
//! ```text
//! <scope>.<publisher>.file.<slot>   a File, written when it changes
//! <scope>.<publisher>.index         the Index, written last and then refreshed
//! ```

pub(crate) mod catalog;
pub(crate) mod directory;
pub(crate) mod follow;
mod mount;
pub(crate) mod store;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, time::Duration};

use derive_more::Display;
use jiff::Timestamp;
use kubebus_runtime::{
    Selector,
    protocol::names::{sha256_hex, token},
};
use serde::{Deserialize, Serialize};

use crate::manifest::Manifest;

/// The identity of publishers on the bus, and so the name of their bucket.
pub(crate) const IDENTITY: &str = "manifests";
pub(crate) const REFRESH: Duration = Duration::from_secs(3);
/// An index counts for this long after a refresh, which outlasts a NATS election.
const FRESH: Duration = Duration::from_secs(15);
/// The bus forgets a record this long after it was written.
const EXPIRY: Duration = Duration::from_secs(3600);

/// The nodes that a directory is published for. Where two scopes name the same pod, the greater wins.
/// Its text is stored in an annotation of each mirror pod that is made.
#[derive(Clone, Debug, Deserialize, Display, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Scope {
    /// A label selector in its canonical spelling.
    #[display("selector:{_0}")]
    Selector(String),
    #[display("node:{_0}")]
    Node(String),
}

impl Scope {
    /// The first two tokens of the scope's keys. NATS permissions can confine a publisher to them.
    fn key(&self) -> String {
        match self {
            Self::Selector(selector) => format!("selector.{}", short_hash(selector.as_bytes())),
            Self::Node(node) => format!("node.{}", token(node)),
        }
    }

    fn selector(&self) -> Option<Selector> {
        if let Self::Selector(selector) = self { selector.parse().ok() } else { None }
    }
}

/// A whole directory.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Index {
    pub scope: Scope,
    /// `host:path`.
    pub origin: String,
    pub listing: Listing,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Listing {
    /// The slot and the digest of each file, in the kubelet's order.
    Files(Vec<(String, String)>),
    Unreadable(String),
    Stopped,
}

/// What is known of one file.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct File {
    pub name: String,
    /// Covers all but `seen`, so two publishers of equal files agree on it.
    pub digest: String,
    /// When the publisher first read this manifest.
    pub seen: Timestamp,
    /// Beside a problem, this is the last good manifest, which stands for a while.
    pub manifest: Option<Manifest>,
    pub problem: Option<Problem>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Problem {
    /// The kubelet cannot load the file.
    Broken(String),
    /// The publisher cannot read the file. The kubelet may.
    Unreadable(String),
    /// The file holds this pod, which is too large for the bus.
    Oversized(String),
}

impl File {
    pub fn new(name: String, seen: Timestamp, manifest: Option<Manifest>, problem: Option<Problem>) -> Self {
        let digest = short_hash(&serde_json::to_vec(&(&name, &manifest, &problem)).unwrap_or_default());
        Self { name, digest, seen, manifest, problem }
    }
}

/// A directory's files by their raw names, which is the kubelet's order.
pub(crate) type Files = BTreeMap<Vec<u8>, std::sync::Arc<File>>;

fn short_hash(bytes: &[u8]) -> String {
    sha256_hex(bytes).chars().take(24).collect()
}
