//! What a kubebus worker is written with.
//!
//! A worker declares its feeds, says which keys an object stands for, and decides in a pure function:
//!
//! ```text
//! let mut worker = Worker::new("labeller", env!("CARGO_PKG_VERSION"));
//! let pods = worker.feed::<Pod>(Feed::new("v1", "Pod")).keys(|pod| [pod.key()]).build();
//! worker.run(host, move |cx| {
//!     let Some(pod) = cx.get(&pods, cx.key())? else { return Ok(Plan::none()) };
//!     Ok(Plan::none().write_if(!pod.is_labelled(), || pod.patch(json!({ ... }))))
//! }).await
//! ```
//!
//! The runtime keeps the caches warm, shards keys over replicas, notes what each pass reads and runs the
//! key again when any of that changes, sends the plan's intents, and retries with backoff.
//!
//! `docs/writing-a-worker.md` is a tutorial, and `examples/rust-worker` its code.

mod candidate;
mod client;
mod context;
mod dispatch;
mod engine;
mod feed_set;
mod followed;
mod key;
mod nodes;
mod object;
mod pass;
mod plan;
mod pools;
mod process;
mod queue;
mod readers;
mod shadow;
mod store;
mod survey;
mod sync;
mod table;
mod tenure;
mod worker;
mod written;

pub use candidate::{Candidate, Leadership};
pub use client::Writer;
pub use context::Context;
pub use engine::Handle;
pub use feed_set::FeedSet;
pub use followed::Followed;
pub use key::Key;
pub use kubebus_bus::{self as bus, Host};
pub use kubebus_protocol::{
    self as protocol,
    feed::{Feed, FeedState},
    intent::{Intent, Target, Verb},
    pool::Pool,
    reply::{Code, Done, Refusal},
    selector::Selector,
};
pub use kubebus_telemetry::{self as telemetry, metrics};
pub use nodes::NodeSelection;
pub use object::{Metadata, Object, Owner};
pub use plan::{Halt, Plan};
pub use pools::{PoolStatus, pools};
pub use process::Process;
pub use store::{Store, Unknown};
pub use survey::Survey;
pub use sync::Data;
#[doc(hidden)]
pub use tenure::{Phase, Tenure};
pub use worker::{Declaration, Error, Reconcile, Worker};
