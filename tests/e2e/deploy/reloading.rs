//! What a change of the chart's users or certificates does to the pods that are running.

use std::fs;

use serde_json::json;

use super::release::{Release, connect, text};
use crate::harness::Suite;

const ONE_MORE: &str = "--set=workers.greeter.image=greeter:1";

pub fn register(suite: &mut Suite) {
    suite.test(adding_a_worker_changes_no_other_pod);
    suite.test(nats_loads_new_users_and_a_new_certificate_as_it_runs);
}

async fn adding_a_worker_changes_no_other_pod() {
    let sandbox = crate::sandbox().without_control_plane().start().await;
    // The second image has no shell.
    for (image, restarted) in [("nats:2.15.1-alpine", json!([])), ("nats:2.15.1", json!(["kubebus-nats"]))] {
        let flag = format!("--set=nats.image={image},manifests.enabled=true");
        let before = Release::render(&sandbox, &[&flag]).await;
        let after = Release::render(&sandbox, &[&flag, ONE_MORE]).await;
        let changed = before.all(&["Deployment", "DaemonSet", "StatefulSet"]).filter_map(|old| {
            let name = text(&old["metadata"]["name"]);
            (after.get(text(&old["kind"]), name)["spec"] != old["spec"]).then_some(name)
        });
        assert_eq!(json!(Vec::from_iter(changed)), restarted, "{image}");
    }
}

async fn nats_loads_new_users_and_a_new_certificate_as_it_runs() {
    let sandbox = crate::sandbox().without_control_plane().start().await;
    let before = Release::render(&sandbox, &["--set=nats.replicas=1"]).await;
    let nats = before.start_nats(&sandbox).await;
    connect(&before.login(&sandbox, "writer", &nats.url), "writer").await;

    // Each rendering makes new passwords and a new authority.
    let after = Release::render(&sandbox, &["--set=nats.replicas=1", ONE_MORE]).await;
    let update = |secret: &str, volume: &str| {
        for (name, content) in after.data("Secret", secret) {
            fs::write(nats.store.join("kubebus-nats-0/etc/nats").join(volume).join(name), content).unwrap();
        }
    };
    update("kubebus-nats-tls", "tls");
    nats.servers[0].logged("Reloaded server configuration").await;
    update("kubebus-nats-users", "config");
    connect(&after.login(&sandbox, "greeter", &nats.url), "greeter").await;
}
