//! The code that `cargo compat` has last written for an earlier release.

#![allow(warnings, reason = "only errors would stop that release's users")]

include!("target/program.rs");
