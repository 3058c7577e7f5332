//! The chart on particular platforms, and with an outside operator.

use kubebus_sandbox::{Port, Sandbox, eventually, http_get};
use serde_json::{Value, json};

use super::install::dry_run_pod;
use super::release::{NAMESPACE, Release, helm, items, source};
use crate::harness::{Group, Suite};

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(async || crate::sandbox().start().await, |sb| sb)
            .shared(on_openshift_no_id_is_fixed_and_dns_has_its_port)
            .shared(the_webhooks_port_and_failure_policy_are_values)
            .shared(the_publisher_can_be_let_read_any_manifest)
            .shared(a_domain_is_given_to_each_service_and_granted)
            .shared(a_services_settings_are_laid_over_the_defaults)
            .shared(listeners_take_ipv6)
            .shared(an_outside_operator_gets_its_secret_its_volume_and_its_webhook),
    );
}

fn variable<'a>(release: &'a Release, component: &str, name: &str) -> &'a Value {
    let mut variables = items(&release.pod(component)["containers"][0]["env"]);
    variables.find(|variable| variable["name"] == name).unwrap_or(&Value::Null)
}

async fn on_openshift_no_id_is_fixed_and_dns_has_its_port(sb: &Sandbox) {
    let release = Release::render(sb, &["--api-versions=security.openshift.io/v1"]).await;
    for workload in release.all(&["Deployment", "StatefulSet", "Job"]) {
        let security = &workload["spec"]["template"]["spec"]["securityContext"];
        assert!(["runAsUser", "runAsGroup", "fsGroup"].iter().all(|id| security[id].is_null()), "{security}");
        assert_eq!(security["runAsNonRoot"], true);
    }
    for policy in release.all(&["NetworkPolicy"]) {
        assert!(
            items(&policy["spec"]["egress"][0]["ports"])
                .any(|port| *port == json!({"port": 5353, "protocol": "UDP"}))
        );
    }
}

async fn the_webhooks_port_and_failure_policy_are_values(sb: &Sandbox) {
    for (flag, port, failure) in [
        ("--set=cluster=default", 10250, "Fail"),
        ("--set=webhooks.port=8443,webhooks.failurePolicy=Ignore", 8443, "Ignore"),
        ("--set=workers.pps-reconciler.env.KUBEBUS_WEBHOOK_ADDR=[::]:9443", 9443, "Fail"),
    ] {
        let release = Release::render(sb, &[flag]).await;
        assert_eq!(
            variable(&release, "pps-reconciler", "KUBEBUS_WEBHOOK_ADDR")["value"],
            format!("[::]:{port}")
        );
        assert_eq!(release.pod("pps-reconciler")["containers"][0]["ports"][1]["containerPort"], port);
        assert_eq!(
            release.get("NetworkPolicy", "kubebus-pps-reconciler")["spec"]["ingress"][1]["ports"][0]["port"],
            port
        );
        let pods = release.get("MutatingWebhookConfiguration", "pps-reconciler.platform.kubebus.io");
        assert_eq!(pods["webhooks"][0]["failurePolicy"], failure);
    }
}

async fn the_publisher_can_be_let_read_any_manifest(sb: &Sandbox) {
    let flag = "--set=manifests.enabled=true,manifests.securityContext.capabilities.add={DAC_READ_SEARCH}";
    let release = Release::render(sb, &[flag]).await;
    let capabilities = &release.pod("manifests")["containers"][0]["securityContext"]["capabilities"];
    assert_eq!(*capabilities, json!({"add": ["DAC_READ_SEARCH"], "drop": ["ALL"]}));
}

async fn a_domain_is_given_to_each_service_and_granted(sb: &Sandbox) {
    let release = Release::render(sb, &["--set=nats.url=wss://leaf.example.com,nats.domain=hub"]).await;
    assert_eq!(variable(&release, "writer", "KUBEBUS_NATS_DOMAIN")["value"], "hub");
    let account = &release.data("ConfigMap", "kubebus-nats-account")["account.conf"];
    for subject in ["$JS.hub.API.STREAM.CREATE.*", "$JS.hub.API.$KV.kubebus_default_lease-renewer.>"] {
        assert!(account.contains(&format!("\"{subject}\"")), "{subject}");
    }
}

async fn a_services_settings_are_laid_over_the_defaults(sb: &Sandbox) {
    let flags = [
        "--set=defaults.env.TOKEN.valueFrom.secretKeyRef.name=a,writer.env.TOKEN.valueFrom.configMapKeyRef.name=b",
        "--set=writer.podSecurityContext.runAsUser=0",
        r#"--set-json=defaults.affinity={"nodeAffinity": null}"#,
    ];
    let release = Release::render(sb, &flags).await;
    assert_eq!(variable(&release, "writer", "TOKEN")["valueFrom"], json!({"configMapKeyRef": {"name": "b"}}));
    let is_non_root = ["watcher", "writer"].map(|name| &release.pod(name)["securityContext"]["runAsNonRoot"]);
    assert_eq!(is_non_root, [true, false]);
    Release::render(sb, &["--set=defaults.env=null,manifests.enabled=true,workers.mine.image=m"]).await;
}

async fn listeners_take_ipv6(sb: &Sandbox) {
    let release = Release::render(sb, &[]).await;
    assert_eq!(variable(&release, "writer", "KUBEBUS_HTTP_ADDR")["value"], "[::]:8080");
    let port = Port::reserve();
    let address = format!("[::1]:{}", port.number());
    let _writer = sb.kubebus(["writer"]).env("KUBEBUS_HTTP_ADDR", &address).spawn();
    eventually("it to be ready", async || http_get(&format!("http://{address}/readyz")).await).await;
}

async fn an_outside_operator_gets_its_secret_its_volume_and_its_webhook(sb: &Sandbox) {
    let api = sb.api();
    api.create_namespace(NAMESPACE).await;
    api.create_namespace("shop").await;
    let values = format!("--values={}", source("tests/e2e/deploy/operator.yaml"));
    helm(sb, &["install", "kubebus", &source("deploy"), &values, "--no-hooks"]).await.success();
    let release = Release::new(&helm(sb, &["get", "manifest", "kubebus"]).await.success());

    let mut pod = release.get("Deployment", "kubebus-shop")["spec"]["template"].clone();
    (pod["metadata"]["namespace"], pod["metadata"]["name"]) = (NAMESPACE.into(), "shop".into());
    let pod = dry_run_pod(sb, &pod).await.unwrap();
    let container = &pod["spec"]["containers"][0];
    assert_eq!(variable(&release, "shop", "TOKEN")["valueFrom"]["secretKeyRef"]["name"], "shop-api");
    assert_eq!(container["envFrom"][0]["configMapRef"]["name"], "shop-settings");
    assert_eq!(
        (&container["command"], &pod["metadata"]["labels"]["team"]),
        (&json!(["/shop", "serve"]), &json!("shop"))
    );
    let each = |list: &Value, field| Value::from_iter(items(list).map(|item| item[field].clone()));
    assert_eq!(each(&container["ports"], "containerPort"), json!([8080, 10250, 9000]));
    assert_eq!(
        each(&container["volumeMounts"], "mountPath"),
        json!(["/etc/kubebus/nats", "/etc/kubebus/webhook", "/tmp"])
    );
    assert!(release.data("Secret", "kubebus-shop-webhook-tls").contains_key("tls.key"));

    // The Service has no pod here, so whatever the webhook covers is refused.
    let create = async |namespace: &str| {
        let metadata = json!({"namespace": namespace, "generateName": "m-", "labels": {"shop": "yes"}});
        api.try_create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})).await
    };
    let is_covered = async || {
        create("shop")
            .await
            .is_err_and(|error| format!("{error:?}").contains("kubebus-shop.platform.svc:443/validate"))
    };
    eventually("the webhook to be in force", is_covered).await;
    create(NAMESPACE).await.unwrap();
}
