//! Simulated nodes while a writer or a NATS server is up, and useless.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::join_all;
use kubebus_sandbox::{Builder, NatsNode, Proxy, Service, eventually_eq};
use tokio::time::{Instant, sleep};

use crate::nodes::{follow, record::Record};

const OLDEST_LEASE: Duration = Duration::from_secs(25);
/// Time for every Lease to be renewed once more.
const AFTERMATH: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Args {
    /// How many nodes.
    #[arg(long, default_value_t = 1000)]
    nodes: usize,
    /// How long each fault lasts.
    #[arg(long, default_value = "40s", value_parser = humantime::parse_duration)]
    duration: Duration,
}

pub async fn run(sandbox: Builder, Args { nodes, duration }: Args) -> bool {
    let sandbox = sandbox.nats_nodes(3).proxied_routes().nats_config("ping_interval: \"2s\"").start().await;
    let servers = sandbox.nats().nodes();
    let (to_api, kubeconfig) = sandbox.control_plane().proxy().await;
    // Every service begins on the first server, which is the worst case. Later they are wherever they moved to.
    let links = join_all(servers.iter().map(|server| Proxy::start(server.address()))).await;
    links[1..].iter().for_each(Proxy::cut);
    let urls = Vec::from_iter(links.iter().map(Proxy::nats_url)).join(",");
    let launch = |name| sandbox.kubebus([name]).nats_url(&urls);
    let mut services = Vec::from(
        ["watcher", "watcher", "writer", "lease-renewer", "lease-renewer"].map(|name| launch(name).spawn()),
    );
    services.push(launch("writer").kubeconfig(kubeconfig).spawn());
    join_all(services.iter().map(Service::ready)).await;
    links.iter().for_each(Proxy::heal);
    let api = sandbox.api();
    api.create_nodes("node", nodes).await;
    eventually_eq("the nodes that are Ready", nodes, async || api.ready_nodes().await).await;

    let faults = [("a writer cannot reach the API server".to_owned(), vec![&to_api], None)]
        .into_iter()
        .chain(servers.iter().enumerate().map(|(index, server)| {
            (format!("{} is cut off", server.name()), sandbox.nats().routes(index, &[0, 1, 2]), Some(server))
        }));
    let mut passed = true;
    for (what, proxies, server) in faults {
        let record = Arc::new(Mutex::new(Record::default()));
        let watch = follow(api, "coordination.k8s.io/v1", "Lease", &record, |record, event| {
            record.lease(event, Instant::now())
        })
        .await;
        eventually_eq("the Leases seen", true, async || record.lock().unwrap().ready_and_leased().1 >= nodes)
            .await;
        let clients = clients(server).await;
        proxies.iter().for_each(|proxy| proxy.stall());
        sleep(duration).await;
        proxies.iter().for_each(|proxy| proxy.heal());
        sleep(AFTERMATH).await;
        assert!(!watch.is_finished(), "the API server ended the watch, so events are missing");
        watch.abort();
        let (gap, _) = record.lock().unwrap().longest_gap(Instant::now());
        println!("{what}{clients}: the oldest Lease was {gap:.1?}");
        passed &= gap <= OLDEST_LEASE;
    }
    if !passed {
        sandbox.print_log_tails();
    }
    passed
}

async fn clients(server: Option<&NatsNode>) -> String {
    let Some(server) = server else { return String::new() };
    format!(", with {} services on it", server.monitor("connz").await["total"])
}
