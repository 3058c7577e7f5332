//! `kubebus audit`.

use kubebus_runtime::Intent;
use kubebus_sandbox::eventually_eq;
use serde_json::{Value, json};

use super::{Rig, annotate, object};
use crate::foundation::config_map;

async fn records(rig: &Rig, flags: &str) -> Vec<Value> {
    let lines = rig.output(&format!("audit {flags} -o json")).await.success();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

async fn apply_again(rig: &Rig, flags: &str) {
    let manifests = rig.output(&format!("audit --manifests {flags}")).await.success();
    let file = rig.sb.write_file("deleted.yaml", &manifests);
    rig.sb.kubectl(["apply", "-f", file.to_str().unwrap()]).await.success();
}

pub async fn what_a_runaway_worker_deleted_is_listed_and_can_be_applied_again(rig: &Rig) {
    let names = Vec::from_iter((0..210).map(|number| format!("c{number}")));
    rig.space(
        "runaway",
        &["*"],
        &Vec::from_iter(names.iter().map(|name| (name.as_str(), json!({"input": name})))),
    )
    .await;
    let data = async || {
        Vec::from_iter(
            rig.sb.api().list("v1", "ConfigMap", "runaway").await.iter().map(|map| map["data"].clone()),
        )
    };
    let before = data().await;
    let _worker = rig.worker("runaway", |map| Ok(map.delete().because("it looks unused").into()));
    let report = rig.shows("doctor", &["PROBLEM", "runaway is held by the breaker"]).await;
    assert!(report.contains("kubebus audit --worker runaway --verb delete"), "{report}");
    assert_eq!(rig.output("doctor").await.code, Some(1));
    rig.shows("keys runaway", &["waiting", "held"]).await;

    let done = async || {
        records(rig, "--worker runaway --verb delete")
            .await
            .iter()
            .filter(|it| it["refusal"].is_null())
            .count()
    };
    eventually_eq("every deletion to be recorded", 200, done).await;
    rig.shows(
        "audit cm -n runaway --since 1h",
        &["Z delete of ConfigMap runaway/c", "by runaway 1.0: it looks unused"],
    )
    .await;
    apply_again(rig, "--worker runaway").await;
    assert_eq!(data().await, before);
}

pub async fn odd_values_and_generated_fields_survive_being_applied_again(rig: &Rig) {
    rig.space("restored", &["*"], &[]).await;
    let api = rig.sb.api();
    let plain = [
        "no",
        "y",
        "on",
        "010",
        "0o7",
        "0x1F",
        "1_000",
        "1e3",
        "1:20",
        ".inf",
        "~",
        "null",
        "",
        " a ",
        "2030-01-01",
        "a: b #c",
        "=",
        "<<",
        "- x",
        "a\n b\n\n",
        "\n a",
        "é",
    ];
    let odd = |values: &[&str]| {
        Value::from_iter(
            values
                .iter()
                .enumerate()
                .map(|(index, value)| (format!("{index}"), *value))
                .chain([("y".into(), "y")]),
        )
    };
    let template = json!({"spec": {"restartPolicy": "Never", "containers": [{"name": "c", "image": "i"}]}});
    let metadata = json!({"namespace": "restored", "name": "job"});
    let originals = api
        .create_all(vec![
            config_map("restored", "plain", odd(&plain)),
            config_map("restored", "active", odd(&["a\tb\r\n", "\x1b[2J\u{202e}\u{85}"])),
            json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"template": template}}),
            json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 80}]}}),
        ])
        .await;
    let writer = rig.client("restored").await;
    for original in &originals {
        let mut delete = object(original).delete();
        delete.body = json!({"propagationPolicy": "Background"});
        writer.send(delete).await.unwrap();
    }
    eventually_eq("the records", 4, async || records(rig, "-n restored").await.len()).await;
    apply_again(rig, "-n restored").await;
    for original in &originals {
        let [version, kind, name] = ["/apiVersion", "/kind", "/metadata/name"]
            .map(|at| original.pointer(at).unwrap().as_str().unwrap());
        let restored = api.get(version, kind, &format!("restored/{name}")).await.unwrap();
        for field in ["/data", "/spec/ports", "/spec/template/spec"] {
            assert_eq!(restored.pointer(field), original.pointer(field), "{kind} {name}");
        }
    }
}

pub async fn nothing_is_kept_that_the_worker_may_not_read_nor_a_secrets_values(rig: &Rig) {
    let api = rig.sb.api();
    rig.space("blind", &["delete"], &[("hidden", json!({"input": "marker"}))]).await;
    // The object is in a feed, where the writer can find it without asking the API server.
    let tail = rig.sb.kubebus(["tail", "cm", "-n", "blind"]).spawn();
    tail.logged("following").await;
    let blind = rig.client("blind").await;
    let hidden = api.get("v1", "ConfigMap", "blind/hidden").await.unwrap();
    blind.send(annotate(&hidden, "so that the writer looks for feeds")).await.unwrap_err();
    blind.send(object(&hidden).delete()).await.unwrap();

    rig.space("sighted", &["*"], &[]).await;
    let metadata = json!({"namespace": "blind", "name": "login", "annotations": {"copy": "marker"}});
    let secret = api.create(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": {"password": "markerAA"}})).await;
    rig.client("sighted").await.send(object(&secret).delete()).await.unwrap();

    eventually_eq("the records", 2, async || records(rig, "-n blind --verb delete").await.len()).await;
    let all = Value::from(records(rig, "-n blind --verb delete").await);
    assert!(
        all[1]["last_state"]["data"]["password"] == "(hidden)" && !all.to_string().contains("marker"),
        "{all}"
    );
    let printed = rig.output("audit -n blind --manifests").await;
    assert_eq!((printed.code, printed.stdout.as_str()), (Some(1), ""));
    assert!(printed.stderr.contains("ConfigMap blind/hidden, Secret blind/login"), "{}", printed.stderr);
}

pub async fn records_are_filtered_and_followed(rig: &Rig) {
    rig.space("filtered", &["*"], &[]).await;
    let follower = rig.sb.kubebus("audit -f -n filtered --verb patch".split(' ')).spawn();
    let writer = rig.client("filtered").await;
    let create = async |name| {
        writer
            .send(Intent::create(config_map("filtered", name, json!({}))).returning())
            .await
            .unwrap()
            .object
            .unwrap()
    };
    let first = create("a").await;
    eventually_eq("the record", 1, async || records(rig, "-n filtered").await.len()).await;
    let between = jiff::Timestamp::now();
    create("b").await;
    writer.send(annotate(&first, "1").because("\x1b[2J")).await.unwrap();
    writer.send(annotate(&first, "2")).await.unwrap_err();
    follower.logged("refused patch of ConfigMap filtered/a").await;
    follower.logged(r"by filtered 1.0: \u001b[2J").await;
    assert!(!follower.log().contains("create"));

    for (flags, count) in [
        ("--worker filtered", 4),
        ("cm,deploy,configmaps -n filtered", 4),
        ("configmap b -n filtered", 1),
        ("cm/a --worker filtered -n other -A", 3),
        ("-n filtered --verb create,delete", 2),
        ("-n filtered --refused", 1),
        (&format!("-n filtered --since {between}"), 3),
        ("pods -n filtered", 0),
    ] {
        eventually_eq(flags, count, async || records(rig, flags).await.len()).await;
    }
    rig.shows("audit gizmos", &[r#"no kind "gizmos""#]).await;
    rig.shows("audit --verb remove", &["expected create"]).await;
    rig.shows("audit --worker filterd -n filtered", &["no record matches; there are some of filtered"]).await;
}
