//! Nothing but the API server's own word makes an object or a kind absent.

use kubebus_bus::Role;
use kubebus_protocol::Op;
use kubebus_runtime::{Code, Feed, Intent, Target};
use kubebus_sandbox::{Gateway, Sandbox, Service, eventually, eventually_eq};
use serde_json::{Value, json};

use super::client;
use crate::foundation::{Consumer, WIDGET, config_map, connect, widgets};
use crate::harness::{Group, Suite};

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Rig::start, |rig| &rig.sb)
            .exclusive(no_answer_of_a_proxy_empties_a_feed)
            .exclusive(a_half_started_api_server_does_not_empty_a_feed)
            .exclusive(no_answer_of_a_proxy_decides_a_write_or_ends_a_hold),
    );
}

/// What proxies answer in place of the API server.
const LIES: [(u16, &str); 4] = [
    (404, "404 page not found"),
    (200, "{}"),
    (200, r#"{"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Success"}"#),
    (403, "<html>Forbidden</html>"),
];

/// A watcher and a writer behind a gateway, a Node and a Widget.
struct Rig {
    _services: (Service, Service),
    gateway: Gateway,
    sb: Sandbox,
}

impl Rig {
    async fn start() -> Self {
        let sb = crate::sandbox().start().await;
        sb.api().install_crd(widgets(&["v1"])).await;
        sb.api().create(json!({"apiVersion": WIDGET, "kind": "Widget", "metadata": {"name": "w"}})).await;
        sb.api().create_nodes("node", 1).await;
        let gateway = sb.gateway().await;
        let start = |args: &[&str]| sb.kubebus(args).kubeconfig(gateway.kubeconfig()).start();
        let services = tokio::join!(start(&["watcher"]), start(&["writer", "--allow-worker=*"]));
        Self { _services: services, gateway, sb }
    }

    /// Answers the calls that `chosen` picks with a lie, until one that contains `awaited` was met `times` times.
    async fn lie(
        &self,
        (code, body): (u16, &'static str),
        chosen: fn(&str) -> bool,
        awaited: &'static str,
        times: usize,
    ) {
        let (count, mut counted) = tokio::sync::watch::channel(0);
        self.gateway.intercept(move |call| {
            count.send_modify(|count| *count += usize::from(call.contains(awaited)));
            chosen(call).then(|| Gateway::answer(code, body))
        });
        self.gateway.hang_up();
        eventually(&format!("{times} calls to {awaited} under {code} {body}"), async || {
            *counted.borrow_and_update() >= times
        })
        .await;
    }
}

fn assert_never_empty(consumer: &Consumer) {
    let seen = consumer.seen.lock();
    assert!(seen.changes.iter().all(|change| change.op != Op::Delete), "an object was published as deleted");
    assert!(seen.snapshots.iter().all(|objects| !objects.is_empty()), "the feed was complete and empty");
}

async fn no_answer_of_a_proxy_empties_a_feed(rig: &mut Rig) {
    let bus = connect(&rig.sb.nats_url(), "probe", Role::Worker).await;
    let nodes = Consumer::start(&bus, Feed::new("v1", "Node"));
    let widgets = Consumer::start(&bus, Feed::new(WIDGET, "Widget"));
    let both_are_whole = async || {
        rig.gateway.heal();
        assert_never_empty(&nodes);
        assert_never_empty(&widgets);
        nodes.holds(&["node-0"]).await;
        widgets.holds(&["w"]).await;
    };
    both_are_whole().await;
    // An ingress with no backend, and one that has no route for one group.
    rig.lie(LIES[0], |_| true, "GET /apis/example.com", 6).await;
    both_are_whole().await;
    rig.lie(LIES[0], |call| call.contains("example.com"), "GET /apis/example.com", 6).await;
    both_are_whole().await;
    for lie in &LIES[1..3] {
        rig.lie(*lie, |_| true, "GET /apis/example.com", 6).await;
        both_are_whole().await;
        rig.lie(*lie, |call| call.contains("/nodes"), "/nodes", 4).await;
        both_are_whole().await;
    }
}

/// Behind a load balancer, `/readyz` may be answered by one server and discovery by another.
async fn a_half_started_api_server_does_not_empty_a_feed(Rig { sb, gateway, .. }: &mut Rig) {
    let bus = connect(&sb.nats_url(), "probe", Role::Worker).await;
    let widgets = Consumer::start(&bus, Feed::new(WIDGET, "Widget"));
    widgets.holds(&["w"]).await;
    let mut groups = sb.api().request(http::Method::GET, "/apis", None).await.unwrap();
    groups["groups"].as_array_mut().unwrap().retain(|group| group["name"] != "example.com");
    let (count, asked) = tokio::sync::watch::channel(0);
    gateway.intercept(move |call| {
        count.send_modify(|count| *count += usize::from(call.ends_with("/readyz")));
        match call {
            _ if *count.borrow() > 1 => None,
            "GET /apis" => Some(Gateway::answer(200, &groups.to_string())),
            _ => call.contains("example.com").then(|| Gateway::answer(404, "404 page not found")),
        }
    });
    gateway.hang_up();
    eventually("the watcher to look for the kind", async || {
        *asked.borrow() > 1 || !widgets.seen.lock().objects.contains_key("w")
    })
    .await;
    assert_never_empty(&widgets);
    widgets.holds(&["w"]).await;
    assert_never_empty(&widgets);
    gateway.heal();
}

async fn no_answer_of_a_proxy_decides_a_write_or_ends_a_hold(rig: &mut Rig) {
    let probe = client(&rig.sb, "probe").await;
    let paused = client(&rig.sb, "paused").await;
    let create = || Intent::create(config_map("default", "never", Value::Null));
    let code = async |writer: &kubebus_runtime::Writer, intent| {
        writer.send(intent).await.err().map(|refusal| refusal.code)
    };
    rig.sb.kubebus(["pause", "paused"]).output().await.success();
    eventually_eq("the hold", Some(Code::Held), async || code(&paused, create()).await).await;
    for lie in LIES {
        rig.lie(lie, |_| true, "kubebus-holds", 2).await;
        let get = Intent::get(Target::new(WIDGET, "Widget", "default", "w"));
        for intent in [get, create()] {
            assert_eq!(code(&probe, intent).await, Some(Code::Unavailable), "{lie:?}");
        }
        assert_eq!(code(&paused, create()).await, Some(Code::Held), "{lie:?}");
        rig.gateway.heal();
        // So that the next lie meets a writer that knows where ConfigMaps are.
        eventually("a dry run", async || probe.send(create().dry_run()).await).await;
    }
}
