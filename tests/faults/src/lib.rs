//! Tries to break kubebus's promises. Start at [`run`].
//!
//! A [`schedule`] of faults is injected into the whole pipeline while a workload changes its inputs. The
//! checker judges by what the API server and the logs show, and shares no code with the product. [`run_script`] lends
//! the same rig, workload and checker to other tests.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used, reason = "a panic is how a run fails")]

mod check;
mod inject;
mod kinds;
mod memory;
mod rig;
mod run;
pub mod schedule;
mod timeline;
mod workload;

pub use memory::Growth;
pub use run::{Checked, Report, Runner, run, run_script};
