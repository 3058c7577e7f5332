//! An object's audit records, each followed back through the writes that caused it.

use std::collections::{HashMap, hash_map::Entry};

use jiff::SignedDuration;
use kubebus_bus::{Bus, Error, Replay};
use kubebus_protocol::{Verb, audit::Record, codec};
use serde::Serialize;

pub const MAX_CHAIN: usize = 8;
/// How long after a delete whose answer had no resourceVersion a deletion is put down to it.
const DELETION_SEEN_WITHIN: SignedDuration = SignedDuration::from_secs(60);

#[derive(Serialize)]
pub struct Explained {
    #[serde(flatten)]
    pub write: Record,
    /// The write that made its cause, the one that made that one's cause, and so on.
    pub caused_by: Vec<Record>,
}

/// The records on the subjects that match `filter`, oldest first.
pub async fn records(bus: &Bus, filter: String) -> Result<Vec<Record>, Error> {
    let mut records = Vec::<Record>::new();
    let mut replay = Replay::open(bus, &bus.subjects().audit_stream(), &[filter]).await?;
    while !replay.is_caught_up() {
        records.extend(replay.next().await?.and_then(|delivery| codec::decode(&delivery.payload).ok()));
    }
    records.sort_by_key(|record| record.time);
    Ok(records)
}

/// Explains the newest `limit` of some records, newest first. It also gives how many there are.
pub async fn newest(bus: &Bus, records: Vec<Record>, limit: usize) -> Result<(Vec<Explained>, usize), Error> {
    let writes = fold_repeats(records);
    let total = writes.len();
    let mut read = HashMap::new();
    let mut explained = Vec::new();
    for write in writes.into_iter().rev().take(limit) {
        explained.push(explain(bus, write, &mut read).await?);
    }
    Ok((explained, total))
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
        let mut repeated =
            since_a_write.filter(|earlier| earlier.refusal.is_some() && earlier.target == record.target);
        match repeated.find(|earlier| earlier.refusal_identity() == record.refusal_identity()) {
            Some(first) => first.count = record.count.max(Some(first.count.unwrap_or(1) + 1)),
            None => folded.push(record),
        }
    }
    folded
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

#[cfg(test)]
pub mod tests {
    use kubebus_protocol::Target;
    use serde_json::{Value, json};

    use super::*;

    pub fn record(patch: Value) -> Record {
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
}
