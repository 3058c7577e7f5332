//! One object: the keys in trouble that concern it, its writes with their causes, and what its changes led to.

use std::{
    collections::VecDeque,
    sync::{Arc, LazyLock},
};

use axum::{
    extract::{Query, State},
    response::Response,
};
use kubebus_bus::{Bus, Error};
use kubebus_protocol::{Target, Verb, audit::Record};
use maud::{Markup, html};
use parking_lot::Mutex;
use serde::Deserialize;

use super::{
    Frame,
    parts::{self, object_link, text, time, verb, worker_link},
};
use crate::{
    console::Console,
    inspect::{
        causes::{self, Explained},
        count, keys,
    },
};

const SHOWN: usize = 20;
const EFFECTS_SHOWN: usize = 10;
const MAX_REMEMBERED: usize = 16;

/// An object's newest writes, and how many it has.
type Timeline = Arc<(Vec<Explained>, usize)>;
/// An audit subject, and the time of its last record in nanoseconds.
type Version = (String, i128);

/// Following causes takes many reads, and an open page is fetched every two seconds.
static REMEMBERED: LazyLock<Mutex<VecDeque<(Version, Timeline)>>> = LazyLock::new(Mutex::default);

#[derive(Default, Deserialize)]
#[serde(default)]
pub(in crate::console) struct Address {
    /// With its group, as in `Deployment.apps`.
    kind: String,
    namespace: String,
    name: String,
}

async fn timeline(bus: &Bus, target: &Target) -> Result<Timeline, Error> {
    let subject = bus.subjects().audit(target);
    let last = match bus.last_on(&bus.subjects().audit_stream(), &subject).await {
        Ok(None) | Err(Error::NoStream) => return Ok(Timeline::default()),
        last => last?,
    };
    let version = (subject.clone(), last.map_or(0, |last| last.time.unix_timestamp_nanos()));
    if let Some((_, timeline)) = REMEMBERED.lock().iter().find(|(known, _)| *known == version) {
        return Ok(timeline.clone());
    }
    let timeline = Arc::new(causes::newest(bus, causes::records(bus, subject).await?, SHOWN).await?);
    let mut remembered = REMEMBERED.lock();
    remembered.retain(|(known, _)| known.0 != version.0);
    remembered.push_front((version, timeline.clone()));
    remembered.truncate(MAX_REMEMBERED);
    Ok(timeline)
}

pub(in crate::console) async fn page(
    State(console): State<Arc<Console>>,
    Query(address): Query<Address>,
) -> Response {
    let frame = Frame::new(&console);
    let (kind, group) = address.kind.split_once('.').unwrap_or((&address.kind, ""));
    let target = Target::new(&format!("{group}/"), kind, &address.namespace, &address.name);
    let mut read = Err(Error::Disconnected);
    let mut troubles = None;
    if let Some(bus) = frame.bus() {
        read = timeline(bus, &target).await;
        let writes = Vec::from_iter(read.iter().flat_map(|timeline| &timeline.0).map(|it| &it.write));
        let services = frame.view.as_ref().map_or(&[][..], |view| &view.snapshot.services);
        troubles =
            keys::concerning(bus, services, &target, &writes).await.ok().filter(|found| found.total > 0);
    }
    let is_this = |other: &Target| {
        (&other.name, &other.namespace, &other.kind, other.group())
            == (&target.name, &target.namespace, &target.kind, group)
    };
    let effects = console.observer.recent.newest(EFFECTS_SHOWN, |record| {
        record.cause.object.as_ref().is_some_and(is_this) && !is_this(&record.target)
    });
    let body = html! {
        h1 { (text(&target)) " " small { (text(group)) } }
        div #object data-live {
            @if let Some(troubles) = &troubles { section { h2 { "Keys in trouble" } (parts::keys(troubles, true)) } }
            section {
                h2 { "Writes " small { "newest first, in UTC" } }
                @match read.as_deref() {
                    Err(error) => p.empty { "They cannot be read now: " (text(error)) "." },
                    Ok((_, 0)) => p.empty { "No write by kubebus to this object is recorded. If it has changed, something else did that." },
                    Ok((writes, total)) => {
                        ol.timeline { @for explained in writes { (entry(&console, explained)) } }
                        @if *total > writes.len() { p.note { (count(total - writes.len(), "earlier write")) " not shown. " code { "kubebus why" } " has them." } }
                    }
                }
            }
            @if !effects.is_empty() { section { h2 { "What its changes led to" } (parts::writes(&effects)) } }
        }
    };
    frame.page("/audit", &text(&target), body)
}

fn entry(console: &Console, Explained { write, caused_by }: &Explained) -> Markup {
    html! {
        li.card.refused[write.refusal.is_some()] {
            div.head {
                (time(write.time)) " " (verb(write)) " by " (worker_link(write.worker.as_str())) " " small { (text(&write.version)) }
                (trace(console, write))
            }
            @if !write.reason.is_empty() { p.reason { (text(&write.reason)) } }
            @if let Some(refusal) = &write.refusal {
                p.refusal { (text(&refusal.message)) @if let Some(count) = write.count { " (at least " (count) " times)" } }
            }
            (diff(write))
            ol.chain aria-label="Causes" {
                @for (effect, origin) in [write].into_iter().chain(caused_by).zip(caused_by.iter().map(Some).chain((caused_by.len() < causes::MAX_CHAIN).then_some(None))) {
                    (cause(console, effect, origin))
                }
                @if caused_by.len() == causes::MAX_CHAIN { li { "of more, which is not followed here" } }
            }
        }
    }
}

/// What woke the worker for `effect`, and the write that made that change.
fn cause(console: &Console, effect: &Record, origin: Option<&Record>) -> Markup {
    let cause = &effect.cause;
    html! {
        @if let Some(object) = &cause.object {
            li {
                (object_link(object)) " " (if cause.trigger == "deleted" { "was deleted" } else { "changed" })
                @match origin {
                    Some(origin) => {
                        ": " (verb(origin)) " by " (worker_link(origin.worker.as_str())) " at " (time(origin.time))
                        @if !origin.reason.is_empty() { " (" (text(&origin.reason)) ")" }
                        (trace(console, origin))
                    }
                    None => span.fix { ", by no recorded write" },
                }
            }
        } @else if !cause.trigger.is_empty() {
            li { "of a " (text(&cause.trigger)) }
        }
    }
}

fn trace(console: &Console, write: &Record) -> Markup {
    let id = Some(&write.trace_id)
        .filter(|id| !id.is_empty() && id.bytes().all(|digit| digit.is_ascii_hexdigit()));
    html! {
        @match (id, &console.options.trace_url) {
            (Some(id), Some(url)) => a.trace href=(url.replace("{id}", id)) { "trace" },
            (Some(id), None) => span.trace title={ "The trace " (id) ". Give --trace-url for a link." } { (format!("trace {id:.8}")) },
            (None, _) => {}
        }
    }
}

fn diff(write: &Record) -> Markup {
    let diff = &write.diff;
    let changed_nothing = write.verb != Verb::Delete
        && !write.read_version.is_empty()
        && write.read_version == write.written_version;
    html! {
        @if changed_nothing { p.note { "It changed nothing." } } @else if !diff.fields.is_empty() {
            table.diff {
                @for field in &diff.fields {
                    @let [before, after] = field.shown();
                    tr {
                        th scope="row" { (text(&field.path)) }
                        td {
                            @if field.before.is_some() { del { (text(before)) } " " } @else if diff.before_unknown { span.fix title="Its earlier value is not known" { "now " } }
                            @if field.after.is_some() { ins { (text(after)) } } @else { span.fix { "removed" } }
                        }
                    }
                }
            }
            @if diff.omitted > 0 { p.note { "And " (diff.omitted) " more." } }
        }
        @if write.last_state.is_some() && !write.target.is_secret() {
            p.note { "Its last state is kept: " code { "kubebus audit --manifests" } " prints it." }
        }
    }
}
