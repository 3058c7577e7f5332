//! Knows whether every mirror pod tells the truth about its static pod.
//!
//! ```text
//! directory ── publish ──> bus ──> worker ─┬─ simulated node: create, replace and delete mirror pods
//!                                          └─ any other node: compare, and change nothing
//!                        check <── findings ──> Events, metrics
//! ```

mod annotation;
pub mod check;
mod compare;
mod decide;
mod finding;
mod manifest;
mod mirror;
mod path;
pub mod publish;
mod published;
mod reports;
#[cfg(test)]
mod samples;
mod worker;

pub use finding::{Finding, Kind};
pub use worker::{Options, run};

const NAME: &str = "hash-checker";

/// Reads a node's name from a flag. A kubelet lower-cases its own in the same way.
fn node_name(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_lowercase())
        .filter(|name| kubebus_runtime::protocol::names::is_object_name(name))
        .ok_or("a node's name has at most 253 letters, digits, dashes and dots")
}

/// For fuzzing: reads a static pod manifest, and gives its pod and its hash.
#[doc(hidden)]
pub fn read_manifest(bytes: &[u8]) -> Option<(serde_json::Value, String)> {
    manifest::Manifest::parse(bytes).ok().map(|manifest| (manifest.pod, manifest.hash))
}
