//! Starting the contenders, and reading what they use.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use futures::{StreamExt, stream};
use kubebus_sandbox::{Api, Builder, PATIENCE, Process, Sandbox, Service, eventually, tools};
use tokio::time::{Instant, sleep, sleep_until};

/// Only a rate that the API server cannot take has this many changes under way.
const MOST_AT_ONCE: usize = 128;

pub struct Setup {
    pub sandbox: Builder,
    pub runs: usize,
}

fn beside_this_program(name: &str) -> PathBuf {
    std::env::current_exe().expect("find this program").with_file_name(name)
}

/// The program with the kube-rs controllers and the workers.
pub static RUST: LazyLock<PathBuf> = LazyLock::new(|| beside_this_program("kubebus-contender"));

/// The program with the controller-runtime controllers. It is built on first use.
pub static GO: LazyLock<PathBuf> = LazyLock::new(|| {
    let (program, mut go) = (beside_this_program("go-contender"), tools::go().expect("find Go"));
    go.args(["build", "-o"])
        .arg(&program)
        .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../contenders/go"));
    assert!(go.status().expect("run go").success(), "cannot build the Go contender");
    program
});

/// Drops a program from the page cache. A file that was just written is cached in large pieces, which Linux maps
/// whole. That adds up to 10 MB to a process's resident memory, depending on which linker wrote it, and when.
pub fn uncache(program: &Path) {
    let file = fs::File::open(program).expect("open a program");
    file.sync_all().expect("flush a program");
    #[cfg(target_os = "linux")]
    nix::fcntl::posix_fadvise(&file, 0, 0, nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED)
        .expect("drop a program from the cache");
}

/// The watcher and the writer, on a NATS that has just started with nothing stored.
pub async fn pipeline(sandbox: &Sandbox) -> Vec<Service> {
    pipeline_with(sandbox, &[]).await
}

/// As [`pipeline`], with more flags for the writer.
pub async fn pipeline_with(sandbox: &Sandbox, writer_flags: &[&str]) -> Vec<Service> {
    sandbox.nats().wipe().await;
    let writer = sandbox
        .kubebus(["writer", "--write-budget=off", "--allow-worker=bench-*,my-*"].iter().chain(writer_flags));
    vec![sandbox.kubebus(["watcher"]).start().await, writer.start().await]
}

/// Waits, to within a few milliseconds, until a contender has loaded its caches.
pub async fn loaded(contender: &Service) {
    let began = Instant::now();
    while !contender.log().lines().any(|line| line == "loaded") {
        assert!(contender.is_running() && began.elapsed() < PATIENCE, "{} did not load", contender.name());
        sleep(Duration::from_millis(5)).await;
    }
}

/// The passes that a worker has finished.
pub async fn passes(worker: &Service) -> f64 {
    worker.metrics().await.sum("kubebus_reconciles_total", &[("outcome", "done")])
}

/// Waits until a worker is ready and has finished this many passes.
pub async fn passed(worker: &Service, count: usize) {
    worker.ready().await;
    eventually("a pass over every key", async || passes(worker).await >= count as f64).await;
}

/// The Lease updates that the API server has accepted.
pub async fn renewals(api: &Api) -> f64 {
    api.metrics()
        .await
        .sum("apiserver_request_total", &[("resource", "leases"), ("verb", "PUT"), ("code", "200")])
}

/// The seconds of CPU that a process's threads have had, finer than the kernel's ticks.
pub fn cpu(process: &Process) -> f64 {
    let threads = fs::read_dir(format!("/proc/{}/task", process.pid())).expect("list a process's threads");
    let nanoseconds = threads.flatten().filter_map(|thread| {
        fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
    });
    nanoseconds.sum::<f64>() / 1e9
}

pub fn megabytes(process: &Process) -> f64 {
    process.rss() as f64 / 1e6
}

/// The sum of a reading over some services, and over NATS if they are kubebus's.
pub fn total(read: fn(&Process) -> f64, services: &[Service], nats: Option<&Sandbox>) -> f64 {
    let servers = nats.into_iter().flat_map(|sandbox| sandbox.nats().nodes());
    servers.map(|server| read(&server.process())).sum::<f64>()
        + services.iter().map(|service| read(service)).sum::<f64>()
}

/// Starts `change(n)` for each number, `rate` a second, whether or not the earlier ones have ended.
pub async fn at_rate(rate: f64, numbers: std::ops::Range<usize>, change: impl AsyncFn(usize)) {
    let began = Instant::now();
    let due = stream::iter(numbers.zip(0u32..)).then(async |(number, turn)| {
        sleep_until(began + Duration::from_secs_f64(f64::from(turn) / rate)).await;
        number
    });
    due.for_each_concurrent(MOST_AT_ONCE, |number| change(number)).await;
}
