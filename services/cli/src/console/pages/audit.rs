//! The newest audit records, with the filters of `kubebus audit`.

use std::sync::Arc;

use axum::{
    extract::{Query, State},
    response::Response,
};
use jiff::Timestamp;
use maud::html;
use serde::Deserialize;

use super::{
    Frame,
    parts::{self, text},
};
use crate::{
    console::Console,
    inspect::{
        audit::filter::{self, Filter, VERBS},
        selection, span,
    },
};

const SHOWN: usize = 100;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(in crate::console) struct Form {
    worker: String,
    verb: String,
    kind: String,
    namespace: String,
    since: String,
    refused: String,
}

impl Form {
    async fn read(&self, frame: &Frame<'_>) -> Result<(Filter, Option<Timestamp>, Option<String>), String> {
        let list = |given: &str| {
            Vec::from_iter(given.split([',', ' ']).filter(|word| !word.is_empty()).map(String::from))
        };
        let since = Some(self.since.trim()).filter(|since| !since.is_empty()).map(span::parse);
        let mut filter = Filter {
            workers: list(&self.worker)
                .iter()
                .map(|name| name.parse())
                .collect::<Result<_, _>>()
                .map_err(|error| format!("Worker: {error}"))?,
            verbs: list(&self.verb)
                .iter()
                .map(|verb| filter::verb(verb))
                .collect::<Result<_, _>>()
                .map_err(|error| format!("Verb: {error}"))?,
            namespace: self.namespace.trim().into(),
            refused: !self.refused.is_empty(),
            objects: Vec::new(),
        };
        let objects = selection::parse(&Vec::from_iter(self.kind.split_whitespace().map(String::from)))?;
        let mut unknown = None;
        match frame.bus() {
            Some(bus) => unknown = filter.choose(bus, objects).await,
            None => filter.objects.extend(objects.into_iter().map(|objects| (objects, None))),
        }
        Ok((filter, since.transpose().map_err(|error| format!("Since: {error}"))?, unknown))
    }
}

pub(in crate::console) async fn page(
    State(console): State<Arc<Console>>,
    Query(form): Query<Form>,
) -> Response {
    let frame = Frame::new(&console);
    let recent = &console.observer.recent;
    let list = match form.read(&frame).await {
        Err(why) => html! { p.empty.problem { (text(why)) } },
        Ok((filter, since, unknown)) => {
            let records = recent.newest(SHOWN, |record| filter.admits(record) && Some(record.time) >= since);
            html! {
                @if records.is_empty() { p.empty { (text(unknown.unwrap_or("No record matches.".into()))) } } @else { (parts::writes(&records)) }
                @if records.len() == SHOWN {
                    p.note { "These are the newest " (SHOWN) ". " code { "kubebus audit" } " prints them all." }
                } @else if let Some(horizon) = recent.horizon().filter(|horizon| Some(*horizon) > since) {
                    p.note { "This page looks back to " (parts::time(horizon)) ". " code { "kubebus audit" } " has the older records too." }
                }
            }
        }
    };
    let field = |label: &str, name: &str, value: &str, example: &str| {
        html! { label { (label) input type="text" name=(name) value=(value) placeholder=(example) spellcheck="false"; } }
    };
    let body = html! {
        h1 { "Audit" }
        form.filters role="search" {
            (field("Worker", "worker", &form.worker, "any"))
            label {
                "Verb"
                select name="verb" {
                    option value="" { "any" }
                    @for verb in VERBS { option selected[form.verb == verb.as_str()] { (verb.as_str()) } }
                }
            }
            (field("Kind or object", "kind", &form.kind, "pods, or cm/settings"))
            (field("Namespace", "namespace", &form.namespace, "any"))
            (field("Since", "since", &form.since, "such as 10m"))
            label.check { input type="checkbox" name="refused" checked[!form.refused.is_empty()]; "Only refused" }
            button { "Filter" }
        }
        div #records data-live { (list) }
    };
    frame.page("/audit", "Audit", body)
}
