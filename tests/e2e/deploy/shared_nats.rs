//! NATS as the chart configures it: as a cluster of its own, and as one account of a shared server.

use base64::prelude::{BASE64_STANDARD, Engine};
use kubebus_bus::{Bucket, Error};
use kubebus_sandbox::{Sandbox, Service, eventually, eventually_eq};
use serde_json::{Value, json};

use super::release::{NAMESPACE, Release, connect, items, text};
use crate::harness::Suite;

pub fn register(suite: &mut Suite) {
    suite.test(the_charts_three_servers_form_a_cluster_that_outlives_one);
    suite.test(two_clusters_share_one_nats_and_see_only_their_own);
}

async fn the_charts_three_servers_form_a_cluster_that_outlives_one() {
    let sandbox = crate::sandbox().without_control_plane().start().await;
    let release = Release::render(&sandbox, &[]).await;
    let nats = release.start_nats(&sandbox).await;
    let bus = connect(&release.login(&sandbox, "writer", &nats.url), "writer").await;
    let stream = "KV_kubebus_default_writer";
    eventually("a stream", async || {
        bus.ensure_stream(stream, "$KV.kubebus_default_writer.>", json!({})).await
    })
    .await;
    let info: Value =
        eventually("its settings", async || bus.api(&format!("STREAM.INFO.{stream}"), "").await).await;
    assert_eq!(info["config"]["num_replicas"], 3);

    nats.servers.iter().find(|server| info["cluster"]["leader"] == server.name()).unwrap().terminate().await;
    eventually("a write", async || Bucket::of(&bus, bus.identity()).put("key", &1).await).await;
}

const USERS: [&str; 4] = ["watcher", "writer", "lease-renewer", "operator"];

/// One Kubernetes cluster, whose release uses the shared NATS.
struct Tenant {
    name: &'static str,
    method: &'static str,
    release: Release,
    sandbox: Sandbox,
}

impl Tenant {
    async fn new(name: &'static str, method: &'static str, sandbox: Sandbox, nats: (&str, &str)) -> Self {
        let keys = USERS.map(|user| (user, nkeys::KeyPair::new_user()));
        let off = ["cluster-aggregator", "hash-checker", "leader-pool", "pod-simulator", "pps-reconciler"];
        let values = json!({
            "cluster": name,
            "crds": {"install": false},
            "workers": Value::from_iter(off.map(|worker| (worker, json!({"enabled": false})))),
            "nats": {"url": nats.0, "tls": {"caSecret": "our-ca"}, "auth": {
                "method": method,
                "publicKeys": Value::from_iter(keys.iter().map(|(user, key)| (*user, key.public_key()))),
            }},
        });
        let values = sandbox.write_file("values.json", &values.to_string());
        let mut release = Release::render(&sandbox, &["--values", values.to_str().unwrap()]).await;
        assert_eq!(release.all(&["StatefulSet", "MutatingWebhookConfiguration"]).count(), 0);
        sandbox.api().create_namespace(NAMESPACE).await;
        sandbox.api().create_all(release.objects.clone()).await;

        let secret = |name: &str, key: &str, value: &str| json!({"kind": "Secret", "metadata": {"name": name}, "data": {key: BASE64_STANDARD.encode(value)}});
        release.objects.push(secret("our-ca", "ca.crt", nats.1));
        for (user, key) in keys.iter().filter(|_| method == "nkey") {
            release.objects.push(secret(&format!("kubebus-user-{user}"), "nkey", &key.seed().unwrap()));
        }
        Self { name, method, release, sandbox }
    }

    fn credential(&self, user: &str) -> String {
        self.release.data("Secret", &format!("kubebus-user-{user}"))[self.method].clone()
    }

    fn account(&self) -> String {
        self.release.data("ConfigMap", "kubebus-nats-account")["account.conf"].clone()
    }

    async fn run(&self, url: &str) -> Vec<Service> {
        let mut services = Vec::new();
        for component in &USERS[..3] {
            services.push(self.release.launch(&self.sandbox, component, url).await.spawn());
        }
        let api = self.sandbox.api();
        api.create_nodes(self.name, 2).await;
        eventually_eq("Ready nodes", 2, async || api.ready_nodes().await).await;
        services
    }

    /// The flags of this tenant's operator, pointed at `cluster`.
    fn operator(&self, cluster: &str, url: &str) -> Vec<String> {
        let file = |name, content: &str| self.sandbox.write_file(name, content).display().to_string();
        let mut flags = vec![
            format!("--nats-url={url}"),
            format!("--cluster={cluster}"),
            format!("--nats-ca-file={}", file("ca.crt", &self.release.data("Secret", "our-ca")["ca.crt"])),
            format!("--nats-{}-file={}", self.method, file("credential", &self.credential("operator"))),
        ];
        flags.extend((self.method == "password").then(|| format!("--nats-user={}.operator", self.name)));
        flags
    }
}

async fn two_clusters_share_one_nats_and_see_only_their_own() {
    let (first, second) = tokio::join!(crate::sandbox().start(), crate::sandbox().start());
    let url = first.nats_url().replace("nats://", "tls://");
    let ca = std::fs::read_to_string(first.ca_file()).unwrap();
    let (east, west) = tokio::join!(
        Box::pin(Tenant::new("east", "password", first, (&url, &ca))),
        Box::pin(Tenant::new("west", "nkey", second, (&url, &ca))),
    );
    let server = east.sandbox.nats();
    let certificate = east.sandbox.certificate("nats");
    let passwords = USERS.map(|user| {
        format!("KUBEBUS_EAST__{}: {}\n", user.to_uppercase().replace('-', "_"), east.credential(user))
    });
    server.stop().await;
    server.configure(&format!(
        "tls {{ cert_file: {}, key_file: {} }}\n{}accounts {{\n{}{}}}",
        json!(certificate.cert),
        json!(certificate.key),
        passwords.concat(),
        east.account(),
        west.account(),
    ));
    server.start().await;
    let _services = tokio::join!(Box::pin(east.run(&url)), Box::pin(west.run(&url)));

    for (own, other) in [(&east, &west), (&west, &east)] {
        let bus = connect(&own.operator(own.name, &url), "operator").await;
        let listed: Value = bus.api("STREAM.LIST", "").await.unwrap();
        let streams = Vec::from_iter(items(&listed["streams"]).map(|stream| text(&stream["config"]["name"])));
        assert!(streams.len() > 3 && streams.iter().all(|name| name.contains(own.name)), "{streams:?}");
        let theirs = bus.stream_state(&format!("kubebus_{}_feed_Node", other.name)).await;
        assert!(matches!(theirs, Err(Error::NoStream)), "{theirs:?}");

        let nodes = format!("kubebus_{}_feed_Node", own.name);
        let filter = json!({"subjects_filter": ">"}).to_string();
        let info: Value = bus.api(&format!("STREAM.INFO.{nodes}"), filter).await.unwrap();
        let subjects = info["state"]["subjects"].as_object().unwrap().keys();
        let last_tokens = Vec::from_iter(subjects.filter_map(|subject| subject.rsplit('.').next()));
        assert_eq!(last_tokens, [&format!("{}-0", own.name), &format!("{}-1", own.name), "mark"]);

        let leases = own.sandbox.api().list("coordination.k8s.io/v1", "Lease", "kube-node-lease").await;
        assert!(leases.iter().all(|lease| text(&lease["metadata"]["name"]).starts_with(own.name)));
    }
}
