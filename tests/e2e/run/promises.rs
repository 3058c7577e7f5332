//! A worker in another process has the promises that a Rust one has.

use std::{collections::BTreeSet, fs, time::Duration};

use kubebus_runtime::testing::RecordedPass;
use kubebus_sandbox::{Service, consistently, eventually, eventually_eq};

use super::{Rig, go, python, traced};
use crate::observe::collector::ancestry;

/// The names of the ConfigMaps for which a replica began a pass with this input.
fn decided(replica: &Service, input: &str) -> BTreeSet<String> {
    let log = replica.log();
    let passes =
        log.lines().filter_map(|line| line.strip_prefix("deciding ")?.strip_suffix(&format!(" {input};")));
    passes.map(|key| key.split_once('/').unwrap().1.into()).collect()
}

pub async fn replicas_share_the_keys_and_a_killed_or_frozen_one_writes_nothing_stale(rig: &Rig) {
    let names = Vec::from_iter((0..40).map(|number| format!("m{number}")));
    rig.inputs("shared", &Vec::from_iter(names.iter().map(|name| (name.as_str(), "0")))).await;
    let gate = rig.sb.write_file("gate", "");
    let start = async || rig.worker("gated", "shared").await.env("GATE", &gate).start().await;
    let replicas: [Service; 3] = tokio::join!(start(), start(), start()).into();
    let [killed, frozen, survivor] = &replicas;
    let mut round = 0;
    let mut change_all = async || {
        round += 1;
        let input = round.to_string();
        for name in &names {
            rig.set(&format!("shared/{name}"), "input", &input).await;
        }
        let all = async || BTreeSet::from_iter(replicas.iter().flat_map(|it| decided(it, &input))).len();
        eventually_eq("a pass over every key", names.len(), all).await;
        input
    };
    let made = async |input: &str| {
        let (maps, suffix) = (rig.sb.api().list("v1", "ConfigMap", "shared").await, format!("-saw-{input}"));
        BTreeSet::from_iter(
            maps.iter()
                .filter_map(|map| Some(map["metadata"]["name"].as_str()?.strip_suffix(&suffix)?.to_owned())),
        )
    };
    let settled = eventually("each key to run on one replica, and some on each", async || {
        let input = change_all().await;
        let shares = replicas.each_ref().map(|replica| decided(replica, &input).len());
        (!shares.contains(&0) && shares.iter().sum::<usize>() == names.len()).then_some(input)
    })
    .await;
    eventually_eq("their writes", names.len(), async || made(&settled).await.len()).await;

    // Every pass now stops between its read and its plan.
    fs::remove_file(&gate).unwrap();
    let stale = change_all().await;
    killed.kill();
    frozen.pause();
    let lost = &(&decided(killed, &stale) | &decided(frozen, &stale));
    assert!(!decided(frozen, &stale).is_empty());
    for name in &names {
        rig.set(&format!("shared/{name}"), "input", "new").await;
    }
    fs::write(&gate, "").unwrap();
    eventually_eq("the survivor to write for every key", names.len(), async || made("new").await.len()).await;

    frozen.resume();
    eventually("the frozen replica to work again", async || !decided(frozen, &change_all().await).is_empty())
        .await;
    // The survivor may have run a lost key before its input was changed, which is no stale write.
    let wrong = &(&made(&stale).await & lost) - &decided(survivor, &stale);
    assert!(wrong.is_empty(), "{wrong:?}");
}

pub async fn a_change_outside_the_declared_fields_runs_no_pass(rig: &Rig) {
    rig.inputs("narrow", &[("quiet", "a"), ("marker", "a")]).await;
    let worker = rig.worker("echo", "narrow").await.env("KUBEBUS_MEMBER_TIMEOUT", "30s").start().await;
    rig.output_is("narrow/quiet", "a").await;
    let passes = || worker.log().matches("deciding narrow/quiet").count();
    let mark = async |input| {
        rig.set("narrow/marker", "input", input).await;
        rig.output_is("narrow/marker", input).await;
    };
    mark("b").await;
    let before = passes();
    rig.set("narrow/quiet", "other", "changed").await;
    // A feed is in order, so the worker has seen the change above once it has seen this one.
    mark("c").await;
    consistently("no pass", Duration::from_secs(1), async || passes() == before).await;
    rig.set("narrow/quiet", "input", "b").await;
    rig.output_is("narrow/quiet", "b").await;
    assert!(passes() > before);
}

pub async fn a_worker_that_swallows_unknown_deletes_nothing(rig: &Rig) {
    rig.inputs("swallow", &[("precious", "a")]).await;
    let worker = rig.worker("swallowing", "swallow").await.spawn();
    worker.logged("deleting swallow/precious").await;
    let exists = async || rig.sb.api().get("v1", "ConfigMap", "swallow/precious").await;
    consistently("the ConfigMap to stay", Duration::from_secs(3), exists).await;
    assert_eq!(worker.metrics().await.sum("kubebus_reconciles_total", &[("outcome", "done")]), 0.0);
}

pub async fn one_trace_spans_watcher_worker_and_writer(rig: &Rig) {
    rig.inputs("traced", &[("it", "0")]).await;
    let _worker = traced(rig.worker("echo", "traced").await, &rig.collector).start().await;
    let mut input = 0;
    let chain = eventually("a trace from the change to the API call", async || {
        input += 1;
        rig.set("traced/it", "input", &input.to_string()).await;
        rig.output_is("traced/it", &input.to_string()).await;
        let spans = &rig.collector.received().spans;
        let mut chains =
            spans.iter().filter(|it| it.span.name == "PATCH").filter_map(|call| ancestry(spans, call));
        chains.find(|chain| chain.len() == 5 && chain[1].has("kubebus.key", "traced/it"))
    })
    .await;
    let services = Vec::from_iter(chain.iter().map(|step| step.service.trim_start_matches("kubebus-")));
    assert_eq!(services, ["watcher", "traced", "traced", "writer", "writer"]);
}

pub async fn every_read_is_answered(rig: &Rig) {
    let go = [go(&rig.sb, "tests/e2e/run").await, vec!["gopher".into()]].concat();
    for (namespace, worker, output) in [
        (
            "curious",
            rig.worker("curious", "curious").await,
            "[1, True, True, 'undeclared', None, 'run', 'invalid']",
        ),
        ("gopher", rig.sb.worker("gopher", &go), "[1 true true undeclared true run invalid]"),
    ] {
        let key = format!("{namespace}/it");
        rig.inputs(namespace, &[("it", "a")]).await;
        rig.set(&key, "other", "undeclared").await;
        let _worker = worker.start().await;
        rig.output_is(&key, output).await;
        let event =
            eventually("the Event", async || rig.sb.api().list("v1", "Event", namespace).await.pop()).await;
        assert!(event["type"] == "Warning" && event["message"] == "é", "{event}");
    }
}

pub async fn a_shadow_writes_nothing_and_a_live_pass_can_be_recorded(rig: &Rig) {
    rig.inputs("shaded", &[("it", "a")]).await;
    let shadow = rig.worker("echo", "shaded").await.env("KUBEBUS_SHADOW", "true").start().await;
    shadow.logged("ConfigMap shaded/it").await;
    assert!(shadow.terminate().await.success());
    assert!(rig.sb.api().field("v1", "ConfigMap", "shaded/it", "/data/output").await.is_null());

    let _live = rig.worker("echo", "shaded").await.start().await;
    rig.output_is("shaded/it", "a").await;
    let text = rig.sb.kubebus(["record", "shaded", "shaded/it"]).output().await.success();
    let pass = RecordedPass::parse_all(&text).unwrap().remove(0);
    assert_eq!(pass.objects().next().unwrap()["data"]["output"], "a");
    assert_eq!(pass.plan.unwrap().intents[0].body["data"]["output"], "a");
}

pub async fn a_sidecar_may_start_first_and_ends_with_the_runtime(rig: &Rig) {
    rig.inputs("sidecar", &[("it", "a")]).await;
    let (socket, command) =
        (rig.sb.dir().join("socket"), python("tests/e2e/run/workers.py", &["echo", "sidecar"]).await);
    let mut code = rig.sb.command(&command[0], &command[1..]).env("KUBEBUS_SOCKET", &socket).spawn();
    let mut runtime = rig.sb.kubebus(["run", "sidecar", "--socket"]).arg(&socket).start().await;
    rig.output_is("sidecar/it", "a").await;
    assert!(runtime.terminate().await.success() && code.exited().await.success());

    runtime.restart();
    let waits = async || {
        runtime.get("/readyz").await.is_err_and(|why| why.contains("waiting for the worker's hello"))
    };
    eventually("the runtime to say what it waits for", waits).await;
    code.restart();
    rig.set("sidecar/it", "input", "b").await;
    rig.output_is("sidecar/it", "b").await;
    code.kill();
    assert!(
        runtime.exited().await.code() == Some(1) && runtime.log().contains("the worker closed the socket")
    );
}
