//! The version at which a pass read each object. The worker's writes get their preconditions from it.

use std::collections::HashMap;

use kubebus_protocol::{Target, refusal};

use crate::model::{Halt, Key};

/// A uid and a resourceVersion.
pub(super) type Version = (String, String);

/// `None` stands for an object that was read at two versions, as from a feed and afresh.
#[derive(Default)]
pub(super) struct Versions(HashMap<(String, Key), Option<Version>>);

fn identity(target: &Target) -> (String, Key) {
    (target.kind_name(), Key::new(&target.namespace, &target.name))
}

impl Versions {
    pub fn note(&mut self, target: &Target, version: Version) {
        let noted = self.0.entry(identity(target)).or_insert_with(|| Some(version.clone()));
        noted.take_if(|earlier| *earlier != version);
    }

    /// The worker does not say which read it acts on, so reads that differ are a conflict.
    pub fn of(&self, target: &Target) -> Result<Version, Halt> {
        match self.0.get(&identity(target)) {
            Some(Some(version)) => Ok(version.clone()),
            Some(None) => Err(refusal!(Conflict, "{target} changed between two reads of this pass").into()),
            None => Err(Halt::failed(format_args!(
                "the worker acts on {target}, which it did not read in this pass"
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_cache_cannot_borrow_the_version_of_a_fresh_read() {
        let (pod, mut versions) = (Target::new("v1", "Pod", "shop", "web"), Versions::default());
        let mut read = |version: &str| {
            versions.note(&pod, ("uid".into(), version.into()));
            versions.of(&pod).ok().map(|(_, version)| version)
        };
        assert_eq!(
            ["10", "10", "9", "10"].map(&mut read),
            [Some("10".into()), Some("10".into()), None, None]
        );
    }
}
