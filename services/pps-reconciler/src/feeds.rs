//! The caches of one replica, and the task that keeps its feeds in step with the whitelist.

use std::{convert::Infallible, sync::Arc};

use kubebus_runtime::{Context, Feed, FeedSet, Halt, Key, Object, Store, Target, Worker};
use parking_lot::Mutex;

use crate::objects::{Namespace, Node, Pod, Reference};
use crate::state::{GROUP, KIND, State};
use crate::whitelist::{ADVANCED, CONFIG_MAP, ConfigMap, NATIVE, STATEFUL_SET, Whitelist, built_in};
use crate::workload::Workload;

/// Indexes PersistentPodStates by the [`Reference::key_in`] of their target.
pub(crate) const BY_TARGET: &str = "target";
/// Indexes PersistentPodStates by their namespace.
pub(crate) const BY_NAMESPACE: &str = "namespace";
/// Indexes pods by the uid of each owner.
pub(crate) const BY_OWNER: &str = "owner";
/// The key that reports on the whitelist. Every other key has a `/`.
pub(crate) const WHITELIST_KEY: &str = "whitelist";

pub(crate) struct Feeds {
    pub states: Store<State>,
    pub workloads: FeedSet<Workload>,
    pub pods: Store<Pod>,
    pub nodes: Store<Node>,
    pub config: Store<ConfigMap>,
    /// Only with `--label-namespaces`.
    pub namespaces: Option<Store<Namespace>>,
    config_namespace: String,
    last_good: Mutex<Option<Whitelist>>,
}

impl Feeds {
    /// Each PersistentPodState is a key, and so is each workload that has or asks for a generated one. If
    /// namespaces are labelled, so is `NAMESPACE/` for each that has the label or a PersistentPodState.
    pub fn declare(worker: &mut Worker, config_namespace: &str, labels_namespaces: bool) -> Self {
        let generator = |state: &Object<State>| {
            let owner = state.metadata.controller().filter(|owner| owner.reference.name == state.name);
            owner.map(|owner| owner.reference.key_in(&state.namespace))
        };
        let states = worker
            .feed::<State>(Feed::preferred(GROUP, KIND))
            .keys(|state| [state.key()])
            .keys(generator)
            .keys(move |state| labels_namespaces.then(|| Key::new(&state.namespace, "")))
            .index(BY_NAMESPACE, |state| [state.namespace.clone()])
            .index(BY_TARGET, |state| [state.spec.target.key_in(&state.namespace)])
            .build();
        let switched_on = |workload: &Object<Workload>| {
            workload.metadata.annotations.is_on().then(|| Reference::to(workload).key_in(&workload.namespace))
        };
        let owners = |pod: &Object<Pod>| {
            Vec::from_iter(pod.metadata.owner_references.iter().map(|owner| owner.uid.clone()))
        };
        let config = Feed::new("v1", "ConfigMap").namespace(config_namespace).named(CONFIG_MAP);
        let namespaces = labels_namespaces.then(|| {
            let labelled = |it: &Object<Namespace>| it.is_labelled().then(|| Key::new(&it.name, ""));
            worker.feed(Feed::new("v1", "Namespace").metadata_only()).keys(labelled).build()
        });
        Self {
            states,
            namespaces,
            workloads: worker.feed_set().keys(switched_on).build(),
            pods: worker.feed(Feed::new("v1", "Pod")).index(BY_OWNER, owners).build(),
            nodes: worker.feed(Feed::new("v1", "Node")).build(),
            config: worker.feed(config).keys(|_| [WHITELIST_KEY.into()]).build(),
            config_namespace: config_namespace.into(),
            last_good: Mutex::default(),
        }
    }

    pub fn config_key(&self) -> Key {
        Key::new(&self.config_namespace, CONFIG_MAP)
    }

    pub fn config_target(&self) -> Target {
        Target::new("v1", "ConfigMap", &self.config_namespace, CONFIG_MAP)
    }

    /// The list in `config`, or else the last good one. `None` if this replica never saw a good one.
    pub fn whitelist(&self, config: Option<&Object<ConfigMap>>) -> Option<Whitelist> {
        Whitelist::of(config.map(|config| &config.data)).ok().or_else(|| self.last_good())
    }

    /// The cached list, as far as it matters to `workload`. A built-in kind does not read the ConfigMap.
    pub fn whitelist_for(&self, cx: &Context, workload: &Reference) -> Result<Option<Whitelist>, Halt> {
        if built_in(workload).is_some() {
            return Ok(Some(Whitelist::default()));
        }
        Ok(self.whitelist(cx.get(&self.config, &self.config_key())?.as_deref()))
    }

    /// The StatefulSet of the same name through which a workload owns its pods, if it owns none itself.
    pub fn delegate_of(
        &self,
        cx: &Context,
        workload: &Reference,
        uid: &str,
    ) -> Option<Arc<Object<Workload>>> {
        if built_in(workload).is_some() {
            return None;
        }
        let key = Key::new(cx.key().namespace(), &workload.name);
        let owned = [NATIVE, ADVANCED].into_iter().find_map(|api_version| {
            let found = cx
                .get(&cx.store(&self.workloads, &Feed::new(api_version, STATEFUL_SET)).ok()?, &key)
                .ok()??;
            found.metadata.owner_references.iter().any(|owner| owner.uid == uid).then_some(found)
        });
        owned.filter(|_| cx.list(&self.pods, BY_OWNER, uid).is_ok_and(|pods| pods.is_empty()))
    }

    pub fn last_good(&self) -> Option<Whitelist> {
        self.last_good.lock().clone()
    }

    /// Keeps a feed of each supported kind, on every replica.
    pub async fn follow_whitelist(&self) -> Infallible {
        let mut changes = self.config.changes();
        loop {
            if let Ok(config) = self.config.get(&self.config_key()) {
                match Whitelist::of(config.as_ref().map(|config| &config.data)) {
                    Ok(whitelist) => *self.last_good.lock() = Some(whitelist),
                    Err(error) => {
                        tracing::warn!(%error, "the whitelist is malformed; keeping the last good one")
                    }
                }
            }
            let built_in = [NATIVE, ADVANCED].map(|api_version| Feed::new(api_version, STATEFUL_SET));
            self.workloads.keep(self.last_good().unwrap_or_default().custom_feeds().chain(built_in));
            if changes.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }
}
