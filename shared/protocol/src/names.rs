//! Names of clusters and workers, and the escaping of Kubernetes names into subject tokens.

use std::{fmt::Write, str::FromStr};

use derive_more::Display;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The label, with the value `true`, that marks a simulated node. Unlike an annotation, the scheduler can see it.
pub const SIMULATED_LABEL: &str = "kubebus.io/simulated";

/// The longest token. Two of them and a reply subject fit NATS's control line of 4,096 bytes.
const MAX_TOKEN: usize = 768;

/// The name of a cluster, a worker or a service: a DNS label, so it is safe in subjects, stream names
/// and ServiceAccount names as it stands.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

/// Text that is not a [`Name`].
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a valid name: use 1 to 63 lower-case letters, digits and inner hyphens")]
pub struct InvalidName(String);

impl Name {
    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Name {
    type Error = InvalidName;

    fn try_from(text: String) -> Result<Self, InvalidName> {
        if is_label(&text) { Ok(Self(text)) } else { Err(InvalidName(text)) }
    }
}

impl FromStr for Name {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        text.to_owned().try_into()
    }
}

/// Whether `text` is a DNS label, as namespaces and API versions are.
pub fn is_label(text: &str) -> bool {
    text.len() <= 63 && !text.contains('.') && is_object_name(text)
}

/// Whether `text` is DNS labels joined by dots, as API groups are.
pub fn is_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_label)
}

/// Whether `text` can be the name of a pod, a node or a Lease. Unlike in a DNS name, a part between two dots
/// may have any length.
pub fn is_object_name(text: &str) -> bool {
    let edge = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let part = |part: &str| {
        part.starts_with(edge) && part.ends_with(edge) && part.chars().all(|c| edge(c) || c == '-')
    };
    text.len() <= 253 && text.split('.').all(part)
}

/// Whether `text` can be the value of a Kubernetes label. It may be empty.
pub fn is_label_value(text: &str) -> bool {
    let inner = |c: char| "-_.".contains(c);
    text.len() <= 63
        && text.trim_matches(inner) == text
        && text.chars().all(|c| c.is_ascii_alphanumeric() || inner(c))
}

/// Escapes any name into one subject token, which is also a valid KV key.
///
/// Letters, digits and `-` stay, `.` becomes `_`, any other byte becomes `=` and two upper-case hex
/// digits, and the empty name becomes `=`.
pub fn escape(name: &str) -> String {
    if name.is_empty() {
        return "=".into();
    }
    let mut token = String::with_capacity(name.len());
    for byte in name.bytes() {
        match byte {
            b'.' => token.push('_'),
            b'-' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => token.push(char::from(byte)),
            _ => _ = write!(token, "={byte:02X}"),
        }
    }
    token
}

/// Reverses [`escape`]. Gives `None` for a hashed token and for text that `escape` never produces.
pub fn unescape(token: &str) -> Option<String> {
    if token == "=" {
        return Some(String::new());
    }
    let mut name = Vec::with_capacity(token.len());
    let mut bytes = token.bytes();
    while let Some(byte) = bytes.next() {
        name.push(match byte {
            b'_' => b'.',
            b'=' => u8::from_str_radix(str::from_utf8(&[bytes.next()?, bytes.next()?]).ok()?, 16).ok()?,
            _ => byte,
        });
    }
    String::from_utf8(name).ok().filter(|name| escape(name) == token)
}

/// The subject token of a name: [`escape`]d, or `==` and its SHA-256 where that would be too long.
pub fn token(name: &str) -> String {
    let escaped = escape(name);
    if escaped.len() <= MAX_TOKEN { escaped } else { format!("=={}", sha256_hex(name.as_bytes())) }
}

/// The SHA-256 of `bytes` in lower-case hex.
pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn tokens_are_pinned() {
        let pinned = [
            ("web-0", "web-0"),
            ("a.b_c", "a_b=5Fc"),
            ("system:node", "system=3Anode"),
            ("a *>", "a=20=2A=3E"),
            ("é", "=C3=A9"),
            ("", "="),
        ];
        for (name, expected) in pinned {
            assert_eq!(token(name), expected);
        }
        assert_eq!(token(&":".repeat(253)).len(), 759);
        assert_eq!(token(&"a".repeat(5000)).len(), 66);
        assert_eq!(unescape(&token(&"a".repeat(5000))), None);
    }

    #[test]
    fn names_are_dns_labels() {
        assert!("lease-renewer".parse::<Name>().is_ok());
        for bad in ["", "A", "a.b", "a_b", "-a", "a-", "*", &"a".repeat(64)] {
            assert!(bad.parse::<Name>().is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn escaping_is_reversible_and_gives_one_safe_token(name in any::<String>()) {
            let escaped = escape(&name);
            prop_assert!(escaped.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_=".contains(&b)));
            prop_assert_eq!(unescape(&escaped), Some(name));
        }

        #[test]
        fn a_name_has_only_one_token(token in "[a=_.2Ee5F+]{0,6}") {
            if let Some(name) = unescape(&token) {
                prop_assert_eq!(escape(&name), token);
            }
        }
    }
}
