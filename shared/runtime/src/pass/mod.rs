//! Running keys. The [`Dispatcher`] takes each key that is due, and [`run`] makes one pass over it, in which
//! the worker's [`Reconcile`] reads through a [`Context`].

mod context;
mod dispatch;
mod reconcile;
mod retry;
mod run;

pub use context::Context;
pub(crate) use dispatch::Dispatcher;
pub use reconcile::Reconcile;
