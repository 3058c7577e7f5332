//! The first page: what is wrong, and the picture of the pipeline.

use std::sync::Arc;

use axum::{extract::State, response::Response};
use kubebus_protocol::inspect::Level;
use maud::{Markup, html};

use super::{Frame, parts, picture::Picture};
use crate::{
    console::Console,
    inspect::{count, snapshot::Snapshot},
};

/// More findings than this would push the picture off the screen.
const SHOWN: usize = 4;
const MAX_FINDINGS: usize = 100;

pub(in crate::console) async fn page(State(console): State<Arc<Console>>) -> Response {
    let frame = Frame::new(&console);
    let body = frame.with_view(|view| {
        if is_empty(&view.snapshot) {
            return what_to_start(&console.cluster);
        }
        let picture = Picture::of(&view.snapshot, &frame.findings, &console.observer.seen.lock().trends);
        let (first, rest) = frame.findings.split_at(frame.findings.len().min(SHOWN));
        html! {
            section #findings aria-label="Findings" {
                (parts::findings(first))
                @if !rest.is_empty() {
                    details #more-findings {
                        summary {
                            (rest.len()) " more"
                            @if let problems @ 1.. = rest.iter().filter(|it| it.level == Level::Problem).count() { ", with " (count(problems, "problem")) }
                        }
                        (parts::findings(rest.iter().take(MAX_FINDINGS)))
                        @if rest.len() > MAX_FINDINGS { p.note { code { "kubebus doctor" } " lists the rest." } }
                    }
                }
            }
            section.card.picture { (picture) }
        }
    });
    frame.page("/", "Pipeline", html! { h1.unseen { "Pipeline" } div #pipeline data-live { (body) } })
}

fn is_empty(snapshot: &Snapshot) -> bool {
    snapshot.feeds.is_empty()
        && snapshot.subscriptions.is_empty()
        && snapshot.services.iter().all(|service| service.running().count() == 0)
}

fn what_to_start(cluster: &str) -> Markup {
    html! {
        section.card.start {
            h2 { "Nothing is running for the cluster “" (cluster) "”" }
            p { "NATS is up, and this page fills in by itself. To start everything in one process:" }
            pre { "kubebus up" }
            p { "Or start the two services that every worker needs, and then some workers:" }
            pre { "kubebus watcher &\nkubebus writer &\nkubebus lease-renewer" }
            p { "If they run already, give the console their " code { "NATS_URL" } " and " code { "--cluster" } "." }
        }
    }
}
