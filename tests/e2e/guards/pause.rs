//! `kubebus pause` and `kubebus resume`.

use kubebus_bus::Tail;
use kubebus_protocol::{audit::Record, codec};
use kubebus_runtime::{Code, Intent, Target, Writer};
use kubebus_sandbox::eventually;

use super::{Rig, config_map, connect, verdict};
use crate::harness::Suite;

pub fn register(suite: &mut Suite) {
    suite.test(a_pause_is_obeyed_by_every_replica_and_survives_a_wipe);
}

/// Sends one write until each replica has refused it once more.
async fn assert_paused(rig: &Rig, worker: &Writer) {
    let before = rig.intents("w", "held").await;
    let refused_by_both = async || {
        let refusal = verdict(worker, Intent::create(config_map("default", "a"))).await.unwrap_err();
        assert_eq!(refusal.code, Code::Held);
        assert!(refusal.message.contains("bad release") && refusal.message.contains("kubebus resume w"));
        rig.intents("w", "held").await.iter().zip(before).all(|(now, before)| *now > before)
    };
    eventually("both replicas refuse", refused_by_both).await;
}

async fn a_pause_is_obeyed_by_every_replica_and_survives_a_wipe() {
    let mut rig = Rig::start(&[]).await;
    let worker = rig.client("w").await;
    let other = rig.client("other").await;
    assert_eq!(rig.run(&["resume", "w"]).await, "w was not paused or held\n");

    let paused = rig.sb.kubebus(["pause", "w", "--reason", "bad release"]).output().await;
    assert!(paused.stderr.contains("check the spelling"), "w has sent nothing and is no member");
    assert!(paused.success().starts_with("w is paused"));
    for _ in 0..5 {
        assert_paused(&rig, &worker).await;
    }
    assert!(rig.run(&["pause", "w"]).await.starts_with("w was already paused"));
    verdict(&worker, Intent::get(Target::new("v1", "Namespace", "", "default"))).await.unwrap();
    verdict(&other, Intent::create(config_map("default", "b"))).await.unwrap();

    let bus = connect(&rig.sb, "operator").await;
    let subject = bus.subjects().audit(&Target::of(&config_map("default", "a")));
    let mut records = Tail::open(&bus, &bus.subjects().audit_stream(), &[subject]).await.unwrap();
    let mut counts = Vec::new();
    while let Some(delivery) = records.next().await.unwrap() {
        counts.push(codec::decode::<Record>(&delivery.payload).unwrap().count.unwrap_or(1));
    }
    counts.sort_unstable();
    let per_replica = |same: &[u64]| same.len() <= 2 && [1, 4, 16, 64].contains(&same[0]);
    assert!(
        counts.first() == Some(&1) && counts.chunk_by(u64::eq).all(per_replica),
        "each replica records the 1st refusal, the 4th and the 16th, not {counts:?}"
    );

    rig.sb.nats().wipe().await;
    assert_paused(&rig, &worker).await;

    // Now nothing but Kubernetes remembers it.
    rig.writers.iter().for_each(|writer| writer.kill());
    rig.sb.nats().wipe().await;
    let refused = rig.sb.kubebus(["resume", "w"]).output().await;
    assert!(refused.code == Some(1) && refused.stderr.contains("no writer is running"), "{}", refused.stderr);
    rig.writers.iter_mut().for_each(|writer| writer.restart());
    let first = verdict(&worker, Intent::create(config_map("default", "a"))).await;
    assert_eq!(first.unwrap_err().code, Code::Held);
    tokio::join!(rig.writers[0].ready(), rig.writers[1].ready());
    assert_paused(&rig, &worker).await;
    let line = eventually("the pause is reported", async || rig.lines_about("w").pop()).await;
    assert!(line.starts_with("w is paused since ") && line.contains("bad release"), "{line}");

    assert_eq!(rig.run(&["resume", "w"]).await, "w is resumed\n");
    for n in 0..10 {
        verdict(&worker, Intent::create(config_map("default", &format!("c{n}")))).await.unwrap();
    }

    // A writer that may not store holds says so, and does not pretend.
    for writer in &rig.writers {
        writer.terminate().await;
    }
    let sb = &rig.sb;
    sb.kubectl(["create", "clusterrole", "narrow", "--verb=get", "--resource=namespaces"]).await.success();
    sb.kubectl(["create", "clusterrolebinding", "narrow", "--clusterrole=narrow", "--user=narrow"])
        .await
        .success();
    let kubeconfig = sb.control_plane().user_kubeconfig("narrow", None);
    let _narrow = sb.kubebus(["writer"]).kubeconfig(kubeconfig).start().await;
    let refused = sb.kubebus(["pause", "w"]).output().await;
    assert!(refused.code == Some(1) && refused.stderr.contains("--holds-namespace"), "{}", refused.stderr);
    eventually("the problem is reported", async || {
        rig.report().problem.contains("kube-system/kubebus-holds")
    })
    .await;
}
