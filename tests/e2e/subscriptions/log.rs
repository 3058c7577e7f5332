//! What is logged while nothing is lost.

use std::{collections::BTreeMap, time::Duration};

use kubebus_sandbox::{eventually, tools};
use serde_json::{Value, json};

use super::{Rig, consumer::told};
use crate::deploy::release::source;

pub async fn the_first_start_syncs_and_a_restart_at_rest_sends_nothing(rig: &Rig) {
    let space = rig.space("my-first").await;
    space.put("a", "1").await;
    space.put("b", "1").await;
    let mut subscriber = space.subscribe("").start().await;
    let consumer = space.consumer("c").await;
    consumer.expect(&["sync a >1", "sync b >1"]).await;
    for (value, is_killed) in [("2", false), ("3", true)] {
        if is_killed {
            subscriber.kill()
        } else {
            assert!(subscriber.terminate().await.success())
        }
        subscriber.restart();
        subscriber.ready().await;
        space.put("a", value).await;
        assert!(told(&consumer.events(1).await[0]).ends_with(&format!(">{value}")));
    }
    // The feed's history outlasts the subscriber too.
    subscriber.terminate().await;
    space.put("b", "2").await;
    space.delete("b").await;
    subscriber.restart();
    consumer.expect(&["updated b 1>2", "deleted b 2>"]).await;
}

pub async fn a_consumer_that_was_down_gets_every_change(rig: &Rig) {
    let space = rig.space("my-down").await;
    let _subscriber = space.subscribe("").start().await;
    drop(space.consumer("c").await);
    for _ in 0..3 {
        space.put("a", "1").await;
        space.put("a", "2").await;
        space.delete("a").await;
    }
    let events = space.consumer("c").await.events(9).await;
    assert_eq!(
        Vec::from_iter(events.iter().map(told)),
        ["created a >1", "updated a 1>2", "deleted a 2>"].repeat(3)
    );
    let [created, updated, deleted, again] = [0, 1, 2, 3].map(|index| &events[index]["data"]);
    assert_eq!([&updated["before"], &deleted["before"]], [&created["after"], &updated["after"]]);
    assert_eq!([&updated["changed"], &events[1]["subject"]], [&json!(["data.v"]), &json!("my-down/a")]);
    assert_ne!(again["uid"], deleted["uid"]);

    let other = space.consumer("other").await.events(9).await;
    assert_eq!(other, events, "an event is the same for everyone, its id included");
}

pub async fn only_the_chosen_objects_and_fields_make_events(rig: &Rig) {
    let space = rig.space("my-chosen").await;
    let put = async |tier: &str, v: &str, other: &str| {
        space.apply(json!({"metadata": {"name": "a", "labels": {"tier": tier}}, "data": {"v": v, "other": other}})).await;
    };
    put("web", "1", "1").await;
    space.put("unlabelled", "1").await;
    let _subscriber = space.subscribe(" -l tier=web --field .data.v --field data.missspelt").start().await;
    put("web", "1", "2").await;
    put("web", "2", "3").await;
    let consumer = space.consumer("c").await;
    let events = consumer.events(2).await;
    assert_eq!(Vec::from_iter(events.iter().map(told)), ["sync a >1", "updated a 1>2"]);
    assert_eq!(events[1]["data"]["after"], json!({"data": {"v": "2"}}));
    eventually("a warning", async || {
        rig.findings().await.contains("no object of my-chosen has the field data.missspelt")
    })
    .await;
    put("db", "2", "3").await;
    consumer.expect(&["deleted a 2>"]).await;
}

pub async fn a_replica_that_is_killed_loses_and_merges_nothing(rig: &Rig) {
    let space = rig.space("my-replicas").await;
    let (first, second) = tokio::join!(space.subscribe("").start(), space.subscribe("").start());
    let consumer = space.consumer("c").await;
    space.put("a", "0").await;
    consumer.expect(&["created a >0"]).await;
    // Whichever of the two owns the log, it is killed once.
    for (round, replica) in [first, second].iter_mut().enumerate() {
        let values = round * 10..round * 10 + 10;
        for value in values.clone() {
            space.put("a", (value + 1).to_string()).await;
            if value % 10 == 4 {
                replica.kill();
            }
        }
        replica.restart();
        let expected = Vec::from_iter(values.map(|value| format!("updated a {value}>{}", value + 1)));
        assert_eq!(Vec::from_iter(consumer.events(10).await.iter().map(told)), expected);
    }
}

pub async fn an_object_that_is_too_large_makes_events_without_its_body(rig: &Rig) {
    let space = rig.space("my-large").await;
    let _subscriber = space.subscribe(" --max-mib=2").start().await;
    space.put("a", "1").await;
    space.put("a", "x".repeat(1_000_000)).await;
    space.put("a", "2").await;
    let events = space.consumer("c").await.events(3).await;
    assert_eq!(Vec::from_iter(events.iter().map(told)), ["created a >1", "updated a 1>", "updated a >2"]);
    assert_eq!(
        Value::from_iter(events.iter().map(|event| event["data"]["omitted"].clone())),
        json!([[], ["after"], ["before"]])
    );
}

pub async fn the_consumer_of_the_docs_prints_events(rig: &Rig) {
    let program = include_str!("../../../examples/consumer.py");
    let shown = program.split_once("async def").unwrap().1;
    assert!(include_str!("../../../docs/subscriptions.md").contains(shown));
    let python = tokio::task::spawn_blocking(|| tools::python(&["requirements.txt"])).await.unwrap().unwrap();
    let space = rig.space("my-rollouts").await;
    let _subscriber = space.subscribe(" --field=data").start().await;
    let mut consumer = rig
        .sb
        .command(python.join("python"), [source("examples/consumer.py")])
        .env("NATS_URL", rig.sb.nats_url())
        .spawn();
    space.put("a", "1").await;
    consumer.logged("io.kubebus.created my-rollouts/a {'data': {'v': '1'}}").await;
    consumer.kill();
    space.delete("a").await;
    consumer.restart();
    consumer.logged("io.kubebus.deleted my-rollouts/a None").await;
}

/// The changes are offered at 200 a second. The test holds on a machine that cannot keep that up.
pub async fn ten_thousand_changes_are_as_many_events(rig: &mut Rig) {
    const CHANGES: usize = 10_000;
    const LANES: usize = 10;
    let api = rig.sb.api();
    api.create_namespace("my-load").await;
    let _subscriber = rig.kubebus("subscribe my-load pods -n my-load --max-mib=128").start().await;
    let space = super::Space { rig, name: "my-load" };
    let consumer = space.consumer("c").await;

    // The first lane makes and deletes one pod, the next five change one hot pod, and the rest have a pod each.
    let name = |lane| match lane {
        0 => "remade".into(),
        1..=5 => "hot".into(),
        _ => format!("pod-{lane}"),
    };
    let change = async |lane: usize, step: usize| {
        let name = name(lane);
        if lane == 0 && !step.is_multiple_of(3) {
            // A deletion is two changes, since the pod first gets its deletionTimestamp.
            assert!(step % 3 == 1 || api.delete_now("v1", "Pod", "my-load/remade").await);
        } else if lane == 0 || (step == 0 && !(2..=5).contains(&lane)) {
            let spec = json!({"containers": [{"name": "c", "image": "i"}]});
            api.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": "my-load", "name": name}, "spec": spec})).await;
        } else {
            let annotations = json!({format!("lane-{lane}"): step.to_string()});
            api.patch(
                "v1",
                "Pod",
                &format!("my-load/{name}"),
                json!({"metadata": {"annotations": annotations}}),
            )
            .await;
        }
    };
    for lane in 0..LANES {
        change(lane, 0).await;
    }
    let is_back = tokio::sync::Notify::new();
    let changing = futures::future::join_all((0..LANES).map(async |lane| {
        let mut pace = tokio::time::interval(Duration::from_secs(1) * LANES as u32 / 200);
        for step in 1..CHANGES / LANES {
            pace.tick().await;
            change(lane, step).await;
            if step == CHANGES / LANES * 3 / 4 {
                is_back.notify_one();
            }
        }
    }));
    let consuming = async {
        let mut events = consumer.events(CHANGES / 4).await;
        is_back.notified().await;
        for _ in 0..3 {
            events.extend(consumer.events(CHANGES / 4).await);
        }
        events
    };
    let (_, events) = tokio::join!(changing, consuming);

    let mut last = BTreeMap::new();
    for event in &events {
        let data = &event["data"];
        let before = last.insert(event["subject"].to_string(), &data["after"]).unwrap_or(&Value::Null);
        assert!(data["before"] == *before && data["merged"] == false, "{event}");
        let is_update = event["type"] == "io.kubebus.updated";
        let expected = usize::from(is_update) * if data["name"] == "remade" { 2 } else { 1 };
        assert_eq!(data["changed"].as_array().unwrap().len(), expected, "{event}");
    }
    let of = |name: &str| events.iter().filter(|event| event["data"]["name"] == name).count();
    assert_eq!([of("remade"), of("hot"), of("pod-9")], [1000, 5000, 1000]);
}
