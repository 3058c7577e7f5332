//! Waiting on conditions.

use std::fmt::Debug;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

/// How long a condition may take to come true. Generous, since it is only spent when a test fails.
pub const PATIENCE: Duration = Duration::from_secs(120);

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// What a probe returns: `bool`, `Option`, or a `Result` whose error describes what it saw instead.
pub trait Outcome {
    /// What the wait gives back.
    type Value;

    /// The value, or why there is none.
    fn into_result(self) -> Result<Self::Value, String>;
}

impl Outcome for bool {
    type Value = ();

    fn into_result(self) -> Result<(), String> {
        if self { Ok(()) } else { Err("false".into()) }
    }
}

impl<T> Outcome for Option<T> {
    type Value = T;

    fn into_result(self) -> Result<T, String> {
        self.ok_or_else(|| "nothing".into())
    }
}

impl<T, E: Debug> Outcome for Result<T, E> {
    type Value = T;

    fn into_result(self) -> Result<T, String> {
        self.map_err(|error| format!("{error:?}"))
    }
}

/// Probes until it succeeds. After [`PATIENCE`] it panics with `what` and the probe's last answer.
pub async fn eventually<O: Outcome>(what: &str, probe: impl AsyncFnMut() -> O) -> O::Value {
    eventually_within(what, PATIENCE, probe).await
}

/// [`eventually`] with a limit of its own.
pub async fn eventually_within<O: Outcome>(
    what: &str,
    limit: Duration,
    mut probe: impl AsyncFnMut() -> O,
) -> O::Value {
    let mut patience = Patience::new(what, limit);
    loop {
        if let Some(value) = patience.attempt(probe()).await {
            return value;
        }
    }
}

/// Probes until the answer equals `expected`. A failure shows both.
pub async fn eventually_eq<T: Debug + PartialEq<U>, U: Debug>(
    what: &str,
    expected: U,
    mut probe: impl AsyncFnMut() -> T,
) {
    let what = format!("{what} (expected {expected:?})");
    let mut patience = Patience::new(&what, PATIENCE);
    loop {
        let compared = async {
            let seen = probe().await;
            if seen == expected { Ok(()) } else { Err(seen) }
        };
        if patience.attempt(compared).await.is_some() {
            return;
        }
    }
}

/// Panics unless every probe succeeds for the whole `period`: for what must not happen.
pub async fn consistently<O: Outcome>(what: &str, period: Duration, mut probe: impl AsyncFnMut() -> O) {
    let start = Instant::now();
    loop {
        let last = start.elapsed() >= period;
        if let Err(seen) = probe().await.into_result() {
            panic!("stopped holding after {:.1?}: {what}; saw: {seen}", start.elapsed());
        }
        if last {
            return;
        }
        sleep(LONGEST_PAUSE).await;
    }
}

/// The state of one wait. The sandbox loops on it directly, because a future that holds an async closure
/// cannot be proven `Send`, and callers must be free to spawn the sandbox's calls.
pub(crate) struct Patience<'a> {
    what: &'a str,
    limit: Duration,
    deadline: Instant,
    pause: Duration,
    last_seen: String,
}

impl<'a> Patience<'a> {
    pub(crate) fn new(what: &'a str, limit: Duration) -> Self {
        let last_seen = "no answer".into();
        Self { what, limit, deadline: Instant::now() + limit, pause: FIRST_PAUSE, last_seen }
    }

    /// Runs one probe. If it fails this pauses and returns `None`, or panics once the time is up.
    pub(crate) async fn attempt<O: Outcome>(&mut self, probe: impl Future<Output = O>) -> Option<O::Value> {
        match timeout_at(self.deadline, probe).await.map(Outcome::into_result) {
            Ok(Ok(value)) => return Some(value),
            Ok(Err(seen)) => self.last_seen = seen,
            Err(_) => {}
        }
        let Self { what, limit, last_seen, .. } = &*self;
        assert!(
            Instant::now() < self.deadline,
            "waited {limit:?} in vain for: {what}; last saw: {last_seen}"
        );
        sleep(self.pause).await;
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_wait_returns_the_first_success() {
        let mut answers = [None, None, Some(7), Some(8)].into_iter();
        assert_eq!(eventually("a number", async || answers.next().unwrap()).await, 7);
    }

    #[tokio::test(start_paused = true)]
    #[should_panic(expected = "ready nodes (expected 3); last saw: 2")]
    async fn a_failed_wait_shows_both_values() {
        eventually_eq("ready nodes", 3, async || 2).await;
    }

    #[tokio::test(start_paused = true)]
    #[should_panic(expected = "last saw: no answer")]
    async fn a_probe_that_hangs_fails_the_wait() {
        eventually("an answer", std::future::pending::<bool>).await;
    }

    #[tokio::test(start_paused = true)]
    #[should_panic(expected = "stopped holding")]
    async fn one_lapse_fails_a_condition_that_must_hold() {
        let mut answers = [true, true, false].into_iter();
        consistently("quiet", Duration::from_secs(5), async || answers.next().unwrap_or(true)).await;
    }
}
