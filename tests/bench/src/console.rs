//! The console, over a system with very many feeds and failing keys.

use clap::Parser;
use kubebus_runtime::{Feed, Halt, Host, Process, Worker, telemetry::Health};
use kubebus_sandbox::{Builder, Port, eventually_within, http_get};
use tokio::time::{Duration, Instant, sleep};

const PAGES: [&str; 5] = ["/", "/feeds", "/workers/crowd", "/workers/crowd?q=key-99", "/audit"];
const ROUNDS: usize = 40;
const SLOWEST_ALLOWED: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// How many feeds.
    #[arg(long, default_value_t = 1000)]
    feeds: usize,
    /// How many failing keys.
    #[arg(long, default_value_t = 10_000)]
    keys: usize,
}

pub async fn run(sandbox: Builder, Args { feeds, keys }: Args) -> bool {
    let sandbox = sandbox.start().await;
    let timeout = "--member-timeout=20s";
    let _watcher = sandbox.kubebus(["watcher", timeout]).start().await;
    let _writer = sandbox.kubebus(["writer", "--allow-worker=crowd", timeout]).start().await;
    let mut worker = Worker::new("crowd", "1");
    for number in 0..feeds {
        worker
            .feed::<serde_json::Value>(Feed::new("v1", "ConfigMap").namespace(&format!("n{number}")))
            .build();
    }
    (0..keys).for_each(|number| worker.handle().add_key(format!("key-{number}").into()));
    let process = Process::parse_from(["crowd", "--nats-url", &sandbox.nats_url(), timeout]);
    let host = Host::new(process.bus, process.member, Health::default(), Default::default());
    tokio::spawn(worker.run(host, |cx| Err(Halt::failed(format_args!("{} is out of luck", cx.key())))));

    let port = Port::reserve();
    let console = sandbox.kubebus(["console", "--addr", &port.to_string()]).start().await;
    let get = async |path: &str| http_get(&format!("http://{port}{path}")).await;
    let is_whole = |page: String| {
        page.contains(&format!("{keys} failing")) && page.contains(&format!("{} more feeds", feeds - 17))
    };
    eventually_within("the whole picture", Duration::from_secs(300), async || {
        get("/").await.is_ok_and(is_whole)
    })
    .await;

    let (began, cpu_before) = (Instant::now(), console.cpu_time());
    let mut times = PAGES.map(|_| Vec::new());
    let mut sizes = PAGES.map(|_| 0);
    let mut stale = 0;
    for _ in 0..ROUNDS {
        for (index, path) in PAGES.iter().enumerate() {
            let asked = Instant::now();
            let page = get(path).await.expect("get a page");
            times[index].push(asked.elapsed());
            sizes[index] = page.len();
            stale += usize::from(page.contains("NATS is away or slow") || page.contains("do not answer"));
        }
        sleep(Duration::from_secs(1)).await;
    }
    for ((path, times), size) in PAGES.iter().zip(&mut times).zip(sizes) {
        times.sort();
        println!(
            "{path:<26} median {:>8.1?}  slowest {:>8.1?}  {:>3} KiB",
            times[ROUNDS / 2],
            times[ROUNDS - 1],
            size >> 10
        );
    }
    let cores = (console.cpu_time() - cpu_before).div_duration_f64(began.elapsed());
    println!(
        "the console took {cores:.2} cores and at most {} MiB; {stale} pages were not current",
        console.peak_rss() >> 20
    );
    stale == 0 && times.iter().flatten().all(|time| *time < SLOWEST_ALLOWED)
}
