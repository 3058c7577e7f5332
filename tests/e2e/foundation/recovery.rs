//! Feeds through the loss of the watcher, of NATS's store and of the API server.

use std::collections::BTreeMap;

use kubebus_bus::Role;
use kubebus_protocol::feed::Op;
use kubebus_sandbox::{Sandbox, eventually, eventually_eq};
use serde_json::{Value, json};

use super::{Consumer, config_map, config_maps, connect};
use crate::harness::Suite;

pub fn register(suite: &mut Suite) {
    suite.test(a_consumer_never_goes_back_whatever_fails);
    suite.test(a_feed_is_unknown_while_it_is_forbidden_or_stalled);
    suite.test(with_the_chart_s_pings_a_silently_dead_writer_stops_getting_intents);
}

async fn create(sb: &Sandbox, name: &str) {
    sb.api().create(config_map("work", name, json!({"made": name}))).await;
}

async fn delete(sb: &Sandbox, name: &str) {
    assert!(sb.api().delete("v1", "ConfigMap", &format!("work/{name}")).await);
}

async fn edit(sb: &Sandbox, consumer: &Consumer, value: &str) {
    sb.api().patch("v1", "ConfigMap", "work/kept", json!({"data": {"edit": value}})).await;
    eventually_eq("the edit", value, async || consumer.body("kept")["data"]["edit"].clone()).await;
}

/// Whenever the feed was complete, `kept` was there, nothing went back, and nothing deleted came back.
fn assert_never_backwards(consumer: &Consumer) {
    let mut last = BTreeMap::new();
    let mut gone = Vec::new();
    for objects in &consumer.seen.lock().snapshots {
        assert!(objects.contains_key("kept"), "an object that exists read as absent");
        assert!(
            objects.iter().all(|(name, version)| last.get(name) <= Some(version) && !gone.contains(name)),
            "{last:?}, then {objects:?}"
        );
        gone.extend(last.keys().filter(|name| !objects.contains_key(*name)).cloned());
        last = objects.clone();
    }
}

async fn a_consumer_never_goes_back_whatever_fails() {
    let sb = crate::sandbox().start().await;
    sb.api().create_namespace("work").await;
    for name in ["kept", "a", "b", "c", "d"] {
        create(&sb, name).await;
    }
    let [mut watcher] = sb.start_services(["watcher"]).await;
    let bus = connect(&sb.nats_url(), "probe", Role::Worker).await;
    let consumer = Consumer::start(&bus, config_maps("work"));
    consumer.holds(&["a", "b", "c", "d", "kept"]).await;

    // A deletion made while the watcher is down arrives, and nothing unchanged is published again.
    watcher.kill();
    let before = consumer.seen.lock().changes.len();
    delete(&sb, "a").await;
    watcher.restart();
    consumer.holds(&["b", "c", "d", "kept"]).await;
    assert_eq!(
        (consumer.last_change("a").op, &consumer.body("a")["data"]["made"]),
        (Op::Delete, &json!("a"))
    );
    assert_eq!(consumer.seen.lock().changes.len(), before + 1);

    // A store restored from an older copy holds a live mark, and objects that are gone.
    let older = sb.nats().snapshot().await;
    delete(&sb, "b").await;
    edit(&sb, &consumer, "after the copy").await;
    consumer.holds(&["c", "d", "kept"]).await;
    sb.nats().restore(&older).await;
    create(&sb, "e").await;
    consumer.holds(&["c", "d", "e", "kept"]).await;

    sb.nats().stop().await;
    delete(&sb, "c").await;
    sb.nats().wipe().await;
    consumer.holds(&["d", "e", "kept"]).await;

    // The watcher's version has expired by the time that it can watch again.
    watcher.pause();
    delete(&sb, "d").await;
    sb.control_plane().compact_etcd().await;
    sb.control_plane().restart_api_server().await;
    watcher.resume();
    consumer.holds(&["e", "kept"]).await;
    edit(&sb, &consumer, "after the restart").await;
    assert_never_backwards(&consumer);

    // The one exception: after a restore of etcd the feed follows the cluster back.
    let older = sb.control_plane().snapshot_etcd().await;
    for number in 0..40 {
        sb.api().patch("v1", "ConfigMap", "work/kept", json!({"data": {"edit": number.to_string()}})).await;
    }
    delete(&sb, "e").await;
    consumer.holds(&["kept"]).await;
    sb.control_plane().restore_etcd(&older).await;
    consumer.holds(&["e", "kept"]).await;
    assert_eq!(consumer.body("kept")["data"]["edit"], "after the restart");
}

async fn a_feed_is_unknown_while_it_is_forbidden_or_stalled() {
    let sb = crate::sandbox().start().await;
    sb.api().create_namespace("work").await;
    create(&sb, "kept").await;
    let grant = async |verb: &str, resource: &str| {
        sb.kubectl(["create", "clusterrole", resource, "--verb", verb, "--resource", resource])
            .await
            .success();
        sb.kubectl(["create", "clusterrolebinding", resource, "--clusterrole", resource, "--user=limited"])
            .await
            .success();
    };
    grant("get", "namespaces").await;
    let limited = sb.control_plane().user_kubeconfig("limited", None);
    let first = sb.kubebus(["watcher"]).kubeconfig(&limited).start().await;
    let bus = connect(&sb.nats_url(), "probe", Role::Worker).await;
    let consumer = Consumer::start(&bus, config_maps("work"));
    assert!(consumer.becomes("forbidden").await.detail.contains("cannot list"));
    grant("list,watch", "configmaps").await;
    consumer.holds(&["kept"]).await;

    // The paused watcher is deposed, and has old events to publish when it goes on.
    first.pause();
    for value in ["1", "2"] {
        sb.api().patch("v1", "ConfigMap", "work/kept", json!({"data": {"edit": value}})).await;
    }
    sb.api().create(config_map("work", "brief", Value::Null)).await;
    consumer.becomes("stalled").await;
    let [_second] = sb.start_services(["watcher"]).await;
    consumer.holds(&["brief", "kept"]).await;
    delete(&sb, "brief").await;
    edit(&sb, &consumer, "3").await;
    first.resume();
    first.logged("this member was revoked").await;
    eventually("the deposed watcher to be a member again", async || first.is_ready().await).await;
    edit(&sb, &consumer, "4").await;
    consumer.holds(&["kept"]).await;
    assert_never_backwards(&consumer);
}

async fn with_the_chart_s_pings_a_silently_dead_writer_stops_getting_intents() {
    let settings = include_str!("../../../deploy/nats.conf").lines().filter(|line| line.starts_with("ping_"));
    let sb = settings.fold(crate::sandbox(), |builder, line| builder.nats_config(line)).start().await;
    let proxy = sb.nats().proxy().await;
    let _dead = sb.kubebus(["writer"]).nats_url(proxy.nats_url()).start().await;
    let _alive = sb.start_services(["writer"]).await;
    let writer =
        kubebus_runtime::Writer::new(connect(&sb.nats_url(), "lease-renewer", Role::Worker).await, "");
    proxy.stall();
    let namespace = kubebus_runtime::Target::new("v1", "Namespace", "", "default");
    let get = kubebus_runtime::Intent::get(namespace).within(std::time::Duration::from_secs(2));
    kubebus_sandbox::eventually("thirty intents to be answered together", async || {
        futures::future::try_join_all((0..30).map(|_| writer.send(get.clone()))).await
    })
    .await;
}
