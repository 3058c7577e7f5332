//! A worker whose deciding is done by another process, in any language. `docs/socket.md` has the messages.
//!
//! [`launch`] finds the worker, and its [`hello`] declares it. Each of its [`passes`] is then a job on the
//! [`connection`]. What the worker sends is checked here, so that no library can break a promise.

mod connection;
mod hello;
mod launch;
mod messages;
mod objects;
mod passes;
#[cfg(test)]
mod tests;
mod versions;

pub use launch::Run;
