//! The examples in Python and Go.

use std::{ffi::OsString, fs};

use kubebus_sandbox::{Sandbox, eventually_eq, tools};
use serde_json::json;

use super::{Rig, go, python};
use crate::{
    deploy::release::{NAMESPACE, Release, helm, source, template},
    extend::{example, prepared},
    harness::Suite,
    operators::{
        chart::Installed,
        website::{Operator, keeps_a_website},
    },
};

pub fn register(suite: &mut Suite) {
    suite.test(the_python_operator_keeps_a_website);
    suite.test(the_go_operator_keeps_a_website);
    suite.test(the_chart_puts_the_runtime_beside_a_sidecar);
    suite.test(the_docs_show_the_code_that_is_run);
}

pub async fn both_pod_counters_count(Rig { sb, .. }: &mut Rig) {
    let api = sb.api();
    for (namespace, command) in [
        ("py", python("examples/pod-counter.py", &[]).await),
        ("go", go(sb, "examples/go/pod-counter").await),
    ] {
        api.create_namespace(namespace).await;
        let counted = async || {
            api.field("v1", "Namespace", namespace, "/metadata/annotations/example.com~1running-pods").await
        };
        let worker = sb.worker("my-pod-counter", &command).start().await;
        eventually_eq("no pods", "0", counted).await;
        let (metadata, key) = (json!({"namespace": namespace, "name": "a"}), format!("{namespace}/a"));
        let spec = json!({"containers": [{"name": "c", "image": "i"}]});
        api.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})).await;
        api.patch_status("v1", "Pod", &key, json!({"status": {"phase": "Running"}})).await;
        eventually_eq("a pod that starts", "1", counted).await;
        api.delete_now("v1", "Pod", &key).await;
        eventually_eq("a pod that is deleted", "0", counted).await;
        assert!(worker.terminate().await.success());
    }
}

/// The operator has only the rights that the chart gives it from the values that it prints.
async fn passes_the_website_test(sb: &Sandbox, command: &[OsString]) {
    let printed =
        sb.worker("my-website", command).env("KUBEBUS_PRINT_VALUES", "true").output().await.success();
    let rust = prepared(|| tools::cargo_build(&["--example=my-website"], "my-website")).await;
    assert_eq!(printed, sb.command(rust, ["--print-values"]).output().await.success());

    let Installed { release, nats, webhook, pipeline: _pipeline } = Installed::with(sb, &printed).await;
    let flags = release.login(sb, "my-website", &nats.url);
    let launch = sb.kubebus(
        ["run", "my-website", "--member-timeout=6s"].into_iter().chain(flags.iter().map(String::as_str)),
    );
    let launch = command.iter().fold(launch.arg("--"), |launch, word| launch.arg(word));
    let crd = fs::read_to_string(example("website-crd.yaml")).unwrap();
    keeps_a_website(sb, &mut Operator::start(sb, &crd, launch, &webhook).await).await;
}

async fn the_python_operator_keeps_a_website() {
    let sb = crate::sandbox().controller_manager().start().await;
    passes_the_website_test(&sb, &python("examples/website.py", &[]).await).await;
}

async fn the_go_operator_keeps_a_website() {
    let sb = crate::sandbox().controller_manager().start().await;
    passes_the_website_test(&sb, &go(&sb, "examples/go/website").await).await;
}

async fn the_chart_puts_the_runtime_beside_a_sidecar() {
    let sb = crate::sandbox().start().await;
    let block = json!({"image": "example.com/code:1", "sidecar": true, "command": ["python3", "/w.py"], "env": {"KUBEBUS_JOB_TIMEOUT": "5s"}});
    let values = format!("--set-json=workers.mine={block}");
    let release = Release::render(&sb, &[&values]).await;
    let containers = &release.pod("mine")["containers"];
    let (runtime, code) = (&containers[0], &containers[1]);
    assert_eq!(runtime["image"], release.pod("writer")["containers"][0]["image"]);
    assert_eq!(runtime["args"], json!(["run", "mine", "--socket=/run/kubebus/socket"]));
    assert!(runtime["command"].is_null() && runtime["env"].to_string().contains("KUBEBUS_JOB_TIMEOUT"));
    assert_eq!((&code["image"], &code["command"]), (&block["image"], &block["command"]));
    assert!(
        code["env"]
            .as_array()
            .unwrap()
            .contains(&json!({"name": "KUBEBUS_SOCKET", "value": "/run/kubebus/socket"}))
    );
    // It has no NATS credentials.
    assert_eq!(code["volumeMounts"], json!([{"name": "kubebus-socket", "mountPath": "/run/kubebus"}]));
    assert!(runtime["volumeMounts"].as_array().unwrap().contains(&code["volumeMounts"][0]));

    sb.api().create_namespace(NAMESPACE).await;
    helm(&sb, &["install", "kubebus", &source("deploy"), &values, "--no-hooks"]).await.success();
    let refused = template(&sb, &["--set=workers.lease-renewer.sidecar=true"]).await;
    assert!(refused.stderr.contains("only a worker of your own"), "{refused:?}");
}

async fn the_docs_show_the_code_that_is_run() {
    let read = |path| fs::read_to_string(source(path)).unwrap();
    let counter = read("examples/pod-counter.py");
    assert!(counter.lines().count() <= 30);
    assert!(read("README.md").contains(&format!("```python\n{counter}```")));
    let guide = read("docs/python-and-go.md");
    for code in [counter, read("examples/go/pod-counter/main.go")] {
        assert!(guide.contains(&format!("\n{code}```")), "the guide lacks {code}");
    }
}
