//! Putting the parts together: declaring a worker, running it as a program, and reaching it from outside.

mod fitness;
mod handle;
mod process;
mod worker;

pub use handle::Handle;
pub use process::Process;
pub use worker::{Declaration, Error, Worker};
