//! kubebus on NATS JetStream: the connection, feeds, members and claims.
//!
//! ```text
//! Bus ── Tail (one ordered pass over a stream) ─┬─ feed::follow, feed::Publisher
//!     └─ Bucket (compare-and-set) ──────────────┴─ Roster ── Member ── Claims
//! ```
//!
//! Nothing here resumes after a break. A stream can be wiped or rolled back with no sign that a client
//! could see, so every reader starts again from the beginning.

mod bucket;
mod claims;
mod connection;
mod error;
pub mod feed;
mod member;
mod options;
mod questions;
mod roster;
mod stream;
mod tail;

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
pub use bucket::{Bucket, Entry};
pub use claims::{Claim, Claims, Held};
pub use connection::{Bus, Host, Role, header, protocol_headers};
pub use error::Error;
pub use member::{Member, Standing};
pub use options::{MemberOptions, Options};
pub use roster::{Roster, Seen, Verdict, View};
pub use stream::{Stored, StreamState};
pub use tail::{Delivery, Tail};

/// Waits between attempts: growing from 100 ms to a ceiling, with jitter, and without end.
pub struct Backoff {
    ceiling: Duration,
    delays: backon::ExponentialBackoff,
}

impl Backoff {
    /// A backoff whose waits stay under about `ceiling`.
    pub fn up_to(ceiling: Duration) -> Self {
        let delays =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(50)).with_max_delay(ceiling / 2);
        Self { ceiling, delays: delays.with_jitter().without_max_times().build() }
    }

    /// Sleeps for the next wait.
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.delays.next().unwrap_or(self.ceiling)).await;
    }

    /// Starts again from the shortest wait.
    pub fn reset(&mut self) {
        *self = Self::up_to(self.ceiling);
    }
}

/// Twelve random lower-case letters and digits.
pub fn random_id() -> String {
    std::iter::repeat_with(|| fastrand::digit(36)).take(12).collect()
}
