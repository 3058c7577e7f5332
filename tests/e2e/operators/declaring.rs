//! Mistakes in a declaration, and what a pass can ask.

use std::sync::Arc;

use kubebus_runtime::{Feed, FeedState, Managed, Plan, Worker};
use kubebus_sandbox::{Port, eventually, eventually_eq, tools};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Rig, run};
use crate::{
    extend::prepared,
    foundation::{config_map, config_maps, widgets},
};

pub async fn a_misspelt_kind_is_named(Rig { sb, .. }: &Rig) {
    let mut worker = Worker::new("speller", "test");
    let [plural, groupless, custom] =
        [("apps/v1", "Deployments"), ("v1", "Deployment"), ("example.org/v1", "Gadget")]
            .map(|(api_version, kind)| worker.feed::<Value>(Feed::new(api_version, kind)).build());
    let _running = run(sb, worker, |_| Ok(Plan::none()));
    for store in [plural, groupless] {
        let unknown =
            eventually("an error", async || store.all().err().filter(|it| it.state == FeedState::Forbidden))
                .await;
        assert!(unknown.why.ends_with("did you mean Deployment in apps/v1?"), "{unknown}");
    }
    eventually_eq("a kind that may be installed later", Ok(None), async || custom.served()).await;
    eventually("doctor to name both", async || {
        let page = sb.kubebus(["doctor"]).output().await.stdout;
        let has = |level, text| page.lines().any(|line| line.starts_with(level) && line.contains(text));
        if has("PROBLEM", "did you mean Deployment") && has("WARNING", "Gadget.example.org is not-served") {
            Ok(())
        } else {
            Err(page)
        }
    })
    .await;
}

pub async fn a_field_of_the_wrong_type_is_named(Rig { sb, .. }: &Rig) {
    #[derive(Debug, Deserialize, PartialEq)]
    struct Map {
        data: std::collections::BTreeMap<String, u8>,
    }
    sb.api().create_namespace("typed").await;
    sb.api().create(config_map("typed", "it", json!({"size": "9"}))).await;
    let mut worker = Worker::new("typed", "test");
    let maps = worker.feed::<Map>(config_maps("typed")).build();
    let _running = run(sb, worker, |_| Ok(Plan::none()));
    let unreadable = async || maps.get(&"typed/it".into()).err().filter(|it| it.state == FeedState::Live);
    let unknown = eventually("the object to be unreadable", unreadable).await.to_string();
    assert!(unknown.starts_with("ConfigMap typed/it is unknown: data.size: invalid type"), "{unknown}");
}

pub async fn a_status_that_its_crd_cannot_hold_is_named(Rig { sb, .. }: &Rig) {
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"status": {"type": "object"}}}});
    let mistakes = [
        ("bare", Value::Null, "Widget.bare.example.com has no status subresource"),
        ("narrow", json!({"status": {}}), "lacks a field of its status: unknown field \"status.ready\""),
    ];
    let named = mistakes.map(async |(name, subresources, cause)| {
        let group = format!("{name}.example.com");
        let version = json!({"name": "v1", "served": true, "storage": true, "schema": schema, "subresources": subresources});
        let mut crd = widgets(&["v1"]);
        let changes = json!({"metadata": {"name": format!("widgets.{group}")}, "spec": {"group": group, "versions": [version]}});
        json_patch::merge(&mut crd, &changes);
        sb.api().install_crd(crd).await;
        let (api_version, metadata) = (format!("{group}/v1"), json!({"namespace": "default", "name": "it"}));
        sb.api().create(json!({"apiVersion": api_version, "kind": "Widget", "metadata": metadata})).await;
        let mut worker = Worker::new(name, "test");
        let all = worker.feed::<Managed<Value>>(Feed::new(&api_version, "Widget")).keys(|it| [it.key()]).build();
        let _running = run(sb, worker, move |cx| Ok(cx.get(&all, cx.key())?.unwrap().plan().status(json!({"ready": 1}))));
        eventually("doctor to name the cause", async || {
            let page = sb.kubebus(["doctor"]).output().await.stdout;
            if page.contains(cause) { Ok(()) } else { Err(page) }
        })
        .await;
    });
    futures::future::join_all(named).await;
}

pub async fn a_pass_learns_of_a_hold_and_of_its_end(Rig { sb, .. }: &Rig) {
    sb.api().create_namespace("asker").await;
    sb.api().create(config_map("asker", "it", Value::Null)).await;
    sb.kubebus(["pause", "asker"]).output().await.success();
    let mut worker = Worker::new("asker", "test");
    let maps = worker.feed::<Value>(config_maps("asker")).keys(|map| [map.key()]).build();
    let answer = Arc::new(Mutex::new(None));
    let noted = answer.clone();
    let _running = run(sb, worker, move |cx| {
        let may_act = cx.may_act(&cx.get(&maps, cx.key())?.unwrap())?;
        *noted.lock() = Some(may_act);
        Ok(Plan::none())
    });
    eventually_eq("the answer while paused", Some(false), async || *answer.lock()).await;
    sb.kubebus(["resume", "asker"]).output().await.success();
    eventually_eq("the answer afterwards", Some(true), async || *answer.lock()).await;
}

pub async fn kubernetes_types_serve_as_a_child_a_status_and_in_a_mutation(Rig { sb, .. }: &Rig) {
    let program = prepared(|| tools::cargo_build(&["--example=typed-jobs"], "typed-jobs")).await;
    let values = sb.command(&program, ["--print-values"]).output().await.success();
    let values: Value = serde_saphyr::from_str(&values).unwrap();
    let printed = &values["workers"]["typed-jobs"]["mutatingWebhooks"][0];
    let hook = json!({
        "name": printed["name"], "rules": printed["rules"], "clientConfig": {"service": {"path": printed["path"]}},
        "admissionReviewVersions": ["v1"], "sideEffects": "None",
    });
    let configuration = json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": "typed-jobs"}, "webhooks": [hook],
    });
    let (certificate, port) = (sb.certificate("typed-jobs"), Port::reserve());
    sb.register_webhooks(&configuration.to_string(), &[port.address()]).await;
    let launch = sb.command(&program, ["--webhook-addr", &port.to_string()]);
    let _worker = launch
        .arg("--webhook-cert")
        .arg(certificate.cert)
        .arg("--webhook-key")
        .arg(certificate.key)
        .start()
        .await;

    sb.api().create_namespace("jobs").await;
    let pod = json!({"spec": {"restartPolicy": "Never", "containers": [{"name": "c", "image": "i"}]}});
    let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"namespace": "jobs", "name": "it"}, "spec": {"template": pod}});
    let job = eventually("the Job to be admitted", async || sb.api().try_create(job.clone()).await).await;
    assert_eq!(job["spec"]["activeDeadlineSeconds"], 60);
    eventually("its status", async || {
        sb.api().field("batch/v1", "Job", "jobs/it", "/status/startTime").await.is_string()
    })
    .await;
    let owner = sb.api().field("v1", "ConfigMap", "jobs/it", "/metadata/ownerReferences/0/uid").await;
    assert_eq!(owner, job["metadata"]["uid"]);
}
