//! hash-checker, `manifests publish` and `manifests check`.

mod audit;
mod faults;
mod manage;

use std::{fs, path::PathBuf, time::Duration};

use kubebus_sandbox::{Sandbox, Service, consistently, eventually};
use serde_json::{Value, json};

use crate::harness::Suite;

const MIRROR: &str = "/metadata/annotations/kubernetes.io~1config.mirror";

pub fn register(suite: &mut Suite) {
    faults::register(suite);
    audit::register(suite);
    manage::register(suite);
    suite.test(two_publishers_of_one_directory_do_not_fight);
}

fn manifest(namespace: &str, name: &str) -> String {
    format!(
        "apiVersion: v1
kind: Pod
metadata:
  name: {name}
  namespace: {namespace}
  labels:
    tier: one
spec:
  terminationGracePeriodSeconds: 1
  hostNetwork: true
  containers:
  - name: main
    image: app:1
"
    )
}

/// A static pod directory with its publisher.
struct Directory {
    path: PathBuf,
    publisher: Service,
}

impl Directory {
    /// `scope` is `--node=NAME` or `--node-selector=SELECTOR`.
    async fn publish(sb: &Sandbox, scope: &str, files: &[(&str, &str)]) -> Self {
        Self::scanned(sb, scope, files, "1h").await
    }

    async fn scanned(sb: &Sandbox, scope: &str, files: &[(&str, &str)], every: &str) -> Self {
        let path = tempfile::tempdir_in(sb.dir()).unwrap().keep();
        files.iter().for_each(|(name, text)| fs::write(path.join(name), text).unwrap());
        let command =
            sb.kubebus(["manifests", "publish", scope, "--scan-interval", every, "--dir"]).arg(&path);
        Self { publisher: command.without_env("KUBECONFIG").name(scope).start().await, path }
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::write(self.path.join(name), text).unwrap();
    }

    fn remove(&self, name: &str) {
        fs::remove_file(self.path.join(name)).unwrap();
    }
}

/// The exit code and the findings of `manifests check`, for one node or, with "", for all.
async fn check(sb: &Sandbox, node: &str) -> (i32, Vec<Value>) {
    let only = (!node.is_empty()).then(|| format!("--node={node}"));
    let command = sb.kubebus(["manifests", "check", "-o", "json"].into_iter().chain(only.as_deref()));
    let output = command.without_env("KUBECONFIG").output().await;
    (output.code.unwrap(), serde_json::from_str(&output.stdout).expect(&output.stderr))
}

/// Waits for this exit code and exactly these findings, each given as its kind and a part of its detail.
async fn expect(sb: &Sandbox, node: &str, code: i32, expected: &[(&str, &str)]) -> Vec<Value> {
    eventually(&format!("exit {code} and {expected:?} on node {node:?}"), async || {
        let (exit, findings) = check(sb, node).await;
        let found = |(kind, detail): &(&str, &str)| findings.iter().any(|found| is(found, kind, detail));
        let right = exit == code && findings.len() == expected.len() && expected.iter().all(found);
        if right { Ok(findings) } else { Err(json!([exit, findings]).to_string()) }
    })
    .await
}

fn is(found: &Value, kind: &str, detail: &str) -> bool {
    found["finding"] == kind && found["detail"].as_str().unwrap().contains(detail)
}

/// A mirror pod of `manifest(namespace, name)` as a kubelet sends it, with the kubelet's opaque hash.
fn kubelet_mirror(namespace: &str, name: &str, node: &str) -> Value {
    let hash = "0123456789abcdef0123456789abcdef";
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": format!("{name}-{node}"),
            "namespace": namespace,
            "labels": {"tier": "one"},
            "annotations": {
                "kubernetes.io/config.hash": hash,
                "kubernetes.io/config.mirror": hash,
                "kubernetes.io/config.seen": "2026-01-01T00:00:00.000000000Z",
                "kubernetes.io/config.source": "file",
            },
        },
        "spec": {
            "nodeName": node,
            "terminationGracePeriodSeconds": 1,
            "hostNetwork": true,
            "containers": [{"name": "main", "image": "app:1"}],
            "tolerations": [{"operator": "Exists", "effect": "NoExecute"}],
        },
    })
}

/// Makes a namespace whose LimitRange has defaults.
async fn limit(sb: &Sandbox, namespace: &str) {
    sb.api().create_namespace(namespace).await;
    let limits = json!({"type": "Container", "default": {"cpu": "20m", "memory": "64Mi"}, "defaultRequest": {"cpu": "5m"}});
    let metadata = json!({"namespace": namespace, "name": "defaults"});
    sb.api().create(json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": metadata, "spec": {"limits": [limits]}})).await;
}

/// The verb and status code of each write that kubebus sent for the pods with these names, less dry runs.
fn pod_writes(sb: &Sandbox, pods: impl Fn(&str) -> bool) -> Vec<(String, u64)> {
    let log = sb.control_plane().audit_log();
    let text = |entry: &Value, pointer| {
        entry.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned()
    };
    let ours = log.iter().filter(|entry| {
        text(entry, "/userAgent").starts_with("kubebus")
            && entry["objectRef"]["resource"] == "pods"
            && !["get", "list", "watch"].contains(&text(entry, "/verb").as_str())
            && !text(entry, "/requestURI").contains("dryRun")
            && pods(&text(entry, "/objectRef/name"))
    });
    ours.map(|entry| (text(entry, "/verb"), entry["responseStatus"]["code"].as_u64().unwrap())).collect()
}

async fn two_publishers_of_one_directory_do_not_fight() {
    let sb = crate::sandbox().start().await;
    let _writer = sb.start_services(["writer"]).await;
    let first = Directory::publish(&sb, "--node=a", &[("pod.yaml", &manifest("default", "pod"))]).await;
    let second = sb.kubebus(["manifests", "publish", "--node=a", "--dir"]).arg(&first.path).start().await;
    // Each refreshes the index within 3 s.
    consistently("neither warns", Duration::from_secs(4), async || {
        let logs = first.publisher.log() + &second.log();
        if logs.contains("someone else wrote first") { Err(logs) } else { Ok(()) }
    })
    .await;
}
