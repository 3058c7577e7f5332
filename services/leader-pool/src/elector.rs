//! The task that runs one Lease's [`Election`]: it feeds in what is observed, and carries out each step.

use std::{convert::Infallible, time::Duration};

use jiff::Timestamp;
use kubebus_runtime::{
    Code, Done, Intent, Key, Object, Refusal, Writer,
    bus::{Bucket, Error, delay_after},
    metrics::{self, KeyValue},
    protocol::{
        MemberEntry,
        member::MEMBER_PREFIX,
        pool::{LeaseEntry, lease_key},
        refusal,
    },
};
use tokio::{sync::watch, time::Instant};

use crate::{
    election::{Candidate, Change, ENTRY_KEPT, Election, Step},
    lease::{self, Lease},
};

/// How often a Lease is read while its feed is not live, and the longest wait between decisions.
const POLL: Duration = Duration::from_secs(2);
/// After this many transient failures in a row, the candidates are told.
const LASTING: u32 = 5;
const FIRST_RETRY: Duration = Duration::from_millis(20);

metrics::declare! {
    CALLS = counter("kubebus.pool.lease.calls", "Calls about a pool's Lease, by action and outcome");
}

/// What the bus shows of one Lease.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Observed {
    /// Whether the candidates and the entry have been loaded at least once. It is safe to act on stale ones.
    pub loaded: bool,
    pub candidates: Vec<Candidate>,
    /// The entry and its revision.
    pub entry: Option<(LeaseEntry, u64)>,
    /// Counts the times that the entries were read from their beginning.
    pub loads: u64,
    /// The Lease in its feed; `None` while that is unknown.
    pub lease: Option<Option<Lease>>,
}

pub(crate) struct Elector {
    key: Key,
    writer: Writer,
    bucket: Bucket,
    election: Election,
    observed: Observed,
    failures: u32,
    last_call: Instant,
    /// The holder as it was last fetched.
    fetched: Option<Candidate>,
    next_fetch: Instant,
}

impl Elector {
    pub fn new(key: Key, writer: Writer, bucket: Bucket) -> Self {
        let now = Instant::now();
        let bucket = bucket.expiring(ENTRY_KEPT);
        let election = Election::new(key.as_str(), now);
        Self {
            key,
            writer,
            bucket,
            election,
            observed: Observed::default(),
            failures: 0,
            last_call: now,
            fetched: None,
            next_fetch: now,
        }
    }

    pub async fn run(mut self, mut changes: watch::Receiver<Observed>) -> Infallible {
        loop {
            let observed = changes.borrow_and_update().clone();
            self.take_in(observed);
            let now = Instant::now();
            let step = match self.observed.loaded {
                true => self.election.decide(&self.observed.candidates, now, Timestamp::now()),
                false => Step::Wait(None),
            };
            match step {
                Step::Wait(until) => {
                    let overdue = self.overdue();
                    if let Some((_, holder)) = overdue.as_ref().filter(|(at, _)| *at <= now) {
                        self.fetch(holder.clone()).await;
                        continue;
                    }
                    let until =
                        until.into_iter().chain(overdue.map(|(at, _)| at)).fold(now + POLL, Instant::min);
                    if let Ok(Err(_)) = tokio::time::timeout_at(until, changes.changed()).await {
                        return std::future::pending().await;
                    }
                }
                Step::Store(entry, revision) => self.store(entry, revision).await,
                call => self.call(call).await,
            }
        }
    }

    fn take_in(&mut self, mut observed: Observed) {
        let now = Instant::now();
        if let Some(fetched) = &self.fetched
            && let Some(known) = observed.candidates.iter_mut().find(|known| known.id == fetched.id)
            && known.renewal < fetched.renewal
        {
            known.renewal = fetched.renewal;
            known.heard = fetched.heard;
        }
        let (entry, revision) = observed.entry.clone().unwrap_or_default();
        if observed.loads != self.observed.loads
            || (observed.entry != self.observed.entry && revision > self.election.revision())
        {
            self.election.entry(entry, revision, now);
        }
        let wanted = observed.candidates.iter().any(|candidate| !candidate.ended);
        match &observed.lease {
            Some(lease) if observed.lease != self.observed.lease => self.election.fed(lease.clone(), now),
            None if wanted && self.last_call.elapsed() >= POLL => self.election.doubt(),
            _ => {}
        }
        self.observed = observed;
    }

    /// The holder, and when its next renewal is overdue.
    fn overdue(&self) -> Option<(Instant, Candidate)> {
        let id = self.election.holder()?;
        let holder =
            self.observed.candidates.iter().find(|candidate| candidate.id == id && !candidate.ended)?;
        let interval = (holder.timeout / 5).min(Duration::from_secs(3));
        Some((self.next_fetch.max(holder.heard + interval * 5 / 4), holder.clone()))
    }

    /// Reads the holder's entry directly. After a NATS server dies, this works again sooner than the roster
    /// does. An out-of-date answer does no harm, since that renewal did happen.
    async fn fetch(&mut self, holder: Candidate) {
        let period = (holder.timeout / 20).min(Duration::from_millis(500));
        let key = format!("{MEMBER_PREFIX}{}.{}", holder.candidacy.pool.name(), holder.id);
        self.next_fetch = Instant::now() + period;
        if let Ok(Ok(Some(found))) =
            tokio::time::timeout(period * 2, self.bucket.get::<MemberEntry>(&key)).await
            && found.value.renewal > holder.renewal
        {
            self.fetched = Some(Candidate { renewal: found.value.renewal, heard: Instant::now(), ..holder });
        }
    }

    /// How long a call may take: a third of the holder's timeout, so that one that hangs leaves time for
    /// another. With no holder the longest timeout counts, so that one short timeout cannot fail every call.
    fn call_time(&self) -> Duration {
        let active = self.observed.candidates.iter().filter(|candidate| !candidate.ended);
        let holder = self.election.holder();
        let served =
            active.max_by_key(|candidate| (holder.is_some_and(|id| candidate.id == id), candidate.timeout));
        served.map_or(Duration::MAX, |candidate| candidate.timeout / 3).min(Duration::from_secs(5))
    }

    async fn store(&mut self, entry: LeaseEntry, revision: u64) {
        let key = lease_key(self.key.namespace(), self.key.name());
        let bucket = self.bucket.clone().within(self.call_time());
        let current = match bucket.update(&key, &entry, revision).await {
            Ok(stored) => Ok(Some((entry, stored))),
            Err(Error::Conflict) => match bucket.get::<LeaseEntry>(&key).await {
                Ok(found) => Ok(Some(found.map(|found| (found.value, found.revision)).unwrap_or_default())),
                // The bus shows an unreadable entry as an empty one, with its revision.
                Err(Error::Codec(_)) => Ok(self.observed.entry.clone()),
                Err(error) => Err(error),
            },
            Err(error) => Err(error),
        };
        match current {
            Ok(Some((entry, stored))) if stored != revision => {
                self.election.entry(entry, stored, Instant::now())
            }
            unchanged => {
                tracing::debug!(lease = %self.key, "cannot store the entry: {:?}", unchanged.err());
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    }

    async fn call(&mut self, step: Step) {
        let (action, outcome) = match step {
            Step::Create => ("create", self.create().await),
            Step::Write(write) => {
                let holder = &write.lease.spec.holder;
                let intent = write.lease.write(&self.key);
                let term = write.lease.term.unwrap_or_default();
                let (action, intent) = match write.change {
                    Change::Renew => ("renew", intent.heartbeat()),
                    Change::Acquire => ("acquire", intent.because(format!("{holder} leads in term {term}"))),
                    Change::Release => {
                        ("release", intent.because("the leader is gone, and no candidate is left"))
                    }
                };
                let reason = intent.reason.clone();
                let outcome = self.send(intent).await.and_then(|done| version_of(&done)).map(|version| {
                    if !reason.is_empty() {
                        tracing::info!(lease = %self.key, "{reason}");
                    }
                    self.election.wrote(write, version, Instant::now());
                });
                (action, outcome)
            }
            Step::Delete(lease) => {
                let sent = self.send(lease.delete(&self.key).because("the pool is retired")).await;
                ("delete", sent.map(|_| self.election.deleted(Instant::now())))
            }
            _ => ("get", self.read().await),
        };
        self.last_call = Instant::now();
        let word = outcome.as_ref().err().map_or("done", |refusal| refusal.code.as_str());
        CALLS.add(1, &[KeyValue::new("action", action), KeyValue::new("outcome", word)]);
        match outcome {
            Ok(()) => self.failures = 0,
            // For a create, not-found means the namespace.
            Err(refusal)
                if refusal.code.is_stale_read() && (action, refusal.code) != ("create", Code::NotFound) =>
            {
                self.election.doubt();
            }
            Err(refusal) => self.fail(action, &refusal),
        }
    }

    fn fail(&mut self, action: &str, refusal: &Refusal) {
        self.failures = self.failures.saturating_add(1);
        let transient = refusal.code.is_transient();
        let problem = format!("cannot {action} the Lease {}: {refusal}", self.key);
        if self.failures.is_power_of_two() {
            tracing::warn!(attempt = self.failures, "{problem}");
        }
        let ceiling = if transient { self.call_time() / 3 } else { Duration::from_secs(5) };
        // A server that is overloaded or stopping asks for waits that would cost the pool its leader.
        let asked = refusal.retry_after().min(ceiling);
        let wait = delay_after(self.failures, FIRST_RETRY, ceiling, 0.0).max(asked);
        let lasting = !transient || self.failures >= LASTING;
        self.election.failed(lasting.then_some(problem), Instant::now() + wait);
    }

    async fn create(&mut self) -> Result<(), Refusal> {
        let done = self.send(lease::create(&self.key).because("the pool has a candidate")).await?;
        let lease = Lease { version: version_of(&done)?, uid: done.uid, ..Lease::default() };
        self.election.read(Some(lease), Instant::now());
        Ok(())
    }

    async fn read(&mut self) -> Result<(), Refusal> {
        let lease = match self.send(Intent::get(lease::target(&self.key))).await {
            Ok(done) => {
                let object = Object::from_json(&done.object.unwrap_or_default())
                    .map_err(|error| Refusal::new(Code::Invalid, error))?;
                Some(Lease::read(&object).ok_or_else(not_a_number)?)
            }
            Err(refusal) if refusal.code == Code::NotFound => None,
            Err(refusal) => return Err(refusal),
        };
        self.election.read(lease, Instant::now());
        Ok(())
    }

    async fn send(&self, intent: Intent) -> Result<Done, Refusal> {
        let time = self.call_time();
        let answer = tokio::time::timeout(time, self.writer.send(intent.within(time))).await;
        answer.unwrap_or_else(|_| Err(refusal!(Timeout, "no answer within {time:.1?}")))
    }
}

fn version_of(done: &Done) -> Result<u64, Refusal> {
    done.resource_version.parse().map_err(|_| not_a_number())
}

fn not_a_number() -> Refusal {
    Refusal::new(Code::Invalid, "its resourceVersion is not a number, so it cannot give a term")
}
