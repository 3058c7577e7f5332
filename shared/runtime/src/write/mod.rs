//! Sending intents to the writer, and remembering them until the caches show them.

mod client;
mod exchange;
mod pending;
mod selection;
mod shadow;

pub use client::Writer;
pub(crate) use client::{decode, found};
pub(crate) use pending::{PATIENCE, PendingWrite};
pub(crate) use selection::belongs;
