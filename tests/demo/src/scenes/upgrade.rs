//! leader-pool: a new version leads at once, beside the old one's leader.

use kubebus_sandbox::{Api, eventually};

use crate::stage::Stage;

const MANIFEST: &str = "\
apiVersion: v1
kind: ConfigMap
metadata:
  name: worker-config-${KUBEBUS_POOL_VERSION}
  namespace: default
data:
  version: ${KUBEBUS_POOL_VERSION}
";

pub async fn play(stage: &mut Stage) {
    stage.title("leader-pool gives each version its own leader, so an upgrade never waits for the old one");
    let (api, dir) = (stage.sandbox.api().clone(), stage.sandbox.dir().join("worker-config"));
    std::fs::create_dir(&dir).expect("make the folder");
    std::fs::write(dir.join("config.yaml"), MANIFEST).expect("write the manifest");
    let dir = dir.to_string_lossy();
    let args = |version| ["lead", "worker-config", "--version", version, "--timeout=15s", "--apply", &dir];
    stage.start(&["leader-pool"]).await;

    let first = stage.sandbox.kubebus(args("v1.29.4+k0s.0")).start().await;
    let old = applied(&api, "1.29", "").await;
    let second = stage.sandbox.kubebus(args("v1.29.4+k0s.0")).start().await;
    stage.say(format!("two candidates run 1.29; {old} leads, and has written worker-config-1.29"));

    stage.start(&args("v1.30.2+k0s.0")).await;
    let new = applied(&api, "1.30", "").await;
    assert_eq!(applied(&api, "1.29", "").await, old, "1.29 keeps its leader");
    stage.say(format!("the first 1.30 candidate, {new}, leads at once and has written worker-config-1.30"));

    first.terminate().await;
    stage.say(format!("the 1.29 leader is stopped, and {} takes over", applied(&api, "1.29", &old).await));
    second.terminate().await;
    let retired = stage.sandbox.kubebus(["retire", "worker-config", "--version", "1.29"]).output().await;
    stage.say(format!("with no 1.29 candidate left: {}", retired.success().trim().replace('\n', ", ")));
    assert!(api.get("v1", "ConfigMap", "default/worker-config-1.29").await.is_none(), "1.29 is gone");

    stage.suggest(
        "Upgrade again; Ctrl-C resigns",
        format!("kubebus lead worker-config --version 1.31 --apply {dir}"),
    );
    stage.suggest(
        "Run this in two terminals, and stop the one that leads",
        "kubebus lead clock -- sh -c 'while echo \"term $KUBEBUS_TERM\"; do sleep 1; done'",
    );
}

/// Waits until a leader other than `former` has put its term on the version's object, and gives its id.
async fn applied(api: &Api, version: &str, former: &str) -> String {
    eventually(&format!("the leader of {version} to apply"), async || {
        let key = format!("kube-system/kubebus-worker-config-{version}");
        let lease = api.get("coordination.k8s.io/v1", "Lease", &key).await?;
        let object = api.get("v1", "ConfigMap", &format!("default/worker-config-{version}")).await?;
        let [led, stamped] = [&lease, &object].map(|it| &it["metadata"]["annotations"]["kubebus.io/term"]);
        let holder = lease["spec"]["holderIdentity"].as_str()?;
        (led == stamped && ![former, ""].contains(&holder)).then(|| holder.to_owned())
    })
    .await
}
