//! 5,000 nodes with Leases of 40 s, kept by kubebus and by kwok in turn.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::Method;
use kubebus_sandbox::{Sandbox, Service, eventually, eventually_eq};
use tokio::time::{Instant, sleep};

use super::figure::{Figure, Samples, Target};
use super::stage::{Setup, cpu, megabytes, pipeline, renewals, total};
use crate::nodes::{follow, record::Record};

const NODES: usize = 5000;
/// Three renewals of each Lease.
const WINDOW: Duration = Duration::from_secs(30);
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

/// As many lease workers as lease-renewer has. The other options are kwok's defaults, which it does not apply
/// to a file. It needs a stage, and this one has no work on a Ready node.
const CONFIG: &str = r#"apiVersion: config.kwok.x-k8s.io/v1alpha1
kind: KwokConfiguration
options:
  nodeLeaseParallelism: 48
  nodePlayStageParallelism: 4
  podPlayStageParallelism: 4
  podsOnNodeSyncParallelism: 1
  enablePodsOnNodeSyncListPager: true
---
apiVersion: kwok.x-k8s.io/v1alpha1
kind: Stage
metadata: {name: ready}
spec:
  resourceRef: {apiGroup: v1, kind: Node}
  selector: {matchExpressions: [{key: .status.conditions, operator: DoesNotExist}]}
  next: {statusTemplate: 'conditions: [{type: Ready, status: "True"}]'}
"#;

pub async fn run(setup: &Setup, kwok: &Path) -> Vec<Figure> {
    let sandbox = setup.sandbox.clone().start().await;
    let (api, plane) = (sandbox.api(), sandbox.control_plane());
    api.create_nodes("node", NODES).await;
    let [mut whole, mut own, mut gaps, mut memory] = <[[Samples; 2]; 4]>::default();
    for who in [0, 1].repeat(setup.runs) {
        let services = start(&sandbox, (who == 1).then_some(kwok)).await;
        let nats = (who == 0).then_some(&sandbox);
        // It stands in for the controller manager's watch.
        let record = Arc::new(Mutex::new(Record::default()));
        let note = |record: &mut Record, event: &_| record.lease(event, Instant::now());
        let watch = follow(api, "coordination.k8s.io/v1", "Lease", &record, note).await;
        record.lock().unwrap().leased_since = Some(Instant::now());
        let read = || {
            let servers = cpu(&plane.api_server()) + cpu(&plane.etcd());
            (servers, total(cpu, &services, nats))
        };
        let (count, before) = (renewals(api).await, read());
        sleep(WINDOW).await;
        let (after, count) = (read(), renewals(api).await - count);
        assert!(!watch.is_finished(), "the API server ended the watch");
        watch.abort();
        assert_eq!(record.lock().unwrap().ready_and_leased().1, NODES, "some Leases were not renewed");
        own[who].push((after.1 - before.1) * 1e6 / count);
        whole[who].push((after.0 + after.1 - before.0 - before.1) * 1e6 / count);
        gaps[who].push(record.lock().unwrap().longest_gap(Instant::now()).0.as_secs_f64());
        memory[who].push(total(megabytes, &services, nats));
        drop(services);
        // Neither would take the other's Leases before they expire.
        eventually("the Leases to go", async || {
            api.request(Method::DELETE, LEASES, None).await.ok()?;
            api.list("coordination.k8s.io/v1", "Lease", "kube-node-lease").await.is_empty().then_some(())
        })
        .await;
    }
    let figure = |work: &str, [ours, theirs]: &[Samples; 2]| {
        Figure::new(format!("5,000 nodes: {work}"), ours).beside("kwok", theirs)
    };
    vec![
        figure("whole-system CPU for a renewal, µs", &whole).target(Target::AtMost(0.9)),
        figure("own CPU for a renewal, µs", &own),
        figure("longest gap between renewals, s", &gaps).target(Target::NeverOver(12.0)),
        figure("memory, MB", &memory).target(Target::AtMost(1.0)),
    ]
}

/// Returns when every node is Ready, and there have been as many renewals as nodes since each had a Lease.
async fn start(sandbox: &Sandbox, kwok: Option<&Path>) -> Vec<Service> {
    let services = match kwok {
        Some(kwok) => {
            let flags = ["--manage-all-nodes", "--node-lease-duration-seconds=40", "-v=warn", "--config"];
            let launch = sandbox.command(kwok, flags).arg(sandbox.write_file("kwok.yaml", CONFIG));
            vec![
                launch
                    .arg("--kubeconfig")
                    .arg(sandbox.kubeconfig())
                    .env("KWOK_WORKDIR", sandbox.dir())
                    .spawn(),
            ]
        }
        None => {
            let mut services = pipeline(sandbox).await;
            services.push(sandbox.kubebus(["lease-renewer"]).start().await);
            services
        }
    };
    let api = sandbox.api();
    eventually_eq("Leases beyond the first", Some(NODES as u64 - 1), async || {
        assert!(services.iter().all(|service| service.is_running()), "a contender ended");
        api.request(Method::GET, &format!("{LEASES}?limit=1"), None).await.ok()?["metadata"]["remainingItemCount"].as_u64()
    })
    .await;
    let first = renewals(api).await;
    eventually_eq("Ready nodes", NODES, async || api.ready_nodes().await).await;
    while renewals(api).await < first + NODES as f64 {
        assert!(services.iter().all(|service| service.is_running()), "a contender ended");
        sleep(Duration::from_secs(1)).await;
    }
    services
}
