//! 10,000 nodes under the controller manager, with its default timings, for 5 minutes. It is one run.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use kubebus_sandbox::{PATIENCE, eventually_within};
use tokio::time::{Instant, sleep};

use super::figure::{Figure, Samples, Target};
use super::stage::{Setup, cpu, megabytes, pipeline, total};
use crate::nodes::{follow, record::Record};

const NODES: usize = 10_000;
const DURATION: Duration = Duration::from_secs(300);

pub async fn run(setup: &Setup) -> Vec<Figure> {
    let sandbox = setup.sandbox.clone().controller_manager().start().await;
    let (api, mut services) = (sandbox.api(), pipeline(&sandbox).await);
    services.push(sandbox.kubebus(["lease-renewer"]).start().await);
    let record = Arc::new(Mutex::new(Record::default()));
    let nodes = follow(api, "v1", "Node", &record, |record, event| record.node(event)).await;
    let began = Instant::now();
    api.create_nodes("node", NODES).await;
    eventually_within("every node to be Ready", PATIENCE * 5, async || {
        assert!(!nodes.is_finished(), "the API server ended the watch");
        record.lock().unwrap().ready_and_leased().0 == NODES
    })
    .await;
    eprintln!("{NODES} nodes were Ready after {:.0?}", began.elapsed());

    let note = |record: &mut Record, event: &_| record.lease(event, Instant::now());
    let leases = follow(api, "coordination.k8s.io/v1", "Lease", &record, note).await;
    record.lock().unwrap().leased_since = Some(Instant::now());
    let before = total(cpu, &services, Some(&sandbox));
    sleep(DURATION).await;
    assert!(!nodes.is_finished() && !leases.is_finished(), "the API server ended a watch");
    let record = record.lock().unwrap();
    assert_eq!(record.ready_and_leased().1, NODES, "some Leases were not renewed");
    let figure = |work: &str, value: f64| {
        Figure::new(format!("10,000 nodes for 5 minutes: {work}"), &Samples(vec![value]))
    };
    vec![
        figure("nodes that went NotReady", record.lapsed().len() as f64).target(Target::NeverOver(0.0)),
        figure("longest gap between renewals, s", record.longest_gap(Instant::now()).0.as_secs_f64()),
        figure("own CPU, cores", (total(cpu, &services, Some(&sandbox)) - before) / DURATION.as_secs_f64()),
        figure("memory, MB", total(megabytes, &services, Some(&sandbox))),
    ]
}
