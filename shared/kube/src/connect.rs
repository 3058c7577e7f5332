//! From a kubeconfig to a client, whose connections can be given up all at once.

use std::sync::Arc;

use hyper_util::{
    client::legacy::{Builder, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt},
    config::{KubeConfigOptions, Kubeconfig},
};
use parking_lot::Mutex;

use crate::Options;

/// Makes a client's later calls use new connections.
pub(crate) type Reconnect = Arc<dyn Fn() + Send + Sync>;

pub(crate) async fn load(options: &Options) -> Result<Config, Box<dyn std::error::Error>> {
    let choice = KubeConfigOptions { context: options.context.clone(), ..Default::default() };
    Ok(match &options.kubeconfig {
        Some(path) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &choice).await?,
        // A broken KUBECONFIG must not fall back to the pod's ServiceAccount, which may be another cluster's.
        None if options.names_a_cluster() => Config::from_kubeconfig(&choice).await?,
        None => Config::infer().await?,
    })
}

pub(crate) fn client(mut config: Config) -> Result<(Client, Reconnect), kube::Error> {
    if config.proxy_url.is_some() {
        config.default_retry = false;
        return Ok((Client::try_from(config)?, Arc::new(|| {})));
    }
    // kube's own connector leaves Nagle's algorithm on, which delays a connection's first write by 40 ms.
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let connector = config.rustls_https_connector_with_connector(tcp)?;
    let new_pool = move || {
        Builder::new(TokioExecutor::new()).pool_timer(TokioTimer::new()).build::<_, Body>(connector.clone())
    };
    let pool = Arc::new(Mutex::new(new_pool()));
    let current = pool.clone();
    let service = tower::ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(tower::BoxError::from)
        .service_fn(move |request| current.lock().request(request));
    Ok((Client::new(service, config.default_namespace), Arc::new(move || *pool.lock() = new_pool())))
}
