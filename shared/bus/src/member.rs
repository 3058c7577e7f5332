//! Being a member: renewing an entry by compare-and-set, and revoking members that went silent.
//!
//! A member acts until its timeout after *sending* its last acknowledged renewal. Another revokes it
//! only a timeout after *seeing* that renewal, and only if no later one is stored. So the two never
//! overlap, and no clocks are compared.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kubebus_protocol::{
    MemberEntry, MemberState,
    member::{IMPAIRED, MEMBER_PREFIX},
};
use kubebus_telemetry::{
    Check, Health,
    metrics::{self, KeyValue},
};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use crate::{
    Bucket, Bus, Error, MemberOptions, Roster, Task, View, cut_off::MOVES, random_id, roster::ENDED_KEPT,
};

/// How long failing renewals are looked into every second. After that it is every ten.
const FRESH_TROUBLE: Duration = Duration::from_secs(30);

/// The shortest timeout of any member. One that joins now cannot have been silent for its timeout any sooner.
const CALM: Duration = Duration::from_millis(500);

metrics::declare! {
    IS_IMPAIRED = gauge("kubebus.replica.impaired", "1 while a replica cannot do its job, and leaves it to others");
}

/// A member's state as it knows it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Standing {
    /// Its id. After a revocation or a wipe it joins again under a new one, with no claims.
    pub id: String,
    /// The number of its last acknowledged renewal; 0 before the first.
    pub renewal: u64,
    /// When that renewal was sent.
    pub sent: Instant,
    /// Until when it may act.
    pub deadline: Instant,
    /// When its first renewal under this id was acknowledged.
    pub joined: Instant,
    /// Since when its renewals have succeeded without a gap.
    pub steady_since: Instant,
    /// Whether its previous entry vanished or went back, as after a wipe or a rollback of NATS.
    pub after_reset: bool,
}

impl Standing {
    fn new(after_reset: bool) -> Self {
        let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
        let host: String =
            host.chars().take_while(|c| c.is_ascii_alphanumeric() || *c == '-').take(63).collect();
        let id = format!("{host}-{}", random_id());
        let now = Instant::now();
        Self { id, renewal: 0, sent: now, deadline: now, joined: now, steady_since: now, after_reset }
    }

    /// Whether the member may act now.
    pub fn is_acting(&self) -> bool {
        Instant::now() < self.deadline
    }
}

/// This process's membership of its identity's bucket. It is renewed until it is left or dropped.
#[derive(Clone)]
pub struct Member {
    shared: Arc<Shared>,
    _task: Arc<Task>,
}

struct Shared {
    bucket: Bucket,
    /// What its key begins with.
    prefix: String,
    timeout: Duration,
    entry: Mutex<MemberEntry>,
    standing: watch::Sender<Standing>,
    /// Whether its last renewal failed.
    failing: watch::Sender<bool>,
    cold: watch::Sender<bool>,
    renew_now: Notify,
    leaving: CancellationToken,
    left: CancellationToken,
}

impl Member {
    /// Joins in the background. A `cold` member gets no claims while a warm one exists.
    pub fn join(bus: &Bus, options: MemberOptions, version: &str, cold: bool, health: &Health) -> Self {
        let mut entry = MemberEntry::default();
        entry.version = version.into();
        entry.cold = cold;
        let check = health.check(format!("{}: member", bus.identity()));
        let member =
            Self::start(Bucket::of(bus, bus.identity()), MEMBER_PREFIX.into(), options, entry, check);
        member.set_impairment(None);
        member
    }

    /// Joins a bucket that others share, under the key `member.<group>.<id>`, so that NATS permissions
    /// can confine each group to its own entries. `group` is one subject token.
    pub fn join_group(
        bucket: Bucket,
        group: &str,
        options: MemberOptions,
        details: BTreeMap<String, String>,
        check: Check,
    ) -> Self {
        let mut entry = MemberEntry::default();
        entry.details = details;
        Self::start(bucket, format!("{MEMBER_PREFIX}{group}."), options, entry, check)
    }

    fn start(
        bucket: Bucket,
        prefix: String,
        options: MemberOptions,
        mut entry: MemberEntry,
        check: Check,
    ) -> Self {
        let timeout = options.member_timeout;
        entry.timeout_ms = u64::try_from(timeout.as_millis()).unwrap_or(u64::MAX);
        let shared = Arc::new(Shared {
            // Short enough for a second attempt before the deadline, and for one soon after a NATS election.
            bucket: bucket.within((timeout * 2 / 5).min(Duration::from_secs(2))),
            prefix,
            timeout,
            cold: watch::Sender::new(entry.cold),
            failing: watch::Sender::new(false),
            entry: Mutex::new(entry),
            standing: watch::Sender::new(Standing::new(false)),
            renew_now: Notify::new(),
            leaving: CancellationToken::new(),
            left: CancellationToken::new(),
        });
        let task = Task::spawn("member", shared.clone().run(check));
        Self { shared, _task: Arc::new(task) }
    }

    /// The member's standing, and its changes.
    pub fn standing(&self) -> watch::Receiver<Standing> {
        self.shared.standing.subscribe()
    }

    /// The member's timeout.
    pub fn timeout(&self) -> Duration {
        self.shared.timeout
    }

    /// The bucket that it is a member of.
    pub fn bucket(&self) -> &Bucket {
        &self.shared.bucket
    }

    /// Says that the member can do its job: its caches are loaded, and it is not impaired.
    pub fn warm(&self) {
        self.set_impairment(None);
        self.set_cold(false);
    }

    /// Says that the member cannot do its job for now, so that its work passes to one that can.
    pub fn cool(&self) {
        self.set_cold(true);
    }

    /// As [`Self::cool`], with the cause, which `kubebus doctor` shows until [`Self::warm`] is called.
    pub fn impair(&self, why: String) {
        self.set_impairment(Some(why));
        self.cool();
    }

    pub(crate) fn coldness(&self) -> watch::Receiver<bool> {
        self.shared.cold.subscribe()
    }

    fn set_cold(&self, cold: bool) {
        if self.shared.cold.send_if_modified(|was| std::mem::replace(was, cold) != cold) {
            self.renew_now();
        }
    }

    fn set_impairment(&self, why: Option<String>) {
        let identity = KeyValue::new("identity", self.bucket().bus().identity().to_string());
        IS_IMPAIRED.record(why.is_some().into(), &[identity]);
        let was_impaired = self.shared.entry.lock().details.contains_key(IMPAIRED);
        let id = self.shared.standing.borrow().id.clone();
        match &why {
            Some(why) if !was_impaired => {
                tracing::warn!("the replica {id} gives up its work to any that can do it: {why}")
            }
            None if was_impaired => tracing::info!("the replica {id} can do its work again"),
            _ => {}
        }
        self.set_or_remove_detail(IMPAIRED, why);
    }

    /// Replaces what the member tells others about itself, from its next renewal on.
    pub fn describe(&self, details: BTreeMap<String, String>) {
        self.shared.entry.lock().details = details;
    }

    /// Sets one of the member's details, and leaves the others.
    pub fn set_detail(&self, key: &str, value: String) {
        self.set_or_remove_detail(key, Some(value));
    }

    /// As [`Self::set_detail`]. `None` removes the detail.
    pub fn set_or_remove_detail(&self, key: &str, value: Option<String>) {
        let details = &mut self.shared.entry.lock().details;
        details.remove(key);
        details.extend(value.map(|value| (key.into(), value)));
    }

    /// Renews without waiting for the interval.
    pub fn renew_now(&self) {
        self.shared.renew_now.notify_one();
    }

    /// Stops acting, and says so, which frees the member's claims at once.
    pub async fn leave(&self) {
        self.shared.leaving.cancel();
        _ = tokio::time::timeout(Duration::from_secs(3), self.shared.left.cancelled()).await;
    }

    /// How long until [`Self::revoke_silent`] should look at `roster` again: `tick` if a member is about to time
    /// out, and longer if none is.
    pub fn next_look(&self, roster: &Roster, tick: Duration) -> Duration {
        let standing = self.shared.standing.borrow().clone();
        let late = silent(&roster.view().borrow(), &standing, self.shared.timeout, Instant::now() + CALM);
        if late.is_empty() { CALM } else { tick }
    }

    /// Revokes the members in `roster` that have been silent for their timeout. Silence counts only
    /// while this member's own renewals succeed, so an outage of NATS revokes nobody.
    pub async fn revoke_silent(&self, roster: &Roster) {
        let standing = self.shared.standing.borrow().clone();
        if standing.renewal == 0 || standing.sent.elapsed() > self.shared.gap() {
            return;
        }
        let silent_at = |time| silent(&roster.view().borrow(), &standing, self.shared.timeout, time);
        let bucket = roster.bucket().clone().expiring(ENDED_KEPT);
        for (id, mut entry, revision) in silent_at(Instant::now()) {
            entry.state = MemberState::Revoked;
            match bucket.update_unless_rewritten(&format!("{MEMBER_PREFIX}{id}"), &entry, revision).await {
                Ok(_) => tracing::info!(member = id, "revoked a silent member"),
                // A conflict ends once the view shows the write that won. If it has lasted for a timeout, the view
                // comes from a copy of the bucket that differs from the leader's.
                Err(Error::Conflict)
                    if silent_at(Instant::now() - self.shared.timeout)
                        .iter()
                        .any(|(late, ..)| *late == id) =>
                {
                    tracing::warn!("NATS keeps refusing a revocation; reading the members and claims again");
                    return roster.reload();
                }
                Err(_) => {}
            }
        }
    }
}

/// The members to revoke, each with its entry and revision. One that a claim names but that has no
/// entry is waited out like any other.
fn silent(
    view: &View,
    me: &Standing,
    own_timeout: Duration,
    now: Instant,
) -> Vec<(String, MemberEntry, u64)> {
    let waited = |at: Instant, timeout| {
        view.synced && now.saturating_duration_since(at.max(me.steady_since)) >= timeout
    };
    let present = view.active().filter(|(_, seen)| {
        let timeout = if seen.entry.timeout_ms == 0 {
            own_timeout
        } else {
            Duration::from_millis(seen.entry.timeout_ms)
        };
        waited(seen.at, timeout)
    });
    let missing = view.claims.values().filter(|claim| {
        let holder = &claim.entry.member;
        !holder.is_empty() && !view.members.contains_key(holder) && waited(claim.at, own_timeout)
    });
    let mut found: BTreeMap<_, _> =
        present.map(|(id, seen)| (id, (seen.entry.clone(), seen.revision))).collect();
    found.extend(missing.map(|claim| (&claim.entry.member, (MemberEntry::default(), 0))));
    found.remove(&me.id);
    found.into_iter().map(|(id, (entry, revision))| (id.clone(), entry, revision)).collect()
}

/// What a failed compare-and-set turned out to mean.
enum Lost {
    /// An earlier renewal was stored, though its answer never came.
    OwnWrite(u64),
    Revoked,
    Reset,
}

impl Shared {
    /// A pause between renewals longer than this means that NATS or this process stalled.
    fn gap(&self) -> Duration {
        self.timeout * 3 / 5
    }

    fn key(&self) -> String {
        format!("{}{}", self.prefix, self.standing.borrow().id)
    }

    async fn run(self: Arc<Self>, check: Check) {
        let mut revision = 0;
        let renewing = async {
            loop {
                let began = Instant::now();
                let renewed = self.renew(&mut revision).await;
                self.failing.send_replace(renewed.is_err());
                let longest = Duration::from_millis(if renewed.is_ok() { 3000 } else { 500 });
                match renewed {
                    Ok(()) => check.pass(),
                    Err(_) if self.standing.borrow().is_acting() => {}
                    // Services start in any order, so a short wait for the writer is normal.
                    Err(error) if self.standing.borrow().sent.elapsed() < self.timeout => check.wait(error),
                    Err(error) => check.fail(format_args!("paused: {error}")),
                }
                let next = began + (self.timeout / 5).min(longest);
                _ = tokio::time::timeout_at(next, self.renew_now.notified()).await;
            }
        };
        self.leaving
            .run_until_cancelled(futures::future::join(renewing, self.find_a_server_that_works()))
            .await;
        self.standing.send_modify(|standing| standing.deadline = Instant::now());
        let mut entry = self.entry.lock().clone();
        entry.state = MemberState::Left;
        // No compare-and-set is needed: the id is this process's alone, and an end is final either way.
        _ = self.bucket.clone().expiring(ENDED_KEPT).put(&self.key(), &entry).await;
        self.left.cancel();
    }

    /// While renewals fail, looks for a NATS server through which they would not.
    async fn find_a_server_that_works(&self) {
        // The series exists from the start, so that an alert sees its first increase.
        MOVES.add(0, &[]);
        let mut failing = self.failing.subscribe();
        let key = format!("{}{}", self.prefix, random_id());
        while failing.wait_for(|failing| *failing).await.is_ok() {
            // Only a write shows that a server has a majority. This one is of a member that has left, since a
            // candidate may write nothing but members' entries.
            let mut entry = self.entry.lock().clone();
            entry.state = MemberState::Left;
            let stores = |bus| {
                let bucket = self.bucket.over(bus).expiring(Duration::from_secs(1));
                let (key, entry) = (&key, &entry);
                async move { bucket.put(key, entry).await.is_ok() }
            };
            self.bucket.bus().leave_if_cut_off(stores).await;
            let is_fresh = self.standing.borrow().sent.elapsed() < FRESH_TROUBLE;
            tokio::time::sleep(Duration::from_secs(if is_fresh { 1 } else { 10 })).await;
        }
    }

    async fn renew(&self, revision: &mut u64) -> Result<(), Error> {
        let entry = {
            let mut entry = self.entry.lock();
            entry.renewal += 1;
            entry.cold = *self.cold.borrow();
            entry.clone()
        };
        let sent = Instant::now();
        let error = match self.bucket.update(&self.key(), &entry, *revision).await {
            Ok(stored) => {
                *revision = stored;
                self.acknowledged(entry.renewal, sent);
                return Ok(());
            }
            Err(error) => error,
        };
        match error {
            Error::NoStream => self.bucket.ensure().await?,
            Error::Conflict => match self.explain(*revision).await? {
                Lost::OwnWrite(stored) => *revision = stored,
                lost => {
                    let reset = matches!(lost, Lost::Reset);
                    let why =
                        if reset { "the bus was wiped or rolled back" } else { "this member was revoked" };
                    tracing::warn!("{why}; joining again");
                    self.standing.send_replace(Standing::new(reset));
                    *revision = 0;
                }
            },
            _ => return Err(error),
        }
        // The cause is dealt with, but a pause keeps a lasting one from making this spin.
        tokio::time::sleep(Duration::from_millis(20)).await;
        self.renew_now.notify_one();
        Err(error)
    }

    /// Finds out why a renewal failed. If the answer is stale, the member only takes a new id needlessly,
    /// or fails once more.
    async fn explain(&self, revision: u64) -> Result<Lost, Error> {
        match self.bucket.get::<MemberEntry>(&self.key()).await {
            Ok(Some(found)) if found.value.state != MemberState::Active => Ok(Lost::Revoked),
            Ok(Some(found)) if found.revision >= revision => Ok(Lost::OwnWrite(found.revision)),
            Ok(_) | Err(Error::Codec(_)) => Ok(Lost::Reset),
            Err(error) => Err(error),
        }
    }

    fn acknowledged(&self, renewal: u64, sent: Instant) {
        let now = Instant::now();
        self.standing.send_modify(|standing| {
            if standing.renewal == 0 {
                standing.joined = now;
            }
            if standing.renewal == 0 || now - standing.sent > self.gap() {
                standing.steady_since = now;
            }
            standing.renewal = renewal;
            standing.sent = sent;
            standing.deadline = sent + self.timeout;
        });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::roster::tests::view;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn each_member_is_waited_out_for_its_own_timeout_of_steady_renewals() {
        let mut view = view(&[
            ("member.quick", json!({"timeout_ms": 1000})),
            ("member.slow", json!({"timeout_ms": 9000})),
            ("member.left", json!({"state": "left"})),
            ("claim.a", json!({"member": "missing"})),
            ("claim.b", json!({"member": ""})),
        ]);
        view.synced = true;
        let mut me = Standing::new(false);
        let start = Instant::now();
        let revoked = |view: &View, me: &Standing, seconds: u32| {
            Vec::from_iter(
                silent(view, me, 3 * SECOND, start + seconds * SECOND).into_iter().map(|found| found.0),
            )
        };
        assert!(revoked(&view, &me, 0).is_empty());
        assert_eq!(revoked(&view, &me, 1), ["quick"]);
        assert_eq!(revoked(&view, &me, 3), ["missing", "quick"]);
        assert_eq!(revoked(&view, &me, 9), ["missing", "quick", "slow"]);

        me.steady_since = start + 9 * SECOND;
        assert!(revoked(&view, &me, 9).is_empty(), "silence during our own outage does not count");
        view.synced = false;
        assert!(revoked(&view, &me, 99).is_empty());
    }
}
