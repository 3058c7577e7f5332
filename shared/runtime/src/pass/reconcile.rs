//! The worker's side of a pass.

use std::time::Duration;

use super::context::Context;
use crate::model::{Halt, Plan};

/// A worker that remembers things between passes, or that awaits. Most need only
/// [`Worker::run`](crate::Worker::run).
///
/// ```
/// use kubebus_runtime::{Context, Halt, Plan, Reconcile};
///
/// struct PassCounter;
///
/// impl Reconcile for PassCounter {
///     type Memory = u64;
///
///     async fn reconcile(&self, cx: &Context, passes: &mut u64) -> Result<Plan, Halt> {
///         *passes += 1;
///         println!("pass {passes} over {}", cx.key());
///         Ok(Plan::none())
///     }
/// }
/// ```
pub trait Reconcile: Send + Sync + 'static {
    /// Kept for each key while this replica owns it and the key exists. It is lost at any handover, so
    /// it may only save work.
    type Memory: Default + Send + 'static;

    /// The longest wait before a key that failed is tried again, even if its refusal asked for longer.
    fn max_backoff(&self) -> Duration {
        Duration::from_secs(30)
    }

    /// Decides what to do about `cx.key()`, within a minute.
    fn reconcile(
        &self,
        cx: &Context,
        memory: &mut Self::Memory,
    ) -> impl Future<Output = Result<Plan, Halt>> + Send;
}
