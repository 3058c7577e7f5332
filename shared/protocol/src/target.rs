//! Naming kinds and objects, as feeds and intents both do.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::names::{is_label, is_subdomain};

/// A feed or a kind that no cluster could serve.
#[derive(Debug, thiserror::Error)]
#[error("invalid {part} {value:?}: {problem}")]
pub struct Invalid {
    part: &'static str,
    value: String,
    problem: String,
}

impl Invalid {
    pub(crate) fn unless(valid: bool, part: &'static str, value: &str, problem: &str) -> Result<(), Self> {
        if valid {
            return Ok(());
        }
        Err(Self { part, value: value.chars().take(100).collect(), problem: problem.into() })
    }
}

/// Splits `apps/v1` into group and version. `v1` has the empty group.
pub fn split_api_version(api_version: &str) -> (&str, &str) {
    api_version.split_once('/').unwrap_or(("", api_version))
}

/// `Deployment.apps`, or `Pod` in the core group: how allow lists and messages spell a kind.
pub fn kind_name(group: &str, kind: &str) -> String {
    if group.is_empty() { kind.into() } else { format!("{kind}.{group}") }
}

pub(crate) fn validate_kind(group: &str, version: &str, kind: &str, namespace: &str) -> Result<(), Invalid> {
    let label = "expected lower-case letters, digits and inner hyphens";
    Invalid::unless(is_label(&kind.to_ascii_lowercase()), "kind", kind, "expected a kind such as Pod")?;
    Invalid::unless(group.is_empty() || is_subdomain(group), "API group", group, "expected a DNS name")?;
    Invalid::unless(version.is_empty() || is_label(version), "API version", version, label)?;
    Invalid::unless(namespace.is_empty() || is_label(namespace), "namespace", namespace, label)
}

/// One object, by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Target {
    /// `v1`, `apps/v1`.
    pub api_version: String,
    /// The kind, as in a manifest.
    pub kind: String,
    /// Empty for a cluster-scoped object.
    pub namespace: String,
    /// Empty only when creating with `generateName`.
    pub name: String,
}

impl Target {
    /// The object `name` of a kind. `namespace` is empty for a cluster-scoped kind.
    pub fn new(api_version: &str, kind: &str, namespace: &str, name: &str) -> Self {
        Self {
            api_version: api_version.into(),
            kind: kind.into(),
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    /// The object that a manifest describes.
    pub fn of(object: &Value) -> Self {
        let text = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        Self::new(text("/apiVersion"), text("/kind"), text("/metadata/namespace"), text("/metadata/name"))
    }

    /// The API group; empty for the core group.
    pub fn group(&self) -> &str {
        split_api_version(&self.api_version).0
    }

    /// The kind with its group, such as `Deployment.apps`.
    pub fn kind_name(&self) -> String {
        kind_name(self.group(), &self.kind)
    }

    /// Whether it is a Secret, whose values are never recorded or shown.
    pub fn is_secret(&self) -> bool {
        self.kind == "Secret" && self.group().is_empty()
    }

    /// Checks that each part is one segment of a URL's path, so that it names this object and no other.
    pub fn validate(&self) -> Result<(), Invalid> {
        let (group, version) = split_api_version(&self.api_version);
        Invalid::unless(
            !version.is_empty(),
            "apiVersion",
            &self.api_version,
            "expected v1 or group/version",
        )?;
        validate_kind(group, version, &self.kind, &self.namespace)?;
        let segment = !matches!(self.name.as_str(), "." | "..") && !self.name.contains(['/', '%']);
        Invalid::unless(segment, "name", &self.name, "a name is not . or .. and has no / or %")
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{} {}{slash}{}", self.kind, self.namespace, self.name)
    }
}
