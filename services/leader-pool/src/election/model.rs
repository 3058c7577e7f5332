//! The election under faults. The replicas' and candidates' decisions are the product's; the servers, the
//! network and a client-go candidate are modelled.

use std::collections::BTreeMap;

use fastrand::Rng;
use kubebus_runtime::election::{Phase, Pool, Tenure};

use super::*;

const TICK: u64 = 20;
const TIMEOUT: u64 = 2000;
/// How long faults go on, and the calm after which the pool must have a leader.
const STORM: u64 = 40_000;
const CALM: u64 = 20_000;

/// A process's monotonic clock, and whether it runs. Times are true milliseconds.
struct Process {
    zero: Instant,
    rate: f64,
    paused_until: u64,
}

impl Process {
    fn new(rng: &mut Rng, spread: f64) -> Self {
        Self { zero: Instant::now(), rate: 1.0 + spread * (rng.f64() - 0.5), paused_until: 0 }
    }

    fn clock(&self, time: u64) -> Instant {
        self.zero + Duration::from_millis(time).mul_f64(self.rate)
    }
}

/// What NATS stores.
#[derive(Clone, Default)]
struct Bucket {
    /// Each member's last renewal, and whether it has ended.
    members: BTreeMap<String, (u64, bool)>,
    entry: (LeaseEntry, u64),
}

struct Ours {
    process: Process,
    id: String,
    /// Its last renewal that was stored.
    renewal: u64,
    next_renewal: u64,
    /// An answer on its way: the renewal, and when it was sent.
    answer: Option<(u64, Instant)>,
    /// An entry on its way.
    entry: Option<LeaseEntry>,
    tenure: Tenure,
}

enum Call {
    Idle,
    Sent(Step),
    Answered(Step, Result<Option<Lease>, ()>),
}

struct Replica {
    process: Process,
    election: Election,
    candidates: Vec<Candidate>,
    call: Call,
    /// A state of the Lease on its way through the feed.
    fed: Option<Option<Lease>>,
}

/// client-go with a duration of 3 s and a renew deadline of 2 s.
struct Foreign {
    process: Process,
    seen: (Option<Spec>, Instant),
    leads_until: Option<Instant>,
    away_until: u64,
}

struct World {
    rng: Rng,
    time: u64,
    /// The chance that a message is lost, or held up for a tick.
    trouble: f64,
    /// Numbers resourceVersions, revisions and ids.
    counter: u64,
    lease: Option<Lease>,
    bucket: Bucket,
    backup: Bucket,
    ours: Vec<Ours>,
    replicas: Vec<Replica>,
    /// Present in half of the runs. The others delete and blank the Lease, which client-go does not survive.
    foreign: Option<Foreign>,
    /// Calls whose senders gave up, and which may still land.
    strays: Vec<Step>,
    last_loss: u64,
    terms: Vec<(u64, String)>,
}

impl World {
    fn new(seed: u64, spread: f64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let foreign = seed.is_multiple_of(2).then(|| Process::new(&mut rng, spread));
        let foreign = foreign.map(|process| Foreign {
            seen: (None, process.zero),
            process,
            leads_until: None,
            away_until: 0,
        });
        let mut world = Self {
            trouble: rng.f64() * 0.3,
            rng,
            time: 0,
            counter: 0,
            lease: None,
            bucket: Bucket::default(),
            backup: Bucket::default(),
            ours: Vec::new(),
            replicas: Vec::new(),
            foreign,
            strays: Vec::new(),
            last_loss: 0,
            terms: Vec::new(),
        };
        for _ in 0..3 {
            let [first, second] = [(); 2].map(|()| Process::new(&mut world.rng, spread));
            let ours = world.candidate(first);
            let replica = world.replica(second);
            world.ours.push(ours);
            world.replicas.push(replica);
        }
        world
    }

    fn next(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    fn arrives(&mut self) -> bool {
        self.time > STORM || self.rng.f64() >= self.trouble
    }

    fn candidate(&mut self, process: Process) -> Ours {
        let id = format!("c{}", self.next());
        let tenure = Tenure::new(Duration::from_millis(TIMEOUT));
        Ours { process, id, renewal: 0, next_renewal: 0, answer: None, entry: None, tenure }
    }

    fn replica(&self, process: Process) -> Replica {
        let election = Election::new("n/l", process.clock(self.time));
        Replica { process, election, candidates: Vec::new(), call: Call::Idle, fed: None }
    }

    fn fault(&mut self) {
        let index = self.rng.usize(..3);
        let until = self.time + self.rng.u64(..3 * TIMEOUT);
        // Losing both the Lease and the bus within one duration leaves no trace of a leader.
        let may_lose = self.time > self.last_loss + 5 * TIMEOUT;
        match self.rng.u32(..1000) {
            0..8 => self.ours[index].process.paused_until = until,
            8..14 => self.replicas[index].process.paused_until = until,
            14..18 => {
                let old = self.replicas.remove(index);
                if let Call::Sent(step) = old.call {
                    self.strays.push(step);
                }
                self.replicas.push(self.replica(old.process));
            }
            18..22 => {
                let Ours { process, id, .. } = self.ours.remove(index);
                if self.rng.bool() {
                    self.bucket.members.insert(id, (0, true));
                }
                let new = self.candidate(process);
                self.ours.push(new);
            }
            22..25 => self.backup = self.bucket.clone(),
            25..28 if may_lose => {
                self.bucket = if self.rng.bool() { Bucket::default() } else { self.backup.clone() };
                self.replicas.iter_mut().for_each(|replica| replica.candidates.clear());
                self.last_loss = self.time;
            }
            28..31 if may_lose && self.foreign.is_none() => {
                let blank = self.lease.clone().map(|lease| release(&lease, Timestamp::UNIX_EPOCH).lease);
                self.lease =
                    blank.filter(|_| self.rng.bool()).map(|lease| Lease { version: self.next(), ..lease });
                self.last_loss = self.time;
            }
            _ => {}
        }
    }

    fn run_candidate(&mut self, mut ours: Ours) -> Ours {
        let now = ours.process.clock(self.time);
        if matches!(ours.tenure.phase(now), Phase::Over { .. }) && ours.tenure.deadline() <= Some(now) {
            if self.arrives() {
                self.bucket.members.insert(ours.id, (0, true));
            }
            return self.candidate(ours.process);
        }
        if let Some((renewal, sent)) = ours.answer.take_if(|_| self.arrives()) {
            ours.tenure.renewed(&ours.id, renewal, sent, now);
        }
        if self.time >= ours.next_renewal && self.arrives() {
            ours.next_renewal = self.time + TIMEOUT / 5;
            if self.bucket.members.get(&ours.id).copied().unwrap_or_default() == (ours.renewal, false) {
                ours.renewal += 1;
                self.bucket.members.insert(ours.id.clone(), (ours.renewal, false));
                ours.answer = self.arrives().then_some((ours.renewal, now));
            } else {
                ours.id = format!("c{}", self.next());
                ours.renewal = 0;
                ours.answer = None;
                ours.tenure.renewed(&ours.id, 0, now, now);
            }
        }
        if self.arrives() {
            ours.entry.replace(self.bucket.entry.0.clone()).inspect(|entry| ours.tenure.observe(entry, now));
        }
        ours
    }

    /// What the API server or NATS does with a call.
    fn serve(&mut self, step: &Step) -> Result<Option<Lease>, ()> {
        let current = self.lease.as_ref().map(|lease| lease.version);
        match step {
            Step::Read => {}
            Step::Create if current.is_none() => {
                self.lease =
                    Some(Lease { uid: self.next().to_string(), version: self.next(), ..Lease::default() });
            }
            Step::Write(write) if current == Some(write.lease.version) => {
                self.lease = Some(Lease { version: self.next(), ..write.lease.clone() });
            }
            Step::Store(entry, revision) if *revision == self.bucket.entry.1 => {
                self.bucket.entry = (entry.clone(), self.next());
            }
            _ => return Err(()),
        }
        Ok(self.lease.clone())
    }

    fn follow_bucket(&mut self, replica: &mut Replica, now: Instant) {
        let seen = std::mem::take(&mut replica.candidates);
        let timeout = Duration::from_millis(TIMEOUT);
        let candidacy = Candidacy::new(Pool::new("p").unwrap(), Purpose::Lead);
        for (id, (renewal, ended)) in &mut self.bucket.members {
            let heard =
                seen.iter().find(|old| old.id == *id && old.renewal == *renewal).map_or(now, |old| old.heard);
            *ended |= now - heard >= timeout;
            let candidacy = candidacy.clone();
            replica.candidates.push(Candidate {
                id: id.clone(),
                ended: *ended,
                renewal: *renewal,
                timeout,
                heard,
                candidacy,
            });
        }
        if self.bucket.entry.1 != replica.election.revision() {
            replica.election.entry(self.bucket.entry.0.clone(), self.bucket.entry.1, now);
        }
    }

    fn run_replica(&mut self, mut replica: Replica) -> Replica {
        let now = replica.process.clock(self.time);
        if !self.arrives() {
            if self.rng.u32(..4) == 0
                && let Call::Sent(step) = std::mem::replace(&mut replica.call, Call::Idle)
            {
                self.strays.push(step);
            }
            return replica;
        }
        match std::mem::replace(&mut replica.call, Call::Idle) {
            Call::Sent(step) => {
                let answer = self.serve(&step);
                replica.call = Call::Answered(step, answer);
                return replica;
            }
            Call::Answered(Step::Store(..), _) => self.follow_bucket(&mut replica, now),
            Call::Answered(Step::Write(write), Ok(Some(lease))) => {
                replica.election.wrote(write, lease.version, now)
            }
            Call::Answered(_, Ok(lease)) => replica.election.read(lease, now),
            Call::Answered(_, Err(())) => replica.election.doubt(),
            Call::Idle => {}
        }
        if self.rng.u32(..3) == 0 {
            self.follow_bucket(&mut replica, now);
        }
        if self.rng.u32(..8) == 0
            && let Some(lease) = replica.fed.replace(self.lease.clone())
        {
            replica.election.fed(lease, now);
        }
        // Each wall clock is seconds off, in its own way.
        let wall =
            Timestamp::from_millisecond((self.time as f64 + replica.process.rate * 1e6) as i64).unwrap();
        match replica.election.decide(&replica.candidates, now, wall) {
            Step::Wait(_) => {}
            step => replica.call = Call::Sent(step),
        }
        replica
    }

    fn run_foreign(&mut self, foreign: &mut Foreign) {
        let now = foreign.process.clock(self.time);
        let Some(mut lease) = self.lease.clone().filter(|_| self.time >= foreign.away_until) else { return };
        foreign.away_until = self.time + self.rng.u64(200..600);
        let whole = |time: Timestamp| Timestamp::from_second(time.as_second()).unwrap();
        let spec = Spec { renewed: lease.spec.renewed.map(whole), ..lease.spec.clone() };
        if foreign.seen.0.as_ref() != Some(&spec) {
            foreign.seen = (Some(spec), now);
        }
        let wall = Timestamp::from_millisecond(self.time as i64).unwrap();
        if lease.spec.holder == "foreign" && self.rng.u32(..8) == 0 {
            foreign.leads_until = None;
            foreign.away_until = self.time + 3 * TIMEOUT;
            if self.rng.bool() {
                self.lease = Some(Lease { version: self.next(), ..release(&lease, wall).lease });
            }
        } else if ["", "foreign"].contains(&lease.spec.holder.as_str())
            || now >= foreign.seen.1 + lease.duration()
        {
            lease.spec.holder = "foreign".into();
            lease.spec.duration_seconds = 3;
            lease.spec.renewed = Some(wall);
            self.lease = Some(Lease { version: self.next(), ..lease });
            foreign.leads_until = Some(now + Duration::from_secs(2));
        }
    }

    /// Everyone whose work may be running. A paused process counts: its command goes on until the deadline.
    fn leaders(&mut self) -> Result<usize, String> {
        let mut acting = Vec::new();
        for Ours { process, tenure, .. } in &self.ours {
            let now = process.clock(self.time);
            acting.extend((tenure.deadline() > Some(now)).then(|| tenure.id()));
            let Phase::Leading { term, .. } = tenure.phase(now) else { continue };
            match self.terms.last() {
                Some((last, id)) if (*last, id.as_str()) == (term, tenure.id()) => {}
                Some((last, _)) if *last >= term => return Err(format!("term {term} followed term {last}")),
                _ => self.terms.push((term, tenure.id().into())),
            }
        }
        let foreign = self.foreign.iter().filter(|it| it.leads_until > Some(it.process.clock(self.time)));
        acting.extend(foreign.map(|_| "foreign"));
        if acting.len() > 1 { Err(format!("{acting:?} overlap")) } else { Ok(acting.len()) }
    }

    /// Gives the number of terms.
    fn run(mut self) -> Result<usize, String> {
        let mut led_when_calm = false;
        while self.time < STORM + CALM {
            self.time += TICK;
            if self.time < STORM {
                self.fault();
            }
            if !self.strays.is_empty() && self.rng.u32(..10) == 0 {
                let stray = self.strays.swap_remove(self.rng.usize(..self.strays.len()));
                _ = self.serve(&stray);
            }
            for ours in std::mem::take(&mut self.ours) {
                let ours =
                    if self.time < ours.process.paused_until { ours } else { self.run_candidate(ours) };
                self.ours.push(ours);
            }
            for replica in std::mem::take(&mut self.replicas) {
                let paused = self.time < replica.process.paused_until;
                let replica = if paused { replica } else { self.run_replica(replica) };
                self.replicas.push(replica);
            }
            if let Some(mut foreign) = self.foreign.take() {
                self.run_foreign(&mut foreign);
                self.foreign = Some(foreign);
            }
            let leaders = self.leaders().map_err(|error| format!("at {} ms: {error}", self.time))?;
            led_when_calm |= leaders == 1 && self.time > STORM + CALM / 2;
        }
        if led_when_calm {
            Ok(self.terms.len())
        } else {
            Err("nobody leads once the faults have stopped".into())
        }
    }
}

#[test]
fn leaders_never_overlap_and_terms_only_grow() {
    let run = |seed| World::new(seed, 0.05).run().unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    let terms: usize = (0..100).map(run).sum();
    assert!(terms > 300, "only {terms} terms began, so the faults tested little");
}

#[test]
fn the_model_finds_the_overlap_of_clocks_that_differ_too_much() {
    assert!((0..50).any(|seed| World::new(seed, 0.8).run().is_err_and(|error| error.contains("overlap"))));
}
