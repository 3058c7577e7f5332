//! Whether a condition is good or bad news.

use crate::objects::{Polarity, Status};

/// How a condition bears on the one made from it, worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    Issue,
    Unknown,
    Fine,
}

impl Rank {
    pub(super) fn of(status: Status, polarity: Polarity) -> Self {
        match (status, polarity) {
            (Status::Unknown, _) => Self::Unknown,
            (Status::True, Polarity::Positive) | (Status::False, Polarity::Negative) => Self::Fine,
            _ => Self::Issue,
        }
    }

    pub(super) fn status(self, polarity: Polarity) -> Status {
        match (self, polarity) {
            (Self::Unknown, _) => Status::Unknown,
            (Self::Fine, Polarity::Positive) | (Self::Issue, Polarity::Negative) => Status::True,
            _ => Status::False,
        }
    }

    /// `NotReady`, `ReadyUnknown` or `Ready`, for a condition named `Ready`.
    pub(super) fn reason(self, name: &str, polarity: Polarity) -> String {
        match self.status(polarity) {
            Status::True => name.to_owned(),
            Status::False => format!("Not{name}"),
            Status::Unknown => format!("{name}Unknown"),
        }
    }
}
