//! Sums a Cluster's MachineDeployments into `status.workers`. Unlike cluster-aggregator, it derives no
//! condition and reads no other kind.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use futures::{StreamExt, channel::mpsc};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
    runtime::{Controller, WatchStreamExt, controller::Action, reflector::ObjectRef, watcher},
};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::Error;

const COUNTERS: [(&str, &str); 2] =
    [("desiredReplicas", "/spec/replicas"), ("availableReplicas", "/status/availableReplicas")];

struct Context {
    client: Client,
    clusters: ApiResource,
    /// MachineDeployments by Cluster and name. A kube-rs store has no index, and a scan would slow each pass.
    deployments: Mutex<HashMap<ObjectRef<DynamicObject>, BTreeMap<String, Value>>>,
}

fn resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("cluster.x-k8s.io", "v1beta2", kind))
}

async fn reconcile(cluster: Arc<DynamicObject>, context: Arc<Context>) -> kube::Result<Action> {
    let key = ObjectRef::from_obj_with(&*cluster, context.clusters.clone());
    let own = context.deployments.lock().await.get(&key).cloned().unwrap_or_default();
    let sum = |source| own.values().filter_map(|data| data.pointer(source)?.as_u64()).sum::<u64>();
    let workers = BTreeMap::from(COUNTERS.map(|(counter, source)| (counter, sum(source))));
    if !own.is_empty()
        && workers.iter().any(|(counter, sum)| cluster.data["status"]["workers"][counter] != *sum)
    {
        let patch = json!({"metadata": {"resourceVersion": cluster.resource_version()}, "status": {"workers": workers}});
        let namespace = cluster.namespace().unwrap_or_default();
        let api =
            Api::<DynamicObject>::namespaced_with(context.client.clone(), &namespace, &context.clusters);
        api.patch_status(&cluster.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
    }
    Ok(Action::await_change())
}

/// Keeps the index, and names each Cluster whose entry has changed.
async fn index(context: Arc<Context>, changed: mpsc::UnboundedSender<ObjectRef<DynamicObject>>) {
    let api = Api::<DynamicObject>::all_with(context.client.clone(), &resource("MachineDeployment"));
    let mut events = watcher(api, watcher::Config::default()).default_backoff().boxed();
    while let Some(event) = events.next().await {
        let (deployment, exists) = match event {
            Ok(watcher::Event::Apply(it) | watcher::Event::InitApply(it)) => (it, true),
            Ok(watcher::Event::Delete(it)) => (it, false),
            Ok(watcher::Event::InitDone) => {
                println!("loaded");
                continue;
            }
            _ => continue,
        };
        let Some(cluster) = deployment.labels().get("cluster.x-k8s.io/cluster-name") else { continue };
        let key = ObjectRef::new_with(cluster, context.clusters.clone());
        let key = key.within(&deployment.namespace().unwrap_or_default());
        let mut index = context.deployments.lock().await;
        let (own, name) = (index.entry(key.clone()).or_default(), deployment.name_any());
        _ = if exists { own.insert(name, deployment.data) } else { own.remove(&name) };
        _ = changed.unbounded_send(key);
    }
}

pub async fn run() -> Result<(), Error> {
    let (client, clusters) = (Client::try_default().await?, resource("Cluster"));
    let api = Api::<DynamicObject>::all_with(client.clone(), &clusters);
    let context = Arc::new(Context { client, clusters: clusters.clone(), deployments: Mutex::default() });
    let (changed, changes) = mpsc::unbounded();
    tokio::spawn(index(context.clone(), changed));
    let controller = Controller::new_with(api, watcher::Config::default(), clusters).reconcile_on(changes);
    controller
        .with_config(super::config())
        .run(reconcile, super::retry, context)
        .for_each(async |_| ())
        .await;
    Ok(())
}
