//! An API server that is slow or unkind in one place.

use std::time::Duration;

use kubebus_runtime::{Code, Intent, Object, Plan, Writer};
use kubebus_sandbox::{Defect, Gateway, Sandbox, Service, consistently, eventually, eventually_eq};
use serde_json::{Value, json};

use super::{Alerts, Running, a_new_node_turns_ready, client, doctor_finds, is_done, mark_done, pod};
use crate::foundation::{config_map, host};
use crate::harness::{Group, Suite};

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Rig::start, |rig| &rig.sb)
            .shared(a_write_lands_behind_a_webhook_that_hangs)
            .shared(a_lease_is_made_behind_a_webhook_that_hangs)
            .shared(writes_that_hang_leave_room_for_the_worker_s_others)
            .shared(a_lasting_refusal_is_one_record_with_a_count_and_a_warning)
            .shared(deletions_that_the_api_server_failed_do_not_trip_the_breaker)
            .shared(a_key_that_loses_every_race_is_visible_and_keeps_trying)
            .exclusive(a_429_in_one_namespace_delays_only_that_namespace)
            .exclusive(a_lone_429_delays_only_its_own_call)
            .exclusive(a_long_retry_after_lets_no_lease_run_out),
    );
    suite.test(an_event_over_the_rate_limit_is_dropped_and_delays_nothing);
}

/// The pipeline, with the writer behind a gateway, and one simulated node.
struct Rig {
    writer: Service,
    simulator: Service,
    _others: [Service; 2],
    gateway: Gateway,
    sb: Sandbox,
}

impl Rig {
    async fn start() -> Self {
        let sb = crate::sandbox().start().await;
        let gateway = sb.gateway().await;
        let flags = ["writer", "--allow-worker=*", "--delete-limit=deleter=3"];
        let writer = sb.kubebus(flags).kubeconfig(gateway.kubeconfig()).start().await;
        let [simulator, others @ ..] = sb.start_services(["pod-simulator", "watcher", "lease-renewer"]).await;
        a_new_node_turns_ready(&sb, "node").await;
        Self { writer, simulator, _others: others, gateway, sb }
    }

    async fn intents(&self, worker: &str, outcome: &str) -> f64 {
        self.writer.metrics().await.sum("kubebus_intents_total", &[("worker", worker), ("outcome", outcome)])
    }
}

/// Waits until a webhook is in force, which a dry run then shows by failing or by hanging.
async fn meets_a_webhook(sb: &Sandbox, method: http::Method, path: &str, body: Value) {
    let path = format!("{path}?dryRun=All&timeout=2s");
    eventually("the webhook to be in force", async || {
        sb.api().request(method.clone(), &path, Some(&body)).await.is_err_and(|error| error.code >= 500)
    })
    .await;
}

/// Makes a namespace in which the status of pods meets a broken webhook, and then the pod `p` in it.
async fn pod_behind(sb: &Sandbox, namespace: &str, defect: Defect) -> kubebus_sandbox::BrokenWebhook {
    sb.api().create_namespace(namespace).await;
    sb.api().create(pod(namespace, "unbound", "")).await;
    let webhook = sb.break_writes(namespace, "pods/status", defect).await;
    let status = format!("/api/v1/namespaces/{namespace}/pods/unbound/status");
    meets_a_webhook(sb, http::Method::PATCH, &status, json!({"status": {"message": "m"}})).await;
    sb.api().create(pod(namespace, "p", "node-0")).await;
    webhook
}

async fn runs(sb: &Sandbox, key: &str) {
    eventually_eq("the pod's phase", "Running", async || {
        sb.api().field("v1", "Pod", key, "/status/phase").await
    })
    .await;
}

async fn a_write_lands_behind_a_webhook_that_hangs(Rig { sb, .. }: &Rig) {
    let _webhook = pod_behind(sb, "slow", Defect::Hangs(10)).await;
    runs(sb, "slow/p").await;
}

async fn a_lease_is_made_behind_a_webhook_that_hangs(Rig { sb, .. }: &Rig) {
    let webhook = sb.break_writes("kube-node-lease", "leases", Defect::Hangs(10)).await;
    let leases = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
    meets_a_webhook(sb, http::Method::POST, leases, json!({"metadata": {"name": "l"}})).await;
    a_new_node_turns_ready(sb, "behind").await;
    webhook.remove(sb).await;
}

async fn writes_that_hang_leave_room_for_the_worker_s_others(Rig { sb, .. }: &Rig) {
    for namespace in ["crowded", "hung", "clear"] {
        sb.api().create_namespace(namespace).await;
    }
    let _webhook = sb.break_writes("hung", "configmaps", Defect::Hangs(30)).await;
    meets_a_webhook(
        sb,
        http::Method::POST,
        "/api/v1/namespaces/hung/configmaps",
        json!({"metadata": {"name": "c"}}),
    )
    .await;
    let order = |number, place| config_map("crowded", &format!("c{number}"), json!({"place": place}));
    sb.api().create_all((0..60).map(|number| order(number, "hung")).collect()).await;
    let worker = Running::over_maps("crowded", host(&sb.nats_url()), |map| {
        let copy = config_map(map.entries["place"].as_str().unwrap(), &map.name, Value::Null);
        Intent::create(copy).within(Duration::from_secs(60)).into()
    });
    eventually("the worker's passes to be taken", async || worker.passes() >= 16).await;

    sb.api().create(order(60, "clear")).await;
    eventually("the other write", async || sb.api().get("v1", "ConfigMap", "clear/c60").await).await;
    assert_eq!(sb.api().list("v1", "ConfigMap", "hung").await.len(), 0, "it waited for those that hang");
}

async fn a_lasting_refusal_is_one_record_with_a_count_and_a_warning(Rig { sb, simulator, .. }: &Rig) {
    let webhook = pod_behind(sb, "closed", Defect::Down).await;
    doctor_finds(sb, &["pod-simulator", "closed/p", "failed calling webhook"]).await;
    assert!(simulator.logged("closed/p").await.contains("WARN"));
    assert!(simulator.metrics().await.sum("kubebus_keys_failing", &[]) >= 1.0);
    Alerts::over(sb, &[simulator]).await.raise("KubebusKeysFailing").await;
    let records = sb.kubebus(["why", "pod/p", "-n", "closed", "-o", "json"]).output().await.success();
    let records: Vec<Value> = serde_json::from_str(&records).unwrap();
    let failed = Vec::from_iter(records.iter().filter(|record| record["refusal"]["code"] == "unavailable"));
    assert!(failed.len() == 1 && failed[0]["count"].as_u64() >= Some(4), "{records:?}");
    webhook.remove(sb).await;
    runs(sb, "closed/p").await;
}

async fn deletions_that_the_api_server_failed_do_not_trip_the_breaker(Rig { sb, .. }: &Rig) {
    sb.api().create_namespace("deleter").await;
    let maps = sb
        .api()
        .create_all((0..8).map(|n| config_map("deleter", &format!("c{n}"), Value::Null)).collect())
        .await;
    let _webhook = sb.break_writes("deleter", "configmaps", Defect::Down).await;
    meets_a_webhook(
        sb,
        http::Method::POST,
        "/api/v1/namespaces/deleter/configmaps",
        json!({"metadata": {"name": "c"}}),
    )
    .await;
    let writer = client(sb, "deleter").await;
    for map in &maps {
        let refusal = writer.send(Object::<Value>::from_json(map).unwrap().delete()).await.unwrap_err();
        assert_ne!(refusal.code, Code::Held, "{refusal}");
    }
}

async fn a_key_that_loses_every_race_is_visible_and_keeps_trying(rig: &Rig) {
    let sb = &rig.sb;
    sb.api().create_namespace("hot").await;
    sb.api().create(config_map("hot", "a", Value::Null)).await;
    let proxy = sb.nats().proxy().await;
    proxy.delay(Duration::from_millis(300));
    let worker = Running::over_maps("hot", host(&proxy.nats_url()), |map| {
        // A write that wins a race by luck changes nothing, and another follows.
        Plan::from(map.patch(json!({}))).again_in(Duration::ZERO)
    });
    let churn = async {
        for number in 0.. {
            let patch = json!({"metadata": {"annotations": {"unread": number.to_string()}}});
            sb.api().patch("v1", "ConfigMap", "hot/a", patch).await;
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    let starve = async {
        doctor_finds(sb, &["hot/a", "conflict"]).await;
        // A backoff that grew to 30 s would allow 16 attempts in the time that this waits.
        eventually("many attempts", async || rig.intents("hot", "conflict").await >= 25.0).await;
    };
    tokio::select! {
        () = churn => {}
        () = starve => {}
    }
    drop(worker);
    let _worker = Running::over_maps("hot", host(&proxy.nats_url()), mark_done);
    eventually("the write", async || is_done(sb, "hot/a").await).await;
}

async fn code_of(writer: &Writer, object: Value) -> Option<Code> {
    writer.send(Intent::create(object)).await.err().map(|refusal| refusal.code)
}

fn lease(namespace: &str, name: &str) -> Value {
    json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"namespace": namespace, "name": name}})
}

async fn a_429_in_one_namespace_delays_only_that_namespace(Rig { sb, gateway, .. }: &mut Rig) {
    let (count, calls) = tokio::sync::watch::channel(0);
    gateway.intercept(move |call| {
        count.send_modify(|count| *count += usize::from(call.contains("/throttled/configmaps")));
        call.contains("/throttled/").then(|| Gateway::too_many_requests(60))
    });
    let writer = client(sb, "tenants").await;
    for name in (0..10).map(|number| format!("t{number}")) {
        for (namespace, expected) in [("throttled", Some(Code::Busy)), ("default", None)] {
            assert_eq!(code_of(&writer, config_map(namespace, &name, Value::Null)).await, expected);
            assert_eq!(code_of(&writer, lease(namespace, &name)).await, expected);
        }
    }
    assert_eq!(*calls.borrow(), 3, "the namespace is left alone once it keeps refusing");
    gateway.heal();
}

async fn a_lone_429_delays_only_its_own_call(Rig { sb, gateway, .. }: &mut Rig) {
    let writer = client(sb, "stopping").await;
    for object in [lease("default", "lone"), config_map("default", "lone", Value::Null)] {
        let mut answer = Some(Gateway::too_many_requests(5));
        answer.as_mut().unwrap().headers_mut().insert("connection", "close".parse().unwrap());
        gateway.intercept(move |call| answer.take_if(|_| call.contains("kubebus%2Dstopping")));
        assert_eq!(code_of(&writer, object.clone()).await, Some(Code::Busy));
        assert_eq!(code_of(&writer, object).await, None);
    }
}

async fn a_long_retry_after_lets_no_lease_run_out(Rig { sb, gateway, .. }: &mut Rig) {
    let _pools = sb.start_services(["leader-pool"]).await;
    let leader = sb.kubebus(["lead", "storm"]).spawn();
    leader.logged("leading ").await;
    a_new_node_turns_ready(sb, "storm").await;

    let (count, calls) = tokio::sync::watch::channel([0, 0]);
    gateway.intercept(move |call| {
        let lease = ["/leases/storm", "/leases/kubebus-storm"].iter().position(|path| call.contains(path))?;
        count.send_modify(|count| count[lease] += 1);
        Some(Gateway::too_many_requests(60))
    });
    // To wait as asked, five tries would take four minutes.
    let tries = async || calls.borrow().map(|count: u32| count.min(5));
    eventually_eq("the tries at the node's Lease and at the pool's", [5, 5], tries).await;
    gateway.heal();
}

async fn an_event_over_the_rate_limit_is_dropped_and_delays_nothing() {
    let limits = json!({
        "apiVersion": "eventratelimit.admission.k8s.io/v1alpha1",
        "kind": "Configuration",
        "limits": [{"type": "Server", "qps": 1, "burst": 1}],
    });
    let plugins = json!([{"name": "EventRateLimit", "configuration": limits}]);
    let config = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration", "plugins": plugins});
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    let sb = crate::sandbox()
        .api_server_arg("--enable-admission-plugins=EventRateLimit")
        .api_server_arg(format!("--admission-control-config-file={}", file.path().display()))
        .start()
        .await;
    let _watcher = sb.start_services(["watcher"]).await;
    // On a busy machine the creates are slow calls, which are refused beyond three eighths of these slots.
    // With room for all 30, only the Events' 429 could get one refused.
    let writer = sb.kubebus(["writer", "--allow-worker=*", "--write-concurrency=96"]).start().await;
    sb.api().create_namespace("chatty").await;
    sb.api().create_all((0..30).map(|n| config_map("chatty", &format!("c{n}"), Value::Null)).collect()).await;

    let _worker = Running::over_maps("chatty", host(&sb.nats_url()), |map| {
        Plan::from(map.notice("Copying", "")).write(Intent::create(config_map(
            "default",
            &map.name,
            Value::Null,
        )))
    });
    let intents = async |labels: &[(&str, &str)]| writer.metrics().await.sum("kubebus_intents_total", labels);
    eventually_eq("the creates", 30.0, async || intents(&[("verb", "create"), ("outcome", "ok")]).await)
        .await;
    assert!(intents(&[("verb", "event"), ("outcome", "busy")]).await > 0.0, "the limit had no effect");
    consistently("no create is refused, nor any key retried", Duration::from_secs(3), async || {
        intents(&[("verb", "create")]).await == 30.0
    })
    .await;
}
