//! The write budget: a steady rate for each worker, of which some seconds' worth can be saved up.

use std::{collections::HashMap, time::Duration};

use kubebus_protocol::Name;
use tokio::time::Instant;

/// The longest that a guard asks a key to wait, so that it soon notices when the cause has gone.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(5);
const SAVED: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Budgets(HashMap<Name, Account>);

struct Account {
    /// When the writes so far will have been paid for.
    paid: Instant,
    /// The latest time at which a refused write was told to come back.
    promised: Instant,
}

impl Budgets {
    /// Charges one write, which costs `cost` of the worker's time, or says how long to wait. Each refusal
    /// is given a later turn than the last, so that a backlog does not come back all at once.
    pub fn spend(&mut self, worker: &Name, cost: Duration, now: Instant) -> Result<(), Duration> {
        let account = self.0.entry(worker.clone()).or_insert(Account { paid: now, promised: now });
        let paid = account.paid.max(now) + cost;
        let short = paid.saturating_duration_since(now + SAVED.max(cost));
        if short.is_zero() {
            account.paid = paid;
            return Ok(());
        }
        account.promised = (account.promised + cost).max(now + short).min(now + LONGEST_WAIT);
        Err(account.promised - now)
    }

    pub fn prune(&mut self, now: Instant) {
        self.0.retain(|_, account| account.paid > now);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::guard::seeded;

    const COST: Duration = Duration::from_millis(100);

    #[test]
    fn ten_seconds_worth_goes_at_once_and_the_rest_is_given_turns() {
        let mut budgets = Budgets::default();
        let now = Instant::now();
        let worker = "w".parse().unwrap();
        let outcomes: Vec<_> = (0..1000).map(|_| budgets.spend(&worker, COST, now)).collect();
        assert!(outcomes[..100].iter().all(Result::is_ok));
        assert_eq!(outcomes[100..103], [Err(COST), Err(2 * COST), Err(3 * COST)]);
        assert_eq!(outcomes[999], Err(LONGEST_WAIT));
        assert_eq!(budgets.spend(&"other".parse().unwrap(), COST, now), Ok(()));
        assert_eq!(budgets.spend(&worker, COST, now + COST), Ok(()), "refusals cost nothing");
    }

    #[test]
    fn a_share_too_small_to_save_up_still_lets_writes_through() {
        let mut budgets = Budgets::default();
        let now = Instant::now();
        let worker = "w".parse().unwrap();
        let spent = [0, 0, 2].map(|turn| budgets.spend(&worker, 2 * SAVED, now + turn * SAVED).is_ok());
        assert_eq!(spent, [true, false, true]);
    }

    proptest! {
            #![proptest_config(seeded())]

            #[test]
            fn no_timing_gets_more_than_the_rate_and_the_savings(gaps in prop::collection::vec(0..40u64, 1..2000)) {
    let mut budgets = Budgets::default();
    let start = Instant::now();
    let worker = "w".parse().unwrap();
    let mut now = start;
    let mut allowed = 0;
                for gap in gaps {
                    now += Duration::from_millis(gap);
                    budgets.prune(now);
                    allowed += u32::from(budgets.spend(&worker, COST, now).is_ok());
                }
                prop_assert!(allowed * COST <= now - start + SAVED);
            }
        }
}
