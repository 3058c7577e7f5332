//! Fencing: refusing an intent from a replica that no longer owns the key.
//!
//! A claim can still move between this check and the API call. What makes such a late write harmless is
//! its preconditions: it lands only if the object is exactly as it was read.

use std::time::Duration;

use hashlink::LruCache;
use kubebus_bus::{Bucket, Bus, Roster, Verdict};
use kubebus_protocol::{ClaimRef, Name, Refusal, refusal};
use parking_lot::Mutex;

/// A worker often sends its first intent before the news of its claim gets here.
const CATCH_UP: Duration = Duration::from_millis(250);
const MAX_ROSTERS: usize = 1024;

/// The buckets of the workers that have sent claims, followed live.
pub(crate) struct Fence {
    bus: Bus,
    followed: Mutex<LruCache<Name, Roster>>,
}

impl Fence {
    pub fn new(bus: Bus) -> Self {
        Self { bus, followed: Mutex::new(LruCache::new(MAX_ROSTERS)) }
    }

    fn of(&self, worker: &Name) -> Roster {
        let mut followed = self.followed.lock();
        if let Some(roster) = followed.get(worker) {
            return roster.clone();
        }
        let roster = Roster::follow(Bucket::of(&self.bus, worker));
        followed.insert(worker.clone(), roster.clone());
        roster
    }

    /// Refuses an intent whose claim its sender does not own. An intent from outside a pass has no claim.
    pub async fn check(&self, worker: &Name, claim: Option<&ClaimRef>) -> Result<(), Refusal> {
        let Some(claim @ ClaimRef { name, .. }) = claim else { return Ok(()) };
        let mut view = self.of(worker).view();
        _ = tokio::time::timeout(CATCH_UP, view.wait_for(|view| view.check(claim) != Verdict::Unseen)).await;
        let verdict = view.borrow().check(claim);
        match verdict {
            Verdict::Held => Ok(()),
            Verdict::Deposed => Err(refusal!(Deposed, "{} no longer holds {name}", claim.member)),
            Verdict::Unseen => Err(refusal!(Retry, "the writer has not seen {name} being taken")),
        }
    }
}
