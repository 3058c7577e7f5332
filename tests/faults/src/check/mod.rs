//! The checker. [`history`] judges each change that the API server's watches show, [`model`] the state
//! that they add up to, [`calls`] its audit log, [`owners`] the replicas' logs, and [`events`] a subscription.

mod calls;
pub(crate) mod events;
mod history;
mod model;
mod owners;
mod watch;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use kubebus_sandbox::Sandbox;
use parking_lot::Mutex;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::calls::{Call, storms, storms_in_a_fault, unprompted};
pub(crate) use self::owners::Owners;
use self::{history::History, model::World};
use crate::kinds::{Kind, name};
use crate::rig::Files;
use crate::workload::Wishes;

/// The complete lines that were added to a file.
struct Appended {
    file: File,
    rest: Vec<u8>,
}

impl Appended {
    fn to(path: &Path) -> Self {
        Self { file: File::open(path).expect("open a file to follow"), rest: Vec::new() }
    }

    fn lines(&mut self) -> Vec<String> {
        self.file.read_to_end(&mut self.rest).expect("read a followed file");
        let complete = self.rest.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
        String::from_utf8_lossy(self.rest.drain(..complete).as_slice()).lines().map(String::from).collect()
    }
}

struct State {
    world: World,
    history: History,
    wishes: Arc<Mutex<Wishes>>,
    audit: Appended,
    terms: Appended,
    calls: Vec<Call>,
    /// How often kubebus got each status.
    answers: BTreeMap<u16, usize>,
    violations: Vec<String>,
}

impl State {
    fn saw(&mut self, kind: Kind, key: &str, new: Option<Value>) {
        let objects = self.world.objects.entry(kind).or_default();
        let old = objects.remove(key);
        let broken = self.history.judge(kind, old.as_ref(), new.as_ref(), &self.wishes.lock());
        self.violations.extend(broken.into_iter().map(|what| stamped(format!("{kind:?} {key}: {what}"))));
        objects.extend(new.map(|new| (name(&new).into(), new)));
    }

    fn read_files(&mut self) {
        for term in self.terms.lines() {
            let term = term.parse().expect("a term");
            self.violations.extend(self.history.led(term).map(stamped));
            self.world.leading = Some((term, std::time::Instant::now()));
        }
        for call in self.audit.lines().iter().filter_map(|line| Call::read(line)) {
            *self.answers.entry(call.code).or_default() += usize::from(call.ours);
            self.violations.extend(call.wrong_deletion().map(stamped));
            self.calls.push(call);
        }
    }
}

fn stamped(what: String) -> String {
    format!("{what} (seen at {})", jiff::Timestamp::now().strftime("%H:%M:%S%.3f"))
}

pub(crate) struct Checker {
    state: Arc<Mutex<State>>,
    _watches: Vec<AbortOnDropHandle<()>>,
}

impl Checker {
    pub fn start(sandbox: &Sandbox, files: &Files, wishes: Arc<Mutex<Wishes>>, with_echo: bool) -> Self {
        let state = Arc::new(Mutex::new(State {
            world: World { with_echo, ..World::default() },
            history: History::default(),
            wishes,
            audit: Appended::to(&sandbox.control_plane().audit_path()),
            terms: Appended::to(&files.terms),
            calls: Vec::new(),
            answers: BTreeMap::new(),
            violations: Vec::new(),
        }));
        let follow = |kind| {
            AbortOnDropHandle::new(tokio::spawn(watch::follow(sandbox.api().clone(), kind, state.clone())))
        };
        Self { _watches: Kind::WATCHED.map(follow).into(), state }
    }

    fn now<T>(&self, read: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        state.read_files();
        read(&mut state)
    }

    /// The outputs that do not yet show the touch with this number.
    pub fn behind(&self, number: u64) -> Vec<String> {
        self.now(|state| model::behind(&state.world, number))
    }

    /// How the outputs differ from what their inputs call for.
    pub fn differences(&self) -> Vec<String> {
        self.now(|state| model::differences(&state.world, &state.wishes.lock(), &state.history.renewed))
    }

    pub fn pods(&self) -> events::Pods {
        self.now(|state| events::of_cluster(state.world.all(Kind::Pod)))
    }

    /// The writes since this was last asked.
    pub fn take_writes(&self) -> Vec<Call> {
        self.now(|state| state.calls.drain(..).filter(Call::is_write).collect())
    }

    pub fn take_violations(&self) -> Vec<String> {
        self.now(|state| std::mem::take(&mut state.violations))
    }

    pub fn answers(&self, code: u16) -> usize {
        self.now(|state| state.answers.get(&code).copied().unwrap_or(0))
    }

    /// The term of the pool's latest leader.
    pub fn term(&self) -> u64 {
        self.now(|state| state.world.term())
    }

    /// Notes that the API server has just started.
    pub fn api_server_started(&self) {
        self.now(|state| state.history.api_server_started = Some(std::time::Instant::now()));
    }

    /// Says whether the faults in force leave a healthy replica of everything, so that Leases must be on time.
    pub fn set_survivable(&self, survivable: bool) {
        self.now(|state| state.history.survivable = survivable);
    }

    /// Lets objects and terms go back, or forbids it again.
    pub fn allow_going_back(&self, allowed: bool) {
        self.now(|state| state.history.may_go_back = allowed);
    }

    /// Lets nodes go NotReady, or forbids it again. Gives how many have since the last call.
    pub fn allow_lapses(&self, allowed: bool) -> usize {
        self.now(|state| {
            state.history.lapses_allowed = allowed;
            std::mem::take(&mut state.history.lapses)
        })
    }
}
