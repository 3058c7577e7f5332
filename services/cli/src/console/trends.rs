//! What it takes several snapshots to tell: rates, and the last minutes of each service. No I/O.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use tokio::time::Instant;

use crate::inspect::snapshot::Snapshot;

/// How far back a plot goes.
pub const PLOTTED: Duration = Duration::from_secs(600);
const MINUTE: Duration = Duration::from_secs(60);

/// The last minute of a count that grows, and that may start again from zero.
#[derive(Default)]
struct Counter(VecDeque<(Instant, u64)>);

impl Counter {
    fn note(&mut self, count: u64, now: Instant) {
        self.0.retain(|(at, _)| now - *at <= MINUTE);
        self.0.push_back((now, count));
    }

    fn growth(&self) -> u64 {
        let counts = || self.0.iter().map(|(_, count)| *count);
        counts().zip(counts().skip(1)).map(|(before, after)| after.checked_sub(before).unwrap_or(after)).sum()
    }
}

/// One service at one moment. The rates are for a minute.
#[derive(Clone, Copy, Default)]
pub struct Sample {
    /// Writes and heartbeats, or a subscription's events.
    pub output: u64,
    pub refusals: u64,
    /// Keys in trouble, or the events that a subscription's slowest consumer is behind by.
    pub trouble: u64,
    pub replicas: u64,
}

#[derive(Default)]
pub struct Trends {
    /// By feed id, or by the name of a subscription's stream.
    counters: HashMap<String, Counter>,
    samples: HashMap<String, VecDeque<(Instant, Sample)>>,
}

impl Trends {
    pub fn note(&mut self, snapshot: &Snapshot, now: Instant) {
        let feeds = snapshot.feeds.iter().map(|feed| (&feed.id, feed.changes));
        for (name, count) in feeds.chain(snapshot.subscriptions.iter().map(|log| (&log.stream, log.logged))) {
            self.counters.entry(name.clone()).or_default().note(count, now);
        }
        self.counters.retain(|_, counter| counter.0.back().is_some_and(|(at, _)| *at == now));

        for service in &snapshot.services {
            let (traffic, keys) = (&service.last_minute, &service.keys);
            let mut sample = Sample {
                output: traffic.writes.saturating_add(traffic.heartbeats),
                refusals: traffic.refusals.values().fold(0, |sum, count| sum.saturating_add(*count)),
                trouble: keys.failing.saturating_add(keys.waiting).saturating_add(keys.hot) as u64,
                replicas: service.running().count() as u64,
            };
            if let Ok(log) = snapshot.subscription(&service.name) {
                sample.output = self.per_minute(&log.stream);
                sample.trouble = log.consumers.iter().map(|consumer| consumer.behind).max().unwrap_or(0);
            }
            self.samples.entry(service.name.clone()).or_default().push_back((now, sample));
        }
        self.samples.retain(|_, samples| {
            samples.retain(|(at, _)| now - *at <= PLOTTED);
            !samples.is_empty()
        });
    }

    /// The changes of a feed, or the events of a log, in the last minute.
    pub fn per_minute(&self, name: &str) -> u64 {
        self.counters.get(name).map_or(0, Counter::growth)
    }

    /// A service's samples, oldest first, each with its age.
    pub fn samples(&self, service: &str) -> Vec<(Duration, Sample)> {
        self.samples.get(service).into_iter().flatten().map(|(at, sample)| (at.elapsed(), *sample)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_covers_the_last_minute_and_a_count_that_starts_again() {
        let mut counter = Counter::default();
        let start = Instant::now();
        let growths = [(0, 100), (30, 110), (60, 4), (90, 5)].map(|(second, count)| {
            counter.note(count, start + Duration::from_secs(second));
            counter.growth()
        });
        assert_eq!(growths, [0, 10, 14, 5]);
    }
}
