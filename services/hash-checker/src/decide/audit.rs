//! Judging a mirror pod that somebody else made. Nothing here changes a pod.

use std::time::Duration;

use super::{CachedMirror, Call, Pass, Purpose, files::Candidate, listed, memory::Baseline};
use crate::{
    compare::{Comparison, Difference},
    finding::Kind,
    mirror,
};

const ENDED: &str = "the pod runs once and has probably ended, and a kubelet then leaves its mirror pod alone; edit the manifest to run it again";

/// A mirror pod compared with one file.
struct Judged<'a> {
    candidate: Candidate<'a>,
    comparison: Comparison,
    /// Why the comparison cannot be trusted, if it cannot.
    doubt: Option<String>,
}

impl Pass<'_> {
    /// Gives the files that the mirror pod matches, if that can be told.
    pub(super) fn audit<'c>(
        &mut self,
        key: &str,
        candidates: &[Candidate<'c>],
        cached: Option<CachedMirror<'_>>,
    ) -> Option<Vec<&'c str>> {
        let Some(cached) = cached else {
            self.missing(key, candidates);
            return None;
        };
        self.stuck(key, *candidates.last()?, cached);
        // Kubelets need not agree on which duplicate wins, so the mirror is compared with the closest.
        let judged: Vec<_> =
            candidates.iter().filter_map(|candidate| self.judge(key, *candidate, cached)).collect();
        let closest = judged.iter().rev().min_by_key(|judged| judged.comparison.distance())?;
        let file = &closest.candidate.file.name;
        let comparison = &closest.comparison;
        let cause = if closest.candidate.manifest.fixed_uid {
            "; the cause may be the fixed metadata.uid"
        } else {
            ""
        };

        let behind = self.behind(key, cached, closest);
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
            let detail = format!("differs at {}{cause}", listed(&comparison.different));
            self.report(Kind::Different, file, key, detail);
        }
        for (kind, differences, meaning) in [
            (Kind::Unexplained, &comparison.unexplained, "removed from the manifest, or added by a webhook"),
            (Kind::Note, &comparison.notes, "removed from the manifest, or added by anyone"),
        ] {
            let open: Vec<_> = differences
                .iter()
                .filter(|one| !behind.iter().any(|known| one.path.is_within(&known.path)))
                .collect();
            if !open.is_empty() {
                self.report(kind, file, key, format!("{meaning}: {}", listed(open)));
            }
        }
        let matching = |other: &&Judged<'_>| {
            comparison.different.is_empty() && other.comparison.distance() == comparison.distance()
        };
        Some(judged.iter().filter(matching).map(|judged| judged.candidate.file.name.as_str()).collect())
    }

    /// A kubelet removes a mirror pod that someone deletes, and makes a new one.
    fn stuck(&mut self, key: &str, candidate: Candidate<'_>, cached: CachedMirror<'_>) {
        let Some(deadline) = cached.mirror.deadline else { return };
        let left = self.view.time.duration_until(deadline);
        if left.is_positive() {
            return self.again_at(self.now + left.unsigned_abs().min(Duration::from_secs(3600)));
        }
        let cause = if cached.mirror.has_finalizers {
            "a finalizer holds it, and no new one can be made until that is removed"
        } else if mirror::runs_once(candidate.manifest) {
            ENDED
        } else {
            "its kubelet may be down"
        };
        self.report(
            Kind::Stuck,
            &candidate.file.name,
            key,
            format!("the mirror pod should have gone at {deadline}: {cause}"),
        );
    }

    fn missing(&mut self, key: &str, candidates: &[Candidate<'_>]) {
        for candidate in candidates {
            self.report_unknown_fields(key, *candidate, &[], &[]);
        }
        let Some(&Candidate { file, manifest, .. }) = candidates.last() else { return };
        let view = self.view;
        let reason = if let Some(reason) = mirror::impossible(manifest) {
            reason.into()
        } else if !self.settings.dry_run && mirror::runs_once(manifest) {
            ENDED.into()
        } else if !self.settings.dry_run {
            "without a dry run the reason is not known".into()
        } else {
            let call = Call { pod: key.into(), hash: manifest.hash.clone(), purpose: Purpose::Explain };
            let pod = || mirror::build(manifest, file.seen, view.node, view.node_uid);
            match self.answer(call, "the mirror pod is missing", pod) {
                None => "the API server has not said why yet".into(),
                Some(Err(refusal)) => format!("a dry run of it failed: {refusal}"),
                Some(Ok(_)) if view.node_uid.is_none() => "the Node does not exist".into(),
                Some(Ok(_)) if mirror::runs_once(manifest) => ENDED.into(),
                Some(Ok(_)) => "the API server would accept it, so the kubelet is down, behind, or does not admit the pod".into(),
            }
        };
        self.report(Kind::Missing, &file.name, key, format!("there is no mirror pod: {reason}"));
    }

    fn judge<'c>(
        &mut self,
        key: &str,
        candidate: Candidate<'c>,
        cached: CachedMirror<'_>,
    ) -> Option<Judged<'c>> {
        let Candidate { file, manifest, .. } = candidate;
        let view = self.view;
        let mut admitted = None;
        let mut doubt = None;
        if self.settings.dry_run {
            let purpose = Purpose::Compare(cached.uid.into());
            let call = Call { pod: key.into(), hash: manifest.hash.clone(), purpose };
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
        let admitted_pod = admitted.as_ref().map(|admitted| &admitted.pod);
        match Comparison::of(manifest, admitted_pod, &cached.mirror.content()) {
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

    /// The differences that an edit of the manifest has added since the mirror pod was last replaced.
    ///
    /// A new manifest hash alone does not make the mirror pod stale. If the kubelet sees an edit before the
    /// publisher does, the mirror pod changes first, and the new manifest then removes differences.
    fn behind(&mut self, key: &str, cached: CachedMirror<'_>, judged: &Judged<'_>) -> Vec<Difference> {
        let manifest_hash = &judged.candidate.manifest.hash;
        let departures = &judged.comparison.literal;
        if let Some(before) = self.memory.baselines.get(key)
            && before.mirror_hash == cached.mirror.hash
            && before.manifest_hash != *manifest_hash
        {
            let is_new =
                |now: &&Difference| !before.departures.iter().any(|old| now.path.is_within(&old.path));
            let new: Vec<_> = departures.iter().filter(is_new).cloned().collect();
            if !new.is_empty() {
                return new;
            }
        }
        let baseline = Baseline {
            mirror_hash: cached.mirror.hash.clone(),
            manifest_hash: manifest_hash.clone(),
            departures: departures.clone(),
        };
        self.memory.baselines.insert(key.into(), baseline);
        Vec::new()
    }
}
