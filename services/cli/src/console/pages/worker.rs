//! One worker, subscription or other service.

use std::sync::Arc;

use axum::{
    extract::{Path, Query, State},
    response::Response,
};
use kubebus_protocol::{
    Finding,
    inspect::Level,
    keys::{Choice, State as KeyState},
    member::IMPAIRED,
};
use maud::{Markup, html};
use serde::Deserialize;

use super::{
    Frame, feeds,
    parts::{self, address, number, object_link, table, text},
    plots::{self, plot},
};
use crate::{
    console::Console,
    inspect::{
        checks,
        keys::{self, Listing},
        print::age,
        snapshot::{CORE, Service, Snapshot, State as ReplicaState},
        subscriptions::Subscription,
    },
};

const KEYS_SHOWN: usize = 25;
const WRITES_SHOWN: usize = 15;
const FEEDS_SHOWN: usize = 20;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(in crate::console) struct Search {
    q: String,
}

/// What is wrong with a service: what the bus shows, and the findings of the writer that begin with its name.
pub(super) fn findings_of(snapshot: &Snapshot, service: &Service, all: &[Finding]) -> Vec<Finding> {
    let mut own = checks::of_service(snapshot, service);
    own.extend(snapshot.subscription(&service.name).into_iter().flat_map(Subscription::findings));
    let is_about_it = |finding: &&Finding| finding.message.split(' ').next() == Some(&service.name);
    own.extend(Vec::from_iter(
        all.iter().filter(is_about_it).filter(|finding| !own.contains(finding)).cloned(),
    ));
    own.retain(|finding| finding.level != Level::Ok);
    own.sort_by_key(|finding| finding.level);
    own
}

pub(in crate::console) async fn page(
    State(console): State<Arc<Console>>,
    Path(name): Path<String>,
    Query(search): Query<Search>,
) -> Response {
    let frame = Frame::new(&console);
    let found = frame.view.as_ref().and_then(|view| Some((&view.snapshot, view.snapshot.named(&name).ok()?)));
    let mut listing = None;
    if let (Some((_, service)), Some(bus)) = (found, frame.bus()) {
        let choose = |_: &Service| Choice { text: search.q.trim().into(), ..Choice::default() };
        listing = keys::list(bus, [service], choose, KEYS_SHOWN).await.ok();
    }
    let writes = console
        .observer
        .recent
        .newest(WRITES_SHOWN, |record| name == "writer" || record.worker.as_str() == name);
    let has_keys = found.is_none_or(|(_, service)| service.shards.is_some());
    let body = html! {
        h1 { (text(&name)) }
        div #overview data-live {
            @match found {
                Some((snapshot, service)) => (overview(&frame, snapshot, service)),
                None => p.empty { "No replica of it has run lately." },
            }
        }
        section #troubles hidden[!has_keys] {
            div.title {
                h2 { "Keys in trouble" }
                form role="search" { input type="search" name="q" value=(search.q) placeholder="Key or error" aria-label="Search the keys in trouble"; }
            }
            div #keys data-live { @if let Some((_, service)) = found { (keys_in_trouble(service, listing.as_ref())) } }
        }
        div #activity data-live {
            @if has_keys || !writes.is_empty() {
                section {
                    div.title { h2 { "Latest writes" } a href=(address("/audit", &[("worker", if name == "writer" { "" } else { &name })])) { "All in the audit" } }
                    @if writes.is_empty() { p.empty { "None is recorded. Heartbeats never are." } } @else { (parts::writes(&writes)) }
                }
            }
            @if let Some((snapshot, _)) = found {
                @let read = Vec::from_iter(snapshot.feeds.iter().filter(|feed| name == "watcher" || feed.readers.contains(&name)));
                @if !read.is_empty() { section { h2 { "Feeds" } (feeds::list(&console, read, FEEDS_SHOWN)) } }
            }
        }
    };
    frame.page("/", &text(&name), body)
}

fn overview(frame: &Frame, snapshot: &Snapshot, service: &Service) -> Markup {
    let samples = frame.console.observer.seen.lock().trends.samples(&service.name);
    let subscription = snapshot.subscription(&service.name).ok();
    let fights =
        Vec::from_iter(snapshot.guards.fights.iter().filter(|fight| fight.worker.as_str() == service.name));
    html! {
        (parts::findings(&findings_of(snapshot, service, &frame.findings)))
        div.plots {
            @if subscription.is_some() {
                (plot("Events a minute", "flow", &samples, |it| it.output))
                (plot("Slowest consumer is behind by", "warning", &samples, |it| it.trouble))
            } @else if !CORE.contains(&service.name.as_str()) {
                (plot("Writes a minute", "flow", &samples, |it| it.output))
                (plot("Refusals a minute", "warning", &samples, |it| it.refusals))
                (plot("Keys in trouble", "problem", &samples, |it| it.trouble))
            }
            (plot("Replicas", "ok", &samples, |it| it.replicas))
        }
        div.pair {
            section { h2 { "Replicas" } (replicas(service)) }
            @if let Some(owned) = service.shards {
                section { h2 { "Shards " small { (owned) " of " (service.owners.len()) " owned" } } (plots::shards(service)) }
            }
        }
        @if let Some(subscription) = subscription { (log(subscription)) }
        @if !fights.is_empty() {
            section {
                h2 { "Fights" }
                (table(&["Object", "What happens", "#Backing off"], html! {
                    @for fight in fights { tr { td.object { (object_link(&fight.target)) } td.long { (text(fight.cause())) } td.number { (age(fight.pause_seconds)) } } }
                }))
            }
        }
    }
}

fn replicas(service: &Service) -> Markup {
    if service.replicas.is_empty() {
        return html! { p.empty { "None is a member now." } };
    }
    let rows = html! {
        @for (place, replica) in service.replicas.iter().enumerate() {
            @let (letter, class) = plots::badge(place);
            @let tone = match replica.state { ReplicaState::Active => "ok", ReplicaState::Cold => "warning", ReplicaState::Silent => "problem", ReplicaState::Shadow => "idle" };
            tr {
                td.name { span.badge.(class) { (letter) } (text(&replica.id)) }
                td { span.chip.(tone) { (replica.state.word()) } " " (text(replica.details.get(IMPAIRED).map_or("", String::as_str))) }
                td { (text(&replica.version)) }
                td.number { (replica.claims) }
            }
        }
    };
    table(
        &["Replica", "State", "Version", if service.shards.is_some() { "#Shards" } else { "#Claims" }],
        rows,
    )
}

fn keys_in_trouble(service: &Service, listing: Option<&Listing>) -> Markup {
    let total: usize = KeyState::ALL.into_iter().map(|state| service.keys.count(state)).sum();
    html! {
        @match listing {
            Some(listing) if !listing.keys.is_empty() => {
                (parts::keys(listing, false))
                p.note {
                    @if listing.total > listing.keys.len() { "These are the " (listing.keys.len()) " oldest of " (number(listing.total as u64)) ". " }
                    code { "kubebus retry " (service.name) } " runs them now."
                }
            }
            Some(listing) if listing.unanswered.is_empty() => p.empty { @if service.running().count() == 0 { "With no replica running, no key is being run." } @else if total == 0 { "No key is failing, waiting or hot." } @else { "None matches." } },
            _ => p.empty { "The replicas do not answer. They last reported " (total) "." },
        }
    }
}

fn log(subscription: &Subscription) -> Markup {
    let definition = &subscription.definition;
    html! {
        section {
            h2 { "Log " small { (text(definition)) } }
            p.note {
                "The stream " code { (subscription.stream) } " has " (number(subscription.events)) " events in " (subscription.size())
                ", and keeps each for " (age(definition.retain_seconds)) "."
                @if !definition.webhook.is_empty() { " They are posted to " (text(definition.webhook.split(' ').next().unwrap_or_default())) "." }
            }
            @if subscription.consumers.is_empty() { p.empty { "It has no durable consumer." } } @else {
                (table(&["Consumer", "#Events behind", "#Oldest unread"], html! {
                    @for consumer in &subscription.consumers {
                        tr { td.name { (text(&consumer.name)) } td.number { (number(consumer.behind)) } td.number { (consumer.behind_seconds.map(age).unwrap_or_default()) } }
                    }
                }))
            }
        }
    }
}
