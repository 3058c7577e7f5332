//! `status`, `tail`, `why`, `doctor` and `completions`. Every command runs without a kubeconfig.

mod doctor;
mod status;
mod tail;
mod why;

use clap::Parser;
use kubebus_bus::Bus;
use kubebus_runtime::{Intent, Process, Target, Verb, Writer};
use kubebus_sandbox::{Launch, Sandbox, Service};
use serde_json::{Value, json};

use crate::harness::{Group, Suite};

/// Text that would clear the screen, colour what follows, and forge a line.
const HOSTILE: &str = "\x1b[2J\u{9b}31m\nforged";

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Rig::start, |rig| &rig.sandbox)
            .shared(why::a_clusters_ready_replicas_are_explained_by_its_machine_deployment)
            .shared(why::a_record_is_explained_by_its_pod_and_that_by_an_earlier_write)
            .shared(why::writes_and_refusals_have_their_fields)
            .shared(why::no_value_of_a_secret_is_recorded)
            .shared(tail::changes_come_with_their_fields)
            .shared(tail::a_closed_pipe_ends_it_quietly)
            .shared(tail::what_cannot_be_followed_is_an_error)
            .exclusive(status::services_feeds_and_traffic_are_listed)
            .exclusive(why::a_feed_spares_the_api_server_a_get)
            .exclusive(doctor::a_healthy_system_has_no_problem)
            .exclusive(why::no_watcher_is_needed)
            .exclusive(status::deaths_and_stalls_show_with_nobody_left_to_report_them),
    );
    doctor::register(suite);
    suite.test(completions_know_the_commands_and_their_flags);
}

fn operator(sandbox: &Sandbox, line: &str) -> Launch {
    sandbox.kubebus(line.split(' ')).without_env("KUBECONFIG")
}

async fn text(sandbox: &Sandbox, line: &str) -> String {
    operator(sandbox, line).output().await.success()
}

async fn json_of(sandbox: &Sandbox, line: &str) -> Value {
    let output = operator(sandbox, &format!("{line} -o json")).output().await;
    serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{line} gave no JSON: {}", output.stderr))
}

/// The standard error of a command that must fail.
async fn failure(sandbox: &Sandbox, line: &str) -> String {
    let output = operator(sandbox, line).output().await;
    assert_eq!((output.code, output.stdout.as_str()), (Some(1), ""), "{line}");
    output.stderr
}

fn service(sandbox: &Sandbox, line: &str) -> Launch {
    sandbox.kubebus(line.split(' ')).env("KUBEBUS_MEMBER_TIMEOUT", "5s")
}

async fn start<const N: usize>(sandbox: &Sandbox, lines: [&str; N]) -> [Service; N] {
    let services = lines.map(|line| service(sandbox, line).spawn());
    futures::future::join_all(services.iter().map(Service::ready)).await;
    services
}

fn bus_options(sandbox: &Sandbox) -> kubebus_bus::Options {
    Process::parse_from(["test", "--nats-url", &sandbox.nats_url()]).bus
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn assert_inert(output: &str) {
    assert!(output.contains(r"\u001b[2J\u009b31m\nforged"), "{output}");
    assert!(!output.contains(|c: char| c.is_control() && c != '\n'), "{output:?}");
}

fn patch(object: &Value, body: Value) -> Intent {
    let [uid, version] = ["uid", "resourceVersion"].map(|name| object["metadata"][name].as_str().unwrap());
    Intent::new(Verb::Patch, Target::of(object), body).against(uid, version)
}

fn config_map(namespace: &str, name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": namespace, "name": name}, "data": data})
}

/// A running system with one simulated node.
struct Rig {
    watcher: Service,
    renewer: Service,
    _others: [Service; 4],
    sandbox: Sandbox,
}

impl Rig {
    async fn start() -> Self {
        let sandbox = crate::sandbox().audit_log().start().await;
        sandbox.kubebus(["crds", "--install"]).output().await.success();
        let lines = [
            "watcher",
            "lease-renewer",
            "writer --allow-worker tester,clumsy --allow-kinds *,Secret",
            "pod-simulator",
            "pps-reconciler",
            "cluster-aggregator",
        ];
        let [watcher, renewer, others @ ..] = start(&sandbox, lines).await;
        sandbox.api().create_nodes("node", 1).await;
        Self { watcher, renewer, _others: others, sandbox }
    }
}

/// A client of the writer, under the name of a worker.
async fn client(sandbox: &Sandbox, worker: &str) -> Writer {
    Writer::new(Bus::connect_once(&bus_options(sandbox), worker).await.unwrap(), "1.2.3")
}

async fn completions_know_the_commands_and_their_flags() {
    let sandbox = crate::sandbox().without_control_plane().start().await;
    let script = sandbox.write_file("kubebus.bash", &text(&sandbox, "completions bash").await);
    let complete = r#". "$0"; COMP_WORDS=(kubebus status --wa); COMP_CWORD=2; _kubebus kubebus --wa status; echo "${COMPREPLY[@]}""#;
    let completed = sandbox.command("bash", ["-c", complete]).arg(script).output().await.success();
    assert_eq!(completed.trim(), "--watch");
}
