//! Talking to the API server: an intent's [`request`], sending it ([`execute`]), recording [`events`] once,
//! and finding the [`earlier`] version of the object that a write changes.

mod earlier;
mod events;
mod execute;
mod request;
mod whole;

pub(crate) use earlier::EarlierVersions;
pub(crate) use execute::{Caller, Executor};
pub(crate) use request::call_for;
