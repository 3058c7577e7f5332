//! hash-checker: an edit to a manifest replaces its mirror pod.

use std::fs;

use kubebus_sandbox::{eventually, eventually_eq};

use crate::stage::Stage;

const POD: &str = "kube-system/proxy-node-0";
const MANIFEST: &str = "\
apiVersion: v1
kind: Pod
metadata:
  name: proxy
  namespace: kube-system
spec:
  containers:
  - name: proxy
    image: proxy:1
";

pub async fn play(stage: &mut Stage) {
    stage.title("hash-checker replaces a mirror pod when its manifest is edited");
    let dir = stage.sandbox.dir().join("manifests");
    let file = dir.join("proxy.yaml");
    fs::create_dir(&dir).and_then(|()| fs::write(&file, MANIFEST)).expect("write the manifest");
    stage.start(&["hash-checker"]).await;
    stage.start(&["manifests", "publish", "--node", "node-0", "--dir", &dir.to_string_lossy()]).await;
    show(stage, "proxy:1").await;

    fs::write(&file, MANIFEST.replace("proxy:1", "proxy:2")).expect("edit the manifest");
    stage.say("proxy.yaml now says proxy:2");
    show(stage, "proxy:2").await;
    let check = async || stage.sandbox.kubebus(["manifests", "check"]).output().await.code;
    eventually_eq("a clean check", Some(0), check).await;
    stage.say("kubebus manifests check has no findings");

    let file = file.display();
    stage.suggest(
        "Edit a static pod, and see its mirror pod replaced",
        format!("echo '    args: [--verbose]' >> {file}; kubectl -n kube-system get pods --watch"),
    );
    stage.suggest(
        "Leave a backup beside it, which a kubelet would run instead",
        format!("cp {file} {file}.bak; sleep 1; kubebus manifests check"),
    );
}

/// Waits for the mirror pod with this image.
async fn show(stage: &Stage, image: &str) {
    let pod = eventually("the mirror pod", async || {
        let pod = stage.sandbox.api().get("v1", "Pod", POD).await;
        pod.filter(|pod| pod["spec"]["containers"][0]["image"] == image)
    })
    .await;
    let text = |pointer| pod.pointer(pointer).and_then(|value| value.as_str()).unwrap_or_default();
    let (uid, hash) = (text("/metadata/uid"), text("/metadata/annotations/kubernetes.io~1config.hash"));
    stage.say(format!("{POD}: image {image}, uid {uid:.8}, hash {hash:.12}"));
}
