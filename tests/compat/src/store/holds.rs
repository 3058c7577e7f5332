//! One hold by an operator and one by the breaker.

use std::path::Path;

use kubebus_sandbox::{Sandbox, eventually};
use serde_json::{Value, json};

use super::client::Client;
use super::report;

pub const WRITER_FLAGS: [&str; 2] = ["--allow-worker=my-*", "--delete-limit=my-sweeper=2"];
const PAUSED: &str = "my-paused";
const SWEEPER: &str = "my-sweeper";
const REASON: &str = "ask Ops first";
const NAMESPACE: &str = "swept";

pub struct Holds {
    /// As the release's `status` shows them.
    shown: Value,
    /// The pod that the breaker saved.
    spared: Value,
}

impl Holds {
    /// Has the release pause one worker, and trips its breaker with another.
    pub async fn make(sandbox: &Sandbox, old: &Path) -> Self {
        sandbox.command(old, ["pause", PAUSED, "--reason", REASON]).output().await.success();
        let spared = delete_until_held(sandbox).await;
        let both = async || {
            let holds = report(sandbox, old, &["status"]).await["guards"]["holds"].take();
            let complete = holds[PAUSED]["by"] == "operator" && holds[SWEEPER]["by"] == "breaker";
            if complete { Ok(holds) } else { Err(holds) }
        };
        let shown = eventually("the release to show both holds", both).await;
        assert_eq!(shown[PAUSED]["reason"], REASON);
        Self { shown, spared }
    }

    /// Checks that the running writers show both holds as they were made, and enforce them.
    pub async fn still_stand(&self, sandbox: &Sandbox, kubebus: &Path) {
        for worker in [PAUSED, SWEEPER] {
            let answer = Client::connect(sandbox, worker).await.delete(&self.spared).await;
            assert_eq!(answer, "held", "the answer to {worker}");
        }
        eventually("status to show the release's holds", async || {
            let holds = report(sandbox, kubebus, &["status"]).await["guards"]["holds"].take();
            super::missing(&self.shown, &holds, "holds").map_or(Ok(()), Err)
        })
        .await;
    }

    /// Checks that `resume` ends a hold that the release made.
    pub async fn can_be_ended(&self, sandbox: &Sandbox, kubebus: &Path) {
        for worker in [PAUSED, SWEEPER] {
            let said = sandbox.command(kubebus, ["resume", worker]).output().await.success();
            assert_eq!(said, format!("{worker} is resumed\n"));
        }
        assert_eq!(Client::connect(sandbox, SWEEPER).await.delete(&self.spared).await, "ok");
    }
}

/// Gives the first pod whose deletion is refused.
async fn delete_until_held(sandbox: &Sandbox) -> Value {
    let sweeper = Client::connect(sandbox, SWEEPER).await;
    sandbox.api().create_namespace(NAMESPACE).await;
    for number in 0..10 {
        let pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"namespace": NAMESPACE, "name": format!("pod-{number}")},
            // No scheduler has this name, so the pod keeps its resourceVersion.
            "spec": {"schedulerName": "none", "containers": [{"name": "main", "image": "none"}]},
        });
        let pod = sandbox.api().create(pod).await;
        match sweeper.delete(&pod).await.as_str() {
            "ok" => {}
            "held" => return pod,
            code => panic!("a deletion was refused as {code}"),
        }
    }
    panic!("the breaker let ten deletions pass");
}
