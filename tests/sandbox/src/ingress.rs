//! An ingress that has lost its backend.

use std::net::SocketAddr;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio_rustls::TlsAcceptor;

use crate::pki::tls_provider;
use crate::{Port, Sandbox};

const ANSWER: &[u8] =
    b"HTTP/1.1 404 Not Found\r\nContent-Length: 18\r\nConnection: close\r\n\r\n404 page not found";

/// Answers every call with a plain 404, over TLS that the sandbox's kubeconfigs trust, until it is dropped.
pub struct EmptyIngress {
    port: Port,
    task: JoinHandle<()>,
}

impl EmptyIngress {
    /// Starts one. [`Proxy::divert`](crate::Proxy::divert) sends clients to it.
    pub async fn start(sandbox: &Sandbox) -> Self {
        let files = sandbox.certificate("ingress");
        let chain = vec![CertificateDer::from_pem_file(files.cert).expect("read a certificate")];
        let key = PrivateKeyDer::from_pem_file(files.key).expect("read a key");
        let builder =
            ServerConfig::builder_with_provider(tls_provider()).with_safe_default_protocol_versions();
        let config = builder.expect("choose TLS versions").with_no_client_auth().with_single_cert(chain, key);
        let acceptor = TlsAcceptor::from(Arc::new(config.expect("configure TLS")));
        let port = Port::reserve();
        let listener = TcpListener::bind(port.address()).await.expect("listen for the ingress");
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(answer(acceptor.clone(), client));
            }
        });
        Self { port, task }
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }
}

async fn answer(acceptor: TlsAcceptor, client: TcpStream) -> std::io::Result<()> {
    let mut client = acceptor.accept(client).await?;
    client.read_u8().await?;
    client.write_all(ANSWER).await?;
    client.shutdown().await?;
    // Closing with the request unread would reset the connection, and lose the answer.
    tokio::io::copy(&mut client, &mut tokio::io::sink()).await.map(drop)
}

impl Drop for EmptyIngress {
    fn drop(&mut self) {
        self.task.abort();
    }
}
