//! The rig on which the chart runs.

use std::sync::Arc;

use axum::{Router, body::Bytes};
use kubebus_bus::Bus;
use kubebus_sandbox::{Launch, Port, Sandbox, Service, eventually_eq};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::install::Installed;
use super::release::{Nats, Release, connect, source, text};

/// The chart, installed by Helm and running, with two Ready nodes and what `objects.yaml` holds.
pub struct Installation {
    pub release: Release,
    pub nats: Nats,
    pub services: Vec<Service>,
    /// Everything that the services exported over OTLP.
    pub telemetry: Arc<Mutex<Vec<u8>>>,
    _collector: AbortOnDropHandle<std::io::Result<()>>,
    pub console: Port,
    _webhook: Port,
    pub sandbox: Sandbox,
}

impl Installation {
    pub async fn start() -> Self {
        let installed = Installed::start().await;
        installed.route_webhooks().await;
        let Installed { release, webhook, sandbox } = installed;

        let telemetry = Arc::<Mutex<Vec<u8>>>::default();
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let received = telemetry.clone();
        let collect = Router::new().fallback(async move |body: Bytes| received.lock().extend(body));
        let collector = AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, collect).into_future()));

        let nats = release.start_nats(&sandbox).await;
        let console = Port::reserve();
        let mut services = Vec::new();
        for workload in release.all(&["Deployment", "DaemonSet"]) {
            let component = text(&workload["metadata"]["labels"]["app.kubernetes.io/component"]);
            let launch = (release.launch(&sandbox, component, &nats.url).await)
                .env("KUBEBUS_WEBHOOK_ADDR", webhook.to_string())
                .env("KUBEBUS_CONSOLE_ADDR", console.to_string())
                .env("KUBEBUS_LOG", "info,kubebus=debug")
                .env("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint);
            services.push(launch.spawn());
        }
        for service in &services {
            service.ready().await;
        }

        let api = sandbox.api();
        api.create_nodes("node", 2).await;
        api.apply_yaml(&std::fs::read_to_string(source("tests/e2e/deploy/objects.yaml")).unwrap()).await;
        eventually_eq("Ready nodes", 2, async || api.ready_nodes().await).await;
        Self {
            release,
            nats,
            services,
            telemetry,
            _collector: collector,
            console,
            _webhook: webhook,
            sandbox,
        }
    }

    /// Prepares `kubebus ARGS` with the NATS user of `user`, and no Kubernetes credentials.
    pub fn kubebus(&self, user: &str, args: &[&str]) -> Launch {
        let login = self.release.login(&self.sandbox, user, &self.nats.url);
        let args = args.iter().copied().chain(login.iter().map(String::as_str));
        self.sandbox.kubebus(args).kubeconfig(self.sandbox.dir().join("no-kubeconfig"))
    }

    pub async fn bus(&self, user: &str, identity: &str) -> Bus {
        connect(&self.release.login(&self.sandbox, user, &self.nats.url), identity).await
    }
}
