//! cluster-aggregator: a Cluster follows its MachineDeployment.

use kubebus_sandbox::{condition, eventually};
use serde_json::{Value, json};

use crate::stage::Stage;

const V1BETA2: &str = "cluster.x-k8s.io/v1beta2";

pub async fn play(stage: &mut Stage) {
    stage.title("cluster-aggregator keeps a Cluster API Cluster in step with its MachineDeployment");
    stage.sandbox.kubebus(["crds", "--install"]).output().await.success();
    stage.start(&["cluster-aggregator"]).await;
    let api = stage.sandbox.api().clone();
    api.create(json!({"apiVersion": V1BETA2, "kind": "Cluster", "metadata": {"name": "demo"}, "spec": {}}))
        .await;
    let metadata = json!({"name": "workers", "labels": {"cluster.x-k8s.io/cluster-name": "demo"}});
    api.create(json!({"apiVersion": V1BETA2, "kind": "MachineDeployment", "metadata": metadata, "spec": {"replicas": 3}})).await;

    for (ready, available, message) in [(3, "True", ""), (1, "False", "1 of 3 replicas is available")] {
        api.patch_status(V1BETA2, "MachineDeployment", "default/workers", status(ready, available, message))
            .await;
        let cluster = eventually("the Cluster to follow", async || {
            let cluster = api.get(V1BETA2, "Cluster", "default/demo").await;
            cluster.filter(|cluster| cluster["status"]["workers"]["readyReplicas"] == ready)
        })
        .await;
        let shown = condition(&cluster, "WorkersAvailable");
        assert_eq!(shown["status"], available);
        let message = shown["message"].as_str().unwrap_or_default();
        stage.say(format!("the MachineDeployment reports {ready}/3 ready, and so does the Cluster"));
        stage.say(format!("  WorkersAvailable {available} {message}").trim_end());
    }

    stage.suggest(
        "Scale the MachineDeployment",
        "kubectl scale machinedeployment workers --replicas=5; kubectl get clusters",
    );
    let patch = status(3, "True", "");
    stage.suggest(
        "Let it recover",
        format!("kubectl patch machinedeployment workers --subresource=status --type=merge -p '{patch}'; kubectl get clusters"),
    );
}

fn status(ready: u32, available: &str, message: &str) -> Value {
    let conditions = [json!({"type": "Available", "status": available, "message": message})];
    json!({"status": {"readyReplicas": ready, "conditions": conditions}})
}
