//! The harness itself, on a rig that only counts.

use std::cell::Cell;
use std::sync::mpsc;

use tokio::sync::Barrier;

use super::attempt::Outcome;
use super::{Group, Suite};

pub fn register(suite: &mut Suite) {
    suite.test(a_failure_is_reported_alone_and_those_that_follow_get_a_new_rig);
    suite.test(only_the_selected_scenarios_run);
    suite.test(a_rig_that_does_not_start_fails_each_scenario);
}

struct Rig {
    uses: Cell<u32>,
    meeting: Barrier,
}

async fn start() -> Rig {
    Rig { uses: Cell::new(0), meeting: Barrier::new(2) }
}

/// It ends only if another runs at the same time.
async fn meets(rig: &Rig) {
    rig.meeting.wait().await;
    rig.uses.update(|uses| uses + 1);
}

async fn fails(_: &Rig) {
    panic!("this panic is part of the test");
}

async fn finds_it_unused(rig: &mut Rig) {
    assert_eq!(rig.uses.replace(1), 0, "this panic is part of the test");
}

/// The outcomes of the scenarios whose names contain `filter`.
async fn run(group: Group<Rig>, filter: &str) -> Vec<Outcome> {
    let mut outcomes = Vec::new();
    let job = group.select(|name| {
        name.contains(filter).then(|| {
            let (report, outcome) = mpsc::channel();
            outcomes.push(outcome);
            report
        })
    });
    tokio::task::spawn_blocking(job.unwrap()).await.unwrap();
    outcomes.iter().map(|outcome| outcome.try_recv().unwrap()).collect()
}

async fn a_failure_is_reported_alone_and_those_that_follow_get_a_new_rig() {
    let group = Group::starting(start).shared(meets).shared(fails).shared(meets);
    let outcomes = run(group.exclusive(finds_it_unused).exclusive(finds_it_unused), "").await;
    // The last one shares the new rig, since the one before it passed.
    assert_eq!(Vec::from_iter(outcomes.iter().map(Result::is_ok)), [true, false, true, true, false]);
    assert!(outcomes[1].as_ref().unwrap_err().contains("harness/tests.rs"), "{outcomes:?}");
}

async fn only_the_selected_scenarios_run() {
    let group = || Group::starting(start).shared(meets).shared(meets).exclusive(finds_it_unused);
    assert_eq!(run(group(), "harness::tests::finds_it_unused").await, [Ok(())]);
    assert!(group().select(|_| None).is_none(), "a rig starts for nothing");
}

async fn a_rig_that_does_not_start_fails_each_scenario() {
    let group = Group::starting(async || panic!("this panic is part of the test"));
    let outcomes = run(group.shared(meets).exclusive(finds_it_unused), "").await;
    let unstarted = |outcome: &Outcome| outcome.as_ref().is_err_and(|cause| cause.contains("did not start"));
    assert_eq!(Vec::from_iter(outcomes.iter().map(unstarted)), [true; 2]);
}
