//! Programs that talk to the API server themselves, through kube-rs, which has no client throttle.

pub mod clusters;
pub mod leases;
pub mod pods;

use std::{sync::Arc, time::Duration};

use kube::runtime::controller::{Action, Config};

/// As many reconciles at once as a worker has by default.
fn config() -> Config {
    Config::default().concurrency(16)
}

fn retry<K, C>(_: Arc<K>, _: &kube::Error, _: Arc<C>) -> Action {
    Action::requeue(Duration::from_millis(10))
}
