//! `kubebus record`, and replaying what it saves.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use kubebus_runtime::{
    Context, Halt, Plan, Worker,
    testing::{Offline, RecordedPass},
};
use kubebus_sandbox::eventually;
use serde_json::{Value, json};

use super::{Rig, children::Secret, run};
use crate::foundation::{config_map, config_maps};

pub async fn a_pass_of_cluster_aggregator_replays_to_its_plan(Rig { sb, .. }: &Rig) {
    sb.kubebus(["crds", "--install"]).output().await.success();
    sb.api().create_namespace("fleet").await;
    let object = |kind: &str, name: &str, spec: Value| {
        let metadata =
            json!({"namespace": "fleet", "name": name, "labels": {"cluster.x-k8s.io/cluster-name": "east"}});
        json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": kind, "metadata": metadata, "spec": spec})
    };
    sb.api().create(object("MachineDeployment", "workers", json!({"replicas": 3, "unread": "kept"}))).await;
    sb.api().create(object("Cluster", "east", json!({}))).await;
    // While it is paused its plan stays undone, so the recorded one is not empty.
    sb.kubebus(["pause", "cluster-aggregator"]).output().await.success();
    let _aggregator = sb.kubebus(["cluster-aggregator"]).start().await;

    let pass = eventually("a pass that read everything", async || {
        let text = sb.kubebus(["record", "cluster-aggregator", "fleet/east"]).output().await.stdout;
        RecordedPass::parse_all(&text)
            .unwrap()
            .pop()
            .filter(|pass| pass.plan.is_some() && pass.objects().count() == 2)
    })
    .await;
    let recorded = pass.plan.clone().unwrap();
    assert_eq!(recorded.intents[0].body["status"]["workers"]["desiredReplicas"], 3);
    assert!(pass.objects().any(|object| object["spec"]["unread"] == "kept"));
    assert_eq!(kubebus_cluster_aggregator::offline(Default::default()).replay(&pass).unwrap(), recorded);
}

/// Plans a dry run that copies a Secret's value, which it reads both from a feed and afresh.
fn copier() -> (Worker, impl Fn(&Context) -> Result<Plan, Halt>) {
    let mut worker = Worker::new("copier", "test");
    let maps = worker.feed::<Value>(config_maps("copier")).keys(|map| [map.key()]).build();
    let secrets = worker.watch::<Secret>().narrow(|feed| feed.namespace("copier")).build();
    let decide = move |cx: &Context| {
        let (Some(map), Some(secret)) = (cx.get(&maps, cx.key())?, cx.get(&secrets, cx.key())?) else {
            return Ok(Plan::none());
        };
        let sizes = cx.all(&maps)?.iter().map(|map| map["data"].to_string().len()).sum::<usize>();
        let fresh = cx.fresh::<Secret>(secret.target())?.unwrap();
        let plain =
            String::from_utf8(BASE64_STANDARD.decode(fresh.data.data["k"].as_str().unwrap()).unwrap())
                .unwrap();
        let copy =
            json!({"data": {"encoded": secret.data.data["k"], "plain": plain, "sizes": sizes.to_string()}});
        Ok(map.patch(copy).dry_run().into())
    };
    (worker, decide)
}

pub async fn a_recording_has_whole_objects_and_answers_but_no_secret(Rig { sb, .. }: &Rig) {
    const VALUE: &str = "correct-horse";
    let api = sb.api();
    api.create_namespace("copier").await;
    // Together they are more than one message can hold.
    let large = (0..6)
        .map(|number| config_map("copier", &format!("large-{number}"), json!({"k": "é".repeat(400_000)})));
    api.create_all(large.chain([config_map("copier", "it", Value::Null)]).collect()).await;
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": "copier", "name": "it"}, "stringData": {"k": VALUE}});
    sb.kubectl(["apply", "-f", sb.write_file("secret.json", &secret.to_string()).to_str().unwrap()])
        .await
        .success();
    let (worker, decide) = copier();
    let _running = run(sb, worker, decide);
    eventually("the worker's dry run", async || super::calls_of(sb, "copier")[1] > 0).await;

    let file = sb.dir().join("incident.json");
    let record = || sb.kubebus(["record", "copier", "copier/it", "--passes=2", "-f"]).arg(&file);
    let recording = record().spawn();
    recording.logged("saved pass 1 of 2").await;
    api.patch("v1", "ConfigMap", "copier/it", json!({"data": {"new": "1"}})).await;
    assert!(recording.exited().await.success());
    assert!(record().output().await.stderr.contains("already exists"));

    let text = fs::read_to_string(&file).unwrap();
    assert!(!text.contains(VALUE) && !text.contains(&BASE64_STANDARD.encode(VALUE)));
    let passes = RecordedPass::parse_all(&text).unwrap();
    assert_eq!(passes.len(), 2);
    let (worker, decide) = copier();
    let mut offline = Offline::new(worker, decide);
    for pass in passes {
        assert_eq!(pass.plan.as_ref().unwrap().intents[0].body["data"]["plain"], "(hidden)");
        assert_eq!(Some(offline.replay(&pass).unwrap()), pass.plan);
    }
    let misspelt = sb.kubebus(["record", "copier", "it"]).output().await;
    assert!(misspelt.stderr.contains("no object stands for this key"), "{misspelt:?}");
}

pub async fn a_recording_that_gets_no_pass_fails_and_leaves_no_file(Rig { sb, .. }: &Rig) {
    let file = sb.dir().join("nothing.json");
    let output = sb.kubebus(["record", "nobody", "a/b", "-f"]).arg(&file).output().await;
    assert!(output.code == Some(1) && output.stderr.contains("no pass came from nobody"), "{output:?}");
    assert!(!file.exists());
}
