//! The kinds that the workload writes and the checker watches.

use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Node,
    Lease,
    Pod,
    ConfigMap,
    Cluster,
    MachineDeployment,
    MachinePool,
    PersistentPodState,
    StatefulSet,
}

impl Kind {
    pub const WATCHED: [Self; 8] = [
        Self::Node,
        Self::Lease,
        Self::Pod,
        Self::ConfigMap,
        Self::Cluster,
        Self::MachineDeployment,
        Self::MachinePool,
        Self::PersistentPodState,
    ];

    pub fn api_version(self) -> &'static str {
        match self {
            Self::Node | Self::Pod | Self::ConfigMap => "v1",
            Self::Lease => "coordination.k8s.io/v1",
            Self::Cluster | Self::MachineDeployment | Self::MachinePool => "cluster.x-k8s.io/v1beta2",
            Self::PersistentPodState => "apps.kruise.io/v1alpha1",
            Self::StatefulSet => "apps/v1",
        }
    }

    /// The path of its objects in the namespace `default`; for Nodes and Leases, of all. It needs no
    /// discovery, which fails while the API server is down.
    pub fn path(self) -> String {
        let root = if self.api_version() == "v1" { "api" } else { "apis" };
        let scope = if matches!(self, Self::Node | Self::Lease) { "" } else { "namespaces/default/" };
        format!("/{root}/{}/{scope}{}s", self.api_version(), format!("{self:?}").to_lowercase())
    }
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// A number, or the one that a text ends in; 0 if there is none.
pub(crate) fn number(value: &Value) -> u64 {
    let digits = || text(value).rsplit(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
    value.as_u64().or_else(digits).unwrap_or(0)
}
