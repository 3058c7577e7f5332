//! Making an object's children what its plan says.
//!
//! Only the API server knows what an apply would change, as it adds defaults and rewrites values. So a child is
//! checked by a dry run, and the answer is remembered until the manifest or the child changes.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use kubebus_bus::hash;
use kubebus_protocol::{Code, Done, Feed, Intent, Refusal, Selector, Target, refusal};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::{sequence::Sequence, upkeep::Upkeep};
use crate::{
    cache::Store,
    model::{
        Halt, Key, Object, Owner, Subject,
        json::{content, fold_string_data},
    },
    write::{decode, found},
};

/// Marks a child with the worker that made it. Only objects that have it are followed, and so pruned.
pub(crate) const WORKER_LABEL: &str = "kubebus.io/worker";

/// What is cached of a child. A change to its status alone leaves this equal.
#[derive(PartialEq)]
pub(crate) struct Child {
    owners: Vec<Owner>,
    terminating: bool,
    /// A hash of its [`content`].
    content: u64,
}

impl<'de> Deserialize<'de> for Child {
    fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Self, D::Error> {
        let object = Value::deserialize(reader)?;
        // Where a feed has only metadata, the version is the one sign that the rest has changed.
        let mut fields = object.as_object().into_iter().flat_map(|fields| fields.keys());
        let is_bare = fields.all(|name| matches!(name.as_str(), "apiVersion" | "kind" | "metadata"));
        Ok(Self {
            owners: Vec::deserialize(&object["metadata"]["ownerReferences"]).unwrap_or_default(),
            terminating: !object["metadata"]["deletionTimestamp"].is_null(),
            content: if is_bare { hash(&object) } else { hash(content(&object)) },
        })
    }
}

impl Child {
    /// The index of children by their controller's uid.
    pub const BY_CONTROLLER: &str = "controller";

    pub fn controller(&self) -> Option<&Owner> {
        self.owners.iter().find(|owner| owner.controller)
    }

    /// A plain owner reference counts, if nothing else is the controller, as `as_owner` makes those.
    fn belongs_to(&self, uid: &str) -> bool {
        match self.controller() {
            Some(controller) => controller.uid == uid,
            None => self.owners.iter().any(|owner| owner.uid == uid),
        }
    }
}

/// What earlier passes found out about the children of one key.
#[derive(Default)]
pub(crate) struct Checks {
    as_planned: HashMap<Target, Check>,
    /// The uids of the children that the last plan lacked.
    unwanted: HashSet<String>,
    /// Whether a child waits for a second plan to lack it. Whoever runs that pass resets this.
    pub needs_another_pass: bool,
}

struct Check {
    /// A hash of the manifest.
    manifest: u64,
    /// The child's version then.
    version: String,
    /// The child's content then, once it has been read.
    content: Option<u64>,
}

/// One object and its children, for the length of a pass.
pub(super) struct Family<'a, 'cx> {
    upkeep: &'a Upkeep,
    sequence: &'a mut Sequence<'cx>,
    owner: &'a Subject,
    checks: &'a mut Checks,
    is_confirmed: bool,
}

/// The outcome for one child. The inner error is a verdict on that child, and the outer one ends the pass.
type Judged<T> = Result<Result<T, Refusal>, Halt>;

fn judged<T>(outcome: Result<T, Refusal>, target: &Target, is_create: bool) -> Judged<T> {
    let mut refusal = match outcome {
        Ok(done) => return Ok(Ok(done)),
        Err(refusal) => refusal,
    };
    let is_verdict = match refusal.code {
        Code::Fight => true,
        // The namespace is missing.
        Code::NotFound => is_create,
        // A webhook that is down, or that hangs, concerns only some kinds.
        code if code.is_transient() => matches!(refusal.status, Some(500 | 504)),
        code => !code.is_stale_read(),
    };
    if target.is_secret() {
        // The API server's message may quote a value, and the status is for more readers than the Secret.
        refusal.message = format!("{target} is refused as {}", refusal.code);
    }
    if is_verdict { Ok(Err(refusal)) } else { Err(refusal.into()) }
}

/// The same for every version of a kind.
fn identity(target: &Target) -> (String, Key) {
    (target.kind_name(), Key::new(&target.namespace, &target.name))
}

impl<'a, 'cx> Family<'a, 'cx> {
    pub fn new(
        upkeep: &'a Upkeep,
        sequence: &'a mut Sequence<'cx>,
        owner: &'a Subject,
        checks: &'a mut Checks,
    ) -> Self {
        Self { upkeep, sequence, owner, checks, is_confirmed: false }
    }

    /// Applies `wanted`, prunes the children that are neither in it nor `spared`, and gives the refusals.
    pub async fn keep(mut self, wanted: Vec<Value>, spared: &[Target]) -> Result<Vec<Refusal>, Halt> {
        let mut refusals = Vec::new();
        let mut kept = HashSet::new();
        for manifest in wanted {
            let outcome = match self.adopt(manifest) {
                Ok((_, target, _)) if !kept.insert(identity(&target)) => {
                    Err(refusal!(Invalid, "{target} is planned twice"))
                }
                Ok((store, target, manifest)) => self.apply(store, target, manifest).await?,
                Err(refusal) => Err(refusal),
            };
            refusals.extend(outcome.err());
        }
        self.checks.as_planned.retain(|target, _| kept.contains(&identity(target)));
        kept.extend(spared.iter().map(identity));
        // A child that is no longer wanted may still be needed while its successor is refused.
        if refusals.is_empty() { self.prune(&kept).await } else { Ok(refusals) }
    }

    /// A child may have reached the caches only after the worker read them. So it is deleted once a second plan,
    /// which was made in sight of it, lacks it too.
    async fn prune(&mut self, kept: &HashSet<(String, Key)>) -> Result<Vec<Refusal>, Halt> {
        let cx = self.sequence.cx;
        let seen_before = std::mem::take(&mut self.checks.unwanted);
        let mut unwanted = Vec::new();
        for store in &self.upkeep.children {
            for child in cx.list(store, Child::BY_CONTROLLER, &self.owner.uid)? {
                if !child.terminating && !kept.contains(&identity(&child.target())) {
                    if cx.registry.all_show(store.feed(), &child.key(), &child.uid) {
                        self.checks.unwanted.insert(child.uid.clone());
                    }
                    unwanted.push(child);
                }
            }
        }
        let mut refusals = Vec::new();
        for child in unwanted {
            if seen_before.contains(&child.uid) {
                let delete = child.delete().propagation("Background");
                refusals.extend(self.write(delete.because("its owner no longer wants it")).await?.err());
            } else {
                self.checks.needs_another_pass = true;
            }
        }
        Ok(refusals)
    }

    /// Completes a manifest with its namespace, its controller and the worker's label, and finds its store.
    fn adopt(&self, mut manifest: Value) -> Result<(&'a Store<Child>, Target, Value), Refusal> {
        let mut target = Target::of(&manifest);
        let home = &self.owner.target.namespace;
        if [&target.api_version, &target.kind, &target.name].iter().any(|part| part.is_empty()) {
            let Target { api_version, kind, name, .. } = target;
            let has = if manifest.is_object() {
                format!("has {api_version:?}, {kind:?} and {name:?}")
            } else {
                "is no map".into()
            };
            return Err(refusal!(
                Invalid,
                "a child needs an apiVersion, a kind and a metadata.name, but one {has}"
            ));
        } else if target.namespace.is_empty() {
            target.namespace.clone_from(home);
        } else if !home.is_empty() && target.namespace != *home {
            return Err(refusal!(
                Invalid,
                "{target} is not in its owner's namespace, which Kubernetes requires"
            ));
        }
        let mut controller = json!(self.owner.object().as_controller());
        controller["blockOwnerDeletion"] = true.into();
        let mut owners = manifest["metadata"]["ownerReferences"].as_array().cloned().unwrap_or_default();
        owners.retain(|owner| owner["uid"] != self.owner.uid);
        owners.push(controller);
        let namespace = Some(&target.namespace).filter(|namespace| !namespace.is_empty());
        let metadata = json!({"namespace": namespace, "ownerReferences": owners, "labels": {WORKER_LABEL: self.upkeep.worker}});
        json_patch::merge(&mut manifest, &json!({"metadata": metadata}));
        fold_string_data(&mut manifest);
        // A label that is not text is left for the API server to refuse.
        let labels = manifest["metadata"]["labels"].as_object().into_iter().flatten();
        let labels =
            labels.filter_map(|(name, value)| Some((name.clone(), value.as_str()?.into()))).collect();
        let shows_it = |feed: &Feed| {
            feed.may_hold(&target) && feed.labels.parse::<Selector>().is_ok_and(|it| it.matches(&labels))
        };
        match self.upkeep.children.iter().find(|store| shows_it(store.feed())) {
            Some(store) => Ok((store, target, manifest)),
            None => Err(refusal!(
                Invalid,
                "{target} is in no feed that the worker declared with `own`; check its kind, namespace and labels"
            )),
        }
    }

    async fn apply(&mut self, store: &Store<Child>, target: Target, manifest: Value) -> Judged<()> {
        let live = match self.read(store, &target).await? {
            Ok(live) => live,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let fingerprint = hash(&manifest);
        let earlier = self.checks.as_planned.remove(&target);
        let intent = match live {
            None => Intent::create(manifest).whole().because("its owner wants it"),
            Some(live) if !live.belongs_to(&self.owner.uid) => {
                return Ok(Err(refusal!(
                    Forbidden,
                    "{target} exists, and does not belong to {}",
                    self.owner.target
                )));
            }
            // It is made again once it has gone.
            Some(live) if live.terminating => return Ok(Err(refusal!(Retry, "{target} is being deleted"))),
            Some(live) => {
                let mut apply = live.apply(manifest).force().whole();
                apply.target = target.clone();
                let is_as_planned = match earlier {
                    Some(check) if check.manifest != fingerprint => false,
                    Some(check)
                        if check.version == live.resource_version || check.content == Some(live.content) =>
                    {
                        true
                    }
                    _ => self.would_change_nothing(apply.clone()).await?,
                };
                if is_as_planned {
                    let check = Check {
                        manifest: fingerprint,
                        version: live.resource_version.clone(),
                        content: Some(live.content),
                    };
                    self.checks.as_planned.insert(target, check);
                    return Ok(Ok(()));
                }
                apply.because("it differs from what its owner wants")
            }
        };
        Ok(self.write(intent).await?.map(|done| {
            self.checks.as_planned.insert(
                target,
                Check { manifest: fingerprint, version: done.resource_version, content: None },
            );
        }))
    }

    /// An object that lacks the worker's label is in no feed, so absence is confirmed.
    async fn read(&mut self, store: &Store<Child>, target: &Target) -> Judged<Option<Arc<Object<Child>>>> {
        if let Some(cached) = self.sequence.cx.get(store, &identity(target).1)? {
            return Ok(Ok(Some(cached)));
        }
        let fresh = found(self.sequence.send(Intent::get(target.clone())).await);
        judged(
            fresh.and_then(|object| object.as_ref().map(|object| decode(object).map(Arc::new)).transpose()),
            target,
            false,
        )
    }

    /// After a verdict against it the real apply is still sent, so that the audit has the refusal.
    async fn would_change_nothing(&mut self, mut apply: Intent) -> Result<bool, Halt> {
        apply.dry_run = true;
        let target = apply.target.clone();
        Ok(judged(self.sequence.send(apply).await, &target, false)?.is_ok_and(|done| done.unchanged))
    }

    async fn write(&mut self, intent: Intent) -> Judged<Done> {
        self.confirm_owner().await?;
        let (target, is_create) = (intent.target.clone(), intent.uid.is_empty());
        judged(self.sequence.send(intent).await, &target, is_create)
    }

    /// Feeds are not ordered with one another, so the plan may come from an owner that has since changed or gone.
    async fn confirm_owner(&mut self) -> Result<(), Refusal> {
        if !self.is_confirmed {
            let Subject { target, uid, resource_version, .. } = self.owner;
            let current = self.sequence.send(Intent::get(target.clone())).await?;
            if current.uid != *uid || current.resource_version != self.sequence.version(uid, resource_version)
            {
                return Err(refusal!(Conflict, "{target} has changed since it was read"));
            }
            self.is_confirmed = true;
        }
        Ok(())
    }
}
