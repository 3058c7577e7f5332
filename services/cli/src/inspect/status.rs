//! `kubebus status`.

use std::{collections::BTreeSet, io::IsTerminal, process::ExitCode, time::Duration};

use kubebus_protocol::{Name, inspect::Level, member::IMPAIRED, shard::SHARDS};
use serde::Serialize;

use super::{
    Common, Format, checks, keys,
    print::{self, Page},
    snapshot::{CORE, Service, Snapshot, State},
    subscriptions,
};
use crate::Error;

const REFRESH: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[2J";

#[derive(clap::Args)]
#[group(id = "status")]
pub struct Options {
    /// Only this worker, subscription or other service, with its replicas [default: all]
    worker: Option<Name>,
    #[command(flatten)]
    repeat: Repeat,
    #[command(flatten)]
    common: Common,
}

#[derive(Clone, Copy, clap::Args)]
#[group(id = "repeat")]
pub struct Repeat {
    /// Print it again every two seconds
    #[arg(short, long, env = "KUBEBUS_WATCH")]
    watch: bool,
}

impl Repeat {
    /// Prints what `read` gives, once or through every outage. The exit code says whether it `is_whole`.
    pub async fn print<T: Serialize>(
        self,
        format: Format,
        read: impl AsyncFn() -> Result<T, Error>,
        text: impl Fn(&T) -> Page,
        is_whole: impl Fn(&T) -> bool,
    ) -> Result<ExitCode, Error> {
        if !self.watch {
            let value = read().await?;
            format.print(&value, || text(&value))?;
            return Ok(if is_whole(&value) { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        loop {
            let value = read().await;
            if format == Format::Text && std::io::stdout().is_terminal() {
                print::write(CLEAR_SCREEN)?;
            }
            match value {
                Ok(value) if format == Format::Text => {
                    let heading = format!("{:.0}\n", jiff::Timestamp::now());
                    print::write([&heading, text(&value).text(), "\n"].concat().as_bytes())?;
                }
                Ok(value) => format.print_one(&value, Page::default)?,
                Err(error) if error.is::<kubebus_bus::Error>() => {
                    print::remark(format_args!("cannot read the bus: {error}"))
                }
                Err(error) => print::remark(error),
            }
            tokio::time::sleep(REFRESH).await;
        }
    }
}

pub async fn run(Options { worker, repeat, common }: Options) -> Result<ExitCode, Error> {
    let bus = common.connect().await?;
    let read = async || {
        let mut snapshot = Snapshot::now(&bus).await?;
        if let Some(worker) = &worker {
            snapshot.named(worker.as_str())?;
            snapshot.narrow(worker.as_str());
        }
        Ok(snapshot)
    };
    let text = |snapshot: &Snapshot| page(snapshot, worker.is_some());
    repeat.print(common.output, read, text, |snapshot| snapshot.unreadable.is_empty()).await
}

fn join(parts: impl IntoIterator<Item: ToString>, separator: &str) -> String {
    Vec::from_iter(parts.into_iter().map(|part| part.to_string())).join(separator)
}

fn service_row(service: &Service) -> [String; 8] {
    let others = [State::Cold, State::Silent, State::Shadow];
    let others = others.into_iter().map(|state| (service.replicas_in(state).count(), state.word()));
    let others =
        join(others.filter(|(count, _)| *count > 0).map(|(count, word)| format!(" +{count} {word}")), "");
    let shards = service.shards.map(|owned| match service.running().count() {
        0 | 1 => format!("{owned}/{SHARDS}"),
        _ => format!("{owned}/{SHARDS} ({})", join(service.running().map(|replica| replica.claims), "+")),
    });
    let traffic = &service.last_minute;
    let rate =
        |count: u64| if CORE.contains(&service.name.as_str()) { String::new() } else { count.to_string() };
    [
        service.name.clone(),
        format!("{}{others}", service.replicas_in(State::Active).count()),
        join(BTreeSet::from_iter(service.running().map(|replica| &replica.version)), ","),
        shards.unwrap_or_default(),
        rate(traffic.writes),
        rate(traffic.heartbeats),
        join(traffic.refusals.iter().map(|(code, count)| format!("{count} {code}")), ", "),
        keys::counts(&service.keys),
    ]
}

fn page(snapshot: &Snapshot, is_of_one: bool) -> Page {
    let mut page = Page::default();
    page.table(
        ["SERVICE", "REPLICAS", "VERSION", "SHARDS", "WRITES/MIN", "HEARTBEATS/MIN", "REFUSED/MIN", "KEYS"],
        snapshot.services.iter().map(service_row),
    );
    let replicas =
        snapshot.services.iter().filter(|_| is_of_one).flat_map(|service| &service.replicas).map(|replica| {
            let trouble = replica.details.get(IMPAIRED).cloned().unwrap_or_default();
            [
                replica.id.clone(),
                replica.state.word().into(),
                replica.version.clone(),
                replica.claims.to_string(),
                trouble,
            ]
        });
    page.table(["REPLICA", "STATE", "VERSION", "CLAIMS", "IMPAIRED"], replicas);
    let feeds = snapshot.feeds.iter().map(|feed| {
        let age = feed.mark_age_seconds.map(|age| format!("{age:.1}s")).unwrap_or_default();
        [
            feed.name(),
            feed.state.into(),
            feed.objects.to_string(),
            age,
            feed.lag.to_string(),
            feed.readers.join(","),
        ]
    });
    page.table(["FEED", "STATE", "OBJECTS", "MARK", "LAG", "READERS"], feeds);
    subscriptions::table(&mut page, &snapshot.subscriptions);
    let pools = snapshot.pools.iter().map(|pool| {
        let term = join(pool.term, "");
        let candidates = pool.candidates.len().to_string();
        [pool.pool.clone(), pool.version.clone(), pool.leader.clone(), term, candidates, pool.lease.clone()]
    });
    page.table(["POOL", "VERSION", "LEADER", "TERM", "CANDIDATES", "LEASE"], pools);

    let troubled = snapshot.feeds.iter().filter(|feed| feed.state != "not-served" && !feed.detail.is_empty());
    let mut notes = snapshot.guards.lines();
    notes.extend(snapshot.services.iter().flat_map(checks::key_troubles).map(|(message, _)| message));
    notes.extend(troubled.map(|feed| format!("feed {} is {}: {}", feed.name(), feed.state, feed.detail)));
    let findings = snapshot.subscriptions.iter().flat_map(|subscription| subscription.findings());
    notes.extend(findings.filter(|finding| finding.level != Level::Ok).map(|finding| finding.message));
    let troubled = snapshot.pools.iter().filter(|pool| !pool.problem.is_empty());
    notes.extend(troubled.map(|pool| format!("pool {}: {}", pool.pool, pool.problem)));
    notes.extend(snapshot.unreadable.iter().map(|what| format!("cannot read {what}")));
    if !is_of_one && snapshot.services.iter().all(|service| service.running().count() == 0) {
        notes.push(format!(
            "nothing is running for the cluster {:?}; check --cluster and NATS_URL",
            snapshot.cluster
        ));
    }
    if !notes.is_empty() {
        page.gap();
    }
    notes.iter().for_each(|note| page.line(note));
    page
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::snapshot::Replica, *};

    #[test]
    fn a_row_counts_only_running_replicas_as_such() {
        let replica = |state, version: &str, claims| Replica {
            id: String::new(),
            version: version.into(),
            state,
            claims,
            details: Default::default(),
        };
        let service = Service {
            name: "w".into(),
            replicas: vec![
                replica(State::Active, "2", 40),
                replica(State::Cold, "3", 0),
                replica(State::Silent, "1", 24),
            ],
            shards: Some(40),
            last_minute: serde_json::from_value(json!({"writes": 7, "refusals": {"conflict": 2}})).unwrap(),
            keys: serde_json::from_value(json!({"failing": 3, "hot": 1})).unwrap(),
            owners: Vec::new(),
        };
        assert_eq!(
            service_row(&service),
            ["w", "1 +1 cold +1 silent", "2,3", "40/64 (40+0)", "7", "0", "2 conflict", "3 failing, 1 hot"]
        );
    }
}
