//! The chart's `subscriptions`.

use kubebus_sandbox::eventually;
use serde_json::json;

use super::{
    installation::Installation,
    release::{Release, items, template},
};
use crate::subscriptions::consumer::Consumer;

pub async fn a_reader_gets_its_own_log_and_nothing_else(it: &Installation) {
    let metadata = json!({"namespace": "shop", "name": "news", "labels": {"app": "shop", "notice": "yes"}});
    it.sandbox
        .api()
        .create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"v": "1"}}))
        .await;
    let reader = it.bus("notices-reader", "notices-reader").await;
    Consumer::new(reader.client().clone(), "notices", "c").await.expect(&["created news >1"]).await;
    assert!(it.kubebus("operator", &["events", "notices"]).output().await.success().contains("shop/news"));

    for subject in [
        "kubebus.default.events.notices.deleted.shop.news",
        "$JS.API.CONSUMER.CREATE.kubebus_default_audit.c",
        "$JS.API.STREAM.DELETE.kubebus_default_events_notices",
    ] {
        reader.client().publish(subject, "".into()).await.unwrap();
        let is_refusal = |line: &str| {
            ["Violation", "default.notices-reader", subject].iter().all(|part| line.contains(part))
        };
        eventually(subject, async || it.nats.servers[0].log().lines().any(is_refusal)).await;
    }
}

pub async fn a_webhook_gets_its_secrets_and_its_way_out() {
    let sandbox = crate::sandbox().without_control_plane().start().await;
    let flag = |name: &str, mut subscription: serde_json::Value| {
        json_patch::merge(
            &mut subscription,
            &json!({"feed": {"group": "apps", "kind": "Deployment", "resource": "deployments"}}),
        );
        format!("--set-json=subscriptions.{name}={subscription}")
    };
    let key = |key| json!({"name": "chat", "key": key});
    let flags = [
        flag(
            "a",
            json!({"webhook": {"url": "http://chat.shop:8000/in", "headersFrom": key("h"), "caFrom": key("c")}}),
        ),
        flag("b", json!({"webhook": {"urlFrom": key("u")}, "retain": "1h", "replicas": 1})),
    ];
    let release = Release::render(&sandbox, &[&flags[0], &flags[1]]).await;
    let container = |name| &release.pod(name)["containers"][0];
    let variable = |name, suffix: &str| {
        items(&container(name)["env"])
            .find(|it| it["name"] == format!("KUBEBUS_SUBSCRIBE_WEBHOOK{suffix}"))
            .unwrap()
    };
    assert_eq!(container("b")["args"], json!(["subscribe", "b", "Deployment.apps", "--retain=1h"]));
    assert_eq!(variable("a", "_HEADERS_FILE")["value"], "/etc/kubebus/receiver/headers");
    assert_eq!(variable("b", "")["valueFrom"]["secretKeyRef"], key("u"));
    for (name, port) in [("kubebus-a", 8000), ("kubebus-b", 443)] {
        assert!(
            items(&release.get("NetworkPolicy", name)["spec"]["egress"])
                .any(|rule| rule["ports"][0]["port"] == port)
        );
        assert_eq!(release.get("Deployment", name)["spec"]["strategy"], json!({"type": "Recreate"}));
    }

    let secrets = r#"--set-json=subscriptions.s={"feed":{"kind":"Secret","resource":"secrets"}}"#;
    for (flag, cause) in [
        (flag("lease-renewer", json!({})), "the name lease-renewer is taken"),
        (flag("a", json!({"webhook": {}})), "url"),
        (flag("a", json!({"feilds": []})), "feilds"),
        (secrets.into(), "allowSecrets"),
    ] {
        let refusal = template(&sandbox, &[&flag]).await.stderr;
        assert!(refusal.contains(cause), "{flag}: {refusal}");
    }
}
