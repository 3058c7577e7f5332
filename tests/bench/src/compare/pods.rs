//! Pod controllers, each of which copies one label to an annotation.

use std::ops::Range;
use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, stream};
use http::Method;
use kubebus_sandbox::{Api, Sandbox, Service, eventually_eq};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::figure::{Figure, Samples, Target};
use super::stage::{GO, RUST, Setup, at_rate, cpu, loaded, megabytes, passed, pipeline, total};

const PODS: usize = 20_000;
const COLD_START_PODS: usize = 50_000;
const JOBS: usize = 5;
const CHANGES: usize = 1000;
/// One change in this many needs a controller's answer.
const ASK_EVERY: usize = 20;
/// The CPU seconds in half a second below which controllers have finished their first passes.
const IDLE: f64 = 0.05;
const METADATA_ONLY: &str = "the same, metadata only";

#[derive(Clone, Copy, PartialEq)]
enum Contender {
    Kubebus,
    Go,
    /// controller-runtime with a cache of metadata alone, which is all that this job reads.
    GoMetadata,
    KubeRs,
}

impl Contender {
    fn spawn(self, sandbox: &Sandbox, job: usize) -> Service {
        let (program, command) = match self {
            Self::Kubebus => (&*RUST, "worker-pods"),
            Self::Go => (&*GO, "pods"),
            Self::GoMetadata => (&*GO, "pod-metadata"),
            Self::KubeRs => (&*RUST, "direct-pods"),
        };
        sandbox.command(program, [command, &format!("bench-{job}")]).spawn()
    }

    async fn start(self, sandbox: &Sandbox, jobs: usize) -> Vec<Service> {
        let controllers = Vec::from_iter((0..jobs).map(|job| self.spawn(sandbox, job)));
        join_all(controllers.iter().map(loaded)).await;
        controllers
    }
}

pub async fn run(setup: &Setup) -> Vec<Figure> {
    let sandbox = setup.sandbox.clone().api_server_arg("--profiling=true").start().await;
    create(sandbox.api(), 0..PODS).await;
    let mut figures = five_controllers(&sandbox, setup.runs).await;
    create(sandbox.api(), PODS..COLD_START_PODS).await;
    figures.extend(cold_starts(&sandbox, setup.runs).await);
    figures
}

async fn five_controllers(sandbox: &Sandbox, runs: usize) -> Vec<Figure> {
    let [mut memory, mut churning, mut added, mut own, mut restarting] = <[[Samples; 3]; 5]>::default();
    for run in 0..runs {
        let alone = server_cpu(sandbox, churn(sandbox.api(), run * 4, false)).await.0;
        for (who, contender) in
            [Contender::Kubebus, Contender::Go, Contender::GoMetadata].into_iter().enumerate()
        {
            let nats = (contender == Contender::Kubebus).then_some(sandbox);
            let shared = if nats.is_some() { pipeline(sandbox).await } else { Vec::new() };
            let controllers = contender.start(sandbox, JOBS).await;
            join_all(controllers.iter().filter(|_| nats.is_some()).map(|worker| passed(worker, PODS))).await;
            let read = |what| total(what, &shared, nats) + total(what, &controllers, None);
            let (mut earlier, mut now) = (0.0, read(cpu));
            while earlier + IDLE < now {
                sleep(Duration::from_millis(500)).await;
                (earlier, now) = (now, read(cpu));
            }
            let measured = async {
                let before = read(cpu);
                churn(sandbox.api(), run * 4 + 1 + who, true).await;
                read(cpu) - before
            };
            let (server, used) = server_cpu(sandbox, measured).await;
            churning[who].push(server * 1e3 / CHANGES as f64);
            added[who].push((server - alone) * 1e3 / CHANGES as f64);
            own[who].push(used * 1e3 / CHANGES as f64);
            memory[who].push(read(megabytes));
            if nats.is_some() {
                let each = Vec::from_iter(
                    shared.iter().chain(&controllers).map(|service| megabytes(service).round()),
                );
                eprintln!(
                    "MB: NATS {:.0}; watcher, writer and workers {each:?}",
                    total(megabytes, &[], nats)
                );
            }
            drop(controllers);
            restarting[who].push(server_cpu(sandbox, contender.start(sandbox, JOBS)).await.0);
        }
    }
    let works = [
        ("memory, MB", memory, [Some(0.25); 2]),
        ("API server CPU for a change, ms", churning, [None; 2]),
        ("the part of that which they add, ms", added, [None; 2]),
        ("own CPU for a change, ms", own, [None; 2]),
        ("API server CPU to restart all, s", restarting, [Some(0.1), None]),
    ];
    let figures = works.map(|(work, [ours, whole, metadata], limits)| {
        let figure = |name, theirs, limit: Option<f64>| Figure {
            target: limit.map(Target::AtMost),
            ..Figure::new(format!("Five pod controllers: {work}"), &ours).beside(name, theirs)
        };
        [figure("controller-runtime", &whole, limits[0]), figure(METADATA_ONLY, &metadata, limits[1])]
    });
    figures.into_iter().flatten().collect()
}

async fn cold_starts(sandbox: &Sandbox, runs: usize) -> Vec<Figure> {
    let timed = async |contender: Contender| {
        let starting = async {
            let began = Instant::now();
            (contender.start(sandbox, 1).await, began.elapsed())
        };
        server_cpu(sandbox, starting).await.1.1.as_secs_f64()
    };
    let (mut first, mut times) = <(Samples, [Samples; 4])>::default();
    for _ in 0..runs {
        let _pipeline = pipeline(sandbox).await;
        first.push(timed(Contender::Kubebus).await);
        for contender in [Contender::Kubebus, Contender::Go, Contender::GoMetadata, Contender::KubeRs] {
            times[contender as usize].push(timed(contender).await);
        }
    }
    let figure =
        |name, who: usize| Figure::new("Cold start over 50,000 pods, s", &times[0]).beside(name, &times[who]);
    vec![
        figure("controller-runtime", 1).target(Target::AtMost(0.167)),
        figure(METADATA_ONLY, 2),
        figure("kube-rs", 3).target(Target::AtMost(0.2)),
        Figure::new("The same on an empty bus, s", &first)
            .beside("controller-runtime", &times[1])
            .target(Target::AtMost(1.5)),
    ]
}

/// The API server's CPU seconds during `work`. It collects its garbage first: one collection costs as much
/// as hundreds of changes, and would fall on whichever contender's turn it was.
async fn server_cpu<T>(sandbox: &Sandbox, work: impl Future<Output = T>) -> (f64, T) {
    sandbox
        .api()
        .request(Method::GET, "/debug/pprof/heap?gc=1&debug=1", None)
        .await
        .expect("collect garbage");
    let server = sandbox.control_plane().api_server();
    let before = cpu(&server);
    let outcome = work.await;
    (cpu(&server) - before, outcome)
}

/// Relabels pods that no other turn touches, and waits for the last answers.
async fn churn(api: &Api, turn: usize, asking: bool) {
    let numbers = turn * CHANGES..(turn + 1) * CHANGES;
    let key = |number| format!("default/pod-{}", number % PODS);
    let job =
        |number: usize| (asking && number.is_multiple_of(ASK_EVERY)).then_some(number / ASK_EVERY % JOBS);
    at_rate(100.0, numbers.clone(), async |number| {
        let label = job(number).map_or("churn".into(), |job| format!("ask/bench-{job}"));
        api.patch("v1", "Pod", &key(number), json!({"metadata": {"labels": {label: number.to_string()}}}))
            .await;
    })
    .await;
    for (number, job) in numbers.rev().filter_map(|number| Some((number, job(number)?))).take(JOBS) {
        let (key, answer) = (key(number), format!("/metadata/annotations/answer~1bench-{job}"));
        eventually_eq("an answer", number.to_string(), async || api.field("v1", "Pod", &key, &answer).await)
            .await;
    }
}

async fn create(api: &Api, numbers: Range<usize>) {
    stream::iter(numbers).for_each_concurrent(16, async |number| drop(api.create(pod(number)).await)).await;
}

/// About 4 kB as the API server gives it in JSON.
pub fn pod(number: usize) -> Value {
    let probe = json!({"httpGet": {"path": "/healthz", "port": 8080}, "periodSeconds": 5});
    let variables = ["LOG_LEVEL", "DATABASE_HOST", "CACHE_HOST", "REGION"]
        .map(|name| json!({"name": name, "value": "some-value"}));
    let container = json!({
        "name": "web",
        "image": "example.com/shop/web:1.42.0",
        "args": ["--port=8080", "--config=/etc/web/config.yaml"],
        "env": variables,
        "ports": [{"name": "http", "containerPort": 8080}],
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "256Mi"}},
        "readinessProbe": probe,
        "livenessProbe": probe,
        "volumeMounts": [{"name": "config", "mountPath": "/etc/web"}],
    });
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": format!("pod-{number}"),
            "labels": {"app": "web", "tier": "front", "group": (number / 100).to_string()},
            "annotations": {"example.com/team": "shop"},
        },
        "spec": {
            "nodeName": "node-0",
            "containers": [container],
            "volumes": [{"name": "config", "configMap": {"name": "web"}}],
        },
    })
}
