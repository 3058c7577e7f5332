//! Keeps an annotation on each Namespace equal to the number of its running pods.

use kubebus_runtime::{Context, Feed, Halt, Metadata, Plan, Process, Store, Worker};
use serde::Deserialize;
use serde_json::json;

const NAME: &str = "my-pod-counter";
const ANNOTATION: &str = "example.com/running-pods";

#[derive(Deserialize, PartialEq)]
struct Namespace {
    metadata: Metadata,
}

#[derive(Deserialize, PartialEq)]
struct Pod {
    #[serde(default)]
    status: PodStatus,
}

#[derive(Default, Deserialize, PartialEq)]
struct PodStatus {
    #[serde(default)]
    phase: String,
}

fn decide(cx: &Context, namespaces: &Store<Namespace>, pods: &Store<Pod>) -> Result<Plan, Halt> {
    let Some(namespace) = cx.get(namespaces, cx.key())? else { return Ok(Plan::none()) };
    let pods = cx.list(pods, "namespace", &namespace.name)?;
    let running = pods.iter().filter(|pod| pod.status.phase == "Running").count().to_string();
    if namespace.metadata.annotations.get(ANNOTATION) == Some(&running) {
        return Ok(Plan::none());
    }
    let patch = json!({"metadata": {"annotations": {ANNOTATION: running}}});
    Ok(namespace.patch(patch).because(format!("running pods: {running}")).into())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let mut worker = Worker::new(NAME, env!("CARGO_PKG_VERSION"));
    let namespaces = worker.feed::<Namespace>(Feed::new("v1", "Namespace")).keys(|it| [it.key()]).build();
    let pods =
        worker.feed::<Pod>(Feed::new("v1", "Pod")).index("namespace", |it| [it.namespace.clone()]).build();
    let service = async |host| worker.run(host, move |cx| decide(cx, &namespaces, &pods)).await;
    Process::from_args().run(NAME, service).await
}
