//! After a crash, a NATS server revives messages that were replaced by one that has since expired.

use std::time::Duration;

use futures::StreamExt;
use kubebus_bus::{Bucket, Claims, Member, MemberOptions, Role, expiring, protocol_headers};
use kubebus_protocol::{ClaimEntry, MemberEntry, Spread, codec, header::OP};
use kubebus_sandbox::{PATIENCE, eventually};
use kubebus_telemetry::Health;
use serde_json::Value;
use tokio::time::timeout;

use crate::foundation::{Consumer, config_map, config_maps, connect};
use crate::harness::Suite;

const SECOND: Duration = Duration::from_secs(1);

pub fn register(suite: &mut Suite) {
    suite.test(a_member_that_only_one_copy_of_the_bucket_has_is_revoked);
    suite.test(a_claim_that_a_crash_has_revived_is_free);
    suite.test(a_deleted_object_that_a_crash_has_revived_is_erased);
}

async fn a_member_that_only_one_copy_of_the_bucket_has_is_revoked() {
    let sb = crate::sandbox().without_control_plane().start().await;
    let bus = connect(&sb.nats_url(), "watcher", Role::Core).await;
    let options = MemberOptions::with_timeout(Duration::from_millis(2500));
    let claims = Claims::start(&Member::join(&bus, options, "test", false, &Health::default()), Spread::Even);
    eventually("the roster", async || claims.roster().view().borrow().synced).await;
    // Readers are not told of an expiry. So this one goes on seeing an entry that writes do not find.
    let bucket = Bucket::of(&bus, bus.identity()).expiring(SECOND);
    bucket.put("member.revived", &MemberEntry::default()).await.unwrap();
    eventually("the entry", async || claims.roster().view().borrow().eligible().contains(&"revived")).await;

    claims.want(["a".into(), "b".into()].into());
    eventually("both claims", async || claims.owned().borrow().len() == 2).await;
}

/// What a crash would revive is the last entry that does not expire.
async fn a_claim_that_a_crash_has_revived_is_free() {
    let sb = crate::sandbox().without_control_plane().start().await;
    let bus = connect(&sb.nats_url(), "watcher", Role::Core).await;
    let mut writes = bus.client().subscribe("$KV.kubebus_default_watcher.claim.feed").await.unwrap();
    let options = MemberOptions::with_timeout(Duration::from_millis(2500));
    let claims = Claims::start(&Member::join(&bus, options, "test", false, &Health::default()), Spread::Even);
    claims.want(["feed".into()].into());
    eventually("the claim", async || claims.owned().borrow().contains_key("feed")).await;

    claims.want([].into());
    let mut lasting = None;
    while let Some(write) = timeout(PATIENCE, writes.next()).await.unwrap()
        && write.headers.unwrap().get("Nats-TTL").is_none()
    {
        lasting = Some(codec::decode::<ClaimEntry>(&write.payload).unwrap().member);
    }
    assert_eq!(lasting.as_deref(), Some(""));
}

async fn a_deleted_object_that_a_crash_has_revived_is_erased() {
    let sb = crate::sandbox().nats_nodes(3).start().await;
    sb.api().create_namespace("shop").await;
    for name in ["gone", "kept"] {
        sb.api().create(config_map("shop", name, Value::Null)).await;
    }
    let feed = config_maps("shop");
    let bus = connect(&sb.nats_url(), "probe", Role::Worker).await;
    let stream = bus.subjects().feed_stream(&feed.id());
    let subject = bus.subjects().object(&feed.id(), "shop", "gone");
    let watcher = sb.kubebus(["watcher"]).start().await;
    Consumer::start(&bus, feed.clone()).holds(&["gone", "kept"]).await;
    watcher.terminate().await;

    // This stands in for the watcher's tombstone, which would take ten minutes to expire.
    sb.api().delete("v1", "ConfigMap", "shop/gone").await;
    let mut headers = expiring(protocol_headers(None), SECOND);
    headers.insert(OP, "delete");
    bus.client().request_with_headers(subject.clone(), headers, "".into()).await.unwrap();
    let messages = async |count: u64| {
        for node in sb.nats().nodes() {
            let page = node.monitor("jsz?streams=true").await;
            let streams = page["account_details"][0]["stream_detail"].as_array().cloned().unwrap_or_default();
            if !streams.iter().any(|it| it["name"] == stream && it["state"]["messages"] == count) {
                return false;
            }
        }
        true
    };
    eventually("each copy to have one object and the mark", async || messages(2).await).await;

    // The watcher would list again if its server or the stream's leader crashed, so only the others do.
    let info: Value = bus.api(&format!("STREAM.INFO.{stream}"), "").await.unwrap();
    let (leader, followers): (Vec<_>, Vec<_>) =
        sb.nats().nodes().iter().partition(|node| info["cluster"]["leader"] == node.name());
    let _watcher = sb.kubebus(["watcher"]).nats_url(leader[0].url()).start().await;
    let bus = connect(&leader[0].url(), "probe", Role::Worker).await;
    Consumer::start(&bus, feed.clone()).holds(&["kept"]).await;
    for node in followers {
        node.kill();
        node.start().await;
        eventually("the server to catch up", async || node.passes("/healthz").await).await;
    }

    eventually("each copy to have the erasure too", async || {
        Consumer::start(&bus, feed.clone()).holds(&["kept"]).await;
        messages(3).await
    })
    .await;
    assert_eq!(
        bus.last_on(&stream, &subject).await.unwrap().unwrap().headers.get(OP).unwrap().as_str(),
        "delete"
    );
}
