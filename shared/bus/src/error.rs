//! What can go wrong on the bus.

use async_nats::{ConnectError, ConnectErrorKind, jetstream::ErrorCode};
use kubebus_protocol::{Refusal, codec, names::InvalidName};

/// A failed use of the bus. Trying again may mend any but the first four variants.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A flag or a file that it names is wrong.
    #[error("{0}")]
    Config(String),
    /// The server is older than 2.12.
    #[error(
        "NATS {0} is too old: kubebus needs the atomic batches of NATS 2.12 or newer; upgrade the server"
    )]
    OldServer(String),
    /// The server has no JetStream.
    #[error(
        "NATS has no JetStream: start nats-server with --jetstream, and enable it for this account; on a leaf node, give --nats-domain"
    )]
    NoJetStream,
    /// A message exceeds the server's `max_payload`.
    #[error("the message exceeds NATS's max_payload of {0} bytes")]
    TooLarge(usize),
    /// The connection is down, or was since the operation began.
    #[error("the connection to NATS was lost")]
    Disconnected,
    /// Nothing subscribes to the subject.
    #[error("nothing answers on {0}")]
    NoResponders(String),
    /// No answer came in time. The operation may have happened.
    #[error("no answer on {0} in time")]
    Timeout(String),
    /// The stream or bucket does not exist.
    #[error("the stream does not exist")]
    NoStream,
    /// A compare-and-set found another revision.
    #[error("someone else wrote first")]
    Conflict,
    /// A reader missed a message, or its consumer is gone.
    #[error("the subscription broke: {0}")]
    Broken(&'static str),
    /// JetStream refused for another reason, such as a full store.
    #[error("JetStream refused: {description} (error {code})")]
    JetStream {
        /// JetStream's error code.
        code: u64,
        /// JetStream's words.
        description: String,
    },
    /// A kubebus service refused.
    #[error("{}", .0.message)]
    Refused(#[from] Refusal),
    /// A message cannot be encoded or decoded.
    #[error(transparent)]
    Codec(#[from] codec::Error),
    /// No server can be connected to.
    #[error("cannot reach {servers} ({source}); check NATS_URL{}", if_silent(.source))]
    Unreachable {
        /// The servers that were tried.
        servers: String,
        /// The last failure.
        source: ConnectError,
    },
    /// The server does not accept the credentials.
    #[error("{servers} refused the credentials; check the --nats-* flags")]
    Unauthorized {
        /// The servers that were tried.
        servers: String,
        /// The refusal.
        source: ConnectError,
    },
    /// The client failed in another way.
    #[error("NATS: {0}")]
    Nats(#[source] async_nats::Error),
    /// As [`Self::Nats`], for programs that have only the text of the cause.
    #[doc(hidden)]
    #[error("NATS: {0}")]
    Client(String),
}

/// A server that waits for TLS sends nothing, so to connect times out.
fn if_silent(failure: &ConnectError) -> &'static str {
    match failure.kind() {
        ConnectErrorKind::TimedOut => ", and give --nats-tls-first if the server has handshake_first",
        _ => "",
    }
}

impl Error {
    /// Any other failure of the NATS client.
    pub fn nats(error: impl Into<async_nats::Error>) -> Self {
        Self::Nats(error.into())
    }

    /// Whether NATS stored nothing because the stream has reached its own size limit.
    pub fn is_stream_full(&self) -> bool {
        matches!(self, Self::JetStream { code, description } if *code == ErrorCode::STREAM_STORE_FAILED.0 && description.contains("maximum bytes"))
    }

    /// Whether NATS stored nothing because the account or the server has no space left.
    pub fn is_store_full(&self) -> bool {
        let full = [ErrorCode::ACCOUNT_RESOURCES_EXCEEDED, ErrorCode::INSUFFICIENT_RESOURCES];
        matches!(self, Self::JetStream { code, .. } if full.contains(&ErrorCode(*code)))
    }
}

impl From<InvalidName> for Error {
    fn from(error: InvalidName) -> Self {
        Self::Config(error.to_string())
    }
}
