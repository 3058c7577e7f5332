//! The writes that children and statuses are made of.

use kubebus_bus::{Error, Role};
use kubebus_protocol::{Done, Request};
use kubebus_runtime::{Code, Intent, Object, Plan, Worker, Writer};
use kubebus_sandbox::{PATIENCE, Sandbox, eventually, eventually_eq};
use serde_json::{Value, json};

use super::{Rig, calls_of, run};
use crate::foundation::{WIDGET, config_map, config_maps, connect, widgets};

async fn client(sb: &Sandbox, name: &str) -> Writer {
    sb.api().create_namespace(name).await;
    Writer::new(connect(&sb.nats_url(), name, Role::Worker).await, "test")
}

async fn read(writer: &Writer, manifest: &Value) -> Object<Value> {
    writer.get(Intent::create(manifest.clone()).target).await.unwrap().unwrap()
}

/// Kubernetes does not document that an apply with a resourceVersion can create, so this pins it.
pub async fn a_whole_create_makes_an_object_once_and_an_apply_drops_its_fields(Rig { sb, .. }: &Rig) {
    let writer = client(sb, "whole").await;
    sb.api().install_crd(widgets(&["v1"])).await;
    for (api_version, kind, spec) in [
        ("v1", "ConfigMap", json!({})),
        ("v1", "Service", json!({"spec": {"ports": [{"port": 80}]}})),
        (WIDGET, "Widget", json!({})),
    ] {
        let manifest = |labels: Value| {
            let metadata = json!({"namespace": "whole", "name": "it", "labels": labels});
            let mut manifest = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
            json_patch::merge(&mut manifest, &spec);
            manifest
        };
        let create = Intent::create(manifest(json!({"a": "1", "b": "2"}))).whole();
        eventually("the create", async || writer.send(create.clone()).await).await;
        assert_eq!(writer.send(create.clone()).await.unwrap_err().code, Code::AlreadyExists, "{kind}");
        let stored = async |pointer| sb.api().field(api_version, kind, "whole/it", pointer).await;
        assert_eq!(stored("/metadata/managedFields/0/operation").await, "Apply", "{kind}");

        let live = read(&writer, &create.body).await;
        let is_unchanged =
            async |body| writer.send(live.apply(body).whole().dry_run()).await.unwrap().unchanged;
        assert!(
            is_unchanged(create.body.clone()).await && !is_unchanged(manifest(json!({"a": "1"}))).await,
            "{kind}"
        );
        writer.send(live.apply(manifest(json!({"a": "1"}))).whole()).await.unwrap();
        assert_eq!(stored("/metadata/labels").await, json!({"a": "1"}), "{kind}");
        let stale = writer.send(live.apply(create.body.clone()).whole()).await;
        assert_eq!(stale.unwrap_err().code, Code::Conflict, "{kind}");
    }
    let mut unknown = config_map("whole", "typo", Value::Null);
    unknown["dta"] = json!({});
    let refusal = writer.send(Intent::create(unknown).whole()).await.unwrap_err();
    assert!(refusal.code == Code::Invalid && refusal.message.contains(".dta"), "{refusal}");
}

pub async fn a_field_of_another_manager_is_a_refusal_that_names_it(Rig { sb, .. }: &Rig) {
    let writer = client(sb, "contested").await;
    sb.kubectl(["-n", "contested", "create", "configmap", "it", "--from-literal=a=1"]).await.success();
    let live = read(&writer, &config_map("contested", "it", Value::Null)).await;
    let refusal = writer.send(live.apply(json!({"data": {"a": "2"}}))).await.unwrap_err();
    assert_eq!(refusal.code.as_str(), "field-conflict");
    // A client of release 1 would read that code as an outage.
    let bus = connect(&sb.nats_url(), "contested", Role::Worker).await;
    let request = Request::from(live.apply(json!({"data": {"a": "2"}})));
    let earlier = bus.request::<Done>(bus.subjects().write(bus.identity()), &request, None, PATIENCE).await;
    assert!(matches!(&earlier, Err(Error::Refused(it)) if it.code == Code::Conflict), "{earlier:?}");
    assert!(!refusal.code.is_stale_read() && !refusal.code.is_transient());
    assert!(refusal.message.contains("kubectl-create") && refusal.message.contains(".data.a"), "{refusal}");
}

pub async fn several_writes_from_one_read_all_land(Rig { sb, .. }: &Rig) {
    sb.api().create_namespace("several").await;
    sb.api().create(config_map("several", "it", Value::Null)).await;
    let mut worker = Worker::new("several", "test");
    let maps = worker.feed::<Value>(config_maps("several")).keys(|map| [map.key()]).build();
    let _running = run(sb, worker, move |cx| {
        // Only a pass that finds nothing plans anything, so a write that was lost would never be made up for.
        let Some(map) = cx.get(&maps, cx.key())?.filter(|map| map["data"].is_null()) else {
            return Ok(Plan::none());
        };
        Ok(Plan::none().write_all(["a", "b", "c"].map(|name| map.patch(json!({"data": {name: "1"}})))))
    });
    let data = async || sb.api().field("v1", "ConfigMap", "several/it", "/data").await;
    eventually_eq("the data", json!({"a": "1", "b": "1", "c": "1"}), data).await;
    eventually_eq("the calls", [3, 0], async || calls_of(sb, "several")).await;
}
