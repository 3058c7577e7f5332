//! Both ends of a feed's stream: the watcher's [`Publisher`], and [`follow`] for consumers.

mod follow;
pub mod history;
mod message;
mod progress;
mod publish;

pub use follow::{Sink, follow};
pub use message::{Census, Change, Incoming};
pub use progress::Status;
pub use publish::{MAX_BATCH, Publisher, described_by, feeds};
