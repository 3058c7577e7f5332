//! A live view of one bucket's members and claims.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kubebus_protocol::{
    ClaimEntry, ClaimRef, MemberEntry, MemberState,
    member::{CLAIM_PREFIX, MEMBER_PREFIX},
};
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use crate::{Bucket, Mirror, Record, Task, Update};

/// How long the entry of a member that left or was revoked is kept.
pub(crate) const ENDED_KEPT: Duration = Duration::from_secs(600);

/// An entry, and when this process saw it.
#[derive(Clone, Debug)]
pub struct Seen<T> {
    /// The entry.
    pub entry: T,
    /// Its revision.
    pub revision: u64,
    /// When it arrived here, which is after it was sent.
    pub at: Instant,
}

/// The members and claims last seen.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct View {
    /// Whether the view is being kept up to date. If not, it is the last one that was.
    pub synced: bool,
    /// Counts the times that the bucket was read from its beginning.
    pub loads: u64,
    /// Members by id; those of a group by `<group>.<id>`.
    pub members: BTreeMap<String, Seen<MemberEntry>>,
    /// Claims by name.
    pub claims: BTreeMap<String, Seen<ClaimEntry>>,
}

/// What a view says about the claim on an intent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The sender owns it.
    Held,
    /// The sender owned it and no longer does.
    Deposed,
    /// The view does not show the sender taking it.
    Unseen,
}

impl View {
    /// Whether a member is known to have left or been revoked. A missing member is neither.
    pub fn has_ended(&self, member: &str) -> bool {
        self.members.get(member).is_some_and(|seen| seen.entry.state != MemberState::Active)
    }

    /// The members that have neither left nor been revoked, by id.
    pub fn active(&self) -> impl Iterator<Item = (&String, &Seen<MemberEntry>)> {
        self.members.iter().filter(|(_, seen)| seen.entry.state == MemberState::Active)
    }

    /// The members that should be given claims.
    pub fn eligible(&self) -> Vec<&str> {
        let all_cold = self.active().all(|(_, seen)| seen.entry.cold);
        self.active().filter(|(_, seen)| all_cold || !seen.entry.cold).map(|(id, _)| id.as_str()).collect()
    }

    /// Judges a claim.
    pub fn check(&self, claim: &ClaimRef) -> Verdict {
        match self.claims.get(&claim.name) {
            _ if self.has_ended(&claim.member) => Verdict::Deposed,
            Some(seen) if seen.revision == claim.revision && seen.entry.member == claim.member => {
                Verdict::Held
            }
            Some(seen) if seen.revision >= claim.revision => Verdict::Deposed,
            _ => Verdict::Unseen,
        }
    }

    /// An entry that cannot be decoded is kept with its revision, so that it can be replaced. Such a
    /// member counts as cold, and is revoked once it is silent. Such a claim counts as free.
    fn apply(&mut self, record: &Record) {
        let Record { ref key, revision, .. } = *record;
        let at = Instant::now();
        if let Some(id) = key.strip_prefix(MEMBER_PREFIX) {
            let entry = record.value().unwrap_or_else(|_| {
                let mut entry = MemberEntry::default();
                entry.cold = true;
                entry
            });
            if self.members.insert(id.into(), Seen { entry, revision, at }).is_none() {
                self.members
                    .retain(|_, seen| seen.entry.state == MemberState::Active || at - seen.at < ENDED_KEPT);
            }
        } else if let Some(name) = key.strip_prefix(CLAIM_PREFIX) {
            let entry = record.value().unwrap_or_default();
            self.claims.insert(name.into(), Seen { entry, revision, at });
        }
    }
}

/// Follows a bucket for as long as a clone of it exists.
#[derive(Clone)]
pub struct Roster {
    bucket: Bucket,
    view: watch::Receiver<View>,
    reload: Arc<Notify>,
    _task: Arc<Task>,
}

impl Roster {
    /// Starts following `bucket`, waiting for it to exist.
    pub fn follow(bucket: Bucket) -> Self {
        let (publish, view) = watch::channel(View::default());
        let patterns = [&*format!("{MEMBER_PREFIX}>"), &format!("{CLAIM_PREFIX}*")];
        let mirror = Mirror::new(bucket.clone(), &patterns, Duration::from_secs(1));
        let reload = Arc::<Notify>::default();
        let task = Task::spawn("roster", keep_view(mirror, publish, reload.clone()));
        Self { bucket, view, reload, _task: Arc::new(task) }
    }

    /// Reads the bucket again from its beginning, through a new consumer.
    pub(crate) fn reload(&self) {
        self.reload.notify_one();
    }

    /// The view, and its changes.
    pub fn view(&self) -> watch::Receiver<View> {
        self.view.clone()
    }

    /// The bucket that is followed.
    pub fn bucket(&self) -> &Bucket {
        &self.bucket
    }
}

async fn keep_view(mut mirror: Mirror, publish: watch::Sender<View>, reload: Arc<Notify>) {
    loop {
        let update = tokio::select! {
            update = mirror.next() => update,
            () = reload.notified() => mirror.reload(),
        };
        match update {
            Update::Loaded(records) => publish.send_modify(|view| {
                *view = View { synced: true, loads: view.loads + 1, ..View::default() };
                records.iter().for_each(|record| view.apply(record));
            }),
            Update::Changed(record) => publish.send_modify(|view| view.apply(&record)),
            Update::Lost(_) => _ = publish.send_if_modified(|view| std::mem::take(&mut view.synced)),
            Update::Idle => {}
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::json;

    use super::*;

    pub(crate) fn view(entries: &[(&str, serde_json::Value)]) -> View {
        let mut view = View::default();
        for (revision, (key, value)) in (1..).zip(entries) {
            let payload = kubebus_protocol::codec::encode(value).unwrap().into();
            view.apply(&Record { key: key.to_string(), revision, protocol: None, payload });
        }
        view
    }

    #[test]
    fn a_claim_is_owned_only_by_the_member_and_revision_that_the_bucket_shows() {
        let view = view(&[
            ("member.gone", json!({"state": "revoked"})),
            ("claim.a", json!({"member": "m"})),
            ("claim.b", json!({"member": "gone"})),
        ]);
        let check = |name: &str, member: &str, revision| {
            view.check(&ClaimRef { name: name.into(), member: member.into(), revision })
        };
        assert_eq!(check("a", "m", 2), Verdict::Held);
        assert_eq!(check("a", "m", 1), Verdict::Deposed);
        assert_eq!(check("a", "other", 2), Verdict::Deposed);
        assert_eq!(check("b", "gone", 3), Verdict::Deposed);
        assert_eq!(check("a", "other", 9), Verdict::Unseen);
        assert_eq!(check("c", "m", 1), Verdict::Unseen);
    }

    #[test]
    fn a_cold_member_is_eligible_only_if_all_are() {
        let cold = ("member.a", json!({"cold": true}));
        assert_eq!(view(&[cold.clone(), ("member.b", json!({"state": "left"}))]).eligible(), ["a"]);
        assert_eq!(view(&[cold, ("member.b", json!({})), ("member.junk", json!(7))]).eligible(), ["b"]);
    }
}
