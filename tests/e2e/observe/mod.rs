//! Traces, metrics, dashboards and alerts, on one pipeline that runs every service.

pub mod collector;
mod promql;
mod queries;
mod traces;
mod variables;

use kubebus_sandbox::{Port, Prometheus, Sandbox, Service, eventually_eq, tools};
use serde_json::json;

use self::collector::Collector;
use crate::harness::{Group, Suite};

const CLUSTER_API: &str = "cluster.x-k8s.io/v1beta2";

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Rig::start, |rig| &rig.pipeline.sb)
            .shared(queries::every_dashboard_query_returns_data)
            .shared(queries::every_alert_rule_is_sound_and_has_a_runbook_entry)
            .shared(queries::every_documented_metric_exists)
            .shared(traces::every_service_exports_metrics)
            .exclusive(traces::one_change_is_one_trace)
            .exclusive(traces::merged_changes_are_links)
            .exclusive(traces::heartbeats_are_sampled)
            .exclusive(queries::a_stalled_feed_fires_its_alert)
            .exclusive(traces::a_dead_collector_holds_up_nothing),
    );
    variables::register(suite);
    promql::register(suite);
}

struct Pipeline {
    services: Vec<(&'static str, Service)>,
    sb: Sandbox,
    collector: Collector,
    webhook: Port,
}

impl Pipeline {
    async fn start() -> Self {
        let sb = crate::sandbox().start().await;
        let collector = Collector::start().await;
        let webhook = Port::reserve();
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
            // Nothing listens on that port yet, and then only with TLS, so every post fails.
            ("subscriber", sb.kubebus(["subscribe", "my-log", "ns", &format!("--webhook=http://{webhook}")])),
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

/// A pipeline that Prometheus scrapes, and on which each service has worked and each guard has acted.
struct Rig {
    _candidate: Service,
    prometheus: Prometheus,
    pipeline: Pipeline,
}

impl Rig {
    async fn start() -> Self {
        tools::prometheus().unwrap();
        let pipeline = Pipeline::start().await;
        let prometheus =
            Prometheus::start(&pipeline.sb, pipeline.services.iter().map(|(_, service)| service)).await;
        eventually_eq("Ready nodes", 10, async || pipeline.sb.api().ready_nodes().await).await;
        // The first may be found at a takeover, and then has no change to measure from.
        pipeline.change(1).await;
        pipeline.change(0).await;
        Self { _candidate: queries::exercise_every_service(&pipeline).await, prometheus, pipeline }
    }
}
