//! Each worker's writes and refusals in the last minute, which `kubebus status` reads in the member's details.

use std::{
    collections::{BTreeMap, VecDeque},
    convert::Infallible,
    time::Duration,
};

use kubebus_bus::Member;
use kubebus_protocol::{
    Code, Done, Name, Refusal,
    inspect::{TRAFFIC, TRAFFIC_SECONDS, Traffic},
};
use parking_lot::Mutex;
use tokio::time::Instant;

const MAX_COUNTED: usize = 1024;
/// The details go out with every renewal, so only the busiest workers are in them.
const MAX_PUBLISHED: usize = 128;

type Counts = BTreeMap<Name, Traffic>;

/// The right that a refusal says is missing. Admission forbids writes too, but only RBAC words it like this.
fn missing_right(refusal: &Refusal) -> Option<String> {
    let (_, cause) =
        refusal.message.split_once("is forbidden: ").filter(|_| refusal.code == Code::Forbidden)?;
    (cause.starts_with("User \"") && cause.contains("\" cannot ")).then(|| format!("{cause:.300}"))
}

/// The counts of each second that had any, by when it began.
#[derive(Default)]
pub(crate) struct TrafficCounter(Mutex<VecDeque<(Instant, Counts)>>);

impl TrafficCounter {
    /// Counts the outcome of a write.
    pub fn count(&self, worker: &Name, heartbeat: bool, outcome: &Result<Done, Refusal>) {
        let mut seconds = self.0.lock();
        if seconds.back().is_none_or(|(began, _)| began.elapsed() >= Duration::from_secs(1)) {
            seconds.push_back((Instant::now(), Counts::new()));
        }
        let Some((_, counts)) = seconds.back_mut().filter(|(_, counts)| counts.len() < MAX_COUNTED) else {
            return;
        };
        let traffic = counts.entry(worker.clone()).or_default();
        match outcome {
            Ok(_) if heartbeat => traffic.heartbeats += 1,
            Ok(_) => traffic.writes += 1,
            Err(refusal) => {
                *traffic.refusals.entry(refusal.code.as_str().into()).or_default() += 1;
                traffic.lacks = missing_right(refusal).or(traffic.lacks.take());
            }
        }
    }

    fn last_minute(&self) -> Counts {
        let mut seconds = self.0.lock();
        let mut sums = Counts::new();
        seconds.retain(|(began, _)| began.elapsed().as_secs() < TRAFFIC_SECONDS);
        for (worker, traffic) in seconds.iter().flat_map(|(_, counts)| counts) {
            sums.entry(worker.clone()).or_default().add(traffic);
        }
        let mut busiest = Vec::from_iter(sums);
        busiest.sort_by_key(|(_, sum)| sum.writes + sum.heartbeats + sum.refusals.values().sum::<u64>());
        busiest.into_iter().rev().take(MAX_PUBLISHED).collect()
    }

    /// Keeps the member's details up to date.
    pub async fn publish(&self, member: &Member) -> Infallible {
        loop {
            let traffic = serde_json::to_string(&self.last_minute()).unwrap_or_default();
            member.set_detail(TRAFFIC, traffic);
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn counts_last_for_a_minute() {
        let counter = TrafficCounter::default();
        let worker = "w".parse().unwrap();
        counter.count(&worker, false, &Ok(Done::default()));
        tokio::time::advance(Duration::from_secs(30)).await;
        counter.count(&worker, true, &Ok(Done::default()));
        counter.count(&worker, true, &Err(Refusal::new(Code::Conflict, "")));
        let counts = |writes| json!({"w": {"writes": writes, "heartbeats": 1, "refusals": {"conflict": 1}}});
        assert_eq!(json!(counter.last_minute()), counts(1));
        tokio::time::advance(Duration::from_secs(30)).await;
        assert_eq!(json!(counter.last_minute()), counts(0));
        tokio::time::advance(Duration::from_secs(30)).await;
        assert_eq!(json!(counter.last_minute()), json!({}));
    }
}
