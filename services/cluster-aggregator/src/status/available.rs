//! `Available`, which sums up the Cluster's own conditions.

use super::rank::Rank;
use super::{Derived, Inputs, internal_error, message};
use crate::objects::{Cluster, Condition, Gate, Polarity, Status};

const BUILT_IN: [&str; 6] = [
    "Deleting",
    "RemoteConnectionProbe",
    "InfrastructureReady",
    "ControlPlaneAvailable",
    "WorkersAvailable",
    "TopologyReconciled",
];

/// `None`, which leaves the condition as it is, if the Cluster's class cannot be had.
pub(super) fn available(inputs: &Inputs, derived: &Derived) -> Option<Condition> {
    let cluster = inputs.cluster;
    let class_gates = if cluster.has_topology() { inputs.class?.gates.as_slice() } else { &[] };
    let gates = cluster.gates.as_deref().unwrap_or(class_gates);
    if gates.iter().any(|gate| gate.condition == "Available") {
        return Some(internal_error());
    }
    let read = |name| {
        let fresh = derived.iter().find(|(kind, _)| *kind == name).map(|(_, condition)| condition.clone());
        let condition = match fresh.or_else(|| cluster.condition(name)) {
            Some(condition) => condition,
            None if name == "TopologyReconciled" && !cluster.has_topology() => return None,
            None => Condition::new(Status::Unknown, "", "Condition not yet reported"),
        };
        Some((name, rank(cluster, gates, name, &condition), condition))
    };
    let parts: Vec<_> = order(gates).into_iter().filter_map(read).collect();
    let worst = parts.iter().map(|(_, rank, _)| *rank).min().unwrap_or(Rank::Fine);
    let is_listed = |rank, condition: &Condition| match worst {
        Rank::Fine => !condition.message.is_empty(),
        _ => rank != Rank::Fine,
    };
    let lines: Vec<_> = parts
        .iter()
        .filter(|(_, rank, condition)| is_listed(*rank, condition))
        .map(|(name, _, condition)| match condition.message.as_str() {
            "" => format!("* {name}: {}", condition.reason),
            text => format!("* {name}:{}", message::body(text)),
        })
        .collect();
    let reason = worst.reason("Available", Polarity::Positive);
    Some(Condition::new(worst.status(Polarity::Positive), &reason, lines.join("\n")))
}

/// The built-in types and then the gates. A type that is named twice stands where it is named last.
fn order(gates: &[Gate]) -> Vec<&str> {
    let mut names = BUILT_IN.to_vec();
    for gate in gates {
        names.retain(|name| *name != gate.condition);
        names.push(&gate.condition);
    }
    names
}

fn rank(cluster: &Cluster, gates: &[Gate], name: &str, condition: &Condition) -> Rank {
    let reason = condition.reason.as_str();
    let is_expected = match name {
        "InfrastructureReady" | "ControlPlaneAvailable" => {
            cluster.deleting && matches!(reason, "ObjectDeleted" | "ObjectDoesNotExist")
        }
        "TopologyReconciled" => {
            condition.status == Status::False
                && !matches!(reason, "ReconcileFailed" | "ClusterClassNotReconciled")
        }
        _ => false,
    };
    let is_negative = name == "Deleting"
        || gates.iter().any(|gate| gate.condition == name && gate.polarity == Polarity::Negative);
    match (is_expected, is_negative) {
        (true, _) => Rank::Fine,
        (_, true) => Rank::of(condition.status, Polarity::Negative),
        (_, false) => Rank::of(condition.status, Polarity::Positive),
    }
}
