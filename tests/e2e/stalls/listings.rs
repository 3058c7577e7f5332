//! Listings that fail part-way, that lead nowhere, or that differ from the stream in content alone.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use kubebus_bus::{Bus, Role};
use kubebus_runtime::Feed;
use kubebus_sandbox::{Gateway, Sandbox, Service, consistently, eventually, eventually_eq};
use serde_json::{Value, json};

use crate::foundation::{Consumer, WIDGET, config_map, config_maps, connect, widgets};
use crate::harness::{Group, Suite};

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Rig::start, |rig| &rig.sb)
            .exclusive(a_listing_survives_a_failed_page)
            .exclusive(a_kind_that_cannot_be_watched_is_listed_ever_more_rarely)
            .exclusive(a_listing_publishes_new_content_at_an_old_version),
    );
}

struct Rig {
    bus: Bus,
    watcher: Service,
    gateway: Gateway,
    sb: Sandbox,
}

impl Rig {
    async fn start() -> Self {
        let sb = crate::sandbox().start().await;
        let gateway = sb.gateway().await;
        let watcher = sb.kubebus(["watcher"]).kubeconfig(gateway.kubeconfig()).start().await;
        Self { bus: connect(&sb.nats_url(), "probe", Role::Worker).await, watcher, gateway, sb }
    }
}

async fn a_listing_survives_a_failed_page(Rig { sb, bus, gateway, watcher }: &mut Rig) {
    sb.api().create_namespace("many").await;
    let names = Vec::from_iter((0..1001).map(|number| format!("c{number:04}")));
    sb.api().create_all(names.iter().map(|name| config_map("many", name, Value::Null)).collect()).await;
    // There are three pages, and every third call fails.
    let mut calls = 0;
    gateway.intercept(move |call| {
        let is_page = call.contains("/configmaps?limit");
        calls += usize::from(is_page);
        (is_page && calls % 3 == 0).then(|| Gateway::too_many_requests(1))
    });
    Consumer::start(bus, config_maps("many")).holds(&Vec::from_iter(names.iter().map(String::as_str))).await;
    watcher.logged("asking for a page again").await;
    gateway.heal();
}

async fn a_kind_that_cannot_be_watched_is_listed_ever_more_rarely(Rig { bus, gateway, .. }: &mut Rig) {
    let listings = Arc::<AtomicUsize>::default();
    let counter = listings.clone();
    gateway.intercept(move |call| {
        counter.fetch_add(call.contains("/podtemplates?limit").into(), Ordering::SeqCst);
        let status = json!({"kind": "Status", "apiVersion": "v1", "code": 403, "message": "cannot watch"});
        call.contains("/podtemplates?watch").then(|| Gateway::answer(403, &status.to_string()))
    });
    let consumer = Consumer::start(bus, Feed::new("v1", "PodTemplate"));
    assert!(consumer.becomes("forbidden").await.detail.contains("cannot watch"));
    consistently("few listings", Duration::from_secs(8), async || listings.load(Ordering::SeqCst) <= 5).await;
    gateway.heal();
    consumer.holds(&[]).await;
}

async fn a_listing_publishes_new_content_at_an_old_version(Rig { sb, bus, watcher, .. }: &mut Rig) {
    sb.api().install_crd(widgets(&["v1"])).await;
    sb.api().create(json!({"apiVersion": WIDGET, "kind": "Widget", "metadata": {"name": "w"}})).await;
    let consumer = Consumer::start(bus, Feed::new(WIDGET, "Widget"));
    consumer.holds(&["w"]).await;
    let version = consumer.last_change("w").resource_version;
    let tail = sb.kubebus(["tail", "widgets"]).spawn();
    tail.logged("following Widget").await;

    let mut crd = widgets(&["v1"]);
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"] =
        json!({"colour": {"type": "string", "default": "red"}});
    sb.api().patch("apiextensions.k8s.io/v1", "CustomResourceDefinition", "widgets.example.com", crd).await;
    eventually("the default", async || sb.api().list(WIDGET, "Widget", "").await[0]["colour"] == "red").await;
    watcher.restart();
    eventually_eq("the feed's copy", "red", async || consumer.body("w")["colour"].clone()).await;
    assert_eq!(consumer.last_change("w").resource_version, version);
    tail.logged("colour").await;
}
