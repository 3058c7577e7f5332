//! `kubebus crds`.

use kubebus_sandbox::{Api, Output, Port, Sandbox, eventually};
use serde_json::{Value, json};

use crate::harness::Suite;

const V1: &str = "apiextensions.k8s.io/v1";
const KIND: &str = "CustomResourceDefinition";
const CLUSTERS: &str = "clusters.cluster.x-k8s.io";

/// Every way in which kubectl writes a file's objects without deleting them first.
const WAYS: [&[&str]; 4] =
    [&["apply"], &["apply", "--server-side", "--force-conflicts"], &["replace"], &["create"]];

pub fn register(suite: &mut Suite) {
    suite.test(our_crds_install_and_update_but_never_replace_another_projects);
    suite.test(a_cluster_that_cannot_be_asked_is_an_error_and_prints_nothing);
}

/// Cluster API's own CRD, as far as kubebus can tell.
fn theirs(conversion: Value) -> String {
    let schema = json!({"openAPIV3Schema": {"type": "object", "description": "The real thing."}});
    let crd = json!({
        "apiVersion": V1,
        "kind": KIND,
        "metadata": {"name": CLUSTERS},
        "spec": {
            "group": "cluster.x-k8s.io",
            "scope": "Namespaced",
            "conversion": conversion,
            "names": {"kind": "Cluster", "plural": "clusters"},
            "versions": [{"name": "v1beta2", "served": true, "storage": true, "schema": schema}],
        },
    });
    crd.to_string()
}

async fn kubectl(sandbox: &Sandbox, way: &[&str], manifests: &str) -> Output {
    let file = sandbox.write_file("crds.yaml", manifests);
    sandbox.kubectl(way.iter().copied().chain(["-f", file.to_str().unwrap()])).await
}

async fn crds(sandbox: &Sandbox, flags: &[&str]) -> Output {
    sandbox.kubebus(["crds"].iter().chain(flags)).output().await
}

async fn spec(api: &Api, name: &str) -> Value {
    api.field(V1, KIND, name, "/spec").await
}

async fn our_crds_install_and_update_but_never_replace_another_projects() {
    let sandbox = crate::sandbox().start().await;
    let api = sandbox.api();
    let saved = crds(&sandbox, &["--offline"]).await.success();
    assert_eq!(crds(&sandbox, &[]).await.success(), saved);
    kubectl(&sandbox, &["apply"], &saved).await.success();
    let listed: Value = serde_json::from_str(&crds(&sandbox, &["-o", "json"]).await.success()).unwrap();
    assert_eq!(api.list(V1, KIND, "").await.len(), listed["items"].as_array().unwrap().len());

    // An outdated copy of ours is brought up to date, in either way.
    let machines = "machines.cluster.x-k8s.io";
    let current = spec(api, machines).await;
    let outdate =
        async || api.patch(V1, KIND, machines, json!({"spec": {"names": {"shortNames": ["old"]}}})).await;
    outdate().await;
    kubectl(&sandbox, &["apply"], &crds(&sandbox, &[]).await.success()).await.success();
    assert_eq!(spec(api, machines).await, current);
    outdate().await;
    crds(&sandbox, &["--install"]).await.success();
    assert_eq!(spec(api, machines).await, current);

    // Cluster API arrives later, and takes its CRD over.
    kubectl(&sandbox, &["apply"], &theirs(json!({"strategy": "None"}))).await.success();
    let untouched = spec(api, CLUSTERS).await;
    let installed = crds(&sandbox, &["--install"]).await;
    assert!(installed.stderr.contains(&format!("{CLUSTERS} is left as it is")), "{}", installed.stderr);
    installed.success();
    kubectl(&sandbox, &["apply"], &crds(&sandbox, &[]).await.success()).await.success();
    assert_eq!(spec(api, CLUSTERS).await, untouched);
    for way in WAYS {
        let refused = kubectl(&sandbox, way, &saved).await;
        assert!(refused.stderr.contains(CLUSTERS), "{way:?}: {}", refused.stderr);
        assert_eq!(spec(api, CLUSTERS).await, untouched, "{way:?}");
    }

    // A file that is applied server-side again and again, as GitOps tools do, and made the CRD itself.
    api.delete(V1, KIND, CLUSTERS).await;
    eventually("the CRD to go", async || api.get(V1, KIND, CLUSTERS).await.is_none()).await;
    kubectl(&sandbox, WAYS[1], &saved).await;
    assert_eq!(spec(api, CLUSTERS).await["names"]["shortNames"], json!(["cl"]));
    let unused = Port::reserve();
    let webhook =
        json!({"conversionReviewVersions": ["v1"], "clientConfig": {"url": format!("https://{unused}")}});
    api.apply_yaml(&theirs(json!({"strategy": "Webhook", "webhook": webhook}))).await;
    let untouched = spec(api, CLUSTERS).await;
    kubectl(&sandbox, WAYS[1], &saved).await;
    assert_eq!(spec(api, CLUSTERS).await, untouched);
}

async fn a_cluster_that_cannot_be_asked_is_an_error_and_prints_nothing() {
    let sandbox = crate::sandbox().without_control_plane().start().await;
    let nobody = Port::reserve();
    let kubeconfig = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": format!("http://{nobody}")}}],
    });
    let kubeconfig = sandbox.write_file("kubeconfig", &kubeconfig.to_string());
    let failed = sandbox.kubebus(["crds"]).kubeconfig(&kubeconfig).output().await;
    assert!(failed.stdout.is_empty() && failed.stderr.contains("--offline"), "{}", failed.stderr);
    let printed = sandbox.kubebus(["crds", "--offline"]).kubeconfig(&kubeconfig).output().await.success();
    assert!(printed.contains(CLUSTERS));
}
