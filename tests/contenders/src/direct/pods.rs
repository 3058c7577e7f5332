//! The pod controller.

use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{Controller, controller::Action, watcher},
};

use crate::{Error, job::Job};

async fn reconcile(pod: Arc<Pod>, context: Arc<(Client, Job)>) -> kube::Result<Action> {
    let (client, job) = &*context;
    if let Some(mut patch) = job.patch(pod.labels().get(&job.label), pod.annotations().get(&job.annotation)) {
        patch["metadata"]["resourceVersion"] = pod.resource_version().into();
        let api = Api::<Pod>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
        api.patch(&pod.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
    }
    Ok(Action::await_change())
}

pub async fn run(job: Job) -> Result<(), Error> {
    let client = Client::try_default().await?;
    let controller = Controller::new(Api::<Pod>::all(client.clone()), watcher::Config::default());
    let store = controller.store();
    tokio::spawn(async move { store.wait_until_ready().await.inspect(|()| println!("loaded")) });
    let running =
        controller.with_config(super::config()).run(reconcile, super::retry, Arc::new((client, job)));
    running.for_each(async |_| ()).await;
    Ok(())
}
