//! Carries out faults.

mod clock;
mod namespace;
mod store;
mod storms;

use std::time::Duration;

use futures::future::{join, join_all};
use kubebus_sandbox::{EmptyIngress, NatsNode, Proxy, Snapshot, eventually};
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::check::Checker;
use crate::rig::{Replica, Rig, nats_config};
use crate::schedule::{Fault, Server, Step, Trouble, Who};

const CRD: [&str; 3] =
    ["apiextensions.k8s.io/v1", "CustomResourceDefinition", "machinepools.cluster.x-k8s.io"];

/// Keeps the faults of a round in force until it is opened.
pub(crate) struct Gate {
    /// Gains a permit for each fault that has taken effect.
    pub in_force: Semaphore,
    pub open: CancellationToken,
}

impl Gate {
    pub fn closed() -> Self {
        Self { in_force: Semaphore::new(0), open: CancellationToken::new() }
    }

    pub fn opened() -> Self {
        let gate = Self::closed();
        gate.open.cancel();
        gate
    }
}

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
    pub async fn inject(&self, Step { fault, hold, .. }: Step, gate: &Gate) -> Instant {
        let rig = self.rig;
        let sandbox = &rig.sandbox;
        let nats = sandbox.nats();
        let lasting = async || {
            gate.in_force.add_permits(1);
            join(sleep(hold), gate.open.cancelled()).await;
        };
        match fault {
            Fault::Kill(who) | Fault::Terminate(who) | Fault::Pause(who) => {
                join_all(rig.of(who).map(|replica| signal(replica, fault, lasting()))).await;
            }
            Fault::RollingRestart => self.roll().await,
            Fault::Link(server, trouble, who) => self.disturb(server, trouble, who, lasting()).await,
            Fault::KillNatsLeader => {
                self.nats_leader().await.kill();
                lasting().await;
                return timed(nats.start()).await;
            }
            Fault::CutOffNats(node) | Fault::CutRoute(node) => {
                let peers = [(node + 1) % 3, (node + 2) % 3];
                let routes =
                    nats.routes(node, if fault == Fault::CutRoute(node) { &peers[..1] } else { &peers });
                routes.iter().for_each(|route| route.stall());
                lasting().await;
                routes.iter().for_each(|route| route.heal());
            }
            Fault::EmptyStore(index) | Fault::TornStore(index) => {
                let node = &nats.nodes()[index];
                node.kill();
                if fault == Fault::EmptyStore(index) {
                    node.empty_store()
                } else {
                    node.tear_store()
                }
                lasting().await;
                return timed(nats.start()).await;
            }
            Fault::OverfullStore => store::overfill(sandbox, lasting()).await,
            Fault::ClockJump(who) => {
                clock::jump(sandbox, rig.of(who).next().expect("a replica"), lasting()).await
            }
            Fault::StopSecondApiServer => {
                let (second, port) = sandbox.control_plane().second_api_server().await;
                let links = || rig.of(Who::All).flat_map(|replica| replica.links(Server::Api));
                links().for_each(|link| link.divert(port.address()));
                sleep(Duration::from_secs(3)).await;
                // As with a load balancer: new connections go to the other server, and open ones stay.
                links().for_each(Proxy::heal);
                join(second.terminate(), lasting()).await;
            }
            Fault::RestoreEtcd => {
                let plane = sandbox.control_plane();
                let copy = plane.snapshot_etcd().await;
                sleep(hold.min(Duration::from_secs(10))).await;
                self.checker.allow_going_back(true);
                plane.restore_etcd(&copy).await;
                plane.restart_controllers();
                self.checker.api_server_started();
            }
            Fault::HungWebhook => namespace::hang(sandbox, lasting()).await,
            Fault::ThrottledNamespace => namespace::throttle(sandbox, lasting()).await,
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
            Fault::Storm429 => storms::throttle(sandbox, None, lasting()).await,
            Fault::Storm500 => storms::fail_writes(sandbox, lasting()).await,
            Fault::RecreateCrd => {
                let (api, [version, kind, name]) = (sandbox.api(), CRD);
                let mut crd = api.get(version, kind, name).await.expect("the CRD");
                crd["metadata"] = serde_json::json!({"name": name, "annotations": crd["metadata"]["annotations"], "labels": crd["metadata"]["labels"]});
                api.delete(version, kind, name).await;
                eventually("the CRD to go", async || api.get(version, kind, name).await.is_none()).await;
                lasting().await;
                api.install_crd(crd).await;
            }
        }
        Instant::now()
    }

    /// A count that a fault must raise, for those that could pass unfelt if they were set up wrongly.
    pub fn traces_of(&self, fault: Fault) -> Option<usize> {
        match fault {
            Fault::Storm429 | Fault::ThrottledNamespace => Some(self.checker.answers(429)),
            Fault::OverfullStore => {
                Some(self.rig.logged("resource limits exceeded") + self.rig.logged("store is full"))
            }
            Fault::Link(_, Trouble::Lying, _) => Some(self.rig.logged("404 page not found")),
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
        let ingress = EmptyIngress::start(&self.rig.sandbox).await;
        links().for_each(|link| match trouble {
            Trouble::Lying => link.divert(ingress.address()),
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

async fn signal(replica: &Replica, fault: Fault, lasting: impl Future<Output = ()>) {
    let mut process = replica.process.lock().await;
    match fault {
        Fault::Kill(_) => process.kill(),
        Fault::Terminate(_) => _ = process.terminate().await,
        _ => process.pause(),
    }
    lasting.await;
    if fault.restarts_a_service() { process.restart() } else { process.resume() }
}

/// Gives the moment at which `work` began.
async fn timed(work: impl Future<Output = ()>) -> Instant {
    let began = Instant::now();
    work.await;
    began
}
