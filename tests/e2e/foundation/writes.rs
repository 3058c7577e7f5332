//! The writer: its verbs, and what it refuses.

use std::time::Duration;

use futures::{StreamExt, future::join_all};
use kubebus_bus::{Bus, Claims, Member, MemberOptions, Role, Tail};
use kubebus_protocol::{audit::Record, codec, intent::Request, shard::Spread};
use kubebus_runtime::{Code, Done, Intent, Object, Refusal, Target, Verb, Writer};
use kubebus_sandbox::{Sandbox, Service, eventually, eventually_eq};
use kubebus_telemetry::Health;
use serde_json::{Value, json};

use super::{WIDGET, config_map, connect, widgets};
use crate::harness::{Group, Suite};

const USER: &str = "system:serviceaccount:kubebus:kubebus-probe";

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Rig::start, |rig| &rig.sb)
            .shared(every_verb_reaches_the_api_server)
            .shared(a_stale_write_changes_nothing)
            .shared(a_deposed_owner_is_refused)
            .shared(bad_intents_are_refused_one_by_one)
            .shared(an_event_is_recorded_once)
            .shared(writes_and_refusals_are_audited_but_not_gets),
    );
    suite.group(
        Group::new(Impersonating::start, |rig| &rig.sb)
            .shared(rbac_decides_for_each_worker)
            .exclusive(hung_writes_leave_room_for_leases),
    );
}

fn code(outcome: Result<Done, Refusal>) -> Option<Code> {
    outcome.err().map(|refusal| refusal.code)
}

fn widget(name: &str) -> Value {
    json!({"apiVersion": WIDGET, "kind": "Widget", "metadata": {"namespace": "default", "name": name}, "spec": {"size": 1}})
}

async fn read(writer: &Writer, manifest: &Value) -> Object<Value> {
    writer.get(Target::of(manifest)).await.unwrap().unwrap()
}

/// Two replicas, and a client of theirs.
struct Rig {
    writer: Writer,
    bus: Bus,
    _replicas: (Service, Service),
    sb: Sandbox,
}

impl Rig {
    async fn start() -> Self {
        let sb = crate::sandbox().start().await;
        sb.api().install_crd(widgets(&["v1"])).await;
        let replica = || sb.kubebus(["writer", "--allow-worker=probe"]).start();
        let replicas = tokio::join!(replica(), replica());
        let bus = connect(&sb.nats_url(), "probe", Role::Worker).await;
        Self { writer: Writer::new(bus.clone(), "1.2.3"), bus, _replicas: replicas, sb }
    }
}

async fn every_verb_reaches_the_api_server(Rig { sb, writer, .. }: &Rig) {
    let manifest = widget("verbs");
    let stored = async || sb.api().get(WIDGET, "Widget", "default/verbs").await;
    let dry = writer.send(Intent::create(manifest.clone()).dry_run()).await.unwrap();
    assert_eq!((&dry.object.unwrap()["spec"]["size"], stored().await), (&json!(1), None));
    let created = writer.send(Intent::create(manifest.clone())).await.unwrap();
    assert_eq!((created.object, &stored().await.unwrap()["metadata"]["uid"]), (None, &json!(created.uid)));
    assert_eq!(code(writer.send(Intent::create(manifest.clone())).await), Some(Code::AlreadyExists));

    type Write = fn(&Object<Value>) -> Intent;
    let writes: [(&str, Write); 5] = [
        ("/spec/merged", |read| read.patch(json!({"spec": {"merged": true}}))),
        ("/spec/added", |read| {
            read.patch(json!([{"op": "add", "path": "/spec/added", "value": true}])).json_patch()
        }),
        ("/spec/applied", |read| read.apply(json!({"spec": {"applied": true, "size": 2}})).force()),
        ("/status/seen", |read| read.patch_status(json!({"status": {"seen": true}}))),
        ("/spec/replaced", |read| {
            read.replace(json!({"apiVersion": WIDGET, "kind": "Widget", "spec": {"replaced": true}}))
        }),
    ];
    for (field, write) in writes {
        let done = writer.send(write(&read(writer, &manifest).await)).await.unwrap();
        let object = stored().await.unwrap();
        assert_eq!(
            (object.pointer(field), &object["metadata"]["resourceVersion"]),
            (Some(&json!(true)), &json!(done.resource_version))
        );
    }
    let last = read(writer, &manifest).await;
    writer.send(last.delete().dry_run()).await.unwrap();
    assert!(stored().await.is_some());
    writer.send(last.delete()).await.unwrap();
    assert_eq!(writer.get::<Value>(last.target()).await, Ok(None));

    let mut sloppy = config_map("default", "sloppy", Value::Null);
    sloppy["dta"] = json!({});
    assert_eq!(writer.send(Intent::create(sloppy)).await.unwrap().warnings, ["unknown field \"dta\""]);
    let odd = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "a b:*?#"}});
    writer.send(Intent::create(odd.clone())).await.unwrap();
    assert_eq!(read(writer, &odd).await.name, "a b:*?#");
}

async fn a_stale_write_changes_nothing(Rig { sb, writer, .. }: &Rig) {
    let manifest = widget("stale");
    let key = "default/stale";
    sb.api().create(manifest.clone()).await;
    let old = read(writer, &manifest).await;
    let all_are_refused = async || {
        let before = sb.api().get(WIDGET, "Widget", key).await;
        let writes = [
            old.patch(json!({"spec": {"size": 9}})),
            old.patch(json!([{"op": "add", "path": "/x", "value": 1}])).json_patch(),
            old.patch_status(json!({"status": {"size": 9}})),
            old.apply(json!({"spec": {"size": 9}})).force(),
            old.apply(json!({"status": {"size": 9}})).subresource("status").force(),
            old.replace(manifest.clone()),
            old.delete(),
        ];
        for intent in writes {
            let outcome = writer.send(intent.clone()).await;
            assert!(
                outcome.as_ref().is_err_and(|refusal| refusal.code.is_stale_read()),
                "{intent:?}: {outcome:?}"
            );
        }
        assert_eq!(sb.api().get(WIDGET, "Widget", key).await, before);
    };
    sb.api().patch(WIDGET, "Widget", key, json!({"spec": {"size": 2}})).await;
    all_are_refused().await;
    sb.api().delete(WIDGET, "Widget", key).await;
    all_are_refused().await;
    sb.api().create(manifest.clone()).await;
    all_are_refused().await;
}

async fn a_deposed_owner_is_refused(Rig { sb, bus, writer, .. }: &Rig) {
    let join = |bus| {
        let member = Member::join(
            bus,
            MemberOptions::with_timeout(Duration::from_millis(2500)),
            "test",
            false,
            &Health::default(),
        );
        let claims = Claims::start(&member, Spread::Even);
        claims.want(["only".into()].into());
        claims
    };
    let held = async |claims: &Claims| {
        eventually("the claim", async || {
            claims.held().borrow().get("only").map(|claim| claim.reference().clone())
        })
        .await
    };
    let create = async |name: &str, claim: &kubebus_protocol::member::ClaimRef| {
        let mut request = Request::from(Intent::create(widget(name)));
        request.claim = Some(claim.clone());
        code(writer.send(request).await)
    };
    let proxy = sb.nats().proxy().await;
    let cut_off = connect(&proxy.nats_url(), "probe", Role::Worker).await;
    let first = join(&cut_off);
    let old = held(&first).await;
    eventually_eq("the owner's write", None, async || create("by-first", &old).await).await;
    proxy.stall();
    let second = join(bus);
    let new = held(&second).await;
    eventually_eq("the successor's write", None, async || create("by-second", &new).await).await;
    for _ in 0..8 {
        assert_eq!(create("by-deposed", &old).await, Some(Code::Deposed));
    }
    let unseen = kubebus_protocol::member::ClaimRef { revision: u64::MAX, ..new };
    assert_eq!(create("by-deposed", &unseen).await, Some(Code::Retry));
    assert_eq!(sb.api().get(WIDGET, "Widget", "default/by-deposed").await, None);
}

async fn bad_intents_are_refused_one_by_one(Rig { sb, bus, writer, .. }: &Rig) {
    let get = |api_version, kind, namespace| Intent::get(Target::new(api_version, kind, namespace, "x"));
    let refused = [
        (get("v1", "Secret", "default"), Code::NotAllowed),
        (get("example.com/v1", "Gadget", "default"), Code::NotServed),
        (get(WIDGET, "Widget", "default").subresource("scale"), Code::NotServed),
        (get(WIDGET, "Widget", "default"), Code::NotFound),
        (get(WIDGET, "Widget", ""), Code::Invalid),
        (Intent::new(Verb::Patch, Target::of(&widget("x")), json!({})), Code::Invalid),
        (Intent::create(config_map("default", "Not A Name", Value::Null)), Code::Invalid),
        (Intent::create(config_map("default", "huge", json!({"k": "x".repeat(2 << 20)}))), Code::TooLarge),
    ];
    for (intent, expected) in refused {
        assert_eq!(code(writer.send(intent.clone()).await), Some(expected), "{}", intent.target);
    }
    let stranger = Writer::new(connect(&sb.nats_url(), "stranger", Role::Worker).await, "");
    assert!(
        stranger
            .send(get("v1", "Pod", "default"))
            .await
            .unwrap_err()
            .message
            .contains("--allow-worker stranger")
    );

    let subject = bus.subjects().write(bus.identity());
    let headers =
        async_nats::HeaderMap::from_iter([("Kubebus-Protocol".parse().unwrap(), "1".parse().unwrap())]);
    for body in [b"junk".to_vec(), vec![0x91; 500_000]] {
        let answer =
            bus.client().request_with_headers(subject.clone(), headers.clone(), body.into()).await.unwrap();
        assert_eq!(codec::decode::<Value>(&answer.payload).unwrap()["refused"]["code"], "invalid");
    }

    // An answer must not be steerable to a subject that the sender could not publish to itself.
    let mut elsewhere = bus.client().subscribe("elsewhere").await.unwrap();
    let misdirected = codec::encode(&Request::from(Intent::create(widget("misdirected")))).unwrap();
    bus.client()
        .publish_with_reply_and_headers(subject, "elsewhere", headers, misdirected.into())
        .await
        .unwrap();
    assert!(tokio::time::timeout(Duration::from_secs(1), elsewhere.next()).await.is_err());
    assert_eq!(writer.get::<Value>(Target::of(&widget("misdirected"))).await, Ok(None));
}

async fn an_event_is_recorded_once(Rig { sb, writer, .. }: &Rig) {
    sb.api().create_namespace("events").await;
    let object =
        Object::<Value>::from_json(&sb.api().create(config_map("events", "a", Value::Null)).await).unwrap();
    for _ in 0..6 {
        writer.send(object.warning("Odd", "look at this")).await.unwrap();
    }
    let events = sb.api().list("v1", "Event", "events").await;
    let seen: Vec<_> = events
        .iter()
        .map(|event| json!([event["type"], event["reason"], event["involvedObject"]["uid"]]))
        .collect();
    assert_eq!(seen, [json!(["Warning", "Odd", object.uid])]);
}

async fn writes_and_refusals_are_audited_but_not_gets(Rig { bus, writer, .. }: &Rig) {
    let manifest = widget("audited");
    let created = writer.send(Intent::create(manifest.clone()).because("a test")).await.unwrap();
    writer.send(read(writer, &manifest).await.patch(json!({})).against("u", "1")).await.unwrap_err();
    let stream = bus.subjects().audit_stream();
    let filters = [bus.subjects().audit(&Target::of(&manifest))];
    let mut tail =
        eventually("the audit stream", async || Tail::open(bus, &stream, &filters).await.ok()).await;
    let mut records = Vec::new();
    eventually_eq("audit records", 2, async || {
        records.extend(
            tail.next().await.unwrap().map(|delivery| codec::decode::<Record>(&delivery.payload).unwrap()),
        );
        records.len()
    })
    .await;
    records.sort_by_key(|record| record.time);
    let write = &records[0];
    let refusal = &records[1];
    assert_eq!((write.worker.as_str(), &*write.version, &*write.reason), ("probe", "1.2.3", "a test"));
    assert_eq!(
        (write.verb, &write.written_version, write.trace_id.len()),
        (Verb::Create, &created.resource_version, 32)
    );
    assert_eq!(
        (refusal.verb, refusal.refusal.as_ref().map(|refusal| refusal.code)),
        (Verb::Patch, Some(Code::Conflict))
    );
}

/// One replica that makes one ordinary call at a time, as [`USER`], who may create ConfigMaps and Leases.
struct Impersonating {
    writer: Writer,
    _replica: Service,
    sb: Sandbox,
}

impl Impersonating {
    async fn start() -> Self {
        let sb = crate::sandbox().audit_log().start().await;
        let role = ["create", "clusterrole", "probe", "--verb=create", "--resource=configmaps,leases"];
        sb.kubectl(role).await.success();
        let binding = ["create", "clusterrolebinding", "probe", "--clusterrole=probe", "--user", USER];
        sb.kubectl(binding).await.success();
        let replica = sb.kubebus(["writer", "--impersonate", "--write-concurrency=1"]).start().await;
        let writer = Writer::new(connect(&sb.nats_url(), "probe", Role::Worker).await, "");
        Self { writer, _replica: replica, sb }
    }
}

fn create(name: &str) -> Intent {
    Intent::create(config_map("default", name, Value::Null))
}

async fn rbac_decides_for_each_worker(Impersonating { sb, writer, .. }: &Impersonating) {
    eventually_eq("a granted write", None, async || code(writer.send(create("granted")).await)).await;
    assert_eq!(code(writer.send(Intent::get(create("granted").target)).await), Some(Code::Forbidden));
    assert_eq!(code(writer.send(create("echoed").returning()).await), Some(Code::Forbidden));
    assert_eq!(sb.api().get("v1", "ConfigMap", "default/echoed").await, None);
    let names_the_worker = |entry: &Value| {
        entry["objectRef"]["name"] == "granted" && entry["impersonatedUser"]["username"] == USER
    };
    eventually("the cluster's audit log to name the worker", async || {
        sb.control_plane().audit_log().iter().any(names_the_worker)
    })
    .await;
}

async fn hung_writes_leave_room_for_leases(Impersonating { sb, writer, .. }: &mut Impersonating) {
    // An admission webhook that never answers makes every write of a ConfigMap hang.
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let webhook = json!({
        "name": "silent.example.com",
        "clientConfig": {"url": format!("https://{}/", silent.local_addr().unwrap())},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"], "operations": ["CREATE"]}],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
        "timeoutSeconds": 30,
    });
    let kind = "ValidatingWebhookConfiguration";
    sb.api().create(json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": "silent"}, "webhooks": [webhook]})).await;
    let brief = || create("hung").dry_run().within(Duration::from_millis(500));
    eventually_eq("a hung write", Some(Code::Timeout), async || {
        let mut intent = brief();
        intent.return_object = false;
        code(writer.send(intent).await)
    })
    .await;

    let flood = join_all(
        (0..600).map(|number| writer.send(create(&format!("c{number}")).within(Duration::from_secs(6)))),
    );
    let lease = Intent::create(
        json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"namespace": "default", "name": "l"}}),
    );
    let (flood, lease) = tokio::join!(flood, writer.send(lease.within(Duration::from_secs(5))));
    assert_eq!(code(lease), None);
    let busy: Vec<_> =
        flood.into_iter().map(Result::unwrap_err).filter(|refusal| refusal.code == Code::Busy).collect();
    assert!(
        busy.len() >= 600 - 513 && busy.iter().all(|refusal| !refusal.retry_after().is_zero()),
        "{}",
        busy.len()
    );
}
