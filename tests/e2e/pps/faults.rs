//! Late feeds, a wiped bus and replicas that are down.

use std::time::Duration;

use futures::{FutureExt, StreamExt};
use kubebus_sandbox::{consistently, eventually, eventually_eq};
use serde_json::{Value, json};

use super::admission::unowned_pod;
use super::lag::Lag;
use super::rig::{Replica, Rig};
use super::space::{ALPHA, HOST, STATE, SWITCH, Space, ZONE, merged, zoned};
use crate::harness::{Group, Suite};

/// How long a wrong write is given to show itself.
const WATCHFUL: Duration = Duration::from_secs(2);

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Lagging::start, |lagging| &lagging.rig.sandbox)
            .exclusive(a_late_workload_feed_drops_nothing)
            .exclusive(a_late_pod_feed_drops_nothing)
            .exclusive(a_late_whitelist_drops_nothing)
            .exclusive(a_status_conflict_is_recomputed)
            .exclusive(outages_hold_up_only_pods_that_may_have_a_pin)
            .exclusive(without_a_certificate_it_records_and_says_that_it_cannot_pin),
    );
}

/// A rig with one replica, whose feeds can be held back.
struct Lagging {
    rig: Rig,
    lag: Lag,
}

impl Lagging {
    async fn start() -> Self {
        let sandbox = crate::sandbox().audit_log().start().await;
        let lag = Lag::start(&sandbox.nats_url()).await;
        let replica = Replica::spawn(&sandbox, &lag.nats_url);
        let rig = Rig::around(sandbox, vec![replica]).await;
        rig.install_own_crd().await;
        rig.install_custom_kind("ShardSet", false).await;
        Self { rig, lag }
    }
}

fn recorded_on_n2(pod: &str) -> Value {
    json!({"status": {"observedGeneration": 0, "podStates": {pod: {"nodeName": "n2", "nodeTopologyLabels": {ZONE: "b"}}}}})
}

async fn a_late_workload_feed_drops_nothing(Lagging { rig, lag }: &mut Lagging) {
    let space = rig.space("late-workload").await;
    let grown = space.stateful_set("grown", zoned(), json!({"replicas": 1})).await;
    space.generated("grown").await;
    lag.hold("statefulset");
    space.patch(&grown, json!({"spec": {"replicas": 2}})).await;
    let unseen = space.stateful_set("unseen", json!({}), json!({})).await;
    space.hand_written("unseen", &unseen, json!({})).await;
    space.stateful_set("canary", zoned(), json!({})).await;
    for (name, pod) in [("grown", "grown-1"), ("unseen", "unseen-0")] {
        space.api.patch_status(ALPHA, STATE, &space.key(name), recorded_on_n2(pod)).await;
    }
    let both = async || {
        [space.records("grown").await, space.records("unseen").await] == ["grown-1@n2", "unseen-0@n2"]
    };
    consistently("both records", WATCHFUL, both).await;
    assert_eq!(space.state("canary").await, None, "the feed was not held");
    lag.release();
    space.generated("canary").await;
    for name in ["grown", "unseen"] {
        space.field_becomes(name, "/status/observedGeneration", json!(1)).await;
    }
    assert!(both().await);
}

async fn a_late_pod_feed_drops_nothing(Lagging { rig, lag }: &mut Lagging) {
    let space = rig.space("late-pods").await;
    let web = space.stateful_set("web", zoned(), json!({"replicas": 1})).await;
    let old = space.run(&web, "web-0", "n1").await;
    space.records_become("web", "web-0@n1").await;
    lag.hold("pod.");
    space.delete(&old).await;
    for pod in ["web-0", "web-9"] {
        space.run(&web, pod, "n2").await;
    }
    // As another replica, whose feed is ahead, would have left it.
    let ahead = merged(recorded_on_n2("web-0"), recorded_on_n2("web-9"));
    space.api.patch_status(ALPHA, STATE, &space.key("web"), ahead).await;
    space.run(&web, "web-8", "n2").await;
    let newer = async || space.records("web").await == "web-0@n2 web-9@n2";
    consistently("the newer records, and none of the unseen pod", WATCHFUL, newer).await;
    lag.release();
    space.records_become("web", "web-0@n2 web-8@n2 web-9@n2").await;
}

async fn a_late_whitelist_drops_nothing(Lagging { rig, lag }: &mut Lagging) {
    let space = rig.space("late-whitelist").await;
    lag.hold("configmap");
    rig.whitelist(&["ShardSet"]).await;
    let cache = space.shard_set("cache", json!({}), json!({"replicas": 1})).await;
    space.hand_written("cache", &cache, json!({})).await;
    space.api.patch_status(ALPHA, STATE, &space.key("cache"), recorded_on_n2("cache-0")).await;
    consistently("the record", WATCHFUL, async || space.records("cache").await == "cache-0@n2").await;
    assert_eq!(space.pinned_zone(&cache, "cache-0").await.unwrap(), "b");
    lag.release();
}

async fn a_status_conflict_is_recomputed(Lagging { rig, lag }: &mut Lagging) {
    let space = rig.space("conflict").await;
    let web = space.stateful_set("web", json!({}), json!({})).await;
    let state = space.hand_written("web", &web, json!({})).await;
    space.field_becomes("web", "/status/observedGeneration", json!(1)).await;
    let mut changes = space.api.watch(ALPHA, STATE, space.namespace).await;
    lag.hold("persistentpodstate");
    space.patch(&state, json!({"spec": space.requiring(&[HOST])})).await;
    space.run(&web, "web-0", "n1").await;
    consistently("no status from the old spec", WATCHFUL, async || space.records("web").await.is_empty())
        .await;
    lag.release();
    let first = loop {
        let status = changes.next().await.unwrap()["object"]["status"].take();
        if status["podStates"].is_object() {
            break status;
        }
    };
    let record = json!({"nodeName": "n1", "nodeTopologyLabels": {HOST: "n1"}});
    assert_eq!(first, json!({"observedGeneration": 2, "podStates": {"web-0": record}}));
}

async fn outages_hold_up_only_pods_that_may_have_a_pin(Lagging { rig, .. }: &mut Lagging) {
    let api = rig.api().clone();
    api.create_namespace("outage").await;
    api.create_namespace("kube-system").await;
    let space = Space::new(&api, "outage", ALPHA);
    let web = space.stateful_set("web", zoned(), json!({})).await;
    let plain = space.stateful_set("plain", json!({}), json!({})).await;
    let leaving = space.stateful_set("leaving", zoned(), json!({})).await;
    let pod = space.run(&web, "web-0", "n2").await;
    space.records_become("web", "web-0@n2").await;
    space.generated("leaving").await;
    space.delete(&pod).await;

    api.create_namespace("outage-custom").await;
    let custom = Space::new(&api, "outage-custom", ALPHA);
    rig.whitelist(&["ShardSet"]).await;
    let cache = custom.shard_set("cache", json!({}), json!({"replicas": 1})).await;
    custom.hand_written("cache", &cache, json!({})).await;
    api.patch_status(ALPHA, STATE, &custom.key("cache"), recorded_on_n2("cache-0")).await;
    custom.field_becomes("cache", "/status/observedGeneration", json!(1)).await;

    let mut changes = api.watch(ALPHA, STATE, "").await;
    let status_writes = |rig: &Rig| {
        let calls =
            rig.sandbox.control_plane().audit_log().into_iter().map(|mut call| call["objectRef"].take());
        calls
            .filter(|object| object["resource"] == "persistentpodstates" && object["subresource"] == "status")
            .count()
    };
    let writes_before = status_writes(rig);

    rig.sandbox.nats().kill();
    let (pinned, unpinned) =
        tokio::join!(space.pinned_zone(&web, "web-0"), space.pinned_zone(&plain, "plain-0"));
    assert_eq!(pinned.expect_err("its record cannot be read").code, 503);
    assert_eq!(unpinned.unwrap(), Value::Null);

    rig.replicas[0].service.kill();
    assert!(space.pinned_zone(&web, "web-0").await.unwrap_err().message.contains("failed calling webhook"));
    let owned_by = |api_version, kind| {
        space.pod(
            &json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "o", "uid": "u"}}),
            "p",
        )
    };
    for unrelated in [
        unowned_pod(&space, "p"),
        owned_by("apps/v1", "ReplicaSet"),
        owned_by("apps/v1", "DaemonSet"),
        owned_by("batch/v1", "Job"),
        owned_by("v1", "ReplicationController"),
        merged(owned_by("example.com/v1", "Pool"), json!({"metadata": {"name": null, "generateName": "p-"}})),
        merged(space.pod(&web, "web-0"), json!({"metadata": {"namespace": "kube-system"}})),
    ] {
        space.dry_run(&unrelated).await.unwrap();
    }
    space.patch(&leaving, json!({"metadata": {"annotations": {SWITCH: null}}})).await;

    // A replica on a wiped bus, with no watcher, has never seen any PersistentPodState, nor a good whitelist.
    rig.write_whitelist("{").await;
    rig.watcher.kill();
    rig.sandbox.nats().wipe().await;
    rig.replicas[0].service.restart();
    let refusal =
        async || space.pinned_zone(&web, "web-0").await.map_err(|error| error.code).expect_err("unknown");
    eventually_eq("a refusal from the replica", 503, refusal).await;
    rig.watcher.restart();
    eventually("the switch's removal to be seen", async || space.state("leaving").await.is_none()).await;
    assert_eq!(
        eventually("a pod to be admitted", async || space.pinned_zone(&web, "web-0").await).await,
        "b"
    );

    custom.warning("cache", "InvalidWhitelist").await;
    assert!(custom.pinned_zone(&cache, "cache-0").await.unwrap_err().message.contains("malformed"));
    space.dry_run(&owned_by("example.com/v1", "Pool")).await.unwrap();

    rig.sandbox.nats().wipe().await;
    space.stateful_set("after", zoned(), json!({})).await;
    space.field_becomes("after", "/status/observedGeneration", json!(1)).await;
    consistently("the record", WATCHFUL, async || space.records("web").await == "web-0@n2").await;
    while let Some(Some(change)) = changes.next().now_or_never() {
        let name = &change["object"]["metadata"]["name"];
        assert!(name == "leaving" || name == "after", "written during the faults: {change}");
    }
    assert!(status_writes(rig) <= writes_before + 2, "a status was written again with no change");
    rig.writer.ready().await;
}

async fn without_a_certificate_it_records_and_says_that_it_cannot_pin(Lagging { rig, .. }: &mut Lagging) {
    let space = rig.space("no-certificate").await;
    let web = space.stateful_set("web", json!({}), json!({})).await;
    space.hand_written("web", &web, json!({})).await;
    assert!(rig.replicas[0].service.terminate().await.success());
    let webhooks = ("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration");
    rig.api().delete(webhooks.0, webhooks.1, "kubebus-pps-reconciler").await;
    let metadata = json!({"namespace": space.namespace, "name": "kruise-configuration"});
    let data = json!({"PPS_Watch_Custom_Workload_WhiteList": "[]"});
    rig.api()
        .create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}))
        .await;
    let bare = rig.sandbox.kubebus(["pps-reconciler"]).env("POD_NAMESPACE", space.namespace).start().await;
    space.warning("kruise-configuration", "InvalidWhitelist").await;
    bare.logged("pods will not be pinned").await;
    eventually("the webhook to be forgotten", async || space.pinned_zone(&web, "web-0").await).await;
    space.run(&web, "web-0", "n1").await;
    space.records_become("web", "web-0@n1").await;
}
