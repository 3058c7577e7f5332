//! The sandbox itself: other tests are only as good as the faults that it injects.

use std::path::Path;
use std::time::Duration;

use async_nats::jetstream::{self, stream};
use futures::StreamExt;
use http::Method;
use kubebus_sandbox::{Api, Sandbox, condition, eventually, eventually_eq, simulated_node};
use serde_json::{Value, json};

use crate::harness::{Group, Suite};
use crate::sandbox;

const WIDGETS: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions:
  - name: v1
    served: true
    storage: true
    subresources: {status: {}}
    schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
---
apiVersion: example.com/v1
kind: Widget
metadata: {name: one}
spec: {size: 1}
";

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(with_controllers, |sb| sb)
            .shared(any_kind_can_be_written_and_watched)
            .shared(rbac_decides_and_the_audit_log_names_the_caller)
            .shared(pods_are_made_and_scheduled)
            .shared(a_silent_node_goes_unknown)
            .shared(kubectl_reaches_the_api_server)
            .shared(a_process_can_be_measured)
            .shared(a_proxy_can_cut_off_the_api_server),
    );
    suite.test(etcd_can_be_compacted_and_rolled_back);
    suite.test(nats_can_be_killed_rolled_back_and_wiped);
    suite.test(a_nats_cluster_outlives_one_node);
    suite.test(nats_takes_users_and_tls_and_can_lack_jetstream);
    suite.test(a_service_can_be_stopped_restarted_and_read);
    suite.test(nothing_outlives_a_killed_test);
}

fn config_map(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}})
}

async fn with_controllers() -> Sandbox {
    sandbox().node_grace(Duration::from_secs(5)).scheduler().audit_log().start().await
}

async fn kubectl_reaches_the_api_server(sb: &Sandbox) {
    sb.api().create_namespace("seen").await;
    assert_eq!(sb.kubectl(["get", "namespace", "seen", "-o=name"]).await.success(), "namespace/seen\n");
}

async fn a_process_can_be_measured(sb: &Sandbox) {
    let server = sb.control_plane().api_server();
    assert!(server.peak_rss() > 50_000_000 && server.cpu_time() > Duration::from_millis(100));
}

async fn a_proxy_can_cut_off_the_api_server(sb: &Sandbox) {
    let (proxy, kubeconfig) = sb.control_plane().proxy().await;
    let proxied = Api::connect(&kubeconfig).await;
    proxied.request(Method::GET, "/version", None).await.unwrap();
    proxy.cut();
    assert_eq!(proxied.request(Method::GET, "/version", None).await.unwrap_err().code, 0);
}

async fn any_kind_can_be_written_and_watched(sb: &Sandbox) {
    let api = sb.api();
    let (version, kind, key) = ("example.com/v1", "Widget", "default/one");
    api.apply_yaml(WIDGETS).await;
    let events = api.watch(version, kind, "default").await;
    api.patch(version, kind, key, json!({"spec": {"size": 2}})).await;
    api.patch_status(version, kind, key, json!({"status": {"size": 2}})).await;
    assert_eq!(api.field(version, kind, key, "/status/size").await, 2);
    assert_eq!(api.list(version, kind, "").await[0]["spec"]["size"], 2);
    assert!(api.delete(version, kind, key).await);
    assert_eq!(api.get(version, kind, key).await, None);
    let types: Vec<_> = events.take(3).map(|event| event["type"].clone()).collect().await;
    assert_eq!(types, ["MODIFIED", "MODIFIED", "DELETED"]);
    let creates = [("resource", "widgets"), ("verb", "APPLY")];
    assert_eq!(api.metrics().await.sum("apiserver_request_total", &creates), 1.0);

    let role = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "a b:*"}});
    api.create(role).await;
    assert!(api.get("rbac.authorization.k8s.io/v1", "ClusterRole", "a b:*").await.is_some());
}

async fn rbac_decides_and_the_audit_log_names_the_caller(sb: &Sandbox) {
    let plane = sb.control_plane();
    let robot = plane.service_account_kubeconfig("default", "robot").await;
    for (user, kubeconfig) in
        [("system:serviceaccount:default:robot", robot), ("guest", plane.user_kubeconfig("guest", None))]
    {
        let refusal = Api::connect(&kubeconfig).await.try_create(config_map("mine")).await.unwrap_err();
        assert_eq!(refusal.code, 403, "{refusal}");
        let recorded = |event: &Value| event["user"]["username"] == user && event["verb"] == "create";
        eventually("an audit event", async || plane.audit_log().iter().any(recorded)).await;
    }
}

async fn pods_are_made_and_scheduled(sb: &Sandbox) {
    let api = sb.api();
    api.create_namespace("work").await;
    let mut node = simulated_node("roomy");
    node["status"] = json!({"capacity": {"pods": "10"}});
    api.create(node).await;
    api.apply_yaml(
        "
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: web, namespace: work}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec: {containers: [{name: web, image: web}], tolerations: [{operator: Exists}]}
",
    )
    .await;
    eventually_eq("the pod's node", "roomy", async || {
        api.field("v1", "Pod", "work/web-0", "/spec/nodeName").await
    })
    .await;
}

async fn a_silent_node_goes_unknown(sb: &Sandbox) {
    let api = sb.api();
    assert_eq!(api.create_nodes("silent", 1).await, ["silent-0"]);
    eventually_eq("the node's Ready", "Unknown", async || {
        condition(&api.get("v1", "Node", "silent-0").await.unwrap(), "Ready")["status"].clone()
    })
    .await;
}

async fn etcd_can_be_compacted_and_rolled_back() {
    let sb = sandbox().start().await;
    let api = sb.api();
    let plane = sb.control_plane();
    let old = api.create(config_map("old")).await["metadata"]["resourceVersion"].as_str().unwrap().to_owned();
    let snapshot = plane.snapshot_etcd().await;
    api.create(config_map("new")).await;
    plane.compact_etcd().await;
    plane.restart_api_server().await;
    let at_old = format!("/api/v1/configmaps?resourceVersionMatch=Exact&resourceVersion={old}");
    assert_eq!(api.request(Method::GET, &at_old, None).await.unwrap_err().code, 410);

    plane.restore_etcd(&snapshot).await;
    assert!(api.get("v1", "ConfigMap", "default/old").await.is_some());
    assert_eq!(api.get("v1", "ConfigMap", "default/new").await, None);
}

async fn connect(sb: &Sandbox) -> jetstream::Context {
    let urls: Vec<_> = sb.nats().nodes().iter().map(|node| node.url()).collect();
    jetstream::new(async_nats::connect(urls).await.unwrap())
}

async fn stored(sb: &Sandbox) -> Option<bytes::Bytes> {
    let stream = connect(sb).await.get_stream("test").await.ok()?;
    Some(stream.get_last_raw_message_by_subject("test").await.ok()?.payload)
}

async fn store(sb: &Sandbox, value: &'static str) {
    let bus = connect(sb).await;
    let config =
        stream::Config { name: "test".into(), num_replicas: sb.nats().nodes().len(), ..Default::default() };
    eventually("a stream", async || bus.get_or_create_stream(config.clone()).await).await;
    eventually("an ack", async || bus.publish("test", value.into()).await?.await).await;
}

async fn nats_can_be_killed_rolled_back_and_wiped() {
    let sb = sandbox().without_control_plane().start().await;
    store(&sb, "old").await;
    let snapshot = sb.nats().snapshot().await;
    store(&sb, "new").await;
    sb.nats().kill();
    assert!(async_nats::connect(sb.nats_url()).await.is_err());
    sb.nats().start().await;
    assert_eq!(stored(&sb).await.unwrap(), "new");
    sb.nats().restore(&snapshot).await;
    assert_eq!(stored(&sb).await.unwrap(), "old");
    sb.nats().wipe().await;
    assert_eq!(stored(&sb).await, None);
}

async fn a_nats_cluster_outlives_one_node() {
    let sb = sandbox().without_control_plane().nats_nodes(3).start().await;
    store(&sb, "kept").await;
    sb.nats().nodes()[0].stop().await;
    assert_eq!(eventually("the value", async || stored(&sb).await).await, "kept");
    sb.nats().nodes()[0].start().await;
    assert_eq!(sb.nats().nodes()[0].monitor("varz").await["cluster"]["name"], "sandbox");
}

async fn nats_takes_users_and_tls_and_can_lack_jetstream() {
    let users = "authorization { user: ada, password: secret }";
    let sb =
        sandbox().without_control_plane().without_jetstream().nats_tls().nats_config(users).start().await;
    let trusting = || async_nats::ConnectOptions::new().add_root_certificates(sb.ca_file().into());
    assert!(trusting().connect(sb.nats_url()).await.is_err());
    let client = trusting().user_and_password("ada".into(), "secret".into()).connect(sb.nats_url()).await;
    let info = client.unwrap().server_info();
    assert!(info.tls_required && !info.jetstream);
}

async fn a_service_can_be_stopped_restarted_and_read() {
    let sb = sandbox().without_control_plane().start().await;
    let script = "trap 'exit 7' TERM; echo \"up on $NATS_URL\"; while :; do sleep 0.1; done";
    let mut service = sb.command("sh", ["-c", script]).spawn();
    assert_eq!(service.logged("up on").await, format!("up on {}", sb.nats_url()));
    service.pause();
    assert_eq!(service.terminate().await.code(), Some(7));
    service.restart();
    service.logged("up on").await;
    assert!(service.is_running() && !service.is_ready().await);

    let output = sb.command("sh", ["-c", "echo out; echo err >&2; exit 3"]).output().await;
    assert_eq!((output.code, &*output.stdout, &*output.stderr), (Some(3), "out\n", "err\n"));
}

fn is_alive(pid: &str) -> bool {
    // A zombie, which waits only for init to reap it, has an empty command line.
    std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty())
}

/// The test runs a copy of itself, which starts a sandbox and is then killed.
async fn nothing_outlives_a_killed_test() {
    let sb = sandbox().without_control_plane().start().await;
    if std::env::var_os("BE_THE_VICTIM").is_some() {
        let parent = sb.command("sh", ["-c", "sleep 600 & echo $!; wait"]).spawn();
        let grandchild = parent.logged("").await;
        let server = sb.nats().nodes()[0].process();
        server.pause();
        println!("\nleft;{};{grandchild};{}", server.pid(), sb.dir().display());
        return tokio::time::sleep(kubebus_sandbox::PATIENCE).await;
    }
    let args = ["--exact", "sandbox::nothing_outlives_a_killed_test", "--nocapture"];
    let mut victim = sb.command(std::env::current_exe().unwrap(), args).env("BE_THE_VICTIM", "1");
    if let Some(cache) = std::env::var_os("KUBEBUS_CACHE_DIR") {
        victim = victim.env("KUBEBUS_CACHE_DIR", cache);
    }
    let victim = victim.spawn();
    let line = victim.logged("left;").await;
    let [_, server, grandchild, dir] = line.splitn(4, ';').collect::<Vec<_>>()[..] else { panic!("{line}") };
    let remains = || [is_alive(server), is_alive(grandchild), Path::new(dir).exists()];
    assert_eq!(remains(), [true; 3]);
    victim.kill();
    eventually_eq("the server, grandchild and directory", [false; 3], async || remains()).await;
}
