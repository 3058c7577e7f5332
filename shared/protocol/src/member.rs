//! The entries of a worker's bucket: `member.<id>` and `claim.<name>`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// What the key of a [`MemberEntry`] begins with.
pub const MEMBER_PREFIX: &str = "member.";
/// What the key of a [`ClaimEntry`] begins with.
pub const CLAIM_PREFIX: &str = "claim.";
/// The key, in a member's details, of why it has given up its work. It is absent while the member can work.
pub const IMPAIRED: &str = "impaired";
/// The key, in a worker's details, of the ids of the declared feeds that it lacks, separated by commas.
pub const LACKING: &str = "lacking";
/// The key, in a worker's details, of a sentence about the keys that keep failing. It is absent if none does.
pub const FAILING: &str = "failing";

/// Whether a member may act.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MemberState {
    /// It stopped acting and said so. Its claims are free.
    Left,
    /// Another member saw it silent for its timeout. Its claims are free.
    Revoked,
    /// It renews its entry. A state from a later release reads as this one.
    #[default]
    #[serde(other)]
    Active,
}

/// A process's entry, which it rewrites by compare-and-set to stay a member.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MemberEntry {
    /// Whether it may act.
    pub state: MemberState,
    /// How long it acts after sending a renewal, and so how long others wait before revoking it.
    pub timeout_ms: u64,
    /// Counts the renewals sent, from 1.
    pub renewal: u64,
    /// Set until its caches are loaded, and while it cannot do its job. It is given work only while every
    /// other member is cold too.
    pub cold: bool,
    /// The version of its program.
    pub version: String,
    /// What it tells others about itself.
    pub details: BTreeMap<String, String>,
}

/// Who has a claim. The entry's revision tells one tenure from the next.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ClaimEntry {
    /// The id of the member that holds it; empty once released.
    pub member: String,
}

impl ClaimEntry {
    /// An entry that names `member`.
    pub fn held_by(member: &str) -> Self {
        Self { member: member.into() }
    }
}

/// The claim under which an intent is sent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClaimRef {
    /// The claim's name.
    pub name: String,
    /// The sender's member id.
    pub member: String,
    /// The revision of the entry by which the sender took it.
    pub revision: u64,
}
