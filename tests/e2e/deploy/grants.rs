//! Each worker's job and each command, done with the chart's grants alone.

use std::fs;

use kubebus_sandbox::{eventually, eventually_eq, http_get, is_ready};
use serde_json::json;

use super::install::dry_run_pod;
use super::installation::Installation;
use super::release::{NAMESPACE, Release, text};

const STATE: (&str, &str) = ("apps.kruise.io/v1alpha1", "PersistentPodState");
const LEASE: (&str, &str) = ("coordination.k8s.io/v1", "Lease");

pub async fn a_pod_of_a_custom_workload_runs_and_is_pinned(it: &Installation) {
    let api = it.sandbox.api();
    let uid = api.field("example.com/v1", "ShardSet", "shop/ledger", "/metadata/uid").await;
    let owner = json!({"apiVersion": "example.com/v1", "kind": "ShardSet", "name": "ledger", "uid": uid, "controller": true});
    let successor = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"namespace": "shop", "name": "ledger-0", "ownerReferences": [owner]},
        "spec": {"containers": [{"name": "c", "image": "none"}]},
    });
    let mut pod = successor.clone();
    pod["spec"]["nodeName"] = "node-1".into();
    eventually("the pod to be admitted", async || api.try_create(pod.clone()).await).await;
    eventually_eq("the pod's record", json!("node-1"), async || {
        api.field(STATE.0, STATE.1, "shop/ledger", "/status/podStates/ledger-0/nodeName").await
    })
    .await;
    assert!(is_ready(&api.get("v1", "Pod", "shop/ledger-0").await.unwrap()));
    api.delete("v1", "Pod", "shop/ledger-0").await;
    eventually("the pod to go", async || api.get("v1", "Pod", "shop/ledger-0").await.is_none()).await;
    let pinned = eventually("its successor", async || dry_run_pod(&it.sandbox, &successor).await).await;
    assert_eq!(pinned["spec"]["nodeSelector"], json!({"kubernetes.io/hostname": "node-1"}));

    let off = json!({"metadata": {"annotations": {"kruise.io/auto-generate-persistent-pod-state": null}}});
    api.patch("example.com/v1", "ShardSet", "shop/ledger", off).await;
    eventually("the records to go", async || api.get(STATE.0, STATE.1, "shop/ledger").await.is_none()).await;
}

pub async fn a_manifest_is_mirrored(it: &Installation) {
    let file = Release::root(&it.sandbox, "manifests").join("manifests/web.json");
    for image in ["web:1", "web:2"] {
        let spec = json!({"containers": [{"name": "c", "image": image}]});
        let metadata = json!({"namespace": "shop", "name": "web"});
        fs::write(
            &file,
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}).to_string(),
        )
        .unwrap();
        eventually_eq("the mirror pod's image", json!(image), async || {
            it.sandbox.api().field("v1", "Pod", "shop/web-node-0", "/spec/containers/0/image").await
        })
        .await;
    }
    succeeds(it, &["manifests", "check", "--node=node-0"]).await;
}

pub async fn a_cluster_is_aggregated(it: &Installation) {
    eventually_eq("the control plane's replicas", json!(3), async || {
        let field = "/status/controlPlane/desiredReplicas";
        it.sandbox.api().field("cluster.x-k8s.io/v1beta2", "Cluster", "shop/east", field).await
    })
    .await;
}

pub async fn candidates_lead(it: &Installation) {
    let api = it.sandbox.api();
    let billing = it
        .kubebus("pool-billing", &["lead", "billing", "--lease-namespace=shop", "--lease-name=billing-lock"])
        .spawn();
    let dir = it.sandbox.dir().join("applied");
    fs::create_dir(&dir).unwrap();
    let manifest = "{apiVersion: v1, kind: ConfigMap, metadata: {namespace: shop, name: applied}}";
    fs::write(dir.join("config.yaml"), manifest).unwrap();
    let applier = it.kubebus("pool-applier", &["lead", "applier", "--apply", dir.to_str().unwrap()]).spawn();

    eventually("a holder of the Lease", async || {
        let holder = api.field(LEASE.0, LEASE.1, "shop/billing-lock", "/spec/holderIdentity").await;
        holder.as_str().is_some_and(|holder| !holder.is_empty())
    })
    .await;
    eventually("the applied object", async || api.get("v1", "ConfigMap", "shop/applied").await).await;
    tokio::join!(billing.terminate(), applier.terminate());
    eventually("the pool to be retired", async || {
        let output = it.kubebus("pool-applier", &["retire", "applier", "--unversioned"]).output().await;
        if output.code == Some(0) { Ok(()) } else { Err(output) }
    })
    .await;
    assert_eq!(api.get("v1", "ConfigMap", "shop/applied").await, None);
}

pub async fn a_ready_service_passes_its_probe(it: &Installation) {
    let probe = ["probe", "--http-addr", &it.services[0].http_address().to_string()];
    eventually("a probe", async || it.sandbox.kubebus(probe).output().await.code == Some(0)).await;
}

/// Runs a command as the operator until it succeeds, and gives what it printed.
async fn succeeds(it: &Installation, args: &[&str]) -> String {
    eventually(&args.join(" "), async || {
        let output = it.kubebus("operator", args).output().await;
        if output.code == Some(0) { Ok(output.stdout) } else { Err(output) }
    })
    .await
}

pub async fn the_operator_is_answered(it: &mut Installation) {
    succeeds(it, &["doctor"]).await;
    assert!(succeeds(it, &["status"]).await.contains("pps-reconciler"));
    assert!(succeeds(it, &["why", "node/node-0"]).await.contains("lease-renewer"));
    succeeds(it, &["retry", "lease-renewer", "node-0"]).await;
    assert!(succeeds(it, &["audit", "nodes"]).await.contains("lease-renewer"));
    for (path, part) in
        [("", "No problems"), ("audit?kind=no", "node-0"), ("object?kind=Node&name=node-0", "lease-renewer")]
    {
        let page = async || http_get(&format!("http://{}/{path}", it.console)).await;
        eventually(&format!("the console's /{path}"), async || {
            page().await.ok().filter(|page| page.contains(part))
        })
        .await;
    }
    assert!(!it.release.all(&["Service"]).any(|service| service["metadata"]["name"] == "kubebus-console"));
    let tail = it.kubebus("operator", &["tail", "nodes"]).spawn();
    tail.logged("following Node").await;
    it.sandbox.api().patch("v1", "Node", "node-1", json!({"metadata": {"labels": {"a": "b"}}})).await;
    tail.logged("node-1").await;
    succeeds(it, &["pause", "pod-simulator"]).await;
    let holds = it.sandbox.api().get("v1", "ConfigMap", &format!("{NAMESPACE}/kubebus-holds")).await;
    assert!(holds.unwrap()["data"].to_string().contains("pod-simulator"));
    succeeds(it, &["resume", "pod-simulator"]).await;
}

/// A service that retries, or has another way, would hide a missing grant. This looks at all that has
/// happened on the rig, so it comes before the scenarios that provoke refusals.
pub async fn nothing_is_refused(it: &mut Installation) {
    let log = it.nats.servers[0].log();
    let violations = Vec::from_iter(log.lines().filter(|line| line.contains("Violation")));
    assert!(violations.is_empty(), "{violations:#?}");

    let calls = it.sandbox.control_plane().audit_log();
    let forbidden = calls.iter().filter(|call| {
        call["responseStatus"]["code"] == 403 && text(&call["user"]["username"]).contains(NAMESPACE)
    });
    let forbidden = Vec::from_iter(forbidden.map(|call| &call["responseStatus"]["message"]));
    assert!(forbidden.is_empty(), "{forbidden:#?}");
    let author = format!("system:serviceaccount:{NAMESPACE}:kubebus-lease-renewer");
    assert!(
        calls.iter().any(|call| call["impersonatedUser"]["username"] == author && call["verb"] == "patch")
    );
}
