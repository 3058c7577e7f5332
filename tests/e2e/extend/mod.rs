//! Workers from outside the project: the tutorial's, the Python example, and a client of a later release.

mod python;
mod tutorial;
mod wire;

use std::path::{Path, PathBuf};

use kubebus_sandbox::{Sandbox, Service, tools};

pub use self::wire::Client;
use crate::harness::{Group, Suite};

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Rig::start, |rig| &rig.sb)
            .shared(tutorial::counts_pods)
            .shared(wire::only_this_major_version_is_served)
            .shared(python::counts_keys)
            .exclusive(python::doubts_a_feed_of_a_newer_version)
            .exclusive(python::starts_over_after_a_wipe),
    );
    tutorial::register(suite);
}

pub fn example(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples").join(path)
}

async fn grant(sb: &Sandbox, folder: &str) {
    sb.api().apply_yaml(&std::fs::read_to_string(example(folder).join("rbac.yaml")).unwrap()).await;
}

/// A running system that knows nothing of the workers that will join it.
struct Rig {
    watcher: Service,
    writer: Service,
    sb: Sandbox,
}

impl Rig {
    async fn start() -> Self {
        let sb = crate::sandbox().start().await;
        let (watcher, writer) =
            tokio::join!(sb.kubebus(["watcher"]).start(), sb.kubebus(["writer", "--impersonate"]).start());
        Self { watcher, writer, sb }
    }

    fn assert_running(&self) {
        assert!(self.watcher.is_running() && self.writer.is_running());
    }
}

/// Builds or installs a program, without holding up the other scenarios.
pub async fn prepared(prepare: fn() -> Result<PathBuf, tools::Error>) -> PathBuf {
    tokio::task::spawn_blocking(prepare).await.unwrap().unwrap()
}
