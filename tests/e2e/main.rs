//! Tests on real servers: one binary, with a module for each area.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used, reason = "a panic is how a test fails")]

mod cluster_aggregator;
mod connecting;
mod console;
mod crds;
mod data;
mod deploy;
mod extend;
mod faults;
mod foundation;
mod guards;
mod harness;
mod hash_checker;
mod inspect;
mod layout;
mod leader_pool;
mod lease_renewer;
mod observe;
mod operators;
mod pod_simulator;
mod pps;
mod run;
mod sandbox;
mod stalls;
mod subscriptions;
mod troubles;

use std::process::ExitCode;

use kubebus_sandbox::{Builder, Sandbox};

fn main() -> ExitCode {
    let mut suite = harness::Suite::from_command_line();
    // The longest groups come first, so that no core is idle at the end.
    faults::register(&mut suite);
    stalls::register(&mut suite);
    subscriptions::register(&mut suite);
    pod_simulator::register(&mut suite);
    guards::register(&mut suite);
    observe::register(&mut suite);
    hash_checker::register(&mut suite);
    inspect::register(&mut suite);
    troubles::register(&mut suite);
    console::register(&mut suite);
    leader_pool::register(&mut suite);
    pps::register(&mut suite);
    lease_renewer::register(&mut suite);
    deploy::register(&mut suite);
    connecting::register(&mut suite);
    cluster_aggregator::register(&mut suite);
    operators::register(&mut suite);
    run::register(&mut suite);
    extend::register(&mut suite);
    foundation::register(&mut suite);
    crds::register(&mut suite);
    sandbox::register(&mut suite);
    layout::register(&mut suite);
    harness::tests::register(&mut suite);
    suite.run()
}

/// A sandbox that runs the `kubebus` binary built with these tests.
fn sandbox() -> Builder {
    Sandbox::builder().kubebus(env!("CARGO_BIN_EXE_kubebus"))
}
