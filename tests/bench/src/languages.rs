//! The pod counter in Rust, Python and Go, beside the same job in kopf.

use std::{ffi::OsString, fs, path::Path, time::Duration};

use futures::{StreamExt, stream};
use kubebus_sandbox::{Api, Builder, PATIENCE, Sandbox, Service, eventually_within, tools};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use crate::compare::{
    figure::Samples,
    pods::pod,
    stage::{cpu, megabytes, pipeline, total},
};

const NAME: &str = "bench-counter";
const COUNT: &str = "/metadata/annotations/example.com~1running-pods";
const CONTENDERS: [&str; 4] = ["Rust", "Python", "Go", "kopf"];
/// The CPU seconds in a second below which a contender has finished loading.
const IDLE: f64 = 0.03;
const CHANGED_NAMESPACES: usize = 200;
const LONGEST_START: Duration = Duration::from_secs(900);

#[derive(clap::Args)]
pub struct Args {
    /// How many pods.
    #[arg(long, default_value_t = 20_000)]
    pods: usize,
    /// How many namespaces they are spread over.
    #[arg(long, default_value = "200")]
    namespaces: std::num::NonZeroUsize,
    /// The turns that each contender gets.
    #[arg(long, default_value = "3")]
    runs: std::num::NonZeroUsize,
}

/// A missed target is reported, and is no failure.
pub async fn run(sandbox: Builder, Args { pods, namespaces, runs }: Args) -> bool {
    let (sandbox, namespaces) = (sandbox.start().await, namespaces.get());
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let rust =
        tools::cargo_build(&["--example=my-pod-counter"], "my-pod-counter").expect("build the Rust worker");
    let python = tools::python_worker(&repository.join("examples/pod-counter.py")).expect("find Python");
    let go = [OsString::from(
        tools::go_build("examples/go/pod-counter", sandbox.dir()).expect("build the Go worker"),
    )];
    let kopf = tools::python(&["../../tests/contenders/kopf/requirements.txt"]).expect("install kopf");
    let handlers = repository.join("tests/contenders/kopf/pod_counter.py");
    create(sandbox.api(), pods, namespaces).await;

    let mut figures = <[[Samples; 4]; 4]>::default();
    for who in [0, 1, 2, 3].repeat(runs.get()) {
        let shared = if CONTENDERS[who] == "kopf" {
            sandbox.nats().wipe().await;
            Vec::new()
        } else {
            pipeline(&sandbox).await
        };
        let contender = match CONTENDERS[who] {
            "Rust" => sandbox.command(&rust, [""; 0]),
            "Python" => sandbox.worker(NAME, &python),
            "Go" => sandbox.worker(NAME, &go),
            _ => sandbox
                .command(
                    kopf.join("python"),
                    ["-m", "kopf", "run", "--standalone", "--all-namespaces", "--quiet"],
                )
                .arg(&handlers),
        };
        let contender = contender.spawn();
        let times = turn(&sandbox, &contender, namespaces.min(CHANGED_NAMESPACES)).await;
        let own = megabytes(&contender) + children_megabytes(&contender);
        let all = own + total(megabytes, &shared, (!shared.is_empty()).then_some(&sandbox));
        eprintln!("{}: {:.2} ms, {own:.0} MB", CONTENDERS[who], times.median());
        for (samples, value) in figures[who].iter_mut().zip([times.median(), times.percentile(99), own, all])
        {
            samples.push(value);
        }
    }
    println!(
        "| | p50, ms | Ratio to Rust | p99, ms | Memory, MB | With the watcher, the writer and NATS |\n|---|---|---|---|---|---|"
    );
    for (name, [median, tail, own, all]) in CONTENDERS.iter().zip(&figures) {
        let ratio = median.median() / figures[0][0].median();
        println!("| {name} | {median} | {ratio:.2} | {tail} | {own} | {all} |");
    }
    true
}

async fn create(api: &Api, pods: usize, namespaces: usize) {
    for number in 0..namespaces {
        api.create_namespace(&format!("n{number}")).await;
    }
    let create = async |number| {
        let mut pod = pod(number);
        pod["metadata"]["namespace"] = format!("n{}", number % namespaces).into();
        api.create(pod).await;
    };
    stream::iter(0..pods.max(namespaces)).for_each_concurrent(16, create).await;
}

/// The memory of the worker that `kubebus run` started.
fn children_megabytes(runtime: &Service) -> f64 {
    let field = |status: &str, name: &str| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u32>().ok())
    };
    let processes = fs::read_dir("/proc").expect("list the processes").flatten();
    let statuses = processes.filter_map(|process| fs::read_to_string(process.path().join("status")).ok());
    let children = statuses.filter(|status| field(status, "PPid:") == Some(runtime.pid()));
    children
        .filter_map(|status| field(&status, "VmRSS:"))
        .map(|kibibytes| f64::from(kibibytes) * 1024e-6)
        .sum()
}

/// Starts and stops one pod in each of the first namespaces, one change at a time. Gives the milliseconds from just
/// before each change until the new count arrives on a watch.
async fn turn(sandbox: &Sandbox, contender: &Service, namespaces: usize) -> Samples {
    let api = sandbox.api();
    let set = async |number: usize, running: bool| {
        let status = json!({"status": {"phase": if running { "Running" } else { "Pending" }}});
        api.patch_status("v1", "Pod", &format!("n{number}/pod-{number}"), status).await;
    };
    for (running, count) in [(true, "1"), (false, "0")] {
        set(0, running).await;
        eventually_within("the contender to work", LONGEST_START, async || {
            api.field("v1", "Namespace", "n0", COUNT).await == count
        })
        .await;
    }
    eventually_within("the contender to rest", LONGEST_START, async || {
        let before = cpu(contender);
        sleep(Duration::from_secs(1)).await;
        cpu(contender) - before < IDLE
    })
    .await;

    let (mut events, mut times) = (api.watch("v1", "Namespace", "").await, Samples::default());
    for (running, count) in [(true, "1"), (false, "0")] {
        for number in 0..namespaces {
            sleep(Duration::from_millis(20)).await;
            let is_counted = |event: &Value| {
                let object = &event["object"];
                object["metadata"]["name"] == format!("n{number}")
                    && object.pointer(COUNT).is_some_and(|it| it == count)
            };
            let began = Instant::now();
            let counted = async {
                while !is_counted(&events.next().await.expect("the watch to go on")) {}
                began.elapsed()
            };
            let (took, ()) = tokio::join!(timeout(PATIENCE, counted), set(number, running));
            times.push(took.expect("the count to change").as_secs_f64() * 1e3);
        }
    }
    times
}
