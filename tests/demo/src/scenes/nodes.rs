//! lease-renewer: nodes with no machine behind them turn Ready.

use kubebus_sandbox::{eventually, eventually_eq, simulated_node};

use crate::stage::Stage;

const NODES: usize = 100;
const BAR_WIDTH: usize = 25;

pub async fn play(stage: &mut Stage) {
    stage.title(&format!("lease-renewer makes {NODES} simulated nodes Ready, and keeps them so"));
    let api = stage.sandbox.api().clone();
    api.create_nodes("node", NODES).await;
    stage.say(progress(api.ready_nodes().await));
    stage.start(&["lease-renewer"]).await;

    let mut shown = 0;
    eventually("every node to be Ready", async || {
        let ready = api.ready_nodes().await;
        if ready != std::mem::replace(&mut shown, ready) {
            stage.say(progress(ready));
        }
        if ready == NODES { Ok(()) } else { Err(ready) }
    })
    .await;
    let leases = async || api.list("coordination.k8s.io/v1", "Lease", "kube-node-lease").await.len();
    eventually_eq("a Lease for each node", NODES, leases).await;
    stage.say("each has a Lease in kube-node-lease");

    let manifest = stage.sandbox.write_file("node.json", &format!("{:#}\n", simulated_node("my-node")));
    stage.suggest("See the nodes", "kubectl get nodes");
    stage.suggest("Watch their Leases being renewed", "kubectl -n kube-node-lease get leases --watch");
    stage.suggest(
        "Add a node",
        format!(
            "kubectl create -f {} && kubectl wait --for=condition=Ready node/my-node",
            manifest.display()
        ),
    );
    stage.suggest(
        "Add a replica, which takes half of the shards; kill it, and no node notices",
        "kubebus lease-renewer",
    );
}

fn progress(ready: usize) -> String {
    format!("[{:.<BAR_WIDTH$}] {ready:>3}/{NODES} Ready", "#".repeat(ready * BAR_WIDTH / NODES))
}
