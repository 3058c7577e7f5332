//! `ControlPlaneAvailable` and `ControlPlaneInitialized`. `None` leaves a condition as it is.

use super::{Inputs, Lookup, internal_error};
use crate::contract::Contract;
use crate::objects::{Cluster, Condition, ControlPlane, Status};

pub(super) fn available(inputs: &Inputs) -> Option<Condition> {
    let cluster = inputs.cluster;
    let Some(reference) = &cluster.control_plane_ref else {
        // A Cluster may have no control plane object at all. Upstream calls that an internal error.
        return cluster.has_topology().then(|| waiting_for_topology(cluster, Status::False));
    };
    let kind = &reference.kind;
    match inputs.control_plane {
        Lookup::Found(object, contract) => reported(inputs, kind, object, contract),
        Lookup::NoContract | Lookup::Refused => Some(internal_error()),
        Lookup::Missing | Lookup::NotInstalled if cluster.initialized => {
            let when = if cluster.deleting { "" } else { " while the cluster still exists" };
            Some(Condition::new(Status::False, "ObjectDeleted", format!("{kind} has been deleted{when}")))
        }
        Lookup::Missing | Lookup::NotInstalled => Some(does_not_exist(kind, Status::False)),
    }
}

fn reported(inputs: &Inputs, kind: &str, object: &ControlPlane, contract: Contract) -> Option<Condition> {
    let conditions = match &object.conditions {
        Ok(conditions) => conditions,
        // The wording of the error depends on the Go release that upstream was built with.
        Err(_) if inputs.beside_upstream => return None,
        Err(invalid) => {
            return Some(Condition::new(Status::Unknown, "InvalidConditionReported", invalid.describe(kind)));
        }
    };
    if let Some(source) = conditions.get("Available") {
        let reason = match (source.reason.as_str(), source.status) {
            ("" | "NoReasonReported", Status::True) => "Available",
            ("", _) => "NoReasonReported",
            (reason, _) => reason,
        };
        return Some(Condition { reason: reason.to_owned(), ..source.clone() });
    }
    // Upstream first sets the Cluster's `controlPlaneInitialized`. We do not write it, so we work it out.
    Some(if inputs.cluster.initialized || (object.is_initialized(contract) && !object.terminating) {
        Condition::new(Status::True, "Available", "")
    } else {
        let message = format!("{kind} status.initialization.controlPlaneInitialized is false");
        Condition::new(Status::False, "NotAvailable", message)
    })
}

pub(super) fn initialized(inputs: &Inputs) -> Option<Condition> {
    let cluster = inputs.cluster;
    if cluster.condition("ControlPlaneInitialized").is_some_and(|old| old.status == Status::True) {
        return None;
    }
    let verdict = |initialized, otherwise: &str| match initialized {
        true => Condition::new(Status::True, "Initialized", ""),
        false => Condition::new(Status::False, "NotInitialized", otherwise),
    };
    Some(match (&cluster.control_plane_ref, inputs.control_plane) {
        (None, _) if cluster.has_topology() => waiting_for_topology(cluster, Status::Unknown),
        (None, _) => inputs.descendants.as_ref().map_or_else(internal_error, |all| {
            let has_node = all.machines.iter().any(|machine| machine.in_control_plane && machine.has_node);
            verdict(has_node, "Waiting for the first control plane machine to have status.nodeRef set")
        }),
        (Some(_), Lookup::Found(object, contract)) => {
            verdict(object.is_initialized(contract), "Control plane not yet initialized")
        }
        // Upstream tells missing from unreadable by the infrastructure object, which we do not read.
        (Some(_), _) if inputs.beside_upstream => return None,
        (Some(_), Lookup::NoContract | Lookup::Refused) => internal_error(),
        (Some(reference), Lookup::Missing | Lookup::NotInstalled) => {
            does_not_exist(&reference.kind, Status::Unknown)
        }
    })
}

fn waiting_for_topology(cluster: &Cluster, status: Status) -> Condition {
    let message = if cluster.deleting { "" } else { "Waiting for cluster topology to be reconciled" };
    Condition::new(status, "ObjectDoesNotExist", message)
}

fn does_not_exist(kind: &str, status: Status) -> Condition {
    Condition::new(status, "ObjectDoesNotExist", format!("{kind} does not exist"))
}
