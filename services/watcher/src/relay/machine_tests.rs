use kubebus_kube::Status;
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

const SECOND: Duration = Duration::from_secs(1);
const WATCHING: State<()> = State::Watching { source: (), renewed: false };

/// A relay on a clock of its own, which obeys every step.
struct Run {
    machine: Machine,
    state: State<()>,
    declared: FeedState,
    now: Instant,
}

impl Run {
    fn new() -> Self {
        let now = Instant::now();
        Self { machine: Machine::new(now), state: State::Discovering, declared: FeedState::Syncing, now }
    }

    /// A relay whose first watch has been open for 20 s.
    fn live() -> Self {
        let mut run = Self::new();
        run.on(Outcome::Served(()));
        run.on(Outcome::Done);
        run.declared = FeedState::Live;
        run.now += 20 * SECOND;
        run
    }

    /// Gives the wait.
    fn on(&mut self, outcome: Outcome<()>) -> Duration {
        let state = std::mem::replace(&mut self.state, State::Discovering);
        let step = self.machine.step(state, outcome, self.declared == FeedState::Live, self.now);
        self.declared = step.declare.map_or(self.declared, |(state, _)| state);
        self.state = step.next;
        self.now += step.wait;
        step.wait
    }
}

fn refused(code: u16, retry_after: u32) -> Outcome<()> {
    let mut status = Status::default();
    status.code = code;
    status.retry_after = Some(retry_after * SECOND);
    Outcome::Failed(Failure::Refused(status.into()))
}

fn unreachable() -> Outcome<()> {
    Outcome::Failed(Failure::Unreachable("down".into()))
}

#[test]
fn a_served_kind_is_listed_once_and_then_watched_without_a_wait_or_a_gap() {
    let mut run = Run::live();
    assert_eq!(run.state, WATCHING);
    for _ in 0..3 {
        assert_eq!(run.on(Outcome::Done), Duration::ZERO);
        assert_eq!(run.state, State::Checking(()));
        assert_eq!(run.on(Outcome::Done), Duration::ZERO);
        assert_eq!(run.state, State::Watching { source: (), renewed: true });
        assert_eq!(run.declared, FeedState::Live);
        run.now += 30 * SECOND;
    }
}

#[test]
fn a_blip_resumes_the_watch_but_the_feed_is_not_live_meanwhile() {
    for blip in [unreachable(), refused(429, 0), refused(500, 0)] {
        let mut run = Run::live();
        run.on(blip);
        assert_eq!((run.state, run.declared), (State::Checking(()), FeedState::Syncing));
    }
}

#[test]
fn an_outage_of_ten_seconds_means_a_new_listing() {
    let mut run = Run::live();
    let began = run.now;
    while run.now - began < RESUME_WITHIN {
        run.on(unreachable());
        assert_eq!(run.state, State::Checking(()));
    }
    run.on(unreachable());
    assert_eq!(run.state, State::Discovering);
}

#[test]
fn an_expired_version_a_timeout_or_a_failed_check_means_a_new_listing() {
    for outcome in [refused(410, 0), Outcome::Failed(Failure::Timeout), Outcome::Outdated] {
        let mut run = Run::live();
        run.on(outcome);
        assert_eq!((run.state, run.declared), (State::Discovering, FeedState::Syncing));
    }
}

#[test]
fn a_listing_that_failed_is_never_watched_from() {
    let mut run = Run::new();
    run.on(Outcome::Served(()));
    run.on(unreachable());
    assert_eq!(run.state, State::Discovering);
}

#[test]
fn a_refusal_that_lasts_makes_the_feed_forbidden() {
    for code in [400, 403, 405] {
        let mut run = Run::live();
        run.on(refused(code, 0));
        assert_eq!((run.state, run.declared), (State::Discovering, FeedState::Forbidden));
    }
}

#[test]
fn a_kind_that_gets_installed_is_unknown_until_it_is_listed() {
    let mut run = Run::new();
    run.on(Outcome::NotInstalled);
    assert_eq!(run.state, State::Absent);
    run.declared = FeedState::NotServed;
    run.on(Outcome::Done);
    assert_eq!((run.state, run.declared), (State::Discovering, FeedState::Syncing));
}

#[test]
fn retry_after_is_obeyed_up_to_a_minute() {
    assert_eq!([7, 3600].map(|asked| Run::live().on(refused(429, asked)).as_secs()), [7, 60]);
}

#[test]
fn watches_that_end_at_once_are_spaced_out_up_to_two_seconds() {
    let mut run = Run::live();
    let waits = Vec::from_iter((0..10).map(|_| run.on(Outcome::Done) + run.on(Outcome::Done)));
    assert!(waits[1] <= SECOND / 10 && (SECOND..=2 * SECOND).contains(&waits[9]), "{waits:?}");
}

#[test]
fn failed_rounds_are_spaced_out_up_to_five_seconds_and_a_good_one_ends_that() {
    let mut run = Run::new();
    let waits = Vec::from_iter((0..10).map(|_| run.on(unreachable())));
    assert!(waits[0] <= SECOND / 10 && (2 * SECOND..=5 * SECOND).contains(&waits[9]), "{waits:?}");
    run.now += 11 * SECOND;
    assert!(run.on(unreachable()) <= SECOND / 10);
}

#[test]
fn listings_that_lead_to_no_watch_are_spaced_out_up_to_a_minute_and_a_healthy_watch_ends_that() {
    let mut run = Run::new();
    let list = |run: &mut Run| run.on(Outcome::Served(())) + run.on(Outcome::Done);
    let waits = Vec::from_iter((0..9).map(|_| list(&mut run) + run.on(refused(403, 0))));
    assert!(waits[0] < 2 * SECOND && (54 * SECOND..=65 * SECOND).contains(&waits[8]), "{waits:?}");
    list(&mut run);
    run.declared = FeedState::Live;
    run.now += 20 * SECOND;
    assert!(run.on(Outcome::Outdated) < SECOND);
}

#[test]
fn a_page_is_asked_for_again_six_times_unless_its_listing_has_expired() {
    let wait = |code, failures| match refused(code, 7) {
        Outcome::Failed(failure) => page_retry(&failure, failures),
        _ => unreachable!(),
    };
    assert_eq!([wait(429, 1), wait(503, 6)], [Some(7 * SECOND); 2]);
    assert_eq!([wait(429, 7), wait(410, 1), wait(403, 1)], [None; 3]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_feed_is_live_only_while_its_watches_follow_one_another_without_a_failure(
        events in prop::collection::vec((0..6u8, 0..15u32), 0..60),
    ) {
        let mut run = Run::new();
        for (event, seconds) in events {
            run.now += seconds * SECOND;
            let outcome = match (event, &run.state) {
                (0, _) => unreachable(),
                (1, _) => refused(403, 0),
                (2, State::Checking(())) => Outcome::Outdated,
                (_, State::Discovering) => Outcome::Served(()),
                _ => Outcome::Done,
            };
            let went_well = matches!(outcome, Outcome::Done | Outcome::Served(()));
            let wait = run.on(outcome);
            prop_assert!(went_well || (run.declared != FeedState::Live && !wait.is_zero()));
            if matches!(run.state, State::Watching { .. }) {
                run.declared = FeedState::Live;
            }
        }
    }
}
