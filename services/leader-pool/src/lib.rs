//! Leader election per component and version, decided by Kubernetes Leases.
//!
//! ```text
//! candidate ── renews its member entry ──> leader-pool ── renews the Lease ──> API server
//!     ^                                        │
//!     └── a grant: "renewal 41 is covered" ────┘
//! ```
//!
//! [`run`] is the service. [`lead`] and [`retire`] are the candidates that the command line offers.

mod apply;
mod command;
mod election;
mod elector;
pub mod lead;
mod lease;
pub mod retire;
mod service;
pub mod watchdog;

pub use service::{Options, run};
#[doc(hidden)]
pub use watchdog as guard;

use kubebus_runtime::{
    Target, bus,
    election::Pool,
    protocol::{feed::Invalid, pool::InvalidPool},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Why a command cannot do its job. Whatever waiting can mend is waited for instead.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The bus's flags or its server will not do.
    #[error(transparent)]
    Bus(#[from] bus::Error),
    /// A namespace or a kind is malformed.
    #[error(transparent)]
    Feed(#[from] Invalid),
    /// The pool's name, version or Lease is malformed.
    #[error(transparent)]
    Pool(#[from] InvalidPool),
    /// The folder to apply cannot be read.
    #[error("{0}")]
    Folder(String),
    /// The command cannot be started.
    #[error("cannot start {program}: {source}")]
    Start {
        /// The program, as it was given.
        program: String,
        /// The cause.
        source: std::io::Error,
    },
    /// The command's watchdog or its signals cannot be set up.
    #[error("cannot supervise the command: {0}")]
    Supervise(#[from] std::io::Error),
    /// The pool is not retired, or only in part.
    #[error("cannot retire {pool}: {why}")]
    Retire {
        /// The pool and its version.
        pool: String,
        /// The cause.
        why: String,
    },
}

/// For fuzzing: the objects that a file in a pool's folder names.
#[doc(hidden)]
pub fn read_targets(bytes: &[u8], pool: &Pool) -> Option<Vec<Target>> {
    let manifests = apply::manifest::parse("file", bytes, pool).ok()?;
    Some(manifests.into_iter().map(|manifest| manifest.target).collect())
}
