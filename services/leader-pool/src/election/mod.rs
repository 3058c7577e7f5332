//! One replica's decisions about one Lease, without I/O.
//!
//! Every replica decides for every pool, since a shard's handover would outlast a candidate's timeout.
//! Replicas that disagree do no harm: the Lease is written by compare-and-set, and so is its entry on the
//! bus, which carries the grant. Either of the two is enough to prevent a second leader, so neither a wipe
//! of NATS nor an edit of the Lease makes one.

#[cfg(test)]
mod model;
#[cfg(test)]
mod tests;

use std::time::Duration;

use jiff::Timestamp;
use kubebus_runtime::protocol::pool::{Candidacy, Grant, LeaseEntry, MAX_KINDS, Purpose};
use tokio::time::Instant;

use crate::lease::{Lease, Spec, duration_seconds};

/// How long an entry outlives its last write.
pub(crate) const ENTRY_KEPT: Duration = Duration::from_secs(3600);

/// A candidate as the bus shows it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Candidate {
    pub id: String,
    /// Whether it is known to have left or been revoked.
    pub ended: bool,
    pub renewal: u64,
    pub timeout: Duration,
    /// When that renewal arrived here.
    pub heard: Instant,
    pub candidacy: Candidacy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    Acquire,
    Renew,
    Release,
}

/// A write of the Lease, and the grant that follows if it succeeds.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Write {
    pub change: Change,
    /// The new state, with the uid and version that it replaces.
    pub lease: Lease,
    pub grant: Option<Grant>,
}

/// What to do next.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Step {
    Read,
    Create,
    Write(Write),
    Delete(Lease),
    /// Replace the entry, if it is at this revision.
    Store(LeaseEntry, u64),
    /// Nothing, until something changes or this time comes.
    Wait(Option<Instant>),
}

pub(crate) struct Election {
    key: String,
    lease: Option<Lease>,
    /// Whether `lease` must be read before it is acted on.
    doubted: bool,
    /// When its spec was last seen to change, its first reading included.
    changed: Instant,
    /// Until when the holder of a Lease that vanished may be acting.
    vanished_until: Instant,
    /// The version of this replica's last write.
    written: u64,
    entry: LeaseEntry,
    revision: u64,
    stored: Instant,
    /// When the entry's grant was last seen to change.
    granted: Instant,
    /// A write that succeeded and is not granted yet, with the entry under which it was decided.
    ungranted: Option<(Write, LeaseEntry)>,
    /// What this replica has to say about the API server; empty if all is well again.
    problem: Option<String>,
    paused_until: Instant,
}

fn has_ended(candidates: &[Candidate], id: &str) -> bool {
    candidates.iter().any(|candidate| candidate.id == id && candidate.ended)
}

fn active<'a>(candidates: &'a [Candidate], id: &str) -> Option<&'a Candidate> {
    candidates.iter().find(|candidate| candidate.id == id && !candidate.ended)
}

/// The one heard from last is the likeliest to be alive.
fn successor(candidates: &[Candidate]) -> Option<&Candidate> {
    let active = candidates.iter().filter(|candidate| !candidate.ended);
    active.max_by_key(|candidate| (candidate.candidacy.purpose == Purpose::Lead, candidate.heard))
}

impl Election {
    pub fn new(key: &str, now: Instant) -> Self {
        Self {
            key: key.into(),
            lease: None,
            doubted: true,
            changed: now,
            vanished_until: now,
            written: 0,
            entry: LeaseEntry::default(),
            revision: 0,
            stored: now,
            granted: now,
            ungranted: None,
            problem: None,
            paused_until: now,
        }
    }

    /// Takes in the Lease as the API server has just given it.
    pub fn read(&mut self, lease: Option<Lease>, now: Instant) {
        self.observe(lease, now);
        self.problem = Some(String::new());
    }

    /// Takes in a change in the feed, which may be behind the writer's replies.
    pub fn fed(&mut self, lease: Option<Lease>, now: Instant) {
        match (&self.lease, lease) {
            (Some(known), Some(fed)) if fed.version > known.version => self.observe(Some(fed), now),
            (Some(known), Some(fed)) if fed.uid == known.uid => {}
            (None, None) => {}
            _ => self.doubt(),
        }
    }

    /// Has the Lease read before the next decision.
    pub fn doubt(&mut self) {
        self.doubted = true;
    }

    fn observe(&mut self, lease: Option<Lease>, now: Instant) {
        if let Some(known) = &self.lease
            && lease.as_ref().is_none_or(|lease| lease.uid != known.uid)
        {
            self.vanished_until = self.vanished_until.max(now + known.duration());
        }
        let identity = |lease: &Lease| (lease.uid.clone(), lease.spec.clone());
        if self.lease.as_ref().map(identity) != lease.as_ref().map(identity) {
            self.changed = now;
        }
        self.lease = lease;
        self.doubted = false;
    }

    /// Takes in a successful write, which gave the Lease `version`.
    pub fn wrote(&mut self, mut write: Write, version: u64, now: Instant) {
        write.lease.version = version;
        self.written = version;
        self.read(Some(write.lease.clone()), now);
        self.ungranted = Some((write, self.entry.clone()));
    }

    /// Takes in this replica's own deletion of the Lease, after which no holder can be acting.
    pub fn deleted(&mut self, now: Instant) {
        self.lease = None;
        self.changed = now;
    }

    /// Takes in a failed call: no other is made before `until`.
    pub fn failed(&mut self, problem: Option<String>, until: Instant) {
        self.problem = problem;
        self.paused_until = until;
    }

    /// The Lease's holder, as last known.
    pub fn holder(&self) -> Option<&str> {
        self.lease.as_ref().map(|lease| lease.spec.holder.as_str())
    }

    /// The revision of the entry that is known; 0 if there is none.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// Takes in the entry.
    pub fn entry(&mut self, entry: LeaseEntry, revision: u64, now: Instant) {
        if entry.grant != self.entry.grant {
            self.granted = now;
        }
        self.entry = entry;
        self.revision = revision;
        self.stored = now;
    }

    pub fn decide(&mut self, candidates: &[Candidate], now: Instant, wall: Timestamp) -> Step {
        if let Some(entry) = self.grant() {
            return Step::Store(entry, self.revision);
        }
        let call = self.call(candidates, now, wall).map(|(at, step)| (at.max(self.paused_until), step));
        match call {
            Some((at, step)) if at <= now => step,
            _ => match self.report(candidates, now) {
                Some(entry) => Step::Store(entry, self.revision),
                None => Step::Wait(call.map(|(at, _)| at)),
            },
        }
    }

    /// The entry that announces the last write, unless it is announced or something has overtaken it.
    fn grant(&mut self) -> Option<LeaseEntry> {
        let (Write { lease, grant, .. }, basis) = self.ungranted.as_ref()?;
        let moved = self.entry.resource_version != basis.resource_version;
        let overtaken = (self.entry.grant.is_some() && self.entry.grant != basis.grant)
            || (moved && self.entry.resource_version >= lease.version);
        if grant.is_none() || overtaken {
            self.ungranted = None;
            return None;
        }
        let mut entry = self.showing(lease);
        entry.grant = grant.clone();
        entry.kinds = lease.kinds.clone();
        entry.problem = String::new();
        Some(entry)
    }

    fn showing(&self, lease: &Lease) -> LeaseEntry {
        let mut entry = self.entry.clone();
        entry.lease = self.key.clone();
        entry.holder = lease.spec.holder.clone();
        entry.resource_version = lease.version;
        entry.duration_seconds = lease.spec.duration_seconds;
        entry
    }

    /// The next call to the API server, and the earliest time for it.
    fn call(&self, candidates: &[Candidate], now: Instant, wall: Timestamp) -> Option<(Instant, Step)> {
        if self.doubted {
            return Some((now, Step::Read));
        }
        let Some(lease) = &self.lease else {
            successor(candidates)?;
            // The entry shows that there was a Lease, even to a replica that never saw it.
            let is_taken = !self.entry.holder.is_empty() && !has_ended(candidates, &self.entry.holder);
            let wait = Duration::from_secs(if is_taken { self.entry.duration_seconds.into() } else { 0 });
            return Some((self.vanished_until.max(self.changed + wait), Step::Create));
        };
        let holder = active(candidates, &lease.spec.holder);
        let next = successor(candidates);
        if let Some(holder) = holder
            && let Some((at, write)) = self.keep(lease, holder, now, wall)
        {
            return Some((at.max(self.free_of_grant(candidates, holder)), Step::Write(write)));
        }
        let ended = candidates.iter().find(|candidate| candidate.id == lease.spec.holder && candidate.ended);
        match (next, ended) {
            (Some(next), _) if next.id == lease.spec.holder => None,
            (Some(next), _) => {
                let free = lease.spec.holder.is_empty() || ended.is_some();
                let expiry = if free { now } else { self.changed + lease.duration() };
                let at = expiry.max(self.vanished_until).max(self.free_of_grant(candidates, next));
                Some((at, Step::Write(self.acquire(lease, next, wall))))
            }
            (None, Some(Candidate { candidacy, .. }))
                if candidacy.purpose == Purpose::Retired && !candidacy.pool.has_named_lease() =>
            {
                Some((now, Step::Delete(lease.clone())))
            }
            (None, Some(_)) => Some((now, Step::Write(release(lease, wall)))),
            (None, None) => None,
        }
    }

    /// The time from which no candidate but `next` can still be acting on the entry's grant.
    fn free_of_grant(&self, candidates: &[Candidate], next: &Candidate) -> Instant {
        let other = |grant: &&Grant| grant.member != next.id && !has_ended(candidates, &grant.member);
        let timeout_ms = self.entry.grant.as_ref().filter(other).map_or(0, |grant| grant.timeout_ms);
        self.granted + Duration::from_millis(timeout_ms).min(ENTRY_KEPT)
    }

    /// The write that keeps an active holder in the lead, if one is needed, and the earliest time for it.
    fn keep(
        &self,
        lease: &Lease,
        holder: &Candidate,
        now: Instant,
        wall: Timestamp,
    ) -> Option<(Instant, Write)> {
        let grant = self.entry.grant.as_ref();
        // An edit may have removed the term, or put another candidate under it.
        let own = |term: &u64| grant.is_none_or(|grant| grant.member == holder.id || grant.term != *term);
        let Some(term) = lease.term.filter(own) else {
            return Some((now, self.acquire(lease, holder, wall)));
        };
        if grant.is_some_and(|grant| {
            grant.member == holder.id && grant.term == term && grant.renewal >= holder.renewal
        }) {
            return None;
        }
        // The replica that wrote last renews at once. The others wait briefly, and renew only if it has not.
        let patience = (holder.timeout / 10).min(Duration::from_secs(1));
        let at = if self.written == lease.version { now } else { holder.heard.max(self.changed) + patience };
        // Observers look for a change, so the time must advance even if this clock is behind the last writer's.
        let elapsed = now.saturating_duration_since(self.changed).max(Duration::from_micros(1));
        let advanced = lease.spec.renewed.and_then(|last| last.checked_add(elapsed).ok());
        let spec = Spec { renewed: Some(micros(wall.max(advanced.unwrap_or(wall)))), ..lease.spec.clone() };
        Some((at, self.granting(Change::Renew, lease, spec, holder, term)))
    }

    fn acquire(&self, lease: &Lease, next: &Candidate, wall: Timestamp) -> Write {
        let first = lease.spec.holder.is_empty() && lease.spec.acquired.is_none();
        let spec = Spec {
            holder: next.id.clone(),
            duration_seconds: 0,
            acquired: Some(micros(wall)),
            renewed: Some(micros(wall)),
            transitions: lease.spec.transitions.saturating_add(i32::from(!first)),
        };
        self.granting(Change::Acquire, lease, spec, next, lease.version)
    }

    fn granting(&self, change: Change, lease: &Lease, mut spec: Spec, to: &Candidate, term: u64) -> Write {
        spec.duration_seconds = duration_seconds(to.timeout);
        // A Lease that was deleted and made again takes its kinds back from the entry.
        let mut kinds =
            if lease.term.is_none() { &self.entry.kinds | &lease.kinds } else { lease.kinds.clone() };
        let new: Vec<_> = to.candidacy.kinds.difference(&kinds).cloned().collect();
        kinds.extend(new.into_iter().take(MAX_KINDS.saturating_sub(kinds.len())));
        let timeout_ms = u64::try_from(to.timeout.as_millis()).unwrap_or(u64::MAX);
        Write {
            change,
            lease: Lease { spec, term: Some(term), kinds, ..lease.clone() },
            grant: Some(Grant { member: to.id.clone(), renewal: to.renewal, term, timeout_ms }),
        }
    }

    /// The entry to store, if the stored one is out of date in anything but a new grant.
    fn report(&mut self, candidates: &[Candidate], now: Instant) -> Option<LeaseEntry> {
        let wanted = successor(candidates).is_some();
        let is_news = |lease: &&Lease| {
            lease.version > self.entry.resource_version
                && active(candidates, &lease.spec.holder).is_none()
                && (&lease.spec.holder, lease.spec.duration_seconds)
                    != (&self.entry.holder, self.entry.duration_seconds)
        };
        let mut entry =
            self.lease.as_ref().filter(is_news).map_or(self.entry.clone(), |lease| self.showing(lease));
        entry.lease.clone_from(&self.key);
        if self.lease.is_none() && !self.doubted && has_ended(candidates, &entry.holder) {
            entry.holder.clear();
        }
        entry.grant.take_if(|grant| has_ended(candidates, &grant.member));
        // A problem is stored only once, or replicas with different ones would keep overwriting each other.
        self.problem.take_if(|problem| *problem == self.entry.problem);
        entry.problem = self.problem.clone().unwrap_or(entry.problem);
        let ageing = wanted && now.saturating_duration_since(self.stored) > ENTRY_KEPT / 3;
        ((entry != self.entry || ageing) && (wanted || self.revision != 0)).then_some(entry)
    }
}

/// Releases the Lease as client-go does. The write fails if the Lease has changed since its holder ended.
fn release(lease: &Lease, wall: Timestamp) -> Write {
    let now = Some(micros(wall));
    let spec = Spec { holder: String::new(), duration_seconds: 1, acquired: now, renewed: now, ..lease.spec };
    Write { change: Change::Release, lease: Lease { spec, ..lease.clone() }, grant: None }
}

/// The precision that a Lease stores.
fn micros(time: Timestamp) -> Timestamp {
    Timestamp::from_microsecond(time.as_microsecond()).unwrap_or(time)
}
