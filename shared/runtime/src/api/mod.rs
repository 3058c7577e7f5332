//! Putting the parts together: declaring a worker, running it as a program, and reaching it from outside.

mod admission;
mod declaration;
mod fitness;
mod grants;
mod handle;
mod operator;
mod process;
mod program;
mod webhooks;
mod worker;

pub use declaration::Declaration;
pub(crate) use grants::Grants;
pub use handle::Handle;
pub use process::Process;
pub use program::Program;
pub use webhooks::Webhooks;
pub use worker::{Error, Worker};

pub(crate) type Failure = Box<dyn std::error::Error + Send + Sync>;
