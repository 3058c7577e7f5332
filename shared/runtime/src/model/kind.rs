//! Types that know which kind they are.

use std::marker::PhantomData;

use educe::Educe;
use kubebus_protocol::Feed;
use serde::Deserialize;

/// A type that declares its own feed.
///
/// With the feature `kube`, every type of k8s-openapi and of `#[derive(CustomResource)]` is one. A narrow struct
/// becomes one like this:
///
/// ```
/// use kubebus_runtime::{Feed, Kind, Metadata};
///
/// #[derive(serde::Deserialize, PartialEq)]
/// struct Job {
///     metadata: Metadata,
/// }
///
/// impl Kind for Job {
///     fn feed() -> Feed {
///         Feed::new("batch/v1", "Job")
///     }
/// }
/// ```
pub trait Kind {
    /// Every object of the kind.
    fn feed() -> Feed;

    /// The kind's name in RBAC rules. The default is the regular English plural.
    fn plural() -> String {
        regular_plural(&Self::feed().kind)
    }
}

#[cfg(feature = "kube")]
impl<K: kube_core::Resource<DynamicType = ()>> Kind for K {
    fn feed() -> Feed {
        Feed::new(&K::api_version(&()), &K::kind(&()))
    }

    fn plural() -> String {
        <K as kube_core::Resource>::plural(&()).into()
    }
}

/// Follows objects of the kind `K` only to learn that they changed. Nothing but their metadata reaches the bus,
/// and every change to one runs the keys that read it. Use the object's `resource_version`.
#[derive(Educe, Deserialize)]
#[educe(Clone(bound(false)))]
#[serde(bound = "")]
pub struct Version<K> {
    metadata: Versioned,
    #[serde(skip)]
    kind: PhantomData<fn() -> K>,
}

#[derive(Clone, Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
struct Versioned {
    #[serde(default)]
    resource_version: String,
}

impl<K> PartialEq for Version<K> {
    fn eq(&self, other: &Self) -> bool {
        self.metadata == other.metadata
    }
}

impl<K: Kind> Kind for Version<K> {
    fn feed() -> Feed {
        K::feed().metadata_only()
    }

    fn plural() -> String {
        K::plural()
    }
}

pub(crate) fn regular_plural(kind: &str) -> String {
    let name = kind.to_ascii_lowercase();
    match name.strip_suffix('y') {
        _ if name == "endpoints" => name,
        Some(stem) if !stem.ends_with(['a', 'e', 'i', 'o', 'u']) => format!("{stem}ies"),
        _ if ["s", "x", "z", "ch", "sh"].iter().any(|end| name.ends_with(end)) => name + "es",
        _ => name + "s",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_plurals_of_built_in_kinds_are_regular() {
        let plurals = ["Pod", "Ingress", "NetworkPolicy", "Gateway", "Endpoints"].map(regular_plural);
        assert_eq!(plurals, ["pods", "ingresses", "networkpolicies", "gateways", "endpoints"]);
    }
}
