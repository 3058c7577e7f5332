//! Waits between attempts.

use std::time::Duration;

/// The wait after some failures in a row. It doubles from `first` up to `ceiling`, and is then cut by a
/// random part of up to `jitter`, so that replicas do not retry in step.
///
/// This is a formula and not a backoff crate's iterator, because a key keeps only its count of failures,
/// and its ceiling depends on the latest one.
pub fn delay_after(failures: u32, first: Duration, ceiling: Duration, jitter: f64) -> Duration {
    let doubled = first.saturating_mul(2_u32.saturating_pow(failures.saturating_sub(1)));
    doubled.min(ceiling).mul_f64(1.0 - fastrand::f64() * jitter)
}

/// The waits of one retry loop: growing from 100 ms to a ceiling, and without end.
pub struct Backoff {
    ceiling: Duration,
    failures: u32,
}

impl Backoff {
    /// A backoff whose waits stay under `ceiling`.
    pub fn up_to(ceiling: Duration) -> Self {
        Self { ceiling, failures: 0 }
    }

    /// Sleeps for the next wait.
    pub async fn wait(&mut self) {
        self.failures = self.failures.saturating_add(1);
        tokio::time::sleep(delay_after(self.failures, Duration::from_millis(100), self.ceiling, 0.5)).await;
    }

    /// Starts again from the shortest wait.
    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_doubles_up_to_its_ceiling() {
        let wait = |failures| delay_after(failures, Duration::from_secs(1), Duration::from_secs(5), 0.0);
        assert_eq!([1, 2, 3, 4, u32::MAX].map(|failures| wait(failures).as_secs()), [1, 2, 4, 5, 5]);
    }
}
