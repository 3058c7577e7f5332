//! The nine conditions that sum up a Cluster's descendants.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::merge::{Reporter, merge};
use super::{Derived, Descendants, Inputs, Lookup, internal_error, message};
use crate::objects::Polarity::{Negative, Positive};
use crate::objects::{Condition, Machine, MachineGroup, Status};

/// How long a new Machine may go without reporting `UpToDate`.
const GRACE: SignedDuration = SignedDuration::from_secs(10);

type Rule = fn(&Inputs, &Descendants) -> Condition;

const RULES: [(&str, Rule); 9] = [
    ("WorkersAvailable", workers_available),
    ("WorkerMachinesReady", |_, all| machines("Ready", all, Machine::is_worker)),
    ("ControlPlaneMachinesReady", |_, all| machines("Ready", all, |machine| machine.in_control_plane)),
    ("WorkerMachinesUpToDate", |inputs, all| up_to_date(all, inputs.now, Machine::is_worker)),
    ("ControlPlaneMachinesUpToDate", |inputs, all| {
        up_to_date(all, inputs.now, |machine| machine.in_control_plane)
    }),
    ("RollingOut", |inputs, all| activity("RollingOut", inputs, all, &[])),
    ("ScalingUp", |inputs, all| activity("ScalingUp", inputs, all, &all.sets)),
    ("ScalingDown", |inputs, all| activity("ScalingDown", inputs, all, &all.sets)),
    ("Remediating", |_, all| remediating(all)),
];

pub(super) fn conditions(inputs: &Inputs) -> Derived {
    let apply = |rule: Rule| inputs.descendants.as_ref().map_or_else(internal_error, |all| rule(inputs, all));
    RULES.into_iter().map(|(name, rule)| (name, apply(rule))).collect()
}

/// The time until the first silent Machine starts to count.
pub(super) fn grace_left(inputs: &Inputs) -> Option<Duration> {
    let machines = inputs.descendants.as_ref()?.machines.iter();
    let counted = machines.filter(|machine| machine.in_control_plane || machine.is_worker());
    // The grace includes its last instant.
    Some(counted.filter_map(|machine| grace(machine, inputs.now)).min()? + Duration::from_millis(1))
}

/// What is left of a Machine's grace, if it is within it.
fn grace(machine: &Machine, now: Timestamp) -> Option<Duration> {
    if machine.conditions.get("UpToDate").is_some() {
        return None;
    }
    (GRACE - now.duration_since(machine.created?)).try_into().ok()
}

fn workers_available(inputs: &Inputs, all: &Descendants) -> Condition {
    let reporters = groups("MachineDeployment", &all.deployments).chain(pools("Available", inputs, all));
    merge("Available", Positive, reporters).unwrap_or_else(|| Condition::new(Status::True, "NoWorkers", ""))
}

fn machines(name: &str, all: &Descendants, counts: impl Fn(&Machine) -> bool) -> Condition {
    let reporters = all.machines.iter().copied().filter(|machine| counts(machine)).map(machine);
    merge(name, Positive, reporters).unwrap_or_else(|| Condition::new(Status::True, "NoReplicas", ""))
}

fn up_to_date(all: &Descendants, now: Timestamp, counts: fn(&Machine) -> bool) -> Condition {
    machines("UpToDate", all, |machine| counts(machine) && grace(machine, now).is_none())
}

/// `RollingOut`, `ScalingUp` or `ScalingDown`. Of `sets`, only the stand-alone ones count.
fn activity(name: &str, inputs: &Inputs, all: &Descendants, sets: &[&MachineGroup]) -> Condition {
    if inputs.control_plane.is_unreadable() {
        return internal_error();
    }
    let sets: Vec<_> = sets.iter().copied().filter(|set| set.stand_alone).collect();
    let reporters = control_plane(inputs)
        .filter(|reporter| reporter.conditions.get(name).is_some())
        .into_iter()
        .chain(groups("MachineDeployment", &all.deployments))
        .chain(pools(name, inputs, all))
        .chain(groups("MachineSet", &sets));
    merge(name, Negative, reporters)
        .unwrap_or_else(|| Condition::new(Status::False, &format!("Not{name}"), ""))
}

fn remediating(all: &Descendants) -> Condition {
    let is_unhealthy =
        |machine: &&Machine| !machine.in_pool && machine.conditions.is("HealthCheckSucceeded", Status::False);
    let unhealthy = all.machines.iter().copied().filter(is_unhealthy);
    let in_repair =
        unhealthy.clone().filter(|machine| machine.conditions.is("OwnerRemediated", Status::False));
    if let Some(merged) = merge("OwnerRemediated", Positive, in_repair.map(machine)) {
        return Condition::new(Status::True, "Remediating", merged.message);
    }
    let mut names: Vec<_> = unhealthy.map(|machine| machine.name.as_str()).collect();
    names.sort_unstable();
    let verb = if names.len() == 1 { "is" } else { "are" };
    let message = if names.is_empty() {
        String::new()
    } else {
        format!("{} {verb} not healthy (not to be remediated)", message::subject("Machine", &names))
    };
    Condition::new(Status::False, "NotRemediating", message)
}

/// The MachinePools that report `name`. Most do not, so those are left out. Upstream leaves out all of them.
fn pools<'a>(name: &'a str, inputs: &'a Inputs, all: &'a Descendants) -> impl Iterator<Item = Reporter<'a>> {
    groups("MachinePool", &all.pools)
        .filter(move |pool| !inputs.beside_upstream && pool.conditions.get(name).is_some())
}

fn groups<'a>(kind: &'a str, groups: &'a [&MachineGroup]) -> impl Iterator<Item = Reporter<'a>> {
    groups.iter().map(move |group| Reporter {
        kind,
        name: &group.name,
        is_control_plane_machine: false,
        conditions: &group.conditions,
    })
}

fn machine(machine: &Machine) -> Reporter<'_> {
    Reporter {
        kind: "Machine",
        name: &machine.name,
        is_control_plane_machine: machine.in_control_plane,
        conditions: &machine.conditions,
    }
}

fn control_plane<'a>(inputs: &'a Inputs) -> Option<Reporter<'a>> {
    let reference = inputs.cluster.control_plane_ref.as_ref()?;
    let Lookup::Found(object, _) = inputs.control_plane else { return None };
    Some(Reporter {
        kind: &reference.kind,
        name: &reference.name,
        is_control_plane_machine: false,
        conditions: object.conditions.as_ref().ok()?,
    })
}
