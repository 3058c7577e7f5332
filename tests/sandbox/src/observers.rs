//! Prometheus and Jaeger, on loopback.

use std::path::Path;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::net::{Port, http_get};
use crate::sandbox::{Sandbox, installed};
use crate::service::Service;
use crate::tools;

async fn data(url: String, parameters: &[(&str, &str)]) -> Result<Value, String> {
    let encode =
        |(name, value): &(&str, &str)| format!("{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC));
    let body =
        http_get(&format!("{url}?{}", Vec::from_iter(parameters.iter().map(encode)).join("&"))).await?;
    let mut answer: Value = serde_json::from_str(&body).map_err(|error| format!("{url}: {error}"))?;
    Ok(answer["data"].take())
}

/// A Prometheus that scrapes every two seconds, and has the alert rules of `deploy/prometheus` as they are.
pub struct Prometheus {
    _service: Service,
    port: Port,
}

impl Prometheus {
    /// Starts it. Targets get the label `namespace`, as Kubernetes' service discovery would give them.
    pub async fn start<'a>(sandbox: &Sandbox, services: impl IntoIterator<Item = &'a Service>) -> Self {
        let targets = services.into_iter().map(|service| {
            let labels = json!({"job": service.name(), "namespace": "kubebus"});
            json!({"targets": [service.http_address().to_string()], "labels": labels})
        });
        let config = json!({
            "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
            "rule_files": [Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy/prometheus/alerts.yaml")],
            "scrape_configs": [{"job_name": "kubebus", "static_configs": Vec::from_iter(targets)}],
        });
        let (config, port) = (sandbox.write_file("prometheus.yaml", &config.to_string()), Port::reserve());
        let flags = [
            format!("--config.file={}", config.display()),
            format!("--storage.tsdb.path={}", config.with_extension("data").display()),
            format!("--web.listen-address={port}"),
        ];
        let program = installed(tools::prometheus).await.join("prometheus");
        let service = sandbox.command(program, flags).name("prometheus").spawn();
        let ready = format!("http://{port}/-/ready");
        service.until("be ready", || http_get(&ready)).await;
        Self { _service: service, port }
    }

    /// The address of its pages.
    pub fn url(&self) -> String {
        format!("http://{}", self.port)
    }

    /// The `data` of a call such as `rules` or `series`.
    pub async fn api(&self, call: &str, parameters: &[(&str, &str)]) -> Result<Value, String> {
        data(format!("{}/api/v1/{call}", self.url()), parameters).await
    }

    /// The samples that a query gives now.
    pub async fn query(&self, query: &str) -> Result<Vec<Value>, String> {
        let data = self.api("query", &[("query", query)]).await?;
        Ok(data["result"].as_array().cloned().unwrap_or_default())
    }
}

/// A Jaeger that keeps traces in memory.
pub struct Jaeger {
    _service: Service,
    query: Port,
    otlp: Port,
    _others: [Port; 5],
}

impl Jaeger {
    /// Starts it.
    pub async fn start(sandbox: &Sandbox) -> Self {
        let (query, otlp, others) = (Port::reserve(), Port::reserve(), [(); 5].map(|()| Port::reserve()));
        let [admin, query_grpc, otlp_http, grpc, http] = &others;
        // Every listener is named, since each defaults to all interfaces.
        let listeners = [
            ("admin.http", admin),
            ("query.http-server", &query),
            ("query.grpc-server", query_grpc),
            ("collector.otlp.http", otlp_http),
            ("collector.otlp.grpc", &otlp),
            ("collector.grpc-server", grpc),
            ("collector.http-server", http),
        ];
        let flags = listeners.map(|(listener, port)| format!("--{listener}.host-port={port}"));
        let service = sandbox
            .command(installed(tools::jaeger).await.join("jaeger"), flags)
            .name("jaeger")
            .arg("--memory.max-traces=20000")
            // It would otherwise trace itself, to the default OTLP port of this machine.
            .env("OTEL_TRACES_SAMPLER", "always_off")
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{otlp}"))
            .spawn();
        let ready = format!("http://{admin}/");
        service.until("be ready", || http_get(&ready)).await;
        Self { _service: service, query, otlp, _others: others }
    }

    /// The address of its pages and its query API.
    pub fn url(&self) -> String {
        format!("http://{}", self.query)
    }

    /// The value for `OTEL_EXPORTER_OTLP_TRACES_ENDPOINT`, with gRPC as the protocol. Jaeger takes no metrics.
    pub fn traces_endpoint(&self) -> String {
        format!("http://{}", self.otlp)
    }

    /// The traces in which `service` has a span with these attributes.
    pub async fn traces(&self, service: &str, attributes: &Value) -> Result<Vec<Value>, String> {
        let parameters = [("service", service), ("tags", &attributes.to_string())];
        let data = data(format!("{}/api/traces", self.url()), &parameters).await?;
        Ok(data.as_array().cloned().unwrap_or_default())
    }
}
