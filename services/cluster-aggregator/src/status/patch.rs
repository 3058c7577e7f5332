//! Turns what was computed into one JSON merge patch that the schema accepts, or into none.
//!
//! Server-side apply would not do: it cannot clear a counter that another manager has written too. A merge
//! patch replaces the whole condition list, so it is only safe under a resourceVersion precondition.

use serde_json::{Map, Value, json};

use super::{Derived, Inputs};
use crate::objects::{Cluster, Condition, Counters, time::GO_ZERO};

/// The limits of the Cluster's schema.
const MAX_CONDITIONS: usize = 32;
const MAX_MESSAGE: usize = 32_768;
const MAX_REASON: usize = 1024;

/// Upstream's order. The empty name stands for all other types.
const ORDER: [&str; 18] = [
    "Available",
    "RemoteConnectionProbe",
    "InfrastructureReady",
    "ControlPlaneInitialized",
    "ControlPlaneAvailable",
    "WorkersAvailable",
    "TopologyReconciled",
    "RollingOut",
    "Remediating",
    "ScalingDown",
    "ScalingUp",
    "ControlPlaneMachinesReady",
    "WorkerMachinesReady",
    "ControlPlaneMachinesUpToDate",
    "WorkerMachinesUpToDate",
    "",
    "Paused",
    "Deleting",
];

/// A change to a Cluster's status.
#[derive(Debug, PartialEq)]
pub(crate) struct Patch {
    /// The merge patch for `status`.
    pub status: Value,
    /// The counter blocks and conditions that it changes.
    pub changed: Vec<&'static str>,
}

/// Makes a condition acceptable to the schema, which would otherwise refuse the whole write.
pub(super) fn fit(condition: &mut Condition, beside_upstream: bool) {
    let message = &mut condition.message;
    let end = if beside_upstream {
        // The API server counts characters, so upstream can store more bytes, and we have to agree with it.
        message.char_indices().nth(MAX_MESSAGE).map_or(message.len(), |(end, _)| end)
    } else {
        message.floor_char_boundary(MAX_MESSAGE)
    };
    message.truncate(end);
    if !is_valid_reason(&condition.reason) {
        condition.reason = "InvalidReasonReported".to_owned();
    }
}

fn is_valid_reason(reason: &str) -> bool {
    reason.len() <= MAX_REASON
        && reason.starts_with(|c: char| c.is_ascii_alphabetic())
        && reason.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | ',' | ':'))
        && !reason.ends_with([',', ':'])
}

/// The patch if anything differs, and the conditions for which the list has no room.
pub(super) fn build(
    inputs: &Inputs,
    workers: Option<Counters>,
    control_plane: Option<Counters>,
    mut derived: Derived,
) -> (Option<Patch>, Vec<&'static str>) {
    let cluster = inputs.cluster;
    let mut status = Map::new();
    let mut changed = Vec::new();
    let mut crowded_out = Vec::new();
    for (name, new, old) in
        [("controlPlane", control_plane, &cluster.control_plane), ("workers", workers, &cluster.workers)]
    {
        let Some(new) = new else { continue };
        if new != *old {
            changed.push(name);
        }
        status.insert(name.to_owned(), block(&new));
    }
    let mut list = cluster.conditions.clone();
    let changed_blocks = changed.len();
    derived.sort_by_key(|(name, _)| place(name));
    for (name, condition) in derived {
        let is_full = list.len() >= MAX_CONDITIONS;
        match list.iter_mut().find(|entry| entry["type"] == name) {
            Some(old) if is_current(old, &condition, cluster.generation) => continue,
            Some(old) => *old = entry(name, &condition, Some(old), inputs),
            None if is_full => {
                crowded_out.push(name);
                continue;
            }
            None => list.push(entry(name, &condition, None, inputs)),
        }
        changed.push(name);
    }
    if changed.is_empty() {
        return (None, crowded_out);
    }
    if changed.len() > changed_blocks {
        list.sort_by_cached_key(|entry| {
            let name = entry["type"].as_str().unwrap_or_default();
            (place(name), name.to_owned())
        });
        status.insert("conditions".to_owned(), list.into());
    }
    (Some(Patch { status: status.into(), changed }), crowded_out)
}

fn place(name: &str) -> Option<usize> {
    let position = |name| ORDER.iter().position(|known| *known == name);
    position(name).or_else(|| position(""))
}

/// `null` clears a counter. Fields that are not named, such as `upgradePlan`, stay.
fn block(counters: &Counters) -> Value {
    let versions = counters.versions.iter().map(|count| match count.replicas {
        0 => json!({"version": count.version}),
        replicas => json!({"version": count.version, "replicas": replicas}),
    });
    json!({
        "desiredReplicas": counters.desired,
        "replicas": counters.replicas,
        "readyReplicas": counters.ready,
        "availableReplicas": counters.available,
        "upToDateReplicas": counters.up_to_date,
        "versions": (!counters.versions.is_empty()).then(|| versions.collect::<Value>()),
    })
}

pub(super) fn is_stored(cluster: &Cluster, name: &str, wanted: &Condition) -> bool {
    cluster.conditions.iter().any(|old| old["type"] == name && is_current(old, wanted, cluster.generation))
}

fn is_current(old: &Value, new: &Condition, generation: i64) -> bool {
    old["status"] == new.status.as_ref()
        && old["reason"] == new.reason
        && old["message"] == new.message
        && old["observedGeneration"] == generation
}

fn entry(name: &str, new: &Condition, old: Option<&Value>, inputs: &Inputs) -> Value {
    let kept =
        old.filter(|old| old["status"] == new.status.as_ref()).and_then(|old| old.get("lastTransitionTime"));
    // An offset can carry a time out of the years that RFC 3339 can write in UTC.
    let copied = new.since.filter(|since| *since >= GO_ZERO);
    let moved = || copied.unwrap_or(inputs.now).strftime("%Y-%m-%dT%H:%M:%SZ").to_string().into();
    json!({
        "type": name,
        "status": new.status.as_ref(),
        "reason": new.reason,
        "message": new.message,
        "observedGeneration": inputs.cluster.generation,
        "lastTransitionTime": kept.cloned().unwrap_or_else(moved),
    })
}
