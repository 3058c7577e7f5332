//! `kubebus manifests publish`: keeps a static pod directory on the bus.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use kubebus_runtime::{
    Host, Selector,
    bus::{Backoff, Error, Role, duration_within},
    telemetry::Check,
};
use notify::{
    EventKind, RecommendedWatcher, RecursiveMode, Watcher,
    event::{AccessKind, AccessMode},
};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::timeout,
};

use crate::published::{
    Files, IDENTITY, Problem, REFRESH, Scope,
    directory::{Directory, MOVED, Occasion},
    store::Store,
};

/// An editor saves in several steps, so the directory is read once it has been still for this long.
pub(crate) const STILL: Duration = Duration::from_millis(100);
/// How often a reading is repeated because an event overtook it.
const MAX_DELAYS: usize = 5;
const RETRY_UNREADABLE: Duration = Duration::from_secs(1);
/// How often another NATS server is tried while writes fail. Each try is a new connection, from every node.
const LOOK_ELSEWHERE_EVERY: Duration = Duration::from_secs(5);
/// A reading that takes longer, as on a hung mount, makes the directory unreadable until it ends.
const READ_TIME: Duration = Duration::from_secs(60);

/// The flags of `kubebus manifests publish`.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "publish")]
#[command(next_help_heading = "Manifests", group = clap::ArgGroup::new("scope").required(true))]
#[non_exhaustive]
pub struct Options {
    /// The kubelet's staticPodPath: a directory, or one file
    #[arg(long, env = "KUBEBUS_DIR", value_name = "PATH")]
    pub dir: PathBuf,
    /// Publish for this node
    #[arg(long, env = "KUBEBUS_NODE", group = "scope", value_parser = crate::node_name, value_name = "NAME")]
    pub node: Option<String>,
    /// Publish for every node whose labels match
    #[arg(long, env = "KUBEBUS_NODE_SELECTOR", group = "scope", value_parser = selector, value_name = "SELECTOR")]
    pub node_selector: Option<Selector>,
    /// How often to read the directory when no file event comes
    #[arg(long, env = "KUBEBUS_SCAN_INTERVAL", default_value = "20s", value_parser = duration_within("100ms"..="1h"), value_name = "DURATION")]
    pub scan_interval: Duration,
}

fn selector(text: &str) -> Result<Selector, String> {
    let selector: Selector = text.parse().map_err(|error| format!("{error}"))?;
    if selector.is_empty() {
        Err("it is empty; for every node, use kubernetes.io/hostname".into())
    } else {
        Ok(selector)
    }
}

/// The latest reading, if there has been one.
type Reading = Option<Arc<Result<Files, String>>>;

/// Publishes until the host shuts down.
pub async fn run(host: Host, options: Options) -> Result<(), Error> {
    let scope = match (options.node, options.node_selector) {
        (Some(node), None) => Scope::Node(node),
        (None, Some(selector)) => Scope::Selector(selector.to_string()),
        _ => return Err(Error::Config("give either --node or --node-selector".into())),
    };
    let path = std::path::absolute(&options.dir)
        .map_err(|error| Error::Config(format!("invalid --dir: {error}")))?;
    let path = PathBuf::from_iter(path.components());
    let origin = format!("{}:{}", nix::unistd::gethostname().unwrap_or_default().display(), path.display());
    let published = host.health.check("manifests: published");
    let Some(bus) = host.connect(IDENTITY, Role::Worker).await? else { return Ok(()) };
    tracing::info!("publishing {} for {scope}", path.display());

    let mut store = Store::new(&bus, scope, origin);
    let (readings, latest) = watch::channel(None);
    tokio::select! {
        () = host.shutdown.cancelled() => {}
        never = keep_reading(&path, options.scan_interval, readings) => match never {},
        never = keep_written(&mut store, latest, &published) => match never {},
    }
    if let Err(error) = store.stop().await {
        tracing::debug!("the index is left to age: {error}");
    }
    Ok(())
}

async fn keep_written(
    store: &mut Store,
    mut latest: watch::Receiver<Reading>,
    published: &Check,
) -> Infallible {
    let mut backoff = Backoff::up_to(Duration::from_secs(1));
    // A worker trusts an index only once it sees a refresh, so the first few come early.
    let mut refresh = REFRESH / 8;
    let mut next_look = Instant::now();
    loop {
        let reading = latest.borrow_and_update().clone();
        if let Some(reading) = reading {
            if let Err(error) = store.write(&reading).await {
                published.fail(format_args!("{error}; retrying"));
                refresh = REFRESH / 8;
                if Instant::now() >= next_look {
                    store.leave_if_cut_off().await;
                    next_look = Instant::now() + LOOK_ELSEWHERE_EVERY;
                }
                backoff.wait().await;
                continue;
            }
            backoff.reset();
            match &*reading {
                Err(cause) if cause == MOVED => published.stuck(cause),
                _ => published.pass(),
            }
        }
        _ = timeout(refresh, latest.changed()).await;
        refresh = (refresh * 2).min(REFRESH);
    }
}

async fn keep_reading(path: &Path, interval: Duration, readings: watch::Sender<Reading>) -> Infallible {
    let directory = Arc::new(Mutex::new(Directory::new(path.into())));
    let mut events = Events::new();
    let mut next_scan = Instant::now();
    loop {
        let occasion = if Instant::now() >= next_scan { Occasion::Scan } else { Occasion::Event };
        if occasion == Occasion::Scan {
            next_scan = Instant::now() + interval;
        }
        let mut delays = 0;
        let reading = loop {
            events.watch(path);
            let reading = read(&directory, occasion, path, &readings).await;
            // A file that was renamed during the reading may be in it under neither name.
            if delays == MAX_DELAYS || !events.arrives_within(STILL / 10).await {
                break reading;
            }
            delays += 1;
            tokio::time::sleep(STILL).await;
        };
        let until_scan = next_scan.saturating_duration_since(Instant::now());
        let wait = if reading.is_ok() { until_scan } else { until_scan.min(RETRY_UNREADABLE) };
        announce(path, reading, &readings);
        if events.arrives_within(wait).await {
            events.wait_until_still().await;
        }
    }
}

async fn read(
    directory: &Arc<Mutex<Directory>>,
    occasion: Occasion,
    path: &Path,
    readings: &watch::Sender<Reading>,
) -> Result<Files, String> {
    let directory = directory.clone();
    let mut reading = tokio::task::spawn_blocking(move || directory.lock().read(occasion, Instant::now()));
    loop {
        match timeout(READ_TIME, &mut reading).await {
            // A panic in the reading makes the directory unreadable, so nothing is concluded from it.
            Ok(ended) => return ended.map_err(|error| error.to_string())?,
            Err(_) => announce(path, Err(format!("reading it takes more than {READ_TIME:?}")), readings),
        }
    }
}

/// Passes on a reading that differs from the last, and logs what is new in it.
fn announce(path: &Path, reading: Result<Files, String>, readings: &watch::Sender<Reading>) {
    let before = readings.borrow().clone();
    if before.as_deref() == Some(&reading) {
        return;
    }
    match &reading {
        Err(cause) => tracing::warn!("cannot read {}: {cause}", path.display()),
        Ok(files) => {
            let before = before.as_deref().and_then(|before| before.as_ref().ok());
            for (name, file) in files {
                let old = before.and_then(|before| before.get(name)).map(|old| &old.problem);
                match file.problem.as_ref().filter(|_| old != Some(&file.problem)) {
                    Some(Problem::Broken(cause) | Problem::Unreadable(cause)) => {
                        tracing::warn!(file = file.name, "{cause}")
                    }
                    Some(Problem::Oversized(_)) => {
                        tracing::warn!(file = file.name, "the pod is too large to publish")
                    }
                    None => {}
                }
            }
            tracing::info!(files = files.len(), "read {}", path.display());
        }
    }
    readings.send_replace(Some(Arc::new(reading)));
}

/// File events, merged into one signal. Without them, scans still find every change.
struct Events {
    watcher: Option<RecommendedWatcher>,
    signal: Arc<Notify>,
}

impl Events {
    fn new() -> Self {
        let signal = Arc::new(Notify::new());
        let sender = signal.clone();
        let watcher = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
            // Our own reading raises access events.
            let written = AccessKind::Close(AccessMode::Write);
            if !matches!(event.map(|event| event.kind), Ok(EventKind::Access(access)) if access != written) {
                sender.notify_one();
            }
        });
        let watcher = watcher.inspect_err(|error| tracing::warn!("no file events, so only scans: {error}"));
        Self { watcher: watcher.ok(), signal }
    }

    /// Watches whatever is at `path` now, which may have been replaced or may have just appeared.
    fn watch(&mut self, path: &Path) {
        if let Some(Err(error)) =
            self.watcher.as_mut().map(|watcher| watcher.watch(path, RecursiveMode::NonRecursive))
        {
            tracing::debug!("no file events for {}: {error}", path.display());
        }
    }

    async fn arrives_within(&self, time: Duration) -> bool {
        timeout(time, self.signal.notified()).await.is_ok()
    }

    async fn wait_until_still(&self) {
        let began = Instant::now();
        while self.arrives_within(STILL).await && began.elapsed() < STILL * 20 {}
    }
}
