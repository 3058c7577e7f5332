//! Members and claims, on NATS alone.

use std::{collections::BTreeSet, time::Duration};

use kubebus_bus::{Bus, Claim, Claims, Error, Member, MemberOptions, Role, feed::Publisher};
use kubebus_protocol::{feed::Mark, member::ClaimRef, shard::Spread};
use kubebus_runtime::Feed;
use kubebus_sandbox::{consistently, eventually, eventually_eq};
use kubebus_telemetry::Health;

use super::connect;
use crate::harness::Suite;

pub fn register(suite: &mut Suite) {
    suite.test(a_claim_has_one_owner_through_handovers_partitions_and_wipes);
    suite.test(losing_the_nats_leader_is_a_pause_and_not_a_reshuffle);
    suite.test(a_deposed_watcher_is_refused_by_the_stream);
}

struct Replica {
    bus: Bus,
    member: Member,
    claims: Claims,
}

impl Replica {
    async fn start(nats_url: &str, claims: usize) -> Self {
        let bus = connect(nats_url, "watcher", Role::Core).await;
        let member = Member::join(
            &bus,
            MemberOptions::with_timeout(Duration::from_millis(2500)),
            "test",
            false,
            &Health::default(),
        );
        let replica = Self { claims: Claims::start(&member, Spread::Even), bus, member };
        replica.claims.want((0..claims).map(|number| format!("c{number}")).collect());
        replica
    }

    fn held(&self) -> Vec<Claim> {
        self.claims.held().borrow().values().cloned().collect()
    }

    fn acting(&self) -> BTreeSet<String> {
        self.held()
            .iter()
            .filter(|claim| claim.is_acting())
            .map(|claim| claim.reference().name.clone())
            .collect()
    }

    fn tenures(&self) -> Vec<ClaimRef> {
        self.held().iter().map(|claim| claim.reference().clone()).collect()
    }
}

/// Waits for each replica to act on so many claims, and checks all the while that none has two owners.
async fn settle(replicas: [&Replica; 2], counts: [usize; 2]) {
    eventually_eq("claims acted on", counts, async || {
        let [first, second] = replicas.map(Replica::acting);
        assert!(
            second.iter().all(|name| !first.contains(name) || !replicas[0].acting().contains(name)),
            "two owners"
        );
        [first.len(), second.len()]
    })
    .await;
}

async fn a_claim_has_one_owner_through_handovers_partitions_and_wipes() {
    let sb = crate::sandbox().without_control_plane().start().await;
    let proxy = sb.nats().proxy().await;
    let first = Replica::start(&proxy.nats_url(), 8).await;
    eventually_eq("the only member's claims", 8, async || first.acting().len()).await;

    let in_flight = first.held();
    let second = Replica::start(&sb.nats_url(), 8).await;
    settle([&first, &second], [4, 0]).await;
    consistently("work in flight to keep its claims", Duration::from_secs(1), async || {
        second.acting().is_empty()
    })
    .await;
    drop(in_flight);
    settle([&first, &second], [4, 4]).await;

    proxy.stall();
    settle([&first, &second], [0, 8]).await;
    proxy.heal();
    settle([&first, &second], [4, 4]).await;

    let before = first.member.standing().borrow().id.clone();
    sb.nats().wipe().await;
    eventually("a new id after the wipe", async || first.member.standing().borrow().id != before).await;
    settle([&first, &second], [4, 4]).await;

    second.member.leave().await;
    settle([&first, &second], [8, 0]).await;
}

async fn losing_the_nats_leader_is_a_pause_and_not_a_reshuffle() {
    let sb = crate::sandbox().without_control_plane().nats_nodes(3).start().await;
    let first = Replica::start(&sb.nats_url(), 8).await;
    let second = Replica::start(&sb.nats_url(), 8).await;
    settle([&first, &second], [4, 4]).await;
    let tenures = [first.tenures(), second.tenures()];

    let info: serde_json::Value = first.bus.api("STREAM.INFO.KV_kubebus_default_watcher", "").await.unwrap();
    assert_eq!(info["config"]["num_replicas"], 3);
    sb.nats().nodes().iter().find(|node| info["cluster"]["leader"] == node.name()).unwrap().kill();
    for claim in [&first.held()[0], &second.held()[0]] {
        assert!(tokio::time::timeout(Duration::from_secs(60), claim.prove()).await.unwrap());
    }
    settle([&first, &second], [4, 4]).await;
    assert_eq!([first.tenures(), second.tenures()], tenures);
}

async fn a_deposed_watcher_is_refused_by_the_stream() {
    let sb = crate::sandbox().without_control_plane().start().await;
    let replica = Replica::start(&sb.nats_url(), 1).await;
    let claim = eventually("the claim", async || replica.held().pop()).await;
    let mut mark = Mark::default();
    mark.feed = Feed::new("v1", "Pod");
    let change = |name: &str| kubebus_bus::feed::Change {
        op: kubebus_protocol::feed::Op::Put,
        namespace: "ns".into(),
        name: name.into(),
        uid: "u".into(),
        resource_version: "1".into(),
        api_version: "v1".into(),
        traceparent: None,
        body: Default::default(),
    };

    // Both believe that they hold the claim, so only the stream can tell them apart.
    let mut deposed = Publisher::take(&replica.bus, &claim, &mark).await.unwrap();
    deposed.publish(vec![change("a"), change("b")]).await.unwrap();
    let mut successor = Publisher::take(&replica.bus, &claim, &mark).await.unwrap();
    assert!(matches!(
        deposed.publish(vec![change("c"), change("d"), change("e")]).await,
        Err(Error::Conflict)
    ));
    assert!(matches!(deposed.publish(vec![change("f")]).await, Err(Error::Conflict)));
    assert!(matches!(deposed.mark(&mark).await, Err(Error::Conflict)));
    let mut names = Vec::new();
    successor.survey(|change| names.push(change.name)).await.unwrap();
    assert_eq!(names, ["a", "b"]);
}
