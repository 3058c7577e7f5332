//! kubebus on NATS JetStream: the connection, feeds, members and claims.
//!
//! ```text
//! Bus ─┬─ Replay (reads a stream in order) ── feed::follow, feed::Publisher
//!      └─ Bucket (compare-and-set) ── Mirror (follows a bucket) ── Roster ── Member ── Claims
//! ```
//!
//! Nothing here resumes blindly after a break. A stream can be wiped or rolled back with no sign that a client
//! could see, so a reader of state starts again from the beginning, and a reader of history checks its place.

mod appender;
mod backoff;
mod bucket;
mod claims;
mod connection;
mod cut_off;
mod duty;
mod error;
pub mod feed;
mod host;
mod idle;
mod jetstream;
mod login;
mod member;
mod mirror;
mod options;
mod questions;
mod recent;
mod replay;
mod roster;
mod scroll;

use std::{
    hash::{BuildHasher, Hash, RandomState},
    sync::LazyLock,
};

pub use appender::{Appender, Outgoing};
/// What [`Bus::stream_info`] gives.
pub use async_nats::jetstream::stream::Info as StreamDetails;
pub use backoff::{Backoff, delay_after};
pub use bucket::{Bucket, Entry};
pub use claims::{Claim, Claims, Owned};
pub use connection::{Bus, Role, expiring, header, protocol_headers};
pub use duty::Share;
pub use error::Error;
pub use host::Host;
pub use jetstream::{Listing, Stored, StreamInfo, StreamState};
pub use kubebus_telemetry::Task;
pub use member::{Member, Standing};
pub use mirror::{Mirror, Record, Update};
pub use options::{MemberOptions, Options, duration_within};
pub use recent::Recent;
pub use replay::{Delivery, Replay, Start};
pub use roster::{Roster, Seen, Verdict, View};
pub use scroll::Scroll;
#[doc(hidden)]
pub use {claims::Owned as Held, replay::Replay as Tail};

/// A hash that stands for a value in this process's memory. Its key is random, so nobody can arrange a collision.
pub fn hash(value: impl Hash) -> u64 {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEY.hash_one(value)
}

/// Twelve random lower-case letters and digits.
pub fn random_id() -> String {
    std::iter::repeat_with(|| fastrand::digit(36)).take(12).collect()
}
