//! Children, on a real API server. A parent's spec lists their manifests.

use std::{
    sync::{
        Arc, Barrier,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use kubebus_bus::Role;
use kubebus_runtime::{Feed, Intent, Kind, Object, Plan, Version, Worker, Writer};
use kubebus_sandbox::{Sandbox, condition, consistently, eventually, eventually_eq};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::{Rig, calls_of, run};
use crate::foundation::{WIDGET, config_map, connect, widgets};

macro_rules! kind {
    ($name:ident, $api_version:expr $(, $field:ident)?) => {
        #[derive(Deserialize, PartialEq)]
        pub struct $name { $(#[serde(default)] pub $field: Value)? }

        impl Kind for $name {
            fn feed() -> Feed {
                Feed::new($api_version, stringify!($name))
            }
        }
    };
}

kind!(Widget, WIDGET, spec);
kind!(ConfigMap, "v1");
kind!(Secret, "v1", data);
kind!(Deployment, "apps/v1");

/// A worker for the Widgets of the namespace that has its name. `decided` is called with each spec.
fn parents(
    sb: &Sandbox,
    name: &str,
    decided: impl Fn(&Value) + Send + Sync + 'static,
) -> AbortOnDropHandle<()> {
    let mut worker = Worker::new(name, "test");
    let here = |feed: Feed| feed.namespace(name);
    let widgets = worker.manage::<Widget>().narrow(here).build();
    worker.own::<ConfigMap>().narrow(here).build();
    worker.own::<Version<Secret>>().narrow(here).build();
    worker.own::<Deployment>().narrow(here).build();
    run(sb, worker, move |cx| {
        let Some(widget) = cx.get(&widgets, cx.key())? else { return Ok(Plan::none()) };
        decided(&widget.spec);
        Ok(widget.plan().children(widget.spec["children"].as_array().unwrap()).report_children("Synced"))
    })
}

async fn parent(sb: &Sandbox, namespace: &str, children: Value) -> Value {
    sb.api().install_crd(widgets(&["v1"])).await;
    sb.api().create_namespace(namespace).await;
    let metadata = json!({"namespace": namespace, "name": "parent"});
    let widget =
        json!({"apiVersion": WIDGET, "kind": "Widget", "metadata": metadata, "spec": {"children": children}});
    sb.api().create(widget).await
}

/// Waits until the parent's present generation is reported on, and gives the condition.
async fn synced(sb: &Sandbox, namespace: &str) -> Value {
    eventually("the condition", async || {
        let widget = sb.api().get(WIDGET, "Widget", &format!("{namespace}/parent")).await?;
        Some(condition(&widget, "Synced").clone())
            .filter(|it| it["observedGeneration"] == widget["metadata"]["generation"])
    })
    .await
}

pub async fn a_child_that_a_plain_create_made_loses_its_dropped_fields(Rig { sb, .. }: &Rig) {
    let owner = parent(sb, "heir", json!([config_map("heir", "it", json!({"a": "1"}))])).await;
    let mut earlier = config_map("heir", "it", json!({"a": "1", "b": "2"}));
    earlier["metadata"]["ownerReferences"] = json!([Object::<Value>::from_json(&owner).unwrap().as_owner()]);
    let writer = Writer::new(connect(&sb.nats_url(), "heir", Role::Worker).await, "test");
    let uid = writer.send(Intent::create(earlier)).await.unwrap().uid;
    sb.api().patch("v1", "ConfigMap", "heir/it", json!({"data": {"theirs": "3"}})).await;

    let _running = parents(sb, "heir", |_| {});
    assert_eq!(synced(sb, "heir").await["status"], "True");
    let child = sb.api().get("v1", "ConfigMap", "heir/it").await.unwrap();
    assert_eq!((&child["data"], &child["metadata"]["uid"]), (&json!({"a": "1", "theirs": "3"}), &json!(uid)));
    assert_eq!(child["metadata"]["ownerReferences"][0]["controller"], true);
}

pub async fn values_that_the_server_rewrites_cause_no_write(Rig { sb, .. }: &Rig) {
    let container = json!({"name": "c", "image": "i", "args": [], "stdin": false, "resources": {"limits": {"cpu": "0.5"}}});
    let pod =
        json!({"metadata": {"labels": {"a": "b"}, "annotations": {}}, "spec": {"containers": [container]}});
    let spec = json!({"selector": {"matchLabels": {"a": "b"}}, "strategy": {}, "template": pod});
    let children = json!([
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "it"}, "spec": spec},
        {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "it"}, "stringData": {"k": "v"}},
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "it"}, "data": {}},
    ]);
    parent(sb, "rest", children).await;
    let first = parents(sb, "rest", |_| {});
    assert_eq!(synced(sb, "rest").await["status"], "True");
    eventually_eq("three children and a status", [4, 0], async || calls_of(sb, "rest")).await;

    drop(first);
    let _second = parents(sb, "rest", |_| {});
    eventually_eq("a dry run for each child", [4, 3], async || calls_of(sb, "rest")).await;
    sb.api().patch_status("apps/v1", "Deployment", "rest/it", json!({"status": {"replicas": 1}})).await;
    sb.api().patch(WIDGET, "Widget", "rest/parent", json!({"spec": {"other": 1}})).await;
    synced(sb, "rest").await;
    eventually_eq("only the status", [5, 3], async || calls_of(sb, "rest")).await;
    consistently("no more calls", Duration::from_secs(1), async || calls_of(sb, "rest") == [5, 3]).await;
}

pub async fn a_secrets_values_stay_out_of_its_owners_status(Rig { sb, .. }: &Rig) {
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "it"}, "stringData": {"pin": 918273}});
    parent(sb, "quiet", json!([secret])).await;
    let _running = parents(sb, "quiet", |_| {});
    assert_eq!(synced(sb, "quiet").await["message"], "Secret quiet/it is refused as invalid");
}

pub async fn a_secret_loses_a_dropped_key_and_is_repaired_from_its_metadata(Rig { sb, .. }: &Rig) {
    let secret = |data| json!([{"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "it"}, "stringData": data}]);
    parent(sb, "revoked", secret(json!({"a": "1", "b": "2"}))).await;
    let _running = parents(sb, "revoked", |_| {});
    synced(sb, "revoked").await;
    let data = async || sb.api().field("v1", "Secret", "revoked/it", "/data").await;
    for spec in [json!({"children": secret(json!({"a": "1"}))}), json!({"other": 1})] {
        sb.api().patch(WIDGET, "Widget", "revoked/parent", json!({"spec": spec})).await;
        synced(sb, "revoked").await;
        assert_eq!(data().await, json!({"a": "MQ=="}));
    }
    sb.api().patch("v1", "Secret", "revoked/it", json!({"data": {"a": "Mg=="}})).await;
    eventually_eq("the repair", json!({"a": "MQ=="}), data).await;
}

pub async fn a_clean_up_is_not_repeated_for_a_change_made_meanwhile(Rig { sb, .. }: &Rig) {
    parent(sb, "busy", json!([])).await;
    let mut worker = Worker::new("busy", "test");
    let widgets = worker.manage::<Widget>().narrow(|feed| feed.namespace("busy")).build();
    let runs = Arc::new(AtomicUsize::new(0));
    let (api, counted) = (sb.api().clone(), runs.clone());
    worker.clean_up(&widgets, "example.com/ours", move |_| {
        let (api, run) = (api.clone(), counted.fetch_add(1, Ordering::SeqCst));
        async move {
            api.patch_status(WIDGET, "Widget", "busy/parent", json!({"status": {"run": run}})).await;
            Ok::<_, String>(())
        }
    });
    let _running = run(sb, worker, move |cx| {
        Ok(cx.get(&widgets, cx.key())?.map(|it| it.plan().finalizer("example.com/ours")).unwrap_or_default())
    });
    let field = async |pointer| sb.api().field(WIDGET, "Widget", "busy/parent", pointer).await;
    eventually("the finalizer", async || field("/metadata/finalizers").await.is_array()).await;
    sb.api().delete(WIDGET, "Widget", "busy/parent").await;
    eventually("the object to go", async || field("").await.is_null() || runs.load(Ordering::SeqCst) > 1)
        .await;
    assert_eq!(runs.load(Ordering::SeqCst), 1);
}

/// The pass is stopped between its read and its writes, while the owner changes back.
pub async fn a_late_owner_neither_prunes_nor_reverts(Rig { sb, .. }: &mut Rig) {
    let children =
        json!([config_map("late", "kept", json!({"a": "1"})), config_map("late", "other", json!({}))]);
    parent(sb, "late", children.clone()).await;
    let (barrier, is_stopped) = (Arc::new(Barrier::new(2)), Arc::new(AtomicBool::new(false)));
    let (stop, stopped) = (barrier.clone(), is_stopped.clone());
    let _running = parents(sb, "late", move |spec| {
        if spec["stop"] == true && !stopped.swap(true, Ordering::SeqCst) {
            tokio::task::block_in_place(|| stop.wait());
        }
    });
    synced(sb, "late").await;
    let before = sb.api().list("v1", "ConfigMap", "late").await;
    for passing in [json!([children[0]]), json!([config_map("late", "kept", json!({"a": "2"})), children[1]])]
    {
        is_stopped.store(false, Ordering::SeqCst);
        let set = async |spec| sb.api().patch(WIDGET, "Widget", "late/parent", json!({"spec": spec})).await;
        set(json!({"children": passing, "stop": true})).await;
        eventually("the pass to stop", async || is_stopped.load(Ordering::SeqCst)).await;
        set(json!({"children": children, "stop": false})).await;
        barrier.wait();
        synced(sb, "late").await;
        assert_eq!(sb.api().list("v1", "ConfigMap", "late").await, before);
    }
}
