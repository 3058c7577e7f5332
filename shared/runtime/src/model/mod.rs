//! The plain values that a worker's decision takes and gives. No I/O.

mod key;
mod object;
mod plan;
mod unknown;

pub use key::Key;
pub use object::{Metadata, Object, Owner};
pub(crate) use plan::Stop;
pub use plan::{Halt, Plan};
pub use unknown::Unknown;
