//! pod-simulator and pps-reconciler: a StatefulSet's pod returns to its zone, and its unpinned twin does not.

use kubebus_sandbox::{Api, Port, eventually, is_ready};
use serde_json::{Value, json};

use crate::stage::Stage;

const WEBHOOKS: &str = include_str!("../../../../services/pps-reconciler/webhooks.yaml");
const ZONE: &str = "topology.kubernetes.io/zone";
const ZONES: [&str; 3] = ["a", "b", "c"];
const DELETIONS: usize = 20;

pub async fn play(stage: &mut Stage) {
    stage.title("pod-simulator runs pods on those nodes, and pps-reconciler returns them to where they ran");
    let api = stage.sandbox.api().clone();
    for (index, zone) in ZONES.iter().cycle().take(30).enumerate() {
        api.patch("v1", "Node", &format!("node-{index}"), json!({"metadata": {"labels": {ZONE: zone}}}))
            .await;
    }
    api.apply_yaml(&stage.sandbox.kubebus(["crds"]).output().await.success()).await;
    stage.start(&["pod-simulator"]).await;
    start_with_webhooks(stage).await;

    let pin = json!({"kruise.io/auto-generate-persistent-pod-state": "true", "kruise.io/required-persistent-topology": ZONE});
    api.create(stateful_set("pinned", pin)).await;
    api.create(stateful_set("unpinned", json!({}))).await;
    let record = "/status/podStates/pinned-0";
    let recorded =
        async || api.field("apps.kruise.io/v1alpha1", "PersistentPodState", "default/pinned", record).await;
    eventually("pinned-0 to be recorded", async || recorded().await.is_object()).await;

    stage.say(format!("the zone of each of two StatefulSets' pods, deleted {DELETIONS} times:"));
    let (pinned, unpinned) =
        tokio::join!(zones_of(&api, "default/pinned-0"), zones_of(&api, "default/unpinned-0"));
    stage.say(format!("pinned-0    {}", pinned.join(" ")));
    stage.say(format!("unpinned-0  {}", unpinned.join(" ")));
    assert!(pinned.iter().all(|zone| *zone == pinned[0]), "the pinned pod left its zone");
    assert!(unpinned.iter().any(|zone| *zone != unpinned[0]), "the unpinned pod never moved");

    stage.suggest(
        "See where a pod is remembered to have run",
        "kubectl get persistentpodstate pinned -o yaml",
    );
    stage.suggest(
        "Delete it, and see its successor's pin",
        "kubectl delete pod pinned-0 && kubectl wait --for=create pod/pinned-0 && \
         kubectl get pod pinned-0 -o jsonpath='{.spec.nodeSelector}'",
    );
}

async fn start_with_webhooks(stage: &mut Stage) {
    let (certificate, port) = (stage.sandbox.certificate("pps-reconciler"), Port::reserve());
    let [cert, key] = [certificate.cert, certificate.key].map(|path| path.display().to_string());
    let address = port.to_string();
    stage
        .start(&[
            "pps-reconciler",
            "--webhook-addr",
            &address,
            "--webhook-cert",
            &cert,
            "--webhook-key",
            &key,
        ])
        .await;
    stage.sandbox.register_webhooks(WEBHOOKS, &[port.address()]).await;
}

fn stateful_set(name: &str, annotations: Value) -> Value {
    let zoned = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": ZONE, "operator": "Exists"}]}]});
    let pod = json!({
        "containers": [{"name": "main", "image": "none"}],
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": zoned}},
    });
    json!({
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": {"name": name, "annotations": annotations},
        "spec": {"selector": {"matchLabels": {"app": name}}, "template": {"metadata": {"labels": {"app": name}}, "spec": pod}},
    })
}

/// The zone of a pod, and of its successor after each deletion.
async fn zones_of(api: &Api, key: &str) -> Vec<String> {
    let (mut zones, mut last_uid) = (Vec::new(), Value::Null);
    loop {
        let is_new = |pod: &Value| pod["metadata"]["uid"] != last_uid && is_ready(pod);
        let pod =
            eventually("a new Ready pod", async || api.get("v1", "Pod", key).await.filter(is_new)).await;
        let node =
            api.get("v1", "Node", pod["spec"]["nodeName"].as_str().expect("a node")).await.expect("its node");
        zones.push(node["metadata"]["labels"][ZONE].as_str().expect("a zone").to_owned());
        if zones.len() > DELETIONS {
            return zones;
        }
        last_uid = pod["metadata"]["uid"].clone();
        api.delete("v1", "Pod", key).await;
    }
}
