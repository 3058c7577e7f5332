//! Serving a worker's webhooks while it runs.

use std::{net::SocketAddr, path::PathBuf};

use kubebus_bus::Host;
use kubebus_webhook::{Endpoint, serve_during};

use super::{Failure, worker::Worker};
use crate::pass::Reconcile;

/// The flags for a worker's webhooks.
#[derive(Clone, clap::Args)]
#[group(skip)]
#[non_exhaustive]
pub struct Webhooks {
    /// The webhooks' certificate chain, in PEM; without one, they are not served
    #[arg(long, env = "KUBEBUS_WEBHOOK_CERT", value_name = "FILE", requires = "webhook_key")]
    pub webhook_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, env = "KUBEBUS_WEBHOOK_KEY", value_name = "FILE", requires = "webhook_cert")]
    pub webhook_key: Option<PathBuf>,
    /// Where the webhooks listen, if there is a certificate
    #[arg(long, env = "KUBEBUS_WEBHOOK_ADDR", value_name = "ADDR", default_value = "0.0.0.0:9443")]
    pub webhook_addr: SocketAddr,
}

impl Webhooks {
    /// Runs one replica and its webhooks until the host shuts down.
    pub(crate) async fn serve(
        &self,
        host: Host,
        mut worker: Worker,
        reconciler: impl Reconcile,
    ) -> Result<(), Failure> {
        let hooks = std::mem::take(&mut worker.hooks);
        let endpoint = match self.webhook_cert.as_ref().zip(self.webhook_key.as_ref()) {
            // A webhook's changes would not go through the writer, and a shadow must change nothing.
            _ if hooks.is_empty() || host.shadow => None,
            Some((cert, key)) => Some(Endpoint::open(cert, key, self.webhook_addr).await?),
            None => {
                tracing::warn!("no --webhook-cert, so the webhooks are not served");
                None
            }
        };
        let shutdown = host.shutdown.clone();
        Ok(serve_during(endpoint, hooks, &shutdown, worker.run_with(host, reconciler)).await?)
    }
}
