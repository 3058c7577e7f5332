//! What the watcher and the writer share, and no worker has: a Kubernetes client, discovery, the allow
//! list, and the check that a bus and a cluster belong together.

mod access;
mod allow;
mod api;
mod connect;
mod discovery;
mod failure;
mod identity;
mod kubeconfig;
mod renewal;

use std::path::PathBuf;

pub use allow::AllowList;
pub use api::{Answer, Api, Call, query, strip_managed_fields};
pub use discovery::{Found, Resource};
pub use failure::{Failure, Status};
pub use identity::Identity;

/// How to reach the cluster, and which of its kinds may reach the bus.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Kubernetes")]
#[group(id = "kubernetes")]
#[non_exhaustive]
pub struct Options {
    /// Kubeconfig file [default: $KUBECONFIG, else ~/.kube/config, else the pod's ServiceAccount]
    #[arg(long, env = "KUBEBUS_KUBECONFIG", value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Context in the kubeconfig [default: its current one]
    #[arg(long, env = "KUBEBUS_CONTEXT", value_name = "NAME")]
    pub context: Option<String>,
    /// Kinds that workers may use: Pod, Deployment.apps, *.apps or *. Only its own name allows Secret
    #[arg(long, env = "KUBEBUS_ALLOW_KINDS", default_value = "*", value_name = "KINDS")]
    pub allow_kinds: AllowList,
}

impl Options {
    /// Whether a flag or a variable chooses the cluster, so that it is not left to a default.
    pub fn names_a_cluster(&self) -> bool {
        let from_variable = std::env::var_os("KUBECONFIG").is_some_and(|paths| !paths.is_empty());
        from_variable || self.kubeconfig.is_some() || self.context.is_some()
    }
}

/// Why the watcher or the writer cannot run. A server that is down is no error: they wait for it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no usable kubeconfig.
    #[error("cannot use the kubeconfig: {0}; set KUBECONFIG or --kubeconfig to a valid file")]
    Kubeconfig(String),
    /// The writer is to impersonate workers, but its kubeconfig impersonates someone too.
    #[error(
        "--impersonate cannot be used with a kubeconfig that has `as`, `as-uid`, `as-groups` or `as-user-extra`, \
         because every worker would gain those rights; remove them from the kubeconfig"
    )]
    ImpersonatesTwice,
    /// The bus holds another cluster's data.
    #[error(
        "the bus {name:?} belongs to another Kubernetes cluster (its kube-system has uid {stored}, and this one's \
         {actual}); give this cluster its own --cluster name, or fix KUBECONFIG"
    )]
    OtherCluster {
        /// The value of `--cluster`.
        name: String,
        /// The identity on the bus.
        stored: String,
        /// The identity of the cluster in the kubeconfig.
        actual: String,
    },
    /// The bus's flags or its server will not do.
    #[error(transparent)]
    Bus(#[from] kubebus_bus::Error),
}
