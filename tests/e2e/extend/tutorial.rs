//! The worker of `docs/writing-a-worker.md`.

use std::path::Path;

use kubebus_sandbox::{eventually_eq, tools};
use serde_json::{Value, json};

use super::{Rig, example, grant, prepared};
use crate::harness::Suite;

pub fn register(suite: &mut Suite) {
    suite.test(the_tutorial_shows_the_code_that_is_run);
    suite.test(the_example_is_its_own_workspace_and_declares_the_dependencies_that_it_is_built_with);
}

pub async fn counts_pods(Rig { sb, .. }: &Rig) {
    let program = prepared(|| tools::cargo_build(&["--example=my-pod-counter"], "my-pod-counter")).await;
    let api = sb.api();
    api.create_namespace("shop").await;
    for name in ["a", "b"] {
        let metadata = json!({"namespace": "shop", "name": name});
        let containers = json!([{"name": "c", "image": "i"}]);
        api.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": containers}})).await;
    }
    let run = async |pod| api.patch_status("v1", "Pod", pod, json!({"status": {"phase": "Running"}})).await;
    let counted = async || {
        api.field("v1", "Namespace", "shop", "/metadata/annotations/example.com~1running-pods").await
    };
    run("shop/a").await;

    grant(sb, "rust-worker").await;
    let worker = sb.command(program, ["--member-timeout=5s"]).start().await;
    eventually_eq("the pods that ran before the worker did", "1", counted).await;
    run("shop/b").await;
    eventually_eq("a pod that starts", "2", counted).await;
    api.delete_now("v1", "Pod", "shop/a").await;
    eventually_eq("a pod that is deleted", "1", counted).await;
    assert!(worker.terminate().await.success());
}

async fn the_tutorial_shows_the_code_that_is_run() {
    let page = include_str!("../../../docs/writing-a-worker.md");
    let code = std::fs::read_to_string(example("rust-worker/src/main.rs")).unwrap();
    assert!(page.contains(&format!("```rust\n{code}```")), "the page differs from examples/rust-worker");
}

async fn the_example_is_its_own_workspace_and_declares_the_dependencies_that_it_is_built_with() {
    let metadata = |manifest: &Path| -> Value {
        let mut cargo = tools::cargo();
        cargo
            .args(["metadata", "--no-deps", "--offline", "--format-version=1", "--manifest-path"])
            .arg(manifest);
        serde_json::from_slice(&cargo.output().unwrap().stdout).unwrap()
    };
    let dependencies = |metadata: &Value, name: &str| {
        let package = metadata["packages"].as_array().unwrap().iter().find(|package| package["name"] == name);
        let listed = package.unwrap()["dependencies"].as_array().unwrap();
        let listed = listed.iter().filter(|listed| listed["kind"].is_null());
        Vec::from_iter(listed.map(|listed| (listed["name"].clone(), listed["path"].clone())))
    };
    let inside = metadata(&example("../Cargo.toml"));
    for (folder, name, builder) in [
        ("rust-worker", "my-pod-counter", "kubebus-tutorial"),
        ("website-operator", "my-website", "kubebus-website"),
    ] {
        let outside = metadata(&example(folder).join("Cargo.toml"));
        assert_ne!(outside["workspace_root"], inside["workspace_root"]);
        assert_eq!(dependencies(&outside, name), dependencies(&inside, builder));
    }
}
