//! Turning a panic or a hang into the failure of one test.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use futures::FutureExt;

/// Far longer than any scenario takes. It ends one that waits with no limit of its own.
const LIMIT: Duration = Duration::from_secs(15 * 60);
/// A panic with these words is provoked on purpose, and is printed only with `--nocapture`.
const ON_PURPOSE: &str = "this panic is part of the test";

/// The error says where and why a scenario failed.
pub type Outcome<T = ()> = Result<T, String>;

thread_local! {
    /// Unlike what `catch_unwind` gives, it includes the file and the line.
    static LAST_PANIC: Cell<Option<String>> = const { Cell::new(None) };
}

pub fn record_panics(print_all: bool) {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let text = panic.to_string();
        if print_all || !text.contains(ON_PURPOSE) {
            print(panic);
        }
        LAST_PANIC.set(Some(text));
    }));
}

pub async fn attempt<T>(work: impl Future<Output = T>) -> Outcome<T> {
    match tokio::time::timeout(LIMIT, AssertUnwindSafe(work).catch_unwind()).await {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(_)) => Err(LAST_PANIC.take().unwrap_or_else(|| "panicked".into())),
        Err(_) => Err(format!("did not end within {LIMIT:?}")),
    }
}
