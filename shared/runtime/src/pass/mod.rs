//! Running keys. The [`Dispatcher`] takes each key that is due, and [`run`] makes one pass over it, in which
//! the worker's [`Reconcile`] reads through a [`Context`]. Then [`upkeep`] turns its plan into writes.

mod children;
mod context;
mod dispatch;
mod finalizers;
mod link;
mod questions;
mod reconcile;
mod recorder;
mod retry;
mod run;
mod sequence;
mod tape;
mod troubles;
mod upkeep;

pub(crate) use children::{Checks, Child, WORKER_LABEL};
pub use context::Context;
pub(crate) use context::hold_question;
pub(crate) use dispatch::Dispatcher;
pub(crate) use finalizers::CleanUp;
pub(crate) use link::{Link, StandIn};
pub use reconcile::Reconcile;
pub(crate) use recorder::Recorder;
pub(crate) use run::Replica;
pub(crate) use upkeep::Upkeep;
