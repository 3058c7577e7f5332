//! Workers from outside the project: the tutorial's, the Python example, and a client of a later release.

mod python;
mod tutorial;
pub mod wire;

use std::path::{Path, PathBuf};

use kubebus_sandbox::{Sandbox, tools};

fn example(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples").join(path)
}

async fn grant(sb: &Sandbox, folder: &str) {
    sb.api().apply_yaml(&std::fs::read_to_string(example(folder).join("rbac.yaml")).unwrap()).await;
}

#[tokio::test]
async fn outside_workers_join_a_running_system_that_knows_nothing_of_them() {
    let program = tools::cargo_build(&["--example=my-pod-counter"], "my-pod-counter").unwrap();
    let interpreter = tools::python(&["requirements.txt"]).unwrap().join("python");
    let sb = crate::sandbox().start().await;
    let core = [sb.kubebus(["watcher"]).spawn(), sb.kubebus(["writer", "--impersonate"]).spawn()];
    for service in &core {
        service.ready().await;
    }

    let ((), (), worker) = tokio::join!(
        tutorial::counts_pods(&sb, &program),
        wire::only_this_major_version_is_served(&sb),
        python::counts_keys(&sb, &interpreter),
    );
    python::doubts_a_feed_of_a_newer_version(&sb, &worker, &core[0]).await;
    python::starts_over_after_a_wipe(&sb, &worker).await;
    assert!(core.iter().all(|service| service.is_running()));
}
