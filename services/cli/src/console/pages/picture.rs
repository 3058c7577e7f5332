//! The pipeline as an SVG: the watcher, feeds, workers and subscriptions, and the writer, from left to right.

use std::cmp::Reverse;

use kubebus_protocol::{Finding, inspect::Level, shard::SHARDS};
use maud::{Markup, Render, html};

use super::parts::{address, number, text, tone, worker_address};
use crate::{
    console::trends::Trends,
    inspect::{
        checks, count, keys,
        snapshot::{CORE, FeedStatus, Service, Snapshot, State},
    },
};

/// A column shows this many at most: those in trouble, and then the busiest.
const MAX_FEEDS: usize = 18;
const MAX_WORKERS: usize = 24;
const WIDTH: usize = 1340;
const TOP: usize = 34;
/// The room for a feed's changes in a minute.
const RATE_WIDTH: usize = 88;
const WATCHER: Column = Column { title: "From the API server", x: 2, width: 170, height: 60, gap: 0 };
const FEEDS: Column = Column { title: "Feeds", x: 240, width: 380, height: 28, gap: 7 };
const WORKERS: Column =
    Column { title: "Workers and subscriptions", x: 750, width: 330, height: 48, gap: 12 };
const WRITER: Column = Column { title: "To the API server", x: 1168, width: 170, height: 60, gap: 0 };

struct Column {
    title: &'static str,
    x: usize,
    width: usize,
    height: usize,
    gap: usize,
}

impl Column {
    fn extent(&self, nodes: usize) -> usize {
        (nodes * (self.height + self.gap)).saturating_sub(self.gap)
    }
}

#[derive(Default)]
struct Node {
    /// Unique in the picture, and without spaces.
    id: String,
    name: String,
    /// For a tooltip, if `name` leaves something out.
    full_name: Option<String>,
    /// A second line, or for a feed the end of its only one.
    detail: String,
    /// What passes through it in a minute, and the word for that.
    rate: Option<(u64, &'static str)>,
    level: Option<Level>,
    is_idle: bool,
    link: String,
    /// What is wrong, for a tooltip.
    trouble: String,
    /// The ids of the nodes in the next column that it leads to.
    leads_to: Vec<String>,
}

impl Node {
    fn judged(self, findings: &[Finding]) -> Self {
        let worst =
            findings.iter().filter(|finding| finding.level != Level::Ok).min_by_key(|finding| finding.level);
        Self {
            level: worst.map(|it| it.level),
            trouble: worst.map(|it| it.message.clone()).unwrap_or_default(),
            ..self
        }
    }

    fn flow(&self) -> u64 {
        self.rate.map_or(0, |(rate, _)| rate)
    }
}

pub struct Picture([(Column, Vec<Node>); 4]);

impl Picture {
    pub fn of(snapshot: &Snapshot, findings: &[Finding], trends: &Trends) -> Self {
        let (core, others): (Vec<_>, Vec<_>) =
            snapshot.services.iter().partition(|it| CORE.contains(&it.name.as_str()));
        let is_present = |service: &&Service| {
            !service.replicas.is_empty()
                || service.last_minute != Default::default()
                || snapshot.subscription(&service.name).is_ok()
        };
        let workers =
            others.into_iter().filter(is_present).map(|service| worker(snapshot, service, findings, trends));
        let mut workers = most_notable(workers.collect(), MAX_WORKERS, "worker", "/feeds");
        workers.sort_by_key(|node| (node.id.is_empty(), node.leads_to.is_empty()));

        let feeds =
            snapshot.feeds.iter().filter(|feed| feed.is_wanted()).map(|found| feed(snapshot, found, trends));
        let mut feeds = most_notable(feeds.collect(), MAX_FEEDS, "feed", "/feeds");
        // Each feed stands level with the middle of its readers, so that few lines cross.
        feeds.sort_by_cached_key(|feed| {
            let places = Vec::from_iter(
                workers
                    .iter()
                    .enumerate()
                    .filter(|(_, it)| feed.leads_to.contains(&it.id))
                    .map(|(place, _)| place),
            );
            (100 * places.iter().sum::<usize>()).checked_div(places.len()).unwrap_or(usize::MAX)
        });

        let [mut watcher, mut writer] = CORE.map(|name| {
            let found = core.iter().find(|service| service.name == name);
            found.map(|service| service_node(snapshot, service, findings)).unwrap_or_default()
        });
        watcher.leads_to = feeds.iter().map(|feed| feed.id.clone()).collect();
        watcher.rate = Some((snapshot.feeds.iter().map(|feed| trends.per_minute(&feed.id)).sum(), "change"));
        let traffic = snapshot.services.iter().map(|service| &service.last_minute);
        writer.rate = Some((traffic.map(|it| it.writes + it.heartbeats).sum(), "write"));
        Self([(WATCHER, vec![watcher]), (FEEDS, feeds), (WORKERS, workers), (WRITER, vec![writer])])
    }
}

fn most_notable(mut nodes: Vec<Node>, most: usize, thing: &str, link: &str) -> Vec<Node> {
    if nodes.len() <= most {
        return nodes;
    }
    // Rates count by their order of magnitude, or nodes would swap places all the time.
    nodes.sort_by_key(|node| {
        (
            node.level.is_none(),
            node.level,
            Reverse(node.flow().checked_ilog10()),
            node.is_idle || node.detail == "0",
        )
    });
    let rest = nodes.split_off(most - 1);
    nodes.sort_by(|a, b| a.name.cmp(&b.name));
    let troubled = rest.iter().filter(|node| node.level.is_some()).count();
    nodes.push(Node {
        name: format!("and {}", count(rest.len(), &format!("more {thing}"))),
        detail: if troubled > 0 { format!("{troubled} in trouble") } else { String::new() },
        level: rest.first().and_then(|node| node.level),
        is_idle: true,
        link: link.into(),
        ..Node::default()
    });
    nodes
}

fn feed(snapshot: &Snapshot, feed: &FeedStatus, trends: &Trends) -> Node {
    let mut short = feed.feed.clone();
    if snapshot.feeds.iter().all(|other| other.feed.kind != short.kind || other.feed.group == short.group) {
        short.group.clear();
    }
    let node = Node {
        id: format!("feed-{}", feed.id),
        name: short.to_string(),
        full_name: Some(feed.name()),
        detail: if feed.state == "live" { number(feed.objects) } else { feed.state.into() },
        rate: Some((trends.per_minute(&feed.id), "change")),
        is_idle: feed.state == "not-served",
        link: address("/feeds", &[("q", &feed.name())]),
        leads_to: feed.readers.iter().map(|reader| format!("worker-{reader}")).collect(),
        ..Node::default()
    };
    node.judged(&Vec::from_iter(checks::feed(feed)))
}

fn service_node(snapshot: &Snapshot, service: &Service, findings: &[Finding]) -> Node {
    let name = &service.name;
    let mut parts = vec![count(service.replicas_in(State::Active).count(), "replica")];
    for state in [State::Cold, State::Silent, State::Shadow] {
        let others = service.replicas_in(state).count();
        parts.extend((others > 0).then(|| format!("{others} {}", state.word())));
    }
    parts.extend(
        service
            .shards
            .filter(|owned| *owned < SHARDS && service.running().count() > 0)
            .map(|owned| format!("{owned}/{SHARDS} shards")),
    );
    parts.extend(snapshot.guards.holds.keys().any(|held| held.as_str() == name).then(|| "on hold".into()));
    parts.extend(
        snapshot.guards.fights.iter().any(|fight| fight.worker.as_str() == name).then(|| "in a fight".into()),
    );
    parts.extend(Some(keys::counts(&service.keys)).filter(|counts| !counts.is_empty()));
    let node = Node {
        id: format!("worker-{name}"),
        name: name.clone(),
        detail: parts.join(" · "),
        is_idle: service.running().count() == 0,
        link: worker_address(name),
        ..Node::default()
    };
    let mut node = node.judged(&super::worker::findings_of(snapshot, service, findings));
    // Trouble is marked at once, although `doctor` waits to see whether it lasts.
    if service.keys != Default::default() || service.replicas_in(State::Silent).count() > 0 {
        node.level = node.level.or(Some(Level::Warning));
    }
    node
}

fn worker(snapshot: &Snapshot, service: &Service, findings: &[Finding], trends: &Trends) -> Node {
    let mut node = service_node(snapshot, service, findings);
    if let Ok(log) = snapshot.subscription(&service.name) {
        let behind = log.consumers.iter().map(|consumer| consumer.behind).max().filter(|behind| *behind > 0);
        let behind = behind.map(|behind| format!(" · {} behind", number(behind))).unwrap_or_default();
        node.detail = format!("subscription · {}{behind}", node.detail);
        node.rate = Some((trends.per_minute(&log.stream), "event"));
    } else {
        node.rate = Some((service.last_minute.writes + service.last_minute.heartbeats, "write"));
        node.leads_to = vec!["worker-writer".into()];
    }
    node
}

/// Text that fits in `width` pixels, at about so many for each character.
fn fitted(given: &str, width: usize, each: usize) -> String {
    let (given, most) = (text(given), width / each);
    if given.chars().count() <= most { given } else { format!("{given:.0$}…", most.saturating_sub(1)) }
}

impl Render for Picture {
    fn render(&self) -> Markup {
        let height =
            self.0.iter().map(|(column, nodes)| column.extent(nodes.len())).max().unwrap_or(0).max(200);
        let top = |(column, nodes): &(Column, Vec<Node>), place: usize| {
            TOP + (height - column.extent(nodes.len())) / 2 + place * (column.height + column.gap)
        };
        html! {
            svg viewBox={ "0 0 " (WIDTH) " " (TOP + height + 4) } role="group" aria-label="The pipeline" {
                @for (left, right) in self.0.iter().zip(&self.0[1..]) {
                    @for (place, from) in left.1.iter().enumerate() {
                        @for (other, to) in right.1.iter().enumerate().filter(|(_, to)| from.leads_to.contains(&to.id)) {
                            @let [x1, y1] = [left.0.x + left.0.width, top(left, place) + left.0.height / 2];
                            @let [x2, y2] = [right.0.x, top(right, other) + right.0.height / 2];
                            // The watcher's lines are as busy as the feeds that they lead to.
                            @let flow = if left.0.x == WATCHER.x { to.flow() } else { from.flow() };
                            path.edge.flowing[flow > 0] data-ends={ (from.id) " " (to.id) }
                                stroke-width=(1.0 + f64::from(flow.checked_ilog10().unwrap_or(0).min(4)) * 0.6)
                                d=(format!("M{x1} {y1}C{0} {y1} {0} {y2} {x2} {y2}", x1.midpoint(x2))) {}
                        }
                    }
                }
                @for entry @ (column, nodes) in &self.0 {
                    text.heading x=(column.x) y="14" { (column.title) }
                    @if column.x == FEEDS.x && !nodes.is_empty() {
                        @for (word, inset) in [("objects", 10 + RATE_WIDTH), ("changes", 10)] { text.detail x=(column.x + column.width - inset) y="14" text-anchor="end" { (word) } }
                    }
                    @if nodes.is_empty() { text.detail x=(column.x) y=(TOP + height / 2) { "None yet. Start a worker." } }
                    @for (place, node) in nodes.iter().enumerate() { (render_node(column, node, top(entry, place))) }
                }
            }
        }
    }
}

fn render_node(column: &Column, node: &Node, y: usize) -> Markup {
    let (left, right) = (column.x + 26, column.x + column.width - 10);
    let rate = node.rate.map(|(rate, word)| (number(rate), word));
    let plural = if node.flow() == 1 { "" } else { "s" };
    let words = rate.as_ref().map(|(rate, word)| format!("{rate} {word}{plural}/min")).unwrap_or_default();
    let class = node.level.map_or(if node.is_idle { "idle" } else { "ok" }, tone);
    let is_one_line = column.height == FEEDS.height;
    let first = y + if is_one_line { 18 } else { 20 };
    html! {
        a.node.(class) href=(node.link) data-node=(node.id) {
            title { (text(node.full_name.as_ref().unwrap_or(&node.name))) ": " (text(&node.detail)) " · " (words) @if !node.trouble.is_empty() { "\n" (text(&node.trouble)) } }
            rect x=(column.x) y=(y) width=(column.width) height=(column.height) rx="7" {}
            // The shape tells as much as the colour.
            @if node.level.is_some() { path.mark d=(format!("M{} {}l6 11h-12z", column.x + 14, first - 10)) {} }
            @else { circle.mark cx=(column.x + 14) cy=(first - 4) r="4" {} }
            @if is_one_line {
                text.name x=(left) y=(first) { (fitted(&node.name, right - left - RATE_WIDTH - 8 - 7 * node.detail.len().min(12), 8)) }
                text.detail x=(right - RATE_WIDTH) y=(first) text-anchor="end" { (node.detail) }
                text.rate.quiet[node.flow() == 0] x=(right) y=(first) text-anchor="end" { @if let Some((rate, _)) = &rate { (rate) "/min" } }
            } @else if column.height == WORKERS.height {
                text.name x=(left) y=(first) { (fitted(&node.name, 180, 8)) }
                text.rate.quiet[node.flow() == 0] x=(right) y=(first) text-anchor="end" { (words) }
                text.detail x=(left) y=(first + 18) { (fitted(&node.detail, column.width - 30, 6)) }
            } @else {
                text.name x=(left) y=(first) { (node.name) }
                text.detail x=(left) y=(first + 16) { (fitted(&node.detail, column.width - 30, 6)) }
                text.rate.quiet[node.flow() == 0] x=(left) y=(first + 31) { (words) }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use kubebus_protocol::Feed;

    use super::*;

    #[test]
    fn of_a_thousand_feeds_those_in_trouble_are_drawn_and_the_rest_are_counted() {
        let feeds = (0..1000).map(|number| FeedStatus {
            id: number.to_string(),
            feed: Feed::new("v1", "Pod").namespace(&format!("n{number}")),
            state: if number == 777 { "stalled" } else { "live" },
            readers: vec!["w".into()],
            ..FeedStatus::default()
        });
        let snapshot = Snapshot { feeds: feeds.collect(), ..Snapshot::default() };
        let svg = Picture::of(&snapshot, &[], &Trends::default()).render().into_string();
        assert!(
            svg.contains("Pod in n777: stalled") && svg.contains("and 983 more feeds") && svg.len() < 20_000,
            "{svg}"
        );
    }
}
