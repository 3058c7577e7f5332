//! What a bind mount hides from a publisher in a container.
//!
//! A mount follows the directory and not its name. So when the host moves the directory away and puts another in
//! its place, the kubelet reads the new one, and the container goes on seeing the old one.

use std::path::Path;

/// The mount whose top is the published path.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Mount {
    id: String,
    /// Where the mounted directory is now, within its file system.
    root: String,
}

impl Mount {
    /// `None` if `path` is not itself mounted, or the system does not say.
    pub fn at(path: &Path) -> Option<Self> {
        let table = std::fs::read("/proc/self/mountinfo").ok()?;
        Self::find(&String::from_utf8_lossy(&table), path.canonicalize().ok()?.to_str()?)
    }

    fn find(table: &str, path: &str) -> Option<Self> {
        let path = path.replace('\\', "\\134").replace(' ', "\\040");
        // A later mount covers an earlier one.
        table.lines().rev().find_map(|line| match Vec::from_iter(line.split(' '))[..] {
            [id, _, _, root, point, ..] if point == path => Some(Self { id: id.into(), root: root.into() }),
            _ => None,
        })
    }

    /// Whether this is still the mount `first`, but its directory has been moved or deleted.
    pub fn has_left(&self, first: &Self) -> bool {
        self.id == first.id && self.root != first.root
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_has_left_when_its_root_changes_but_not_when_it_is_made_anew() {
        let mount =
            |line: &str| Mount::find(&format!("1 0 8:1 / / rw\n{line} ro - ext4 /dev/a rw\n"), "/my dir");
        let first = mount("7 1 8:1 /etc/manifests /my\\040dir").unwrap();
        for (line, has_left) in [
            ("7 1 8:1 /etc/manifests /my\\040dir", false),
            ("7 1 8:1 /etc/old /my\\040dir", true),
            ("7 1 8:1 /etc/manifests//deleted /my\\040dir", true),
            ("8 1 8:1 /srv/manifests /my\\040dir", false),
        ] {
            assert_eq!(mount(line).unwrap().has_left(&first), has_left, "{line}");
        }
        assert_eq!(mount("7 1 8:1 /etc/manifests /other"), None);
    }
}
