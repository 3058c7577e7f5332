//! Counts the repeats of a refusal. A worker retries without end, and a record for each attempt would push the
//! object's history out of the audit stream.

use hashlink::LruCache;
use kubebus_bus::hash;
use kubebus_protocol::audit::Record;
use parking_lot::Mutex;

const MAX_OBJECTS: usize = 100_000;
/// The different refusals that are counted for one object.
const MAX_REFUSALS: usize = 8;

/// For each worker and object, the hash and the count of each refusal since the last write that was done.
pub(super) struct Repeats(Mutex<LruCache<u64, Vec<(u64, u64)>>>);

impl Default for Repeats {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_OBJECTS)))
    }
}

impl Repeats {
    /// Counts a record, and says whether to store it. A stored record cannot be changed, so a refusal is stored
    /// again, with its count, the 4th time, the 16th, the 64th and so on.
    pub fn is_due(&self, record: &mut Record) -> bool {
        let object = hash((&record.worker, &record.target));
        let mut objects = self.0.lock();
        let mut refusals = objects.remove(&object).unwrap_or_default();
        let Some(identity) = record.refusal_identity().map(hash) else { return true };
        let earlier = refusals.iter().position(|(known, _)| *known == identity);
        let count = earlier.map_or(0, |at| refusals.remove(at).1) + 1;
        refusals.insert(0, (identity, count));
        refusals.truncate(MAX_REFUSALS);
        objects.insert(object, refusals);
        record.count = (count > 1).then_some(count);
        count == 4_u64.pow(count.ilog(4))
    }
}

#[cfg(test)]
mod tests {
    use kubebus_protocol::{Code, Done, Intent, Refusal, Target, Verb};

    use super::*;

    /// The count of the record that is stored, if one is.
    fn stored(repeats: &Repeats, version: u32, refusal: Option<Refusal>) -> Option<u64> {
        let intent =
            Intent::new(Verb::Patch, Target::default(), ().into()).against("u", &version.to_string());
        let outcome = refusal.map_or(Ok(Done::default()), Err);
        let mut record =
            Record::new(&"w".parse().unwrap(), &intent.into(), &outcome, jiff::Timestamp::UNIX_EPOCH);
        repeats.is_due(&mut record).then(|| record.count.unwrap_or(1))
    }

    #[test]
    fn a_lasting_failure_takes_a_few_records_until_a_write_is_done() {
        let repeats = Repeats::default();
        let fail = |attempt| stored(&repeats, attempt, Some(Refusal::new(Code::Unavailable, attempt)));
        assert_eq!(Vec::from_iter((0..300).filter_map(fail)), [1, 4, 16, 64, 256]);
        assert_eq!(stored(&repeats, 0, None), Some(1));
        assert_eq!(fail(0), Some(1));
    }

    #[test]
    fn a_guard_s_refusal_of_another_version_is_no_repeat_and_a_conflict_is() {
        let repeats = Repeats::default();
        let counts =
            |code| [1, 1, 2].map(|version| stored(&repeats, version, Some(Refusal::new(code, "no"))));
        assert_eq!(counts(Code::Held), [Some(1), None, Some(1)]);
        assert_eq!(counts(Code::Conflict), [Some(1), None, None]);
    }
}
