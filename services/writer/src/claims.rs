//! Checks an intent's claim against its worker's bucket.

use std::{collections::HashMap, time::Duration};

use kubebus_bus::{Bucket, Bus, Roster, Verdict};
use kubebus_protocol::{
    member::ClaimRef,
    names::Name,
    reply::{Code, Refusal},
};
use parking_lot::Mutex;
use tokio::time::Instant;

/// A worker often sends its first intent before the news of its claim gets here.
const CATCH_UP: Duration = Duration::from_millis(250);
const MAX_ROSTERS: usize = 1024;

/// The buckets of the workers that have sent claims, followed live.
pub(crate) struct Rosters {
    bus: Bus,
    followed: Mutex<HashMap<Name, (Roster, Instant)>>,
}

impl Rosters {
    pub fn new(bus: Bus) -> Self {
        Self { bus, followed: Mutex::default() }
    }

    fn of(&self, worker: &Name) -> Roster {
        let mut followed = self.followed.lock();
        if followed.len() >= MAX_ROSTERS && !followed.contains_key(worker) {
            let idlest = followed.iter().min_by_key(|(_, (_, used))| *used).map(|(worker, _)| worker.clone());
            idlest.map(|worker| followed.remove(&worker));
        }
        let follow = || (Roster::follow(Bucket::of(&self.bus, worker)), Instant::now());
        let (roster, used) = followed.entry(worker.clone()).or_insert_with(follow);
        *used = Instant::now();
        roster.clone()
    }

    /// Refuses an owner that is known to be deposed. The check and the API call are not atomic, so it is
    /// the write's preconditions that make a late one harmless.
    pub async fn check(&self, worker: &Name, claim: &ClaimRef) -> Result<(), Refusal> {
        let mut view = self.of(worker).view();
        _ = tokio::time::timeout(CATCH_UP, view.wait_for(|view| view.check(claim) != Verdict::Unseen)).await;
        let (verdict, name) = (view.borrow().check(claim), &claim.name);
        match verdict {
            Verdict::Held => Ok(()),
            Verdict::Deposed => {
                Err(Refusal::new(Code::Deposed, format_args!("{} no longer holds {name}", claim.member)))
            }
            Verdict::Unseen => {
                Err(Refusal::new(Code::Retry, format_args!("the writer has not seen {name} being taken")))
            }
        }
    }
}
