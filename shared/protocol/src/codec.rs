//! MessagePack with named fields, and the check of a sender's protocol version.

use serde::{Serialize, de::DeserializeOwned};

/// How deeply a message may nest. The watcher withholds objects deeper than 128 levels, so every
/// published object fits, inside an envelope too.
pub const MAX_DEPTH: usize = 140;

/// A message that cannot be written or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The value has no MessagePack form.
    #[error("cannot encode the message: {0}")]
    Encode(#[from] rmp_serde::encode::Error),
    /// The bytes are not the expected message.
    #[error("malformed message: {0}")]
    Decode(#[from] rmp_serde::decode::Error),
    /// The protocol header is missing or is not a version.
    #[error("the message lacks a valid {} header", crate::header::PROTOCOL)]
    NoVersion,
    /// The sender speaks another major version.
    #[error("the message uses protocol version {0} and this program speaks {v}: upgrade it", v = crate::VERSION)]
    Version(u32),
}

/// Encodes a message.
pub fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>, Error> {
    Ok(rmp_serde::to_vec_named(value)?)
}

/// Decodes a message, refusing one that nests deeper than [`MAX_DEPTH`].
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    let mut reader = rmp_serde::Deserializer::from_read_ref(bytes);
    reader.set_max_depth(MAX_DEPTH);
    Ok(T::deserialize(&mut reader)?)
}

/// Checks the value of a protocol header. A minor version (`1.3`) is accepted and ignored.
pub fn check_version(header: Option<&str>) -> Result<(), Error> {
    match header.and_then(|text| text.split('.').next()?.parse().ok()) {
        Some(crate::VERSION) => Ok(()),
        Some(0) | None => Err(Error::NoVersion),
        Some(other) => Err(Error::Version(other)),
    }
}

#[cfg(test)]
mod tests {
    use serde::de::IgnoredAny;
    use serde_json::Value;

    use super::*;

    #[test]
    fn deep_nesting_is_refused_without_overflowing_the_stack() {
        let mut bytes = vec![0x91; 100_000];
        bytes.push(0);
        assert!(decode::<Value>(&bytes).is_err());
        assert!(decode::<IgnoredAny>(&bytes).is_err());
        assert!(decode::<Value>(&bytes[100_000 - 130..]).is_ok());
    }

    #[test]
    fn only_this_major_version_is_accepted() {
        assert!(check_version(Some("1")).is_ok());
        assert!(check_version(Some("1.7")).is_ok());
        assert!(matches!(check_version(Some("2")), Err(Error::Version(2))));
        assert!(matches!(check_version(Some("x")), Err(Error::NoVersion)));
        assert!(matches!(check_version(None), Err(Error::NoVersion)));
    }
}
