//! Claims: each gives one member one thing, such as a shard or a feed.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
    time::Duration,
};

use futures::future::join_all;
use kubebus_protocol::{ClaimEntry, ClaimRef, Spread, member::CLAIM_PREFIX, shard::assign};
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use crate::{Error, Member, Roster, Standing, Task, Verdict, View, roster::ENDED_KEPT};

/// How often to plan again while a move has failed or waits, or a member is about to time out.
const TICK: Duration = Duration::from_millis(200);

/// A claim that this member took. It passes to another live member only after every clone is dropped, so
/// work in flight keeps a clone.
#[derive(Clone)]
pub struct Claim(Arc<Ownership>);

struct Ownership {
    reference: ClaimRef,
    member: Member,
    standing: watch::Receiver<Standing>,
    ending: CancellationToken,
    dropped: Arc<Notify>,
}

impl Drop for Ownership {
    fn drop(&mut self) {
        self.dropped.notify_one();
    }
}

impl Claim {
    /// What an intent carries.
    pub fn reference(&self) -> &ClaimRef {
        &self.0.reference
    }

    /// Whether the member that took the claim may act now.
    pub fn is_acting(&self) -> bool {
        let standing = self.0.standing.borrow();
        standing.id == self.0.reference.member && standing.is_acting()
    }

    /// Completes when the claim is lost or wanted elsewhere: finish, and drop it.
    pub async fn ending(&self) {
        self.0.ending.cancelled().await;
    }

    /// Waits until a renewal sent after this call is acknowledged, which proves that nobody had taken
    /// the claim by then. Gives `false` if the member was revoked.
    pub async fn prove(&self) -> bool {
        let asked = Instant::now();
        let id = &self.0.reference.member;
        let mut standing = self.0.standing.clone();
        self.0.member.renew_now();
        let renewed = standing.wait_for(|standing| standing.id != *id || standing.sent >= asked).await;
        renewed.is_ok_and(|standing| standing.id == *id)
    }
}

/// The claims that a member owns and should keep, by name.
pub type Owned = BTreeMap<String, Claim>;

/// Takes this member's share of a set of claims, and hands over the rest.
pub struct Claims {
    wanted: watch::Sender<BTreeSet<String>>,
    owned: watch::Receiver<Owned>,
    roster: Roster,
    _task: Task,
}

impl Claims {
    /// Starts with an empty set. Names are single subject tokens.
    pub fn start(member: &Member, spread: Spread) -> Self {
        Self::with(member, spread, member.timeout())
    }

    /// As [`Self::start`], for claims whose work goes through an [`Appender`](crate::Appender). That keeps two
    /// owners apart by itself, so these claims are taken at once even in a new bucket.
    pub fn start_fenced(member: &Member, spread: Spread) -> Self {
        Self::with(member, spread, Duration::ZERO)
    }

    fn with(member: &Member, spread: Spread, doubt_time: Duration) -> Self {
        let (wanted, wanted_changes) = watch::channel(BTreeSet::new());
        let (publish, owned) = watch::channel(Owned::new());
        let roster = Roster::follow(member.bucket().clone());
        let balancer = Balancer {
            roster: roster.clone(),
            member: member.clone(),
            spread,
            doubt_time,
            wanted: wanted_changes,
            owned: publish,
            taken: BTreeMap::new(),
            share: BTreeSet::new(),
            share_inputs: Vec::new(),
            dropped: Arc::default(),
            refused_since: None,
        };
        Self { wanted, owned, roster, _task: Task::spawn("claims", balancer.run()) }
    }

    /// Sets the claims to be spread over the members.
    pub fn want(&self, names: BTreeSet<String>) {
        self.wanted.send_if_modified(|wanted| std::mem::replace(wanted, names) != *wanted);
    }

    /// The members among which the claims are spread.
    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    /// The claims owned, and their changes.
    pub fn owned(&self) -> watch::Receiver<Owned> {
        self.owned.clone()
    }

    #[doc(hidden)]
    pub fn held(&self) -> watch::Receiver<Owned> {
        self.owned()
    }
}

/// The loop that takes and releases claims.
struct Balancer {
    member: Member,
    roster: Roster,
    spread: Spread,
    /// How long after joining a new or rolled-back bucket no claim is taken.
    doubt_time: Duration,
    wanted: watch::Receiver<BTreeSet<String>>,
    owned: watch::Sender<Owned>,
    /// Claims owned or still being finished, each with [`View::loads`] as it was when it was taken.
    taken: BTreeMap<String, (Weak<Ownership>, u64)>,
    /// The claims that this member should own.
    share: BTreeSet<String>,
    /// What `share` was worked out from: the eligible members, and then this member's id.
    share_inputs: Vec<String>,
    dropped: Arc<Notify>,
    /// Since when every plan has had a move that was refused as a conflict.
    refused_since: Option<Instant>,
}

/// A compare-and-set of a claim's entry.
#[derive(Debug, PartialEq)]
struct Move {
    name: String,
    revision: u64,
    take: bool,
}

/// What to take and release. `busy` claims are owned or being finished, and stay as they are. A claim that is
/// not `wanted` is released for an owner that has ended, too.
fn moves(
    view: &View,
    me: &str,
    share: &BTreeSet<String>,
    wanted: &BTreeSet<String>,
    busy: impl Fn(&str) -> bool,
) -> Vec<Move> {
    let takes = share.iter().filter_map(|name| {
        let Some(seen) = view.claims.get(name) else { return Some((name, 0, true)) };
        let owner = seen.entry.member.as_str();
        (owner.is_empty() || owner == me || view.has_ended(owner)).then_some((name, seen.revision, true))
    });
    let surplus = view.claims.iter().filter(|(name, seen)| match seen.entry.member.as_str() {
        owner if owner == me => !share.contains(*name),
        owner => !wanted.contains(*name) && view.has_ended(owner),
    });
    let all = takes.chain(surplus.map(|(name, seen)| (name, seen.revision, false)));
    all.filter(|(name, ..)| !busy(name))
        .map(|(name, revision, take)| Move { name: name.clone(), revision, take })
        .collect()
}

impl Balancer {
    async fn run(mut self) {
        let mut view = self.roster.view();
        let mut standing = self.member.standing();
        loop {
            self.member.revoke_silent(&self.roster).await;
            let me = standing.borrow_and_update().clone();
            let (moves, loads) = {
                let view = view.borrow_and_update();
                self.update_share(&view, &me);
                self.end_claims(&view, &me);
                (self.plan(&view, &me), view.loads)
            };
            let succeeded = self.make(moves, &me, loads).await;
            if !succeeded {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            let is_settled = succeeded && me.joined.elapsed() > self.doubt_time + TICK;
            let pause = if is_settled { self.member.next_look(&self.roster, TICK) } else { TICK };
            tokio::select! {
                _ = view.changed() => {}
                _ = standing.changed() => {}
                _ = self.wanted.changed() => self.wanted.mark_changed(),
                () = self.dropped.notified() => {}
                () = tokio::time::sleep(pause) => {}
            }
        }
    }

    fn update_share(&mut self, view: &View, me: &Standing) {
        let members = view.eligible();
        let inputs = || members.iter().copied().chain([me.id.as_str()]);
        let wanted = self.wanted.borrow_and_update();
        if wanted.has_changed() || !inputs().eq(&self.share_inputs) {
            let owners = assign(wanted.iter().map(String::as_str), &members, self.spread);
            let mine =
                owners.into_iter().filter(|(_, owner)| *owner == me.id).map(|(name, _)| name.to_owned());
            self.share = mine.collect();
            self.share_inputs = inputs().map(String::from).collect();
        }
    }

    fn end_claims(&mut self, view: &View, me: &Standing) {
        self.owned.send_if_modified(|owned| {
            let before = owned.len();
            owned.retain(|name, claim| {
                let lost = match view.check(claim.reference()) {
                    Verdict::Held => false,
                    Verdict::Deposed => true,
                    // Either the view lags behind the take, or it was loaded anew and the take is gone.
                    Verdict::Unseen => self.taken.get(name).is_none_or(|(_, loads)| *loads != view.loads),
                };
                let keep = !lost && claim.reference().member == me.id && self.share.contains(name);
                if !keep {
                    claim.0.ending.cancel();
                }
                keep
            });
            owned.len() != before
        });
        self.taken.retain(|_, (ownership, _)| ownership.strong_count() > 0);
    }

    fn plan(&self, view: &View, me: &Standing) -> Vec<Move> {
        // Members of a bucket that was wiped or rolled back may still be acting on its claims.
        let doubtful = (me.after_reset || view.claims.is_empty()) && me.joined.elapsed() < self.doubt_time;
        if doubtful || !view.synced || !me.is_acting() {
            return Vec::new();
        }
        moves(view, &me.id, &self.share, &self.wanted.borrow(), |name| self.taken.contains_key(name))
    }

    async fn store(&self, Move { name, revision, take }: &Move, me: &str) -> Result<u64, Error> {
        let key = format!("{CLAIM_PREFIX}{name}");
        let entry = ClaimEntry::held_by(if *take { me } else { "" });
        let bucket = self.member.bucket();
        let is_released =
            self.roster.view().borrow().claims.get(name).is_some_and(|seen| seen.entry.member.is_empty());
        let stored = match *take && is_released {
            true => bucket.update_unless_rewritten(&key, &entry, *revision).await?,
            false => bucket.update(&key, &entry, *revision).await?,
        };
        // Only a second release expires. A crash of NATS can revive the entry before it, which must be free too.
        if !take && !self.wanted.borrow().contains(name) {
            _ = bucket.clone().expiring(ENDED_KEPT).update(&key, &entry, stored).await;
        }
        Ok(stored)
    }

    /// A conflict ends once the view shows the write that won. If it lasts, the view comes from a damaged copy
    /// of the bucket, and a new consumer may read a sound one.
    fn note_conflicts(&mut self, any: bool) {
        self.refused_since = any.then(|| self.refused_since.unwrap_or_else(Instant::now));
        if self.refused_since.take_if(|since| since.elapsed() > self.member.timeout()).is_some() {
            tracing::warn!("NATS keeps refusing a claim; reading the members and claims again");
            self.roster.reload();
        }
    }

    /// Says whether every move succeeded. One that did not is planned again from the next view.
    async fn make(&mut self, moves: Vec<Move>, me: &Standing, loads: u64) -> bool {
        let results = join_all(moves.iter().map(|step| self.store(step, &me.id))).await;
        let succeeded = results.iter().all(Result::is_ok);
        self.note_conflicts(results.iter().any(|result| matches!(result, Err(Error::Conflict))));
        let mut gained = Owned::new();
        for (Move { name, take, .. }, result) in moves.into_iter().zip(results) {
            let (true, Ok(revision)) = (take, result) else { continue };
            let ownership = Arc::new(Ownership {
                reference: ClaimRef { name: name.clone(), member: me.id.clone(), revision },
                member: self.member.clone(),
                standing: self.member.standing(),
                ending: CancellationToken::new(),
                dropped: self.dropped.clone(),
            });
            self.taken.insert(name.clone(), (Arc::downgrade(&ownership), loads));
            gained.insert(name, Claim(ownership));
        }
        if !gained.is_empty() {
            self.owned.send_modify(|owned| owned.extend(gained));
        }
        succeeded
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::roster::tests::view;

    #[test]
    fn only_free_claims_are_taken_and_only_finished_ones_released() {
        let view = view(&[
            ("member.live", json!({})),
            ("member.dead", json!({"state": "revoked"})),
            ("claim.of-live", json!({"member": "live"})),
            ("claim.of-dead", json!({"member": "dead"})),
            ("claim.of-missing", json!({"member": "missing"})),
            ("claim.released", json!({"member": ""})),
            ("claim.surplus", json!({"member": "me"})),
            ("claim.finishing", json!({"member": "me"})),
            ("claim.unwanted", json!({"member": "dead"})),
        ]);
        let share = ["new", "of-live", "of-dead", "of-missing", "released"].map(String::from).into();
        let planned = moves(&view, "me", &share, &share, |name| name == "finishing");
        let planned: Vec<_> =
            planned.iter().map(|step| (step.name.as_str(), step.revision, step.take)).collect();
        assert_eq!(
            planned,
            [
                ("new", 0, true),
                ("of-dead", 4, true),
                ("released", 6, true),
                ("surplus", 7, false),
                ("unwanted", 9, false)
            ]
        );
    }
}
