//! Standing for a pool. A candidate is only a member: leader-pool holds the Lease for it.

use std::{collections::BTreeSet, convert::Infallible, sync::Arc, time::Duration};

use kubebus_bus::{Bucket, Bus, Error, Member, MemberOptions, Mirror, Task, Update};
use kubebus_protocol::{
    names::token,
    pool::{Candidacy, LeaseEntry, Pool, Purpose, SECTION, SERVICE, lease_key},
};
use kubebus_telemetry::{Check, Health};
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use super::tenure::{Phase, Tenure};

/// How long resigning waits to hear that the Lease has passed on.
const HANDOVER_TIME: Duration = Duration::from_secs(2);
/// How long leader-pool may take to answer a new candidate before that is logged.
const ANSWER_TIME: Duration = Duration::from_secs(5);

/// Stands for a pool until it resigns. If it is dropped instead, it is replaced after its timeout.
pub struct Candidate {
    bucket: Bucket,
    timeout: Duration,
    health: Health,
    /// A term ends with its member, so that no two terms share a holder.
    current: Arc<Attempt>,
    tasks: Task,
    has_led: bool,
}

/// One membership, and the term that it may win.
struct Attempt {
    member: Member,
    candidacy: Mutex<Candidacy>,
    known: watch::Sender<Known>,
}

struct Known {
    tenure: Tenure,
    entry: Option<LeaseEntry>,
}

/// One term as a pool's leader. Once lost, it stays lost.
#[derive(Clone)]
pub struct Leadership {
    term: u64,
    id: String,
    known: watch::Receiver<Known>,
    /// Weak, so that a copy kept by some task does not keep a dropped candidate renewing.
    attempt: std::sync::Weak<Attempt>,
}

impl Candidate {
    /// Starts standing. A leader that goes silent is replaced after `timeout`, which must be between
    /// 500 ms and 5 minutes.
    pub fn stand(bus: &Bus, pool: Pool, timeout: Duration, health: &Health) -> Result<Self, Error> {
        Self::with(bus, Candidacy::new(pool, Purpose::Lead), timeout, health)
    }

    /// Starts standing in order to retire the pool. It leads only while the pool has no other candidate.
    pub fn stand_to_retire(bus: &Bus, pool: Pool, timeout: Duration, health: &Health) -> Result<Self, Error> {
        Self::with(bus, Candidacy::new(pool, Purpose::Retire), timeout, health)
    }

    fn with(bus: &Bus, candidacy: Candidacy, timeout: Duration, health: &Health) -> Result<Self, Error> {
        if !(Duration::from_millis(500)..=Duration::from_secs(300)).contains(&timeout) {
            return Err(Error::Config(format!(
                "invalid timeout {timeout:?}: it must be between 500ms and 5m"
            )));
        }
        if bus.is_shadow() {
            return Err(Error::Config("a shadow cannot stand for a pool; drop --shadow".into()));
        }
        let bucket = Bucket::section(bus, SERVICE, SECTION)?;
        let (current, tasks) = Attempt::start(&bucket, candidacy, timeout, health);
        Ok(Self { bucket, timeout, health: health.clone(), current, tasks, has_led: false })
    }

    /// Waits until this candidate leads.
    ///
    /// Calling it again says that the last term's work has stopped: the pool is given up at once, and the
    /// candidate stands anew, for a higher term.
    pub async fn lead(&mut self) -> Leadership {
        loop {
            if self.has_led {
                self.current.leave().await;
                let candidacy = self.current.candidacy.lock().clone();
                (self.current, self.tasks) =
                    Attempt::start(&self.bucket, candidacy, self.timeout, &self.health);
                self.has_led = false;
            }
            let mut known = self.current.known.subscribe();
            _ = known.wait_for(|known| known.tenure.phase(Instant::now()) != Phase::Standing).await;
            self.has_led = true;
            let tenure = known.borrow().tenure.clone();
            if let Phase::Leading { term, .. } = tenure.phase(Instant::now()) {
                return Leadership {
                    term,
                    id: tenure.id().into(),
                    known,
                    attempt: Arc::downgrade(&self.current),
                };
            }
        }
    }

    /// Stops standing. Stop the work first: another candidate may lead at once.
    pub async fn resign(self) {
        self.current.leave().await;
        let mut known = self.current.known.subscribe();
        let passed_on =
            |known: &Known| known.entry.as_ref().is_none_or(|entry| entry.holder != known.tenure.id());
        _ = tokio::time::timeout(HANDOVER_TIME, known.wait_for(passed_on)).await;
    }

    /// Resigns, and says that the pool's objects are gone. Its Lease is deleted, unless it was chosen by name.
    pub async fn resign_retired(self) {
        self.current.describe(|candidacy| candidacy.purpose = Purpose::Retired);
        self.resign().await;
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.known.send_modify(|known| known.tenure.end(Instant::now()));
    }
}

impl Attempt {
    fn start(bucket: &Bucket, candidacy: Candidacy, timeout: Duration, health: &Health) -> (Arc<Self>, Task) {
        let pool = candidacy.pool.clone();
        let options = MemberOptions::with_timeout(timeout);
        let [renewing, answered] =
            ["member", "Lease"].map(|part| health.check(format!("pool {pool}: {part}")));
        let attempt = Arc::new(Self {
            member: Member::join_group(bucket.clone(), pool.name(), options, candidacy.details(), renewing),
            candidacy: Mutex::new(candidacy),
            known: watch::Sender::new(Known { tenure: Tenure::new(timeout), entry: None }),
        });
        let this = attempt.clone();
        let bucket = bucket.clone();
        let tasks = Task::spawn("candidate", async move {
            tokio::select! {
                never = this.note_renewals() => never,
                never = this.note_entries(&bucket, &pool) => never,
                never = this.fetch_late_grants(&bucket) => never,
                never = this.report(&pool, &answered) => never,
            }
        });
        (attempt, tasks)
    }

    async fn leave(&self) {
        self.known.send_modify(|known| known.tenure.end(Instant::now()));
        self.member.leave().await;
    }

    fn describe(&self, change: impl FnOnce(&mut Candidacy)) {
        let mut candidacy = self.candidacy.lock();
        change(&mut candidacy);
        self.member.describe(candidacy.details());
    }

    async fn note_renewals(&self) -> Infallible {
        let mut standing = self.member.standing();
        loop {
            let latest = standing.borrow_and_update().clone();
            self.known.send_modify(|Known { tenure, entry }| {
                tenure.renewed(&latest.id, latest.renewal, latest.sent, Instant::now());
                entry.iter().for_each(|entry| tenure.observe(entry, Instant::now()));
            });
            // The member keeps the sender, so this does not fail.
            _ = standing.changed().await;
        }
    }

    async fn note_entries(&self, bucket: &Bucket, pool: &Pool) -> Infallible {
        let namespace = pool.lease_namespace().map_or("*".into(), token);
        let pattern = format!("lease.{namespace}.{}", token(&pool.lease_name()));
        let mut mirror = Mirror::new(bucket.clone(), &[&pattern], Duration::from_millis(500));
        loop {
            match mirror.next().await {
                Update::Loaded(records) => {
                    records.iter().for_each(|record| self.note_entry(record.value().unwrap_or_default()))
                }
                Update::Changed(record) => self.note_entry(record.value().unwrap_or_default()),
                Update::Idle | Update::Lost(_) => {}
            }
        }
    }

    fn note_entry(&self, new: LeaseEntry) {
        self.known.send_if_modified(|Known { tenure, entry }| {
            // Only leader-pool knows the default namespace, so Leases of this name in others show too.
            if entry.as_ref().is_some_and(|old| old.holder == tenure.id() && old.lease != new.lease) {
                return false;
            }
            tenure.observe(&new, Instant::now());
            *entry = Some(new);
            true
        });
    }

    /// When a NATS server dies, a mirror can take longer to come back than the bucket does. So a leader asks
    /// for a grant that is overdue. The answer may be stale, and is used only to extend the term.
    async fn fetch_late_grants(&self, bucket: &Bucket) -> Infallible {
        let period = (self.member.timeout() / 20).min(Duration::from_millis(500));
        let standing = self.member.standing();
        loop {
            tokio::time::sleep(period).await;
            let latest = standing.borrow().clone();
            let entry = self.known.borrow().entry.clone();
            let Some(LeaseEntry { lease, grant: Some(last), .. }) = entry else { continue };
            if last.member != latest.id || last.renewal >= latest.renewal || latest.sent.elapsed() < period {
                continue;
            }
            let (namespace, name) = lease.split_once('/').unwrap_or_default();
            let key = lease_key(namespace, name);
            let Ok(Ok(Some(found))) = tokio::time::timeout(period * 2, bucket.get::<LeaseEntry>(&key)).await
            else {
                continue;
            };
            let extends = found
                .value
                .grant
                .as_ref()
                .is_some_and(|grant| grant.term == last.term && grant.renewal > last.renewal);
            self.known.send_if_modified(|Known { tenure, entry }| {
                let adopt =
                    extends && entry.as_ref().is_some_and(|entry| entry.grant.as_ref() == Some(&last));
                if adopt {
                    tenure.observe(entry.insert(found.value), Instant::now());
                }
                adopt
            });
        }
    }

    async fn report(&self, pool: &Pool, answered: &Check) -> Infallible {
        let mut known = self.known.subscribe();
        let mut logged = String::new();
        if tokio::time::timeout(ANSWER_TIME, known.wait_for(|known| known.entry.is_some())).await.is_err() {
            answered.fail("no answer from leader-pool; is `kubebus leader-pool` running?");
        }
        loop {
            if let Known { tenure, entry: Some(entry) } = &*known.borrow_and_update() {
                if entry.problem.is_empty() {
                    answered.pass()
                } else {
                    answered.fail(&entry.problem)
                }
                if !entry.holder.is_empty() && entry.holder != logged && entry.holder != tenure.id() {
                    tracing::info!(
                        "standing by for {pool}: {} holds the Lease {}",
                        entry.holder,
                        entry.lease
                    );
                }
                logged.clone_from(&entry.holder);
            }
            _ = known.changed().await;
        }
    }
}

impl Leadership {
    /// The term. It is higher than that of every earlier leader of the pool: store it with what you write,
    /// and have the receiver refuse a lower one.
    pub fn term(&self) -> u64 {
        self.term
    }

    /// The candidate's id, which is the Lease's `holderIdentity`.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Whether it still leads. Ask before each step: the process may have been paused.
    pub fn is_held(&self) -> bool {
        matches!(self.known.borrow().tenure.phase(Instant::now()), Phase::Leading { .. })
    }

    /// Completes when the work must begin to stop. It has until [`Self::deadline`].
    pub async fn lost(&self) {
        let mut known = self.known.clone();
        loop {
            let phase = known.borrow_and_update().tenure.phase(Instant::now());
            let Phase::Leading { until, .. } = phase else { return };
            _ = tokio::time::timeout_at(until, known.changed()).await;
        }
    }

    /// When the work must have stopped: a tenth of the timeout after the loss. Renewals move it.
    pub fn deadline(&self) -> Instant {
        self.known.borrow().tenure.deadline().unwrap_or_else(Instant::now)
    }

    /// Completes when [`Self::deadline`] is no longer `deadline`.
    pub async fn deadline_moved(&self, deadline: Instant) {
        if self.known.clone().wait_for(|known| known.tenure.deadline() != Some(deadline)).await.is_err() {
            std::future::pending().await
        }
    }

    /// The kinds that the pool's leaders have recorded, such as `Deployment.apps`.
    pub fn kinds(&self) -> BTreeSet<String> {
        self.known.borrow().entry.as_ref().map(|entry| entry.kinds.clone()).unwrap_or_default()
    }

    /// Records a kind on the Lease, so that later leaders know where to look for the pool's objects. Gives
    /// `false` if that was not confirmed within the timeout.
    pub async fn record_kind(&self, kind: &str) -> bool {
        if self.kinds().contains(kind) {
            return true;
        }
        let Some(timeout) = self.attempt.upgrade().map(|attempt| {
            attempt.describe(|candidacy| _ = candidacy.kinds.insert(kind.into()));
            attempt.member.renew_now();
            attempt.member.timeout()
        }) else {
            return false;
        };
        let recorded = |known: &Known| known.entry.as_ref().is_some_and(|entry| entry.kinds.contains(kind));
        let mut known = self.known.clone();
        tokio::time::timeout(timeout, known.wait_for(recorded)).await.is_ok_and(|seen| seen.is_ok())
    }
}
