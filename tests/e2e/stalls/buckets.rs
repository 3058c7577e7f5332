//! What stays in a bucket, and what a reader makes of it.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;
use kubebus_bus::{Bucket, Bus, Claims, Member, MemberOptions, Role};
use kubebus_protocol::{ClaimEntry, Spread, codec};
use kubebus_sandbox::{Sandbox, eventually, eventually_eq};
use kubebus_telemetry::Health;

use crate::foundation::connect;
use crate::harness::Suite;

const STREAM: &str = "KV_kubebus_default_watcher";
const KEYS: &str = "$KV.kubebus_default_watcher";

pub fn register(suite: &mut Suite) {
    suite.test(a_claim_that_nobody_wants_expires_and_can_be_taken_again);
    suite.test(a_load_has_every_key_though_they_are_being_rewritten);
    suite.test(an_entry_of_another_protocol_version_is_not_read);
}

async fn start() -> (Sandbox, Bus, Bucket) {
    let sb = crate::sandbox().without_control_plane().start().await;
    let bus = connect(&sb.nats_url(), "watcher", Role::Core).await;
    let bucket = Bucket::of(&bus, bus.identity());
    bucket.ensure().await.unwrap();
    (sb, bus, bucket)
}

async fn a_claim_that_nobody_wants_expires_and_can_be_taken_again() {
    let (_sb, bus, bucket) = start().await;
    bucket.put("claim.orphan", &ClaimEntry::held_by("long-gone")).await.unwrap();
    let options = MemberOptions::with_timeout(Duration::from_millis(2500));
    let claims = Claims::start(&Member::join(&bus, options, "test", false, &Health::default()), Spread::Even);
    let is_owned = async || claims.owned().borrow().contains_key("feed");
    claims.want(["feed".into()].into());
    eventually("the claim", is_owned).await;

    claims.want(BTreeSet::new());
    for name in ["feed", "orphan"] {
        eventually(&format!("the claim {name} to get a time to live"), async || {
            let stored = bus.last_on(STREAM, &format!("{KEYS}.claim.{name}")).await.unwrap().unwrap();
            stored.headers.get("Nats-TTL").is_some()
        })
        .await;
    }
    // Readers are not told of an expiry, so the member still remembers this entry's revision.
    bucket
        .clone()
        .expiring(Duration::from_secs(1))
        .put("claim.feed", &ClaimEntry::held_by(""))
        .await
        .unwrap();
    eventually("the expiry", async || bucket.get::<ClaimEntry>("claim.feed").await.unwrap().is_none()).await;
    claims.want(["feed".into()].into());
    eventually("the claim again", is_owned).await;
}

async fn a_load_has_every_key_though_they_are_being_rewritten() {
    let (_sb, _bus, bucket) = start().await;
    let write_all =
        async || join_all(["a", "b", "c"].map(async |key| bucket.put(key, &0).await.unwrap())).await;
    write_all().await;
    let rewrite = async {
        loop {
            write_all().await;
        }
    };
    let load = async {
        for attempt in 0..1000 {
            assert_eq!(bucket.load(&["*"]).await.unwrap().len(), 3, "load {attempt}");
        }
    };
    tokio::select! {
        () = rewrite => {}
        () = load => {}
    }
}

async fn an_entry_of_another_protocol_version_is_not_read() {
    let (_sb, bus, bucket) = start().await;
    for (version, readable) in [(Some("2"), false), (Some("1.7"), true), (None, true)] {
        let headers = version.map(|version| ("Kubebus-Protocol".parse().unwrap(), version.parse().unwrap()));
        let request = async_nats::Request::new().headers(headers.into_iter().collect());
        let request = request.payload(codec::encode(&7).unwrap().into());
        bus.client().send_request(format!("{KEYS}.key"), request).await.unwrap();
        assert_eq!(bucket.get::<u8>("key").await.is_ok(), readable, "{version:?}");
        eventually_eq("a load", readable, async || {
            bucket.load(&["key"]).await.unwrap()[0].value::<u8>().is_ok()
        })
        .await;
    }
}
