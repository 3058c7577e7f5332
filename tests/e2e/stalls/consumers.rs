//! Consumers that send heartbeats, and not the messages that they should.
//!
//! A damaged store leaves such a consumer only now and then, so these tests make one through NATS's API.

use std::time::Duration;

use kubebus_bus::{Bucket, Bus, Claims, Member, MemberOptions, Mirror, Role, Update};
use kubebus_protocol::{ClaimEntry, MemberEntry, Spread};
use kubebus_sandbox::{PATIENCE, Sandbox, consistently, eventually};
use kubebus_telemetry::Health;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::foundation::{Consumer, config_map, config_maps, connect};
use crate::harness::Suite;

const STREAM: &str = "KV_kubebus_default_watcher";

pub fn register(suite: &mut Suite) {
    suite.test(a_reader_leaves_a_consumer_that_is_stuck);
    suite.test(a_reader_keeps_a_consumer_that_has_nothing_for_it);
    suite.test(a_reader_that_is_loading_leaves_a_consumer_that_skips_the_marks);
    suite.test(a_member_leaves_a_consumer_that_skips_the_claims);
    suite.test(a_member_leaves_a_consumer_that_lacks_a_claim_s_dead_owner);
}

/// The configuration of each consumer that `bus` has made on a stream.
async fn own_consumers(bus: &Bus, stream: &str) -> Vec<Value> {
    let all: Value = bus.api(&format!("CONSUMER.LIST.{stream}"), "").await.unwrap();
    let configs = all["consumers"].as_array().unwrap().iter().map(|consumer| consumer["config"].clone());
    configs.filter(|config| config["description"] == bus.identity().to_string()).collect()
}

/// Makes the consumer that `bus` has on a stream skip all other subjects, and gives its name.
async fn narrow(bus: &Bus, stream: &str, subject: &str) -> String {
    let mut config = eventually("a consumer", async || own_consumers(bus, stream).await.pop()).await;
    let name = config["name"].as_str().unwrap().to_owned();
    config["filter_subjects"] = json!([subject]);
    let update = json!({"stream_name": stream, "config": config, "action": "update"});
    let updated: Value =
        bus.api(&format!("CONSUMER.CREATE.{stream}.{name}"), update.to_string()).await.unwrap();
    assert_eq!(updated["error"], Value::Null);
    name
}

/// A bucket, and a mirror of its keys under `wanted.` that has loaded.
async fn start() -> (Sandbox, Bus, Bucket, Mirror) {
    let sb = crate::sandbox().without_control_plane().start().await;
    let bus = connect(&sb.nats_url(), "watcher", Role::Core).await;
    let bucket = Bucket::of(&bus, bus.identity());
    bucket.ensure().await.unwrap();
    let mut mirror = Mirror::new(bucket.clone(), &["wanted.*"], Duration::from_secs(1));
    assert!(matches!(mirror.next().await, Update::Loaded(_)));
    (sb, bus, bucket, mirror)
}

async fn a_reader_leaves_a_consumer_that_is_stuck() {
    let (_sb, bus, bucket, mut mirror) = start().await;
    let consumers = own_consumers(&bus, STREAM).await;
    let name = consumers[0]["name"].as_str().unwrap();
    let pause = json!({"pause_until": "2100-01-01T00:00:00Z"});
    let paused: Value = bus.api(&format!("CONSUMER.PAUSE.{STREAM}.{name}"), pause.to_string()).await.unwrap();
    assert_eq!(paused["paused"], true);
    bucket.put("wanted.key", &1).await.unwrap();

    let mut causes = Vec::new();
    let reload = async {
        loop {
            match mirror.next().await {
                Update::Loaded(records) => break records,
                Update::Lost(error) => causes.push(error.to_string()),
                Update::Changed(_) => panic!("a paused consumer delivered"),
                Update::Idle => {}
            }
        }
    };
    let records = timeout(PATIENCE, reload).await.expect("the mirror stayed with its consumer");
    assert_eq!(records[0].key, "wanted.key");
    assert!(causes[0].contains("does not keep up with its stream"), "{causes:?}");
}

async fn a_reader_keeps_a_consumer_that_has_nothing_for_it() {
    let (_sb, _bus, bucket, mut mirror) = start().await;
    // Other keys change at first. Then the stream is quiet, and its last message expires.
    let expiring = bucket.expiring(Duration::from_secs(1));
    for heartbeat in 0..16 {
        if heartbeat < 7 {
            expiring.put("other", &heartbeat).await.unwrap();
        }
        assert!(matches!(mirror.next().await, Update::Idle), "at heartbeat {heartbeat}");
    }
}

async fn a_reader_that_is_loading_leaves_a_consumer_that_skips_the_marks() {
    let sb = crate::sandbox().start().await;
    sb.api().create_namespace("shop").await;
    sb.api().create(config_map("shop", "a", Value::Null)).await;
    let feed = config_maps("shop");
    let mut watcher = sb.kubebus(["watcher"]).start().await;
    let other = connect(&sb.nats_url(), "other", Role::Worker).await;
    Consumer::start(&other, feed.clone()).holds(&["a"]).await;
    watcher.terminate().await;

    // Without a watcher the reader cannot finish loading.
    let bus = connect(&sb.nats_url(), "probe", Role::Worker).await;
    let stream = bus.subjects().feed_stream(&feed.id());
    let reader = Consumer::start(&bus, feed.clone());
    let name = narrow(&bus, &stream, &bus.subjects().object(&feed.id(), "shop", "a")).await;

    reader.becomes("stalled").await;
    consistently(
        "the reader to keep its consumer while the stream stands still",
        Duration::from_secs(2),
        async || own_consumers(&bus, &stream).await.iter().map(|config| &config["name"]).eq([&json!(name)]),
    )
    .await;
    watcher.restart();
    reader.holds(&["a"]).await;
}

/// A member whose roster gets only these keys from now on.
async fn member_that_sees(keys: &str) -> (Sandbox, Member, Claims) {
    let sb = crate::sandbox().without_control_plane().start().await;
    let bus = connect(&sb.nats_url(), "watcher", Role::Core).await;
    let options = MemberOptions::with_timeout(Duration::from_millis(2500));
    let member = Member::join(&bus, options, "test", false, &Health::default());
    let claims = Claims::start(&member, Spread::Even);
    eventually("the roster", async || !claims.roster().view().borrow().members.is_empty()).await;
    narrow(&bus, STREAM, &format!("$KV.kubebus_default_watcher.{keys}")).await;
    (sb, member, claims)
}

async fn a_member_leaves_a_consumer_that_lacks_a_claim_s_dead_owner() {
    let (_sb, member, claims) = member_that_sees("claim.>").await;
    member.bucket().put("member.dead", &MemberEntry::default()).await.unwrap();
    member.bucket().put("claim.feed", &ClaimEntry::held_by("dead")).await.unwrap();
    eventually("the claim's entry", async || claims.roster().view().borrow().claims.contains_key("feed"))
        .await;

    claims.want(["feed".into()].into());
    eventually("the claim", async || claims.owned().borrow().contains_key("feed")).await;
}

async fn a_member_leaves_a_consumer_that_skips_the_claims() {
    let (_sb, member, claims) = member_that_sees("member.>").await;
    member.bucket().put("claim.feed", &ClaimEntry::held_by("")).await.unwrap();

    claims.want(["feed".into()].into());
    eventually("the claim", async || claims.owned().borrow().contains_key("feed")).await;
}
