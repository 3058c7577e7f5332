//! The writer's flags.

use std::time::Duration;

use kubebus_bus::duration_within;
use kubebus_protocol::Name;

use crate::guard::Limits;

/// The writer's own flags.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Writer")]
#[group(id = "writer")]
#[non_exhaustive]
pub struct Options {
    /// Act as the ServiceAccount kubebus-<worker> for each worker, so that RBAC decides what it may do
    #[arg(long, env = "KUBEBUS_IMPERSONATE")]
    pub impersonate: bool,
    /// The namespace of the workers' ServiceAccounts
    #[arg(long, env = "KUBEBUS_IMPERSONATE_NAMESPACE", default_value = "kubebus", value_name = "NAME")]
    pub impersonate_namespace: Name,
    /// Without --impersonate, workers to serve besides the built-in ones; a name may end in *
    #[arg(long, env = "KUBEBUS_ALLOW_WORKER", value_delimiter = ',', value_parser = pattern, value_name = "NAMES")]
    pub allow_worker: Vec<String>,
    /// API calls in flight, Leases aside
    #[arg(long, env = "KUBEBUS_WRITE_CONCURRENCY", default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..), value_name = "N")]
    pub write_concurrency: u16,
    /// API calls in flight that are reserved for Leases
    #[arg(long, env = "KUBEBUS_LEASE_CONCURRENCY", default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..), value_name = "N")]
    pub lease_concurrency: u16,
    /// How long audit records are kept; it applies when the audit stream is created
    #[arg(long, env = "KUBEBUS_AUDIT_AGE", default_value = "24h", value_parser = duration_within("1s"..="3650d"), value_name = "DURATION")]
    pub audit_age: Duration,
    #[command(flatten)]
    pub(crate) guards: Limits,
}

fn pattern(text: &str) -> Result<String, String> {
    let sample = text.strip_suffix('*').map_or(text.into(), |prefix| format!("{prefix}x"));
    sample
        .parse::<Name>()
        .map(|_| text.into())
        .map_err(|_| "expected a worker's name, perhaps ending in *".into())
}
