//! A subscription keeps what happened while nobody was reading.

use serde_json::json;

use super::inspect::show;
use crate::stage::Stage;

pub async fn play(stage: &mut Stage) {
    stage.title("A subscription logs every change, for a consumer that may be down at the time");
    stage
        .start(&["subscribe", "my-releases", "configmaps", "-l", "app=shop", "--field", "data.version"])
        .await;
    let api = stage.sandbox.api();
    for version in ["1.0", "1.1"] {
        let metadata = json!({"namespace": "default", "name": "release", "labels": {"app": "shop"}});
        api.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"version": version}})).await;
    }
    api.delete("v1", "ConfigMap", "default/release").await;
    stage.say("The ConfigMap `release` was made, changed and deleted. Only now does anyone look:");
    show(stage, "events my-releases", &["io.kubebus.created", "io.kubebus.updated", "io.kubebus.deleted"])
        .await;

    stage.suggest(
        "Add to the subscription's log, and follow it",
        "kubectl create configmap hello --from-literal=version=1 && kubectl label configmap hello app=shop && kubebus events my-releases --follow",
    );
}
