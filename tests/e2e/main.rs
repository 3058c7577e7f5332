//! Tests on real servers: one binary, with a module for each area.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used, reason = "a panic is how a test fails")]

mod cluster_aggregator;
mod crds;
mod deploy;
mod extend;
mod faults;
mod foundation;
mod guards;
mod hash_checker;
mod inspect;
mod layout;
mod leader_pool;
mod lease_renewer;
mod observe;
mod pod_simulator;
mod pps;
mod sandbox;

use kubebus_sandbox::{Builder, Sandbox};

/// A sandbox that runs the `kubebus` binary built with these tests.
fn sandbox() -> Builder {
    Sandbox::builder().kubebus(env!("CARGO_BIN_EXE_kubebus"))
}
