//! How a call fails, and whose word that is: the API server's, or that of a proxy in front of it.

use std::time::Duration;

use serde::Deserialize;

/// The API server's account of a refusal. Unlike kube's type of this name, it includes the headers.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Status {
    /// The HTTP status.
    pub code: u16,
    /// Such as `AlreadyExists`.
    pub reason: String,
    /// The cause.
    pub message: String,
    kind: String,
    details: Details,
    /// The value of `Retry-After`.
    #[serde(skip)]
    pub retry_after: Option<Duration>,
    /// The text of its `Warning` headers.
    #[serde(skip)]
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Details {
    name: String,
    causes: Vec<Cause>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Cause {
    reason: String,
}

impl Status {
    /// Whether it is about an object. A 404 that is not may be about the kind, or may come from a proxy.
    pub fn names_an_object(&self) -> bool {
        !self.details.name.is_empty()
    }

    /// Whether an apply met a field that another manager owns.
    pub fn is_field_conflict(&self) -> bool {
        self.details.causes.iter().any(|cause| cause.reason == "FieldManagerConflict")
    }
}

/// A call that did not succeed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// The server answered with an error.
    #[error("the API server answered {}: {}", .0.code, .0.message)]
    Refused(Box<Status>),
    /// No complete, readable answer came.
    #[error("{0}")]
    Unreachable(String),
    /// The deadline passed.
    #[error("the API server did not answer in time")]
    Timeout,
}

impl Failure {
    /// The failure that an answer with this HTTP status and body stands for.
    pub(crate) fn of(code: u16, body: &[u8], retry_after: Option<Duration>, warnings: Vec<String>) -> Self {
        let status = serde_json::from_slice::<Status>(body).ok().filter(|status| status.kind == "Status");
        let text = || String::from_utf8_lossy(body).trim().chars().take(300).collect::<String>();
        match (status, code) {
            (Some(status), _) => Self::Refused(Box::new(Status { code, retry_after, warnings, ..status })),
            // The API server too gives these in plain text. None of them is taken as a verdict on an object.
            (None, 404 | 413 | 429 | 500..) => Self::Refused(Box::new(Status {
                code,
                retry_after,
                warnings,
                message: text(),
                ..Status::default()
            })),
            (None, _) => {
                Self::Unreachable(format!("something in front of the API server answered {code}: {}", text()))
            }
        }
    }

    /// Whether the API server itself says that the object does not exist.
    pub fn is_no_such_object(&self) -> bool {
        matches!(self, Self::Refused(status) if status.code == 404 && status.names_an_object())
    }

    /// The HTTP status, or 0 if there was no answer.
    pub fn code(&self) -> u16 {
        if let Self::Refused(status) = self { status.code } else { 0 }
    }

    /// An answer that cannot be read.
    pub fn garbled(error: impl std::fmt::Display) -> Self {
        Self::Unreachable(format!("cannot read the API server's answer: {error}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_api_server_can_refuse_a_request_for_good() {
        let code = |code, body: &str| Failure::of(code, body.as_bytes(), None, Vec::new()).code();
        assert_eq!(code(403, r#"{"kind": "Status", "message": "RBAC"}"#), 403);
        for body in ["<html>", "", r#"{"message": "blocked"}"#] {
            assert_eq!([400, 403, 409, 422].map(|status| code(status, body)), [0; 4], "{body}");
            assert_eq!([404, 413, 429, 503].map(|status| code(status, body)), [404, 413, 429, 503], "{body}");
        }
    }

    #[test]
    fn only_the_api_server_can_say_that_an_object_is_absent() {
        let absent = |body: &str| Failure::of(404, body.as_bytes(), None, Vec::new()).is_no_such_object();
        assert!(absent(r#"{"kind": "Status", "details": {"name": "a"}}"#));
        for body in ["404 page not found", r#"{"kind": "Status"}"#, r#"{"details": {"name": "a"}}"#] {
            assert!(!absent(body), "{body}");
        }
    }
}
