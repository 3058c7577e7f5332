//! What the checker has to say.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::{EnumIter, IntoEnumIterator, IntoStaticStr};

/// An Event's message holds about this much.
const MAX_DETAIL: usize = 900;

/// One thing that is wrong with a manifest or a mirror pod, or that cannot be told.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// The node's name; empty if the finding concerns all nodes.
    pub node: String,
    /// The manifest's file name; empty if there is none.
    pub file: String,
    /// The mirror pod as `namespace/name`; empty if there is none.
    pub pod: String,
    /// What was found.
    pub finding: Kind,
    /// The cause or the field paths, for a person to read.
    pub detail: String,
}

impl Finding {
    pub(crate) fn new(node: &str, file: &str, pod: &str, finding: Kind, detail: impl fmt::Display) -> Self {
        let mut detail = detail.to_string();
        if detail.len() > MAX_DETAIL {
            detail.truncate(detail.floor_char_boundary(MAX_DETAIL));
            detail.push_str("...");
        }
        Self { node: node.into(), file: file.into(), pod: pod.into(), finding, detail }
    }

    /// Says that there is no verdict on a node as a whole.
    pub(crate) fn cannot_tell(node: &str, why: impl fmt::Display) -> Self {
        Self::new(node, "", "", Kind::CannotTell, why)
    }
}

/// The kinds of [`Finding`].
#[derive(
    Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize, EnumIter, IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Kind {
    /// A manifest has no mirror pod.
    Missing,
    /// The manifest changed, and the mirror pod was not replaced.
    Stale,
    /// A mirror pod has no manifest.
    Orphaned,
    /// Fields of the mirror pod differ from the manifest.
    Different,
    /// Without a dry run: the mirror pod has fields that were removed from the manifest or added by a webhook.
    Unexplained,
    /// The kubelet cannot load a file.
    Broken,
    /// Two files name the same pod.
    Duplicate,
    /// A manifest has fields that have no effect.
    UnknownField,
    /// A file has more than one YAML document.
    ExtraDocuments,
    /// A manifest sets `metadata.uid`.
    FixedUid,
    /// The mirror pod has labels or annotations that anyone may have added. This is no alarm.
    Note,
    /// A mirror pod is still terminating after its grace period.
    Stuck,
    /// There is no verdict. A kind from a later release reads as this one.
    #[serde(other)]
    CannotTell,
}

impl Kind {
    /// The kinds that can become Events and metrics.
    pub(crate) fn alarms() -> Vec<Self> {
        Self::iter().filter(|kind| *kind != Self::Note).collect()
    }

    /// The kind as it is spelled in JSON.
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// The reason of its Event, which says whether it is about a file or about a mirror pod.
    pub(crate) fn event_reason(self) -> String {
        match self {
            Self::FixedUid => "ManifestFixedUID".into(),
            Self::Broken | Self::Duplicate | Self::UnknownField | Self::ExtraDocuments => {
                format!("Manifest{self:?}")
            }
            _ => format!("MirrorPod{self:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reasons_of_events_are_those_that_users_filter_by() {
        let reasons = Vec::from_iter(Kind::alarms().into_iter().map(Kind::event_reason)).join(" ");
        assert_eq!(
            reasons,
            "MirrorPodMissing MirrorPodStale MirrorPodOrphaned MirrorPodDifferent MirrorPodUnexplained ManifestBroken \
             ManifestDuplicate ManifestUnknownField ManifestExtraDocuments ManifestFixedUID MirrorPodStuck MirrorPodCannotTell"
        );
    }
}
