//! Playing the kubelet on a simulated node. Only hashes are compared: specs would differ for ever once
//! admission adds something.

use super::{
    Action, CachedMirror, Call, Pass, Purpose,
    files::{Candidate, Desired},
};
use crate::{annotation, finding::Kind, mirror, published::Scope};

impl Pass<'_> {
    /// Creates, replaces or rescopes one mirror pod. If there is one already, we made it.
    pub(super) fn manage(
        &mut self,
        key: &str,
        candidates: &[Candidate<'_>],
        cached: Option<CachedMirror<'_>>,
        desired: &Desired<'_>,
    ) {
        for candidate in candidates {
            self.report_unknown_fields(key, *candidate, &[], &[]);
        }
        let Some(&wanted) = candidates.last().filter(|_| !desired.oversized.contains(key)) else { return };
        let Some(cached) = cached else { return self.create(key, wanted) };
        let file = &wanted.file.name;
        let scope = wanted.scope.to_string();
        let in_scope = cached.mirror.scope.as_ref() == Some(&scope);
        if cached.mirror.deletion_grace.is_some() {
            self.delete(key, cached, Kind::Stale, file, "it is being deleted");
        } else if cached.mirror.hash != wanted.manifest.hash {
            if in_scope || self.may_delete(key, cached, desired) {
                self.delete(key, cached, Kind::Stale, file, &format!("{file} changed"));
            }
        } else if !in_scope {
            self.decision.actions.push(Action::Rescope { pod: key.into(), scope });
        }
    }

    fn create(&mut self, key: &str, wanted: Candidate<'_>) {
        let Candidate { scope, file, manifest } = wanted;
        if let Some(reason) = mirror::impossible(manifest) {
            return self.report(Kind::Missing, &file.name, key, reason);
        }
        let view = self.view;
        let call = Call { pod: key.into(), hash: manifest.hash.clone(), purpose: Purpose::Create };
        let answer = self.answer(call, &format!("{} has no mirror pod", file.name), || {
            let mut pod = mirror::build(manifest, file.seen, view.node, view.node_uid);
            pod["metadata"]["annotations"][annotation::SCOPE] = scope.to_string().into();
            pod
        });
        match answer {
            Some(Err(refusal)) => {
                self.report(Kind::Missing, &file.name, key, format!("the create failed: {refusal}"))
            }
            _ => {
                self.decision.provisional = true;
                self.report(Kind::Missing, &file.name, key, "the mirror pod is being created");
            }
        }
    }

    /// Whether the scope that a mirror pod was made for is known to want it no longer. Other scopes cannot
    /// tell: after a wipe of the bus, publishers come back one by one.
    pub(super) fn may_delete(&mut self, key: &str, cached: CachedMirror<'_>, desired: &Desired<'_>) -> bool {
        let scope = cached.mirror.scope.as_deref().unwrap_or_default();
        let is_it = |other: &Scope| other.to_string() == scope;
        if desired.complete.iter().copied().chain(&self.view.excluding).any(is_it) {
            return true;
        }
        if !self.view.covering.iter().any(|(other, _)| is_it(other)) {
            let detail =
                format!("it was made for {scope}, which is not published; delete it if that is for good");
            self.report(Kind::CannotTell, "", key, detail);
        }
        false
    }

    pub(super) fn delete(
        &mut self,
        key: &str,
        cached: CachedMirror<'_>,
        kind: Kind,
        file: &str,
        reason: &str,
    ) {
        // With no finalizer, the deletion was cut off between marking the pod and removing it.
        if cached.mirror.deletion_grace == Some(0) && cached.mirror.has_finalizers {
            return self.report(kind, file, key, "the mirror pod is deleted, but a finalizer holds it");
        }
        self.report(kind, file, key, format!("the mirror pod is to be deleted: {reason}"));
        self.decision.provisional = true;
        self.decision.actions.push(Action::Delete { pod: key.into(), reason: reason.into() });
    }
}
