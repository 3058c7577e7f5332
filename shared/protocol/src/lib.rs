//! What kubebus's services say to one another: wire types, subjects and names. No I/O.
//!
//! Bodies are MessagePack with named fields. Readers ignore fields that they do not know, so a field
//! can be added without a new [`VERSION`].

pub mod audit;
pub mod codec;
pub mod diff;
pub mod feed;
pub mod fields;
#[cfg(test)]
mod golden;
pub mod grant;
pub mod guard;
pub mod header;
pub mod inspect;
pub mod intent;
pub mod keys;
pub mod member;
pub mod names;
pub mod path;
pub mod pool;
pub mod profile;
pub mod recording;
pub mod reply;
pub mod secret;
pub mod selector;
pub mod shard;
pub mod subjects;
pub mod subscription;
mod target;
pub mod weight;

pub use diff::Diff;
pub use feed::{Feed, FeedId, FeedState, Mark, Op, Outline, Want};
pub use grant::Grant;
pub use guard::{Fight, HeldBy, Hold, Order};
pub use inspect::{Checkup, Finding};
pub use intent::{Cause, Intent, PatchType, Request, Target, Verb};
pub use member::{ClaimEntry, ClaimRef, MemberEntry, MemberState};
pub use names::Name;
pub use path::FieldPath;
pub use profile::{Profile, Rule};
pub use reply::{Code, Done, Refusal, Reply, abridged};
pub use selector::Selector;
pub use shard::Spread;
pub use subjects::Subjects;

/// The major version of the protocol, sent in [`header::PROTOCOL`].
pub const VERSION: u32 = 1;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
