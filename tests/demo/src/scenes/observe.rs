//! With `--observe`: one change as a trace in Jaeger, and every service's metrics in Prometheus.

use std::collections::BTreeSet;

use kubebus_sandbox::{Prometheus, eventually, eventually_eq};
use serde_json::{Value, json};

use crate::stage::Stage;

const SERVICES: [&str; 3] = ["kubebus-cluster-aggregator", "kubebus-watcher", "kubebus-writer"];

pub async fn play(stage: &mut Stage) {
    let Some(jaeger) = &stage.jaeger else { return };
    stage.title("Jaeger follows a change of the MachineDeployment through three services");
    let (mut replicas, of_deployments) = (3, json!({"kubebus.kind": "MachineDeployment"}));
    // A change that is merged with another is a link in that one's trace, so this may take two.
    let trace = eventually("a trace that ends in the write of the Cluster", async || {
        let traces = jaeger.traces("kubebus-watcher", &of_deployments).await?;
        if let Some(trace) = traces.into_iter().find(is_whole) {
            return Ok(trace);
        }
        replicas = 7 - replicas;
        let scale = json!({"spec": {"replicas": replicas}});
        stage
            .sandbox
            .api()
            .patch("cluster.x-k8s.io/v1beta2", "MachineDeployment", "default/workers", scale)
            .await;
        Err("no such trace yet".to_owned())
    })
    .await;
    let mut spans = Vec::from_iter(spans(&trace));
    spans.sort_by_key(|(_, span)| span["startTime"].as_u64());
    for (service, span) in spans {
        let milliseconds = span["duration"].as_f64().unwrap_or_default() / 1000.0;
        stage.say(format!("{service:<27}{milliseconds:>7.1} ms  {}", text(&span["operationName"])));
    }
    stage.say(format!("{}/trace/{}", jaeger.url(), text(&trace["traceID"])));
    let search = format!("curl '{}/api/traces?service=kubebus-writer&limit=1'", jaeger.url());

    stage.title("Prometheus scrapes every service, and evaluates the alert rules");
    let prometheus = Prometheus::start(&stage.sandbox, &stage.services).await;
    let scraped = async || prometheus.query("up == 1").await.map(|targets| targets.len());
    eventually_eq("every service to be scraped", Ok(stage.services.len()), scraped).await;
    stage.say(format!("{} services are up: {}", stage.services.len(), prometheus.url()));

    stage.suggest("Read the latest trace", search);
    stage.suggest(
        "Count intents by worker, verb and outcome",
        format!("curl '{}/api/v1/query?query=kubebus_intents_total'", prometheus.url()),
    );
    stage.prometheus = Some(prometheus);
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Each span of a trace, with the name of its service.
fn spans(trace: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let service = |span: &Value| text(&trace["processes"][text(&span["processID"])]["serviceName"]);
    trace["spans"].as_array().into_iter().flatten().map(move |span| (service(span), span))
}

fn is_whole(trace: &Value) -> bool {
    BTreeSet::from_iter(spans(trace).map(|(service, _)| service)) == SERVICES.into()
        && spans(trace).any(|(_, span)| span["operationName"] == "PATCH")
}
