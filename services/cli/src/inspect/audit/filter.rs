//! Which audit records are meant, by `kubebus audit` or in the console.

use std::{collections::BTreeSet, time::Duration};

use kubebus_bus::Bus;
use kubebus_protocol::{Name, Subjects, Verb, audit::Record, names::token};

use crate::inspect::{
    kinds, no_such_kind,
    selection::{Objects, spells},
};

const LOOKUP_TIME: Duration = Duration::from_secs(3);

/// Every verb that has records.
pub const VERBS: [Verb; 6] =
    [Verb::Create, Verb::Replace, Verb::Patch, Verb::Apply, Verb::Delete, Verb::Event];

pub fn verb(text: &str) -> Result<Verb, &'static str> {
    let text = text.to_ascii_lowercase();
    // RBAC's word.
    let text = if text == "update" { "replace" } else { &text };
    VERBS
        .into_iter()
        .find(|verb| verb.as_str() == text)
        .ok_or("expected create, replace, patch, apply, delete or event")
}

/// An empty part admits everything.
#[derive(Default)]
pub struct Filter {
    pub workers: Vec<Name>,
    pub verbs: Vec<Verb>,
    pub namespace: String,
    pub refused: bool,
    /// Each with its kind's name, if the watcher knows the spelling.
    pub objects: Vec<(Objects, Option<String>)>,
}

impl Filter {
    /// Sets the objects. A kind whose CRD is gone still has records, so a spelling that cannot be looked up is
    /// compared with those. It gives why there is such a spelling, which matters only if no record matches.
    pub async fn choose(&mut self, bus: &Bus, objects: Vec<Objects>) -> Option<String> {
        let mut problem = None;
        for objects in objects {
            let spelling = &objects.spelling;
            let found = match tokio::time::timeout(LOOKUP_TIME, kinds(bus, spelling)).await {
                Ok(Ok(kinds)) => {
                    kinds.first().map(|kind| kind.kind_name()).ok_or(no_such_kind(spelling).to_string())
                }
                Ok(Err(error)) => Err(format!("cannot look up {spelling:?}: {error}")),
                Err(_) => Err(format!("cannot look up {spelling:?}: the watcher does not answer")),
            };
            problem = problem.or(found.clone().err());
            self.objects.push((objects, found.ok()));
        }
        problem
    }

    /// The subjects that hold every record that is admitted.
    pub fn subjects(&self, subjects: &Subjects) -> Vec<String> {
        let namespace = if self.namespace.is_empty() { "*".into() } else { token(&self.namespace) };
        let kinds: Option<BTreeSet<_>> =
            self.objects.iter().map(|(_, kind)| kind.as_deref().map(token)).collect();
        let kinds = kinds.filter(|kinds| !kinds.is_empty()).unwrap_or(["*".into()].into());
        kinds.iter().map(|kind| subjects.scoped(format_args!("audit.{kind}.{namespace}.*"))).collect()
    }

    pub fn admits(&self, record: &Record) -> bool {
        let target = &record.target;
        let is_named = |(Objects { spelling, names }, kind): &(Objects, Option<String>)| {
            kind.as_ref().map_or_else(|| spells(spelling, target), |kind| *kind == target.kind_name())
                && (names.is_empty() || names.contains(&target.name))
        };
        let verb = if record.is_deletion() { Verb::Delete } else { record.verb };
        (self.workers.is_empty() || self.workers.contains(&record.worker))
            && (self.verbs.is_empty() || self.verbs.contains(&verb))
            && (self.namespace.is_empty() || self.namespace == target.namespace)
            && (!self.refused || record.refusal.is_some())
            && (self.objects.is_empty() || self.objects.iter().any(is_named))
    }
}
