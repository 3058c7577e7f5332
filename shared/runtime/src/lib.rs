//! What a kubebus worker is written with.
//!
//! A worker declares its feeds, says which keys an object stands for, and decides in a pure function.
//! This one labels every pod that has no `team` label:
//!
//! ```no_run
//! use kubebus_runtime::{Feed, Metadata, Plan, Process, Worker};
//! use serde_json::json;
//!
//! #[derive(serde::Deserialize, PartialEq)]
//! struct Pod {
//!     metadata: Metadata,
//! }
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
//!     let mut worker = Worker::new("labeller", "1.0.0");
//!     let pods = worker.feed::<Pod>(Feed::new("v1", "Pod")).keys(|pod| [pod.key()]).build();
//!     let serve = async |host| {
//!         worker.run(host, move |cx| {
//!             let Some(pod) = cx.get(&pods, cx.key())? else { return Ok(Plan::none()) };
//!             let label = || pod.patch(json!({"metadata": {"labels": {"team": "none"}}}));
//!             Ok(Plan::none().write_if(!pod.metadata.labels.contains_key("team"), label))
//!         }).await
//!     };
//!     Process::from_args().run("labeller", serve).await
//! }
//! ```
//!
//! The runtime keeps the caches warm, shards keys over replicas, notes what each pass reads and runs the
//! key again when any of that changes, sends the plan's intents, and retries with backoff.
//!
//! | To | Start at |
//! |---|---|
//! | Declare and run a worker | [`Worker`], [`Feed`], [`Process`] |
//! | Read | [`Context`], [`Store`], [`Object`] |
//! | Write | [`Plan`], [`Intent`] |
//! | Own children, keep a status, clean up | [`Worker::manage`], [`Plan::children`], [`Program`] |
//! | Test without servers | [`testing`] |
//! | Await, or remember between passes | [`Reconcile`] |
//! | Reach the worker from outside a pass | [`Handle`] |
//! | Have one leader | [`election`] |
//!
//! `docs/writing-a-worker.md` and `docs/writing-an-operator.md` are tutorials, and `examples` has their code.

// Each of these uses only those above it.
mod model;

mod schedule;

mod cache;

mod write;

mod pass;

mod api;

pub mod testing;

mod socket;

pub mod election;

mod support;

pub use api::{Declaration, Error, Handle, Process, Program, Webhooks, Worker};
pub use cache::{Data, FeedSet, StandaloneStore, Store};
#[doc(inline)]
pub use kubebus_bus::{Bus, Host, Role};
#[doc(inline)]
pub use kubebus_protocol::{
    feed::{Feed, FeedState},
    intent::{Intent, Target, Verb},
    reply::{Code, Done, Refusal},
    selector::Selector,
};
#[doc(inline)]
pub use kubebus_telemetry::metrics;
pub use model::{
    Condition, Conditions, Desired, FullMetadata, Halt, Key, Kind, Managed, Metadata, Object, Owner, Plan,
    Unknown, Version,
};
pub use pass::{Context, Reconcile};
pub use write::Writer;
// Usable, but not meant for authors: what the built-in workers need, and the earlier paths of items above.
#[doc(hidden)]
pub use {
    cache::StandaloneStore as Followed,
    election::{Candidate, Leadership, Phase, Pool, PoolStatus, Tenure, pools},
    kubebus_bus as bus, kubebus_protocol as protocol, kubebus_telemetry as telemetry,
    model::json,
    socket::Run,
    support::{NodeSelection, Survey},
};
