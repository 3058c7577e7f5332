//! What a worker knows of the published directories.
//!
//! An index counts only once it is seen being refreshed. One that is merely found on the bus may be from
//! a dead publisher or from a restored copy of the store.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Instant,
};

use kubebus_runtime::Selector;

use super::{EXPIRY, FRESH, File, Index, Listing, REFRESH, Scope};

/// What can be said of one scope.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum State {
    /// Its files, in the kubelet's order.
    Current(Vec<Arc<File>>),
    /// Its index was found, and a refresh is still to be expected.
    Awaited,
    Unknown(String),
}

#[derive(Default)]
pub(crate) struct Catalog {
    /// By publisher, then by slot. These may be ahead of the publisher's index.
    files: HashMap<String, HashMap<String, Arc<File>>>,
    scopes: BTreeMap<Scope, Published>,
}

struct Published {
    selector: Option<Selector>,
    publishers: BTreeMap<String, Publisher>,
    state: Arc<State>,
}

struct Publisher {
    origin: String,
    heard: Instant,
    state: State,
}

impl Catalog {
    /// `publisher` is what the keys of one publisher begin with.
    pub fn put_file(&mut self, publisher: &str, slot: &str, file: File) {
        self.files.entry(publisher.into()).or_default().insert(slot.into(), Arc::new(file));
    }

    /// Takes in an index, which is `live` if it was written since the bus was joined. Gives its scope if
    /// what can be said of that has changed.
    pub fn put_index(&mut self, publisher: &str, index: Index, live: bool, now: Instant) -> Option<Scope> {
        let Index { scope, origin, listing } = index;
        publisher.strip_prefix(&scope.key())?.strip_prefix('.')?;
        let state = match listing {
            Listing::Stopped => State::Unknown(format!("the publisher of {origin} has stopped")),
            Listing::Unreadable(cause) => State::Unknown(format!("cannot read {origin}: {cause}")),
            Listing::Files(_) if !live => State::Awaited,
            Listing::Files(listed) => self.assemble(publisher, &listed).map_or_else(
                || State::Unknown(format!("some files of {origin} are not on the bus")),
                State::Current,
            ),
        };
        let published = self.scopes.entry(scope.clone()).or_insert_with(|| Published {
            selector: scope.selector(),
            publishers: BTreeMap::new(),
            state: Arc::new(State::Unknown(String::new())),
        });
        published.publishers.insert(publisher.into(), Publisher { origin, heard: now, state });
        published.settle(now).then_some(scope)
    }

    fn assemble(&mut self, publisher: &str, listed: &[(String, String)]) -> Option<Vec<Arc<File>>> {
        let stored = self.files.entry(publisher.into()).or_default();
        let file = |(slot, digest): &(String, String)| {
            stored.get(slot).filter(|file| file.digest == *digest).cloned()
        };
        let files: Vec<_> = listed.iter().map(file).collect::<Option<_>>()?;
        if stored.len() > files.len() {
            *stored = listed.iter().map(|(slot, _)| slot.clone()).zip(files.iter().cloned()).collect();
        }
        Some(files)
    }

    /// Lets time pass, and gives the scopes that have changed, each with whether it remains.
    pub fn age(&mut self, now: Instant) -> Vec<(Scope, bool)> {
        let mut changed = Vec::new();
        self.scopes.retain(|scope, published| {
            published.publishers.retain(|key, publisher| {
                let silence = now.saturating_duration_since(publisher.heard);
                if silence > FRESH && !matches!(publisher.state, State::Unknown(_)) {
                    publisher.state =
                        State::Unknown(format!("the publisher of {} has gone silent", publisher.origin));
                }
                if silence > EXPIRY {
                    self.files.remove(key);
                }
                silence <= EXPIRY
            });
            let remains = !published.publishers.is_empty();
            if !remains || published.settle(now) {
                changed.push((scope.clone(), remains));
            }
            remains
        });
        changed
    }

    /// The scopes that include a node, the winning one last. A node that does not exist has no labels.
    pub fn covering(
        &self,
        node: &str,
        labels: Option<&BTreeMap<String, String>>,
    ) -> Vec<(Scope, Arc<State>)> {
        let selectors = self.scopes.range(..Scope::Node(String::new())).filter(|(_, published)| {
            published.selector.as_ref().zip(labels).is_some_and(|(selector, labels)| selector.matches(labels))
        });
        let named = self.scopes.get_key_value(&Scope::Node(node.into()));
        selectors.chain(named).map(|(scope, published)| (scope.clone(), published.state.clone())).collect()
    }

    /// The selectors that are current and leave a node out.
    pub fn excluding(&self, labels: &BTreeMap<String, String>) -> Vec<Scope> {
        let selectors = self.scopes.range(..Scope::Node(String::new())).filter(|(_, published)| {
            matches!(*published.state, State::Current(_))
                && published.selector.as_ref().is_some_and(|selector| !selector.matches(labels))
        });
        selectors.map(|(scope, _)| scope.clone()).collect()
    }

    pub fn scopes(&self) -> impl Iterator<Item = &Scope> {
        self.scopes.keys()
    }
}

impl Published {
    /// Works out the state from the publishers, and says whether it changed. Copies of a directory may be
    /// published side by side while they are equal.
    fn settle(&mut self, now: Instant) -> bool {
        let mut current = self.publishers.values().filter_map(|publisher| match &publisher.state {
            State::Current(files) => Some((publisher, files.iter().map(|file| &file.digest))),
            _ => None,
        });
        // A second publisher gets two refreshes' time to show that it is alive, and so that it disagrees.
        let due = |other: &Publisher| other.state == State::Awaited && now < other.heard + 2 * REFRESH;
        let state = if self.publishers.values().any(due) {
            State::Awaited
        } else if let Some((first, digests)) = current.next() {
            match current.find(|(_, others)| !others.clone().eq(digests.clone())) {
                None => first.state.clone(),
                Some((other, _)) => State::Unknown(format!(
                    "{} and {} are both published for these nodes, and they differ",
                    first.origin, other.origin
                )),
            }
        } else {
            let last = self
                .publishers
                .values()
                .max_by_key(|publisher| (publisher.state == State::Awaited, publisher.heard));
            last.map_or(State::Awaited, |publisher| publisher.state.clone())
        };
        let same = match (&state, &*self.state) {
            (State::Current(new), State::Current(old)) => {
                new.len() == old.len()
                    && new.iter().zip(old).all(|(new, old)| Arc::ptr_eq(new, old) || new == old)
            }
            (new, old) => new == old,
        };
        if !same {
            self.state = Arc::new(state);
        }
        !same
    }
}
