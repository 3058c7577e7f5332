//! Judging a mirror pod that somebody else made. Nothing here changes a pod.

use super::{Call, Pass, Purpose, Seen, files::Candidate, listed, memory::Baseline};
use crate::{
    compare::{Comparison, Difference},
    finding::Kind,
    mirror,
};

/// A comparison, and why it is no verdict if it is not.
struct Judged<'a> {
    candidate: Candidate<'a>,
    comparison: Comparison,
    doubt: Option<String>,
}

impl Pass<'_> {
    /// Gives the files that the mirror pod matches, if that can be told.
    pub(super) fn audit<'c>(
        &mut self,
        key: &str,
        candidates: &[Candidate<'c>],
        seen: Option<Seen<'_>>,
    ) -> Option<Vec<&'c str>> {
        let Some(seen) = seen else {
            self.missing(key, candidates);
            return None;
        };
        // Kubelets need not agree on which duplicate wins, so the mirror is held against the closest.
        let judged: Vec<_> =
            candidates.iter().filter_map(|candidate| self.judge(key, *candidate, seen)).collect();
        let closest = judged.iter().rev().min_by_key(|judged| judged.comparison.distance())?;
        let (file, comparison) = (&closest.candidate.file.name, &closest.comparison);
        let cause = if closest.candidate.manifest.fixed_uid {
            "; the cause may be the fixed metadata.uid"
        } else {
            ""
        };

        let behind = self.behind(key, seen, closest);
        if !behind.is_empty() {
            let detail = format!(
                "the manifest changed and the mirror pod was not replaced: {}{cause}",
                listed(&behind)
            );
            self.report(Kind::Stale, file, key, detail);
        }
        if let Some(doubt) = &closest.doubt {
            self.report(Kind::CannotTell, file, key, doubt);
            return None;
        }
        if !comparison.different.is_empty() {
            self.report(
                Kind::Different,
                file,
                key,
                format!("differs at {}{cause}", listed(&comparison.different)),
            );
        }
        for (kind, differences, meaning) in [
            (Kind::Unexplained, &comparison.unexplained, "removed from the manifest, or added by a webhook"),
            (Kind::Note, &comparison.notes, "removed from the manifest, or added by anyone"),
        ] {
            let open: Vec<_> =
                differences.iter().filter(|one| !behind.iter().any(|known| known.covers(one))).collect();
            if !open.is_empty() {
                self.report(kind, file, key, format!("{meaning}: {}", listed(open)));
            }
        }
        let matching = |other: &&Judged<'_>| {
            comparison.different.is_empty() && other.comparison.distance() == comparison.distance()
        };
        Some(judged.iter().filter(matching).map(|judged| judged.candidate.file.name.as_str()).collect())
    }

    fn missing(&mut self, key: &str, candidates: &[Candidate<'_>]) {
        for candidate in candidates {
            self.report_unknown_fields(key, *candidate, &[], &[]);
        }
        let Some(&Candidate { file, manifest, .. }) = candidates.last() else { return };
        let view = self.view;
        let reason = if let Some(reason) = mirror::impossible(manifest) {
            reason.into()
        } else if !self.settings.dry_run {
            "without a dry run the reason is not known".into()
        } else {
            let call = Call { pod: key.into(), hash: manifest.hash.clone(), purpose: Purpose::Explain };
            let pod = || mirror::build(manifest, file.seen, view.node, view.node_uid);
            match self.answer(call, "the mirror pod is missing", pod) {
                None => "the API server has not said why yet".into(),
                Some(Err(refusal)) => format!("a dry run of it failed: {refusal}"),
                Some(Ok(_)) if view.node_uid.is_none() => "the Node does not exist".into(),
                Some(Ok(_)) => "the API server would accept it, so the kubelet is down, behind, or does not admit the pod".into(),
            }
        };
        self.report(Kind::Missing, &file.name, key, format!("there is no mirror pod: {reason}"));
    }

    fn judge<'c>(&mut self, key: &str, candidate: Candidate<'c>, seen: Seen<'_>) -> Option<Judged<'c>> {
        let (Candidate { file, manifest, .. }, view) = (candidate, self.view);
        let (mut admitted, mut doubt) = (None, None);
        if self.settings.dry_run {
            let call = Call {
                pod: key.into(),
                hash: manifest.hash.clone(),
                purpose: Purpose::Compare(seen.uid.into()),
            };
            let answer = self.answer(call, "to compare with the mirror pod", || {
                let mut pod = mirror::build(manifest, file.seen, view.node, view.node_uid);
                mirror::rename_for_dry_run(&mut pod);
                pod
            });
            match answer {
                None => doubt = Some("the dry run has no answer yet".into()),
                Some(Err(refusal)) => doubt = Some(format!("the dry run failed: {refusal}")),
                Some(Ok(answer)) => admitted = Some(answer),
            }
        }
        match Comparison::of(
            manifest,
            admitted.as_ref().map(|admitted| &admitted.pod),
            &seen.mirror.content(),
        ) {
            Ok(comparison) => {
                let warnings = admitted.as_ref().map_or(&[][..], |admitted| &admitted.warnings);
                self.report_unknown_fields(key, candidate, &comparison.newer_fields, warnings);
                Some(Judged { candidate, comparison, doubt })
            }
            Err(error) => {
                self.report(Kind::CannotTell, &file.name, key, format!("cannot compare: {error}"));
                None
            }
        }
    }

    /// Where the manifest has moved away from a mirror pod whose hash has not changed.
    ///
    /// A change of the manifest's hash alone would not do. The kubelet may see an edit before the publisher
    /// does, and then the manifest changes last, towards the mirror pod.
    fn behind(&mut self, key: &str, seen: Seen<'_>, judged: &Judged<'_>) -> Vec<Difference> {
        let (manifest_hash, departures) = (&judged.candidate.manifest.hash, &judged.comparison.literal);
        if let Some(before) = self.memory.baselines.get(key)
            && before.mirror_hash == seen.mirror.hash
            && before.manifest_hash != *manifest_hash
        {
            let is_new = |now: &&Difference| !before.departures.iter().any(|old| old.covers(now));
            let new: Vec<_> = departures.iter().filter(is_new).cloned().collect();
            if !new.is_empty() {
                return new;
            }
        }
        let baseline = Baseline {
            mirror_hash: seen.mirror.hash.clone(),
            manifest_hash: manifest_hash.clone(),
            departures: departures.clone(),
        };
        self.memory.baselines.insert(key.into(), baseline);
        Vec::new()
    }
}
