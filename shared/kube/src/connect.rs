//! From settings to a client, whose connections can be given up all at once.

use std::sync::Arc;

use http::Uri;
use hyper::rt::{Read, Write};
use hyper_util::{
    client::{
        legacy::{
            Builder,
            connect::{
                Connection, HttpConnector,
                proxy::{SocksV5, Tunnel},
            },
        },
        proxy::matcher::Intercept,
    },
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt},
};
use parking_lot::Mutex;
use tower::{BoxError, Service};
use tower_http::decompression::DecompressionLayer;

use crate::kubeconfig::Settings;

/// A client with one set of credentials.
#[derive(Clone)]
pub(crate) struct Link {
    pub client: Client,
    /// Makes later calls use new connections.
    pub reconnect: Arc<dyn Fn() + Send + Sync>,
    /// The [`Settings::credentials`] that it was made from.
    pub credentials: u64,
}

impl Link {
    /// It blocks while a credential plugin runs.
    pub fn new(settings: &Settings) -> Result<Self, BoxError> {
        // kube's own connector leaves Nagle's algorithm on, which delays a connection's first write by 40 ms.
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let Some(proxy) = &settings.proxy else { return Self::over(tcp, settings) };
        if matches!(proxy.uri().scheme_str(), Some("http" | "https")) {
            return Self::over(tunnel(proxy, with_tls(tcp, &settings.config)?), settings);
        }
        let (host, port) = (proxy.uri().host().unwrap_or_default(), proxy.uri().port_u16().unwrap_or(1080));
        let mut socks = SocksV5::new(format!("socks5://{host}:{port}").parse()?, tcp);
        if let Some((user, password)) = proxy.raw_auth() {
            socks = socks.with_auth(user.into(), password.into());
        }
        Self::over(socks, settings)
    }

    fn over<C>(connector: C, settings: &Settings) -> Result<Self, BoxError>
    where
        C: Service<Uri> + Clone + Send + Sync + 'static,
        C::Response: Connection + Read + Write + Send + Unpin + 'static,
        C::Future: Send + 'static,
        C::Error: Into<BoxError>,
    {
        // Taken first, so that a file which changes meanwhile is read again.
        let credentials = settings.credentials();
        let config = &settings.config;
        let connector = with_tls(connector, config)?;
        let new_pool = move || {
            Builder::new(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .build::<_, Body>(connector.clone())
        };
        let pool = Arc::new(Mutex::new(new_pool()));
        let current = pool.clone();
        let service = tower::ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .layer(DecompressionLayer::new().no_br().no_deflate().no_zstd().gzip(!config.disable_compression))
            .option_layer(config.auth_layer()?)
            .layer(config.extra_headers_layer()?)
            .map_err(BoxError::from)
            .service_fn(move |request| current.lock().request(request));
        Ok(Self {
            client: Client::new(service, &config.default_namespace),
            reconnect: Arc::new(move || *pool.lock() = new_pool()),
            credentials,
        })
    }
}

fn tunnel<C>(proxy: &Intercept, connector: C) -> Tunnel<C> {
    let tunnel = Tunnel::new(proxy.uri().clone(), connector);
    match proxy.basic_auth() {
        Some(login) => tunnel.with_auth(login.clone()),
        None => tunnel,
    }
}

/// Adds TLS to the connections whose URL asks for it.
fn with_tls<C>(connector: C, config: &Config) -> Result<hyper_rustls::HttpsConnector<C>, BoxError> {
    config.rustls_https_connector_with_connector(connector).map_err(|error| {
        // kube blames the key.
        if format!("{error:?}").contains("UnsupportedCertVersion") {
            "the client certificate is X.509 version 1, which kubebus cannot use; have it issued again as version 3, \
             with any extension, such as extendedKeyUsage=clientAuth"
                .into()
        } else {
            error.into()
        }
    })
}
