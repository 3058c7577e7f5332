//! Carries out faults.

mod storms;

use std::time::Duration;

use futures::future::join_all;
use kubebus_sandbox::{NatsNode, Proxy, Snapshot, eventually};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use crate::check::Checker;
use crate::rig::{Replica, Rig, nats_config};
use crate::schedule::{Fault, Server, Step, Trouble, Who};

const CRD: [&str; 3] =
    ["apiextensions.k8s.io/v1", "CustomResourceDefinition", "machinepools.cluster.x-k8s.io"];

pub(crate) struct Injector<'a> {
    rig: &'a Rig,
    checker: &'a Checker,
    backup: Mutex<Option<Snapshot>>,
}

impl<'a> Injector<'a> {
    pub fn new(rig: &'a Rig, checker: &'a Checker) -> Self {
        Self { rig, checker, backup: Mutex::default() }
    }

    /// Causes a fault and ends it. Gives the moment from which its recovery counts: a NATS server's
    /// elections are part of that, and the API server's start is not.
    pub async fn inject(&self, Step { fault, hold, .. }: Step) -> Instant {
        let (rig, sandbox) = (self.rig, &self.rig.sandbox);
        let nats = sandbox.nats();
        match fault {
            Fault::Kill(who) | Fault::Terminate(who) | Fault::Pause(who) => {
                join_all(rig.of(who).map(|replica| signal(replica, fault, hold))).await;
            }
            Fault::RollingRestart => self.roll().await,
            Fault::Link(server, trouble, who) => self.disturb(server, trouble, who, sleep(hold)).await,
            Fault::KillNatsLeader => {
                self.nats_leader().await.kill();
                sleep(hold).await;
                return timed(nats.start()).await;
            }
            Fault::KillNats => {
                self.nats_leader().await.kill();
                sleep(hold / 4).await;
                nats.kill();
                sleep(hold * 3 / 4).await;
                return timed(nats.start()).await;
            }
            Fault::BackUpNats => {
                return timed(async { *self.backup.lock().await = Some(nats.snapshot().await) }).await;
            }
            Fault::Wipe => return timed(nats.wipe()).await,
            Fault::Restore => {
                let backup = self.backup.lock().await;
                return timed(nats.restore(backup.as_ref().expect("a copy is made before the first fault")))
                    .await;
            }
            Fault::FullStore => {
                nats.reload(&nats_config(1));
                sleep(hold).await;
                nats.reload(&nats_config(-1));
            }
            Fault::RestartApiServer => {
                sandbox.control_plane().api_server().kill();
                // Its start takes some seconds of the outage.
                sleep(hold.saturating_sub(Duration::from_secs(10))).await;
                sandbox.control_plane().start_api_server().await;
                self.checker.api_server_started();
            }
            Fault::Compaction => {
                let compact = async {
                    // The watchers list again by themselves after 10 s.
                    sleep(hold.min(Duration::from_secs(3))).await;
                    sandbox.control_plane().compact_etcd().await;
                };
                self.disturb(Server::Api, Trouble::Cut, Who::Both("watcher"), compact).await;
            }
            Fault::Storm429 => storms::throttle(sandbox, hold).await,
            Fault::Storm500 => storms::fail_writes(sandbox, hold).await,
            Fault::RecreateCrd => {
                let (api, [version, kind, name]) = (sandbox.api(), CRD);
                let mut crd = api.get(version, kind, name).await.expect("the CRD");
                crd["metadata"] = serde_json::json!({"name": name, "annotations": crd["metadata"]["annotations"], "labels": crd["metadata"]["labels"]});
                api.delete(version, kind, name).await;
                eventually("the CRD to go", async || api.get(version, kind, name).await.is_none()).await;
                sleep(hold).await;
                api.install_crd(crd).await;
            }
        }
        Instant::now()
    }

    /// A count that a fault must raise, for those that could pass unfelt if they were set up wrongly.
    pub fn traces_of(&self, fault: Fault) -> Option<usize> {
        match fault {
            Fault::Storm429 => Some(self.checker.answers(429)),
            Fault::Storm500 => Some(self.checker.answers(500)),
            Fault::Compaction => Some(self.rig.logged("answered 410")),
            Fault::FullStore => Some(self.rig.logged("resource limits exceeded")),
            _ => None,
        }
    }

    async fn roll(&self) {
        for number in 0..2 {
            let replace = async |replica: &Replica| {
                let mut process = replica.process.lock().await;
                process.terminate().await;
                process.restart();
                process.ready().await;
            };
            join_all(self.rig.replicas.iter().filter(|replica| replica.number == number).map(replace)).await;
        }
    }

    async fn disturb(&self, server: Server, trouble: Trouble, who: Who, meanwhile: impl Future<Output = ()>) {
        let links = || self.rig.of(who).flat_map(|replica| replica.links(server));
        links().for_each(|link| match trouble {
            Trouble::Cut => link.cut(),
            Trouble::Slow => link.delay(Duration::from_millis(300)),
            Trouble::Stalled | Trouble::Dead => link.stall(),
        });
        meanwhile.await;
        if trouble == Trouble::Dead {
            links().for_each(Proxy::abandon);
        }
        links().for_each(Proxy::heal);
    }

    async fn nats_leader(&self) -> &NatsNode {
        let nodes = self.rig.sandbox.nats().nodes();
        let page = nodes[0].monitor("jsz?accounts=true&streams=true").await;
        let accounts = page["account_details"].as_array().into_iter().flatten();
        let streams =
            Vec::from_iter(accounts.filter_map(|account| account["stream_detail"].as_array()).flatten());
        let led = |node: &&NatsNode| {
            streams.iter().filter(|stream| stream["cluster"]["leader"] == node.name()).count()
        };
        nodes.iter().max_by_key(led).expect("a NATS server")
    }
}

async fn signal(replica: &Replica, fault: Fault, hold: Duration) {
    let (mut process, until) = (replica.process.lock().await, Instant::now() + hold);
    match fault {
        Fault::Kill(_) => process.kill(),
        Fault::Terminate(_) => _ = process.terminate().await,
        _ => process.pause(),
    }
    tokio::time::sleep_until(until).await;
    if fault.restarts_a_service() { process.restart() } else { process.resume() }
}

/// Gives the moment at which `work` began.
async fn timed(work: impl Future<Output = ()>) -> Instant {
    let began = Instant::now();
    work.await;
    began
}
