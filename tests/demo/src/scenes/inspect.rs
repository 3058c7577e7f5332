//! `status`, `why` and `doctor` on what the earlier scenes left.

use kubebus_sandbox::eventually;

use crate::stage::Stage;

pub async fn play(stage: &mut Stage) {
    stage.title("With nothing but the bus, an operator sees what runs and why a field changed");
    show(stage, "status", &["lease-renewer", "64/64", "live"]).await;
    let explained = ["readyReplicas: 3 -> 1", "MachineDeployment default/workers changed"];
    show(stage, "why cluster/demo --field readyReplicas --limit 1", &explained).await;
    show(stage, "doctor", &["0 problems"]).await;

    stage.suggest("Keep an eye on services, feeds and writes", "kubebus status --watch");
    stage.suggest("Follow every write", "kubebus audit --since 1m --follow");
    stage.suggest("See pods change, field by field", "kubebus tail pods");
    stage.suggest(
        "Follow a write back through the writes that caused it",
        "kubebus why persistentpodstate/pinned",
    );
}

/// Shows the output of `kubebus LINE`, once it has every one of `parts`.
pub async fn show(stage: &Stage, line: &str, parts: &[&str]) {
    let output = eventually(line, async || {
        let output = stage.sandbox.kubebus(line.split(' ')).without_env("KUBECONFIG").output().await.stdout;
        if parts.iter().all(|part| output.contains(part)) { Ok(output) } else { Err(output) }
    })
    .await;
    println!();
    stage.say(format!("$ kubebus {line}"));
    output.lines().for_each(|line| stage.say(line));
}
