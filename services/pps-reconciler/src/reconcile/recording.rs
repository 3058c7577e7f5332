//! The pass over a PersistentPodState: its records, and what an operator must know about them.

use std::time::Duration;

use kubebus_runtime::{Context, Halt, Intent, Key, Object, Plan, Target};
use serde_json::json;

use super::target::{TargetReader, TargetState};
use super::{INDIRECT, RECHECK, indirect_ownership};
use crate::feeds::{BY_OWNER, Feeds};
use crate::objects::{Pod, Strings};
use crate::records::{self, Active};
use crate::state::{Record, Records, State, Status, Topology};
use crate::whitelist::CONFIG_MAP;

/// How often a workload that no feed follows is read.
const POLL: Duration = Duration::from_secs(30);
/// How many pods one pass gets afresh. Its write brings on the next pass.
const MAX_CONFIRMATIONS: usize = 32;
/// How many stranded pods one pass reports, since a lost zone may strand thousands.
const MAX_REPORTS: usize = 16;

struct Pass<'a> {
    cx: &'a Context,
    feeds: &'a Feeds,
    state: &'a Object<State>,
}

pub(super) fn reconcile(cx: &Context, feeds: &Feeds) -> Result<Plan, Halt> {
    let Some(state) = cx.get(&feeds.states, cx.key())? else { return Ok(Plan::none()) };
    let pass = Pass { cx, feeds, state: &state };
    let Some(reader) = TargetReader::new(cx, feeds, &state.spec.target)? else {
        let message = format!("the whitelist in {CONFIG_MAP} is malformed, so the records stay as they are");
        return Ok(state.warning("InvalidWhitelist", &message).into());
    };
    let mut plan = Plan::none();
    if let Some(message) = reader.unsupported() {
        plan = plan.write(state.warning("KindNotWhitelisted", &message)).again_in(POLL);
    }
    if state.spec.has_lost_keys() {
        let message = "its label keys were stored at another API version and cannot be read, so new pods are not \
                       pinned; apply it again at the stored version";
        plan = plan.write(state.warning("KeysLost", message));
    }

    let mut target = reader.read(false)?;
    let mut records = pass.records(&target, &[])?;
    if !records::forgotten(&state.status.records, &records).is_empty() {
        target = reader.read(true)?;
        let confirmed = pass.confirmed_records(&target)?;
        if confirmed != records {
            plan = plan.again_in(RECHECK);
        }
        records = confirmed;
    }
    if let TargetState::Unreadable(cause) = target {
        let message = format!("cannot read {}, so the records stay as they are: {cause}", state.spec.target);
        return Ok(plan.write(state.warning("KindUnreadable", &message)).again_in(POLL));
    }

    let mut events = pass.stranded(&records);
    events.extend(pass.unpinned(&records));
    if let TargetState::Present { uid, .. } = &target {
        let delegate = feeds.delegate_of(cx, &state.spec.target, uid);
        events.extend(delegate.map(|_| state.warning(INDIRECT, &indirect_ownership(&state.spec.target))));
    }
    let status = Status { observed_generation: state.metadata.generation, records };
    let write = records::status_patch(&state.status, &status)
        .map(|patch| state.patch_status(json!({"status": patch})).because("its records are out of date"));
    Ok(plan.write_all(write).write_all(events))
}

impl Pass<'_> {
    /// The records by the caches, but with the pods named in `afresh` read from the API server.
    fn records(&self, target: &TargetState, afresh: &[&str]) -> Result<Records, Halt> {
        let Self { cx, feeds, state } = *self;
        let (uid, wanted) = match target {
            TargetState::Present { uid, wanted } => (uid, wanted.as_ref()),
            // Either it is about to be collected, or it was orphaned and waits to be adopted.
            TargetState::Missing if state.is_generated() => return Ok(state.status.records.clone()),
            TargetState::Missing | TargetState::Terminating => return Ok(Records::new()),
            TargetState::Unreadable(_) => return Ok(state.status.records.clone()),
        };
        let mut pods = cx.list(&feeds.pods, BY_OWNER, uid)?;
        pods.retain(|pod| pod.namespace == state.namespace && !afresh.contains(&pod.name.as_str()));
        for name in afresh {
            let pod = Target::new("v1", "Pod", &state.namespace, name);
            // Anyone who may edit the status can add a record whose name is not valid for a pod.
            if !name.is_empty() && pod.validate().is_ok() {
                pods.extend(cx.fresh(pod)?.map(Into::into));
            }
        }
        let active = pods.iter().filter(|pod| pod.is_active_in(uid));
        let active: Active = active.map(|pod| (pod.name.clone(), self.observe(pod))).collect();
        Ok(records::update(&state.spec, &state.status.records, wanted, &active))
    }

    fn observe(&self, pod: &Pod) -> Option<Record> {
        // A read that fails is tracked too, so the pod is recorded as soon as its node can be read.
        let node = self.cx.get(&self.feeds.nodes, &pod.ready_on()?.into()).ok()??;
        Some(records::observe(&self.state.spec, pod, &node))
    }

    /// Like [`Self::records`], but a record is dropped or moved only once its pod has been read afresh.
    fn confirmed_records(&self, target: &TargetState) -> Result<Records, Halt> {
        let old = &self.state.status.records;
        let cached = self.records(target, &[])?;
        if !matches!(target, TargetState::Present { .. }) {
            return Ok(cached);
        }
        let mut afresh = records::forgotten(old, &cached);
        afresh.truncate(MAX_CONFIRMATIONS);
        let mut records = self.records(target, &afresh)?;
        for name in records::forgotten(old, &records).into_iter().filter(|name| !afresh.contains(name)) {
            records.extend(old.get(name).map(|record| (name.to_owned(), record.clone())));
        }
        Ok(records)
    }

    /// Events about required pins that no node satisfies, on the PersistentPodState and on any pod that waits.
    fn stranded(&self, records: &Records) -> Vec<Intent> {
        let Self { cx, feeds, state } = *self;
        let pins = records.iter().map(|(name, record)| (name, record, record.required_labels(&state.spec)));
        let stranded = pins.filter(|(_, record, pin)| !pin.is_empty() && !self.has_node_for(record, pin));
        let mut events = Vec::new();
        for (name, _, pin) in stranded.take(MAX_REPORTS) {
            let labels = Vec::from_iter(pin.iter().map(|(key, value)| format!("{key}={value}"))).join(",");
            let patch = json!({"status": {"podStates": {name: null}}});
            let message = format!(
                "pod {name} is pinned to {labels}, which no node has. To let it start elsewhere, drop its record and \
                 then delete the pod: kubectl -n {} patch persistentpodstate {} --subresource=status --type=merge -p '{patch}'",
                state.namespace, state.name
            );
            events.push(state.warning("PinnedNodeGone", &message));
            let pod = cx.get(&feeds.pods, &Key::new(&state.namespace, name)).ok().flatten();
            let waiting = pod.filter(|pod| pod.spec.node_name.is_empty());
            events.extend(waiting.map(|pod| pod.warning("PinnedNodeGone", &message)));
        }
        events
    }

    /// An Event for each required label that a record lacks, since no pin is made of that.
    fn unpinned(&self, records: &Records) -> Vec<Intent> {
        let required = self.state.spec.required.iter().flat_map(Topology::usable_keys);
        let lacking = required.filter_map(|key| {
            let (pod, record) = records.iter().find(|(_, record)| !record.labels.contains_key(key))?;
            let node = &record.node_name;
            let message = format!("pod {pod} is not pinned by the required label {key}, which was not found on its node {node}; check the spelling, or label the node");
            Some(self.state.warning("RequiredLabelMissing", &message))
        });
        lacking.take(MAX_REPORTS).collect()
    }

    /// Whether some node satisfies `pin`. While the nodes cannot be read, one is assumed to.
    fn has_node_for(&self, record: &Record, pin: &Strings) -> bool {
        let Self { cx, feeds, .. } = *self;
        let recorded = cx.get(&feeds.nodes, &record.node_name.as_str().into());
        recorded.is_ok_and(|node| node.is_some_and(|node| node.satisfies(pin)))
            || cx.all(&feeds.nodes).ok().is_none_or(|nodes| nodes.iter().any(|node| node.satisfies(pin)))
    }
}
