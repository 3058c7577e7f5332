//! The pass over a PersistentPodState: its records, and what an operator must know about them.

use std::time::Duration;

use kubebus_runtime::{Context, Halt, Intent, Key, Object, Plan, Target};
use serde_json::json;

use super::RECHECK;
use super::target::{Lookout, Sight};
use crate::feeds::{BY_OWNER, Feeds};
use crate::objects::{Pod, Strings};
use crate::records::{self, Active};
use crate::state::{Record, Records, State, Status};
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
    let Some(lookout) = Lookout::new(cx, feeds, &state.spec.target)? else {
        let message = format!("the whitelist in {CONFIG_MAP} is malformed, so the records stay as they are");
        return Ok(state.warning("InvalidWhitelist", &message).into());
    };
    let mut plan = Plan::none();
    if let Some(message) = lookout.unsupported() {
        plan = plan.write(state.warning("KindNotWhitelisted", &message)).again_in(POLL);
    }
    if state.spec.has_lost_keys() {
        let message = "its label keys were stored at another API version and cannot be read, so new pods are not \
                       pinned; apply it again at the stored version";
        plan = plan.write(state.warning("KeysLost", message));
    }

    let mut sight = lookout.look(false)?;
    let mut records = pass.records(&sight, &[])?;
    if !records::forgotten(&state.status.records, &records).is_empty() {
        sight = lookout.look(true)?;
        let confirmed = pass.confirmed_records(&sight)?;
        if confirmed != records {
            plan = plan.again_in(RECHECK);
        }
        records = confirmed;
    }
    if let Sight::Unreadable(cause) = sight {
        let message = format!("cannot read {}, so the records stay as they are: {cause}", state.spec.target);
        return Ok(plan.write(state.warning("KindUnreadable", &message)).again_in(POLL));
    }

    let stranded = pass.stranded(&records);
    let status = Status { observed_generation: state.metadata.generation, records };
    let write = records::status_patch(&state.status, &status)
        .map(|patch| state.patch_status(json!({"status": patch})).because("its records are out of date"));
    Ok(plan.write_all(write).write_all(stranded))
}

impl Pass<'_> {
    /// The records by the caches, but with the pods named in `afresh` read from the API server.
    fn records(&self, sight: &Sight, afresh: &[&str]) -> Result<Records, Halt> {
        let Self { cx, feeds, state } = *self;
        let (uid, wanted) = match sight {
            Sight::Here { uid, wanted } => (uid, wanted.as_ref()),
            Sight::Gone => return Ok(Records::new()),
            Sight::Unreadable(_) => return Ok(state.status.records.clone()),
        };
        let mut pods = cx.list(&feeds.pods, BY_OWNER, uid)?;
        pods.retain(|pod| pod.namespace == state.namespace && !afresh.contains(&pod.name.as_str()));
        for name in afresh {
            let target = Target::new("v1", "Pod", &state.namespace, name);
            // Anyone who may edit the status can name a record what no pod could be called.
            if !name.is_empty() && target.validate().is_ok() {
                pods.extend(cx.fresh(target)?.map(Into::into));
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

    /// The records, of which none has gone or moved on the word of the pod feed alone.
    fn confirmed_records(&self, sight: &Sight) -> Result<Records, Halt> {
        let old = &self.state.status.records;
        let cached = self.records(sight, &[])?;
        if !matches!(sight, Sight::Here { .. }) {
            return Ok(cached);
        }
        let mut afresh = records::forgotten(old, &cached);
        afresh.truncate(MAX_CONFIRMATIONS);
        let mut records = self.records(sight, &afresh)?;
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

    /// Unknown nodes count as there.
    fn has_node_for(&self, record: &Record, pin: &Strings) -> bool {
        let Self { cx, feeds, .. } = *self;
        let recorded = cx.get(&feeds.nodes, &record.node_name.as_str().into());
        recorded.is_ok_and(|node| node.is_some_and(|node| node.satisfies(pin)))
            || cx.all(&feeds.nodes).ok().is_none_or(|nodes| nodes.iter().any(|node| node.satisfies(pin)))
    }
}
