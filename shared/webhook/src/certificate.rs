//! The webhooks' certificate, which follows its files.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::AsyncReadExt;
use tokio_rustls::TlsAcceptor;

/// Far more than any chain of certificates.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Why a certificate and its key cannot be served.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file cannot be read.
    #[error("cannot read {0}: {1}")]
    Read(PathBuf, #[source] std::io::Error),
    /// A file lacks the certificate or the key.
    #[error("{0} holds no PEM {1}: {2}")]
    Parse(PathBuf, &'static str, #[source] pem::Error),
    /// The two do not belong together, or are of an unsupported kind.
    #[error("cannot serve the certificate {0} with the key {1}: {2}")]
    Use(PathBuf, PathBuf, #[source] rustls::Error),
}

/// A certificate chain and its private key. Their files are read again for each new connection.
pub struct Certificate {
    cert: PathBuf,
    key: PathBuf,
    /// The contents of the two files that `acceptor` was made from.
    loaded: [Vec<u8>; 2],
    acceptor: TlsAcceptor,
    /// The last failure that was logged, so that it is logged once.
    failure: Option<String>,
}

impl Certificate {
    /// Reads the two PEM files.
    pub async fn load(cert: &Path, key: &Path) -> Result<Self, Error> {
        let loaded = [read(cert).await?, read(key).await?];
        let acceptor = acceptor(cert, key, &loaded)?;
        Ok(Self { cert: cert.into(), key: key.into(), loaded, acceptor, failure: None })
    }

    /// The acceptor for the files as they are now, or for the last good pair: a rotation writes two files.
    pub(crate) async fn current(&mut self) -> TlsAcceptor {
        let failure = self.reload().await.err().map(|error| error.to_string());
        if let Some(error) = failure.as_ref().filter(|_| failure != self.failure) {
            tracing::warn!(%error, "keeping the last good webhook certificate");
        }
        self.failure = failure;
        self.acceptor.clone()
    }

    async fn reload(&mut self) -> Result<(), Error> {
        let contents = [read(&self.cert).await?, read(&self.key).await?];
        if contents != self.loaded {
            self.acceptor = acceptor(&self.cert, &self.key, &contents)?;
            self.loaded = contents;
            tracing::info!(path = %self.cert.display(), "loaded a new webhook certificate");
        }
        Ok(())
    }
}

async fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let mut contents = Vec::new();
    let read =
        async { tokio::fs::File::open(path).await?.take(MAX_FILE_BYTES).read_to_end(&mut contents).await };
    read.await.map_err(|cause| Error::Read(path.into(), cause))?;
    Ok(contents)
}

fn acceptor(cert: &Path, key: &Path, [cert_pem, key_pem]: &[Vec<u8>; 2]) -> Result<TlsAcceptor, Error> {
    let chain = CertificateDer::pem_slice_iter(cert_pem)
        .collect::<Result<Vec<_>, _>>()
        .and_then(|chain| if chain.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(chain) })
        .map_err(|cause| Error::Parse(cert.into(), "certificate", cause))?;
    let private = PrivateKeyDer::from_pem_slice(key_pem)
        .map_err(|cause| Error::Parse(key.into(), "private key", cause))?;
    #[allow(deprecated, reason = "ring is the provider that the rest of the binary links")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, private))
        .map_err(|cause| Error::Use(cert.into(), key.into(), cause))?;
    Ok(Arc::new(config).into())
}
