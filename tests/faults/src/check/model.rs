//! What the outputs must be, worked out from the inputs alone.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use kubebus_sandbox::is_ready;
use serde_json::Value;

use crate::kinds::{Kind, name, number, text};
use crate::rig::{ECHO, POOL};
use crate::workload::{CLUSTER_LABEL, CLUSTERS, NODES, PROBES, SET_SIZE, SETS, Wishes, ZONE};

/// A Lease is renewed every 10 s.
const FRESH: Duration = Duration::from_secs(12);

/// The objects as last seen, by kind and name.
#[derive(Default)]
pub(super) struct World {
    pub objects: BTreeMap<Kind, BTreeMap<String, Value>>,
    /// The term of the last command that ran, and when that was seen.
    pub leading: Option<(u64, Instant)>,
    /// Whether the worker in Python runs.
    pub with_echo: bool,
}

impl World {
    pub fn all(&self, kind: Kind) -> impl Iterator<Item = &Value> {
        self.objects.get(&kind).into_iter().flat_map(BTreeMap::values)
    }

    /// Null if there is no such object.
    fn get(&self, kind: Kind, name: &str) -> &Value {
        self.objects.get(&kind).and_then(|objects| objects.get(name)).unwrap_or(&Value::Null)
    }

    pub fn term(&self) -> u64 {
        term(self.get(Kind::Lease, &format!("kubebus-{POOL}")))
    }

    fn is_led(&self) -> bool {
        self.leading
            .is_some_and(|(term, seen)| term == self.term() && seen.elapsed() < Duration::from_secs(1))
    }

    fn workers(&self, cluster: usize, counter: &str) -> u64 {
        number(&self.get(Kind::Cluster, &format!("c{cluster}"))["status"]["workers"][counter])
    }

    fn echo(&self, cluster: usize) -> u64 {
        number(&self.get(Kind::ConfigMap, &format!("echo-c{cluster}"))["data"]["number"])
    }

    fn record(&self, set: &str, ordinal: usize) -> &Value {
        &self.get(Kind::PersistentPodState, set)["status"]["podStates"][format!("{set}-{ordinal}")]
    }
}

pub(super) fn term(object: &Value) -> u64 {
    number(&object["metadata"]["annotations"]["kubebus.io/term"])
}

pub(super) fn image(pod: &Value) -> u64 {
    number(&pod["spec"]["containers"][0]["image"])
}

#[derive(Default)]
struct Findings(Vec<String>);

impl Findings {
    fn need(&mut self, holds: bool, otherwise: std::fmt::Arguments) {
        self.0.extend((!holds).then(|| otherwise.to_string()));
    }

    fn equal<T: PartialEq + std::fmt::Display>(&mut self, is: T, expected: T, what: std::fmt::Arguments) {
        self.need(is == expected, format_args!("{what} is {is}, not {expected}"));
    }
}

/// The workers that have not yet acted on the touch with this number.
pub(super) fn behind(world: &World, touch: u64) -> Vec<String> {
    let probes = |kind| (0..PROBES).all(|index| is_ready(world.get(kind, &format!("probe-{index}-{touch}"))));
    let noted = |ordinal| number(&world.record(SETS[0], ordinal)["annotations"]["number"]);
    let applied = number(&world.get(Kind::ConfigMap, "counted")["data"]["number"]);
    let workers = [
        (
            "cluster-aggregator",
            (0..CLUSTERS).all(|cluster| world.workers(cluster, "availableReplicas") >= touch),
        ),
        (
            "hash-checker",
            (0..NODES).all(|node| image(world.get(Kind::Pod, &format!("agent-node-{node}"))) >= touch),
        ),
        ("pps-reconciler", (0..SET_SIZE).all(|ordinal| noted(ordinal) >= touch)),
        (ECHO, !world.with_echo || (0..CLUSTERS).all(|cluster| world.echo(cluster) >= touch)),
        ("pod-simulator", probes(Kind::Pod)),
        ("lease-renewer", probes(Kind::Node)),
        ("the pool", applied >= touch && world.is_led()),
    ];
    workers.into_iter().filter(|(_, done)| !done).map(|(worker, _)| worker.into()).collect()
}

/// How the outputs differ from what the inputs call for. `renewed` has when each Lease was last renewed.
pub(super) fn differences(world: &World, wishes: &Wishes, renewed: &HashMap<String, Instant>) -> Vec<String> {
    let mut found = Findings::default();
    nodes(world, renewed, &mut found);
    clusters(world, &mut found);
    pods(world, wishes, &mut found);
    records(world, &mut found);
    for (map, expected) in [("steady", 0), ("counted", wishes.applied)] {
        let applied = world.get(Kind::ConfigMap, map);
        found.equal(number(&applied["data"]["number"]), expected, format_args!("the number in {map}"));
        found.equal(term(applied), world.term(), format_args!("the term on {map}"));
    }
    found.need(world.is_led(), format_args!("no command runs in the pool's term"));
    found.0
}

fn nodes(world: &World, renewed: &HashMap<String, Instant>, found: &mut Findings) {
    for node in world.all(Kind::Node) {
        let (name, lease) = (name(node), world.get(Kind::Lease, name(node)));
        let age = renewed.get(name).map(Instant::elapsed);
        found.need(is_ready(node), format_args!("{name} is not Ready"));
        found.need(age.is_some_and(|age| age < FRESH), format_args!("{name} was last renewed {age:.0?} ago"));
        let owner = &lease["metadata"]["ownerReferences"][0]["uid"];
        found.equal(owner, &node["metadata"]["uid"], format_args!("the owner of the Lease {name}"));
    }
}

fn clusters(world: &World, found: &mut Findings) {
    for cluster in 0..CLUSTERS {
        let groups = world.all(Kind::MachineDeployment).chain(world.all(Kind::MachinePool));
        let own = Vec::from_iter(
            groups.filter(|group| group["metadata"]["labels"][CLUSTER_LABEL] == format!("c{cluster}")),
        );
        for (counter, source) in
            [("desiredReplicas", "/spec/replicas"), ("availableReplicas", "/status/availableReplicas")]
        {
            let sum = own.iter().filter_map(|group| group.pointer(source)).map(number).sum();
            found.equal(world.workers(cluster, counter), sum, format_args!("{counter} of c{cluster}"));
        }
        if world.with_echo {
            let count =
                &world.get(Kind::MachineDeployment, &format!("c{cluster}"))["status"]["availableReplicas"];
            found.equal(world.echo(cluster), number(count), format_args!("the echo of c{cluster}"));
        }
    }
}

fn pods(world: &World, wishes: &Wishes, found: &mut Findings) {
    for pod in world.all(Kind::Pod) {
        found.need(
            pod["metadata"]["deletionTimestamp"].is_null(),
            format_args!("{} is still terminating", name(pod)),
        );
        found.need(is_ready(pod), format_args!("{} is not Ready", name(pod)));
    }
    for node in 0..NODES {
        for (manifest, expected) in [("steady", 0), ("agent", wishes.manifest)] {
            let name = format!("{manifest}-node-{node}");
            let mirror = world.get(Kind::Pod, &name);
            found.need(
                !mirror.is_null() && image(mirror) == expected,
                format_args!("{name} is not at {expected}"),
            );
        }
    }
}

fn records(world: &World, found: &mut Findings) {
    for (set, ordinal) in SETS.into_iter().flat_map(|set| (0..SET_SIZE).map(move |ordinal| (set, ordinal))) {
        let (pod, record) = (world.get(Kind::Pod, &format!("{set}-{ordinal}")), world.record(set, ordinal));
        let node = world.get(Kind::Node, text(&pod["spec"]["nodeName"]));
        found.need(!node.is_null(), format_args!("{set}-{ordinal} is on no node"));
        let pairs = [
            (&record["nodeName"], &pod["spec"]["nodeName"]),
            (&record["nodeTopologyLabels"][ZONE], &node["metadata"]["labels"][ZONE]),
            (&record["annotations"]["number"], &pod["metadata"]["annotations"]["number"]),
        ];
        for (recorded, actual) in pairs.into_iter().filter(|_| !node.is_null()) {
            found.equal(recorded, actual, format_args!("the record of {set}-{ordinal}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_cluster_that_counts_a_deleted_group_differs() {
        let mut world = World::default();
        let group = json!({"metadata": {"labels": {CLUSTER_LABEL: "c0"}}, "spec": {"replicas": 4}});
        world.objects.insert(Kind::MachinePool, [("p".into(), group)].into());
        let mut differences = |desired: u32| {
            let cluster = json!({"status": {"workers": {"desiredReplicas": desired}}});
            world.objects.insert(Kind::Cluster, [("c0".into(), cluster)].into());
            let mut found = Findings::default();
            clusters(&world, &mut found);
            found.0
        };
        assert!(differences(4).is_empty());
        assert_eq!(differences(9), ["desiredReplicas of c0 is 9, not 4"]);
    }

    #[test]
    fn an_empty_cluster_has_neither_converged_nor_caught_up() {
        assert_eq!(behind(&World { with_echo: true, ..World::default() }, 1).len(), 7);
        assert!(differences(&World::default(), &Wishes::default(), &HashMap::new()).len() > 2 * NODES);
    }
}
