//! Whether a mirror pod matches a manifest. The kubelet's hash plays no part.

mod admission;
mod diff;
#[cfg(test)]
mod tests;

use kubebus_runtime::protocol::FieldPath;
use serde_json::Value;

pub(crate) use self::diff::{Difference, How};
use crate::manifest::{Error, Manifest, comparable};

/// How a mirror pod departs from a manifest.
#[derive(Debug, Default)]
pub(crate) struct Comparison {
    pub different: Vec<Difference>,
    /// Fields that only the mirror has, where no dry run says whether admission adds them.
    pub unexplained: Vec<Difference>,
    /// Labels and annotations that only the mirror has.
    pub notes: Vec<Difference>,
    /// Every difference, even those that admission explains. They show later whether the manifest was edited.
    pub literal: Vec<Difference>,
    /// Fields that the mirror has although our schema lacks them: the cluster is newer.
    pub newer_fields: Vec<String>,
}

impl Comparison {
    /// `admitted` is the server's answer to a dry run of the manifest.
    pub fn of(manifest: &Manifest, admitted: Option<&Value>, mirror: &Value) -> Result<Self, Error> {
        let (wanted, _) = comparable(&manifest.pod)?;
        let (mut mirror, newer_fields) = comparable(mirror)?;
        let mut comparison =
            Self { literal: diff::diff(&wanted, &wanted, &mirror), newer_fields, ..Self::default() };
        admission::undo(&mut mirror, &wanted);
        let mut admitted = admitted.map(comparable).transpose()?.map(|(pod, _)| pod);
        if let Some(admitted) = &mut admitted {
            admission::undo(admitted, &wanted);
        }
        let metadata = FieldPath::default().field("metadata");
        for difference in diff::diff(&wanted, admitted.as_ref().unwrap_or(&wanted), &mirror) {
            let list = match difference.how {
                How::OnlyInMirror if difference.path.is_within(&metadata) => &mut comparison.notes,
                How::OnlyInMirror if admitted.is_none() && !difference.is_command => {
                    &mut comparison.unexplained
                }
                _ => &mut comparison.different,
            };
            list.push(difference);
        }
        Ok(comparison)
    }

    /// Orders comparisons: the smallest is the closest match.
    pub fn distance(&self) -> [usize; 3] {
        [self.different.len(), self.unexplained.len(), self.notes.len()]
    }
}
