//! The credentials and routes by which services reach the API server and NATS.

mod kubeconfigs;
mod nats_logins;
mod nats_setups;
mod tunnel;

use kubebus_sandbox::{Launch, Sandbox, Service, eventually, is_ready, simulated_node};

use crate::harness::{Group, Suite};

/// Each scenario has a `--cluster` or a NATS of its own, and shares only the API server.
pub fn register(suite: &mut Suite) {
    let group = Group::new(async || crate::sandbox().start().await, |sb| sb);
    suite.group(nats_logins::add(nats_setups::add(kubeconfigs::add(group))));
}

/// The watcher, the writer and a lease-renewer for the one node `name`.
pub fn pipeline(sb: &Sandbox, name: &str) -> Launch {
    let flags = ["up", "--only=lease-renewer", "--cluster", name, "--manage-single-node", name];
    sb.kubebus(flags).env("KUBEBUS_MEMBER_TIMEOUT", "10s").name(name)
}

/// Shows that a [`pipeline`] reads and writes.
pub async fn works(sb: &Sandbox, pipeline: &Service) {
    pipeline.ready().await;
    let name = pipeline.name();
    sb.api().create(simulated_node(name)).await;
    eventually(&format!("{name} to be Ready"), async || {
        sb.api().get("v1", "Node", name).await.filter(is_ready)
    })
    .await;
}
