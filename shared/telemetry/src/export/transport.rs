//! The connection to a collector, over HTTP or gRPC.

use std::{
    path::Path,
    sync::{Arc, LazyLock},
};

use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{
    Protocol, WithExportConfig, WithHttpConfig, WithTonicConfig,
    tonic_types::transport::{Certificate, ClientTlsConfig, Identity},
};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};

use super::settings::Settings;

pub(super) type Failure = Box<dyn std::error::Error + Send + Sync>;

/// gRPC's connections run here, so that they take no time from the thread that does the work.
static RUNTIME: LazyLock<std::io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).thread_name("otlp").enable_all().build());

#[derive(Debug)]
pub(super) struct Transport {
    settings: Settings,
    /// Why the last request over HTTP got no answer. The exporter says only "network error".
    pub cause: Arc<Mutex<Option<String>>>,
}

fn read(path: &Path) -> Result<Vec<u8>, Failure> {
    Ok(std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?)
}

impl Transport {
    pub fn new(settings: Settings) -> Self {
        Self { settings, cause: Arc::default() }
    }

    pub fn is_grpc(&self) -> bool {
        self.settings.is_grpc
    }

    /// Whether it uses certificates, which may be renewed.
    pub fn has_files(&self) -> bool {
        self.settings.authorities.is_some() || self.settings.identity.is_some()
    }

    pub fn in_runtime<T>(&self, build: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
        let _in_runtime = RUNTIME.as_ref().map_err(ToString::to_string)?.enter();
        build()
    }

    pub fn grpc<B: WithTonicConfig>(&self, builder: B) -> Result<B, Failure> {
        if !self.settings.may_use_tls {
            return Ok(builder);
        }
        let mut tls = match &self.settings.authorities {
            Some(path) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(path)?)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some([certificate, key]) = &self.settings.identity {
            tls = tls.identity(Identity::from_pem(read(certificate)?, read(key)?));
        }
        Ok(builder.with_tls_config(tls.timeout(self.settings.timeout)))
    }

    pub fn http<B: WithHttpConfig + WithExportConfig>(&self, builder: B) -> Result<B, Failure> {
        let mut client = reqwest::blocking::Client::builder().timeout(self.settings.timeout);
        if let Some(path) = &self.settings.authorities {
            client = client.tls_certs_only(reqwest::Certificate::from_pem_bundle(&read(path)?)?);
        }
        if let Some([certificate, key]) = &self.settings.identity {
            client =
                client.identity(reqwest::Identity::from_pem(&[read(certificate)?, read(key)?].join(&b'\n'))?);
        }
        // A blocking client cannot be built on a thread that runs async tasks.
        let client =
            std::thread::spawn(|| client.build()).join().map_err(|_| "cannot make an HTTP client")??;
        Ok(builder
            .with_protocol(Protocol::HttpBinary)
            .with_http_client(Client { client, cause: self.cause.clone() }))
    }
}

#[derive(Debug)]
struct Client {
    client: reqwest::blocking::Client,
    cause: Arc<Mutex<Option<String>>>,
}

#[async_trait::async_trait]
impl HttpClient for Client {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let answer = self.client.send_bytes(request).await;
        let causes = std::iter::successors(answer.as_ref().err().and_then(|error| error.source()), |error| {
            (*error).source()
        });
        *self.cause.lock() = causes.last().map(ToString::to_string);
        answer
    }
}
