//! Feeds that are too large for NATS's store, or for the watcher's memory.

use kubebus_bus::Role;
use kubebus_protocol::Op;
use kubebus_runtime::Feed;
use kubebus_sandbox::{Builder, Sandbox, eventually};
use serde_json::json;

use super::{Alerts, a_new_node_turns_ready, doctor_finds};
use crate::foundation::{Consumer, config_map, config_maps, connect};
use crate::harness::Suite;

const DOES_NOT_FIT: &str = "does not fit";

pub fn register(suite: &mut Suite) {
    suite.test(a_feed_over_the_server_s_limit_is_unknown_and_the_rest_go_on);
    suite.test(a_feed_over_a_cluster_s_account_limit_is_unknown_and_the_rest_go_on);
    suite.test(a_store_that_is_full_at_the_start_is_recovered_from);
    suite.test(a_store_with_no_room_for_audit_records_is_reported);
    suite.test(a_feed_and_its_tombstones_are_bounded_where_the_store_is_not);
    suite.test(large_objects_cost_the_watcher_bounded_memory);
}

fn account(max_file: &str) -> String {
    format!(
        "accounts {{ BUS {{ jetstream {{ max_file: {max_file} }}, users: [{{user: bus, password: bus}}] }} }}\nno_auth_user: bus"
    )
}

/// Creates ConfigMaps of 900 kB in the namespace `large`, and gives their names in order.
async fn create_large(sb: &Sandbox, count: usize) -> Vec<String> {
    sb.api().create_namespace("large").await;
    let names = Vec::from_iter((0..count).map(|number| format!("c{number:03}")));
    for name in &names {
        sb.api().create(config_map("large", name, json!({"k": "x".repeat(900_000)}))).await;
    }
    names
}

async fn delete_large(sb: &Sandbox) {
    sb.api().request(http::Method::DELETE, "/api/v1/namespaces/large/configmaps", None).await.unwrap();
}

async fn a_tail_of_too_much_stops_nothing_else(sandbox: Builder) {
    let sb = sandbox.start().await;
    let services = sb.start_services(["watcher", "watcher", "writer", "lease-renewer"]).await;
    a_new_node_turns_ready(&sb, "before").await;
    create_large(&sb, 20).await;
    let alerts = Alerts::over(&sb, &services.each_ref()).await;

    let tail = sb.kubebus(["tail", "cm"]).spawn();
    doctor_finds(&sb, &["feed ConfigMap", DOES_NOT_FIT]).await;
    tail.logged(DOES_NOT_FIT).await;
    alerts.raise("KubebusFeedTooLarge").await;
    a_new_node_turns_ready(&sb, "during").await;
    assert!(!tail.log().contains("following"));

    delete_large(&sb).await;
    tail.logged("following ConfigMap").await;
}

async fn a_feed_over_the_server_s_limit_is_unknown_and_the_rest_go_on() {
    a_tail_of_too_much_stops_nothing_else(crate::sandbox().nats_max_store(12 << 20)).await;
}

async fn a_feed_over_a_cluster_s_account_limit_is_unknown_and_the_rest_go_on() {
    a_tail_of_too_much_stops_nothing_else(crate::sandbox().nats_nodes(3).nats_config(&account("36MB"))).await;
}

async fn a_store_that_is_full_at_the_start_is_recovered_from() {
    let sb = crate::sandbox().nats_config(&account("-1")).start().await;
    let mut services = sb.start_services(["watcher", "writer", "lease-renewer"]).await;
    create_large(&sb, 12).await;
    let tail = sb.kubebus(["tail", "cm"]).spawn();
    tail.logged("following ConfigMap").await;
    tail.kill();
    services.iter().for_each(|service| service.kill());

    sb.nats().reload(&account("8MB"));
    doctor_finds(&sb, &["bytes of storage"]).await;
    services.iter_mut().for_each(|service| service.restart());
    a_new_node_turns_ready(&sb, "after").await;
}

async fn a_store_with_no_room_for_audit_records_is_reported() {
    let sb = crate::sandbox().nats_max_store(12 << 20).start().await;
    let [_watcher, writer] = sb.start_services(["watcher", "writer"]).await;
    doctor_finds(&sb, &["no audit stream"]).await;
    writer.logged("cannot make the audit stream, which needs 256 MiB").await;
    let why = sb.kubebus(["why", "node/a"]).output().await;
    assert!(why.stderr.contains("no audit stream"), "{}", why.stderr);
}

async fn a_feed_and_its_tombstones_are_bounded_where_the_store_is_not() {
    let sb = crate::sandbox().start().await;
    let _watcher = sb.kubebus(["watcher"]).env("KUBEBUS_MAX_FEED_MIB", "5").start().await;
    let bus = connect(&sb.nats_url(), "probe", Role::Worker).await;
    create_large(&sb, 2).await;
    let consumer = Consumer::start(&bus, config_maps("large"));
    consumer.holds(&["c000", "c001"]).await;
    delete_large(&sb).await;
    consumer.holds(&[]).await;
    let tombstone = consumer.last_change("c000");
    assert!(tombstone.op == Op::Delete && tombstone.body.len() < 1000, "{} bytes", tombstone.body.len());
    assert_eq!(consumer.body("c000")["metadata"]["name"], "c000");

    create_large(&sb, 10).await;
    eventually("the feed to name its limit", async || {
        let status = consumer.seen.lock().status.clone();
        !status.state.is_complete() && status.detail.contains("--max-feed-mib")
    })
    .await;
}

async fn large_objects_cost_the_watcher_bounded_memory() {
    let sb = crate::sandbox().start().await;
    let names = create_large(&sb, 150).await;
    let [watcher] = sb.start_services(["watcher"]).await;
    let bus = connect(&sb.nats_url(), "probe", Role::Worker).await;
    let bystander = Consumer::start(&bus, Feed::new("v1", "Node"));
    bystander.holds(&[]).await;
    let statuses = bystander.seen.lock().statuses.len();
    let before = watcher.peak_rss();

    Consumer::start(&bus, config_maps("large"))
        .holds(&Vec::from_iter(names.iter().map(String::as_str)))
        .await;
    let growth = (watcher.peak_rss() - before) >> 20;
    assert!(growth < 128, "135 MB of objects took the watcher {growth} MiB");
    assert_eq!(bystander.seen.lock().statuses[statuses..], []);
}
