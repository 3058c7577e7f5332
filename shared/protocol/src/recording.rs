//! How `kubebus record` gets the passes of one key from a worker.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::names::Name;

/// How often an [`Interest`] is repeated. A replica forgets it after three times as long.
pub const REPEAT_EVERY: Duration = Duration::from_secs(2);
/// The most bytes of JSON that one recorded pass may have.
pub const MAX_PASS_BYTES: usize = 16 << 20;

/// Asks every replica of a worker for the passes of a key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interest {
    /// Tells this recording from others, and ends the subject of its [`Piece`]s.
    pub id: Name,
    /// The key.
    pub key: String,
}

/// A part of the JSON of one pass. It is sent as a reply, so a refusal can say why a pass is left out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Piece {
    /// How many bytes came before this part.
    pub offset: usize,
    /// How many bytes the pass has.
    pub total: usize,
    /// The part.
    pub text: String,
}
