//! Read your writes, where a write's effect on a feed is not plain from its body.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use kubebus_runtime::{Feed, Intent, Key, Object, Plan, Verb, Worker};
use kubebus_sandbox::{Proxy, Sandbox, Service, eventually, eventually_eq};
use serde_json::{Value, json};

use super::{Running, is_done, pod};
use crate::foundation::{config_map, host};
use crate::harness::{Group, Suite};

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Rig::start, |rig| &rig.sb)
            .exclusive(a_patch_into_a_selected_feed_is_read_back)
            .exclusive(a_binding_is_read_back)
            .exclusive(an_eviction_is_read_back),
    );
    suite.test(a_worker_that_may_not_get_goes_on_after_a_write_that_changed_nothing);
}

/// A writer, and a watcher that reaches the API server through the proxy.
struct Rig {
    _services: (Service, Service),
    proxy: Proxy,
    sb: Sandbox,
}

impl Rig {
    async fn start() -> Self {
        let sb = crate::sandbox().start().await;
        let (proxy, kubeconfig) = sb.control_plane().proxy().await;
        let services = tokio::join!(
            sb.kubebus(["watcher"]).kubeconfig(kubeconfig).start(),
            sb.kubebus(["writer", "--allow-worker=*"]).start()
        );
        Self { _services: services, proxy, sb }
    }

    /// With the feeds held back, a worker makes `write` to a pod until the pod has entered or left `selected`.
    /// It must see its first write, and so make no second.
    async fn one_write_is_enough(&self, name: &str, selected: Feed, write: fn(&Object<Value>) -> Intent) {
        self.sb.api().create_namespace(name).await;
        let pod = Object::<Value>::from_json(&self.sb.api().create(pod(name, "p", "")).await).unwrap();
        let mut worker = Worker::new(name, "test");
        let selected = worker.feed::<Value>(selected.namespace(name)).build().last_known();
        worker.handle().add_key(pod.key());
        let feeds_are_held = Arc::<AtomicBool>::default();
        let writes = Arc::<AtomicUsize>::default();
        let seen = Arc::<AtomicBool>::default();
        let shared = (feeds_are_held.clone(), writes.clone(), seen.clone());
        let was_in_feed = std::sync::OnceLock::new();
        let running = Running::start(worker, host(&self.sb.nats_url()), move |cx| {
            let (feeds_are_held, writes, seen) = &shared;
            let is_in_feed = cx.get(&selected, cx.key())?.is_some();
            let plan = Plan::none().again_in(Duration::from_millis(20));
            if is_in_feed != *was_in_feed.get_or_init(|| is_in_feed) {
                seen.store(true, Ordering::SeqCst);
            } else if feeds_are_held.load(Ordering::SeqCst) {
                writes.fetch_add(1, Ordering::SeqCst);
                return Ok(plan.write(write(&pod)));
            }
            Ok(plan)
        });
        eventually("the first pass", async || running.passes() > 0).await;
        self.proxy.stall();
        feeds_are_held.store(true, Ordering::SeqCst);
        eventually("a pass after the write", async || {
            seen.load(Ordering::SeqCst) || writes.load(Ordering::SeqCst) > 1
        })
        .await;
        self.proxy.heal();
        assert_eq!(writes.load(Ordering::SeqCst), 1);
    }
}

fn pods() -> Feed {
    Feed::new("v1", "Pod")
}

fn create_below(pod: &Object<Value>, subresource: &str, body: Value) -> Intent {
    Intent::new(Verb::Create, pod.target(), body)
        .subresource(subresource)
        .against(&pod.uid, &pod.resource_version)
}

async fn a_patch_into_a_selected_feed_is_read_back(rig: &mut Rig) {
    let label = |pod: &Object<Value>| pod.patch(json!({"metadata": {"labels": {"team": "a"}}}));
    rig.one_write_is_enough("labeller", pods().labels("team=a"), label).await;
}

async fn a_binding_is_read_back(rig: &mut Rig) {
    let bind = |pod: &Object<Value>| {
        create_below(pod, "binding", json!({"apiVersion": "v1", "kind": "Binding", "target": {"name": "n"}}))
    };
    rig.one_write_is_enough("binder", pods().fields("spec.nodeName=n"), bind).await;
}

async fn an_eviction_is_read_back(rig: &mut Rig) {
    let evict = |pod: &Object<Value>| {
        create_below(pod, "eviction", json!({"apiVersion": "policy/v1", "kind": "Eviction"}))
    };
    rig.one_write_is_enough("evicter", pods(), evict).await;
}

async fn a_worker_that_may_not_get_goes_on_after_a_write_that_changed_nothing() {
    let sb = crate::sandbox().start().await;
    sb.kubectl(["create", "clusterrole", "blind", "--verb=patch,delete", "--resource=configmaps"])
        .await
        .success();
    let user = "--user=system:serviceaccount:kubebus:kubebus-blind";
    sb.kubectl(["create", "clusterrolebinding", "blind", "--clusterrole=blind", user]).await.success();
    let _watcher = sb.start_services(["watcher"]).await;
    let writer = sb.kubebus(["writer", "--impersonate"]).start().await;
    sb.api().create_namespace("blind").await;
    sb.api().apply(config_map("blind", "contested", json!({"k": "theirs"}))).await;
    let mut terminating = config_map("blind", "terminating", Value::Null);
    terminating["metadata"]["finalizers"] = json!(["example.com/stay"]);
    sb.api().create(terminating).await;
    sb.api().delete("v1", "ConfigMap", "blind/terminating").await;

    let relented = Arc::<AtomicBool>::default();
    let has_relented = relented.clone();
    let _worker = Running::over_maps("blind", host(&sb.nats_url()), move |map| match map.name.as_str() {
        _ if has_relented.load(Ordering::SeqCst) => super::mark_done(map),
        "contested" => map.apply(json!({"data": {"k": "ours"}})).into(),
        _ => Plan::from(map.delete()).again_in(Duration::from_millis(100)),
    });
    for labels in
        [[("verb", "apply"), ("outcome", "field-conflict")], [("verb", "delete"), ("outcome", "ok")]]
    {
        eventually("the write", async || writer.metrics().await.sum("kubebus_intents_total", &labels) > 0.0)
            .await;
    }
    relented.store(true, Ordering::SeqCst);
    for name in ["contested", "terminating"] {
        eventually_eq(name, true, async || is_done(&sb, Key::new("blind", name).as_str()).await).await;
    }
}
