//! The breaker.

use std::time::{Duration, Instant};

use kubebus_runtime::{Code, Feed, Plan, Worker};
use kubebus_sandbox::{consistently, eventually, eventually_eq};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::{Fleet, MEMBER_TIMEOUT, Rig, config_map, object, verdict};

#[derive(Deserialize, PartialEq)]
struct Anything {}

async fn fill(rig: &Rig, namespace: &str, count: usize) -> Vec<Value> {
    rig.sb.api().create_namespace(namespace).await;
    rig.sb.api().create_all((0..count).map(|n| config_map(namespace, &format!("c{n}"))).collect()).await
}

pub async fn a_runaway_deleter_is_held_until_it_is_resumed(Fleet { rig, .. }: &Fleet) {
    fill(rig, "runaway", 70).await;
    let mut worker = Worker::new("tidy", "test");
    let feed = Feed::new("v1", "ConfigMap").namespace("runaway");
    let maps = worker.feed::<Anything>(feed).keys(|map| [map.key()]).build();
    let _running = AbortOnDropHandle::new(tokio::spawn(worker.run(rig.host(), move |cx| {
        Ok(Plan::none().write_all(cx.get(&maps, cx.key())?.map(|map| map.delete())))
    })));

    let event = rig.event("runaway", "MassDeletion").await;
    assert!(event["message"].as_str().unwrap().contains("kubebus resume tidy"), "{event}");
    let line = eventually("the hold is reported", async || rig.lines_about("tidy").pop()).await;
    assert!(line.contains("held by the breaker") && line.contains("more than 40 deletions"), "{line}");
    let left = async || rig.sb.api().list("v1", "ConfigMap", "runaway").await.len();
    eventually("the deletions in flight end", async || left().await <= 30).await;
    // A replica may not have heard yet of the three that the other has in flight.
    consistently("the rest are kept", Duration::from_secs(4), async || left().await >= 30 - 3).await;
    let stored = rig.sb.api().field("v1", "ConfigMap", "kube-system/kubebus-holds", "/data/tidy").await;
    assert!(stored.as_str().unwrap().contains("breaker"));

    assert_eq!(rig.run(&["resume", "tidy"]).await, "tidy is resumed\n");
    eventually_eq("the rest are deleted", 0, left).await;
}

pub async fn an_operator_can_allow_a_number_of_deletions(Fleet { rig, .. }: &Fleet) {
    let mut maps = fill(rig, "allowed", 60).await;
    let sweeper = rig.client("sweeper").await;
    for map in &maps[..12] {
        let map = object(map);
        let stale = map.delete().against(&map.uid, "1");
        assert_eq!(verdict(&sweeper, stale).await.unwrap_err().code, Code::Conflict, "these do not count");
    }
    // Each replica sees about half of them, and may hear of the other's last one late.
    let mut sweep = async |expected: u32| {
        let mut deleted = 0;
        let began = Instant::now();
        while let Some(map) = maps.last() {
            match verdict(&sweeper, object(map).delete()).await.map_err(|refusal| refusal.code) {
                // An attempt that timed out may have landed.
                Ok(_) | Err(Code::NotFound) => deleted += 1,
                Err(Code::Held) => break,
                Err(code) => panic!("{code}"),
            }
            maps.pop();
        }
        let minutes = 1 + began.elapsed().as_secs() as u32 / 60;
        assert!((expected..=expected * minutes + 2).contains(&deleted), "{deleted} in place of {expected}");
    };
    sweep(10).await;
    eventually("the hold is reported", async || rig.lines_about("sweeper").pop()).await;
    rig.run(&["resume", "sweeper", "--allow-deletions=15"]).await;
    sweep(25).await;
}

/// Both workers have a limit of 3 here, which stands for thousands of nodes under the default.
pub async fn built_in_bulk_work_is_not_counted(Fleet { rig, nodes, .. }: &Fleet) {
    rig.all_turn_ready(nodes).await;
    let sb = &rig.sb;
    let api = rig.sb.api();
    let pods = async |namespace| api.list("v1", "Pod", namespace).await;
    api.create_namespace("ending").await;
    api.create_namespace("static").await;
    for node in nodes {
        let spec = json!({"nodeName": node, "containers": [{"name": "c", "image": "i"}]});
        let metadata = json!({"namespace": "ending", "name": node});
        api.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})).await;
        api.delete("v1", "Pod", &format!("ending/{node}")).await;
    }
    eventually_eq("pod-simulator completes every deletion", 0, async || pods("ending").await.len()).await;

    let dir = sb.dir().join("static");
    std::fs::create_dir(&dir).unwrap();
    let publish = ["manifests", "publish", "--node-selector=type=kwok", "--scan-interval=1s", "--dir"];
    let _running =
        [sb.kubebus(publish).arg(&dir), sb.kubebus(["hash-checker"])].map(|s| s.arg(MEMBER_TIMEOUT).spawn());
    for image in ["old", "new"] {
        let metadata = json!({"namespace": "static", "name": "web"});
        let container = json!({"name": "c", "image": image});
        let manifest = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}});
        std::fs::rename(sb.write_file("web.json", &manifest.to_string()), dir.join("web.json")).unwrap();
        let current = async || {
            pods("static").await.iter().filter(|pod| pod["spec"]["containers"][0]["image"] == image).count()
        };
        eventually_eq("every node has the manifest's mirror pod", nodes.len(), current).await;
    }
    for worker in ["pod-simulator", "hash-checker"] {
        assert_eq!(rig.intents(worker, "held").await, [0.0; 2], "{worker}");
    }
}
