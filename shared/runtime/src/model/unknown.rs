//! The third answer to a read, besides present and absent.

use kubebus_protocol::FeedState;

/// A read that can say neither present nor absent. With `?` in a pass, the key waits until it can.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, thiserror::Error)]
#[error("{what} is unknown: {why}")]
#[non_exhaustive]
pub struct Unknown {
    /// The feed or the object.
    pub what: String,
    /// The cause.
    pub why: String,
    /// The feed's state. It is [`FeedState::Live`] where only one object is unreadable.
    pub state: FeedState,
}

impl Unknown {
    pub(crate) fn new(what: impl ToString, why: impl ToString, state: FeedState) -> Self {
        Self { what: what.to_string(), why: why.to_string(), state }
    }
}
