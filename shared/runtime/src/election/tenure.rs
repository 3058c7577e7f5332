//! A candidate's side of the election, without I/O: from renewals and grants to a term and a deadline.
//!
//! Others wait a whole timeout after a renewal was sent. The leader is told to stop at 85% of it and must
//! have stopped at 95%, so clock rates may differ by 5%.

use std::{collections::VecDeque, time::Duration};

use kubebus_protocol::pool::LeaseEntry;
use tokio::time::Instant;

/// More renewals than fit into the longest timeout.
const RENEWALS_KEPT: usize = 128;

/// Where a candidate is in its one term.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// It has not led.
    Standing,
    /// It leads until `until`, unless a later grant comes before then.
    Leading {
        /// Its term.
        term: u64,
        /// When it must begin to stop.
        until: Instant,
    },
    /// It led, and never leads in that term again.
    Over {
        /// When it had to begin to stop.
        since: Instant,
    },
}

/// One candidate's renewals, and the term that follows from them.
#[derive(Clone, Debug)]
pub struct Tenure {
    id: String,
    timeout: Duration,
    renewals: VecDeque<(u64, Instant)>,
    phase: Phase,
}

impl Tenure {
    /// A candidate that has not renewed yet.
    pub fn new(timeout: Duration) -> Self {
        Self { id: String::new(), timeout, renewals: VecDeque::new(), phase: Phase::Standing }
    }

    /// The member id of its latest renewal.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Its phase at `now`.
    pub fn phase(&self, now: Instant) -> Phase {
        match self.phase {
            Phase::Leading { until, .. } if now >= until => Phase::Over { since: until },
            phase => phase,
        }
    }

    /// When its work must have stopped, once it has led.
    pub fn deadline(&self) -> Option<Instant> {
        match self.phase {
            Phase::Standing => None,
            Phase::Leading { until: at, .. } | Phase::Over { since: at } => Some(at + self.timeout / 10),
        }
    }

    /// Notes an acknowledged renewal; 0 stands for none. A new id ends the term.
    pub fn renewed(&mut self, id: &str, renewal: u64, sent: Instant, now: Instant) {
        if id != self.id {
            self.end(now);
            self.id = id.into();
            self.renewals.clear();
        }
        if renewal > self.renewals.back().map_or(0, |(last, _)| *last) {
            self.renewals.push_back((renewal, sent));
            self.renewals.drain(..self.renewals.len().saturating_sub(RENEWALS_KEPT));
        }
    }

    /// Takes in the Lease's entry. It may be given again, as after a renewal that it already names.
    pub fn observe(&mut self, entry: &LeaseEntry, now: Instant) {
        self.phase = self.phase(now);
        let Some(grant) =
            entry.grant.as_ref().filter(|grant| grant.member == self.id && entry.holder == self.id)
        else {
            return self.end(now);
        };
        // A renewal whose answer was lost is not known here; an earlier one errs on the safe side.
        let Some((_, sent)) = self.renewals.iter().rfind(|(renewal, _)| *renewal <= grant.renewal) else {
            return;
        };
        let granted = *sent + self.timeout * 85 / 100;
        match self.phase {
            Phase::Standing if granted > now => {
                self.phase = Phase::Leading { term: grant.term, until: granted }
            }
            Phase::Leading { term, until } if term == grant.term => {
                self.phase = Phase::Leading { term, until: until.max(granted) };
            }
            _ => self.end(now),
        }
    }

    /// Ends the term, if there is one.
    pub fn end(&mut self, now: Instant) {
        if let Phase::Leading { until, .. } = self.phase {
            self.phase = Phase::Over { since: until.min(now) };
        }
    }
}

#[cfg(test)]
mod tests {
    use kubebus_protocol::pool::Grant;

    use super::*;

    fn granted(member: &str, renewal: u64, term: u64) -> LeaseEntry {
        let mut entry = LeaseEntry::default();
        entry.holder = member.into();
        entry.grant = Some(Grant { member: member.into(), renewal, term, timeout_ms: 0 });
        entry
    }

    /// With a timeout of 100 s, and renewals 1 and 3 sent at 0 s and 40 s.
    fn standing() -> (Tenure, impl Fn(u64) -> Instant) {
        let mut tenure = Tenure::new(Duration::from_secs(100));
        let start = Instant::now();
        let at = move |seconds| start + Duration::from_secs(seconds);
        tenure.renewed("me", 1, at(0), at(0));
        tenure.renewed("me", 3, at(40), at(40));
        (tenure, at)
    }

    #[test]
    fn the_deadline_counts_from_sending_the_renewal_that_the_grant_names() {
        let (mut tenure, at) = standing();
        tenure.observe(&granted("me", 2, 7), at(50));
        assert_eq!(tenure.phase(at(50)), Phase::Leading { term: 7, until: at(85) });
        assert_eq!(tenure.deadline(), Some(at(95)));
        tenure.observe(&granted("me", 3, 7), at(60));
        tenure.observe(&granted("me", 1, 7), at(61));
        assert_eq!(tenure.phase(at(61)), Phase::Leading { term: 7, until: at(125) });
    }

    #[test]
    fn a_late_grant_neither_begins_nor_revives_a_term() {
        let (mut tenure, at) = standing();
        let mut late = tenure.clone();
        late.observe(&granted("me", 1, 7), at(85));
        assert_eq!(late.phase(at(85)), Phase::Standing);
        tenure.observe(&granted("me", 1, 7), at(50));
        tenure.observe(&granted("me", 3, 7), at(86));
        assert_eq!(tenure.phase(at(86)), Phase::Over { since: at(85) });
    }

    #[test]
    fn another_holder_term_or_id_ends_the_term_at_once() {
        let (mut leading, at) = standing();
        leading.observe(&granted("me", 3, 7), at(50));
        let mut foreign = granted("me", 3, 7);
        foreign.holder = "scheduler".into();
        for entry in [foreign, granted("other", 3, 8), granted("me", 3, 8)] {
            let mut tenure = leading.clone();
            tenure.observe(&entry, at(51));
            assert_eq!(
                (tenure.phase(at(51)), tenure.deadline()),
                (Phase::Over { since: at(51) }, Some(at(61)))
            );
        }
        leading.renewed("new", 0, at(52), at(52));
        assert_eq!(leading.phase(at(52)), Phase::Over { since: at(52) });
    }
}
