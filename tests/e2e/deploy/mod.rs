//! The Helm chart and the Compose file.

mod confinement;
mod release;
mod rendering;
mod scenario;
mod shared_nats;

use std::sync::Arc;

use axum::{Router, body::Bytes};
use http::Method;
use kubebus_bus::Bus;
use kubebus_sandbox::{Launch, Port, Sandbox, Service};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use self::release::{NAMESPACE, Nats, Release, connect, helm, source, template, text};

/// The chart, installed by Helm and running.
struct Installation {
    release: Release,
    nats: Nats,
    services: Vec<Service>,
    /// Everything that the services exported over OTLP.
    telemetry: Arc<Mutex<Vec<u8>>>,
    _collector: AbortOnDropHandle<std::io::Result<()>>,
    _webhook: Port,
    sandbox: Sandbox,
}

#[tokio::test(flavor = "multi_thread")]
async fn the_installed_chart_grants_what_each_service_needs_and_confines_it() {
    let installation = Box::pin(Installation::start()).await;
    Box::pin(scenario::run(&installation)).await;
    Box::pin(confinement::run(&installation)).await;
}

impl Installation {
    async fn start() -> Self {
        let sandbox = crate::sandbox().audit_log().start().await;
        sandbox.api().create_namespace(NAMESPACE).await;
        sandbox.api().create_namespace("shop").await;
        let release = install(&sandbox).await;
        let webhook = Port::reserve();
        route_webhooks(&sandbox, &release, &webhook).await;
        the_charts_pods_are_admitted_while_its_webhook_is_down(&sandbox, &release).await;

        let telemetry = Arc::<Mutex<Vec<u8>>>::default();
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (endpoint, received) = (format!("http://{}", listener.local_addr().unwrap()), telemetry.clone());
        let collect = Router::new().fallback(async move |body: Bytes| received.lock().extend(body));
        let collector = AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, collect).into_future()));

        let (nats, mut services) = (release.start_nats(&sandbox).await, Vec::new());
        for workload in release.all(&["Deployment", "DaemonSet"]) {
            let component = text(&workload["metadata"]["labels"]["app.kubernetes.io/component"]);
            let launch = (release.launch(&sandbox, component, &nats.url).await)
                .env("KUBEBUS_WEBHOOK_ADDR", webhook.to_string())
                .env("KUBEBUS_LOG", "info,kubebus=debug")
                .env("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint);
            services.push(launch.spawn());
        }
        for service in &services {
            service.ready().await;
        }
        let probe = ["probe", "--http-addr", &services[0].http_address().to_string()];
        kubebus_sandbox::eventually("a probe", async || {
            sandbox.kubebus(probe).output().await.code == Some(0)
        })
        .await;
        Self { release, nats, services, telemetry, _collector: collector, _webhook: webhook, sandbox }
    }

    /// Prepares `kubebus ARGS` with the NATS user of `user`, and no Kubernetes credentials.
    fn kubebus(&self, user: &str, args: &[&str]) -> Launch {
        let login = self.release.login(&self.sandbox, user, &self.nats.url);
        let args = args.iter().copied().chain(login.iter().map(String::as_str));
        self.sandbox.kubebus(args).kubeconfig(self.sandbox.dir().join("no-kubeconfig"))
    }

    async fn bus(&self, user: &str, identity: &str) -> Bus {
        connect(&self.release.login(&self.sandbox, user, &self.nats.url), identity).await
    }
}

/// Installs and upgrades with Helm. The hook's Job is run here, as Helm would wait for a kubelet to run it.
async fn install(sandbox: &Sandbox) -> Release {
    let (chart, values) = (source("deploy"), format!("--values={}", source("tests/e2e/deploy/values.yaml")));
    let hooks = Release::render(sandbox, &["--show-only=templates/crds.yaml"]).await;
    for object in &hooks.objects {
        sandbox.api().create(object.clone()).await;
    }
    hooks.launch(sandbox, "crds", &sandbox.nats_url()).await.output().await.success();

    let apply = async |verb| {
        helm(sandbox, &[verb, "kubebus", &chart, &values, "--no-hooks"]).await.success();
        Release::new(&helm(sandbox, &["get", "manifest", "kubebus"]).await.success())
    };
    let (first, second) = (apply("install").await, apply("upgrade").await);
    assert!(first.objects == second.objects, "an upgrade changed a password or a certificate");

    let scaled =
        template(sandbox, &["--no-hooks", "--set=defaults.autoscaling.enabled=true"]).await.success();
    let file = format!("--filename={}", sandbox.write_file("scaled.yaml", &scaled).display());
    let dry_run =
        ["apply", "--server-side", "--force-conflicts", "--dry-run=server", "--validate=strict", &file];
    assert!(sandbox.kubectl(dry_run).await.success().contains("horizontalpodautoscaler"));
    second
}

/// Leads the webhooks' Service to a local port. The API server still checks the chart's certificate.
async fn route_webhooks(sandbox: &Sandbox, release: &Release, port: &Port) {
    let (api, name) = (sandbox.api(), "kubebus-pps-reconciler");
    api.delete("v1", "Service", &format!("{NAMESPACE}/{name}")).await;
    let (metadata, spec) = (
        json!({"namespace": NAMESPACE, "name": name}),
        json!({"type": "ExternalName", "externalName": "localhost"}),
    );
    api.create(json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})).await;
    for configuration in release.all(&["MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"]) {
        let mut hook = configuration["webhooks"][0].clone();
        hook["clientConfig"]["service"]["port"] = port.number().into();
        let [version, kind, name] = ["/apiVersion", "/kind", "/metadata/name"]
            .map(|field| text(configuration.pointer(field).unwrap()));
        api.patch(version, kind, name, json!({"webhooks": [hook]})).await;
    }
}

async fn dry_run_pod(sandbox: &Sandbox, pod: &Value) -> Result<Value, kubebus_sandbox::ApiError> {
    let path = format!("/api/v1/namespaces/{}/pods?dryRun=All", text(&pod["metadata"]["namespace"]));
    sandbox.api().request(Method::POST, &path, Some(pod)).await
}

async fn the_charts_pods_are_admitted_while_its_webhook_is_down(sandbox: &Sandbox, release: &Release) {
    let restricted = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    sandbox.api().patch("v1", "Namespace", NAMESPACE, restricted).await;
    let pod = |namespace: &str, mut spec: Value| {
        // The StatefulSet controller would add this one.
        spec["volumes"].as_array_mut().unwrap().push(json!({"name": "store", "emptyDir": {}}));
        let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "set", "uid": "1", "controller": true});
        let metadata = json!({"namespace": namespace, "name": "set-0", "ownerReferences": [owner]});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    };
    let elsewhere = pod("shop", json!({"containers": [{"name": "c", "image": "none"}], "volumes": []}));
    kubebus_sandbox::eventually("the webhook to be in force", async || {
        dry_run_pod(sandbox, &elsewhere)
            .await
            .is_err_and(|error| format!("{error:?}").contains("pods.pps.kubebus.io"))
    })
    .await;
    for workload in release.all(&["Deployment", "StatefulSet"]) {
        dry_run_pod(sandbox, &pod(NAMESPACE, workload["spec"]["template"]["spec"].clone())).await.unwrap();
    }
}
