//! A short schedule of the fault suite. `cargo faults` runs the long one.

use kubebus_faults::schedule::{self, Fault, Round, Server, Trouble, Who};

use crate::harness::{Group, Suite};

pub fn register(suite: &mut Suite) {
    // One run after the other, since each keeps a core busy.
    suite.group(
        Group::without_rig()
            .then(the_promises_hold_under_chosen_faults)
            .then(the_promises_hold_under_a_seeded_schedule),
    );
}

async fn passes(seed: u64, rounds: impl IntoIterator<Item = Round>) {
    let rounds = Vec::from_iter(rounds);
    let report = kubebus_faults::run(crate::sandbox(), seed, rounds.clone()).await;
    assert!(report.failure.is_none(), "{}", report.failure.unwrap_or_default());
    assert_eq!(report.recoveries.len(), rounds.len());
}

async fn the_promises_hold_under_chosen_faults() {
    // The first two kinds are those with which `tests/faults/mutants` trips the checker.
    let chosen = [
        (Fault::Pause(Who::One("writer", 0)), 12),
        (Fault::Restore, 0),
        (Fault::Compaction, 3),
        (Fault::Wipe, 0),
        (Fault::Link(Server::Api, Trouble::Stalled, Who::One("writer", 1)), 5),
        (Fault::OverfullStore, 5),
    ];
    passes(1, chosen.map(|(fault, seconds)| Round::alone(fault, seconds))).await;
}

async fn the_promises_hold_under_a_seeded_schedule() {
    passes(2, schedule::first(6, schedule::rounds(2))).await;
}
