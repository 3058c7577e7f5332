//! Fights with another controller.

use std::collections::BTreeMap;

use futures::StreamExt;
use http::Method;
use kubebus_runtime::{Error, Feed, Plan, Worker};
use kubebus_sandbox::{eventually, eventually_eq};
use serde::Deserialize;
use serde_json::json;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{Fleet, Rig, config_map};

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
struct ConfigMap {
    data: BTreeMap<String, String>,
}

/// A worker that copies `in` to `out`, with the time, in the ConfigMap `a` of the namespace `name`.
async fn copier(rig: &Rig, name: &str) -> AbortOnDropHandle<Result<(), Error>> {
    let mut map = config_map(name, "a");
    let mut worker = Worker::new(name, "test");
    map["data"] = json!({"in": "ours"});
    rig.sb.api().create_namespace(name).await;
    rig.sb.api().create(map).await;
    let maps = worker
        .feed::<ConfigMap>(Feed::new("v1", "ConfigMap").namespace(name))
        .keys(|map| [map.key()])
        .build();
    AbortOnDropHandle::new(tokio::spawn(worker.run(rig.host(), move |cx| {
        let Some(map) = cx.get(&maps, cx.key())? else { return Ok(Plan::none()) };
        let wanted = map.data.data.get("in");
        let out = map.data.data.get("out");
        Ok(Plan::none()
            .write_if(wanted != out, || map.patch(json!({"data": {"out": wanted, "at": cx.now()}}))))
    })))
}

pub async fn a_fight_is_damped_and_the_rival_is_named(Fleet { rig, .. }: &Fleet) {
    let api = rig.sb.api();
    let mut changes = api.watch("v1", "ConfigMap", "fighter").await;
    let _worker = copier(rig, "fighter").await;
    let path = api.path("v1", "ConfigMap", "fighter/a").await + "?fieldManager=their-operator";
    let mut rounds = Vec::new();
    let rival = async {
        while let Some(change) = changes.next().await {
            if change["object"]["data"]["out"] == "ours" {
                rounds.push(Instant::now());
                api.request(Method::PATCH, &path, Some(&json!({"data": {"out": "theirs"}}))).await.unwrap();
            }
        }
    };
    let slowed = async || rig.lines_about("fighter").into_iter().find(|line| line.ends_with(" 8s"));
    let line = tokio::select! {
        () = rival => panic!("the watch ended"),
        line = eventually("the pause grows", slowed) => line,
    };
    assert_eq!(
        line,
        "fighter is in a fight over ConfigMap fighter/a: their-operator keeps reverting data.out; backing off 8s"
    );
    // One write, five reverted ones, and three after pauses of 1, 2 and 4 s. A few more pass where the old
    // object was not found in time, or before a replica has heard of the last.
    assert!((8..=20).contains(&rounds.len()), "{}", rounds.len());
    let status = rig.sb.kubebus(["status"]).output().await.stdout;
    assert!(status.contains("their-operator keeps reverting data.out"), "{status}");
    let event = rig.event("fighter", "Fight").await;
    assert_eq!((&event["type"], &event["involvedObject"]["name"]), (&json!("Warning"), &json!("a")));
    assert_eq!(event["message"], "their-operator keeps reverting data.out, so fighter is backing off");
    assert!(rig.intents("fighter", "fight").await.iter().sum::<f64>() >= 3.0);

    let out = async || api.field("v1", "ConfigMap", "fighter/a", "/data/out").await;
    eventually_eq("the worker has the last word once the rival stops", "ours", out).await;
}

pub async fn following_a_flapping_input_is_no_fight(Fleet { rig, .. }: &Fleet) {
    let api = rig.sb.api();
    let _worker = copier(rig, "follower").await;
    for value in ["on", "off"].repeat(12) {
        api.patch("v1", "ConfigMap", "follower/a", json!({"data": {"in": value}})).await;
        let out = async || api.field("v1", "ConfigMap", "follower/a", "/data/out").await;
        eventually_eq("the worker follows", value, out).await;
    }
    assert_eq!(rig.intents("follower", "fight").await, [0.0; 2]);
    assert!(rig.lines_about("follower").is_empty() && api.list("v1", "Event", "follower").await.is_empty());
}
