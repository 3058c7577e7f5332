//! What the services export over OTLP.

use kubebus_sandbox::eventually;
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;

use super::{
    Rig,
    collector::{Exported, ancestry},
};

fn is_change_of_the_deployment(exported: &Exported) -> bool {
    exported.service == "kubebus-watcher" && exported.has("kubebus.kind", "MachineDeployment")
}

pub async fn every_service_exports_metrics(Rig { pipeline, .. }: &Rig) {
    let measured = async || pipeline.collector.received().measured.len() == pipeline.services.len();
    eventually("every service to export metrics", measured).await;
}

pub async fn one_change_is_one_trace(Rig { pipeline, .. }: &mut Rig) {
    pipeline.change(1).await;
    let mut replicas = 1;
    // A change that is merged with another is a link, and not the root, so this goes on until one is alone.
    let chain = eventually("a trace from the MachineDeployment to the API call", async || {
        replicas += 1;
        pipeline.change(replicas).await;
        let spans = &pipeline.collector.received().spans;
        let calls = spans.iter().filter(|exported| exported.span.name == "PATCH");
        calls.filter_map(|call| ancestry(spans, call)).find(|chain| is_change_of_the_deployment(&chain[0]))
    })
    .await;

    let steps =
        Vec::from_iter(chain.iter().map(|it| (it.service.as_str(), it.span.name.as_str(), it.span.kind())));
    let expected = [
        ("kubebus-watcher", "publish MachineDeployment_cluster_x-k8s_io=v1beta2", SpanKind::Producer),
        ("kubebus-cluster-aggregator", "reconcile", SpanKind::Consumer),
        ("kubebus-cluster-aggregator", "send kubebus.default.write.cluster-aggregator", SpanKind::Producer),
        ("kubebus-writer", "process kubebus.default.write.cluster-aggregator", SpanKind::Consumer),
        ("kubebus-writer", "PATCH", SpanKind::Client),
    ];
    assert_eq!(steps, expected);
    for (step, operation) in chain.iter().zip(["send", "process", "send", "process"]) {
        assert!(
            step.has("messaging.system", "nats") && step.has("messaging.operation.type", operation),
            "{step:?}"
        );
        assert!(step.span.name.starts_with(&step.attributes["messaging.operation.name"]), "{step:?}");
    }
    let call = &chain[4];
    assert!(call.has("http.request.method", "PATCH") && call.has("server.address", "127.0.0.1"), "{call:?}");
    assert!(call.attributes["url.full"].contains("/namespaces/default/clusters/c/status"), "{call:?}");
    assert!(call.attributes.contains_key("http.response.status_code"), "{call:?}");
}

/// While the writer is frozen one pass cannot end, so the changes that follow it wait together.
pub async fn merged_changes_are_links(Rig { pipeline, .. }: &mut Rig) {
    let writer = pipeline.service("writer");
    let worker = pipeline.service("cluster-aggregator");
    let feed = [("messaging_destination_name", "MachineDeployment_cluster_x-k8s_io=v1beta2")];
    let consumed = async || worker.metrics().await.sum("messaging_client_consumed_messages_total", &feed);
    pipeline.collector.received().spans.retain(|exported| !is_change_of_the_deployment(exported));
    writer.pause();
    for replicas in 1001..=1003 {
        let before = consumed().await;
        pipeline.report_ready(replicas).await;
        eventually("the worker to have the change", async || consumed().await > before).await;
    }
    writer.resume();
    pipeline.cluster_shows(1003).await;

    eventually("a pass that links to a change in another trace", async || {
        let spans = &pipeline.collector.received().spans;
        let mut passes = spans.iter().filter(|exported| exported.has("kubebus.key", "default/c"));
        passes.any(|Exported { span: pass, .. }| {
            let mut changes = spans.iter().filter(|exported| is_change_of_the_deployment(exported));
            changes.any(|Exported { span: change, .. }| {
                change.trace_id != pass.trace_id
                    && pass.links.iter().any(|link| link.span_id == change.span_id)
            })
        })
    })
    .await;
}

pub async fn heartbeats_are_sampled(Rig { pipeline, .. }: &mut Rig) {
    let writer = pipeline.service("writer");
    let labels = [("worker", "lease-renewer"), ("verb", "heartbeat")];
    let renewals = async || writer.metrics().await.sum("kubebus_intents_total", &labels);
    let before = renewals().await;
    pipeline.collector.received().spans.clear();
    eventually("50 renewals", async || renewals().await >= before + 50.0).await;
    let renewed = renewals().await - before;
    let spans = &pipeline.collector.received().spans;
    let traced =
        spans.iter().filter(|it| it.service == "kubebus-writer" && it.has("kubebus.worker", "lease-renewer"));
    // One in a hundred is expected. More than a fifth would come by chance once in 10^11 runs.
    let traced = traced.count();
    assert!(traced as f64 <= renewed / 5.0, "{traced} traces of {renewed} renewals");
}

pub async fn a_dead_collector_holds_up_nothing(Rig { pipeline, .. }: &mut Rig) {
    pipeline.collector.received().dead = true;
    let mut replicas = 2000;
    eventually("the three services to be stuck in an export", async || {
        replicas += 1;
        pipeline.change(replicas).await;
        let stuck = &pipeline.collector.received().stuck;
        ["watcher", "cluster-aggregator", "writer"]
            .iter()
            .all(|name| stuck.contains(&format!("kubebus-{name}")))
    })
    .await;
    // More spans than each of their queues holds.
    for replicas in 3000..3070 {
        pipeline.change(replicas).await;
    }
    assert!(pipeline.service("writer").metrics().await.sum("kubebus_intents_total", &[]) > 70.0);
    let ended = pipeline.service("cluster-aggregator").terminate().await;
    assert!(ended.success(), "with its export still stuck");
}
