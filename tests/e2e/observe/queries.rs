//! The dashboards and alert rules in `deploy`, against a real Prometheus.

use std::collections::BTreeSet;
use std::path::Path;

use kubebus_sandbox::{Prometheus, Service, eventually, eventually_eq};
use serde_json::{Value, json};

use super::{Pipeline, Rig, promql};
use crate::extend::Client;

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Each query of each dashboard, as Grafana would send it with every variable set to All.
fn dashboard_queries() -> Vec<String> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy/grafana");
    let mut queries = Vec::new();
    for file in folder.read_dir().unwrap() {
        let dashboard: Value = serde_json::from_slice(&std::fs::read(file.unwrap().path()).unwrap()).unwrap();
        let targets = items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"]));
        queries.extend(targets.map(|target| target["expr"].as_str().unwrap().to_owned()));
        for variable in items(&dashboard["templating"]["list"]).filter(|variable| variable["type"] == "query")
        {
            let arguments = variable["query"].as_str().unwrap().strip_prefix("label_values(").unwrap();
            let (series, label) = arguments.trim_end_matches(')').rsplit_once(", ").unwrap();
            queries.push(format!("count by ({label}) ({series})"));
        }
    }
    let filled = |query: &String| {
        query.replace("$__rate_interval", "5m").replace("$namespace", ".*").replace("$worker", ".*")
    };
    queries.iter().map(filled).collect()
}

async fn rules(prometheus: &Prometheus) -> Vec<Value> {
    let groups = prometheus.api("rules", &[]).await.unwrap();
    items(&groups["groups"]).flat_map(|group| items(&group["rules"])).cloned().collect()
}

/// Makes each service do its work once, and each guard act. It gives a pool's candidate, which must stay.
pub async fn exercise_every_service(pipeline: &Pipeline) -> Service {
    let sb = &pipeline.sb;
    let api = pipeline.sb.api();
    let candidate = sb.kubebus(["lead", "example", "--timeout=15s"]).spawn();
    sb.kubebus(["pause", "my-other"]).output().await.success();

    // A pod that is found at a takeover has no change to measure from.
    let shards = async || pipeline.service("pod-simulator").metrics().await.sum("kubebus_shards", &[]);
    eventually_eq("pod-simulator to hold its shards", 64.0, shards).await;
    api.create_namespace("pods").await;
    let spec = json!({"nodeName": "node-0", "containers": [{"name": "c", "image": "i"}]});
    api.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": "pods", "name": "p"}, "spec": spec})).await;

    kubebus_telemetry::install_crypto_provider();
    let authority = reqwest::Certificate::from_pem(&std::fs::read(sb.ca_file()).unwrap()).unwrap();
    let https = reqwest::Client::builder().no_proxy().tls_certs_only([authority]).build().unwrap();
    let review = json!({"request": {"uid": "1", "operation": "CREATE", "object": {"metadata": {}}}});
    https.post(format!("https://{}/mutate-pod", pipeline.webhook)).json(&review).send().await.unwrap();

    let client = Client::connect(sb, "my-test").await;
    let key = "default/contested";
    api.create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "contested"}})).await;
    let absent = json!({"api_version": "v1", "kind": "ConfigMap", "namespace": "default", "name": "absent"});
    client.ask("write.my-test", "1", &json!({"intent": {"verb": "get", "target": absent}})).await;
    eventually_eq("a fight", "fight", async || {
        let read =
            api.patch("v1", "ConfigMap", key, json!({"data": {"k": "theirs"}})).await["metadata"].take();
        let intent = json!({
            "verb": "patch",
            "target": {"api_version": "v1", "kind": "ConfigMap", "namespace": "default", "name": "contested"},
            "body": {"data": {"k": "ours"}},
            "uid": read["uid"],
            "resource_version": read["resourceVersion"],
        });
        client.ask("write.my-test", "1", &json!({"intent": intent})).await["refused"]["code"].clone()
    })
    .await;
    candidate
}

/// Fails unless every metric of a query exists, and every label exists on one of them.
async fn check_names(prometheus: &Prometheus, query: &str) -> Result<(), String> {
    let names = promql::names(query);
    let mut labels = BTreeSet::new();
    assert!(!names.metrics.is_empty(), "{query}");
    for metric in &names.metrics {
        let series = prometheus.api("series", &[("match[]", metric)]).await?;
        items(&series).next().ok_or(format!("there is no metric {metric}"))?;
        labels.extend(items(&series).flat_map(|series| series.as_object().unwrap().keys().cloned()));
    }
    names.labels.difference(&labels).next().map_or(Ok(()), |label| Err(format!("there is no label {label}")))
}

pub async fn every_dashboard_query_returns_data(Rig { prometheus, .. }: &Rig) {
    let queries = dashboard_queries();
    assert!(queries.len() >= 40, "{queries:?}");
    for query in &queries {
        eventually(query, async || {
            check_names(prometheus, query).await?;
            prometheus.query(query).await?.pop().ok_or("no data".to_owned())
        })
        .await;
    }
}

pub async fn every_alert_rule_is_sound_and_has_a_runbook_entry(Rig { prometheus, .. }: &Rig) {
    let rules = rules(prometheus).await;
    assert!(rules.len() >= 10, "{rules:?}");
    let runbook = include_str!("../../../docs/runbook.md");
    assert_eq!(runbook.matches("\n## Kubebus").count(), rules.len());
    for rule in &rules {
        let name = rule["name"].as_str().unwrap();
        let query = rule["query"].as_str().unwrap();
        assert!(runbook.contains(&format!("\n## {name}\n")), "the runbook has no entry for {name}");
        eventually(name, async || check_names(prometheus, query).await.and(prometheus.query(query).await))
            .await;
        assert_ne!(rule["health"], "err", "{rule}");
    }
}

pub async fn every_documented_metric_exists(Rig { prometheus, .. }: &Rig) {
    let page = include_str!("../../../docs/observability.md");
    for row in page.lines().filter(|line| {
        ["counter", "gauge", "histogram"].iter().any(|kind| line.contains(&format!("` | {kind} |")))
    }) {
        let metric = row.split('`').nth(1).unwrap().to_owned()
            + if row.contains("| histogram |") { "_count" } else { "" };
        eventually(&metric, async || check_names(prometheus, &metric).await).await;
    }
}

pub async fn a_stalled_feed_fires_its_alert(Rig { pipeline, prometheus, .. }: &mut Rig) {
    let alert =
        r#"ALERTS{alertname="KubebusFeedStalled", worker="lease-renewer", feed="Node", alertstate="firing"}"#;
    let firing = async || prometheus.query(alert).await.unwrap().len();
    assert_eq!(firing().await, 0);
    pipeline.service("watcher").pause();
    eventually_eq("the alert to fire", 1, firing).await;
    pipeline.service("watcher").resume();
    eventually_eq("the alert to end", 0, firing).await;
}
