//! No fault deletes or rewrites a mirror pod.

use std::{collections::BTreeMap, fs};

use kubebus_sandbox::{Sandbox, eventually, eventually_eq};
use serde_json::Value;

use super::manage::{FLEET, NODES, Rig};
use super::{Directory, expect, manifest, pod_writes};
use crate::harness::{Group, Suite};

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Fleet::start, |fleet| &fleet.rig.sb)
            .exclusive(restarts_of_the_checkers_and_a_publisher_touch_no_mirror)
            .exclusive(an_unreadable_directory_touches_no_mirror)
            .exclusive(a_wipe_touches_no_mirror_though_one_publisher_returns_late)
            .exclusive(a_restored_index_of_a_dead_publisher_deletes_nothing),
    );
}

/// Simulated nodes whose mirror pods all match their manifests.
struct Fleet {
    /// The directory of every node.
    common: Directory,
    /// A second directory for `fleet-0`, which must not lose its pod when the other is back first.
    own: Directory,
    uids: BTreeMap<String, Value>,
    writes: usize,
    rig: Rig,
}

impl Fleet {
    async fn start() -> Self {
        let rig = Rig::start().await;
        let sb = &rig.sb;
        for checker in &rig.checkers {
            let shards = async || checker.metrics().await.sum("kubebus_shards", &[]);
            eventually_eq("a replica's share of the shards", 32.0, shards).await;
        }
        sb.api().create_namespace("fleet").await;
        sb.api().create_nodes("fleet", NODES).await;
        let common = Directory::publish(sb, FLEET, &[("web.yaml", &manifest("fleet", "web"))]).await;
        let own = Directory::publish(sb, "--node=fleet-0", &[("db.yaml", &manifest("fleet", "db"))]).await;
        eventually_eq("the mirror pods", NODES + 1, async || uids(sb).await.len()).await;
        expect(sb, "", 0, &[]).await;
        let writes = eventually("the audit log to have their creation", async || {
            Some(pod_writes(sb, |_| true).len()).filter(|writes| *writes > NODES)
        })
        .await;
        Self { common, own, uids: uids(sb).await, writes, rig }
    }

    async fn assert_untouched(&self) {
        assert_eq!(uids(&self.rig.sb).await, self.uids);
        assert_eq!(pod_writes(&self.rig.sb, |_| true).len(), self.writes);
    }
}

/// The uid of each pod in the namespace `fleet`.
async fn uids(sb: &Sandbox) -> BTreeMap<String, Value> {
    let pods = sb.api().list("v1", "Pod", "fleet").await;
    pods.iter()
        .map(|pod| (pod["metadata"]["name"].as_str().unwrap().into(), pod["metadata"]["uid"].clone()))
        .collect()
}

async fn restarts_of_the_checkers_and_a_publisher_touch_no_mirror(fleet: &mut Fleet) {
    for checker in &mut fleet.rig.checkers {
        checker.kill();
        checker.restart();
    }
    let sb = &fleet.rig.sb;
    assert!(fleet.common.publisher.terminate().await.success());
    expect(sb, "fleet-1", 2, &[("cannot-tell", "has stopped")]).await;
    fleet.common.publisher.restart();
    expect(sb, "fleet-0", 0, &[]).await;
    fleet.assert_untouched().await;
}

async fn an_unreadable_directory_touches_no_mirror(fleet: &mut Fleet) {
    let sb = &fleet.rig.sb;
    let away = fleet.common.path.with_extension("away");
    fs::rename(&fleet.common.path, &away).unwrap();
    expect(sb, "fleet-1", 2, &[("cannot-tell", "cannot read")]).await;
    fs::rename(&away, &fleet.common.path).unwrap();
    expect(sb, "fleet-1", 0, &[]).await;
    fleet.assert_untouched().await;
}

async fn a_wipe_touches_no_mirror_though_one_publisher_returns_late(fleet: &mut Fleet) {
    let sb = &fleet.rig.sb;
    fleet.own.publisher.pause();
    sb.nats().wipe().await;
    expect(sb, "fleet-1", 0, &[]).await;
    expect(sb, "fleet-0", 2, &[("cannot-tell", "node:fleet-0, which is not published")]).await;
    fleet.own.publisher.resume();
    expect(sb, "fleet-0", 0, &[]).await;
    fleet.assert_untouched().await;
}

/// The restored index lacks a manifest that was added after the copy was taken.
async fn a_restored_index_of_a_dead_publisher_deletes_nothing(Fleet { own, rig, .. }: &mut Fleet) {
    let sb = &rig.sb;
    let snapshot = sb.nats().snapshot().await;
    own.write("new.yaml", manifest("fleet", "new"));
    eventually_eq("the new mirror", NODES + 2, async || uids(sb).await.len()).await;
    let before = uids(sb).await;
    own.publisher.kill();
    sb.nats().restore(&snapshot).await;
    expect(sb, "fleet-0", 2, &[("cannot-tell", "has gone silent")]).await;
    assert_eq!(uids(sb).await, before);
}
