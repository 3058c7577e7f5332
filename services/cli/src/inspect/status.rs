//! `kubebus status`.

use std::{collections::BTreeSet, io::IsTerminal, process::ExitCode, time::Duration};

use kubebus_protocol::{inspect::Level, shard::SHARDS};

use super::{
    Common, Format,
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
    /// Print it again every two seconds
    #[arg(short, long, env = "KUBEBUS_WATCH")]
    watch: bool,
    #[command(flatten)]
    common: Common,
}

pub async fn run(Options { watch, common }: Options) -> Result<ExitCode, Error> {
    let bus = common.connect().await?;
    let json = common.output == Format::Json;
    if !watch {
        let snapshot = Snapshot::now(&bus).await?;
        if json { Page::json(&snapshot)? } else { page(&snapshot) }.print()?;
        return Ok(if snapshot.unreadable.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    loop {
        let snapshot = Snapshot::now(&bus).await;
        if !json && std::io::stdout().is_terminal() {
            print::write(CLEAR_SCREEN)?;
        }
        match snapshot {
            Ok(snapshot) if json => Page::json_line(&snapshot)?.print()?,
            Ok(snapshot) => {
                let heading = format!("{:.0}\n", jiff::Timestamp::now());
                print::write([&heading, page(&snapshot).text(), "\n"].concat().as_bytes())?;
            }
            Err(error) => print::remark(format_args!("cannot read the bus: {error}")),
        }
        tokio::time::sleep(REFRESH).await;
    }
}

fn join(parts: impl IntoIterator<Item: ToString>, separator: &str) -> String {
    Vec::from_iter(parts.into_iter().map(|part| part.to_string())).join(separator)
}

fn service_row(service: &Service) -> [String; 7] {
    let others = [(State::Cold, "cold"), (State::Silent, "silent"), (State::Shadow, "shadow")];
    let others = others.into_iter().map(|(state, word)| (service.replicas_in(state).count(), word));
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
    ]
}

fn page(snapshot: &Snapshot) -> Page {
    let mut page = Page::default();
    page.table(
        ["SERVICE", "REPLICAS", "VERSION", "SHARDS", "WRITES/MIN", "HEARTBEATS/MIN", "REFUSED/MIN"],
        snapshot.services.iter().map(service_row),
    );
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
    notes.extend(troubled.map(|feed| format!("feed {} is {}: {}", feed.name(), feed.state, feed.detail)));
    let findings = snapshot.subscriptions.iter().flat_map(|subscription| subscription.findings());
    notes.extend(findings.filter(|finding| finding.level != Level::Ok).map(|finding| finding.message));
    let troubled = snapshot.pools.iter().filter(|pool| !pool.problem.is_empty());
    notes.extend(troubled.map(|pool| format!("pool {}: {}", pool.pool, pool.problem)));
    notes.extend(snapshot.unreadable.iter().map(|what| format!("cannot read {what}")));
    if snapshot.services.iter().all(|service| service.running().count() == 0) {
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
        };
        assert_eq!(
            service_row(&service),
            ["w", "1 +1 cold +1 silent", "2,3", "40/64 (40+0)", "7", "0", "2 conflict"]
        );
    }
}
