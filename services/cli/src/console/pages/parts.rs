//! What several pages show: links, findings, keys and lists of writes.

use std::sync::Arc;

use jiff::Timestamp;
use kubebus_protocol::{Finding, Target, audit::Record, inspect::Level, keys::State};
use maud::{Markup, html};

use crate::inspect::{
    keys::{Listed, Listing},
    print::{age, safe},
};

/// Text from outside. maud keeps it from being markup, and this keeps it from reordering or hiding other text.
pub fn text(text: impl ToString) -> String {
    safe(&text.to_string())
}

pub fn address(path: &str, query: &[(&str, &str)]) -> String {
    let given = Vec::from_iter(query.iter().filter(|(_, value)| !value.is_empty()));
    format!("{path}?{}", serde_urlencoded::to_string(given).unwrap_or_default()).trim_end_matches('?').into()
}

pub fn worker_address(name: &str) -> String {
    // Any text can claim to be a name, and only a real one is a plain part of a path.
    format!("/workers/{}", name.parse::<kubebus_protocol::Name>().map_or("-".into(), |name| name.to_string()))
}

pub fn worker_link(name: &str) -> Markup {
    html! { a href=(worker_address(name)) { (text(name)) } }
}

pub fn object_address(target: &Target) -> String {
    address(
        "/object",
        &[("kind", &target.kind_name()), ("namespace", &target.namespace), ("name", &target.name)],
    )
}

pub fn object_link(target: &Target) -> Markup {
    html! { a href=(object_address(target)) { (text(target)) } }
}

/// A number with its thousands apart.
pub fn number(number: u64) -> String {
    let digits = number.to_string();
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    Vec::from_iter(groups).join(",")
}

/// A time in UTC. The date is left out if it is today's.
pub fn time(time: Timestamp) -> Markup {
    let is_today = time.as_second() / 86_400 == Timestamp::now().as_second() / 86_400;
    html! { time datetime=(time) title=(time) { (time.strftime(if is_today { "%H:%M:%S" } else { "%Y-%m-%d %H:%M:%S" })) } }
}

/// The class, and the word, for a level.
pub fn tone(level: Level) -> &'static str {
    match level {
        Level::Ok => "ok",
        Level::Warning => "warning",
        Level::Problem => "problem",
    }
}

/// Our own sentences mark a command with backticks.
fn prose(sentence: &str) -> Markup {
    html! {
        @for (position, part) in sentence.split('`').enumerate() {
            @if position % 2 == 1 { code { (text(part)) } } @else { (text(part)) }
        }
    }
}

pub fn findings<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> Markup {
    html! {
        ul.findings {
            @for finding in findings {
                li.(tone(finding.level)) {
                    span.level { (tone(finding.level)) }
                    span.message { (text(&finding.message)) @if !finding.fix.is_empty() { " " span.fix { "Fix: " (prose(&finding.fix)) } } }
                }
            }
        }
    }
}

/// A table in a box that scrolls sideways. A heading that begins with `#` is of a column of numbers.
pub fn table(headings: &[&str], rows: Markup) -> Markup {
    html! {
        div.table {
            table {
                thead { tr { @for heading in headings { th.number[heading.starts_with('#')] scope="col" { (heading.trim_start_matches('#')) } } } }
                tbody { (rows) }
            }
        }
    }
}

pub fn keys(listing: &Listing, with_worker: bool) -> Markup {
    let rows = html! {
        @for Listed { worker, replica, trouble } in &listing.keys {
            tr {
                @if with_worker { td.name { (worker_link(worker)) } }
                td.name title={ "On " (text(replica)) } {
                    @match &trouble.object {
                        Some(object) => a href=(object_address(object)) { (text(&trouble.key)) },
                        None => (text(&trouble.key)),
                    }
                }
                td { span.chip.(if trouble.state == State::Failing { "problem" } else { "warning" }) { (trouble.state.as_str()) } }
                td.number { (number(trouble.attempts.into())) }
                td.number { (age(trouble.seconds)) }
                td.long { (text(&trouble.why)) }
            }
        }
    };
    table(&["Worker", "Key", "State", "#Attempts", "#For", "Why"][usize::from(!with_worker)..], rows)
}

/// A write's verb, and whether it was refused.
pub fn verb(record: &Record) -> Markup {
    html! {
        span.verb.deletion[record.is_deletion()] { (record.verb.as_str()) @if !record.subresource.is_empty() { " " (text(&record.subresource)) } }
        @if let Some(refusal) = &record.refusal { " " span.chip.problem { (refusal.code.as_str()) } }
    }
}

pub fn writes(records: &[Arc<Record>]) -> Markup {
    let rows = html! {
        @for record in records {
            tr {
                td.name { (time(record.time)) }
                td.name { (worker_link(record.worker.as_str())) }
                td.name { (verb(record)) }
                td.object { (object_link(&record.target)) }
                td.long {
                    (text(format_args!("{:.300}", record.refusal.as_ref().map_or(&record.reason, |refusal| &refusal.message))))
                    @if !record.diff.fields.is_empty() {
                        span.paths {
                            (text(Vec::from_iter(record.diff.fields.iter().map(|field| field.path.as_str())).join(", ")))
                            @if record.diff.omitted > 0 { " and " (record.diff.omitted) " more" }
                        }
                    }
                }
            }
        }
    };
    table(&["Time (UTC)", "Worker", "Verb", "Object", "Reason and fields"], rows)
}
