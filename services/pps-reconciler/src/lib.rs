//! Remembers where each pod of a StatefulSet-like workload ran, and steers its successor back there. It works
//! on OpenKruise's PersistentPodState resources and annotations.
//!
//! ```text
//! workload --generate--> PersistentPodState <--records-- Ready pods and their nodes
//!                          |            ^
//!               new pod <--pin          validate
//! ```
//!
//! Those four modules decide, as pure functions. `reconcile` and `admit` read what they need from `feeds`.

mod admit;
mod feeds;
mod generate;
mod objects;
mod pin;
mod reconcile;
mod records;
mod state;
#[cfg(test)]
mod testing;
mod validate;
mod whitelist;
mod workload;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use kubebus_runtime::{Host, Worker};
use kubebus_webhook::{Endpoint, serve_during};

use crate::admit::Admitter;
use crate::feeds::Feeds;

/// The PersistentPodState CRD, as YAML.
pub const CRD: &str = include_str!("../crd.yaml");

/// The flags of `kubebus pps-reconciler`.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "PersistentPodStates")]
#[group(id = "pps-reconciler")]
#[non_exhaustive]
pub struct Options {
    /// The namespace of the ConfigMap kruise-configuration [default: $POD_NAMESPACE, or kruise-system]
    #[arg(long, env = "KUBEBUS_KRUISE_NAMESPACE", value_name = "NAME")]
    pub kruise_namespace: Option<String>,
    /// The webhooks' certificate chain, in PEM; without one, pods are recorded but not pinned
    #[arg(long, env = "KUBEBUS_WEBHOOK_CERT", value_name = "FILE", requires = "webhook_key")]
    pub webhook_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, env = "KUBEBUS_WEBHOOK_KEY", value_name = "FILE", requires = "webhook_cert")]
    pub webhook_key: Option<PathBuf>,
    /// Where the webhooks listen, if there is a certificate
    #[arg(long, env = "KUBEBUS_WEBHOOK_ADDR", value_name = "ADDR", default_value = "0.0.0.0:9443")]
    pub webhook_addr: SocketAddr,
    /// Keep the label kubebus.io/persistent-pod-states on each namespace that has a PersistentPodState
    #[arg(long, env = "KUBEBUS_LABEL_NAMESPACES")]
    pub label_namespaces: bool,
}

/// Why a replica cannot run.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(#[from] Cause);

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error(transparent)]
    Webhook(#[from] kubebus_webhook::Error),
    #[error(transparent)]
    Worker(#[from] kubebus_runtime::Error),
}

/// Runs one replica until the host shuts down.
pub async fn run(host: Host, options: Options) -> Result<(), Error> {
    // A shadow must change nothing, and the webhook's changes would not go through the writer.
    let endpoint = if host.shadow { None } else { endpoint(&options).await? };
    let mut namespaces = options.kruise_namespace.into_iter().chain(std::env::var("POD_NAMESPACE"));
    let namespace = namespaces.find(|name| !name.is_empty());
    let mut worker = Worker::new("pps-reconciler", env!("CARGO_PKG_VERSION"));
    let namespace = namespace.as_deref().unwrap_or("kruise-system");
    let feeds = Arc::new(Feeds::declare(&mut worker, namespace, options.label_namespaces));

    let admitter = Admitter { feeds: feeds.clone(), worker: worker.handle() };
    let shutdown = host.shutdown.clone();
    let read = feeds.clone();
    let reconciling = async {
        tokio::select! {
            result = worker.run(host, move |cx| reconcile::reconcile(cx, &read)) => result,
            never = feeds.follow_whitelist() => match never {},
        }
    };
    Ok(serve_during(endpoint, admitter, &shutdown, reconciling).await.map_err(Cause::Worker)?)
}

async fn endpoint(options: &Options) -> Result<Option<Endpoint>, Cause> {
    let (Some(cert), Some(key)) = (&options.webhook_cert, &options.webhook_key) else {
        tracing::warn!(
            "no --webhook-cert: PersistentPodStates are kept up to date, but pods will not be pinned"
        );
        return Ok(None);
    };
    Ok(Some(Endpoint::open(cert, key, options.webhook_addr).await?))
}

/// For fuzzing: whether a text is a valid list of custom workloads.
#[doc(hidden)]
pub fn is_whitelist(text: &str) -> bool {
    whitelist::Whitelist::parse(text).is_ok()
}
