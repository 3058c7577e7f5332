//! The status that makes a simulated node Ready and schedulable.

use std::net::IpAddr;

use jiff::Timestamp;
use kubebus_runtime::{Intent, Metadata, NodeSelection, Object, protocol::names::SIMULATED_LABEL};
use serde::Deserialize;
use serde_json::{Map, Value, json};

/// Each condition with its healthy status and reason.
const CONDITIONS: [(&str, &str, &str); 5] = [
    ("Ready", "True", "KubeletReady"),
    ("MemoryPressure", "False", "KubeletHasSufficientMemory"),
    ("DiskPressure", "False", "KubeletHasNoDiskPressure"),
    ("PIDPressure", "False", "KubeletHasSufficientPID"),
    ("NetworkUnavailable", "False", "RouteCreated"),
];
const RESOURCES: [(&str, &str); 3] = [("cpu", "1k"), ("memory", "1Ti"), ("pods", "1M")];
const NODE_INFO: [(&str, &str); 3] =
    [("architecture", "amd64"), ("operatingSystem", "linux"), ("kubeletVersion", "simulated")];

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct Node {
    pub metadata: Metadata,
    status: Status,
}

/// Heartbeat times are left out, so that a real kubelet's updates run no key.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    conditions: Vec<Condition>,
    capacity: Resources,
    allocatable: Resources,
    node_info: NodeInfo,
    addresses: Vec<Address>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Address {
    r#type: String,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
struct Resources {
    cpu: Option<String>,
    memory: Option<String>,
    pods: Option<String>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeInfo {
    architecture: String,
    operating_system: String,
    kubelet_version: String,
    #[serde(rename = "bootID")]
    boot_id: String,
}

impl Node {
    /// Whether a kubelet registered it. The Lease alone cannot tell: a kubelet that finds one renews it
    /// and leaves its holder as it is. A copy of a real node can be declared simulated by annotation.
    pub(crate) fn is_machine(&self) -> bool {
        let declared =
            NodeSelection::default().selects("", &self.metadata.labels, &self.metadata.annotations);
        !self.status.node_info.boot_id.is_empty() && !declared
    }
}

impl Resources {
    fn each(&self) -> [Option<&str>; 3] {
        [&self.cpu, &self.memory, &self.pods].map(Option::as_deref)
    }
}

/// The write that a node needs, if any. The label goes with the status, so the node is never Ready without it.
pub(crate) fn repair(
    node: &Object<Node>,
    status_is_ours: bool,
    ip: Option<IpAddr>,
    now: Timestamp,
) -> Option<Intent> {
    let status = status_patch(node, ip, now).filter(|_| status_is_ours);
    let reason = match status {
        Some(_) => "a simulated node is Ready while its Lease is held",
        None => "the label keeps pods that must really run off a simulated node",
    };
    let mut patch = Map::from_iter(status.map(|status| ("status".into(), status)));
    if !node.metadata.labels.contains_key(SIMULATED_LABEL) {
        patch.insert("metadata".into(), json!({"labels": {SIMULATED_LABEL: "true"}}));
    }
    (!patch.is_empty()).then(|| node.patch_status(patch.into()).strategic().because(reason))
}

/// Holds only what must change, so a condition's `lastTransitionTime` moves only with its status. A pressure
/// that someone set to True is left so.
fn status_patch(node: &Object<Node>, ip: Option<IpAddr>, now: Timestamp) -> Option<Value> {
    let status = &node.status;
    let now = format!("{now:.0}");
    let conditions = CONDITIONS.into_iter().filter_map(|(kind, healthy, reason)| {
        let current = status.conditions.iter().find(|condition| condition.r#type == kind).map(|condition| &*condition.status);
        (current != Some(healthy) && current != Some("True")).then(|| {
            json!({"type": kind, "status": healthy, "reason": reason, "message": "simulated by kubebus", "lastHeartbeatTime": now, "lastTransitionTime": now})
        })
    });
    let lacking = |own: &Resources, other: &Resources| -> Value {
        let amounts = RESOURCES.into_iter().zip(own.each().into_iter().zip(other.each()));
        amounts
            .filter(|(_, (own, _))| own.is_none())
            .map(|((name, default), (_, other))| (name, other.unwrap_or(default)))
            .collect()
    };
    let NodeInfo { architecture, operating_system, kubelet_version, .. } = &status.node_info;
    let info = NODE_INFO.into_iter().zip([architecture, operating_system, kubelet_version]);
    let lacking_info = info.filter(|(_, given)| given.is_empty()).map(|(default, _)| default);
    let addresses =
        ip.map(|ip| ("InternalIP", ip.to_string())).into_iter().chain([("Hostname", node.name.clone())]);
    let lacking_addresses =
        addresses.filter(|(kind, _)| status.addresses.iter().all(|given| given.r#type != *kind));
    let parts: [(_, Value); 5] = [
        (
            "addresses",
            lacking_addresses.map(|(kind, address)| json!({"type": kind, "address": address})).collect(),
        ),
        ("conditions", conditions.collect()),
        ("capacity", lacking(&status.capacity, &status.allocatable)),
        ("allocatable", lacking(&status.allocatable, &status.capacity)),
        ("nodeInfo", lacking_info.collect()),
    ];
    let needed = parts.into_iter().filter(|(_, part)| *part != json!([]) && *part != json!({}));
    let mut patch: Map<_, _> = needed.map(|(name, part)| (name.into(), part)).collect();
    if patch.is_empty() {
        return None;
    }
    patch.insert("phase".into(), "Running".into());
    Some(patch.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn repaired(status: Value) -> Value {
        let node = Object::from_json(&json!({"metadata": {"name": "n"}, "status": status})).unwrap();
        repair(&node, true, "10.1.0.1".parse().ok(), Timestamp::UNIX_EPOCH)
            .map_or(Value::Null, |intent| intent.body["status"].clone())
    }

    #[test]
    fn a_node_is_labelled_once_even_if_its_status_is_left_alone() {
        let patch = |node| {
            repair(&Object::from_json(&node).unwrap(), false, None, Timestamp::UNIX_EPOCH).map(|it| it.body)
        };
        let labelled = json!({"metadata": {"labels": {"kubebus.io/simulated": "true"}}});
        assert_eq!(patch(json!({})), Some(labelled.clone()));
        assert_eq!(patch(labelled), None);
    }

    #[test]
    fn a_bare_node_is_repaired_by_one_write() {
        let status = repaired(json!({}));
        assert_eq!(status["conditions"][0]["status"], "True");
        assert_eq!(status["allocatable"], json!({"cpu": "1k", "memory": "1Ti", "pods": "1M"}));
        assert_eq!(repaired(status), Value::Null);
    }

    #[test]
    fn a_node_with_a_boot_id_is_a_machine_unless_it_is_declared_simulated() {
        let is_machine = |boot_id, annotations| {
            let node = json!({"metadata": {"annotations": annotations}, "status": {"nodeInfo": {"bootID": boot_id}}});
            Node::deserialize(node).unwrap().is_machine()
        };
        assert!(is_machine("b", json!({})));
        assert!(!is_machine("", json!({})));
        assert!(!is_machine("b", json!({"kwok.x-k8s.io/node": "fake"})));
    }

    #[test]
    fn only_the_addresses_that_a_node_lacks_are_added() {
        let [ip, host] = [("InternalIP", "10.1.0.1"), ("Hostname", "n")]
            .map(|(kind, address)| json!({"type": kind, "address": address}));
        assert_eq!(repaired(json!({}))["addresses"], json!([ip, host]));
        assert_eq!(
            repaired(json!({"addresses": [{"type": "InternalIP", "address": "10.9.9.9"}]}))["addresses"],
            json!([host])
        );
    }

    #[test]
    fn given_capacity_is_kept() {
        let status = repaired(
            json!({"capacity": {"cpu": "4", "example.com/gpu": "2"}, "allocatable": {"pods": "10"}}),
        );
        assert_eq!(status["capacity"], json!({"memory": "1Ti", "pods": "10"}));
        assert_eq!(status["allocatable"], json!({"cpu": "4", "memory": "1Ti"}));
    }

    #[test]
    fn after_a_lapse_only_the_unknown_conditions_are_written() {
        let mut status = repaired(json!({}));
        for (index, value) in [(0, "Unknown"), (1, "Unknown"), (2, "True")] {
            status["conditions"][index]["status"] = value.into();
        }
        let patch = repaired(status);
        let written: Vec<_> =
            patch["conditions"].as_array().unwrap().iter().map(|condition| &condition["type"]).collect();
        assert_eq!(written, ["Ready", "MemoryPressure"]);
        assert_eq!(patch.get("capacity"), None);
    }
}
