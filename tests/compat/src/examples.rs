//! A release's example workers, on today's watcher and writer.

use std::fs;
use std::path::Path;

use kubebus_sandbox::{Sandbox, eventually_eq, tools};
use serde_json::json;

use crate::Verdict;
use crate::release::Release;
use crate::today::{self, Today};

pub async fn check(release: &Release, today: &Today) -> Verdict {
    let source = fs::read_to_string(release.source("examples/rust-worker/src/main.rs")).unwrap();
    // It is compiled through `include!`, which allows no `//!` comment.
    let recompiled = today::compile(&source.replace("//!", "//"))
        .map_err(|error| format!("the Rust example no longer compiles: {error}"))?;
    let requirements = release.source("examples/python-worker/requirements.txt");
    let python = tools::python(&[requirements.to_str().unwrap()]).map_err(|error| error.to_string())?;

    let sandbox = Sandbox::builder().kubebus(today.kubebus()).start().await;
    for example in ["rust-worker", "python-worker"] {
        let rbac = fs::read_to_string(release.source(&format!("examples/{example}/rbac.yaml"))).unwrap();
        sandbox.api().apply_yaml(&rbac).await;
    }
    let _watcher = sandbox.kubebus(["watcher"]).start().await;
    let _writer = sandbox.kubebus(["writer", "--impersonate"]).start().await;

    counts_pods(&sandbox, &release.rust_example(), "as-released").await;
    counts_pods(&sandbox, &recompiled, "recompiled").await;
    counts_keys(&sandbox, &python.join("python"), &release.source("examples/python-worker/worker.py")).await;
    Ok("the Rust example, as released and recompiled, and the Python example".into())
}

async fn counts_pods(sandbox: &Sandbox, program: &Path, namespace: &str) {
    let api = sandbox.api();
    let run_pod = async |name: &str| {
        let metadata = json!({"namespace": namespace, "name": name});
        let spec = json!({"containers": [{"name": "main", "image": "none"}]});
        api.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})).await;
        let running = json!({"status": {"phase": "Running"}});
        api.patch_status("v1", "Pod", &format!("{namespace}/{name}"), running).await;
    };
    let counted = async || {
        api.field("v1", "Namespace", namespace, "/metadata/annotations/example.com~1running-pods").await
    };

    api.create_namespace(namespace).await;
    run_pod("a").await;
    let worker = sandbox.command(program, ["--member-timeout=5s"]).start().await;
    eventually_eq("a pod that ran before the worker did", "1", counted).await;
    run_pod("b").await;
    eventually_eq("a pod that starts", "2", counted).await;
    api.delete_now("v1", "Pod", &format!("{namespace}/a")).await;
    eventually_eq("a pod that is deleted", "1", counted).await;
    assert!(worker.terminate().await.success());
}

async fn counts_keys(sandbox: &Sandbox, python: &Path, script: &Path) {
    let api = sandbox.api();
    let key = "default/counted";
    let counted = async || api.field("v1", "ConfigMap", key, "/metadata/annotations/example.com~1keys").await;

    let metadata = json!({"name": "counted", "labels": {"example.com/count-keys": ""}});
    api.create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"a": ""}}))
        .await;
    let worker = sandbox.command(python, ["-B"]).arg(script).name("python").spawn();
    eventually_eq("a ConfigMap that existed before the worker did", "1", counted).await;
    api.patch("v1", "ConfigMap", key, json!({"data": {"b": ""}})).await;
    eventually_eq("a new key", "2", counted).await;
    api.delete("v1", "ConfigMap", key).await;
    worker.logged("default.counted left the feed").await;
}
