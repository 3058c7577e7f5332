//! A sandbox with the pipeline, two replicas of pps-reconciler, and both webhooks registered.

use kubebus_sandbox::{Api, Builder, Port, Sandbox, Service, eventually};
use serde_json::json;

use super::space::{ALPHA, HOST, Space, ZONE};

const WEBHOOKS: &str = include_str!("../../../services/pps-reconciler/webhooks.yaml");

pub struct Replica {
    pub service: Service,
    port: Port,
}

impl Replica {
    pub fn spawn(sandbox: &Sandbox, nats_url: &str) -> Self {
        let certificate = sandbox.certificate("pps-reconciler");
        let port = Port::reserve();
        let launch =
            sandbox.kubebus(["pps-reconciler", "--webhook-addr", &port.to_string()]).nats_url(nats_url);
        let launch =
            launch.arg("--webhook-cert").arg(certificate.cert).arg("--webhook-key").arg(certificate.key);
        Self { service: launch.spawn(), port }
    }
}

pub struct Rig {
    pub replicas: Vec<Replica>,
    pub watcher: Service,
    pub writer: Service,
    /// The version at which scenarios read and write PersistentPodStates.
    pub api_version: &'static str,
    pub sandbox: Sandbox,
}

impl Rig {
    /// One replica answers for pods and the other for PersistentPodStates, whichever of them owns the key.
    pub async fn start(builder: Builder) -> Self {
        let sandbox = builder.start().await;
        let replicas = [(); 2].map(|()| Replica::spawn(&sandbox, &sandbox.nats_url()));
        Self::around(sandbox, replicas.into()).await
    }

    /// Also makes the nodes `n1`, in zone `a`, and `n2`, in zone `b`, which nothing simulates.
    pub async fn around(sandbox: Sandbox, replicas: Vec<Replica>) -> Self {
        let [watcher, writer] = sandbox.start_services(["watcher", "writer"]).await;
        let rig = Self { replicas, watcher, writer, api_version: ALPHA, sandbox };
        rig.api().create_namespace("kruise-system").await;
        rig.node("n1", "a").await;
        rig.node("n2", "b").await;
        for replica in &rig.replicas {
            replica.service.ready().await;
        }
        let servers = Vec::from_iter(rig.replicas.iter().map(|replica| replica.port.address()));
        rig.sandbox.register_webhooks(WEBHOOKS, &servers).await;
        rig
    }

    pub fn api(&self) -> &Api {
        self.sandbox.api()
    }

    pub async fn space(&self, namespace: &'static str) -> Space<'_> {
        self.api().create_namespace(namespace).await;
        Space::new(self.api(), namespace, self.api_version)
    }

    pub async fn node(&self, name: &str, zone: &str) {
        let metadata = json!({"name": name, "labels": {HOST: name, ZONE: zone}});
        self.api().create(json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata})).await;
    }

    pub async fn install_own_crd(&self) {
        self.api().apply_yaml(&self.sandbox.kubebus(["crds"]).output().await.success()).await;
        self.accepts(ALPHA).await;
    }

    /// Waits until the validating webhook is called, and knows the PersistentPodStates of this version.
    pub async fn accepts(&self, api_version: &'static str) {
        let space = Space::new(self.api(), "default", api_version);
        let target = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "probe"}});
        let valid = space.state_for("probe", &target, space.requiring(&[ZONE]));
        let invalid = space.state_for("probe", &target, json!({}));
        eventually("the validating webhook to answer", async || {
            let answers = (space.dry_run(&valid).await, space.dry_run(&invalid).await);
            if matches!(answers, (Ok(_), Err(_))) { Ok(()) } else { Err(answers) }
        })
        .await;
    }

    /// Installs a kind in `demo.example.com`. With `scalable`, `spec.size` is its scale subresource.
    pub async fn install_custom_kind(&self, kind: &str, scalable: bool) {
        let plural = format!("{}s", kind.to_lowercase());
        let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        let mut version =
            json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}});
        if scalable {
            version["subresources"] =
                json!({"scale": {"specReplicasPath": ".spec.size", "statusReplicasPath": ".status.size"}});
        }
        let crd = json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.demo.example.com")},
            "spec": {
                "group": "demo.example.com",
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [version],
            },
        });
        self.api().install_crd(crd).await;
    }

    pub async fn whitelist(&self, kinds: &[&str]) {
        let entry = |kind| json!({"Group": "demo.example.com", "Version": "v1", "Kind": kind});
        self.write_whitelist(&json!({"workloads": kinds.iter().map(entry).collect::<Vec<_>>()}).to_string())
            .await;
    }

    pub async fn write_whitelist(&self, text: &str) {
        let metadata = json!({"namespace": "kruise-system", "name": "kruise-configuration"});
        let data = json!({"PPS_Watch_Custom_Workload_WhiteList": text});
        self.api()
            .apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}))
            .await;
    }
}
