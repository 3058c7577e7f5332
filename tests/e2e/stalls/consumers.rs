//! A consumer that sends heartbeats and no messages. A crash of NATS seldom leaves one, so the test pauses one.

use std::time::Duration;

use kubebus_bus::{Bucket, Bus, Mirror, Role, Update};
use kubebus_sandbox::{PATIENCE, Sandbox};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::foundation::connect;
use crate::harness::Suite;

const STREAM: &str = "KV_kubebus_default_watcher";

pub fn register(suite: &mut Suite) {
    suite.test(a_reader_leaves_a_consumer_that_is_stuck);
    suite.test(a_reader_keeps_a_consumer_that_has_nothing_for_it);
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
    let call = async |what: String, body: String| {
        let reply = bus.client().request(format!("$JS.API.CONSUMER.{what}"), body.into()).await.unwrap();
        serde_json::from_slice::<Value>(&reply.payload).unwrap()
    };
    let names = call(format!("NAMES.{STREAM}"), String::new()).await;
    let name = names["consumers"][0].as_str().unwrap();
    let pause = json!({"pause_until": "2100-01-01T00:00:00Z"}).to_string();
    assert_eq!(call(format!("PAUSE.{STREAM}.{name}"), pause).await["paused"], true);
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
