//! Gathers one Cluster's inputs from the caches, and turns the decision into intents.
//!
//! Only Clusters are keys. A change to any other object wakes the Clusters whose last pass read it, or read
//! the index that it enters or leaves. So a relabelled Machine wakes both its old and its new Cluster.

use std::sync::Arc;

use kubebus_runtime::{
    Code, Context, Data, Feed, FeedSet, FeedState, Halt, Intent, Key, Object, Plan, Store, Target, Unknown,
    Worker,
};
use serde_json::json;

use crate::Upstream;
use crate::contract::{Contract, Crd, crd_names};
use crate::objects::{
    Cluster, ClusterClass, ControlPlane, ControlPlaneRef, GROUP, Machine, MachineGroup, VERSION,
};
use crate::status::{Concessions, Decision, Descendants, Inputs, Lookup, Release, decide, needs_release};

/// Descendants, by the key of the Cluster that their label names.
const BY_CLUSTER: &str = "cluster";
/// The CRDs that name a contract, by API group.
const BY_GROUP: &str = "group";

pub(crate) struct Feeds {
    clusters: Store<Cluster>,
    classes: Store<ClusterClass>,
    deployments: Store<MachineGroup>,
    pools: Store<MachineGroup>,
    sets: Store<MachineGroup>,
    machines: Store<Machine>,
    crds: Store<Crd>,
    control_planes: FeedSet<ControlPlane>,
}

/// A control plane object and its contract, or why there is none.
type Found = Result<(Arc<Object<ControlPlane>>, Contract), Lookup<'static>>;

impl Feeds {
    pub(crate) fn declare(worker: &mut Worker) -> Self {
        let [deployments, pools, sets] = ["MachineDeployment", "MachinePool", "MachineSet"]
            .map(|kind| descendants(worker, kind, |group: &MachineGroup| group.cluster.as_deref()));
        let crds = Feed::new("apiextensions.k8s.io/v1", "CustomResourceDefinition").metadata_only();
        let group_of =
            |crd: &Object<Crd>| Some(crd.contract.as_ref().and(crd.name.split_once('.'))?.1.to_owned());
        Self {
            clusters: worker.feed::<Cluster>(feed("Cluster")).keys(|cluster| [cluster.key()]).build(),
            classes: worker.feed(feed("ClusterClass")).build(),
            deployments,
            pools,
            sets,
            machines: descendants(worker, "Machine", |machine: &Machine| machine.cluster.as_deref()),
            crds: worker.feed(crds).index(BY_GROUP, group_of).build(),
            control_planes: worker.feed_set().build(),
        }
    }

    /// Says so each time that there turns out to be no Cluster kind. It never ends.
    pub(crate) fn report_idleness(&self) -> impl Future<Output = ()> + use<> {
        let clusters = self.clusters.clone();
        async move {
            let mut changes = clusters.changes();
            let mut was_idle = false;
            while changes.changed().await.is_ok() {
                let is_idle = clusters.served().map_or(was_idle, |version| version.is_none());
                if is_idle && !was_idle {
                    tracing::info!(
                        "Cluster API's CRDs are not installed at {VERSION}, so cluster-aggregator idles until \
                         they are; `kubebus crds --install` adds minimal ones"
                    );
                }
                was_idle = is_idle;
            }
        }
    }

    pub(crate) fn plan(
        &self,
        cx: &Context,
        upstream: Upstream,
        concessions: &mut Concessions,
    ) -> Result<Plan, Halt> {
        let Some(cluster) = cx.get(&self.clusters, cx.key())?.filter(|cluster| !cluster.paused) else {
            return Ok(Plan::none());
        };
        let groups = |store| readable(cx.list(store, BY_CLUSTER, cx.key()));
        let deployments = groups(&self.deployments)?;
        let pools = groups(&self.pools)?;
        let sets = groups(&self.sets)?;
        let machines = readable(cx.list(&self.machines, BY_CLUSTER, cx.key()))?;
        let class = match &cluster.class_ref {
            Some(class) => readable(cx.get(&self.classes, class))?.flatten(),
            None => None,
        };
        let control_plane = match &cluster.control_plane_ref {
            Some(reference) => self.control_plane(cx, reference)?,
            None => Err(Lookup::Missing),
        };
        let descendants = || {
            Some(Descendants {
                deployments: data(&deployments)?,
                pools: data(&pools)?,
                sets: data(&sets)?,
                machines: data(&machines)?,
            })
        };
        let mut inputs = Inputs {
            cluster: &cluster,
            descendants: descendants(),
            control_plane: match &control_plane {
                Ok((object, contract)) => Lookup::Found(object, *contract),
                Err(none) => *none,
            },
            class: class.as_ref().map(|class| &class.data),
            beside_upstream: match upstream {
                Upstream::Auto => cluster.has_upstream_finalizer,
                Upstream::Present => true,
                Upstream::Absent => false,
            },
            release: Release::Since14,
            now: cx.now(),
        };
        if needs_release(&inputs) {
            inputs.release = release(cx)?;
        }
        let decision = decide(&inputs, concessions);
        Ok(intents(&cluster, decision).write_all(warning(&cluster, &control_plane)))
    }

    fn control_plane(&self, cx: &Context, reference: &ControlPlaneRef) -> Result<Found, Halt> {
        let crd = match self.crd(cx, reference)? {
            Ok(crd) => crd,
            Err(none) => return Ok(Err(none)),
        };
        let Some((contract, version)) = &crd.contract else { return Ok(Err(Lookup::NoContract)) };
        let read = || {
            let feed = Feed::new(&format!("{}/{version}", reference.group), &reference.kind);
            let store = cx.store(&self.control_planes, &feed)?;
            Ok(match cx.get(&store, &Key::new(cx.key().namespace(), &reference.name))? {
                Some(object) => Ok((object, *contract)),
                None if cx.served(&store)?.is_none() => Err(Lookup::NotInstalled),
                None => Err(Lookup::Missing),
            })
        };
        Ok(readable(read())?.unwrap_or(Err(Lookup::Refused)))
    }

    /// Finds the CRD of a kind. Its metadata holds the plural but not the kind.
    fn crd(
        &self,
        cx: &Context,
        reference: &ControlPlaneRef,
    ) -> Result<Result<Arc<Object<Crd>>, Lookup<'static>>, Halt> {
        for name in crd_names(&reference.group, &reference.kind) {
            match readable(cx.get(&self.crds, &name.into()))? {
                Some(Some(crd)) => return Ok(Ok(crd)),
                Some(None) => {}
                None => return Ok(Err(Lookup::Refused)),
            }
        }
        // The plural may be irregular, and then only the whole CRD tells.
        let mut otherwise = Lookup::NotInstalled;
        for crd in cx.list(&self.crds, BY_GROUP, &reference.group)? {
            match cx.ask(Intent::get(crd.target()))?.map(|done| done.object) {
                Ok(Some(whole)) if whole["spec"]["names"]["kind"] == reference.kind => return Ok(Ok(crd)),
                Ok(Some(_)) => {}
                Err(refusal) if refusal.code == Code::NotFound => {}
                Ok(None) | Err(_) => otherwise = Lookup::Refused,
            }
        }
        Ok(Err(otherwise))
    }
}

/// Tells the release by the schema of Clusters, which the feed of CRDs does not have.
fn release(cx: &Context) -> Result<Release, Halt> {
    let crd =
        Target::new("apiextensions.k8s.io/v1", "CustomResourceDefinition", "", &format!("clusters.{GROUP}"));
    let crd = cx.ask(Intent::get(crd))?.ok().and_then(|done| done.object).unwrap_or_default();
    let served =
        crd["spec"]["versions"].as_array().and_then(|all| all.iter().find(|it| it["name"] == VERSION));
    let counters = served
        .and_then(|it| it.pointer("/schema/openAPIV3Schema/properties/status/properties/workers/properties"));
    Ok(if counters.is_some_and(|fields| fields["versions"].is_null()) {
        Release::Before14
    } else {
        Release::Since14
    })
}

fn feed(kind: &str) -> Feed {
    Feed::new(&format!("{GROUP}/{VERSION}"), kind)
}

fn descendants<T: Data>(worker: &mut Worker, kind: &str, cluster: fn(&T) -> Option<&str>) -> Store<T> {
    let key = move |object: &Object<T>| cluster(object).map(|name| Key::new(&object.namespace, name));
    worker.feed(feed(kind)).index(BY_CLUSTER, key).build()
}

/// `None` for what will stay unknown until somebody acts: a forbidden feed, or an object too large for the
/// bus. The status has to show that. A feed that is syncing or stalled makes the key wait instead, so that
/// neither a restart nor an outage of the pipeline writes anything.
fn readable<T>(read: Result<T, Unknown>) -> Result<Option<T>, Unknown> {
    match read {
        Err(Unknown { state: FeedState::Forbidden | FeedState::Live, .. }) => Ok(None),
        other => other.map(Some),
    }
}

fn data<T>(objects: &Option<Vec<Arc<Object<T>>>>) -> Option<Vec<&T>> {
    Some(objects.as_ref()?.iter().map(|object| &object.data).collect())
}

fn intents(cluster: &Object<Cluster>, Decision { patch, crowded_out, conceded, again_in }: Decision) -> Plan {
    let write = patch.map(|patch| {
        cluster
            .patch_status(json!({"status": patch.status}))
            .because(format!("new {}", patch.changed.join(", ")))
    });
    let plan = Plan::none().write_all(write).write_if(!crowded_out.is_empty(), || {
        let message = format!("status.conditions is full, so it lacks {}", crowded_out.join(", "));
        cluster.warning("TooManyConditions", &message)
    });
    let plan = plan.write_if(!conceded.is_empty(), || {
        let fields = conceded.join(", ");
        let message = format!("Cluster API's controller has replaced what cluster-aggregator computes for {fields}, so that is left as it is");
        cluster.warning("YieldedToClusterAPI", &message)
    });
    again_in.into_iter().fold(plan, Plan::again_in)
}

/// Explains the one `InternalError` whose cause is in no log.
fn warning(cluster: &Object<Cluster>, control_plane: &Found) -> Option<Intent> {
    let ControlPlaneRef { group, kind, .. } = cluster.control_plane_ref.as_ref()?;
    matches!(control_plane, Err(Lookup::NoContract)).then(|| {
        let message = format!(
            "the CRD of {kind}.{group} needs the label {GROUP}/v1beta2 or {GROUP}/v1beta1, with its API version as the value"
        );
        cluster.warning("ControlPlaneHasNoContract", &message)
    })
}
