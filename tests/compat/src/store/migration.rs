//! What today's build changes, once, in what a release has stored.

use std::collections::BTreeSet;
use std::path::Path;

use kubebus_faults::Runner;
use kubebus_faults::schedule::Who;
use kubebus_sandbox::eventually_eq;
use serde_json::{Value, json};

/// Stands for an address in the default range that no other pod has.
const OWN_IP: &str = "an IP of its own";

/// One worker's change to each object of a kind.
struct Migration {
    worker: &'static str,
    api_version: &'static str,
    kind: &'static str,
    change: fn(&mut Value),
}

const MIGRATIONS: [Migration; 3] = [
    Migration {
        worker: "lease-renewer",
        api_version: "v1",
        kind: "Node",
        change: |node| {
            node["metadata"]["labels"]["kubebus.io/simulated"] = json!("true");
            node["status"]["addresses"] = json!([{"type": "Hostname", "address": node["metadata"]["name"]}]);
        },
    },
    Migration {
        worker: "pod-simulator",
        api_version: "v1",
        kind: "Pod",
        change: |pod| {
            if pod["status"]["phase"] == "Running" && pod["spec"]["hostNetwork"] != true {
                pod["status"]["podIP"] = json!(OWN_IP);
                pod["status"]["podIPs"] = json!([{"ip": OWN_IP}]);
            }
        },
    },
    Migration {
        worker: "pps-reconciler",
        api_version: "apps.kruise.io/v1alpha1",
        kind: "PersistentPodState",
        change: |state| {
            if state["metadata"]["ownerReferences"].is_array() {
                state["metadata"]["annotations"]["kubebus.io/generated"] = json!("true");
            }
        },
    },
];

/// Each of today's workers makes its change, and no other. The release's then runs again, and must leave it.
pub async fn check(runner: &Runner<'_>, old: &Path, new: &Path) {
    for Migration { worker, api_version, kind, change } in MIGRATIONS {
        let objects = async || comparable(runner.sandbox().api().list(api_version, kind, "").await);
        let mut expected = objects().await;
        expected.iter_mut().for_each(change);
        let replicas = [Who::Both(worker)];
        for kubebus in [new, old] {
            runner.stop(&replicas).await;
            runner.start(&replicas, kubebus).await;
            eventually_eq(&format!("each {kind} to differ only by its migration"), expected.clone(), objects)
                .await;
        }
    }
}

/// Takes out what cannot be foretold.
fn comparable(mut objects: Vec<Value>) -> Vec<Value> {
    let mut ips = BTreeSet::new();
    for object in &mut objects {
        object["metadata"]["resourceVersion"] = Value::Null;
        object["metadata"]["managedFields"] = Value::Null;
        let ip = object["status"]["podIP"].as_str().unwrap_or_default().to_owned();
        if ip.starts_with("240.") && object["status"]["podIPs"] == json!([{"ip": ip}]) && ips.insert(ip) {
            object["status"]["podIP"] = json!(OWN_IP);
            object["status"]["podIPs"] = json!([{"ip": OWN_IP}]);
        }
    }
    objects
}
