//! Merges one condition across objects.

use jiff::Timestamp;

use super::message;
use crate::objects::{Condition, Conditions, Polarity, Status};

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

/// An object whose condition is merged.
#[derive(Clone, Copy)]
pub(super) struct Reporter<'a> {
    pub kind: &'a str,
    pub name: &'a str,
    pub is_control_plane_machine: bool,
    pub conditions: &'a Conditions,
}

/// What one object says.
pub(super) struct Source<'a> {
    pub kind: &'a str,
    pub name: &'a str,
    pub is_control_plane_machine: bool,
    pub rank: Rank,
    pub message: &'a str,
    pub since: Option<Timestamp>,
}

/// Merges the condition `name` of `reporters`. The worst decides. `None` if there are no reporters.
pub(super) fn merge<'a>(
    name: &str,
    polarity: Polarity,
    reporters: impl IntoIterator<Item = Reporter<'a>>,
) -> Option<Condition> {
    let silence = Condition::new(Status::Unknown, "", format!("Condition {name} not yet reported"));
    let source = |Reporter { kind, name: object, is_control_plane_machine, conditions }: Reporter<'a>| {
        let Condition { status, message, since, .. } = conditions.get(name).unwrap_or(&silence);
        let rank = Rank::of(*status, polarity);
        Source { kind, name: object, is_control_plane_machine, rank, message, since: *since }
    };
    let sources: Vec<_> = reporters.into_iter().map(source).collect();
    let worst = sources.iter().map(|source| source.rank).min()?;
    Some(Condition::new(worst.status(polarity), &worst.reason(name, polarity), message::aggregate(&sources)))
}
