//! `kubebus why`: an object's audit records, each followed back through the writes that caused it.

use std::{
    collections::{BTreeSet, HashMap, hash_map::Entry},
    process::ExitCode,
    time::Duration,
};

use jiff::SignedDuration;
use kubebus_bus::{Bus, Replay};
use kubebus_protocol::{Name, Target, Verb, audit::Record, codec, inspect::Kind, names::token};
use serde::Serialize;

use super::{
    Common, Format,
    print::{self, Page},
};
use crate::Error;

const MAX_CHAIN: usize = 8;
/// How long the watcher is waited for when the records themselves show what a spelling means.
const LOOKUP_TIME: Duration = Duration::from_secs(3);
/// How long after a delete whose answer had no resourceVersion a deletion is put down to it.
const DELETION_SEEN_WITHIN: SignedDuration = SignedDuration::from_secs(60);

#[derive(clap::Args)]
#[group(id = "why")]
pub struct Options {
    /// The object, with its kind as kubectl takes it: pod/web-0
    #[arg(value_name = "KIND/NAME")]
    object: String,
    /// The name, if it is given apart from the kind
    #[arg(hide = true)]
    name: Option<String>,
    /// Its namespace [default: default, else the only one with writes to that name]
    #[arg(short, long, env = "KUBEBUS_NAMESPACE", value_name = "NAME")]
    namespace: Option<Name>,
    /// Only writes to a field whose path contains this, such as readyReplicas
    #[arg(long, env = "KUBEBUS_WHY_FIELD", value_name = "TEXT")]
    field: Option<String>,
    /// How many of the newest writes to show
    #[arg(long, env = "KUBEBUS_WHY_LIMIT", default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..), value_name = "N")]
    limit: u16,
    #[command(flatten)]
    common: Common,
}

#[derive(Serialize)]
struct Explained {
    #[serde(flatten)]
    write: Record,
    /// The write that made its cause, the one that made that one's cause, and so on.
    caused_by: Vec<Record>,
}

pub async fn run(
    Options { object, name, namespace, field, limit, common }: Options,
) -> Result<ExitCode, Error> {
    let (spelling, name) = match (object.split_once('/'), &name) {
        (Some((kind, name)), None) if !kind.is_empty() && !name.is_empty() && !name.contains('/') => {
            (kind, name)
        }
        (None, Some(name)) => (object.as_str(), name.as_str()),
        _ => {
            return Err(format!(
                "{object:?} is not KIND/NAME; write it as pod/web-0, with any namespace after -n"
            )
            .into());
        }
    };
    let bus = common.connect().await?;
    let namespace = super::text_of(&namespace);
    let named = records(&bus, bus.subjects().scoped(format_args!("audit.*.*.{}", token(name)))).await?;
    let kinds = tokio::select! {
        kinds = super::kinds(&bus, spelling) => kinds,
        () = tokio::time::sleep(LOOKUP_TIME), if named.iter().any(|write| spells(spelling, &write.target)) => Ok(Vec::new()),
    };
    let mut writes = of_object(named, kinds.as_deref().unwrap_or_default(), spelling, namespace)?;
    match kinds {
        _ if !writes.is_empty() => {}
        Ok(kinds) if kinds.is_empty() => return Err(super::no_such_kind(spelling)),
        Ok(_) => {}
        Err(error) => {
            return Err(format!(
                "no writes to {spelling}/{name} are recorded, and its kind cannot be looked up: {error}"
            )
            .into());
        }
    }
    if let Some(text) = &field {
        writes.retain(|write| write.diff.fields.iter().any(|field| field.path.contains(text)));
    }

    let writes = fold_repeats(writes);
    let total = writes.len();
    let mut read = HashMap::new();
    let mut explained = Vec::new();
    for write in writes.into_iter().rev().take(limit.into()) {
        explained.push(explain(&bus, write, &mut read).await?);
    }
    match common.output {
        Format::Json => Page::json(&explained)?.print()?,
        Format::Text if total == 0 => {
            let field = field.map(|field| format!("{field} of ")).unwrap_or_default();
            let place = if namespace.is_empty() { String::new() } else { format!(" in {namespace}") };
            print::remark(format_args!(
                "no writes by kubebus to {field}{spelling}/{name}{place} are recorded"
            ));
        }
        Format::Text => page(&explained, total).print()?,
    }
    Ok(ExitCode::SUCCESS)
}

/// The records on the subjects that match `filter`, oldest first.
async fn records(bus: &Bus, filter: String) -> Result<Vec<Record>, kubebus_bus::Error> {
    let mut records = Vec::<Record>::new();
    let mut replay = match Replay::open(bus, &bus.subjects().audit_stream(), &[filter]).await {
        Err(kubebus_bus::Error::NoStream) => {
            print::remark(format_args!("there is no audit stream; see `kubebus doctor`"));
            return Ok(records);
        }
        replay => replay?,
    };
    while !replay.is_caught_up() {
        records.extend(replay.next().await?.and_then(|delivery| codec::decode(&delivery.payload).ok()));
    }
    records.sort_by_key(|record| record.time);
    Ok(records)
}

/// Gives one record, the first, for each refusal that was repeated with no write by its worker in between. Each
/// writer replica counts for itself and stores only some counts, so the true count may be higher.
fn fold_repeats(records: Vec<Record>) -> Vec<Record> {
    let mut folded = Vec::<Record>::new();
    for record in records {
        let since_a_write = folded
            .iter_mut()
            .rev()
            .take_while(|earlier| earlier.refusal.is_some() || earlier.worker != record.worker);
        let mut repeated = since_a_write.filter(|earlier| earlier.refusal.is_some());
        match repeated.find(|earlier| earlier.refusal_identity() == record.refusal_identity()) {
            Some(first) => first.count = record.count.max(Some(first.count.unwrap_or(1) + 1)),
            None => folded.push(record),
        }
    }
    folded
}

/// Whether a spelling is a target's kind or its regular plural. This needs no watcher, and no CRD.
fn spells(spelling: &str, target: &Target) -> bool {
    let spelling = spelling.to_ascii_lowercase();
    let kind = target.kind.to_ascii_lowercase();
    let (name, group) = spelling.split_once('.').unwrap_or((&spelling, ""));
    let plural_of_y = kind.strip_suffix('y').and_then(|stem| name.strip_prefix(stem)) == Some("ies");
    (matches!(name.strip_prefix(&kind), Some("" | "s" | "es")) || plural_of_y)
        && target.group().starts_with(group)
}

/// Picks one object's records from those of every object of its name.
fn of_object(
    mut records: Vec<Record>,
    kinds: &[Kind],
    spelling: &str,
    namespace: &str,
) -> Result<Vec<Record>, Error> {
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
    let namespaces = BTreeSet::from_iter(records.iter().map(|record| record.target.namespace.clone()));
    if namespaces.contains("default") {
        records.retain(|record| record.target.namespace == "default");
    } else if namespaces.len() > 1 {
        let some = Vec::from_iter(namespaces.into_iter().take(10)).join(", ");
        return Err(format!("that name has writes in several namespaces ({some}); choose one with -n").into());
    }
    Ok(records)
}

/// Among the records of the object whose change caused `effect`, the write that made that change.
fn origin<'a>(effect: &Record, candidates: &'a [Record]) -> Option<&'a Record> {
    let cause = &effect.cause;
    let done = || candidates.iter().filter(|write| write.refusal.is_none());
    let made = |write: &&Record| {
        // A write that changed nothing answers with the version that someone else made.
        let changed = write.written_version != write.read_version || write.verb == Verb::Delete;
        changed && !write.written_version.is_empty() && write.written_version == cause.resource_version
    };
    let deleted = |write: &&Record| {
        (cause.trigger.as_str(), write.verb) == ("deleted", Verb::Delete)
            && write.written_version.is_empty()
            && write.read_version.parse::<u64>().ok() <= cause.resource_version.parse().ok()
            && effect.time.duration_since(write.time).abs() < DELETION_SEEN_WITHIN
    };
    done().find(made).or_else(|| done().rfind(deleted))
}

/// `read` keeps the records of each object, by subject, for the next chain that passes through it.
async fn explain(
    bus: &Bus,
    write: Record,
    read: &mut HashMap<String, Vec<Record>>,
) -> Result<Explained, Error> {
    let mut caused_by = Vec::new();
    while caused_by.len() < MAX_CHAIN {
        let effect = caused_by.last().unwrap_or(&write);
        let Some(changed) = &effect.cause.object else { break };
        let candidates = match read.entry(bus.subjects().audit(changed)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let found = records(bus, new.key().clone()).await?;
                new.insert(found)
            }
        };
        match origin(effect, candidates) {
            Some(earlier) if *earlier != write && !caused_by.contains(earlier) => {
                caused_by.push(earlier.clone())
            }
            _ => break,
        }
    }
    Ok(Explained { write, caused_by })
}

fn page(explained: &[Explained], total: usize) -> Page {
    let mut page = Page::default();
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

fn heading(write: &Record) -> String {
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
    use serde_json::{Value, json};

    use super::*;

    fn record(patch: Value) -> Record {
        let target = Target::new("v1", "Pod", "ns", "a");
        let mut record =
            json!({"time": "2027-01-01T00:00:00Z", "worker": "w", "verb": "patch", "target": target});
        json_patch::merge(&mut record, &patch);
        serde_json::from_value(record).unwrap()
    }

    fn effect(trigger: &str) -> Record {
        record(json!({"cause": {"trigger": trigger, "resource_version": "7"}}))
    }

    #[test]
    fn a_change_is_put_down_only_to_the_write_that_made_its_version() {
        let write = |read, written| record(json!({"read_version": read, "written_version": written}));
        let others = [write("5", "6"), write("7", "7"), write("7", "8")];
        assert_eq!(origin(&effect("changed"), &others), None);
        let all = [&others[..], &[write("6", "7")]].concat();
        assert_eq!(origin(&effect("changed"), &all), Some(&all[3]));
    }

    #[test]
    fn a_deletion_is_put_down_only_to_a_recent_delete_that_was_done() {
        let is_origin = |mut patch: Value| {
            patch["verb"] = "delete".into();
            origin(&effect("deleted"), &[record(patch)]).is_some()
        };
        assert!(is_origin(json!({"read_version": "6"})));
        assert!(!is_origin(json!({"read_version": "9"})));
        assert!(!is_origin(json!({"read_version": "6", "refusal": {"code": "conflict"}})));
        assert!(!is_origin(json!({"read_version": "6", "time": "2026-12-31T00:00:00Z"})));
    }

    #[test]
    fn repeats_of_a_refusal_are_one_record_until_a_write_is_done() {
        let refused = |code, count: Option<u64>| record(json!({"refusal": {"code": code}, "count": count}));
        let records = vec![
            refused("unavailable", None),
            refused("busy", None),
            refused("unavailable", Some(4)),
            refused("unavailable", None),
            record(json!({})),
            refused("unavailable", None),
        ];
        assert_eq!(
            Vec::from_iter(fold_repeats(records).iter().map(|it| it.count)),
            [Some(5), None, None, None]
        );
    }

    #[test]
    fn the_namespace_is_the_given_one_or_default_or_the_only_one() {
        let chosen = |written: &[&str], given| {
            let records = written.iter().map(|namespace| record(json!({"target": {"namespace": namespace}})));
            let chosen =
                of_object(records.collect(), &[], "pods", given).map_err(|error| error.to_string())?;
            Ok::<_, String>(chosen.into_iter().map(|record| record.target.namespace).collect::<String>())
        };
        assert_eq!(chosen(&["a", "b"], "b").unwrap(), "b");
        assert_eq!(chosen(&["a"], "b").unwrap(), "");
        assert_eq!(chosen(&["a", "default"], "").unwrap(), "default");
        assert_eq!(chosen(&["a"], "").unwrap(), "a");
        assert!(chosen(&["a", "b"], "").unwrap_err().contains("(a, b)"));
    }

    #[test]
    fn kinds_and_their_plurals_need_no_watcher() {
        let policy = Target::new("networking.k8s.io/v1", "NetworkPolicy", "", "");
        for spelling in ["NetworkPolicy", "networkpolicies", "networkpolicy.networking.k8s.io"] {
            assert!(spells(spelling, &policy), "{spelling}");
        }
        assert!(!spells("network", &policy) && !spells("networkpolicy.calico.org", &policy));
    }
}
