//! Serving webhooks for as long as a worker runs.

use std::{net::SocketAddr, path::Path};

use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::{Admission, Certificate, CertificateError, serve};

/// Why webhooks cannot be served.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The certificate or its key will not do.
    #[error(transparent)]
    Certificate(#[from] CertificateError),
    /// The address cannot be had.
    #[error("cannot listen on --webhook-addr {0}: {1}")]
    Listen(SocketAddr, #[source] std::io::Error),
}

/// An open port, and the certificate to show on it.
pub struct Endpoint(TcpListener, Certificate);

impl Endpoint {
    /// Loads the two PEM files, and listens.
    pub async fn open(cert: &Path, key: &Path, address: SocketAddr) -> Result<Self, Error> {
        let certificate = Certificate::load(cert, key).await?;
        let listener =
            kubebus_telemetry::listen(address).await.map_err(|error| Error::Listen(address, error))?;
        tracing::info!(%address, "serving the admission webhooks");
        Ok(Self(listener, certificate))
    }
}

/// Runs `work`, and answers on the endpoint, if there is one, until that ends or `shutdown` comes.
pub async fn serve_during<T>(
    endpoint: Option<Endpoint>,
    admission: impl Admission,
    shutdown: &CancellationToken,
    work: impl Future<Output = T>,
) -> T {
    let stop = shutdown.child_token();
    let serving = async {
        if let Some(Endpoint(listener, certificate)) = endpoint {
            serve(listener, certificate, admission, stop.clone()).await;
        }
    };
    let working = async {
        let _stop_serving = stop.clone().drop_guard();
        work.await
    };
    tokio::join!(serving, working).1
}
