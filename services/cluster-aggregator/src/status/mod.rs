//! Decides a Cluster's status: objects and the time in, one merge patch out. Start at [`decide`].
//!
//! "Upstream" is Cluster API's own Cluster controller. Where it also runs, any difference from its output,
//! even one byte of a message, is undone by it. So the wording here is upstream's, each deliberate difference
//! gives way when [`Inputs::beside_upstream`] is set, and [`concessions`] deals with those that nobody foresaw.

mod available;
mod concessions;
mod control_plane;
mod counters;
mod merge;
mod message;
mod patch;
mod rank;
mod rollups;
#[cfg(test)]
mod tests;
pub(crate) mod versions;

use std::time::Duration;

use jiff::Timestamp;

use crate::contract::Contract;
use crate::objects::{Cluster, ClusterClass, Condition, ControlPlane, Machine, MachineGroup, Status};
pub(crate) use concessions::Concessions;
use patch::Patch;

/// The objects that carry a Cluster's label, in any order.
#[derive(Debug, Default)]
pub(crate) struct Descendants<'a> {
    pub deployments: Vec<&'a MachineGroup>,
    pub pools: Vec<&'a MachineGroup>,
    pub sets: Vec<&'a MachineGroup>,
    pub machines: Vec<&'a Machine>,
}

/// What a Cluster's `controlPlaneRef` leads to.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Lookup<'a> {
    Found(&'a ControlPlane, Contract),
    /// There is no such object, or no reference.
    Missing,
    /// Its kind has no CRD, so it has no objects.
    NotInstalled,
    /// Its CRD names no contract, so there is no telling how to read it.
    NoContract,
    /// It is forbidden to us, or too large for the bus. It may well be healthy.
    Refused,
}

impl Lookup<'_> {
    fn is_unreadable(self) -> bool {
        matches!(self, Self::NoContract | Self::Refused)
    }
}

/// Everything that a Cluster's status depends on.
#[derive(Debug)]
pub(crate) struct Inputs<'a> {
    pub cluster: &'a Cluster,
    /// `None` if one of their kinds is forbidden, or one of them is too large for the bus.
    pub descendants: Option<Descendants<'a>>,
    pub control_plane: Lookup<'a>,
    /// `None` if the Cluster names no class, or one that cannot be had.
    pub class: Option<&'a ClusterClass>,
    /// Whether upstream writes this Cluster's status too.
    pub beside_upstream: bool,
    pub release: Release,
    pub now: Timestamp,
}

/// The release of Cluster API that the Cluster's CRD is from, as far as that matters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Release {
    /// v1.11 to v1.13 have no `versions`, and leave MachinePools out of `status.workers`.
    Before14,
    Since14,
}

/// What to do about one Cluster.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Decision {
    /// `None` if the status is already right.
    pub patch: Option<Patch>,
    /// Conditions that do not fit, because those of others fill the list.
    pub crowded_out: Vec<&'static str>,
    /// Fields on which upstream has turned out to disagree.
    pub conceded: Vec<&'static str>,
    /// When the status changes by the passing of time alone.
    pub again_in: Option<Duration>,
}

/// The conditions that were computed, by type. A type that is not among them is left as it is.
type Derived = Vec<(&'static str, Condition)>;

pub(crate) fn decide(inputs: &Inputs, concessions: &mut Concessions) -> Decision {
    let Inputs { cluster, beside_upstream, now, .. } = *inputs;
    if cluster.paused || (beside_upstream && upstream_would_disagree(inputs)) {
        *concessions = Concessions::default();
        return Decision::default();
    }
    let mut derived = conditions(inputs);
    let [mut workers, mut control_plane] = counters::blocks(inputs, inputs.release);
    if beside_upstream {
        derived.retain(|(name, wanted)| {
            let is_stored = patch::is_stored(cluster, name, wanted);
            let value = (cluster.generation, wanted.status, &wanted.reason, &wanted.message);
            !concessions.leaves(name, &value, is_stored, now)
        });
        for (name, block, stored) in [
            ("workers", &mut workers, &cluster.workers),
            ("controlPlane", &mut control_plane, &cluster.control_plane),
        ] {
            block.take_if(|wanted| concessions.leaves(name, wanted, wanted == stored, now));
        }
    } else {
        *concessions = Concessions::default();
    }
    let (patch, crowded_out) = patch::build(inputs, workers, control_plane, derived);
    let (conceded, report_in) = concessions.report(now);
    let again_in = rollups::grace_left(inputs).into_iter().chain(report_in).min();
    Decision { patch, crowded_out, conceded, again_in }
}

/// Whether the release is unknown, and makes a difference. A Cluster that has `versions` shows it by that.
pub(crate) fn needs_release(inputs: &Inputs) -> bool {
    let Cluster { workers, control_plane, .. } = inputs.cluster;
    workers.versions.is_empty()
        && control_plane.versions.is_empty()
        && counters::blocks(inputs, Release::Before14) != counters::blocks(inputs, Release::Since14)
}

fn conditions(inputs: &Inputs) -> Derived {
    let mut derived = rollups::conditions(inputs);
    derived.extend(control_plane::available(inputs).map(|condition| ("ControlPlaneAvailable", condition)));
    derived
        .extend(control_plane::initialized(inputs).map(|condition| ("ControlPlaneInitialized", condition)));
    // `Available` quotes the others as they will be stored, so they are made to fit first.
    for (_, condition) in &mut derived {
        patch::fit(condition, inputs.beside_upstream);
    }
    if let Some(mut condition) = available::available(inputs, &derived) {
        patch::fit(&mut condition, inputs.beside_upstream);
        derived.push(("Available", condition));
    }
    derived
}

/// Whether upstream sees this Cluster so differently that the whole status is best left to it.
fn upstream_would_disagree(inputs: &Inputs) -> bool {
    let cluster = inputs.cluster;
    // Upstream reads nothing below a topology until both references are set.
    let has_references = cluster.control_plane_ref.is_some() && cluster.has_infrastructure_ref;
    let waits_for_topology = cluster.has_topology() && !has_references && !cluster.deleting;
    let fails_on_control_plane = match inputs.control_plane {
        // It makes the Cluster the controller of a topology's control plane.
        Lookup::Found(object, contract) => {
            object.has_mistyped_field(contract)
                || (cluster.has_topology() && object.has_another_controller(&cluster.name))
        }
        // It can read what is forbidden to us, and it counts a missing CRD as an error.
        Lookup::Refused | Lookup::NotInstalled => true,
        Lookup::Missing | Lookup::NoContract => false,
    };
    waits_for_topology || fails_on_control_plane || inputs.descendants.is_none()
}

fn internal_error() -> Condition {
    Condition::new(Status::Unknown, "InternalError", "Please check controller logs for errors")
}
