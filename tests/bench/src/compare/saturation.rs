//! Lease renewals when far more are due than the machine can make.

use std::time::Duration;

use kubebus_sandbox::{Sandbox, Service, eventually_eq};
use tokio::time::{Instant, sleep};

use super::figure::{Figure, Samples, Target};
use super::stage::{RUST, Setup, cpu, loaded, passed, pipeline, renewals, total};

/// With Leases of 1 s, these want 8,000 renewals a second.
const NODES: usize = 2000;
const CONCURRENCY: &str = "48";
const WARM_UP: Duration = Duration::from_secs(2);
const WINDOW: Duration = Duration::from_secs(10);

pub async fn run(setup: &Setup) -> Vec<Figure> {
    let sandbox = setup.sandbox.clone().start().await;
    sandbox.api().create_nodes("node", NODES).await;
    let (mut rates, mut costs) = <([Samples; 2], [Samples; 2])>::default();
    for who in [0, 1].repeat(setup.runs) {
        let services = if who == 0 { renewer(&sandbox).await } else { bare(&sandbox).await };
        sleep(WARM_UP).await;
        let used = || total(cpu, &services, (who == 0).then_some(&sandbox));
        let before = (renewals(sandbox.api()).await, Instant::now(), used());
        sleep(WINDOW).await;
        let count = renewals(sandbox.api()).await - before.0;
        assert!(services.iter().all(|service| service.is_running()), "a contender ended");
        rates[who].push(count / before.1.elapsed().as_secs_f64());
        costs[who].push((used() - before.2) * 1e6 / count);
    }
    vec![
        Figure::new("Lease renewals at saturation, a second", &rates[0])
            .beside("a bare client", &rates[1])
            .target(Target::AtLeast(0.85)),
        Figure::new("Own CPU for each of them, µs", &costs[0])
            .beside("a bare client", &costs[1])
            .target(Target::AtMost(2.5)),
    ]
}

async fn renewer(sandbox: &Sandbox) -> Vec<Service> {
    let mut services = pipeline(sandbox).await;
    let flags = ["lease-renewer", "--node-lease-duration-seconds=1", "--node-lease-parallelism", CONCURRENCY];
    let worker = sandbox.kubebus(flags).spawn();
    passed(&worker, 2 * NODES).await;
    eventually_eq("Ready nodes", NODES, async || sandbox.api().ready_nodes().await).await;
    services.push(worker);
    services
}

/// It renews the Leases that lease-renewer made.
async fn bare(sandbox: &Sandbox) -> Vec<Service> {
    // The last calls of its predecessor may still land.
    sleep(WARM_UP / 4).await;
    let client = sandbox.command(&*RUST, ["bare-leases", CONCURRENCY]).spawn();
    loaded(&client).await;
    vec![client]
}
