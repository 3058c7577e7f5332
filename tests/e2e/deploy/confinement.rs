//! What a worker is refused. `greeter` is a worker that one block of values added.

use std::{fs, path::Path, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use kubebus_bus::{Bus, Error, Tail};
use kubebus_protocol::{
    feed::{Feed, Want},
    intent::{Intent, Request, Target, Verb},
    reply::{Code, Done},
};
use kubebus_runtime::Writer;
use kubebus_sandbox::{eventually, eventually_eq};
use serde_json::{Value, json};

use super::{installation::Installation, outage::STATES_LABEL, release::text};

const SECRET: &str = "marker-in-a-secret-7f3a9c";
const PUBLIC: &str = "marker-in-a-config-map-51be";
const BRIEFLY: Duration = Duration::from_secs(2);

fn config_map(namespace: &str, name: &str) -> Value {
    let metadata = json!({"namespace": namespace, "name": name, "labels": {"app": "shop", "greet": "yes"}});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"text": PUBLIC}})
}

fn pod(name: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"namespace": "shop", "name": name},
        "spec": {"containers": [{"name": "c", "image": "none"}]},
    })
}

fn annotate(object: &Value) -> Intent {
    let metadata = &object["metadata"];
    Intent::new(Verb::Patch, Target::of(object), json!({"metadata": {"annotations": {"greeted": "yes"}}}))
        .against(text(&metadata["uid"]), text(&metadata["resourceVersion"]))
}

async fn refusal(bus: &Bus, intent: Intent) -> Option<Code> {
    let writer = Writer::new(bus.clone(), "1");
    eventually("a lasting answer", async || match writer.send(intent.clone()).await {
        Err(refusal) if refusal.code.is_transient() => Err(refusal),
        answer => Ok(answer.err().map(|refusal| refusal.code)),
    })
    .await
}

/// Waits until NATS has logged that it refused `subject` to greeter.
async fn violation(it: &Installation, subject: &str) {
    eventually(&format!("NATS to refuse {subject}"), async || {
        let log = it.nats.servers[0].log();
        log.lines()
            .any(|line| ["Violation", "default.greeter", subject].iter().all(|part| line.contains(part)))
    })
    .await;
}

pub async fn a_worker_writes_only_its_own_kinds(it: &Installation) {
    let greeter = &it.bus("greeter", "greeter").await;
    let api = it.sandbox.api();
    let own = &api.create(config_map("shop", "sign")).await;
    assert_eq!(refusal(greeter, annotate(own)).await, None);
    let node = api.get("v1", "Node", "node-0").await.unwrap();
    let pod = api.create(pod("bystander")).await;
    let elsewhere = api.create(config_map("default", "sign")).await;
    for intent in [annotate(&node).subresource("status"), annotate(&pod), annotate(&elsewhere)] {
        assert_eq!(refusal(greeter, intent).await, Some(Code::Forbidden));
    }
    let renewer = it.bus("lease-renewer", "lease-renewer").await;
    assert_eq!(refusal(&renewer, annotate(own)).await, Some(Code::Forbidden));
}

pub async fn a_worker_cannot_send_under_anothers_name(it: &Installation) {
    let greeter = &it.bus("greeter", "greeter").await;
    let subject = greeter.subjects().write(&"lease-renewer".parse().unwrap());
    let request = Request::from(Intent::get(Target::new("v1", "Node", "", "node-0")));
    let answer = greeter.request::<Done>(subject.clone(), &request, None, BRIEFLY).await;
    assert!(matches!(answer, Err(Error::Timeout(_))), "{answer:?}");
    violation(it, &subject).await;

    let bucket = "$KV.kubebus_default_lease-renewer.note";
    greeter.client().publish(bucket, "".into()).await.unwrap();
    violation(it, bucket).await;
}

async fn want(greeter: &Bus, feed: &Feed) -> Result<Done, Error> {
    let subject = greeter.subjects().want(greeter.identity(), &feed.id());
    greeter.request(subject, &Want::new(feed.clone(), false), None, BRIEFLY).await
}

/// Waits until greeter's own feed has the ConfigMap of this name.
async fn reads_in_its_own_feed(greeter: &Bus, name: &str) {
    let own = Feed::new("v1", "ConfigMap").namespace("shop").labels("greet=yes,app=shop");
    eventually("the watcher's answer", async || want(greeter, &own).await).await;
    let stream = greeter.subjects().feed_stream(&own.id());
    let mut tail = eventually("the feed", async || Tail::open(greeter, &stream, &[]).await).await;
    let suffix = format!(".shop.{name}");
    while !tail.next().await.unwrap().is_some_and(|delivery| delivery.subject.ends_with(&suffix)) {}
}

pub async fn a_worker_reads_only_its_own_feeds(it: &Installation) {
    let greeter = &it.bus("greeter", "greeter").await;
    let subjects = greeter.subjects();
    it.sandbox.api().create(config_map("shop", "notice")).await;
    reads_in_its_own_feed(greeter, "notice").await;

    let pods = Feed::new("v1", "Pod");
    let wider = Feed::new("v1", "ConfigMap").namespace("shop");
    let stream = subjects.feed_stream(&pods.id());
    let (wanted, read) = tokio::join!(want(greeter, &wider), Tail::open(greeter, &stream, &[]));
    assert!(wanted.is_err() && read.is_err());
    violation(it, &subjects.want(greeter.identity(), &wider.id())).await;
    violation(it, &format!("CONSUMER.CREATE.{stream}")).await;
    for subject in [subjects.scoped("obj.Pod.>"), subjects.scoped("inbox.pod-simulator.>")] {
        let _subscription = greeter.client().subscribe(subject.clone()).await.unwrap();
        violation(it, &subject).await;
    }
}

pub async fn hash_checker_writes_only_mirror_pods(it: &Installation) {
    let checker = it.bus("hash-checker", "hash-checker").await;
    let pod = pod("ordinary");
    assert_eq!(refusal(&checker, Intent::create(pod.clone())).await, Some(Code::Forbidden));
    let existing = it.sandbox.api().create(pod).await;
    assert_eq!(refusal(&checker, annotate(&existing)).await, Some(Code::Forbidden));
}

pub async fn pps_reconciler_changes_only_its_label_of_a_namespace(it: &Installation) {
    let api = it.sandbox.api();
    let metadata = json!({"name": "confined", "labels": {"team": "a"}, "annotations": {"owner": "a"}});
    let namespace = api.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})).await;
    let reconciler = it.bus("pps-reconciler", "pps-reconciler").await;
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": "gone", "uid": "1"});
    for (change, expected) in [
        (json!({"labels": {"pod-security.kubernetes.io/enforce": "privileged"}}), Some(Code::Forbidden)),
        (json!({"labels": {"team": "b", STATES_LABEL: "true"}}), Some(Code::Forbidden)),
        (json!({"labels": {"team": null}}), Some(Code::Forbidden)),
        (json!({"annotations": {"owner": null}}), Some(Code::Forbidden)),
        (json!({"finalizers": ["example.com/stay"]}), Some(Code::Forbidden)),
        (json!({"ownerReferences": [owner]}), Some(Code::Forbidden)),
        (json!({"labels": {STATES_LABEL: "true"}}), None),
    ] {
        let mut intent = annotate(&namespace);
        intent.body = json!({"metadata": change});
        assert_eq!(refusal(&reconciler, intent).await, expected, "{change}");
    }
}

/// The contents of every file under `dir`. A running server may remove some meanwhile.
fn contents(dir: &Path) -> Vec<u8> {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    paths
        .flat_map(|path| if path.is_dir() { contents(&path) } else { fs::read(path).unwrap_or_default() })
        .collect()
}

pub async fn no_secret_reaches_the_store_the_logs_or_the_spans(it: &mut Installation) {
    let greeter = &it.bus("greeter", "greeter").await;
    // What is not secret must be found in each place.
    let public = it.sandbox.api().create(config_map("shop", "public")).await;
    reads_in_its_own_feed(greeter, "public").await;
    assert_eq!(refusal(greeter, annotate(&public)).await, None);

    let api = it.sandbox.api();
    let metadata = json!({"namespace": "shop", "name": "planted"});
    let secret = api
        .create(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"key": SECRET}}))
        .await;
    // Even an administrator's mistake in RBAC does not let it through.
    let binding = ["create", "clusterrolebinding", "mistake", "--clusterrole=cluster-admin"];
    it.sandbox.kubectl(binding.into_iter().chain(["--group=system:serviceaccounts"])).await.success();
    let node = Intent::get(Target::new("v1", "Node", "", "node-0"));
    eventually_eq("the mistake to take effect", None, async || refusal(greeter, node.clone()).await).await;
    for intent in
        [Intent::get(Target::of(&secret)), annotate(&secret).dry_run().returning(), annotate(&secret)]
    {
        assert_eq!(refusal(greeter, intent).await, Some(Code::NotAllowed));
    }
    let tail = it.kubebus("operator", &["tail", "secrets", "-A"]).spawn();
    tail.logged("may not reach the bus").await;

    // Ending a service flushes its spans.
    futures::future::join_all(it.services.iter().map(|service| service.terminate())).await;
    it.nats.servers[0].terminate().await;
    let logs =
        it.services.iter().chain(&it.nats.servers).chain([&tail]).flat_map(|one| one.log().into_bytes());
    let places = [
        ("the store", contents(&it.nats.store.join("kubebus-nats-0/var/lib/nats")), PUBLIC),
        ("the logs", logs.collect(), "shop/public"),
        ("the spans", it.telemetry.lock().clone(), "write.greeter"),
    ];
    let passwords = it.release.all(&["Secret"]).filter(|secret| secret["data"]["password"].is_string());
    let passwords = passwords.map(|secret| it.release.data("Secret", text(&secret["metadata"]["name"])));
    let mut hidden = vec![SECRET.into(), BASE64_STANDARD.encode(SECRET)];
    hidden.extend(passwords.flat_map(|data| data.into_values()));
    for (place, bytes, expected) in places {
        let all = String::from_utf8_lossy(&bytes);
        assert!(all.contains(expected), "{place} lack {expected}, so the search proves nothing");
        for marker in &hidden {
            assert!(!all.contains(marker), "{marker} is in {place}");
        }
    }
}
