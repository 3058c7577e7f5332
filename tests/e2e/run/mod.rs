//! `kubebus run`, with real workers in Python and Go.

mod examples;
mod mistakes;
mod promises;

use std::{ffi::OsString, path::PathBuf};

use kubebus_sandbox::{Launch, Sandbox, Service, eventually_eq, tools};
use serde_json::json;

use crate::{
    deploy::release::source,
    foundation::config_map,
    harness::{Group, Suite},
    observe::collector::Collector,
};

pub fn register(suite: &mut Suite) {
    examples::register(suite);
    suite.group(
        Group::new(Rig::start, |rig| &rig.sb)
            .shared(promises::replicas_share_the_keys_and_a_killed_or_frozen_one_writes_nothing_stale)
            .shared(promises::a_change_outside_the_declared_fields_runs_no_pass)
            .shared(promises::a_worker_that_swallows_unknown_deletes_nothing)
            .shared(promises::one_trace_spans_watcher_worker_and_writer)
            .shared(promises::every_read_is_answered)
            .shared(promises::a_shadow_writes_nothing_and_a_live_pass_can_be_recorded)
            .shared(promises::a_sidecar_may_start_first_and_ends_with_the_runtime)
            .shared(mistakes::an_exception_or_a_hang_costs_only_its_pass)
            .shared(mistakes::a_crash_or_a_freeze_ends_the_replica_and_is_named)
            .shared(mistakes::a_bad_message_costs_only_its_pass)
            .shared(mistakes::a_bad_line_or_a_newer_protocol_ends_the_replica_and_is_named)
            .shared(mistakes::a_command_that_is_no_worker_is_named)
            .exclusive(examples::both_pod_counters_count),
    );
}

/// A watcher that refuses Secrets, and a writer. Both export their spans.
struct Rig {
    collector: Collector,
    _services: (Service, Service),
    sb: Sandbox,
}

fn traced(launch: Launch, collector: &Collector) -> Launch {
    launch.env("OTEL_EXPORTER_OTLP_ENDPOINT", collector.endpoint()).env("OTEL_BSP_SCHEDULE_DELAY", "200")
}

/// The command for a Python program, by its path in the repository.
async fn python(path: &str, arguments: &[&str]) -> Vec<OsString> {
    let script = PathBuf::from(source(path));
    let command = tokio::task::spawn_blocking(move || tools::python_worker(&script)).await.unwrap().unwrap();
    command.into_iter().chain(arguments.iter().map(OsString::from)).collect()
}

/// The same for a Go program, which is built first.
async fn go(sb: &Sandbox, path: &'static str) -> Vec<OsString> {
    let folder = sb.dir().to_owned();
    vec![tokio::task::spawn_blocking(move || tools::go_build(path, &folder)).await.unwrap().unwrap().into()]
}

impl Rig {
    async fn start() -> Self {
        let (sb, collector) = tokio::join!(crate::sandbox().start(), Collector::start());
        let services = tokio::join!(
            traced(sb.kubebus(["watcher"]), &collector).start(),
            traced(sb.kubebus(["writer", "--allow-worker=*"]), &collector).start()
        );
        Self { collector, _services: services, sb }
    }

    /// A function of `workers.py`, as a worker that is named after the namespace that it works in.
    async fn worker(&self, function: &str, namespace: &str) -> Launch {
        self.sb.worker(namespace, &python("tests/e2e/run/workers.py", &[function, namespace]).await)
    }

    /// Makes a namespace with a ConfigMap for each name and input.
    async fn inputs(&self, namespace: &str, inputs: &[(&str, &str)]) {
        self.sb.api().create_namespace(namespace).await;
        let maps = inputs.iter().map(|(name, input)| config_map(namespace, name, json!({"input": input})));
        self.sb.api().create_all(maps.collect()).await;
    }

    async fn set(&self, key: &str, field: &str, value: &str) {
        self.sb.api().patch("v1", "ConfigMap", key, json!({"data": {field: value}})).await;
    }

    async fn output_is(&self, key: &str, output: &str) {
        eventually_eq(key, output, async || {
            self.sb.api().field("v1", "ConfigMap", key, "/data/output").await
        })
        .await;
    }
}
