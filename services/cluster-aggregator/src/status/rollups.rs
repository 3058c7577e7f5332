//! The nine conditions that sum up a Cluster's descendants.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::merge::{Reporter, merge};
use super::{Derived, Descendants, Inputs, Lookup, internal_error, message};
use crate::objects::Polarity::{Negative, Positive};
use crate::objects::{Condition, Machine, MachineGroup, Status};

/// How long a new Machine may go without reporting `UpToDate`.
const GRACE: SignedDuration = SignedDuration::from_secs(10);

/// The text is a message whose order of equal groups is to be followed, or is empty.
type Rule = fn(&Inputs, &Descendants, &str) -> Condition;

const RULES: [(&str, Rule); 9] = [
    ("WorkersAvailable", workers_available),
    ("WorkerMachinesReady", |_, all, model| machines("Ready", all, Machine::is_worker, model)),
    ("ControlPlaneMachinesReady", |_, all, model| {
        machines("Ready", all, |machine| machine.in_control_plane, model)
    }),
    ("WorkerMachinesUpToDate", |inputs, all, model| up_to_date(all, inputs.now, Machine::is_worker, model)),
    ("ControlPlaneMachinesUpToDate", |inputs, all, model| {
        up_to_date(all, inputs.now, |machine| machine.in_control_plane, model)
    }),
    ("RollingOut", |inputs, all, model| activity("RollingOut", inputs, all, &[], model)),
    ("ScalingUp", |inputs, all, model| activity("ScalingUp", inputs, all, &all.sets, model)),
    ("ScalingDown", |inputs, all, model| activity("ScalingDown", inputs, all, &all.sets, model)),
    ("Remediating", |_, all, model| remediating(all, model)),
];

pub(super) fn conditions(inputs: &Inputs) -> Derived {
    let apply = |name, rule: Rule| {
        let Some(all) = &inputs.descendants else { return internal_error() };
        let ours = rule(inputs, all, "");
        // Upstream puts equal groups in a random order, so a message that differs only in that is right too.
        let stored =
            inputs.cluster.condition(name).filter(|it| inputs.beside_upstream && it.message != ours.message);
        let theirs = |stored: Condition| {
            Some(rule(inputs, all, &stored.message)).filter(|it| it.message == stored.message)
        };
        stored.and_then(theirs).unwrap_or(ours)
    };
    RULES.into_iter().map(|(name, rule)| (name, apply(name, rule))).collect()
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

fn workers_available(inputs: &Inputs, all: &Descendants, model: &str) -> Condition {
    let reporters = groups("MachineDeployment", &all.deployments).chain(pools("Available", inputs, all));
    merge("Available", Positive, reporters, model)
        .unwrap_or_else(|| Condition::new(Status::True, "NoWorkers", ""))
}

fn machines(name: &str, all: &Descendants, counts: impl Fn(&Machine) -> bool, model: &str) -> Condition {
    let reporters = all.machines.iter().copied().filter(|machine| counts(machine)).map(machine);
    merge(name, Positive, reporters, model).unwrap_or_else(|| Condition::new(Status::True, "NoReplicas", ""))
}

fn up_to_date(all: &Descendants, now: Timestamp, counts: fn(&Machine) -> bool, model: &str) -> Condition {
    machines("UpToDate", all, |machine| counts(machine) && grace(machine, now).is_none(), model)
}

/// `RollingOut`, `ScalingUp` or `ScalingDown`. Of `sets`, only the stand-alone ones count.
fn activity(
    name: &str,
    inputs: &Inputs,
    all: &Descendants,
    sets: &[&MachineGroup],
    model: &str,
) -> Condition {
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
    merge(name, Negative, reporters, model)
        .unwrap_or_else(|| Condition::new(Status::False, &format!("Not{name}"), ""))
}

fn remediating(all: &Descendants, model: &str) -> Condition {
    let is_unhealthy =
        |machine: &&Machine| !machine.in_pool && machine.conditions.is("HealthCheckSucceeded", Status::False);
    let unhealthy = all.machines.iter().copied().filter(is_unhealthy);
    let in_repair =
        unhealthy.clone().filter(|machine| machine.conditions.is("OwnerRemediated", Status::False));
    if let Some(merged) = merge("OwnerRemediated", Positive, in_repair.map(machine), model) {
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
