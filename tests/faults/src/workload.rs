//! The inputs of every worker, and their changes.
//!
//! Each change carries the next number of one counter, so an output that goes back in time shows as a
//! number that falls. The API server may be down, so a change that fails is simply lost.

use std::collections::{HashSet, VecDeque};
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use http::Method;
use kubebus_sandbox::{Api, ApiError, eventually, simulated_node};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::kinds::{Kind, text};
use crate::rig::Files;

pub(crate) const NODES: usize = 12;
/// Nodes that have nothing but a Lease.
const IDLE_NODES: usize = 60;
pub(crate) const CLUSTERS: usize = 8;
/// The pods of `noted` get an annotation that counts up. Those of the others are deleted.
pub(crate) const SETS: [&str; 3] = ["noted", "left", "right"];
pub(crate) const SET_SIZE: usize = 3;
pub(crate) const ZONE: &str = "topology.kubernetes.io/zone";
pub(crate) const CLUSTER_LABEL: &str = "cluster.x-k8s.io/cluster-name";
/// How many objects each [`Workload::touch`] makes of the kinds that come and go.
pub(crate) const PROBES: usize = 3;
/// How many objects that come and go are kept.
const PASSING: usize = 24;
const PAUSE: Duration = Duration::from_millis(100);

/// What the workload has asked for, which the API server cannot tell the checker.
#[derive(Default)]
pub(crate) struct Wishes {
    /// The uids of the pods that it has deleted.
    pub doomed: HashSet<String>,
    /// The numbers in the static pod manifest and in the pool's folder.
    pub manifest: u64,
    pub applied: u64,
}

struct State {
    rng: Rng,
    counter: u64,
    /// Objects that come and go, the oldest first.
    passing: VecDeque<(Kind, String)>,
}

pub(crate) struct Workload {
    api: Api,
    files: Files,
    pub wishes: Arc<parking_lot::Mutex<Wishes>>,
    /// Held through each change, so that numbers reach an object in order.
    state: Mutex<State>,
}

impl Workload {
    /// Creates the objects and files that stay.
    pub async fn create(api: &Api, files: &Files, seed: u64) -> Self {
        let state = Mutex::new(State { rng: Rng::with_seed(seed), counter: 0, passing: VecDeque::new() });
        let workload = Self { api: api.clone(), files: files.clone(), wishes: Arc::default(), state };
        for index in 0..NODES {
            let mut node = simulated_node(&format!("node-{index}"));
            node["metadata"]["labels"][ZONE] = ["a", "b", "c"][index % 3].into();
            api.create(node).await;
        }
        api.create_all((0..IDLE_NODES).map(|index| spare_node(&format!("idle-{index}"))).collect()).await;
        for index in 0..CLUSTERS {
            api.create(object(Kind::Cluster, &format!("c{index}"), json!({}))).await;
            api.create(group(Kind::MachineDeployment, &format!("c{index}"), index, 1)).await;
        }
        api.create_all(SETS.map(stateful_set).into()).await;
        save(&files.manifests, "steady", &static_pod("steady", 0));
        save(&files.applied, "steady", &config_map("steady", 0));
        workload.edit_manifest(0);
        workload.edit_applied(0);
        workload
    }

    /// Makes ten changes a second until it is stopped.
    pub async fn churn(&self, stop: &CancellationToken) {
        while stop.run_until_cancelled(tokio::time::sleep(PAUSE)).await.is_some() {
            _ = self.change(&mut *self.state.lock().await).await;
        }
    }

    /// Changes an input of every worker, and gives the number that their outputs must reach.
    pub async fn touch(&self) -> u64 {
        let mut state = self.state.lock().await;
        state.counter += 1;
        let number = state.counter;
        self.edit_manifest(number);
        self.edit_applied(number);
        eventually("the API server to take a change for every worker", async || {
            for cluster in 0..CLUSTERS {
                self.count(cluster, number).await?;
            }
            for index in 0..PROBES {
                self.annotate(index % SET_SIZE, number).await?;
                self.add(Kind::Pod, bare_pod(&format!("probe-{index}-{number}"), index)).await?;
                self.add(Kind::Node, spare_node(&format!("probe-{index}-{number}"))).await?;
            }
            Ok::<_, ApiError>(())
        })
        .await;
        number
    }

    /// Lets the objects of a touch go, once they have been seen.
    pub async fn release(&self, number: u64) {
        let names = (0..PROBES).map(|index| format!("probe-{index}-{number}"));
        self.state
            .lock()
            .await
            .passing
            .extend(names.flat_map(|name| [(Kind::Pod, name.clone()), (Kind::Node, name)]));
    }

    /// Has the StatefulSet controller try again, whose backoff after a refused pod can reach minutes.
    pub async fn nudge(&self) {
        let patch = json!({"metadata": {"annotations": {"nudged": jiff::Timestamp::now().to_string()}}});
        for set in SETS {
            _ = self.call(Method::PATCH, Kind::StatefulSet, set, Some(patch.clone())).await;
        }
    }

    async fn change(&self, state: &mut State) -> Result<(), ApiError> {
        state.counter += 1;
        let (number, rng) = (state.counter, &mut state.rng);
        let (cluster, name) = (rng.usize(..CLUSTERS), format!("passing-{number}"));
        let (kind, new) = match rng.u8(..100) {
            0..45 => return self.count(cluster, number).await,
            45..55 => return self.annotate(rng.usize(..SET_SIZE), number).await,
            55..59 => {
                return self.doom(&format!("{}-{}", SETS[rng.usize(1..3)], rng.usize(..SET_SIZE))).await;
            }
            59..61 => {
                self.edit_manifest(number);
                return Ok(());
            }
            61..65 => {
                self.edit_applied(number);
                return Ok(());
            }
            65..80 => {
                (Kind::MachineDeployment, group(Kind::MachineDeployment, &name, cluster, rng.u32(1..100)))
            }
            80..90 => (Kind::MachinePool, group(Kind::MachinePool, &name, cluster, rng.u32(1..100))),
            90..97 => (Kind::Pod, bare_pod(&name, rng.usize(..NODES))),
            _ => (Kind::Node, spare_node(&name)),
        };
        state.passing.push_back((kind, name));
        self.add(kind, new).await?;
        while let Some((kind, name)) = state.passing.front().filter(|_| state.passing.len() > PASSING) {
            let deleted = match kind {
                Kind::Pod => self.doom(name).await,
                _ => self.call(Method::DELETE, *kind, name, None).await.map(drop),
            };
            unless(404, deleted)?;
            state.passing.pop_front();
        }
        Ok(())
    }

    async fn call(
        &self,
        method: Method,
        kind: Kind,
        name: &str,
        body: Option<Value>,
    ) -> Result<Value, ApiError> {
        self.api.request(method, &format!("{}/{name}", kind.path()), body.as_ref()).await
    }

    async fn add(&self, kind: Kind, object: Value) -> Result<(), ApiError> {
        unless(409, self.api.request(Method::POST, &kind.path(), Some(&object)).await.map(drop))
    }

    async fn count(&self, cluster: usize, number: u64) -> Result<(), ApiError> {
        let patch = json!({"status": {"availableReplicas": number}});
        self.call(Method::PATCH, Kind::MachineDeployment, &format!("c{cluster}/status"), Some(patch))
            .await
            .map(drop)
    }

    async fn annotate(&self, ordinal: usize, number: u64) -> Result<(), ApiError> {
        let patch = json!({"metadata": {"annotations": {"number": number.to_string()}}});
        self.call(Method::PATCH, Kind::Pod, &format!("{}-{ordinal}", SETS[0]), Some(patch)).await.map(drop)
    }

    async fn doom(&self, pod: &str) -> Result<(), ApiError> {
        let uid = self.call(Method::GET, Kind::Pod, pod, None).await?["metadata"]["uid"].take();
        self.wishes.lock().doomed.insert(text(&uid).into());
        self.call(Method::DELETE, Kind::Pod, pod, Some(json!({"preconditions": {"uid": uid}})))
            .await
            .map(drop)
    }

    fn edit_manifest(&self, number: u64) {
        self.wishes.lock().manifest = number;
        save(&self.files.manifests, "agent", &static_pod("agent", number));
    }

    fn edit_applied(&self, number: u64) {
        self.wishes.lock().applied = number;
        save(&self.files.applied, "counted", &config_map("counted", number));
    }
}

fn unless(harmless: u16, outcome: Result<(), ApiError>) -> Result<(), ApiError> {
    outcome.or_else(|error| if error.code == harmless { Ok(()) } else { Err(error) })
}

fn save(folder: &Path, name: &str, object: &Value) {
    let draft = folder.with_extension("draft");
    fs::write(&draft, object.to_string()).expect("write a file");
    fs::rename(draft, folder.join(format!("{name}.json"))).expect("replace a file");
}

fn object(kind: Kind, name: &str, spec: Value) -> Value {
    json!({"apiVersion": kind.api_version(), "kind": format!("{kind:?}"), "metadata": {"name": name}, "spec": spec})
}

fn group(kind: Kind, name: &str, cluster: usize, replicas: u32) -> Value {
    let mut group = object(kind, name, json!({"replicas": replicas}));
    group["metadata"]["labels"] = json!({CLUSTER_LABEL: format!("c{cluster}")});
    group
}

fn static_pod(name: &str, number: u64) -> Value {
    object(Kind::Pod, name, json!({"containers": [{"name": "main", "image": format!("agent:{number}")}]}))
}

pub(crate) fn bare_pod(name: &str, node: usize) -> Value {
    let mut pod = static_pod(name, 0);
    pod["spec"]["nodeName"] = format!("node-{node}").into();
    pod
}

/// A node that gets no pod, so that it can go without taking any along.
fn spare_node(name: &str) -> Value {
    let mut node = simulated_node(name);
    node["metadata"]["labels"]["type"] = "spare".into();
    node
}

fn config_map(name: &str, number: u64) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"number": number.to_string()}})
}

fn stateful_set(name: &str) -> Value {
    let zoned = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": ZONE, "operator": "Exists"}]}]});
    let pod = json!({
        "containers": [{"name": "main", "image": "none"}],
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": zoned}},
    });
    let spec = json!({
        "replicas": SET_SIZE,
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": {"set": name}},
        "template": {"metadata": {"labels": {"set": name}}, "spec": pod},
    });
    let mut set = object(Kind::StatefulSet, name, spec);
    set["metadata"]["annotations"] = json!({
        "kruise.io/auto-generate-persistent-pod-state": "true",
        "kruise.io/required-persistent-topology": ZONE,
        "kruise.io/persistent-pod-annotations": "number",
    });
    set
}
