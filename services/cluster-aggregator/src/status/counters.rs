//! `status.workers` and `status.controlPlane`. `None` leaves a block as it is.

use super::{Inputs, Lookup, Release, versions};
use crate::objects::{Counters, Machine, Status, VersionCount};

/// The workers' block, and the control plane's.
pub(super) fn blocks(inputs: &Inputs, release: Release) -> [Option<Counters>; 2] {
    let cluster = inputs.cluster;
    [(workers(inputs, release), &cluster.workers), (control_plane(inputs), &cluster.control_plane)].map(
        |(block, stored)| {
            let mut block = block?;
            if release == Release::Before14 {
                block.versions.clear();
            } else if inputs.beside_upstream && versions::are_equivalent(&block.versions, &stored.versions) {
                block.versions.clone_from(&stored.versions);
            }
            Some(block)
        },
    )
}

fn workers(inputs: &Inputs, release: Release) -> Option<Counters> {
    let all = inputs.descendants.as_ref()?;
    let pools =
        if inputs.beside_upstream && release == Release::Before14 { Vec::new() } else { all.pools.clone() };
    // The other sets and Machines are already in the counters of their owners.
    let sets = all.sets.iter().copied().filter(|set| set.stand_alone).collect();
    let machines = all.machines.iter().copied().filter(|machine| machine.stand_alone && machine.is_worker());
    let mut parts = Vec::new();
    for mut groups in [pools, all.deployments.clone(), sets] {
        // Versions that cannot be compared keep the order in which they are met.
        groups.sort_by_key(|group| &group.name);
        parts.extend(groups.iter().map(|group| group.counters.clone()));
    }
    parts.push(of_machines(machines));
    Some(limited(sum(parts)))
}

fn control_plane(inputs: &Inputs) -> Option<Counters> {
    let cluster = inputs.cluster;
    if cluster.control_plane_ref.is_none() && !cluster.has_topology() {
        let machines = inputs.descendants.as_ref()?.machines.iter().copied();
        return Some(limited(of_machines(machines.filter(|machine| machine.in_control_plane))));
    }
    match inputs.control_plane {
        Lookup::Found(object, contract) if inputs.beside_upstream => {
            Some(limited(keep_unreported(object.counters(contract), &cluster.control_plane)))
        }
        Lookup::Found(object, contract) => Some(limited(object.counters(contract))),
        Lookup::Missing | Lookup::NotInstalled | Lookup::NoContract => Some(Counters::default()),
        Lookup::Refused => None,
    }
}

/// Upstream keeps the last value of a counter that the control plane stops reporting, and of a bad list of versions.
fn keep_unreported(mut new: Counters, old: &Counters) -> Counters {
    if !versions::is_well_formed(&new.versions) {
        new.versions.clone_from(&old.versions);
    }
    combine(new, old, Option::or)
}

/// Combines each counter of `a` with that of `b`. The versions are those of `a`.
fn combine(a: Counters, b: &Counters, with: fn(Option<i32>, Option<i32>) -> Option<i32>) -> Counters {
    Counters {
        desired: with(a.desired, b.desired),
        replicas: with(a.replicas, b.replicas),
        ready: with(a.ready, b.ready),
        available: with(a.available, b.available),
        up_to_date: with(a.up_to_date, b.up_to_date),
        versions: a.versions,
    }
}

fn of_machines<'a>(machines: impl Iterator<Item = &'a Machine>) -> Counters {
    let mut machines: Vec<_> = machines.collect();
    machines.sort_by_key(|machine| (machine.created, &machine.name));
    sum(machines.into_iter().map(|machine| {
        let one_if = |name| machine.conditions.is(name, Status::True).then_some(1);
        Counters {
            desired: Some(1),
            replicas: Some(1),
            ready: one_if("Ready"),
            available: one_if("Available"),
            up_to_date: one_if("UpToDate"),
            versions: machine
                .version
                .iter()
                .map(|version| VersionCount { version: version.clone(), replicas: 1 })
                .collect(),
        }
    }))
}

fn sum(parts: impl IntoIterator<Item = Counters>) -> Counters {
    let mut total = Counters::default();
    for part in parts {
        total = combine(total, &part, |a, b| a.into_iter().chain(b).reduce(i32::saturating_add));
        total.versions.extend(part.versions);
    }
    Counters { versions: versions::sum(total.versions), ..total }
}

fn limited(counters: Counters) -> Counters {
    Counters { versions: versions::limited(counters.versions), ..counters }
}
