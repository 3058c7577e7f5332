//! Serves each Website with a ConfigMap, a Deployment and, if it asks for one, a Service.

use std::{collections::BTreeMap, env, io, path::PathBuf, process::ExitCode};

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ConfigMap, Secret, Service};
use k8s_openapi::apimachinery::pkg::apis::meta::v1 as meta;
use kube::{CustomResource, CustomResourceExt};
use kubebus_runtime::{Condition, Context, Halt, Key, Plan, Program, Version, Worker};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const FINALIZER: &str = "example.com/uploads";

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Website", namespaced)]
#[kube(status = "WebsiteStatus", derive = "PartialEq")]
struct WebsiteSpec {
    image: String,
    replicas: i32,
    /// The text of each file, by its name.
    pages: BTreeMap<String, String>,
    /// A Secret whose keys become the server's variables.
    secret: Option<String>,
    /// Whether the site gets a Service.
    #[serde(default)]
    expose: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
struct WebsiteStatus {
    ready: i32,
    conditions: Vec<meta::Condition>,
}

fn children(site: &Website, secret_version: Option<String>) -> Vec<Value> {
    let (name, spec) = (&site.metadata.name, &site.spec);
    let labels = json!({"example.com/website": name});
    let env = spec.secret.as_ref().map(|name| json!([{"secretRef": {"name": name}}]));
    let mount = json!({"name": "pages", "mountPath": "/usr/share/nginx/html"});
    let pod = json!({
        "metadata": {"labels": labels, "annotations": {"example.com/secret": secret_version.unwrap_or_default()}},
        "spec": {
            "containers": [{"name": "web", "image": spec.image, "envFrom": env, "volumeMounts": [mount]}],
            "volumes": [{"name": "pages", "configMap": {"name": name}}],
        },
    });
    let pods = json!({"replicas": spec.replicas, "selector": {"matchLabels": labels}, "template": pod});
    let ports = json!({"selector": labels, "ports": [{"port": 80}]});
    let metadata = json!({"name": name});
    let pages = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": spec.pages});
    let server = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": pods});
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": ports});
    [pages, server].into_iter().chain(spec.expose.then_some(service)).collect()
}

/// Removes what visitors uploaded to the site, from the volume that all sites share.
async fn remove_uploads(namespace: &str, name: &str) -> io::Result<()> {
    let volume = PathBuf::from(env::var("UPLOADS_DIR").unwrap_or("/uploads".into()));
    match tokio::fs::remove_dir_all(volume.join(namespace).join(name)).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

fn validate(site: &Website, _old: Option<&Website>) -> Result<(), &'static str> {
    if site.spec.pages.contains_key("index.html") { Ok(()) } else { Err("spec.pages needs an index.html") }
}

fn operator() -> (Worker, impl Fn(&Context) -> Result<Plan, Halt>) {
    let mut worker = Worker::new("my-website", env!("CARGO_PKG_VERSION"));
    worker.crd(Website::crd());
    let sites = worker.manage::<Website>().build();
    let secrets = worker.watch::<Version<Secret>>().build();
    let deployments = worker.own::<Deployment>().build();
    worker.own::<ConfigMap>().build();
    worker.own::<Service>().build();
    worker.clean_up(&sites, FINALIZER, async |site| remove_uploads(&site.namespace, &site.name).await);
    worker.validate(validate);

    let decide = move |cx: &Context| {
        let Some(site) = cx.get(&sites, cx.key())? else { return Ok(Plan::none()) };
        let secret = match &site.spec.secret {
            Some(name) => cx.get(&secrets, &Key::new(&site.namespace, name))?,
            None => None,
        };
        let deployment = cx.get(&deployments, cx.key())?;
        let ready = deployment.and_then(|it| it.status.as_ref()?.ready_replicas).unwrap_or(0);
        let plan = site.plan().finalizer(FINALIZER);
        let plan = plan.children(children(&site, secret.map(|it| it.resource_version.clone())));
        let plan = plan.report_children("Synced").status(json!({"ready": ready}));
        Ok(plan.condition(Condition::new("Ready", ready >= site.spec.replicas, "PodsCounted")))
    };
    (worker, decide)
}

#[tokio::main]
async fn main() -> ExitCode {
    let (worker, decide) = operator();
    Program::from_args().run(worker, decide).await
}

#[cfg(test)]
mod tests;
