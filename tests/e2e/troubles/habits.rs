//! What someone who knows kubectl expects of `status`, `tail`, `why` and `doctor`.

use kubebus_protocol::Request;
use kubebus_runtime::Intent;
use serde_json::{Value, json};

use super::{Rig, annotate};
use crate::foundation::config_map;

pub async fn a_missing_right_is_a_problem_for_any_worker(rig: &Rig) {
    rig.space("outsider", &["get"], &[("a", json!({}))]).await;
    let _built_in = rig.sb.kubebus(["lease-renewer", "--member-timeout=6s"]).spawn();
    let _outsider = rig.worker("outsider", |map| Ok(map.patch(json!({"data": {"input": "x"}})).into()));
    rig.shows("doctor", &["PROBLEM", "rbac", "lease-renewer may not"]).await;
    rig.shows("doctor", &["PROBLEM", "rbac", "outsider", r#"cannot patch resource "configmaps""#]).await;
}

pub async fn why_tells_a_misspelt_name_from_an_untouched_object(rig: &Rig) {
    rig.space("spelt", &["*"], &[("settings", json!({})), ("gone", json!({}))]).await;
    rig.shows("why cm/setings -n spelt", &["no writes by kubebus"]).await;
    let tail = rig.sb.kubebus(["tail", "cm", "-n", "spelt"]).spawn();
    tail.logged("following").await;
    rig.sb.api().delete("v1", "ConfigMap", "spelt/gone").await;
    rig.shows("why cm/setings -n spelt", &["there is no cm/setings in spelt"]).await;
    rig.shows("why cm/gone -n spelt", &["there is no cm/gone in spelt"]).await;
    rig.shows("why cm/settings -n spelt", &["no writes by kubebus to cm/settings"]).await;
    // The feed is of one namespace, and tells nothing about the others.
    rig.shows("why cm/setings", &["no writes by kubebus"]).await;
}

pub async fn kubectls_spellings_are_taken(rig: &Rig) {
    rig.space("habits", &["*"], &[]).await;
    rig.sb.api().create_namespace("habits-too").await;
    let [kinds, named] = ["tail cm,sa -n habits -o yaml", "tail cm twin other -n habits"]
        .map(|line| rig.sb.kubebus(line.split(' ')).spawn());
    for (tail, kind) in [(&kinds, "ConfigMap"), (&kinds, "ServiceAccount"), (&named, "ConfigMap")] {
        tail.logged(&format!("following {kind}")).await;
    }
    let writer = rig.client("habits").await;
    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"namespace": "habits", "name": "robot"}});
    let map = |namespace, name| config_map(namespace, name, json!({}));
    for object in [account, map("habits", "third"), map("habits", "twin"), map("habits-too", "twin")] {
        writer.send(Intent::create(object)).await.unwrap();
    }
    kinds.logged("  name: robot").await;
    kinds.logged("  name: twin").await;
    named.logged("created ConfigMap habits/twin").await;
    assert!(!named.log().contains("third"));

    assert!(
        rig.shows("why cm twin -A --since 1h", &["ConfigMap habits-too/twin"])
            .await
            .contains("ConfigMap habits/twin")
    );
    rig.shows("why cm/twin -n habits --since 0s", &["no writes by kubebus", "since"]).await;
    let yaml = async |line: &str| {
        serde_saphyr::from_str::<Value>(&rig.output(&format!("{line} -o yaml")).await.stdout).unwrap()
    };
    assert_eq!(yaml("why cm/twin -n habits").await[0]["verb"], "create");
    assert_eq!(yaml("doctor").await[0]["area"], "nats");
    assert_eq!(yaml("keys writer").await["total"], 0);
    assert_eq!(yaml("audit sa -n habits").await["target"]["name"], "robot");
    let status = yaml("status writer").await;
    assert_eq!(
        (status["services"].as_array().unwrap().len(), &status["services"][0]["name"]),
        (1, &json!("writer"))
    );
    rig.shows("status writer", &["REPLICA ", "STATE"]).await;
    rig.shows("status writr", &["nothing named writr"]).await;
}

pub async fn a_long_value_is_shown_where_it_differs(rig: &Rig) {
    let message = |end: &str| format!("{}{end}", "all is well; ".repeat(300));
    rig.space("wordy", &["*"], &[("a", json!({}))]).await;
    let stored = rig
        .sb
        .api()
        .patch(
            "v1",
            "ConfigMap",
            "wordy/a",
            json!({"metadata": {"annotations": {"note": message("3 ready")}}}),
        )
        .await;
    let writer = rig.client("wordy").await;
    let mut shadowed = Request::from(annotate(&stored, &message("2 ready")).returning());
    shadowed.shadow = true;
    let shown = writer.send(shadowed).await.unwrap().diff.unwrap().fields[0].to_string();
    assert!(shown.contains(r#"3 ready" -> "#) && shown.ends_with(r#"2 ready""#), "{shown}");
    writer.send(annotate(&stored, &message("1 ready"))).await.unwrap();
    rig.shows("why cm/a -n wordy", &["3 ready", "1 ready"]).await;
}
