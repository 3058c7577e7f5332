//! `kubebus keys` and `kubebus retry`.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU32, Ordering},
};

use kubebus_runtime::{Feed, Halt, Plan, Worker};
use kubebus_sandbox::{eventually, eventually_eq};
use serde_json::{Value, json};

use super::{Map, Rig};

pub async fn those_that_panic_fail_or_wait_are_named_everywhere(rig: &Rig) {
    let inputs = [
        ("panics", json!({"input": "panic"})),
        ("fails", json!({"input": "fail"})),
        ("odd", json!({"number": "x"})),
        ("fine", json!({})),
    ];
    rig.space("broken", &["*"], &inputs).await;
    let _replicas = [(); 2].map(|()| {
        rig.worker("broken", |map| match map.data.data.input.as_str() {
            // It unwinds as a panic does, and prints nothing.
            "panic" => std::panic::resume_unwind(Box::new("no luck")),
            "fail" => Err(Halt::failed("the \x1b[2J oven is cold")),
            _ => Ok(Plan::none()),
        })
    });
    let troubles = [
        ("panics", "failing", "the worker panicked: no luck"),
        ("fails", "failing", r"the \u001b[2J oven is cold"),
        ("odd", "waiting", "data.number"),
    ];
    for (name, state, why) in troubles {
        let key = format!("broken/{name}");
        assert!(!rig.shows("keys broken", &[&key, state, why]).await.contains("broken/fine"));
        let explained = rig.shows(&format!("why cm {name} -n broken"), &[&key, state, why]).await;
        assert!(explained.starts_with("the key") && explained.matches("the key").count() == 1, "{explained}");
    }
    assert!(!rig.output("why secret/fails -n broken").await.stdout.contains("the key"), "it is another kind");
    rig.shows("status", &["broken", "64/64", "2 failing, 1 waiting"]).await;
    rig.shows("status broken", &["broken cannot go on with broken/odd", "data.number"]).await;
    // It asks every worker, and fails while one that another test has just ended still counts as running.
    let listed = eventually("every replica to answer", async || {
        Some(rig.output("keys -n broken -o json").await).filter(|output| output.code == Some(0))
    })
    .await;
    let listed: Value = serde_json::from_str(&listed.stdout).unwrap();
    let first = &listed["keys"][0];
    assert!(
        listed["total"] == 3 && first["attempts"].as_u64() > Some(0) && first["since"].is_string(),
        "{listed}"
    );

    rig.shows("doctor", &["WARNING", "broken keeps failing for", "and 1 more"]).await;
    rig.shows("doctor", &["PROBLEM", "broken keeps failing for", "and 1 more"]).await;
    rig.shows("doctor", &["PROBLEM", "broken/odd", "data.number"]).await;

    for name in ["panics", "fails", "odd"] {
        rig.sb.api().delete("v1", "ConfigMap", &format!("broken/{name}")).await;
    }
    rig.shows("keys broken", &["No key is failing"]).await;
    rig.shows("keys brokn", &["nothing named brokn", "broken"]).await;
}

/// A key that waits has no timer, and nor has one that is fine. So only the order can have run them.
pub async fn retry_runs_them_now(rig: &Rig) {
    rig.space("retried", &["*"], &[("waits", json!({"input": "wait"})), ("fine", json!({}))]).await;
    let is_mended = Arc::new(AtomicBool::new(false));
    let passes_of_fine = Arc::new(AtomicU32::new(0));
    let (mended, passes) = (is_mended.clone(), passes_of_fine.clone());
    let _worker = rig.worker("retried", move |map| {
        passes.fetch_add((map.name == "fine").into(), Ordering::Relaxed);
        if map.name == "fine" || mended.load(Ordering::Relaxed) {
            return Ok(Plan::none());
        }
        let unknown = json!({"what": "the weather", "why": "it is night", "state": "live"});
        Err(serde_json::from_value::<kubebus_runtime::Unknown>(unknown).unwrap().into())
    });
    rig.shows("keys retried", &["retried/waits", "waiting", "the weather"]).await;
    let before = passes_of_fine.load(Ordering::Relaxed);
    is_mended.store(true, Ordering::Relaxed);
    assert!(rig.output("retry retried").await.success().contains("runs 1 key now"));
    rig.shows("keys retried", &["No key is failing"]).await;
    assert!(rig.output("retry retried fine -n retried").await.success().contains("runs retried/fine now"));
    eventually_eq("one more pass", before + 1, async || passes_of_fine.load(Ordering::Relaxed)).await;
    let unknown = rig.output("retry retried fine").await;
    assert!(unknown.code == Some(1) && unknown.stderr.contains(r#"has no key "fine""#), "{}", unknown.stderr);
}

pub async fn a_hot_loop_names_its_object(rig: &Rig) {
    rig.space("looping", &["*"], &[("counter", json!({"input": "0"}))]).await;
    let _worker = rig.worker("looping", |map| {
        let next = map.data.data.input.parse::<u32>().unwrap() + 1;
        Ok(map.patch(json!({"data": {"input": next.to_string()}})).into())
    });
    rig.shows("keys looping", &["hot", "ConfigMap looping/counter"]).await;
    rig.shows("status", &["looping keeps writing for", "ConfigMap looping/counter"]).await;
    rig.shows("doctor", &["WARNING", "ConfigMap looping/counter"]).await;
    assert!(rig.shows("why cm/counter -n looping --limit 1", &["has been hot"]).await.starts_with("the key"));
}

pub async fn an_answer_is_bounded_however_many_fail(rig: &Rig) {
    let worker = Worker::new("many", "1.0");
    (0..1200).for_each(|number| worker.handle().add_key(number.to_string().into()));
    let _worker = rig.run(worker, |_| Err(Halt::failed("é".repeat(5000))));
    assert_eq!(rig.shows("keys many", &["and 1150 more"]).await.lines().count(), 52);
    let listed: Value =
        serde_json::from_str(&rig.output("keys many --limit 1000 -o json").await.success()).unwrap();
    assert!((100..=1000).contains(&listed["keys"].as_array().unwrap().len()) && listed["total"] == 1200);
}

pub async fn an_error_about_a_secret_stays_in_the_log(rig: &Rig) {
    rig.space("discreet", &["*"], &[]).await;
    let metadata = json!({"namespace": "discreet", "name": "login"});
    rig.sb.api().create(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": {"input": "hunterAA"}})).await;
    let mut worker = Worker::new("discreet", "1.0");
    let secrets = worker
        .feed::<Map>(Feed::new("v1", "Secret").namespace("discreet"))
        .keys(|secret| [secret.key()])
        .build();
    let _worker =
        rig.run(worker, move |cx| Err(Halt::failed(&cx.get(&secrets, cx.key())?.unwrap().data.data.input)));
    assert!(
        !rig.shows("keys discreet", &["discreet/login", "only its log says why"]).await.contains("hunter")
    );
    eventually("a summary", async || {
        Some(rig.output("status discreet -o json").await.stdout)
            .filter(|it| it.contains("discreet/login") && !it.contains("hunter"))
    })
    .await;
}
