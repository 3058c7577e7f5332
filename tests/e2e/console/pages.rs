//! The console in a real browser.

use kubebus_runtime::{Halt, Plan};
use kubebus_sandbox::{Port, Service, eventually, eventually_eq};
use serde_json::json;

use super::browser::{self, Browser, ENTER, TAB};
use crate::{
    foundation::config_map,
    harness::{Group, Suite},
    troubles::{Rig as Core, Running},
};

const MARKUP: &str = "<img src=x onerror=alert(1)><b id=injected>bold</b>";

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Rig::start, |rig| &rig.core.sb)
            .exclusive(a_change_is_followed_from_the_picture_to_its_cause)
            .exclusive(markup_in_an_annotation_is_text)
            .exclusive(a_killed_replica_and_a_failing_key_appear_without_a_reload)
            .exclusive(it_works_by_keyboard_in_light_and_dark)
            .ignored_if(browser::is_absent()),
    );
}

/// A pod on a simulated node, and the worker `shop`, which copies each ConfigMap's input into an annotation.
struct Rig {
    browser: Browser,
    url: String,
    simulators: [Service; 2],
    console: Service,
    _others: Vec<Service>,
    _shop: Running,
    _port: Port,
    core: Core,
}

impl Rig {
    async fn start() -> Self {
        let core = Core::start().await;
        let sb = &core.sb;
        sb.kubebus(["crds", "--install"]).output().await.success();
        core.space("shop", &["*"], &[]).await;
        let binding = "create clusterrolebinding all --clusterrole=cluster-admin --group=system:serviceaccounts:kubebus";
        sb.kubectl(binding.split(' ')).await.success();
        sb.api().create_nodes("node", 3).await;
        let port = Port::reserve();
        let spawn = |line: &str| sb.kubebus(line.split(' ')).env("KUBEBUS_MEMBER_TIMEOUT", "6s").spawn();
        let console = spawn(&format!("console --addr={port} --trace-url=http://localhost:16686"));
        let simulators = [spawn("pod-simulator"), spawn("pod-simulator")];
        let others = [
            "lease-renewer",
            "pps-reconciler",
            "leader-pool",
            "lead backup",
            "lead backup",
            "subscribe pod-log pods --max-mib=8",
        ];
        let others = Vec::from_iter(others.map(spawn));
        let shop = core.worker("shop", |map| match map.data.data.input.as_str() {
            "fail" => Err(Halt::failed(format_args!("cannot parse {MARKUP}"))),
            "" => Ok(Plan::none()),
            input => {
                Ok(map.patch(json!({"metadata": {"annotations": {"note": input}}})).because(input).into())
            }
        });
        let browser = Browser::start(sb).await;
        futures::future::join_all(others.iter().chain(&simulators).chain([&console]).map(Service::ready))
            .await;
        Self {
            browser,
            url: format!("http://{port}"),
            simulators,
            console,
            _others: others,
            _shop: shop,
            _port: port,
            core,
        }
    }
}

async fn a_change_is_followed_from_the_picture_to_its_cause(Rig { browser, url, core, .. }: &mut Rig) {
    let api = core.sb.api();
    let labels = json!({"app": "db"});
    let containers = json!([{"name": "c", "image": "i"}]);
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": containers}});
    let metadata = json!({"namespace": "shop", "name": "db"});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    let set = api
        .create(json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": metadata, "spec": spec}))
        .await;
    let spec = json!({"targetRef": {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db"}, "requiredPersistentTopology": {"nodeTopologyKeys": ["kubernetes.io/hostname"]}});
    api.create(json!({"apiVersion": "apps.kruise.io/v1alpha1", "kind": "PersistentPodState", "metadata": metadata, "spec": spec})).await;
    let state = async || {
        api.field("apps.kruise.io/v1alpha1", "PersistentPodState", "shop/db", "/status/observedGeneration")
            .await
    };
    eventually_eq("the state to be seen", 1, state).await;
    let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": set["metadata"]["uid"], "controller": true});
    let metadata = json!({"namespace": "shop", "name": "db-0", "labels": labels, "ownerReferences": [owner]});
    api.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"nodeName": "node-0", "containers": containers}})).await;

    browser.open(url).await;
    browser.shows("[data-node=worker-pod-log]", "subscription").await;
    browser.shows("[data-node=worker-pod-simulator] .rate:not(.quiet)", "write").await;
    browser.shows("[data-node=feed-Pod] .rate:not(.quiet)", "/min").await;
    assert_eq!(
        browser
            .evaluate(
                "document.querySelectorAll('.edge[data-ends=\"feed-Pod worker-pps-reconciler\"]').length"
            )
            .await,
        1
    );
    browser.photograph("pipeline").await;
    browser.click("//*[@data-node='worker-pps-reconciler']").await;
    browser.shows("#activity .paths", "status.podStates.db-0").await;
    browser.click("//a[.='PersistentPodState shop/db']").await;
    browser.shows(".diff tr", "node-0").await;
    browser.shows(".chain li", "by pod-simulator").await;
    let trace = browser.evaluate("document.querySelector('.chain a.trace').href").await;
    assert_eq!(trace.as_str().unwrap().strip_prefix("http://localhost:16686/trace/").map(str::len), Some(32));
    browser.photograph("object").await;
    browser.click("//ol[@class='chain']//a[.='Pod shop/db-0']").await;
    browser.shows("h1", "Pod shop/db-0").await;
    browser.shows(".diff tr", r#""Pending" "Running""#).await;
    browser.shows("#object .table", "PersistentPodState shop/db").await;
    browser.photograph("cause").await;

    for (name, path, part) in [
        ("pools", "pools", "kubebus-backup"),
        ("feeds", "feeds?q=pod-log", "pod-simulator"),
        ("subscription", "workers/pod-log", "kubebus_default_events_pod-log"),
    ] {
        browser.open(&format!("{url}/{path}")).await;
        browser.shows("main", part).await;
        browser.photograph(name).await;
    }
    assert_eq!(browser.errors().await, json!([]));
}

async fn markup_in_an_annotation_is_text(Rig { browser, url, core, .. }: &mut Rig) {
    core.sb.api().create(config_map("shop", "sign", json!({"input": MARKUP}))).await;
    let in_the_address = serde_urlencoded::to_string([("name", MARKUP)]).unwrap();
    for (path, selector) in [
        ("object?kind=ConfigMap&namespace=shop&name=sign", ".diff ins"),
        ("audit?worker=shop", "td.long"),
        (&format!("object?kind=Pod&{in_the_address}"), "h1"),
    ] {
        browser.open(&format!("{url}/{path}")).await;
        browser.shows(selector, MARKUP).await;
        assert_eq!(browser.evaluate("document.querySelectorAll('#injected, main img').length").await, 0);
    }
    assert_eq!(browser.errors().await, json!([]));
}

async fn a_killed_replica_and_a_failing_key_appear_without_a_reload(
    Rig { browser, url, core, simulators, .. }: &mut Rig,
) {
    browser.open(url).await;
    browser.shows("[data-node=worker-pod-simulator].ok", "2 replicas").await;
    browser.evaluate("window.loadedOnce = true").await;
    simulators[0].kill();
    core.sb.api().create(config_map("shop", "broken", json!({"input": "fail"}))).await;
    browser.shows("[data-node=worker-pod-simulator]", "1 replica").await;
    browser.shows("[data-node=worker-shop]:not(.ok)", "1 failing").await;
    browser.shows("#pipeline .findings", "shop keeps failing for shop/broken").await;
    simulators[1].kill();
    browser.shows("[data-node=worker-pod-simulator]:not(.ok)", "1 silent").await;
    assert_eq!(browser.evaluate("window.loadedOnce && !document.querySelector('#injected')").await, true);
    browser.photograph("trouble").await;

    browser.click("//*[@data-node='worker-shop']").await;
    browser.shows("#keys td.long", MARKUP).await;
    assert_eq!(browser.evaluate("document.querySelectorAll('.shards li:not(.unowned)').length").await, 64);
    browser.photograph("worker").await;
    browser.click("//a[.='shop/broken']").await;
    browser.shows("#object td.long", "cannot parse").await;
    browser.open(&format!("{url}/workers/pod-simulator")).await;
    browser.shows(".shards .unowned", "!").await;
    browser.photograph("dead-worker").await;
}

async fn it_works_by_keyboard_in_light_and_dark(Rig { browser, url, console, .. }: &mut Rig) {
    browser.open(url).await;
    let background = async || browser.evaluate("getComputedStyle(document.body).backgroundColor").await;
    let light = background().await;
    browser.press("t").await;
    assert_ne!(background().await, light);
    let focused = async || browser.evaluate("document.activeElement.dataset.node ?? null").await;
    eventually("the focus to reach a worker", async || {
        browser.press(TAB).await;
        focused().await == "worker-shop"
    })
    .await;
    browser.evaluate("window.drawn = document.activeElement").await;
    eventually_eq("the picture to be drawn again", false, async || {
        browser.evaluate("drawn.isConnected").await
    })
    .await;
    assert_eq!(focused().await, "worker-shop");
    browser.photograph("dark").await;
    browser.press(ENTER).await;
    browser.shows("h1", "shop").await;

    browser.press("3").await;
    browser.shows("#records", "pod-simulator").await;
    assert_ne!(background().await, light, "the theme lasts");
    browser.photograph("audit").await;
    browser.press(&format!("/lease-renewer{ENTER}")).await;
    eventually("the filter to apply", async || {
        let workers = browser.evaluate("[...new Set([...document.querySelectorAll('tbody td:nth-child(2)')].map((it) => it.textContent))]").await;
        workers == json!(["lease-renewer"])
    })
    .await;
    console.kill();
    browser.shows("#unreachable:not([hidden])", "The console does not answer").await;
    browser.photograph("offline").await;
}
