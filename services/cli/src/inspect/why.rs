//! `kubebus why`: the keys in trouble that concern an object, and then its writes with their [causes](super::causes).

use std::{collections::BTreeSet, process::ExitCode, time::Duration};

use kubebus_bus::{Bus, Error as BusError, feed::feeds, header};
use kubebus_protocol::{
    FeedState, Mark, Op, Target, Verb, audit::Record, codec, header::OP, inspect::Kind, names::token,
};

use super::{
    Common, Format,
    causes::{self, Explained, MAX_CHAIN},
    keys,
    print::{self, Page},
    selection::{self, Objects, Scope, spells},
    snapshot::Snapshot,
    span::Since,
};
use crate::Error;

/// How long the watcher is waited for when the records themselves show what a spelling means.
const LOOKUP_TIME: Duration = Duration::from_secs(3);
const MAX_KEYS: usize = 10;

const NAMESPACE_HELP: &str = "Its namespace [default: default, else the only one with writes to that name]";

#[derive(clap::Args)]
#[group(id = "why")]
#[command(mut_arg("namespace", |arg| arg.help(NAMESPACE_HELP)))]
pub struct Options {
    /// The object, as kubectl takes it: pod/web-0, or pod web-0
    #[arg(required = true, num_args = 1..=2, value_name = "KIND/NAME")]
    object: Vec<String>,
    #[command(flatten)]
    scope: Scope,
    /// Only writes to a field whose path contains this, such as readyReplicas
    #[arg(long, env = "KUBEBUS_WHY_FIELD", value_name = "TEXT")]
    field: Option<String>,
    /// How many of the newest writes to show
    #[arg(long, env = "KUBEBUS_WHY_LIMIT", default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..), value_name = "N")]
    limit: u16,
    #[command(flatten)]
    since: Since,
    #[command(flatten)]
    common: Common,
}

pub async fn run(Options { object, scope, field, limit, since, common }: Options) -> Result<ExitCode, Error> {
    let chosen = selection::parse(&object)?;
    let (spelling, name) = match &chosen[..] {
        [Objects { spelling, names }] if names.len() == 1 => (spelling.as_str(), names[0].as_str()),
        _ => {
            return Err(
                format!("{:?} is not KIND/NAME; write one object, as pod/web-0", object.join(" ")).into()
            );
        }
    };
    let bus = common.connect().await?;
    let named =
        match causes::records(&bus, bus.subjects().scoped(format_args!("audit.*.*.{}", token(name)))).await {
            Err(BusError::NoStream) => {
                print::remark(format_args!("there is no audit stream; see `kubebus doctor`"));
                Vec::new()
            }
            records => records?,
        };
    let kinds = tokio::select! {
        kinds = super::kinds(&bus, spelling) => kinds,
        () = tokio::time::sleep(LOOKUP_TIME), if named.iter().any(|write| spells(spelling, &write.target)) => Ok(Vec::new()),
    };
    let mut writes = of_object(named, kinds.as_deref().unwrap_or_default(), spelling, &scope)?;
    let mut targets = BTreeSet::from_iter(writes.iter().map(|write| write.target.clone()));
    let mut is_absent = false;
    if writes.is_empty() {
        let kinds = kinds.map_err(|error| {
            format!("no writes to {spelling}/{name} are recorded, and its kind cannot be looked up: {error}")
        })?;
        let kind = kinds.first().ok_or_else(|| super::no_such_kind(spelling))?;
        (targets, is_absent) = look_for(&bus, kind, scope.namespace(), name).await?;
    }
    let troubles = troubles(&bus, &targets, &writes).await?;

    writes.retain(|write| {
        let has_field = |text: &String| write.diff.fields.iter().any(|field| field.path.contains(text));
        field.as_ref().is_none_or(has_field) && Some(write.time) >= since.since
    });
    let (explained, total) = causes::newest(&bus, writes, limit.into()).await?;
    // The JSON is a list of writes, and has no place for keys.
    if common.output != Format::Text {
        troubles.iter().for_each(print::remark);
    }
    common.output.print(&explained, || page(&troubles, &explained, total))?;
    let place =
        Some(scope.namespace()).filter(|it| !it.is_empty()).map(|it| format!(" in {it}")).unwrap_or_default();
    if is_absent {
        print::remark(format_args!("there is no {spelling}/{name}{place}, and no write to it is recorded"));
    } else if total == 0 && common.output == Format::Text {
        let field = field.map(|field| format!("{field} of ")).unwrap_or_default();
        let time = since.since.map(|time| format!(" since {time:.0}")).unwrap_or_default();
        print::remark(format_args!(
            "no writes by kubebus to {field}{spelling}/{name}{place} are recorded{time}"
        ));
    }
    Ok(ExitCode::SUCCESS)
}

/// The objects of this name in the live feeds, and whether one of those feeds shows that there is none.
async fn look_for(
    bus: &Bus,
    kind: &Kind,
    namespace: &str,
    name: &str,
) -> Result<(BTreeSet<Target>, bool), BusError> {
    let namespace = if kind.namespaced { namespace } else { "" };
    let mut found = BTreeSet::new();
    let mut can_tell = false;
    for feed in feeds(bus).await?.into_iter().filter(|feed| feed.kind_name() == kind.kind_name()) {
        let id = feed.id();
        let stream = bus.subjects().feed_stream(&id);
        let Ok(Some(stored)) = bus.last_on(&stream, &bus.subjects().mark(&id)).await else { continue };
        let Some(mark) =
            codec::decode::<Mark>(&stored.payload).ok().filter(|mark| mark.state == FeedState::Live)
        else {
            continue;
        };
        let is_recent = jiff::Timestamp::now().as_second() - stored.time.unix_timestamp() < 60;
        can_tell |= is_recent
            && feed.labels.is_empty()
            && feed.fields.is_empty()
            && ["", namespace].contains(&&*feed.namespace);
        let within = if namespace.is_empty() { "*".into() } else { token(namespace) };
        let filter = format!("{}{within}.{}", bus.subjects().feed_prefix(&id), token(name));
        let mut next = 1;
        while let Some(message) =
            bus.first_from(&stream, next, &filter).await?.filter(|_| found.len() < MAX_KEYS)
        {
            next = message.sequence + 1;
            let namespace = message.subject.rsplit('.').nth(1).unwrap_or_default().trim_matches('=');
            let exists = header(Some(&message.headers), OP) != Some(Op::Delete.as_str());
            found.extend(exists.then(|| Target::new(&mark.api_version, &kind.kind, namespace, name)));
        }
    }
    let is_absent = can_tell && found.is_empty();
    if found.is_empty() {
        // A key may be failing to create it.
        let namespace = if kind.namespaced && namespace.is_empty() { "default" } else { namespace };
        found.insert(Target::new(&format!("{}/", kind.group), &kind.kind, namespace, name));
    }
    Ok((found, is_absent))
}

/// A sentence for each key in trouble that concerns one of these objects.
async fn troubles(bus: &Bus, targets: &BTreeSet<Target>, writes: &[Record]) -> Result<Vec<String>, BusError> {
    let services = Snapshot::of_services(bus).await?.services;
    let mut found = Vec::new();
    for target in targets.iter().take(MAX_KEYS) {
        let theirs = Vec::from_iter(writes.iter().filter(|write| write.target == *target));
        found.extend(
            keys::concerning(bus, &services, target, &theirs).await?.keys.iter().map(ToString::to_string),
        );
    }
    Ok(found)
}

/// Picks one object's records from those of every object of its name.
fn of_object(
    mut records: Vec<Record>,
    kinds: &[Kind],
    spelling: &str,
    scope: &Scope,
) -> Result<Vec<Record>, Error> {
    let namespace = scope.namespace();
    records.retain(|Record { target, .. }| {
        namespace.is_empty() || ["", namespace].contains(&&*target.namespace)
    });
    let mut targets = records.iter().map(|record| &record.target);
    let kind = match kinds {
        [] => targets.find(|target| spells(spelling, target)).map(Target::kind_name),
        _ => kinds
            .iter()
            .map(Kind::kind_name)
            .find(|kind| targets.clone().any(|target| target.kind_name() == *kind)),
    };
    records.retain(|record| Some(record.target.kind_name()) == kind);
    if scope.all_namespaces {
        return Ok(records);
    }
    let namespaces = BTreeSet::from_iter(records.iter().map(|record| record.target.namespace.clone()));
    if namespaces.contains("default") {
        records.retain(|record| record.target.namespace == "default");
    } else if namespaces.len() > 1 {
        let some = Vec::from_iter(namespaces.into_iter().take(10)).join(", ");
        return Err(format!(
            "that name has writes in several namespaces ({some}); choose one with -n, or all with -A"
        )
        .into());
    }
    Ok(records)
}

fn page(troubles: &[String], explained: &[Explained], total: usize) -> Page {
    let mut page = Page::default();
    troubles.iter().for_each(|line| page.line(line));
    for Explained { write, caused_by } in explained {
        page.gap();
        describe(&mut page, write, "", caused_by.is_empty());
        for (position, earlier) in (1..).zip(caused_by) {
            page.line("  that change was this write:");
            if explained.iter().any(|shown| shown.write == *earlier) {
                page.line(format_args!("    {}, shown below", heading(earlier)));
                break;
            }
            describe(&mut page, earlier, "    ", position == caused_by.len() && position < MAX_CHAIN);
        }
    }
    if total > explained.len() {
        page.gap();
        page.line(format_args!(
            "{} not shown; raise --limit",
            super::count(total - explained.len(), "earlier write")
        ));
    }
    page
}

pub fn heading(write: &Record) -> String {
    let Record { time, worker, version, verb, target, subresource, .. } = write;
    let part = if subresource.is_empty() { String::new() } else { format!(" ({subresource})") };
    let refused = if write.refusal.is_some() { "refused " } else { "" };
    let link = if *verb == Verb::Event { "about" } else { "of" };
    format!("{time:.3} {refused}{} {link} {target}{part} by {worker} {version}", verb.as_str())
}

/// `first` says that no recorded write came before it in its chain.
fn describe(page: &mut Page, write: &Record, indent: &str, first: bool) {
    page.line(format_args!("{indent}{}", heading(write)));
    let mut entry = |label: &str, text: &str| {
        if !text.is_empty() {
            page.line(format_args!("{indent}  {label:<8} {text}"));
        }
    };
    entry("refusal", &write.refusal.as_ref().map(ToString::to_string).unwrap_or_default());
    entry("count", &write.count.map(|count| format!("at least {count} times")).unwrap_or_default());
    entry("reason", &write.reason);
    let mut fields = print::fields(&write.diff);
    if write.verb != Verb::Delete
        && !write.read_version.is_empty()
        && write.read_version == write.written_version
    {
        fields = vec!["none changed".into()];
    }
    for (index, field) in fields.iter().enumerate() {
        entry(if index == 0 { "fields" } else { "" }, field);
    }
    let cause = &write.cause;
    let outside = if first { ", by no recorded write" } else { "" };
    let change =
        |object| format!("{object} {} at resourceVersion {}{outside}", cause.trigger, cause.resource_version);
    entry("cause", &cause.object.as_ref().map_or_else(|| cause.trigger.clone(), change));
    entry("trace", &write.trace_id);
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use serde_json::json;

    use super::{super::causes::tests::record, *};

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        scope: Scope,
    }

    #[test]
    fn the_namespace_is_the_given_one_or_default_or_the_only_one() {
        let chosen = |written: &[&str], flags: &str| {
            let records = written.iter().map(|namespace| record(json!({"target": {"namespace": namespace}})));
            let scope = Flags::parse_from(["why"].into_iter().chain(flags.split_whitespace())).scope;
            let chosen =
                of_object(records.collect(), &[], "pods", &scope).map_err(|error| error.to_string())?;
            Ok::<_, String>(chosen.into_iter().map(|record| record.target.namespace).collect::<String>())
        };
        assert_eq!(chosen(&["a", "b"], "-n b").unwrap(), "b");
        assert_eq!(chosen(&["a"], "-n b").unwrap(), "");
        assert_eq!(chosen(&["a", "default"], "").unwrap(), "default");
        assert_eq!(chosen(&["a", "default"], "-A").unwrap(), "adefault");
        assert_eq!(chosen(&["a"], "").unwrap(), "a");
        assert!(chosen(&["a", "b"], "").unwrap_err().contains("(a, b)"));
    }
}
