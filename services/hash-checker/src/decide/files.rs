//! From the published directories of a node to the pods that it should have, and findings about files.

use std::collections::{BTreeMap, BTreeSet};

use super::{Pass, listed};
use crate::{
    finding::Kind,
    manifest::Manifest,
    mirror,
    published::{File, Problem, Scope, catalog::State, directory::MAX_POD},
};

/// A file that holds a pod.
#[derive(Clone, Copy)]
pub(super) struct Candidate<'a> {
    pub scope: &'a Scope,
    pub file: &'a File,
    pub manifest: &'a Manifest,
}

#[derive(Default)]
pub(super) struct Desired<'a> {
    /// By the mirror pod's key. The last candidate wins.
    pub pods: BTreeMap<String, Vec<Candidate<'a>>>,
    /// Pods whose manifests exist but were not published.
    pub oversized: BTreeSet<String>,
    /// The scopes of which every file was read.
    pub complete: Vec<&'a Scope>,
}

impl<'a> Pass<'a> {
    pub(super) fn read_files(&mut self) -> Desired<'a> {
        let mut desired = Desired::default();
        for (scope, state) in &self.view.covering {
            match &**state {
                State::Current(files) => {
                    files.iter().for_each(|file| self.read_file(scope, file, &mut desired));
                    if !files.iter().any(|file| matches!(file.problem, Some(Problem::Unreadable(_)))) {
                        desired.complete.push(scope);
                    }
                }
                State::Awaited => {
                    self.decision.provisional = true;
                    let detail = format!("the publisher for {scope} has not been heard yet");
                    self.report(Kind::CannotTell, "", "", detail);
                }
                State::Unknown(cause) => self.report(Kind::CannotTell, "", "", cause),
            }
        }
        desired
    }

    fn read_file(&mut self, scope: &'a Scope, file: &'a File, desired: &mut Desired<'a>) {
        let key =
            file.manifest.as_ref().map(|manifest| mirror::key(manifest, self.view.node)).unwrap_or_default();
        match &file.problem {
            None => {}
            Some(Problem::Broken(cause)) => self.report(Kind::Broken, &file.name, "", cause),
            Some(Problem::Unreadable(cause)) => {
                let detail = format!("the publisher cannot read the file: {cause}");
                self.report(Kind::CannotTell, &file.name, "", detail);
            }
            Some(Problem::Oversized(id)) => {
                let key = format!("{id}-{}", self.view.node);
                let detail = format!("the pod is too large to publish: it is over {} KiB", MAX_POD >> 10);
                self.report(Kind::Broken, &file.name, &key, detail);
                desired.oversized.insert(key);
            }
        }
        let Some(manifest) = &file.manifest else { return };
        if manifest.extra_documents {
            self.report(Kind::ExtraDocuments, &file.name, &key, "the kubelet reads only the first document");
        }
        if manifest.fixed_uid {
            let detail = "metadata.uid is set, so a kubelet does not replace the mirror pod after an edit";
            self.report(Kind::FixedUid, &file.name, &key, detail);
        }
        desired.pods.entry(key).or_default().push(Candidate { scope, file, manifest });
    }

    /// `known` are fields that the cluster has although our schema lacks them; `warnings` are the server's.
    pub(super) fn report_unknown_fields(
        &mut self,
        key: &str,
        of: Candidate<'_>,
        known: &[String],
        warnings: &[String],
    ) {
        let ours = of.manifest.unknown_fields.iter().filter(|path| !known.contains(path)).map(String::as_str);
        let servers = warnings.iter().filter_map(|warning| warning.strip_prefix("unknown field "));
        let paths: BTreeSet<_> = ours.chain(servers.map(|path| path.trim_matches('"'))).collect();
        if !paths.is_empty() {
            let detail = format!("unknown, and so without effect: {}", listed(paths));
            self.report(Kind::UnknownField, &of.file.name, key, detail);
        }
    }

    /// `matching` are the files that an audited mirror pod matches.
    pub(super) fn report_duplicates(
        &mut self,
        key: &str,
        candidates: &[Candidate<'_>],
        matching: Option<Vec<&str>>,
    ) {
        let Some((winner, losers)) = candidates.split_last() else { return };
        let matches = match matching {
            None => String::new(),
            Some(files) if files.is_empty() => "; the mirror pod matches none of them".into(),
            Some(files) => format!("; the mirror pod matches {}", listed(files)),
        };
        for loser in losers {
            let place =
                if loser.scope == winner.scope { String::new() } else { format!(" of {}", winner.scope) };
            let detail = format!(
                "{} is shadowed by {}{place}, which names the same pod{matches}",
                loser.file.name, winner.file.name
            );
            self.report(Kind::Duplicate, &loser.file.name, key, detail);
        }
    }
}
