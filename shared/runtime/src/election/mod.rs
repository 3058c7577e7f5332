//! Electing one leader among the candidates of a pool. It needs `kubebus leader-pool` to be running.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use kubebus_runtime::{Host, Role, election::{Candidate, Pool}};
//!
//! # async fn back_up(term: u64) {}
//! # async fn example(host: Host) -> Result<(), Box<dyn std::error::Error>> {
//! let Some(bus) = host.connect("backup", Role::Worker).await? else { return Ok(()) };
//! let mut candidate = Candidate::stand(&bus, Pool::new("backup")?, Duration::from_secs(15), &host.health)?;
//! loop {
//!     let leadership = candidate.lead().await;
//!     tokio::select! {
//!         () = back_up(leadership.term()) => break,
//!         () = leadership.lost() => {}
//!     }
//! }
//! candidate.resign().await;
//! # Ok(())
//! # }
//! ```

mod candidate;
mod pools;
mod tenure;

pub use candidate::{Candidate, Leadership};
#[doc(inline)]
pub use kubebus_protocol::pool::Pool;
pub use pools::{PoolStatus, pools};
#[doc(hidden)]
pub use tenure::{Phase, Tenure};
