//! The console's pages, one to a file, and the frame around them.
//!
//! maud escapes every value. The script replaces each element that has `data-live` and an id, so a form must
//! stay outside of those.

pub mod audit;
pub mod feeds;
pub mod object;
mod parts;
mod picture;
pub mod pipeline;
mod plots;
pub mod pools;
pub mod worker;

use std::{sync::Arc, time::Duration};

use axum::{
    extract::State,
    response::{Html, IntoResponse, Response},
};
use http::StatusCode;
use kubebus_bus::Bus;
use kubebus_protocol::{Finding, inspect::Level};
use maud::{DOCTYPE, Markup, html};

use super::{Console, observer::View};
use crate::inspect::{count, print::age};

/// Data that is older than this is marked, even if no read has failed yet.
const STALE_AFTER: Duration = Duration::from_secs(20);
const TABS: [(&str, &str); 4] =
    [("/", "Pipeline"), ("/feeds", "Feeds"), ("/audit", "Audit"), ("/pools", "Pools")];

/// What a page is about, and where it stands among the others.
struct Frame<'a> {
    console: &'a Console,
    view: Option<Arc<View>>,
    failure: Option<Finding>,
    /// The problems, and then the warnings.
    findings: Vec<Finding>,
}

impl<'a> Frame<'a> {
    fn new(console: &'a Console) -> Self {
        let seen = console.observer.seen.lock();
        let all = seen.view.iter().flat_map(|view| &view.findings).chain(&seen.checkup);
        let mut findings = Vec::from_iter(all.filter(|finding| finding.level != Level::Ok).cloned());
        // What has just gone wrong comes before what is true of the installation for good.
        findings.sort_by_key(|finding| {
            (finding.level, !["services", "feeds", "events"].contains(&finding.area.as_str()))
        });
        Self { console, view: seen.view.clone(), failure: seen.failure.clone(), findings }
    }

    /// The bus, unless it is known to be out of reach.
    fn bus(&self) -> Option<&'a Bus> {
        self.console.observer.bus.get().filter(|_| self.failure.is_none())
    }

    fn count(&self, level: Level) -> usize {
        self.findings.iter().filter(|finding| finding.level == level).count()
    }

    /// Renders `body` from the last view, or says that there is none yet.
    fn with_view(&self, body: impl FnOnce(&View) -> Markup) -> Markup {
        self.view
            .as_deref()
            .map_or_else(|| html! { p.empty { "Nothing has been read from the bus yet." } }, body)
    }

    /// `tab` is the address of the tab that the page belongs to.
    fn page(&self, tab: &str, title: &str, body: Markup) -> Response {
        let old = self.view.as_ref().map(|view| view.at.elapsed());
        let is_stale = self.failure.is_some() || old.is_some_and(|old| old > STALE_AFTER);
        let problems = self.count(Level::Problem);
        let alarm = if is_stale {
            "(offline) ".into()
        } else if problems > 0 {
            format!("({problems}) ")
        } else {
            String::new()
        };
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (alarm) (title) " · " (self.console.cluster) " · kubebus" }
                    link rel="icon" href="/icon.svg";
                    link rel="stylesheet" href="/console.css";
                    script src="/console.js" {}
                }
                body {
                    a.skip href="#content" { "Skip to the content" }
                    header {
                        a.brand href="/" { img src="/icon.svg" alt="" width="22" height="22"; "kubebus" }
                        span.cluster title="The cluster's name on the bus" { (self.console.cluster) }
                        nav aria-label="Views" {
                            @for (number, (address, name)) in (1..).zip(TABS) {
                                a href=(address) aria-current=[(address == tab).then_some("page")] aria-keyshortcuts=(number) title={ "Key: " (number) } { (name) }
                            }
                        }
                        div #health data-live { (self.health(is_stale)) }
                        button #pause type="button" aria-pressed="false" aria-keyshortcuts="p" title="Key: p" { "Freeze view" }
                        button #theme type="button" aria-keyshortcuts="t" title="Key: t" { "Theme" }
                    }
                    div #unreachable .banner role="alert" hidden {}
                    div #stale data-live role="alert" {
                        @if is_stale {
                            div.banner {
                                strong { "NATS is away or slow. " }
                                @if let Some(old) = old { "This is how things were " (age(old.as_secs())) " ago. " }
                                @if let Some(failure) = &self.failure { span.cause { (failure.message) " — " (failure.fix) } }
                            }
                        }
                    }
                    main #content tabindex="-1" { (body) }
                }
            }
        };
        Html(page.into_string()).into_response()
    }

    fn health(&self, is_stale: bool) -> Markup {
        let [problems, warnings] = [Level::Problem, Level::Warning].map(|level| self.count(level));
        html! {
            @if is_stale || self.view.is_none() {
                span.chip.idle { "Not current" }
            } @else {
                @if problems > 0 { a.chip.problem href="/#findings" { (count(problems, "problem")) } }
                @else { span.chip.ok { "No problems" } }
                @if warnings > 0 { a.chip.warning href="/#findings" { (count(warnings, "warning")) } }
            }
        }
    }
}

pub(super) async fn not_found(State(console): State<Arc<Console>>) -> Response {
    let body = html! { h1 { "No such page" } p { a href="/" { "Go to the pipeline" } } };
    (StatusCode::NOT_FOUND, Frame::new(&console).page("", "No such page", body)).into_response()
}
