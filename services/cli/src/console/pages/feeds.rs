//! Every feed, and every service that reads any.

use std::sync::Arc;

use axum::{
    extract::{Query, State},
    response::Response,
};
use maud::{Markup, html};
use serde::Deserialize;

use super::{
    Frame,
    parts::{address, number, table, text, tone, worker_link},
};
use crate::{
    console::Console,
    inspect::{checks, snapshot::FeedStatus},
};

const SHOWN: usize = 200;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(in crate::console) struct Search {
    q: String,
}

pub(in crate::console) async fn page(
    State(console): State<Arc<Console>>,
    Query(Search { q }): Query<Search>,
) -> Response {
    let frame = Frame::new(&console);
    let sought = q.trim().to_lowercase();
    let matches = |feed: &&FeedStatus| {
        format!("{} {} {}", feed.name(), feed.state, feed.readers.join(" ")).to_lowercase().contains(&sought)
    };
    let body = html! {
        div.title {
            h1 { "Feeds" }
            form role="search" { input type="search" name="q" value=(q) placeholder="Kind, state or reader" aria-label="Search the feeds"; }
        }
        div #feeds data-live {
            (frame.with_view(|view| html! {
                (list(&console, view.snapshot.feeds.iter().filter(matches).collect(), SHOWN))
                p.note { "Services: " @for service in &view.snapshot.services { (worker_link(&service.name)) " " } }
            }))
        }
    };
    frame.page("/feeds", "Feeds", body)
}

/// At most `most` of some feeds, those in trouble first.
pub(super) fn list(console: &Console, feeds: Vec<&FeedStatus>, most: usize) -> Markup {
    if feeds.is_empty() {
        return html! { p.empty { "No feed matches. A feed exists while a worker or a subscription wants it." } };
    }
    let mut feeds = Vec::from_iter(
        feeds
            .into_iter()
            .map(|feed| (checks::feed(feed).filter(|_| feed.is_wanted()).map(|it| it.level), feed)),
    );
    feeds.sort_by_key(|(level, _)| (level.is_none(), *level));
    let seen = console.observer.seen.lock();
    let rows = html! {
        @for (level, feed) in feeds.iter().take(most) {
            tr {
                td.object { a href=(address("/audit", &[("kind", &feed.feed.kind_name()), ("namespace", &feed.feed.namespace)])) title="Writes to this kind" { (text(feed.name())) } }
                td {
                    span.chip.(level.map_or(if feed.state == "live" { "ok" } else { "idle" }, tone)) { (feed.state) }
                    @if level.is_some() { span.paths { (text(&feed.detail)) } }
                }
                td.number { (number(feed.objects)) }
                td.number { (number(seen.trends.per_minute(&feed.id))) }
                td.number { (number(feed.lag)) }
                td.readers { @for reader in &feed.readers { (worker_link(reader)) " " } }
            }
        }
    };
    html! {
        (table(&["Feed", "State", "#Objects", "#Changes a minute", "#Lag", "Readers"], rows))
        @if feeds.len() > most { p.note { "These are " (most) " of " (number(feeds.len() as u64)) ". " a href="/feeds" { "Search the feeds" } " for the others." } }
    }
}
