//! Finds fights, and says how long each must wait.
//!
//! If a worker changes a field to the value that it last changed it to, someone else changed it in between:
//! that write was reverted. A worker whose own decision flaps never does this, nor does one that shares an
//! object with a controller that writes other fields.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use kubebus_protocol::{FieldPath, Fight, Name, Target};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

const WINDOW: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A revert this soon after a pause shows that the pause was too short.
const PROMPT: Duration = Duration::from_secs(10);
const MAX_OBJECTS: usize = 20_000;
pub(super) const MAX_FIELDS: usize = 128;
const MAX_MEMBERS: usize = 16;
const MAX_NAMED: usize = 5;

/// One field that a write changed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Change {
    pub path: FieldPath,
    /// A hash of its new value.
    pub value: u64,
    /// The field managers that had it before, if they were looked up.
    pub managers: Vec<String>,
}

/// A write to an existing object, by any replica.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Write {
    pub target: Target,
    pub uid: String,
    pub subresource: String,
    pub read_version: String,
    pub written_version: String,
    /// The worker's replica; empty if that is not known.
    #[serde(default)]
    pub member: String,
    /// `None` if it is not known what changed.
    pub changes: Option<Vec<Change>>,
}

/// By worker and uid.
#[derive(Default)]
pub(super) struct Fights(HashMap<(Name, String), History>);

struct History {
    /// The worker's last change to each field.
    set: Vec<OwnChange>,
    /// The worker's replicas that have written lately. There are several if more than one key writes the object.
    members: Vec<String>,
    version: String,
    written: Instant,
    reverts: Vec<Instant>,
    damping: Option<Box<Damping>>,
}

struct OwnChange {
    path: FieldPath,
    value: u64,
    /// Whether anyone else has written to the object since.
    exposed: bool,
}

struct Damping {
    fight: Fight,
    subresource: String,
    until: Instant,
}

impl History {
    /// A restart is how an operator tries again, so a new replica begins with no fight.
    fn sent_by(&mut self, member: &str) {
        if !member.is_empty() && self.members.iter().all(|known| known != member) {
            self.members.insert(0, member.into());
            self.members.truncate(MAX_MEMBERS);
            self.reverts.clear();
            self.damping = None;
        }
    }

    fn expire(&mut self, now: Instant) {
        self.reverts.retain(|at| now - *at < WINDOW);
        self.damping.take_if(|damping| now >= damping.until + WINDOW);
    }

    /// Remembers `changes`, and gives those that the worker had made before someone else's write.
    fn repeats<'a>(&mut self, changes: &'a [Change]) -> Vec<&'a Change> {
        let made = |change: &&Change| {
            self.set.iter().any(|own| own.exposed && own.path == change.path && own.value == change.value)
        };
        let repeats = changes.iter().filter(made).collect();
        self.set.retain(|own| {
            !changes.iter().any(|new| own.path.is_within(&new.path) || new.path.is_within(&own.path))
        });
        self.set.extend(changes.iter().map(|new| OwnChange {
            path: new.path.clone(),
            value: new.value,
            exposed: false,
        }));
        self.set.drain(..self.set.len().saturating_sub(MAX_FIELDS));
        repeats
    }
}

impl Fights {
    /// Notes which replica is about to write to an object.
    pub fn sent_by(&mut self, worker: &Name, uid: &str, member: &str) {
        if let Some(history) = self.0.get_mut(&(worker.clone(), uid.into())) {
            history.sent_by(member);
        }
    }

    /// The fight that stands in the way of a write, and for how much longer.
    pub fn check(&self, worker: &Name, uid: &str, part: &str, now: Instant) -> Option<(&Fight, Duration)> {
        let damping = self.0.get(&(worker.clone(), uid.into()))?.damping.as_ref()?;
        (damping.subresource == part && now < damping.until).then(|| (&damping.fight, damping.until - now))
    }

    /// Whether one more revert would begin or prolong a fight, so that the other field manager's name is needed.
    pub fn is_near(&self, worker: &Name, uid: &str, limit: u32) -> bool {
        let history = self.0.get(&(worker.clone(), uid.into()));
        history
            .is_some_and(|history| history.damping.is_some() || history.reverts.len() + 1 >= limit as usize)
    }

    /// Takes in a write, and gives the fight if the write was a round of one.
    pub fn wrote(&mut self, worker: &Name, write: &Write, limit: u32, now: Instant) -> Option<Fight> {
        let key = (worker.clone(), write.uid.clone());
        if self.0.len() >= MAX_OBJECTS && !self.0.contains_key(&key) {
            return None;
        }

        let history = self.0.entry(key).or_insert(History {
            set: Vec::new(),
            members: Vec::new(),
            version: String::new(),
            written: now,
            reverts: Vec::new(),
            damping: None,
        });
        if std::mem::replace(&mut history.version, write.written_version.clone()) != write.read_version {
            history.set.iter_mut().for_each(|own| own.exposed = true);
        }
        history.sent_by(&write.member);
        history.written = now;
        history.expire(now);
        let Some(changes) = &write.changes else {
            history.set.clear();
            return None;
        };
        // A field that is still the worker's was changed by a write of its own that we did not hear of.
        let own = format!("kubebus-{worker}");
        let mut reverted = history.repeats(changes);
        reverted.retain(|change| !change.managers.contains(&own));
        if reverted.is_empty() {
            return None;
        }
        history.reverts.push(now);
        let pause = match &history.damping {
            None if history.reverts.len() < limit as usize => return None,
            None => FIRST_PAUSE,
            Some(last) => {
                let factor = if (last.until..last.until + PROMPT).contains(&now) { 2 } else { 1 };
                Duration::from_secs(last.fight.pause_seconds * factor).min(LONGEST_PAUSE)
            }
        };
        let rivals: BTreeSet<_> = reverted.iter().flat_map(|change| &change.managers).cloned().collect();
        let mut rival = Vec::from_iter(rivals.into_iter().take(MAX_NAMED)).join(" or ");
        if rival.is_empty()
            && let Some(last) = &history.damping
        {
            rival.clone_from(&last.fight.rival);
        }
        let fields = reverted.iter().take(MAX_NAMED).map(|change| change.path.to_string()).collect();
        let mut fight = Fight::new(worker.clone(), write.target.clone(), fields, rival);
        fight.pause_seconds = pause.as_secs();
        let damping =
            Damping { fight: fight.clone(), subresource: write.subresource.clone(), until: now + pause };
        history.damping = Some(Box::new(damping));
        Some(fight)
    }

    pub fn current(&self) -> impl Iterator<Item = &Fight> {
        self.0.values().filter_map(|history| Some(&history.damping.as_ref()?.fight))
    }

    pub fn forget(&mut self, worker: &Name) {
        self.0.retain(|(of, _), _| of != worker);
    }

    pub fn prune(&mut self, now: Instant) {
        self.0.retain(|_, history| {
            history.expire(now);
            history.damping.is_some() || now - history.written < WINDOW
        });
    }
}

#[cfg(test)]
#[path = "fights_tests.rs"]
mod tests;
