//! Traces, metrics, dashboards and alerts, on one pipeline that runs every service.

mod collector;
mod promql;
mod queries;
mod traces;

use kubebus_sandbox::{Port, Prometheus, Sandbox, Service, eventually, eventually_eq, tools};
use serde_json::json;

use self::collector::Collector;

const CLUSTER_API: &str = "cluster.x-k8s.io/v1beta2";

struct Pipeline {
    services: Vec<(&'static str, Service)>,
    sb: Sandbox,
    collector: Collector,
    webhook: Port,
}

impl Pipeline {
    async fn start() -> Self {
        let (sb, collector, webhook) =
            (crate::sandbox().start().await, Collector::start().await, Port::reserve());
        sb.kubebus(["crds", "--install"]).output().await.success();
        let certificate = sb.certificate("webhook");
        let launches = [
            ("watcher", sb.kubebus(["watcher"])),
            ("writer", sb.kubebus(["writer", "--allow-worker=my-*,pool-*"])),
            ("cluster-aggregator", sb.kubebus(["cluster-aggregator"])),
            ("hash-checker", sb.kubebus(["hash-checker"])),
            ("leader-pool", sb.kubebus(["leader-pool"])),
            ("lease-renewer", sb.kubebus(["lease-renewer", "--node-lease-duration-seconds=4"])),
            ("pod-simulator", sb.kubebus(["pod-simulator"])),
            (
                "pps-reconciler",
                sb.kubebus(["pps-reconciler", &format!("--webhook-addr={webhook}")])
                    .env("KUBEBUS_WEBHOOK_CERT", certificate.cert)
                    .env("KUBEBUS_WEBHOOK_KEY", certificate.key),
            ),
        ];
        let services = Vec::from_iter(launches.map(|(name, launch)| {
            let launch = launch
                .env("KUBEBUS_MEMBER_TIMEOUT", "6s")
                .env("OTEL_EXPORTER_OTLP_ENDPOINT", collector.endpoint())
                // An hour, so that anything which waited for a dead collector would hang the test.
                .env("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000")
                .env("OTEL_BSP_SCHEDULE_DELAY", "200")
                .env("OTEL_BSP_MAX_QUEUE_SIZE", "64")
                .env("OTEL_METRIC_EXPORT_INTERVAL", "3000");
            (name, launch.spawn())
        }));
        sb.api().create_nodes("node", 10).await;
        let cluster =
            json!({"apiVersion": CLUSTER_API, "kind": "Cluster", "metadata": {"name": "c"}, "spec": {}});
        let metadata = json!({"name": "md", "labels": {"cluster.x-k8s.io/cluster-name": "c"}});
        let deployment =
            json!({"apiVersion": CLUSTER_API, "kind": "MachineDeployment", "metadata": metadata, "spec": {}});
        sb.api().create_all(vec![cluster, deployment]).await;
        for (_, service) in &services {
            service.ready().await;
        }
        Self { services, sb, collector, webhook }
    }

    fn service(&self, name: &str) -> &Service {
        &self.services.iter().find(|(known, _)| *known == name).unwrap().1
    }

    async fn report_ready(&self, replicas: u32) {
        let status = json!({"status": {"readyReplicas": replicas}});
        self.sb.api().patch_status(CLUSTER_API, "MachineDeployment", "default/md", status).await;
    }

    async fn cluster_shows(&self, replicas: u32) {
        let shown = async || {
            self.sb.api().field(CLUSTER_API, "Cluster", "default/c", "/status/workers/readyReplicas").await
        };
        eventually_eq("the Cluster to follow its MachineDeployment", replicas, shown).await;
    }

    async fn change(&self, replicas: u32) {
        self.report_ready(replicas).await;
        self.cluster_shows(replicas).await;
    }
}

#[tokio::test]
async fn the_pipeline_can_be_traced_graphed_and_alerted_on() {
    tools::prometheus().unwrap();
    let pipeline = Pipeline::start().await;
    let prometheus =
        Prometheus::start(&pipeline.sb, pipeline.services.iter().map(|(_, service)| service)).await;

    traces::one_change_is_one_trace(&pipeline).await;
    traces::merged_changes_are_links(&pipeline).await;
    let _candidate = queries::exercise_every_service(&pipeline).await;
    queries::every_query_works(&prometheus).await;
    traces::heartbeats_are_sampled(&pipeline).await;
    let measured = async || pipeline.collector.received().measured.len() == pipeline.services.len();
    eventually("every service to export metrics", measured).await;
    traces::a_dead_collector_holds_up_nothing(&pipeline).await;
    queries::a_stalled_feed_fires_its_alert(&pipeline, &prometheus).await;
    assert!(
        pipeline.service("cluster-aggregator").terminate().await.success(),
        "with its export still stuck"
    );
}
