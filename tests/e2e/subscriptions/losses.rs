//! What is logged when changes were missed, or events lost.

use kubebus_bus::Role;
use kubebus_sandbox::eventually;
use serde_json::json;

use super::{Rig, consumer::told};
use crate::foundation::connect;

pub async fn a_log_that_overruns_a_consumer_has_a_gap(rig: &Rig) {
    let space = rig.space("my-overrun").await;
    let _subscriber = space.subscribe(" --max-mib=1").start().await;
    let (awake, asleep) = (space.consumer("awake").await, space.consumer("asleep").await);
    let put = async |value: usize| space.put("a", format!("{value:<50000}")).await;
    for value in 0..7 {
        put(value).await;
    }
    awake.events(7).await;
    eventually("a warning", async || rig.findings().await.contains("the consumer asleep (7 behind")).await;
    for value in 7..12 {
        put(value).await;
    }
    let events = awake.events(7).await;
    let gap = events.iter().position(|event| event["type"] == "io.kubebus.gap").unwrap();
    assert_eq!(events[gap]["data"]["reason"], "overrun");
    assert!(events[gap]["data"]["consumers"].as_array().unwrap().contains(&json!("asleep")));
    assert_eq!(events[gap + 1]["type"], "io.kubebus.sync");
    while asleep.events(1).await[0] != events[gap] {}
}

pub async fn a_new_definition_has_a_gap(rig: &Rig) {
    let space = rig.space("my-redefined").await;
    space.put("a", "1").await;
    space.subscribe("").start().await.terminate().await;
    let consumer = space.consumer("c").await;
    let resized = space.subscribe(" --retain=1m --max-mib=32").start().await;
    space.put("a", "2").await;
    consumer.expect(&["sync a >1", "updated a 1>2"]).await;
    let status = rig.kubebus("status").output().await.success();
    assert!(
        status.lines().any(|line| line.starts_with("my-redefined") && line.contains("of 32 MiB  60s")),
        "{status}"
    );

    // One that has died is no rival.
    resized.kill();
    let _narrower = space.subscribe(" --field=data").start().await;
    consumer.expect(&["gap redefined 1", "sync a >2"]).await;
}

pub async fn objects_that_outgrow_the_log_are_reported_until_they_fit(rig: &Rig) {
    let space = rig.space("my-outgrown").await;
    let subscriber = space.subscribe(" --max-mib=1").start().await;
    let consumer = space.consumer("c").await;
    for name in ["a", "b", "c"] {
        space.put(name, "1".repeat(200_000)).await;
    }
    consumer.expect(&["created a >11111111", "created b >11111111"]).await;
    subscriber.logged("raise --max-mib").await;
    assert!(!subscriber.is_ready().await);
    eventually("a problem", async || {
        rig.findings().await.contains("my-outgrown: the objects take more than 0.5 MiB")
    })
    .await;
    space.put("c", "2").await;
    consumer.expect(&["created c >2 merged"]).await;
    subscriber.ready().await;
}

pub async fn what_changed_while_the_watcher_was_away_is_merged(rig: &mut Rig) {
    let space = rig.space("my-away").await;
    for name in ["edited", "gone", "remade", "same"] {
        space.put(name, "1").await;
    }
    let _subscriber = space.subscribe("").start().await;
    let consumer = space.consumer("c").await;
    consumer.events(4).await;
    rig.watcher.terminate().await;
    space.put("edited", "2").await;
    space.put("edited", "3").await;
    space.delete("gone").await;
    space.put("new", "1").await;
    space.delete("remade").await;
    space.put("remade", "2").await;
    rig.watcher.restart();
    let merged =
        ["updated edited 1>3", "deleted gone 1>", "created new >1", "deleted remade 1>", "created remade >2"];
    assert_eq!(
        Vec::from_iter(consumer.events(5).await.iter().map(told)),
        merged.map(|event| format!("{event} merged"))
    );
    super::Space { rig, name: "my-away" }.put("same", "2").await;
    consumer.expect(&["updated same 1>2"]).await;
}

pub async fn a_crash_of_nats_that_loses_nothing_has_no_gap(rig: &mut Rig) {
    let space = rig.space("my-crashed").await;
    for name in ["a", "b", "c"] {
        space.put(name, "1").await;
    }
    let mut subscriber = space.subscribe("").start().await;
    space.delete("b").await;
    let bus = connect(&rig.sb.nats_url(), "my-crashed", Role::Worker).await;
    let stream = bus.subjects().checkpoint_stream(bus.identity());
    let subject = bus.subjects().checkpoint_prefix(bus.identity()) + "my-crashed.b";
    eventually("the checkpoint to forget b", async || {
        bus.last_on(&stream, &subject).await.unwrap().is_none()
    })
    .await;
    subscriber.terminate().await;

    // Unless it is told to remove them, NATS now revives the messages that b's last one had replaced.
    rig.sb.nats().kill();
    rig.sb.nats().start().await;
    subscriber.restart();
    let consumer = space.consumer("c").await;
    consumer.expect(&["sync a >1", "sync b >1", "sync c >1", "deleted b 1>"]).await;
    space.put("a", "2").await;
    assert_eq!(consumer.events(1).await[0]["type"], "io.kubebus.updated");
}

pub async fn a_rollback_and_a_wipe_each_have_a_gap(rig: &mut Rig) {
    let space = rig.space("my-lost").await;
    space.put("a", "1").await;
    let _subscriber = space.subscribe("").start().await;
    let pipe = rig.kubebus("events my-lost --follow").spawn();
    pipe.logged("io.kubebus.sync").await;
    let nats = rig.sb.nats();
    let copy = nats.snapshot().await;
    space.put("b", "1").await;
    pipe.logged("my-lost/b").await;

    nats.restore(&copy).await;
    space.consumer("c").await.expect(&["sync a >1", "gap lost 2", "sync a >1", "sync b >1"]).await;
    eventually("the pipe to go on", async || pipe.log().matches("io.kubebus.sync").count() == 3).await;
    nats.wipe().await;
    space.consumer("c").await.expect(&["gap lost 2", "sync a >1", "sync b >1"]).await;
    eventually("the pipe to go on", async || pipe.log().matches("io.kubebus.gap").count() == 2).await;
}
