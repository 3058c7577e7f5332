//! Telling when the log has dropped an event that a consumer had not read. No I/O.
//!
//! NATS moves a consumer past such events without a word, so its present place proves nothing. What counts is the
//! first event that it needed when it was last looked at.

use std::collections::BTreeMap;

use crate::checkpoint::Extent;

/// The most consumers that are looked after.
const MAX_CONSUMERS: usize = 1000;
/// The need of a consumer that is not judged yet.
const NEW: u64 = u64::MAX;

/// For each consumer, the first event that it has not acknowledged; `None` if it has all that it wants.
pub(crate) type Unread = BTreeMap<String, Option<u64>>;

/// Brings `needs` up to date, and gives the consumers that may have missed an event. `log` must be no newer than
/// `unread`. `earlier_first` is where the log began two looks ago.
pub(crate) fn observe(
    needs: &mut BTreeMap<String, u64>,
    log: &Extent,
    earlier_first: u64,
    unread: Unread,
) -> Vec<String> {
    let before = std::mem::take(needs);
    let mut missed = Vec::new();
    for (consumer, next) in unread.into_iter().take(MAX_CONSUMERS) {
        let known = before.get(&consumer).copied();
        let is_at_the_edge = next.is_some_and(|next| next <= log.first);
        // The log is dropping events, and this consumer may have been made a moment ago, with no time to read any.
        if known.is_none() && log.first > 1 && is_at_the_edge {
            needs.insert(consumer, NEW);
            continue;
        }
        let needed = match known {
            // It has still read nothing, and was made when the log began there, or later.
            Some(NEW) if is_at_the_edge => earlier_first,
            // A new consumer has missed nothing, wherever the log begins.
            Some(NEW) | None => log.first,
            Some(needed) => needed,
        };
        if needed < log.first {
            missed.push(consumer.clone());
        }
        needs.insert(consumer, next.unwrap_or(log.last + 1).max(needed));
    }
    missed
}

/// Notes a gap. Whatever a consumer misses before it needs no second one.
pub(crate) fn note_gap(needs: &mut BTreeMap<String, u64>, sequence: u64) {
    needs.values_mut().for_each(|need| *need = sequence);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn has_missed(needs: &mut BTreeMap<String, u64>, [first, last]: [u64; 2], next: Option<u64>) -> bool {
        !observe(needs, &Extent { first, last, ..Extent::default() }, 1, [("c".into(), next)].into())
            .is_empty()
    }

    #[test]
    fn a_consumer_that_keeps_up_misses_nothing_as_the_log_moves_on() {
        let needs = &mut BTreeMap::new();
        assert!(!has_missed(needs, [50, 100], Some(1)), "it is new");
        assert!(!has_missed(needs, [55, 120], None));
        // Its filter matched nothing for a long time, so its last acknowledgement is old.
        assert!(!has_missed(needs, [110, 130], Some(60)));
        assert!(!has_missed(needs, [121, 140], Some(60)));
    }

    #[test]
    fn a_consumer_that_is_overrun_before_the_first_look_at_it_is_noticed_at_the_second() {
        let needs = &mut BTreeMap::new();
        assert!(!has_missed(needs, [3, 12], Some(3)));
        assert!(has_missed(needs, [3, 12], Some(3)));
    }

    #[test]
    fn a_consumer_that_is_down_needs_one_gap_for_as_long_as_the_log_has_it() {
        let needs = &mut BTreeMap::new();
        assert!(!has_missed(needs, [1, 100], Some(10)));
        assert!(has_missed(needs, [11, 110], None), "even if NATS has moved it on");
        note_gap(needs, 111);
        assert!(!has_missed(needs, [111, 200], Some(10)));
        assert!(has_missed(needs, [112, 201], Some(10)));
    }
}
