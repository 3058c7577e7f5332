//! What a feed carries while nothing fails.

use kubebus_bus::{Bus, Role};
use kubebus_protocol::{feed::Op, reply::Done};
use kubebus_runtime::{Code, Feed};
use kubebus_sandbox::{Sandbox, Service, eventually, eventually_eq};
use serde_json::{Value, json};

use super::{Consumer, WIDGET, config_map, config_maps, connect, widgets};
use crate::harness::{Group, Suite};

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Rig::start, |rig| &rig.sb)
            .shared(odd_names_arrive_as_they_are)
            .shared(leaving_a_selector_is_a_deletion_with_the_last_state)
            .shared(an_object_over_the_payload_limit_is_withheld_alone)
            .shared(secrets_are_refused)
            .shared(a_crd_may_arrive_change_version_and_vanish)
            .shared(a_foreign_message_makes_the_feed_unknown_until_it_is_repaired)
            .shared(five_consumers_cost_one_watch_which_ends_with_them)
            .shared(a_listing_of_several_pages_is_complete)
            .shared(a_malformed_want_is_refused),
    );
}

/// Two watchers, and a worker's connection.
struct Rig {
    bus: Bus,
    _watchers: (Service, Service),
    sb: Sandbox,
}

impl Rig {
    async fn start() -> Self {
        let sb = crate::sandbox().start().await;
        let watcher = || sb.kubebus(["watcher", "--retire-after=8s"]).start();
        let watchers = tokio::join!(watcher(), watcher());
        Self { bus: connect(&sb.nats_url(), "probe", Role::Worker).await, _watchers: watchers, sb }
    }
}

async fn odd_names_arrive_as_they_are(Rig { sb, bus, .. }: &Rig) {
    let (long, longer) = ("n".repeat(253), ":".repeat(2000));
    let mut names = ["*", ">", "a b", "a.*.b", "a..b", "system:x", "é", &long, &longer];
    names.sort_unstable();
    let version = "rbac.authorization.k8s.io/v1";
    let consumer = Consumer::start(bus, Feed::new(version, "ClusterRole").labels("odd"));
    consumer.holds(&[]).await;
    let role = |name| json!({"apiVersion": version, "kind": "ClusterRole", "metadata": {"name": name, "labels": {"odd": ""}}});
    sb.api().create_all(names.map(role).into()).await;
    consumer.holds(&names).await;
    assert_eq!(consumer.body("*")["metadata"]["name"], "*");
    sb.kubectl(["delete", "clusterrole", "--wait=false", "*", &longer]).await.success();
    consumer.holds(&Vec::from_iter(names.into_iter().filter(|name| *name != "*" && *name != longer))).await;
}

async fn leaving_a_selector_is_a_deletion_with_the_last_state(Rig { sb, bus, .. }: &Rig) {
    sb.api().create_namespace("select").await;
    let mut object = config_map("select", "a", json!({"k": "v"}));
    object["metadata"]["labels"] = json!({"in": "yes"});
    sb.api().create(object).await;
    let consumer = Consumer::start(bus, config_maps("select").labels("in=yes"));
    let outlines = Consumer::start(bus, config_maps("select").metadata_only());
    consumer.holds(&["a"]).await;
    outlines.holds(&["a"]).await;
    let body = consumer.body("a");
    let outline = outlines.body("a");
    assert_eq!((&body["kind"], body["metadata"].get("managedFields")), (&json!("ConfigMap"), None));
    assert_eq!(
        (&outline["kind"], &outline["metadata"]["labels"]["in"], outline.get("data")),
        (&json!("ConfigMap"), &json!("yes"), None)
    );
    sb.api().patch("v1", "ConfigMap", "select/a", json!({"metadata": {"labels": null}})).await;
    consumer.holds(&[]).await;
    assert_eq!(consumer.body("a")["data"]["k"], "v");
}

async fn an_object_over_the_payload_limit_is_withheld_alone(Rig { sb, bus, .. }: &Rig) {
    sb.api().create_namespace("large").await;
    let mut large = config_map("large", "large", Value::Null);
    large["binaryData"] = json!({"k": "AAAA".repeat(340_000)});
    sb.api().create_all(vec![large, config_map("large", "small", Value::Null)]).await;
    let consumer = Consumer::start(bus, config_maps("large"));
    consumer.holds(&["large", "small"]).await;
    assert_eq!((consumer.last_change("large").op, consumer.last_change("small").op), (Op::Withheld, Op::Put));
    sb.api().patch("v1", "ConfigMap", "large/large", json!({"binaryData": null})).await;
    eventually_eq("the object once it fits", Op::Put, async || consumer.last_change("large").op).await;
}

async fn secrets_are_refused(Rig { sb, bus, .. }: &Rig) {
    sb.api().create(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}, "stringData": {"k": "v"}})).await;
    let consumer = Consumer::start(bus, Feed::new("v1", "Secret"));
    assert!(consumer.becomes("forbidden").await.detail.contains("--allow-kinds"));
    assert!(consumer.seen.lock().snapshots.is_empty(), "a refused feed never reads as empty");
    assert!(kubebus_bus::feed::feeds(bus).await.unwrap().iter().all(|feed| feed.kind != "Secret"));
}

async fn a_crd_may_arrive_change_version_and_vanish(Rig { sb, bus, .. }: &Rig) {
    let consumer = Consumer::start(bus, Feed::preferred("example.com", "Widget"));
    let pinned = Consumer::start(bus, Feed::new("example.com/v2", "Widget"));
    consumer.becomes("not-served").await;
    sb.api().install_crd(widgets(&["v1"])).await;
    sb.api().create(json!({"apiVersion": WIDGET, "kind": "Widget", "metadata": {"name": "w"}})).await;
    consumer.holds(&["w"]).await;
    eventually("a kind served only at another version to be unknown", async || {
        pinned.seen.lock().status.detail.contains("serves example.com/v1")
    })
    .await;
    assert!(!pinned.seen.lock().status.state.is_complete());

    let crd = ("apiextensions.k8s.io/v1", "CustomResourceDefinition", "widgets.example.com");
    sb.api().patch(crd.0, crd.1, crd.2, widgets(&["v1", "v2"])).await;
    pinned.holds(&["w"]).await;
    eventually_eq("the preferred version", "example.com/v2", async || {
        consumer.body("w")["apiVersion"].clone()
    })
    .await;
    sb.api().delete(crd.0, crd.1, crd.2).await;
    consumer.becomes("not-served").await;
    consumer.holds(&[]).await;
}

async fn a_foreign_message_makes_the_feed_unknown_until_it_is_repaired(Rig { sb, bus, .. }: &Rig) {
    sb.api().create_namespace("foreign").await;
    sb.api().create(config_map("foreign", "a", json!({"k": "v"}))).await;
    let feed = config_maps("foreign");
    let subjects = bus.subjects();
    let consumer = Consumer::start(bus, feed.clone());
    consumer.holds(&["a"]).await;
    for subject in [subjects.object(&feed.id(), "foreign", "a"), subjects.feed_prefix(&feed.id()) + "x.y.z"] {
        bus.client().request(subject, "junk".into()).await.unwrap();
    }
    eventually("the consumer to doubt the feed", async || {
        consumer
            .seen
            .lock()
            .statuses
            .iter()
            .any(|status| !status.state.is_complete() && status.detail.contains("header"))
    })
    .await;
    consumer.holds(&["a"]).await;
    let later = Consumer::start(bus, feed);
    later.holds(&["a"]).await;
    assert_eq!(later.body("a")["data"]["k"], "v");
}

async fn five_consumers_cost_one_watch_which_ends_with_them(Rig { sb, bus, .. }: &Rig) {
    let feed = Feed::new("v1", "PodTemplate");
    let watches = async || {
        sb.api()
            .metrics()
            .await
            .sum("apiserver_longrunning_requests", &[("resource", "podtemplates"), ("verb", "WATCH")])
    };
    let consumers = [(); 5].map(|()| Consumer::start(bus, feed.clone()));
    for consumer in &consumers {
        consumer.holds(&[]).await;
    }
    eventually_eq("watches for five consumers", 1.0, watches).await;
    drop(consumers);
    eventually("the feed to be retired", async || {
        !kubebus_bus::feed::feeds(bus).await.unwrap().contains(&feed)
    })
    .await;
    eventually_eq("watches for none", 0.0, watches).await;
}

async fn a_listing_of_several_pages_is_complete(Rig { sb, bus, .. }: &Rig) {
    sb.api().create_namespace("many").await;
    let names: Vec<_> = (0..600).map(|number| format!("c{number:03}")).collect();
    sb.api().create_all(names.iter().map(|name| config_map("many", name, Value::Null)).collect()).await;
    let consumer = Consumer::start(bus, config_maps("many"));
    consumer.holds(&Vec::from_iter(names.iter().map(String::as_str))).await;
    assert!(consumer.seen.lock().snapshots.iter().all(|objects| objects.len() == 600));
}

async fn a_malformed_want_is_refused(Rig { bus, .. }: &Rig) {
    let subject = bus.subjects().want(bus.identity(), &Feed::new("v1", "Pod").id());
    for body in
        [json!("text"), json!({"feed": {"kind": "Secret"}}), json!({"feed": {"kind": "Pod", "labels": "("}})]
    {
        let answer =
            bus.request::<Done>(subject.clone(), &body, None, kubebus_protocol::intent::MAX_TIMEOUT).await;
        assert!(
            matches!(&answer, Err(kubebus_bus::Error::Refused(refusal)) if refusal.code == Code::Invalid),
            "{answer:?}"
        );
    }
}
