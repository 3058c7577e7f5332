//! What Helm and the API server make of the chart, before any of it runs.

use http::Method;
use kubebus_sandbox::{Port, Sandbox, eventually};
use serde_json::{Value, json};

use super::outage::{self, STATES_LABEL};
use super::release::{NAMESPACE, Release, helm, source, template, text};
use crate::harness::{Group, Suite};

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Installed::start, |rig| &rig.sandbox)
            .exclusive(an_upgrade_keeps_passwords_and_certificates)
            .exclusive(the_api_server_accepts_the_chart_with_autoscaling)
            .exclusive(an_upgrade_protects_a_namespace_that_is_not_labelled_yet)
            .exclusive(the_charts_pods_are_admitted_while_its_webhook_is_down),
    );
}

/// The chart, installed by Helm.
pub struct Installed {
    pub release: Release,
    /// Where the API server calls the webhooks.
    pub webhook: Port,
    pub sandbox: Sandbox,
}

impl Installed {
    /// The hook's Job is run here, as Helm would wait for a kubelet to run it.
    pub async fn start() -> Self {
        let sandbox = crate::sandbox().audit_log().start().await;
        sandbox.api().create_namespace(NAMESPACE).await;
        sandbox.api().create_namespace("shop").await;
        let hooks = Release::render(&sandbox, &["--show-only=templates/crds.yaml"]).await;
        for object in &hooks.objects {
            sandbox.api().create(object.clone()).await;
        }
        hooks.launch(&sandbox, "crds", &sandbox.nats_url()).await.output().await.success();
        let release = apply(&sandbox, "install").await;
        Self { release, webhook: Port::reserve(), sandbox }
    }

    /// Leads the webhooks' Service to a local port. The API server still checks the chart's certificate.
    pub async fn route_webhooks(&self) {
        let api = self.sandbox.api();
        let name = "kubebus-pps-reconciler";
        api.delete("v1", "Service", &format!("{NAMESPACE}/{name}")).await;
        let metadata = json!({"namespace": NAMESPACE, "name": name});
        let spec = json!({"type": "ExternalName", "externalName": "localhost"});
        api.create(json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})).await;
        for configuration in
            self.release.all(&["MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"])
        {
            let mut hooks = configuration["webhooks"].clone();
            for hook in hooks.as_array_mut().unwrap() {
                hook["clientConfig"]["service"]["port"] = self.webhook.number().into();
            }
            let [version, kind, name] = ["/apiVersion", "/kind", "/metadata/name"]
                .map(|field| text(configuration.pointer(field).unwrap()));
            api.patch(version, kind, name, json!({"webhooks": hooks})).await;
        }
    }
}

/// Runs `helm install` or `helm upgrade`.
async fn apply(sandbox: &Sandbox, verb: &str) -> Release {
    let values = format!("--values={}", source("tests/e2e/deploy/values.yaml"));
    helm(sandbox, &[verb, "kubebus", &source("deploy"), &values, "--no-hooks"]).await.success();
    Release::new(&helm(sandbox, &["get", "manifest", "kubebus"]).await.success())
}

pub async fn dry_run_pod(sandbox: &Sandbox, pod: &Value) -> Result<Value, kubebus_sandbox::ApiError> {
    let path = format!("/api/v1/namespaces/{}/pods?dryRun=All", text(&pod["metadata"]["namespace"]));
    sandbox.api().request(Method::POST, &path, Some(pod)).await
}

async fn an_upgrade_keeps_passwords_and_certificates(Installed { release, sandbox, .. }: &mut Installed) {
    let upgraded = apply(sandbox, "upgrade").await;
    assert!(release.objects == upgraded.objects, "an upgrade changed a password or a certificate");
}

async fn an_upgrade_protects_a_namespace_that_is_not_labelled_yet(installed: &mut Installed) {
    let sandbox = &installed.sandbox;
    let api = sandbox.api();
    // Nothing runs that could validate the states, or label their namespaces.
    let name = "pps-reconciler.platform.kubebus.io";
    api.delete("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", name).await;
    for (namespace, label) in [("old", json!(null)), ("new", json!("true"))] {
        api.create_namespace(namespace).await;
        api.patch("v1", "Namespace", namespace, json!({"metadata": {"labels": {STATES_LABEL: label}}})).await;
        eventually("a state", async || api.try_create(outage::state(namespace)).await).await;
    }
    installed.release = apply(sandbox, "upgrade").await;
    installed.route_webhooks().await;

    for (namespace, entry) in [("old", "\"listed-pods.pps"), ("new", "\"pods.pps")] {
        eventually("a refusal", async || {
            dry_run_pod(sandbox, &outage::pod(namespace)).await.is_err_and(|it| it.message.contains(entry))
        })
        .await;
    }
    dry_run_pod(sandbox, &outage::pod("default")).await.unwrap();
}

async fn the_api_server_accepts_the_chart_with_autoscaling(Installed { sandbox, .. }: &mut Installed) {
    let scaled =
        template(sandbox, &["--no-hooks", "--set=defaults.autoscaling.enabled=true"]).await.success();
    let file = format!("--filename={}", sandbox.write_file("scaled.yaml", &scaled).display());
    let dry_run =
        ["apply", "--server-side", "--force-conflicts", "--dry-run=server", "--validate=strict", &file];
    assert!(sandbox.kubectl(dry_run).await.success().contains("horizontalpodautoscaler"));
}

async fn the_charts_pods_are_admitted_while_its_webhook_is_down(installed: &mut Installed) {
    installed.route_webhooks().await;
    let Installed { release, sandbox, .. } = &*installed;
    let restricted = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    sandbox.api().patch("v1", "Namespace", NAMESPACE, restricted).await;
    for namespace in [NAMESPACE, "shop"] {
        let labelled = json!({"metadata": {"labels": {STATES_LABEL: "true"}}});
        sandbox.api().patch("v1", "Namespace", namespace, labelled).await;
    }
    let pod = |namespace: &str, mut spec: Value| {
        // The StatefulSet controller would add this one.
        spec["volumes"].as_array_mut().unwrap().push(json!({"name": "store", "emptyDir": {}}));
        let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "set", "uid": "1", "controller": true});
        let metadata = json!({"namespace": namespace, "name": "set-0", "ownerReferences": [owner]});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    };
    let elsewhere = pod("shop", json!({"containers": [{"name": "c", "image": "none"}], "volumes": []}));
    eventually("the webhook to be in force", async || {
        dry_run_pod(sandbox, &elsewhere)
            .await
            .is_err_and(|error| format!("{error:?}").contains("pods.pps.kubebus.io"))
    })
    .await;
    for workload in release.all(&["Deployment", "StatefulSet"]) {
        dry_run_pod(sandbox, &pod(NAMESPACE, workload["spec"]["template"]["spec"].clone())).await.unwrap();
    }
}
