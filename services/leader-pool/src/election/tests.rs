use kubebus_runtime::Pool;

use super::*;

const TIMEOUT: Duration = Duration::from_secs(10);

/// One replica, with time in seconds from its start.
struct Replica {
    election: Election,
    start: Instant,
}

fn held(holder: &str, duration_seconds: u32, version: u64) -> Lease {
    let spec = Spec {
        holder: holder.into(),
        duration_seconds,
        acquired: Some(Timestamp::UNIX_EPOCH),
        ..Spec::default()
    };
    Lease { uid: "u".into(), version, spec, term: Some(1), ..Lease::default() }
}

impl Replica {
    fn reading(lease: Option<Lease>) -> Self {
        let start = Instant::now();
        let mut election = Election::new("n/l", start);
        election.read(lease, start);
        Self { election, start }
    }

    fn at(&self, seconds: u64) -> Instant {
        self.start + Duration::from_secs(seconds)
    }

    fn candidate(&self, id: &str, ended: bool) -> Candidate {
        let candidacy = Candidacy::new(Pool::new("p").unwrap(), Purpose::Lead);
        Candidate { id: id.into(), ended, renewal: 1, timeout: TIMEOUT, heard: self.start, candidacy }
    }

    /// The next step that is not a store of the entry.
    fn step(&mut self, candidates: &[Candidate], seconds: u64) -> Step {
        loop {
            match self.election.decide(candidates, self.at(seconds), Timestamp::UNIX_EPOCH) {
                Step::Store(entry, revision) => self.election.entry(entry, revision + 1, self.at(seconds)),
                step => return step,
            }
        }
    }

    #[track_caller]
    fn write(&mut self, candidates: &[Candidate], seconds: u64) -> Write {
        let Step::Write(write) = self.step(candidates, seconds) else { panic!("expected a write") };
        self.election.wrote(write.clone(), write.lease.version + 1, self.at(seconds));
        write
    }

    #[track_caller]
    fn waits(&mut self, candidates: &[Candidate], seconds: u64, until: u64) {
        assert_eq!(self.step(candidates, seconds), Step::Wait(Some(self.at(until))));
    }
}

#[test]
fn a_new_pool_is_led_at_once_in_the_term_of_the_empty_lease() {
    let mut replica = Replica::reading(None);
    let first = [replica.candidate("a", false)];
    assert_eq!(replica.step(&[], 0), Step::Wait(None));
    assert_eq!(replica.step(&first, 0), Step::Create);
    replica.election.read(Some(Lease { version: 40, ..Lease::default() }), replica.start);
    let Write { lease, .. } = replica.write(&first, 0);
    assert_eq!((lease.term, lease.spec.transitions, lease.spec.duration_seconds), (Some(40), 0, 11));
    assert_eq!(replica.step(&first, 0), Step::Wait(None), "nothing is renewed without a new renewal to name");
    assert_eq!(replica.election.entry.grant.as_ref().map(|grant| (grant.renewal, grant.term)), Some((1, 40)));
}

#[test]
fn a_foreign_or_missing_holder_is_waited_out_for_the_lease_s_own_duration() {
    let mut replica = Replica::reading(Some(held("scheduler", 25, 7)));
    let ours = [replica.candidate("a", false)];
    replica.waits(&ours, 0, 25);
    assert_eq!(replica.election.entry.holder, "scheduler");
    replica.election.fed(Some(held("scheduler", 25, 8)), replica.at(10));
    replica.waits(&ours, 10, 25);
    let mut renewed = held("scheduler", 25, 9);
    renewed.spec.renewed = Some(Timestamp::UNIX_EPOCH);
    replica.election.fed(Some(renewed), replica.at(20));
    replica.waits(&ours, 20, 45);
    let Write { lease, .. } = replica.write(&ours, 45);
    assert_eq!((lease.term, lease.spec.transitions), (Some(9), 1));
}

#[test]
fn a_holder_that_ended_is_replaced_at_once_or_released() {
    let mut replica = Replica::reading(Some(held("a", 11, 7)));
    let candidates = [replica.candidate("a", true), replica.candidate("b", false)];
    assert_eq!(replica.write(&candidates, 0).lease.spec.holder, "b");
    let Write { lease, .. } = replica.write(&[replica.candidate("b", true)], 0);
    assert_eq!((lease.spec.holder.as_str(), lease.spec.duration_seconds, lease.spec.transitions), ("", 1, 1));
}

#[test]
fn a_release_never_blanks_another_holder() {
    let mut replica = Replica::reading(Some(held("scheduler", 15, 7)));
    assert_eq!(replica.step(&[replica.candidate("a", true)], 99), Step::Wait(None));
}

#[test]
fn a_vanished_lease_is_waited_out_even_by_a_replica_that_never_saw_it() {
    let mut replica = Replica::reading(Some(held("scheduler", 15, 7)));
    let ours = [replica.candidate("a", false)];
    replica.waits(&ours, 0, 15);
    replica.election.read(None, replica.at(5));
    replica.waits(&ours, 5, 20);

    let mut new = Replica::reading(None);
    new.election.entry(replica.election.entry.clone(), 1, new.start);
    new.waits(&ours, 0, 15);
}

#[test]
fn a_lease_blanked_by_someone_else_deposes_its_leader_and_waits_for_it() {
    let mut replica = Replica::reading(Some(held("", 1, 7)));
    let mut candidates = vec![replica.candidate("a", false)];
    replica.write(&candidates, 0);
    replica.step(&candidates, 0);
    candidates.push(Candidate { heard: replica.at(1), ..replica.candidate("b", false) });
    replica.election.fed(Some(held("", 1, 20)), replica.at(1));
    replica.waits(&candidates, 1, 10);
    assert_eq!(replica.election.entry.holder, "");
}

#[test]
fn a_replica_that_did_not_write_last_steps_in_after_a_tenth_of_the_timeout() {
    let mut replica = Replica::reading(Some(held("a", 11, 7)));
    let mut leader = [replica.candidate("a", false)];
    replica.waits(&leader, 0, 1);
    let first = replica.write(&leader, 1);
    assert_eq!((first.change, first.lease.term), (Change::Renew, Some(1)));
    leader[0].renewal = 2;
    leader[0].heard = replica.at(3);
    let second = replica.write(&leader, 3);
    let advanced = second.lease.spec.renewed.unwrap().duration_since(first.lease.spec.renewed.unwrap());
    assert_eq!(advanced.as_secs(), 2, "the time advances though the wall clock stands still");
}

#[test]
fn retiring_yields_to_a_candidate_and_ends_by_deleting_the_lease() {
    let mut replica = Replica::reading(Some(held("", 1, 7)));
    let mut retiring = Candidate { heard: replica.at(1), ..replica.candidate("r", false) };
    retiring.candidacy.purpose = Purpose::Retire;
    assert_eq!(successor(&[replica.candidate("a", false), retiring.clone()]).unwrap().id, "a");
    replica.write(&[retiring.clone()], 1);
    retiring.ended = true;
    retiring.candidacy.purpose = Purpose::Retired;
    assert!(matches!(replica.step(&[retiring], 1), Step::Delete(_)));
}
