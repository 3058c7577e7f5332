//! The flags of `kubebus subscribe`.

use std::time::Duration;

use kubebus_bus::duration_within;
use kubebus_protocol::{Name, Selector, fields};

/// A subscription's own flags.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Subscription")]
#[group(id = "subscription")]
#[non_exhaustive]
pub struct Options {
    /// The subscription's name, which the writer must serve like a worker's
    pub name: Name,
    /// A kind as kubectl takes it: po, pods, Pod, deployments.apps
    pub kind: String,
    /// Only this namespace [default: all]
    #[arg(short, long, env = "KUBEBUS_SUBSCRIBE_NAMESPACE", value_name = "NAME")]
    pub namespace: Option<Name>,
    /// Every namespace, even if one is given
    #[arg(short = 'A', long, env = "KUBEBUS_SUBSCRIBE_ALL_NAMESPACES")]
    pub all_namespaces: bool,
    /// Only objects whose labels match; one that stops matching counts as deleted
    #[arg(short = 'l', long, env = "KUBEBUS_SUBSCRIBE_SELECTOR", value_name = "SELECTOR")]
    pub selector: Option<Selector>,
    /// Log only changes of this field, such as status.phase, and keep only it in events; can be repeated
    #[arg(long, env = "KUBEBUS_SUBSCRIBE_FIELD", value_delimiter = ',', value_parser = fields::parse, value_name = "PATH")]
    pub field: Vec<String>,
    /// How long an event is kept
    #[arg(long, env = "KUBEBUS_SUBSCRIBE_RETAIN", default_value = "24h", value_parser = duration_within("1m"..="3650d"), value_name = "DURATION")]
    pub retain: Duration,
    /// The most that the log may store, in MiB; beyond it the oldest events go
    #[arg(long, env = "KUBEBUS_SUBSCRIBE_MAX_MIB", default_value_t = 256, value_parser = clap::value_parser!(u32).range(1..=1 << 20), value_name = "N")]
    pub max_mib: u32,
    #[command(flatten)]
    pub(crate) webhook: crate::webhook::Options,
}
