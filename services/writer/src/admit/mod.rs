//! The checks that depend only on the writer's flags and on the intent itself.

mod policy;
mod validate;

pub(crate) use policy::Policy;
pub(crate) use validate::validate;
