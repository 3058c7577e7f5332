//! Refusals, and the operator's commands.

use kubebus_sandbox::eventually;
use serde_json::{Value, json};

use super::{
    Rig,
    consumer::{checked, told},
};

pub async fn bad_input_is_refused_with_its_cause(rig: &Rig) {
    let space = rig.space("my-taken").await;
    let running = space.subscribe("").start().await;
    let token = rig.sb.write_file("token", "secret-5b1e");
    let not_headers =
        format!("my-bad cm --webhook=http://127.0.0.1:1 --webhook-headers-file={}", token.display());
    let refusals = [
        ("my-bad podz", r#"the cluster has no kind "podz""#),
        ("my-bad pods,cm", "is not one kind"),
        ("my-bad nodes -n shop", "Node is not namespaced"),
        ("my-bad cm -l a=(", "--selector"),
        ("my-bad cm --field data..v", "expected a path such as"),
        ("my-bad cm --retain 24", "write it as 15s or 10m"),
        ("my-bad cm --webhook example.com/secret-5b1e", "invalid --webhook"),
        ("my-bad cm --webhook ftp://127.0.0.1/secret-5b1e", "http:// or https://"),
        (&not_headers, "line 1 is not a header"),
        ("my-bad secrets", "Secret may not reach the bus"),
        ("my-bad cm -n my-taken --max-mib 5000", "lower --max-mib"),
        ("pod-simulator cm -n my-taken", "the name of a built-in worker"),
        ("my-taken cm -n my-taken --field data", "already running for ConfigMap in my-taken, not"),
    ];
    let refused = refusals.map(async |(line, cause)| {
        let output = rig.kubebus(&format!("subscribe {line}")).output().await;
        assert!(output.code != Some(0) && output.stderr.contains(cause), "{line}: {}", output.stderr);
        assert!(!output.stderr.contains("secret-5b1e"), "{}", output.stderr);
    });
    futures::future::join_all(refused).await;
    rig.kubebus("subscribe stranger cm -n my-taken").spawn().logged("--allow-worker stranger").await;
    assert!(
        rig.kubebus("events my-bad").output().await.stderr.contains("there is no subscription named my-bad")
    );
    space.put("a", "1").await;
    space.consumer("c").await.expect(&["created a >1"]).await;
    assert!(running.is_running());
}

pub async fn the_log_is_shown_printed_and_deleted(rig: &Rig) {
    let space = rig.space("my-shown").await;
    space.put("a", "\x1b[2J").await;
    let subscriber = space.subscribe("").start().await;
    let consumer = space.consumer("slow").await;
    let between = jiff::Timestamp::now();
    space.put("a", "2").await;
    space.put("a", "3").await;
    consumer.events(1).await;
    let shown = async || {
        let status: Value =
            serde_json::from_str(&rig.kubebus("status -o json").output().await.success()).unwrap();
        status["subscriptions"].as_array().unwrap().iter().find(|found| found["name"] == "my-shown").cloned()
    };
    let found = eventually("two unread events", async || {
        shown().await.filter(|found| found["events"] == 3 && found["consumers"][0]["behind"] == 2)
    })
    .await;
    assert_eq!([&found["replicas"], &found["consumers"][0]["name"]], [&json!(1), &json!("slow")]);
    let refused = rig.kubebus("unsubscribe my-shown").output().await;
    assert!(refused.stderr.contains("stop it first"), "{}", refused.stderr);

    subscriber.terminate().await;
    assert!(rig.findings().await.contains("my-shown has no replica"));
    let printed = async |flags: &str| {
        let lines = rig.kubebus(&format!("events my-shown{flags}")).output().await.success();
        assert!(!lines.contains('\x1b'));
        Vec::from_iter(lines.lines().map(|line| told(&checked(line.as_bytes()))))
    };
    assert_eq!(
        printed(" --since 1h -n my-shown").await,
        ["sync a >\x1b[2J", "updated a \x1b[2J>2", "updated a 2>3"]
    );
    assert_eq!(printed(&format!(" --since {between}")).await.len(), 2);
    assert!(printed(" -n other").await.is_empty() && printed(" --since 0s").await.is_empty());

    assert!(rig.kubebus("unsubscribe my-shown").output().await.success().contains("with 3 events"));
    assert_eq!(shown().await, None);
    let streams = rig.sb.nats().nodes()[0].monitor("jsz?streams=true").await.to_string();
    assert!(streams.contains("kubebus_default_history_") && !streams.contains("_my-shown"), "{streams}");
    assert!(rig.kubebus("unsubscribe writer").output().await.stderr.contains("no subscription named writer"));
}
