//! What the chart and the Compose file render to.

use kubebus_protocol::feed::Feed;
use kubebus_sandbox::{
    Sandbox,
    tools::{self, Package},
};
use serde_json::{Value, json};

use super::release::{Release, documents, helm, items, source, template, text};
use crate::harness::Suite;

const COMPOSE: Package = Package {
    name: "docker-compose",
    version: "5.5.1",
    build: "hfc2019e_0.conda",
    sha256: "3e0d851dd1a79de75ae7b07d4821179dac2724d870a76b207a6832670bec1bc0",
};

pub fn register(suite: &mut Suite) {
    suite.test(by_default_no_role_is_wide_and_no_worker_has_a_token);
    suite.test(the_chart_names_feeds_as_the_bus_does);
    suite.test(options_add_and_remove_their_objects);
    suite.test(unsafe_or_mistyped_values_are_refused_with_the_cause);
    suite.test(compose_publishes_on_loopback_and_has_a_control_plane_unless_given_a_cluster);
    suite.test(probe_fails_for_a_service_that_is_unready_or_gone);
}

async fn sandbox() -> Sandbox {
    crate::sandbox().without_control_plane().start().await
}

fn values(sandbox: &Sandbox, values: Value) -> String {
    format!("--values={}", sandbox.write_file("values.json", &values.to_string()).display())
}

async fn by_default_no_role_is_wide_and_no_worker_has_a_token() {
    let sandbox = sandbox().await;
    helm(&sandbox, &["lint", "--strict", &source("deploy")]).await.success();
    let release = Release::render(&sandbox, &[]).await;
    for role in release.all(&["Role", "ClusterRole"]) {
        let rules = role["rules"].to_string();
        assert!(!rules.contains('*') && !rules.contains("secrets"), "{role}");
    }
    let writer = release.get("Role", "kubebus:platform:writer");
    let impersonation = items(&writer["rules"]).find(|rule| rule["verbs"] == json!(["impersonate"])).unwrap();
    let mut workers = Vec::new();
    for deployment in release.all(&["Deployment"]) {
        let name = text(&deployment["metadata"]["name"]);
        let pod = &deployment["spec"]["template"]["spec"];
        let is_core = ["kubebus-watcher", "kubebus-writer"].contains(&name);
        assert_eq!(pod["automountServiceAccountToken"], is_core, "{name}");
        assert_eq!(deployment["spec"]["replicas"], 2, "{name}");
        assert_eq!(pod["containers"][0]["image"], concat!("kubebus:", env!("CARGO_PKG_VERSION")));
        for kind in ["PodDisruptionBudget", "NetworkPolicy"] {
            release.get(kind, name);
        }
        workers.extend((!is_core).then_some(name));
    }
    assert_eq!(workers.len(), 6);
    assert_eq!(impersonation["resourceNames"], json!(workers));

    let file = std::fs::read_to_string(source("services/pps-reconciler/webhooks.yaml")).unwrap();
    for plain in documents(&file) {
        let ours = release.get(text(&plain["kind"]), "pps-reconciler.platform.kubebus.io");
        for field in ["name", "rules", "matchConditions", "failurePolicy", "sideEffects"] {
            assert_eq!(ours["webhooks"][0][field], plain["webhooks"][0][field], "{field}");
        }
    }
}

async fn the_chart_names_feeds_as_the_bus_does() {
    let sandbox = sandbox().await;
    let group = vec!["g".repeat(60); 3].join(".");
    let cases = [
        (json!({"kind": "Pod", "version": "v1"}), Feed::new("v1", "Pod")),
        (json!({"kind": "Job", "group": "batch"}), Feed::preferred("batch", "Job")),
        (json!({"kind": "Job", "group": "batch", "version": "v1"}), Feed::new("batch/v1", "Job")),
        (json!({"kind": "Pod", "metadataOnly": true}), Feed::new("v1", "Pod").metadata_only()),
        (
            json!({"kind": "Pod", "fields": "spec.nodeName=a"}),
            Feed::new("v1", "Pod").fields("spec.nodeName=a"),
        ),
        (json!({"kind": "Pod", "name": "a=b,c"}), Feed::new("v1", "Pod").named("a=b,c")),
        (
            json!({"kind": "Pod", "namespace": "n", "labels": {"a": "2", "a.b/c": "", "a-b": "1"}}),
            Feed::new("v1", "Pod").namespace("n").labels("a.b/c=, a-b=1, a=2"),
        ),
        (json!({"kind": "Long", "group": group}), Feed::preferred(&group, "Long")),
    ];
    let mut feeds = Vec::from_iter(cases.iter().map(|(feed, _)| feed.clone()));
    feeds.iter_mut().for_each(|feed| feed["resource"] = "things".into());
    let flag = values(&sandbox, json!({"workers": {"mine": {"image": "mine:1", "feeds": feeds}}}));
    let release = Release::render(&sandbox, &[&flag]).await;
    let account = &release.data("ConfigMap", "kubebus-nats-account")["account.conf"];
    for (given, feed) in cases {
        assert!(account.contains(&format!("\"kubebus.default.want.mine.{}\"", feed.id())), "{given}");
    }
    let container = &release.pod("mine")["containers"][0];
    assert_eq!((&container["image"], &container["args"]), (&json!("mine:1"), &json!([])));
}

async fn options_add_and_remove_their_objects() {
    let sandbox = sandbox().await;
    let flag = values(
        &sandbox,
        json!({
            "webhooks": {"certManager": {"enabled": true}},
            "monitoring": {"podMonitor": true, "rules": true, "dashboards": true},
            "nats": {"url": "tls://nats.example.com:4222", "auth": {"method": "creds"}},
            "workers": {"pod-simulator": {"enabled": false}},
            "writer": {"replicas": 0, "env": {"KUBEBUS_WRITE_BUDGET": 1_000_000}},
        }),
    );
    let release = Release::render(&sandbox, &[&flag]).await;
    assert_eq!(release.all(&["Secret", "StatefulSet"]).count(), 0);
    assert!(
        !json!(release.all(&["Deployment", "ClusterRole", "Role"]).collect::<Vec<_>>())
            .to_string()
            .contains("pod-simulator")
    );
    assert_eq!(release.get("Certificate", "kubebus-webhook")["spec"]["secretName"], "kubebus-webhook-tls");
    assert!(release.get("PrometheusRule", "kubebus")["spec"]["groups"].is_array());
    release.get("PodMonitor", "kubebus");
    let dashboards = release.data("ConfigMap", "kubebus-dashboards");
    assert!(
        serde_json::from_str::<Value>(&dashboards["kubebus-pipeline.json"]).unwrap()["panels"].is_array()
    );
    assert!(
        release.data("ConfigMap", "kubebus-nats-account")["permissions.yaml"].contains("write.lease-renewer")
    );
    assert_eq!(release.get("Deployment", "kubebus-writer")["spec"]["replicas"], 0);
    let env = Vec::from_iter(items(&release.pod("writer")["containers"][0]["env"]));
    for (name, value) in
        [("KUBEBUS_WRITE_BUDGET", "1000000"), ("KUBEBUS_NATS_CREDS_FILE", "/etc/kubebus/nats/creds")]
    {
        assert!(env.contains(&&json!({"name": name, "value": value})), "{env:?}");
    }
}

async fn unsafe_or_mistyped_values_are_refused_with_the_cause() {
    let sandbox = sandbox().await;
    let mine = |worker: Value| json!({"workers": {"mine": worker}});
    let cases = [
        (mine(json!({"rules": [{"apiGroups": [""], "resources": ["*"], "verbs": ["get"]}]})), "a wildcard"),
        (mine(json!({"feeds": [{"kind": "Secret", "resource": "secrets"}]})), "set allowSecrets"),
        (mine(json!({"feeds": [{"kind": "Pod"}]})), "resource"),
        (
            mine(json!({"image": "m", "volumes": [{"name": "nats", "emptyDir": {}}]})),
            "volume name nats is taken",
        ),
        (mine(json!({"image": "m", "env": {"TOKEN": {"secretKeyRef": {}}}})), "valueFrom"),
        (mine(json!({"image": "m", "ports": [{"containerPort": 8080}]})), "leave them out of ports"),
        (mine(json!({"image": "m", "podLabels": {"app.kubernetes.io/name": "m"}})), "the chart sets"),
        (json!({"webhooks": {"port": 8080}}), "the port of the metrics"),
        (json!({"nats": {"domain": "hub"}}), "needs a NATS of your own"),
        (json!({"workers": {"writer": {"image": "mine"}}}), "that name is taken"),
        (json!({"workers": {"lease-renewr": {"enabled": true}}}), "is not built in"),
        (json!({"workers": {"lease-renewer": {"replica": 3}}}), "replica"),
        (json!({"nats": {"url": "tls://me:word@nats.example.com"}}), "no credentials"),
        (json!({"nats": {"url": "nats://nats.example.com"}}), "must begin with tls://"),
        (json!({"nats": {"auth": {"method": "nkey"}}}), "publicKeys"),
    ];
    for (given, cause) in cases {
        let output = template(&sandbox, &[&values(&sandbox, given.clone())]).await;
        assert!(output.code != Some(0) && output.stderr.contains(cause), "{given}: {}", output.stderr);
    }
}

async fn compose_publishes_on_loopback_and_has_a_control_plane_unless_given_a_cluster() {
    let sandbox = sandbox().await;
    let compose = tools::conda(&format!("docker-compose-{}", COMPOSE.version), &[COMPOSE]).unwrap();
    let args = ["--file", &source("docker-compose.yml"), "config", "--format=json"];
    for (kubeconfig, is_local) in [("", true), ("/srv/kubeconfig", false)] {
        let command = sandbox.command(compose.join("docker-compose"), args);
        let output =
            command.env("KUBEBUS_KUBECONFIG", kubeconfig).env("KUBEBUS_IMAGE", "mine").output().await;
        let services = serde_json::from_str::<Value>(&output.success()).unwrap()["services"].take();
        for port in services.as_object().unwrap().values().flat_map(|service| items(&service["ports"])) {
            assert_eq!(port["host_ip"], "127.0.0.1");
        }
        assert_eq!(services["crds"].is_object(), is_local);
        assert_eq!(services["pps-reconciler"]["environment"]["KUBEBUS_WEBHOOK_CERT"].is_string(), is_local);
        assert_eq!(
            items(&services["cluster"]["volumes"]).any(|volume| volume["source"] == kubeconfig),
            !is_local
        );
        for name in ["watcher", "writer", "lease-renewer"] {
            let service = &services[name];
            assert!(
                service["image"] == "mine"
                    && service["healthcheck"].is_object()
                    && service["ports"].is_null()
            );
        }
    }
}

async fn probe_fails_for_a_service_that_is_unready_or_gone() {
    let sandbox = sandbox().await;
    let probe = async |address: String| sandbox.kubebus(["probe", "--http-addr", &address]).output().await;
    let worker = sandbox.kubebus(["lease-renewer"]).spawn();
    kubebus_sandbox::eventually("its endpoints", async || worker.get("/healthz").await).await;
    let unready = probe(format!("0.0.0.0:{}", worker.http_address().port())).await;
    assert!(unready.code == Some(1) && unready.stderr.contains("lease-renewer"), "{unready:?}");
    worker.kill();
    assert_eq!(probe(worker.http_address().to_string()).await.code, Some(1));
}
