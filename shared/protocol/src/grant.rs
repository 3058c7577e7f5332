//! The rights that a worker's code declares.

use serde::{Deserialize, Serialize};

/// The key, in a worker's member details, of the JSON of a list of [`Grant`]. It is also the question by which
/// an operator has the writer check a map from worker to such a list. The answer is a list of findings.
pub const GRANTS: &str = "grants";

/// What a worker may do to one kind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Grant {
    /// The API group; empty for the core group.
    pub group: String,
    /// The kind, as in a manifest.
    pub kind: String,
    /// As in an RBAC rule: `pods` or `pods/status`.
    pub resource: String,
    /// Empty for all namespaces.
    pub namespace: String,
    /// As in an RBAC rule.
    pub verbs: Vec<String>,
}
