//! `examples/website-operator`, written with kube-rs, to compare with. Both pass the same test.
//!
//! The resource, the children, the clean-up and the rule of validation are the same text in both. This one has no
//! leader election, metrics or health endpoints, which the other gets from the runtime.

use std::{collections::BTreeMap, env, io, path::PathBuf, sync::Arc, time::Duration};

use axum::{Json, Router, routing::post};
use axum_server::tls_rustls::RustlsConfig;
use futures::StreamExt;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ConfigMap, Secret, Service};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use kube::api::{ApiResource, DeleteParams, DynamicObject, Patch, PatchParams, Preconditions};
use kube::core::PartialObjectMeta;
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview};
use kube::runtime::{Controller, controller::Action, finalizer, reflector::ObjectRef, watcher::Config};
use kube::{Api, Client, CustomResource, CustomResourceExt, Resource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const FINALIZER: &str = "example.com/uploads";

type Failure = Box<dyn std::error::Error + Send + Sync>;

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Website", namespaced)]
#[kube(status = "WebsiteStatus")]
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
    conditions: Vec<Condition>,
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

/// Applies one child, or deletes it if it is not wanted. An object that is somebody else's is left alone.
async fn keep(client: &Client, site: &Website, kind: ApiResource, wanted: &[Value]) -> Result<(), Failure> {
    let (namespace, name) = (site.namespace().unwrap_or_default(), site.name_any());
    let api = Api::<DynamicObject>::namespaced_with(client.clone(), &namespace, &kind);
    let live = api.get_opt(&name).await?;
    let is_ours =
        |it: &DynamicObject| it.owner_references().iter().any(|it| Some(&it.uid) == site.uid().as_ref());
    match (wanted.iter().find(|child| child["kind"] == kind.kind).cloned(), live) {
        (Some(_), Some(live)) if !is_ours(&live) => {
            Err(format!("{} {name} does not belong to us", kind.kind))?
        }
        (Some(mut child), _) => {
            child["metadata"]["ownerReferences"] = json!([site.controller_owner_ref(&())]);
            api.patch(&name, &PatchParams::apply("website").force(), &Patch::Apply(child)).await?;
        }
        (None, Some(live)) if is_ours(&live) => {
            let preconditions = Preconditions { uid: live.uid(), resource_version: None };
            api.delete(&name, &DeleteParams::background().preconditions(preconditions)).await?;
        }
        (None, _) => {}
    }
    Ok(())
}

fn condition(site: &Website, name: &str, holds: bool, reason: &str, message: String) -> Condition {
    let status = if holds { "True" } else { "False" };
    let mut earlier = site.status.iter().flat_map(|it| &it.conditions);
    let unturned = earlier.find(|it| it.type_ == name && it.status == status);
    Condition {
        type_: name.into(),
        status: status.into(),
        reason: reason.into(),
        message,
        observed_generation: site.metadata.generation,
        last_transition_time: unturned.map_or(Time(Timestamp::now()), |it| it.last_transition_time.clone()),
    }
}

async fn apply(site: &Website, sites: &Api<Website>, client: &Client) -> Result<Action, Failure> {
    let (namespace, name) = (site.namespace().unwrap_or_default(), site.name_any());
    let secret = match &site.spec.secret {
        Some(name) => Api::<Secret>::namespaced(client.clone(), &namespace).get_metadata_opt(name).await?,
        None => None,
    };
    let wanted = children(site, secret.and_then(|it| it.resource_version()));
    let kinds =
        [ApiResource::erase::<ConfigMap>, ApiResource::erase::<Deployment>, ApiResource::erase::<Service>];
    let mut refusals = Vec::new();
    for kind in kinds {
        refusals.extend(keep(client, site, kind(&()), &wanted).await.err().map(|error| error.to_string()));
    }
    let deployment = Api::<Deployment>::namespaced(client.clone(), &namespace).get_opt(&name).await?;
    let ready = deployment.and_then(|it| it.status?.ready_replicas).unwrap_or(0);
    let reason = if refusals.is_empty() { "ChildrenApplied" } else { "ChildRefused" };
    let conditions = vec![
        condition(site, "Ready", ready >= site.spec.replicas, "PodsCounted", String::new()),
        condition(site, "Synced", refusals.is_empty(), reason, refusals.join("; ")),
    ];
    let metadata = json!({"resourceVersion": site.resource_version()});
    let patch = json!({"metadata": metadata, "status": WebsiteStatus { ready, conditions }});
    sites.patch_status(&name, &PatchParams::default(), &Patch::Merge(patch)).await?;
    refusals.pop().map_or(Ok(Action::await_change()), |refusal| Err(refusal.into()))
}

async fn reconcile(site: Arc<Website>, client: Arc<Client>) -> Result<Action, finalizer::Error<io::Error>> {
    let (namespace, name) = (site.namespace().unwrap_or_default(), site.name_any());
    let sites = Api::<Website>::namespaced((*client).clone(), &namespace);
    let handle = async |event| match event {
        finalizer::Event::Apply(site) => apply(&site, &sites, &client).await.map_err(io::Error::other),
        finalizer::Event::Cleanup(_) => {
            remove_uploads(&namespace, &name).await.map(|()| Action::await_change())
        }
    };
    finalizer(&sites, FINALIZER, site, handle).await
}

async fn admit(Json(review): Json<AdmissionReview<Website>>) -> Json<AdmissionReview<DynamicObject>> {
    let judge = |request: AdmissionRequest<Website>| match &request.object {
        Some(site) if site.metadata.deletion_timestamp.is_none() => {
            match validate(site, request.old_object.as_ref()) {
                Ok(()) => AdmissionResponse::from(&request),
                Err(why) => AdmissionResponse::from(&request).deny(why),
            }
        }
        _ => AdmissionResponse::from(&request),
    };
    Json(review.try_into().map_or_else(AdmissionResponse::invalid, judge).into_review())
}

async fn serve_webhook() -> Result<(), Failure> {
    let (cert, key) = (env::var("KUBEBUS_WEBHOOK_CERT")?, env::var("KUBEBUS_WEBHOOK_KEY")?);
    let tls = RustlsConfig::from_pem_file(&cert, &key).await?;
    let address: std::net::SocketAddr = env::var("KUBEBUS_WEBHOOK_ADDR")?.parse()?;
    let server = axum_server::bind_rustls(address, tls.clone());
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            _ = tls.reload_from_pem_file(&cert, &key).await;
        }
    });
    Ok(server.serve(Router::new().route("/validate", post(admit)).into_make_service()).await?)
}

#[tokio::main]
async fn main() -> Result<(), Failure> {
    if env::args().any(|argument| argument == "--print-crds") {
        println!("{}", json!(Website::crd()));
        return Ok(());
    }
    let client = Client::try_default().await?;
    let controller = Controller::new(Api::<Website>::all(client.clone()), Config::default());
    let sites = controller.store();
    let users = move |secret: PartialObjectMeta<Secret>| {
        let uses = |it: &Arc<Website>| {
            it.namespace() == secret.namespace() && it.spec.secret == secret.metadata.name
        };
        Vec::from_iter(sites.state().into_iter().filter(uses).map(|site| ObjectRef::from_obj(&*site)))
    };
    let running = controller
        .owns(Api::<ConfigMap>::all(client.clone()), Config::default())
        .owns(Api::<Deployment>::all(client.clone()), Config::default())
        .owns(Api::<Service>::all(client.clone()), Config::default())
        .watches(Api::<PartialObjectMeta<Secret>>::all(client.clone()), Config::default(), users)
        .shutdown_on_signal()
        .run(reconcile, |_, _, _| Action::requeue(Duration::from_secs(2)), Arc::new(client))
        .for_each(async |result| _ = result.inspect_err(|error| eprintln!("{error}")));
    tokio::select! {
        () = running => Ok(()),
        ended = serve_webhook() => ended,
    }
}
