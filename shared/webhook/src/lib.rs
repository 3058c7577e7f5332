//! An HTTPS server for a mutating and a validating admission webhook.
//!
//! Implement [`Admission`], open an [`Endpoint`], and call [`serve_during`].

mod certificate;
mod endpoint;
mod review;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::certificate::{Certificate, Error as CertificateError};
pub use self::endpoint::{Endpoint, Error, serve_during};
pub use self::review::{Admission, Refusal, Request};

const MAX_CONNECTIONS: usize = 512;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the 90 s for which the API server keeps an idle connection, so that it closes first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

/// Answers until `stop`, then finishes the requests in flight. A panic closes only its own connection.
pub async fn serve(
    listener: TcpListener,
    mut certificate: Certificate,
    admission: impl Admission,
    stop: CancellationToken,
) {
    let router = review::router(admission);
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let connections = TaskTracker::new();
    let accept = || async { (room.clone().acquire_owned().await, listener.accept().await) };
    while let Some((permit, accepted)) = stop.run_until_cancelled(accept()).await {
        match accepted {
            Ok((stream, peer)) => {
                let served = connection(stream, certificate.current().await, router.clone(), stop.clone());
                connections.spawn(async move {
                    if let Err(error) = served.await {
                        tracing::debug!(%peer, %error, "a webhook connection failed");
                    }
                    drop(permit);
                });
            }
            Err(error) => {
                // Out of file descriptors, most likely: trying again at once would spin.
                tracing::warn!(%error, "cannot accept a webhook connection");
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        }
    }
    drop(listener);
    connections.close();
    if timeout(DRAIN_TIMEOUT, connections.wait()).await.is_err() {
        tracing::warn!("stopping with webhook requests unanswered");
    }
}

async fn connection(
    stream: TcpStream,
    acceptor: TlsAcceptor,
    router: Router,
    stop: CancellationToken,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    stream.set_nodelay(true)?;
    let stream = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await??;
    let mut served = std::pin::pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router))
    );
    if let Some(result) = stop.run_until_cancelled(served.as_mut()).await {
        return Ok(result?);
    }
    served.as_mut().graceful_shutdown();
    Ok(served.await?)
}
