//! Where a mirror pod agrees neither with its manifest nor with what the server would make of that today.

use std::collections::{BTreeSet, HashMap, VecDeque};

use derive_more::Display;
use kubebus_runtime::protocol::FieldPath;
use serde_json::Value;

use crate::manifest::{entries, items};
use crate::path::Path;

/// Maps whose entries are reported one by one, even where one side lacks the whole map.
const OPEN: [&str; 3] = ["limits", "nodeSelector", "requests"];

#[derive(Clone, Copy, Debug, Display, PartialEq)]
pub(crate) enum How {
    #[display("changed")]
    Changed,
    #[display("in another order")]
    Reordered,
    #[display("only in the manifest")]
    OnlyInManifest,
    #[display("only in the mirror")]
    OnlyInMirror,
}

/// Values are left out: they may be private, and findings become Events.
#[derive(Clone, Debug, Display, PartialEq)]
#[display("{path} ({how})")]
pub(crate) struct Difference {
    /// Items are numbered as in the mirror pod, unless it lacks them.
    pub path: FieldPath,
    pub how: How,
    /// Whether it is a `command` or `args`, or an item of one.
    pub is_command: bool,
}

impl Difference {
    fn at(path: &Path<'_>, how: How) -> Self {
        let is_command = matches!(path.last_field(), "command" | "args");
        Self { path: path.to_string().into(), how, is_command }
    }
}

/// Compares pods in their comparable form. Without a dry run, pass the manifest as `admitted`.
pub(super) fn diff(manifest: &Value, admitted: &Value, mirror: &Value) -> Vec<Difference> {
    let mut found = Vec::new();
    walk([manifest, admitted, mirror], &Path::Root, &mut found);
    found
}

/// Null stands for absent: a comparable pod holds no nulls.
fn walk([manifest, admitted, mirror]: [&Value; 3], path: &Path<'_>, found: &mut Vec<Difference>) {
    if mirror == manifest || mirror == admitted {
        return;
    }
    let open = matches!(path, Path::Field(_, name) if OPEN.contains(name));
    let expected = if manifest.is_null() { admitted } else { manifest };
    let how = match (expected, mirror) {
        (Value::Array(_), Value::Array(_)) => {
            return list([manifest, admitted, mirror].map(items), path, found);
        }
        _ if open || (expected.is_object() && mirror.is_object()) => {
            let keys: BTreeSet<_> = entries(manifest).chain(entries(mirror)).map(|(key, _)| key).collect();
            for key in keys {
                walk([&manifest[key], &admitted[key], &mirror[key]], &path.field(key), found);
            }
            return;
        }
        _ if manifest.is_null() => How::OnlyInMirror,
        (_, Value::Null) => How::OnlyInManifest,
        _ => How::Changed,
    };
    found.push(Difference::at(path, how));
}

fn list([manifest, admitted, mirror]: [&[Value]; 3], path: &Path<'_>, found: &mut Vec<Difference>) {
    let in_manifest = pair(mirror, manifest);
    let in_admitted = pair(mirror, admitted);
    for (at, item) in mirror.iter().enumerate() {
        let wanted = in_manifest[at].map_or(&Value::Null, |at| &manifest[at]);
        walk([wanted, in_admitted[at].map_or(wanted, |at| &admitted[at]), item], &path.item(at), found);
    }
    let mirrored: BTreeSet<_> = in_manifest.iter().flatten().collect();
    for (at, kept) in pair(manifest, admitted).into_iter().enumerate() {
        if !mirrored.contains(&at) && kept.is_some() {
            found.push(Difference::at(&path.item(at), How::OnlyInManifest));
        }
    }
    if !in_manifest.iter().flatten().is_sorted() && !in_admitted.iter().flatten().is_sorted() {
        found.push(Difference::at(path, How::Reordered));
    }
}

/// For each item of `ours`, the position of its counterpart in `theirs`: an equal item, else one with the
/// same name, else one left over at the same position. So one inserted item does not shift all the rest.
fn pair(ours: &[Value], theirs: &[Value]) -> Vec<Option<usize>> {
    let identities: [fn(usize, &Value) -> Option<String>; 3] = [
        |_, item| Some(item.to_string()),
        |_, item| item.get("name").map(Value::to_string),
        |at, item| item.get("name").is_none().then(|| at.to_string()),
    ];
    let mut pairs = vec![None; ours.len()];
    let mut taken = vec![false; theirs.len()];
    for identity in identities {
        let mut free: HashMap<String, VecDeque<usize>> = HashMap::new();
        for (at, item) in theirs.iter().enumerate().filter(|(at, _)| !taken[*at]) {
            if let Some(identity) = identity(at, item) {
                free.entry(identity).or_default().push_back(at);
            }
        }
        for (at, slot) in pairs.iter_mut().enumerate().filter(|(_, slot)| slot.is_none()) {
            *slot = identity(at, &ours[at]).and_then(|identity| free.get_mut(&identity)?.pop_front());
            if let Some(other) = *slot {
                taken[other] = true;
            }
        }
    }
    pairs
}
