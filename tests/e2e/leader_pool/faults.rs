//! Faults between leader-pool and the API server. Each scenario has its own services, under its own
//! `--cluster`, which is also the name of its pool.

use kubebus_sandbox::Proxy;

use super::*;

fn start(sb: &Sandbox, cluster: &str, service: &str) -> Launch {
    sb.kubebus([service, "--cluster", cluster]).name(format!("{service} {cluster}"))
}

fn candidate(sb: &Sandbox, cluster: &str, timeout: &str) -> Service {
    lead(sb, &[cluster, "--cluster", cluster, timeout]).spawn()
}

/// The writer reaches the API server through the proxy. leader-pool comes first.
async fn proxied(sb: &Sandbox, cluster: &str) -> (Proxy, [Service; 3]) {
    let (proxy, kubeconfig) = sb.control_plane().proxy().await;
    let writer = start(sb, cluster, "writer").kubeconfig(kubeconfig).start().await;
    let watcher = start(sb, cluster, "watcher").start().await;
    let leader_pool = start(sb, cluster, "leader-pool").start().await;
    // Until then it polls the Lease, and a stall would catch a get instead of a renewal.
    leader_pool.logged("is live").await;
    (proxy, [leader_pool, watcher, writer])
}

async fn assert_unchanged(sb: &Sandbox, name: &str, leader: &Service) {
    assert_eq!(holder(sb, name).await, leads(leader, 0).await.1);
    assert_eq!(lease(sb, name, "/spec/leaseTransitions").await, 0);
    assert!(!leader.log().contains("standing again"));
}

pub async fn one_stalled_renewal_is_retried_in_time(sb: &Sandbox) {
    let (proxy, [leader_pool, _watcher, _writer]) = proxied(sb, "stall").await;
    let leader = candidate(sb, "stall", "--timeout=20s");
    leads(&leader, 0).await;
    proxy.stall();
    leader_pool.logged("cannot renew the Lease kube-system/kubebus-stall: timeout").await;
    proxy.heal();
    // The first may be the stalled one, and the other three outlast what was granted before it.
    for _ in 0..4 {
        renewed(sb, "kubebus-stall").await;
    }
    assert_unchanged(sb, "kubebus-stall", &leader).await;
}

/// As after the death of the NATS server that delivered them.
pub async fn a_leader_outlasts_the_loss_of_every_tail_of_the_bucket(sb: &Sandbox) {
    const STREAM: &str = "KV_kubebus_tails_leader-pool";
    let _services = proxied(sb, "tails").await;
    let leader = candidate(sb, "tails", "--timeout=10s");
    leads(&leader, 0).await;
    let bus = connect(sb, "operator").await;
    let pause_all = async || {
        let names: Value = bus.api(&format!("CONSUMER.NAMES.{STREAM}"), "").await.unwrap();
        let mut paused = 0;
        for name in names["consumers"].as_array().unwrap().iter().filter_map(Value::as_str) {
            let pause = json!({"pause_until": "2200-01-01T00:00:00Z"}).to_string();
            let answer = bus.api::<Value>(&format!("CONSUMER.PAUSE.{STREAM}.{name}"), pause).await;
            paused += usize::from(answer.is_ok_and(|answer| answer["paused"] == true));
        }
        paused
    };
    assert!(pause_all().await >= 3);
    for _ in 0..7 {
        let before = lease(sb, "kubebus-tails", "/spec/renewTime").await;
        // A reader leaves a paused consumer for a new one, so that one is paused too.
        eventually("a renewal", async || {
            pause_all().await;
            lease(sb, "kubebus-tails", "/spec/renewTime").await != before
        })
        .await;
    }
    assert_unchanged(sb, "kubebus-tails", &leader).await;
}

pub async fn a_shutdown_during_a_renewal_hands_over_at_once(sb: &Sandbox) {
    let (proxy, [leader_pool, _watcher, _writer]) = proxied(sb, "flight").await;
    let leader = candidate(sb, "flight", NEVER);
    let (term, _) = leads(&leader, 0).await;
    let standby = candidate(sb, "flight", NEVER);
    standby.logged("standing by").await;
    proxy.stall_replies();
    // The renewal that hangs has landed, so the version that leader-pool was last told is stale.
    leader_pool.logged("cannot renew the Lease").await;
    assert!(leader.terminate().await.success());
    proxy.heal();
    assert!(leads(&standby, 0).await.0 > term);
}

pub async fn another_replica_renews_for_a_killed_one_even_without_a_feed(sb: &Sandbox) {
    let _writer = start(sb, "replicas", "writer").start().await;
    let watcher = start(sb, "replicas", "watcher").start().await;
    // It is never revoked here, so nothing can depend on that.
    let first = start(sb, "replicas", "leader-pool").arg("--member-timeout=5m").start().await;
    let leader = candidate(sb, "replicas", "--timeout=10s");
    leads(&leader, 0).await;
    let second = start(sb, "replicas", "leader-pool").start().await;
    let standby = candidate(sb, "replicas", NEVER);
    standby.logged("standing by").await;
    watcher.kill();
    first.kill();
    eventually("renewals for longer than the timeout", async || {
        let done = [("action", "renew"), ("outcome", "done")];
        second.metrics().await.sum("kubebus_pool_lease_calls_total", &done) >= 7.0
    })
    .await;
    assert_unchanged(sb, "kubebus-replicas", &leader).await;
    assert!(!has_led(&standby));
}
