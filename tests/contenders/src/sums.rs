//! A worker with the job of the direct Cluster controllers: it sums two counters of a Cluster's
//! MachineDeployments into `status.workers`.

use kubebus_runtime::{Context, Error, Feed, Host, Key, Object, Plan, Worker};
use serde::{Deserialize, Serialize};
use serde_json::json;

const V1BETA2: &str = "cluster.x-k8s.io/v1beta2";

#[derive(Deserialize, PartialEq)]
struct Cluster {
    #[serde(default)]
    status: ClusterStatus,
}

#[derive(Default, Deserialize, PartialEq)]
struct ClusterStatus {
    workers: Option<Workers>,
}

#[derive(Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Workers {
    desired_replicas: u64,
    available_replicas: u64,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
struct Deployment {
    metadata: Metadata,
    spec: Counters,
    status: Counters,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
struct Metadata {
    labels: Labels,
}

#[derive(Default, Deserialize, PartialEq)]
struct Labels {
    #[serde(rename = "cluster.x-k8s.io/cluster-name")]
    cluster: Option<String>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
struct Counters {
    replicas: u64,
    available_replicas: u64,
}

fn cluster_of(deployment: &Object<Deployment>) -> Option<Key> {
    Some(Key::new(&deployment.namespace, deployment.metadata.labels.cluster.as_ref()?))
}

pub async fn run(host: Host) -> Result<(), Error> {
    let mut worker = Worker::new("bench-clusters", "0");
    let clusters = worker.feed::<Cluster>(Feed::new(V1BETA2, "Cluster")).keys(|it| [it.key()]).build();
    let deployments = worker
        .feed::<Deployment>(Feed::new(V1BETA2, "MachineDeployment"))
        .keys(cluster_of)
        .index("cluster", |it| cluster_of(it).map(|key| key.to_string()))
        .build();
    let decide = move |cx: &Context| {
        let Some(cluster) = cx.get(&clusters, cx.key())? else { return Ok(Plan::none()) };
        let own = cx.list(&deployments, "cluster", cx.key().as_str())?;
        let workers = Workers {
            desired_replicas: own.iter().map(|it| it.spec.replicas).sum(),
            available_replicas: own.iter().map(|it| it.status.available_replicas).sum(),
        };
        let is_stale = cluster.status.workers.as_ref() != Some(&workers);
        Ok(Plan::none().write_if(is_stale, || cluster.patch_status(json!({"status": {"workers": workers}}))))
    };
    worker.run(host, decide).await
}
