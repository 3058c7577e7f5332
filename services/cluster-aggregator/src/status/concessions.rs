//! Giving way to upstream where it disagrees for a reason that we do not know, as a later release may.
//!
//! A field that has had our value, and loses it while we still want the same, was changed by upstream. It is left so
//! until we want another value. That is also right when upstream has merely heard of a change before us.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};

/// A difference that lasts this long is not one of timing.
const LASTING: SignedDuration = SignedDuration::from_secs(10);

/// What is remembered of one Cluster's counter blocks and conditions, by name.
#[derive(Debug, Default)]
pub(crate) struct Concessions(BTreeMap<&'static str, Field>);

#[derive(Debug, Default)]
struct Field {
    /// A hash of the value that we wanted, when the Cluster last had that.
    agreed: Option<u64>,
    conceded_at: Option<Timestamp>,
    is_reported: bool,
}

impl Concessions {
    /// Whether a field is to be left as it is. `is_stored` says whether it has the `wanted` value.
    pub(super) fn leaves(
        &mut self,
        name: &'static str,
        wanted: &impl Debug,
        is_stored: bool,
        now: Timestamp,
    ) -> bool {
        let mut hasher = DefaultHasher::new();
        format!("{wanted:?}").hash(&mut hasher);
        let wanted = Some(hasher.finish());
        let field = self.0.entry(name).or_default();
        let leaves = !is_stored && field.agreed == wanted;
        field.agreed = wanted.filter(|_| is_stored || leaves);
        field.conceded_at = leaves.then(|| field.conceded_at.unwrap_or(now));
        leaves
    }

    /// The fields whose disagreement has now lasted, each given only once; and when to ask again.
    pub(super) fn report(&mut self, now: Timestamp) -> (Vec<&'static str>, Option<Duration>) {
        let mut lasting = Vec::new();
        let mut waits = Vec::new();
        for (name, field) in self.0.iter_mut().filter(|(_, field)| !field.is_reported) {
            match field.conceded_at.map(|since| LASTING - now.duration_since(since)) {
                Some(left) if left.is_positive() => waits.push(left.unsigned_abs()),
                Some(_) => {
                    field.is_reported = true;
                    lasting.push(*name);
                }
                None => {}
            }
        }
        (lasting, waits.into_iter().min())
    }
}
