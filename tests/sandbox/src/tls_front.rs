//! TLS in front of a plain server.

use std::net::SocketAddr;
use std::sync::Arc;

use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::TlsAcceptor;

use crate::net::Port;
use crate::pki::tls_provider;
use crate::sandbox::Sandbox;

/// Ends TLS, with a certificate from [`Sandbox::ca_file`], and passes the bytes on to a loopback server.
pub struct TlsFront {
    port: Port,
    task: JoinHandle<()>,
}

impl Sandbox {
    /// Starts one. If it is `mutual`, a client must show a certificate of the sandbox.
    pub async fn tls_front(&self, server: SocketAddr, mutual: bool) -> TlsFront {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(self.ca_file()).unwrap()).unwrap();
        let provider = tls_provider();
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        let clients = if mutual { clients } else { clients.allow_unauthenticated() };
        let own = self.certificate("front");
        let chain = vec![CertificateDer::from_pem_file(own.cert).unwrap()];
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(clients.build().unwrap())
            .with_single_cert(chain, PrivateKeyDer::from_pem_file(own.key).unwrap())
            .unwrap();
        config.alpn_protocols = vec!["http/1.1".into(), "h2".into()];
        let acceptor = TlsAcceptor::from(Arc::new(config));
        let port = Port::reserve();
        let listener = TcpListener::bind(port.address()).await.expect("listen for TLS");
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let accepting = acceptor.accept(client);
                connections.spawn(async move {
                    tokio::io::copy_bidirectional(
                        &mut accepting.await?,
                        &mut TcpStream::connect(server).await?,
                    )
                    .await
                });
            }
        });
        TlsFront { port, task }
    }
}

impl TlsFront {
    /// Its `https://` URL.
    pub fn url(&self) -> String {
        format!("https://{}", self.port)
    }
}

impl Drop for TlsFront {
    fn drop(&mut self) {
        self.task.abort();
    }
}
