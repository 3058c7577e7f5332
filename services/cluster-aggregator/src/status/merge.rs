//! Merges one condition across objects.

use super::message::{self, Source};
use super::rank::Rank;
use crate::objects::{Condition, Conditions, Polarity, Status};

/// An object whose condition is merged.
#[derive(Clone, Copy)]
pub(super) struct Reporter<'a> {
    pub kind: &'a str,
    pub name: &'a str,
    pub is_control_plane_machine: bool,
    pub conditions: &'a Conditions,
}

/// Merges the condition `name` of `reporters`. The worst decides. `None` if there are no reporters.
/// `model` is as for [`message::aggregate`].
pub(super) fn merge<'a>(
    name: &str,
    polarity: Polarity,
    reporters: impl IntoIterator<Item = Reporter<'a>>,
    model: &str,
) -> Option<Condition> {
    let silence = Condition::new(Status::Unknown, "", format!("Condition {name} not yet reported"));
    let source = |Reporter { kind, name: object, is_control_plane_machine, conditions }: Reporter<'a>| {
        let Condition { status, message, since, .. } = conditions.get(name).unwrap_or(&silence);
        let rank = Rank::of(*status, polarity);
        Source { kind, name: object, is_control_plane_machine, rank, message, since: *since }
    };
    let sources: Vec<_> = reporters.into_iter().map(source).collect();
    let worst = sources.iter().map(|source| source.rank).min()?;
    Some(Condition::new(
        worst.status(polarity),
        &worst.reason(name, polarity),
        message::aggregate(&sources, model),
    ))
}
