//! Starting in any order, with servers missing, and with wrong settings.

use kubebus_sandbox::{Launch, eventually, eventually_eq};

use crate::harness::Suite;

pub fn register(suite: &mut Suite) {
    suite.test(wrong_settings_are_refused_with_advice);
    suite.test(services_wait_for_what_is_missing);
    suite.test(another_cluster_shares_a_bus_only_under_a_name_of_its_own);
    suite.test(up_can_run_a_nats_of_its_own_which_dies_with_it);
}

async fn fails_saying(launch: Launch, advice: &str) {
    let output = launch.output().await;
    assert!(
        output.code != Some(0) && output.stderr.contains(advice) && !output.stderr.contains("panicked"),
        "{}",
        output.stderr
    );
}

async fn wrong_settings_are_refused_with_advice() {
    let sb = crate::sandbox().without_control_plane().without_jetstream().start().await;
    let not_yaml = sb.write_file("broken-kubeconfig", "clusters: {");
    fails_saying(sb.kubebus(["lease-renewer"]), "--jetstream").await;
    fails_saying(sb.kubebus(["watcher"]).kubeconfig(&not_yaml), "cannot use the kubeconfig").await;
    fails_saying(sb.kubebus(["writer"]).kubeconfig(sb.dir().join("absent")), "cannot use the kubeconfig")
        .await;
    fails_saying(sb.kubebus(["lease-renewer", "--cluster=A.b"]), "lower-case letters").await;
    fails_saying(
        sb.kubebus(["lease-renewer", "--manage-nodes-with-label-selector=a in b"]),
        "expected key=value",
    )
    .await;
    fails_saying(sb.kubebus(["lease-renewer", "--node-lease-duration-seconds=0"]), "not in 1..").await;
    fails_saying(sb.kubebus(["lease-renewer"]).nats_url("http://user:hunter2@"), "invalid --nats-url").await;
    let own_nats = sb.kubebus(["up", "--nats-server"]).arg(sb.dir().join("absent")).without_env("NATS_URL");
    fails_saying(own_nats, "install nats-server").await;
}

async fn services_wait_for_what_is_missing() {
    let sb = crate::sandbox().start().await;
    let (proxy, kubeconfig) = sb.control_plane().proxy().await;
    proxy.cut();
    sb.nats().stop().await;
    let services =
        ["lease-renewer", "writer", "watcher"].map(|name| sb.kubebus([name]).kubeconfig(&kubeconfig).spawn());
    for service in &services {
        service.logged("check NATS_URL").await;
        assert!(service.get("/healthz").await.is_ok() && !service.is_ready().await);
    }
    sb.nats().start().await;
    for service in &services[1..] {
        service.logged("cannot reach the API server").await;
        assert!(!service.is_ready().await);
    }
    proxy.heal();
    sb.api().create_nodes("node", 1).await;
    eventually_eq("ready nodes", 1, async || sb.api().ready_nodes().await).await;
    for service in &services {
        service.ready().await;
        let log = service.log();
        assert!(
            log.matches("check NATS_URL").count() == 1
                && log.matches("cannot reach the API server").count() <= 1,
            "{log}"
        );
    }
    for service in services {
        assert!(service.terminate().await.success());
    }
}

async fn another_cluster_shares_a_bus_only_under_a_name_of_its_own() {
    let (sb, other) = tokio::join!(crate::sandbox().start(), crate::sandbox().start());
    let services = sb.start_services(["lease-renewer", "writer", "watcher"]).await;
    sb.api().create_nodes("node", 1).await;
    eventually_eq("ready nodes", 1, async || sb.api().ready_nodes().await).await;

    for name in ["watcher", "writer"] {
        fails_saying(other.kubebus([name]).nats_url(sb.nats_url()), "belongs to another Kubernetes cluster")
            .await;
    }
    // Under a name of its own, the other cluster shares the NATS and sees only its own nodes.
    let up = other
        .kubebus(["up", "--only=lease-renewer", "--cluster=other"])
        .nats_url(sb.nats_url())
        .start()
        .await;
    other.api().create_nodes("elsewhere", 2).await;
    eventually_eq("ready nodes", 2, async || other.api().ready_nodes().await).await;
    let leases = async |sb: &kubebus_sandbox::Sandbox| {
        sb.api().list("coordination.k8s.io/v1", "Lease", "kube-node-lease").await.len()
    };
    assert_eq!((leases(&sb).await, leases(&other).await), (1, 2));
    up.terminate().await;
    for service in services {
        assert!(service.terminate().await.success());
    }
}

async fn up_can_run_a_nats_of_its_own_which_dies_with_it() {
    let sb = crate::sandbox().start().await;
    let nats_server =
        sb.tool_dirs().iter().map(|dir| dir.join("nats-server")).find(|path| path.exists()).unwrap();
    let up = sb.kubebus(["up", "--nats-server"]).arg(nats_server).without_env("NATS_URL").start().await;
    sb.api().create_nodes("node", 1).await;
    eventually_eq("ready nodes", 1, async || sb.api().ready_nodes().await).await;
    let address = up.log().split("NATS_URL=nats://").nth(1).unwrap().lines().next().unwrap().to_owned();
    up.kill();
    eventually("its NATS to die with it", async || tokio::net::TcpStream::connect(&address).await.is_err())
        .await;
}
