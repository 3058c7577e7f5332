//! The plain values that a worker's decision takes and gives. No I/O.

mod condition;
mod desired;
pub mod json;
mod key;
mod kind;
mod managed;
mod object;
mod plan;
mod recorded;
mod secrets;
mod unknown;

pub use condition::{Condition, Conditions};
pub use desired::Desired;
pub use key::Key;
pub(crate) use kind::regular_plural;
pub use kind::{Kind, Version};
pub use managed::Managed;
pub(crate) use managed::Subject;
pub use object::{FullMetadata, Metadata, Object, Owner};
pub(crate) use plan::Stop;
pub use plan::{Halt, Plan};
pub use recorded::RecordedPass;
pub(crate) use recorded::{Answer, Query, Read};
pub use unknown::Unknown;
