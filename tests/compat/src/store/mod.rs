//! What a release has stored in NATS and in Kubernetes opens whole in today's build.
//!
//! The release works through the fault suite's workload. Then it stops, NATS restarts from its files, and
//! today's build takes over while no input changes. Migrations are checked apart, so that nothing else may be written.

mod client;
mod holds;
mod migration;

use std::collections::BTreeMap;
use std::path::Path;

use kubebus_faults::schedule::{SERVICES, Who};
use kubebus_faults::{Checked, Runner, run_script};
use kubebus_sandbox::{Sandbox, eventually};
use serde_json::{Value, json};

use self::client::Client;
use self::holds::Holds;
use crate::Verdict;
use crate::json::{entries, items, text};
use crate::release::Release;
use crate::today::Today;

const SEED: u64 = 1;
/// One object of the workload for each worker that leaves audit records, and that worker.
const AUDITED: [(&str, &str); 6] = [
    ("cluster/c0", "cluster-aggregator"),
    ("pod/agent-node-0", "hash-checker"),
    ("pod/noted-0", "pod-simulator"),
    ("persistentpodstate/noted", "pps-reconciler"),
    ("node/node-0", "lease-renewer"),
    ("configmap/counted", "pool-faults"),
];
/// The kinds in which nothing changes at rest, with their namespaces.
const STEADY: [(&str, &str, &str); 5] = [
    ("v1", "Node", ""),
    ("v1", "Pod", ""),
    ("v1", "ConfigMap", "kube-system"),
    ("cluster.x-k8s.io/v1beta2", "Cluster", ""),
    ("apps.kruise.io/v1alpha1", "PersistentPodState", ""),
];

pub async fn check(release: &Release, today: &Today) -> Verdict {
    let old = release.kubebus();
    let mut shown = String::new();
    let script = async |runner: &Runner| {
        shown = script(runner, &old, today.kubebus()).await?;
        Ok(())
    };
    run_script(Sandbox::builder().kubebus(&old), SEED, &holds::WRITER_FLAGS, script).await?;
    Ok(shown)
}

async fn script(runner: &Runner<'_>, old: &Path, new: &Path) -> Checked<String> {
    let sandbox = runner.sandbox();
    let holds = Holds::make(sandbox, old).await;
    runner.under_load("the release fills the store", async {}).await?;
    eventually("the controller manager to finish with the new nodes", async || {
        sandbox.api().list("v1", "Node", "").await.iter().all(|node| node["spec"]["taints"].is_null())
    })
    .await;
    migration::check(runner, old, new).await;
    let records = audit_records(sandbox, old).await;
    let objects = steady_objects(sandbox).await;
    let messages = Client::connect(sandbox, "my-reader").await.feed_messages().await;
    let status = settled_status(sandbox, old).await;
    assert_kept("status, on the running release", &status, &settled_status(sandbox, new).await);

    // The release's publishers outlast the rest, since an index of manifests counts only while it is refreshed.
    let publishers = [Who::Both("manifests")];
    let others = Vec::from_iter(SERVICES.map(Who::Both).into_iter().filter(|who| !publishers.contains(who)));
    let take_over = async || {
        runner.stop(&others).await;
        sandbox.nats().stop().await;
        sandbox.nats().start().await;
        runner.start(&others, new).await;
        manifests_match_their_mirrors(sandbox, new).await;
        runner.stop(&publishers).await;
        runner.start(&publishers, new).await;
        manifests_match_their_mirrors(sandbox, new).await;
    };
    runner.rest(take_over).await?;
    runner.converge().await?;

    assert_kept("why", &records, &audit_records(sandbox, new).await);
    holds.still_stand(sandbox, new).await;
    let new_status = settled_status(sandbox, new).await;
    assert_kept("status", &status["feeds"], &new_status["feeds"]);
    assert_eq!(new_status["pool"]["lease"], status["pool"]["lease"]);
    let [old_term, new_term] = [&status, &new_status].map(|it| it["pool"]["term"].as_u64().unwrap());
    assert!(new_term > old_term, "the pool's term went from {old_term} to {new_term}");
    assert_kept("the API server", &objects, &steady_objects(sandbox).await);
    let kept = kept_messages(&messages, &Client::connect(sandbox, "my-reader").await.feed_messages().await);

    holds.can_be_ended(sandbox, new).await;
    runner.under_load("today's build carries on", async {}).await?;
    let records: usize = entries(&records).map(|(_, records)| entries(records).count()).sum();
    let objects = entries(&objects).count();
    Ok(format!("{records} audit records, {objects} objects, {kept} feed messages, 2 holds and a pool's term"))
}

/// The JSON that a command prints.
async fn report(sandbox: &Sandbox, kubebus: &Path, args: &[&str]) -> Value {
    let run = async || {
        let output = sandbox.command(kubebus, args).arg("--output=json").output().await;
        if output.code == Some(0) { Ok(output.stdout) } else { Err(output) }
    };
    serde_json::from_str(&eventually(&format!("kubebus {args:?} to succeed"), run).await).expect("JSON")
}

/// What `why` says about each audited object, by the time of each write.
async fn audit_records(sandbox: &Sandbox, kubebus: &Path) -> Value {
    let mut all = json!({});
    for (object, worker) in AUDITED {
        let records = report(sandbox, kubebus, &["why", object, "--limit=200"]).await;
        assert!(items(&records).any(|record| record["worker"] == worker), "no write of {object} by {worker}");
        for record in items(&records) {
            all[object][text(&record["time"])] = record.clone();
        }
    }
    all
}

/// The objects whole, so with their resourceVersions, mirror hashes and pod records.
async fn steady_objects(sandbox: &Sandbox) -> Value {
    let mut all = json!({});
    for (api_version, kind, namespace) in STEADY {
        for object in sandbox.api().list(api_version, kind, namespace).await {
            let key = format!("{kind} {}", text(&object["metadata"]["name"]));
            all[key] = object;
        }
    }
    assert!(all["Pod agent-node-0"]["metadata"]["annotations"]["kubernetes.io/config.hash"].is_string());
    assert!(all["PersistentPodState noted"]["status"]["podStates"]["noted-0"]["nodeName"].is_string());
    assert!(all["ConfigMap kubebus-holds"].is_object());
    all
}

/// The parts of `status` that stay the same at rest, once the feeds are complete and the pool has a leader.
async fn settled_status(sandbox: &Sandbox, kubebus: &Path) -> Value {
    let settled = async || {
        let status = report(sandbox, kubebus, &["status"]).await;
        let pool = &status["pools"][0];
        let mut feeds = json!({});
        let mut complete = true;
        for feed in items(&status["feeds"]) {
            complete &= ["live", "not-served"].contains(&text(&feed["state"]));
            feeds[text(&feed["id"])] =
                json!({"feed": feed["feed"], "state": feed["state"], "objects": feed["objects"]});
        }
        // The count comes from the feed's last mark, which may be older than the last change.
        complete &= feeds["Pod"]["objects"] == sandbox.api().list("v1", "Pod", "").await.len();
        if !complete || !pool["term"].is_u64() {
            return Err(status.to_string());
        }
        let pool = json!({"lease": pool["lease"], "term": pool["term"], "leader": pool["leader"]});
        Ok(json!({"feeds": feeds, "pool": pool, "holds": status["guards"]["holds"]}))
    };
    eventually("complete feeds and a pool with a leader", settled).await
}

async fn manifests_match_their_mirrors(sandbox: &Sandbox, kubebus: &Path) {
    let nodes = sandbox.api().list("v1", "Node", "").await;
    let published = nodes.iter().filter(|node| node["metadata"]["labels"]["type"] == "kwok").count();
    let clean = async || {
        let output = sandbox.command(kubebus, ["manifests", "check"]).output().await;
        if output.stdout == format!("No findings on {published} nodes.\n") { Ok(()) } else { Err(output) }
    };
    eventually("the published manifests to match their mirror pods", clean).await;
}

/// Checks that no object was published again at the same resourceVersion, and counts those that stayed.
fn kept_messages(before: &BTreeMap<String, u64>, after: &BTreeMap<String, u64>) -> usize {
    let mut kept = 0;
    // Leases are renewed, and a new leader stamps its term on the pool's ConfigMaps.
    let may_change = |message: &str| message.contains(".obj.Lease") || message.contains(".obj.ConfigMap");
    for (message, sequence) in before.iter().filter(|(message, _)| !may_change(message)) {
        assert_eq!(after.get(message), Some(sequence), "the stream sequence of {message}");
        kept += 1;
    }
    assert!(kept > 0, "the release left no object in a feed");
    kept
}

#[track_caller]
fn assert_kept(source: &str, before: &Value, after: &Value) {
    if let Some(difference) = missing(before, after, "") {
        panic!("{source} differs from what the release had: {difference}");
    }
}

/// The first value of `before` that `after` lacks. A later build may add fields to a map.
fn missing(before: &Value, after: &Value, path: &str) -> Option<String> {
    match (before, after) {
        (Value::Object(fields), Value::Object(_)) => {
            fields.iter().find_map(|(name, value)| missing(value, &after[name], &format!("{path}/{name}")))
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            (0..old.len()).find_map(|index| missing(&old[index], &new[index], &format!("{path}/{index}")))
        }
        _ => (before != after).then(|| format!("{path} was {before}, and is {after}")),
    }
}
