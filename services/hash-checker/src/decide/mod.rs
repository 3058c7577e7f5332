//! What to write and to report for one node. [`decide`] does no I/O.

mod audit;
mod files;
mod manage;
mod memory;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashSet},
    fmt::Display,
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::Value;

use self::files::Desired;
use self::memory::Standing;
pub(crate) use self::memory::{Admitted, Answer, Call, Memory, Purpose};
use crate::{
    finding::{Finding, Kind},
    mirror::{self, Mirror},
    published::{Scope, catalog::State},
};

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub dry_run: bool,
    /// How long a finding must last, beyond the pod's grace period, to be an alarm.
    pub settle: Duration,
}

/// All that is known of a node.
pub(crate) struct View<'a> {
    pub node: &'a str,
    /// `None` if there is no such Node.
    pub node_uid: Option<&'a str>,
    pub simulated: bool,
    /// The time of day, to compare with times in pods.
    pub time: jiff::Timestamp,
    /// The scopes that include the node, the winning one last.
    pub covering: Vec<(Scope, Arc<State>)>,
    /// The scopes that are known not to include it.
    pub excluding: Vec<Scope>,
    /// By `namespace/name`.
    pub mirrors: BTreeMap<String, CachedMirror<'a>>,
}

/// A mirror pod in the cache.
#[derive(Clone, Copy)]
pub(crate) struct CachedMirror<'a> {
    pub uid: &'a str,
    pub mirror: &'a Mirror,
}

/// Pods are named by `namespace/name`.
#[derive(Debug, PartialEq)]
pub(crate) enum Action {
    /// A create or a dry run, as the call's purpose says. Its answer goes to [`Memory::record`].
    Call {
        call: Call,
        pod: Value,
        reason: String,
    },
    Delete {
        pod: String,
        reason: String,
    },
    /// The mirror is right, but its manifest now comes from another scope.
    Rescope {
        pod: String,
        scope: String,
    },
}

#[derive(Debug, Default)]
pub(crate) struct Decision {
    pub actions: Vec<Action>,
    pub findings: Vec<Finding>,
    /// The findings that have lasted.
    pub alarms: Vec<Finding>,
    /// The alarms that still need their Event. Tell [`Memory::announced`] when they have it.
    pub events: Vec<Finding>,
    /// The findings are about to change: an answer, a write or a refresh is on its way.
    pub provisional: bool,
    pub again_at: Option<Instant>,
}

/// One pass over a node.
struct Pass<'a> {
    view: &'a View<'a>,
    settings: Settings,
    memory: &'a mut Memory,
    now: Instant,
    used: HashSet<Call>,
    decision: Decision,
}

pub(crate) fn decide(view: &View<'_>, settings: Settings, memory: &mut Memory, now: Instant) -> Decision {
    let mut pass = Pass { view, settings, memory, now, used: HashSet::new(), decision: Decision::default() };
    let desired = pass.read_files();
    for (key, candidates) in &desired.pods {
        let cached = view.mirrors.get(key).copied();
        let matching = if view.simulated && cached.is_none_or(|cached| cached.mirror.scope.is_some()) {
            pass.manage(key, candidates, cached, &desired);
            None
        } else {
            pass.audit(key, candidates, cached)
        };
        pass.report_duplicates(key, candidates, matching);
    }
    for (key, cached) in view.mirrors.iter().filter(|(key, _)| !desired.pods.contains_key(*key)) {
        pass.unwanted(key, *cached, &desired);
    }
    pass.finish(&desired)
}

impl Pass<'_> {
    fn report(&mut self, kind: Kind, file: &str, pod: &str, detail: impl Display) {
        self.decision.findings.push(Finding::new(self.view.node, file, pod, kind, detail));
    }

    fn again_at(&mut self, at: Instant) {
        self.decision.again_at = Some(self.decision.again_at.map_or(at, |before| before.min(at)));
    }

    /// Gives the last answer to a call. Plans the call too, if it has no answer yet or is due to be repeated.
    fn answer(&mut self, call: Call, reason: &str, pod: impl FnOnce() -> Value) -> Option<Answer> {
        self.used.insert(call.clone());
        let known = self.memory.recall(&call);
        match &known {
            Some((_, None)) => {}
            Some((_, Some(due))) if *due > self.now => self.again_at(*due),
            _ => self.decision.actions.push(Action::Call { call, pod: pod(), reason: reason.into() }),
        }
        self.decision.provisional |= known.is_none();
        known.map(|(answer, _)| answer)
    }

    /// Deals with a mirror pod that no published manifest names.
    fn unwanted(&mut self, key: &str, cached: CachedMirror<'_>, desired: &Desired<'_>) {
        if !cached.mirror.from_file || desired.oversized.contains(key) {
            return;
        }
        if self.view.simulated && cached.mirror.scope.is_some() {
            if self.may_delete(key, cached, desired) {
                self.delete(key, cached, Kind::Orphaned, "", "no manifest names it");
            }
        } else if self.view.covering.is_empty() {
            self.report(Kind::CannotTell, "", key, "no directory is published for this node");
        } else if desired.complete.len() == self.view.covering.len() {
            self.report(Kind::Orphaned, "", key, "no manifest names this mirror pod");
        }
    }

    /// Times the findings, and forgets what no longer concerns the node.
    fn finish(mut self, desired: &Desired<'_>) -> Decision {
        self.decision.findings.sort();
        let mut before = std::mem::take(&mut self.memory.standing);
        // Mirror pods on a node that nobody publishes for are no reason to wake anyone.
        let watched = !self.view.covering.is_empty();
        for finding in
            self.decision.findings.clone().into_iter().filter(|found| watched && found.finding != Kind::Note)
        {
            let identity = (finding.finding, finding.file.clone(), finding.pod.clone());
            if self.memory.standing.contains_key(&identity) {
                continue;
            }
            let standing = before.remove(&identity).unwrap_or(Standing { since: self.now, announced: None });
            let due = standing.since + self.settings.settle + self.grace(&finding, desired);
            if due > self.now {
                self.again_at(due);
            } else {
                if standing.announced.as_ref() != Some(&finding.detail) {
                    self.decision.events.push(finding.clone());
                }
                self.decision.alarms.push(finding);
            }
            self.memory.standing.insert(identity, standing);
        }
        // A provisional decision may lack findings that still stand, so their start times are kept.
        if self.decision.provisional {
            self.memory.standing.extend(before);
        }
        if self.view.covering.iter().all(|(_, state)| matches!(**state, State::Current(_))) && watched {
            self.memory.keep_answers(&self.used);
        }
        self.memory.baselines.retain(|key, _| self.view.mirrors.contains_key(key));
        self.decision
    }

    /// A kubelet replaces a mirror pod only once the old pod has stopped.
    fn grace(&self, finding: &Finding, desired: &Desired<'_>) -> Duration {
        if !matches!(
            finding.finding,
            Kind::Missing | Kind::Stale | Kind::Orphaned | Kind::Different | Kind::Unexplained
        ) {
            return Duration::ZERO;
        }
        let wanted = || Some(mirror::grace(&desired.pods.get(&finding.pod)?.last()?.manifest.pod["spec"]));
        let running = self.view.mirrors.get(&finding.pod).map(|cached| cached.mirror.grace);
        running.or_else(wanted).unwrap_or_default()
    }
}

impl Memory {
    /// Notes that an alarm has its Event.
    pub fn announced(&mut self, alarm: &Finding) {
        if let Some(standing) = self.standing.get_mut(&(alarm.finding, alarm.file.clone(), alarm.pod.clone()))
        {
            standing.announced = Some(alarm.detail.clone());
        }
    }
}

/// Joins the first few items of a list that may be long.
fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    const SHOWN: usize = 12;
    let mut items = items.into_iter();
    let shown = Vec::from_iter(items.by_ref().take(SHOWN).map(|item| item.to_string())).join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
