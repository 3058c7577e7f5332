//! Replicas and servers that are up, and useless.

use std::time::Duration;

use futures::future::{join_all, try_join_all};
use kubebus_runtime::{Code, Intent, Target};
use kubebus_sandbox::{Proxy, Service, eventually, eventually_eq};

use super::{Alerts, a_new_node_turns_ready, client, doctor_finds};
use crate::harness::Suite;

pub fn register(suite: &mut Suite) {
    suite.test(a_writer_that_cannot_reach_the_api_server_leaves_the_work_to_another);
    suite.test(clients_leave_a_nats_server_that_is_cut_from_its_peers);
    suite.test(a_worker_replica_that_cannot_read_its_feed_gives_up_its_shards);
}

async fn a_writer_that_cannot_reach_the_api_server_leaves_the_work_to_another() {
    let sb = crate::sandbox().start().await;
    let (proxy, kubeconfig) = sb.control_plane().proxy().await;
    let blind = sb.kubebus(["writer"]).kubeconfig(kubeconfig).start().await;
    let [sound, _watcher] = sb.start_services(["writer", "watcher"]).await;
    let writer = client(&sb, "lease-renewer").await;
    let get = |seconds| {
        Intent::get(Target::new("v1", "Namespace", "", "default")).within(Duration::from_secs(seconds))
    };
    let thirty_are_answered = async || {
        eventually("thirty intents to be done together", async || {
            try_join_all((0..30).map(|_| writer.send(get(2)))).await
        })
        .await;
    };
    thirty_are_answered().await;

    proxy.stall();
    let caught = join_all((0..30).map(|_| writer.send(get(60)))).await;
    let codes = Vec::from_iter(caught.into_iter().filter_map(|outcome| Some(outcome.err()?.code)));
    assert!(codes.contains(&Code::Unavailable) && !codes.contains(&Code::Timeout), "{codes:?}");
    thirty_are_answered().await;
    let findings = doctor_finds(&sb, &["writer replica", "given up its work", "API server"]).await;
    assert!(
        findings.iter().all(|finding| finding["area"] != "rbac" || finding["level"] == "ok"),
        "{findings:?}"
    );
    assert!(!blind.is_ready().await && blind.get("/healthz").await.is_ok());
    assert_eq!(blind.metrics().await.sum("kubebus_replica_impaired", &[]), 1.0);
    Alerts::over(&sb, &[&blind]).await.raise("KubebusReplicaImpaired").await;

    // With nobody better left it serves again, so that workers learn the real cause.
    sound.terminate().await;
    eventually("an answer from the last writer", async || {
        writer.send(get(1)).await.is_err_and(|refusal| refusal.code == Code::Timeout)
    })
    .await;
    // The connections that it has open stay dead, as behind a firewall that forgot them.
    proxy.abandon();
    proxy.heal();
    thirty_are_answered().await;
    blind.ready().await;
}

async fn clients_leave_a_nats_server_that_is_cut_from_its_peers() {
    let sb =
        crate::sandbox().nats_nodes(3).proxied_routes().nats_config("ping_interval: \"2s\"").start().await;
    let nodes = sb.nats().nodes();
    let links = join_all(nodes.iter().map(|node| Proxy::start(node.address()))).await;
    let urls = Vec::from_iter(links.iter().map(Proxy::nats_url)).join(",");
    // So that every service connects to the first server.
    links[1..].iter().for_each(Proxy::cut);
    let services = ["watcher", "writer", "writer", "lease-renewer"]
        .map(|name| sb.kubebus([name]).nats_url(&urls).spawn());
    let publish = ["manifests", "publish", "--node=before", "--dir"];
    let manifest = sb.write_file("empty.yaml", "");
    let publisher = sb.kubebus(publish).arg(manifest).nats_url(&urls).spawn();
    join_all(services.iter().chain([&publisher]).map(Service::ready)).await;
    links.iter().for_each(Proxy::heal);
    a_new_node_turns_ready(&sb, "before").await;
    let alerts = Alerts::over(&sb, &services.each_ref()).await;

    sb.nats().routes(0, &[1, 2]).into_iter().for_each(Proxy::stall);
    a_new_node_turns_ready(&sb, "during").await;
    eventually_eq("the clients of the server that is cut off", 0, async || {
        nodes[0].monitor("connz").await["total"].clone()
    })
    .await;
    alerts.raise("KubebusNatsServerCutOff").await;
    let chart = include_str!("../../../deploy/templates/nats.yaml");
    let probe =
        chart.lines().find(|line| line.contains("readinessProbe")).unwrap().split('"').nth(1).unwrap();
    eventually_eq("the chart's readiness probe", [false, true, true], async || {
        join_all(nodes.iter().map(|node| node.passes(probe))).await
    })
    .await;
    let doctor = sb.kubebus(["doctor"]).nats_url(nodes[0].url()).output().await;
    assert!(doctor.stdout.contains("nats-0") && doctor.stdout.contains("cut off"), "{}", doctor.stdout);
}

async fn a_worker_replica_that_cannot_read_its_feed_gives_up_its_shards() {
    let users = |denied: &str| {
        let lame =
            format!(r#"{{user: lame, password: lame, permissions: {{publish: {{deny: ["{denied}"]}}}}}}"#);
        format!("authorization {{ users: [{{user: any, password: any}}, {lame}] }}\nno_auth_user: any")
    };
    let sb = crate::sandbox().nats_config(&users("nothing")).start().await;
    let [_watcher, _writer, sound] = sb.start_services(["watcher", "writer", "lease-renewer"]).await;
    let proxy = sb.nats().proxy().await;
    let lame =
        sb.kubebus(["lease-renewer"]).nats_url(format!("nats://lame:lame@{}", proxy.address())).start().await;
    let shards = async || sound.metrics().await.sum("kubebus_shards", &[]);
    eventually_eq("the other replica's shards", 32.0, shards).await;

    sb.nats().reload(&users("$JS.API.CONSUMER.CREATE.kubebus_default_feed_Node.>"));
    sb.nats().nodes()[0].process().logged("Reloaded server configuration").await;
    proxy.cut();
    proxy.heal();
    doctor_finds(&sb, &["lease-renewer replica", "given up its work", "Node"]).await;
    eventually_eq("the other replica's shards", 64.0, shards).await;
    assert!(!lame.is_ready().await);
    a_new_node_turns_ready(&sb, "during").await;

    sb.nats().reload(&users("nothing"));
    eventually_eq("the other replica's shards", 32.0, shards).await;
    lame.ready().await;
}
