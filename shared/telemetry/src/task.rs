//! Background tasks that cannot die unnoticed.

use std::panic::AssertUnwindSafe;

use futures::FutureExt;
use tokio_util::task::AbortOnDropHandle;

/// The exit status of a Rust program that panicked.
const PANICKED: i32 = 101;

/// A background task, which runs until it returns or this handle is dropped.
///
/// A panic in it ends the process. Otherwise whatever the task kept up to date, such as a cache, would
/// look current for ever. Once the process has ended, another replica takes its work.
#[must_use = "dropping a task stops it"]
pub struct Task(AbortOnDropHandle<()>);

impl Task {
    /// Starts `work`. `name` is for the log.
    pub fn spawn(name: &'static str, work: impl Future + Send + 'static) -> Self {
        Self(AbortOnDropHandle::new(tokio::spawn(async move {
            if AssertUnwindSafe(work).catch_unwind().await.is_err() {
                tracing::error!("the task {name:?} panicked, so the process ends");
                std::process::exit(PANICKED);
            }
        })))
    }

    /// Lets the task go on without a handle. A panic still ends the process.
    pub fn detach(self) {
        self.0.detach();
    }

    /// The task's handle, which completes when the task returns.
    pub fn into_handle(self) -> AbortOnDropHandle<()> {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_in_a_task_ends_the_process() {
        // The test runs itself again as the process that is to end.
        const CHILD: &str = "KUBEBUS_TEST_PANICKING_CHILD";
        if std::env::var_os(CHILD).is_some() {
            _ = Task::spawn("test", async { panic!("on purpose") }).into_handle().await;
            return;
        }
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let ended = child.arg("a_panic_in_a_task_ends_the_process").env(CHILD, "1").output().unwrap();
        assert_eq!(ended.status.code(), Some(PANICKED));
        assert!(!String::from_utf8_lossy(&ended.stdout).contains("test result"), "it outlived the panic");
    }
}
