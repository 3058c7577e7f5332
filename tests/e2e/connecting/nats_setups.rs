//! NATS as people run it: hosted, behind a leaf node, and over WebSockets or TLS alone.

use std::path::PathBuf;

use kubebus_sandbox::{Launch, Port, Sandbox, Service};
use nix::sys::signal::Signal;
use serde_json::json;

use super::{pipeline, works};
use crate::foundation::config_map;
use crate::harness::Group;

pub fn add(group: Group<Sandbox>) -> Group<Sandbox> {
    group
        .shared(an_account_that_requires_max_bytes_works_and_drops_no_object)
        .shared(a_leaf_node_serves_with_its_own_jetstream)
        .shared(a_leaf_node_serves_with_the_hubs_domain)
        .shared(websockets_work)
        .shared(a_server_that_begins_with_tls_is_named_and_then_works)
}

/// A nats-server with a configuration of its own.
pub struct Server {
    process: Service,
    file: PathBuf,
    port: Port,
}

impl Server {
    pub async fn start(sb: &Sandbox, config: &str) -> Self {
        let (file, port) = (sb.write_file("nats.conf", config), Port::reserve());
        let address = ["--addr=127.0.0.1".into(), format!("--port={}", port.number())];
        let process = sb.command("nats-server", address).arg("--config").arg(&file).spawn();
        process.logged("Server is ready").await;
        Self { process, file, port }
    }

    pub fn reload(&self, config: &str) {
        std::fs::write(&self.file, config).unwrap();
        self.process.signal(Signal::SIGHUP);
    }

    pub fn serve(&self, launch: Launch) -> Launch {
        launch.nats_url(format!("nats://{}", self.port))
    }
}

/// The configuration of JetStream, with a new store.
pub fn jetstream(sb: &Sandbox, more: &str) -> String {
    format!("jetstream {{ store_dir: {}, {more} }}\n", json!(tempfile::tempdir_in(sb.dir()).unwrap().keep()))
}

async fn an_account_that_requires_max_bytes_works_and_drops_no_object(sb: &Sandbox) {
    let account = "accounts { A { jetstream { max_bytes_required: true }, users: [{user: a, password: a}] } }\nno_auth_user: a";
    let server = Server::start(sb, &(jetstream(sb, "") + account)).await;
    let up = server.serve(pipeline(sb, "hosted")).env("KUBEBUS_NATS_STREAM_MIB", "1").spawn();
    works(sb, &up).await;

    sb.api().create_namespace("hosted").await;
    let maps = (0..30).map(|n| config_map("hosted", &format!("m{n}"), json!({"text": "a".repeat(50_000)})));
    sb.api().create_all(maps.collect()).await;
    let _tail = server.serve(sb.kubebus(["tail", "cm", "-n", "hosted", "--cluster=hosted"])).spawn();
    up.logged("raise the watcher's --nats-stream-mib").await;
    assert!(!up.log().lines().any(|line| line.contains("ConfigMap") && line.contains("is live")));
}

/// A hub with the domain `hub`, and a leaf node of it.
async fn hub_and_leaf(sb: &Sandbox, leaf: &str) -> ([Server; 2], Port) {
    let port = Port::reserve();
    let hub =
        Server::start(sb, &format!("{}leafnodes {{ listen: \"{port}\" }}", jetstream(sb, "domain: hub")))
            .await;
    let leaf =
        Server::start(sb, &format!("{leaf}leafnodes {{ remotes: [{{url: \"nats://{port}\"}}] }}")).await;
    ([hub, leaf], port)
}

async fn a_leaf_node_serves_with_its_own_jetstream(sb: &Sandbox) {
    let ([_hub, leaf], _port) = hub_and_leaf(sb, &jetstream(sb, "domain: edge")).await;
    let up = leaf.serve(pipeline(sb, "edge")).spawn();
    works(sb, &up).await;
    let findings = leaf.serve(sb.kubebus(["doctor", "--cluster=edge"])).output().await.success();
    assert!(findings.contains("NATS is a single server"), "{findings}");
}

async fn a_leaf_node_serves_with_the_hubs_domain(sb: &Sandbox) {
    let ([_hub, leaf], _port) = hub_and_leaf(sb, "").await;
    let status = || leaf.serve(sb.kubebus(["status", "--cluster=spoke"]));
    for launch in [status(), status().env("KUBEBUS_NATS_DOMAIN", "hob")] {
        let output = launch.output().await;
        assert!(output.code != Some(0) && output.stderr.contains("--nats-domain"), "{output:?}");
    }
    let up = leaf.serve(pipeline(sb, "spoke")).env("KUBEBUS_NATS_DOMAIN", "hub").spawn();
    works(sb, &up).await;
    assert!(status().arg("--nats-domain=hub").output().await.success().contains("lease-renewer"));
    leaf.serve(sb.kubebus(["doctor", "--cluster=spoke", "--nats-domain=hub"])).output().await.success();
}

async fn websockets_work(sb: &Sandbox) {
    let port = Port::reserve();
    let websocket = format!("websocket {{ listen: \"{port}\", no_tls: true }}");
    let _server = Server::start(sb, &(jetstream(sb, "") + &websocket)).await;
    let up = || pipeline(sb, "socket").nats_url(format!("ws://{port}"));
    works(sb, &up().spawn()).await;
    let output = up().env("KUBEBUS_NATS_CA_FILE", sb.ca_file()).output().await;
    assert!(output.code == Some(1) && output.stderr.contains("wss://"), "{output:?}");
}

async fn a_server_that_begins_with_tls_is_named_and_then_works(sb: &Sandbox) {
    let own = sb.certificate("nats");
    let tls = format!(
        "tls {{ cert_file: {}, key_file: {}, handshake_first: true, timeout: 60 }}",
        json!(own.cert),
        json!(own.key)
    );
    let server = Server::start(sb, &(jetstream(sb, "") + &tls)).await;
    let launch = |launch| server.serve(launch).env("KUBEBUS_NATS_CA_FILE", sb.ca_file());
    let output = launch(sb.kubebus(["status"])).output().await;
    assert!(output.stderr.contains("--nats-tls-first"), "{output:?}");
    works(sb, &launch(pipeline(sb, "handshake")).arg("--nats-tls-first").spawn()).await;
}
