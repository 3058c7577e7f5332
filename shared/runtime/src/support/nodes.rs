//! Which nodes are simulated, and which addresses they have, chosen with kwok's flags.

use std::{collections::BTreeMap, net::IpAddr};

use clap::{ArgAction, builder::BoolishValueParser};
use ipnet::IpNet;
use kubebus_protocol::{Feed, Selector};

const DEFAULT_ANNOTATION: (&str, &str) = ("kwok.x-k8s.io/node", "fake");

/// The nodes that have no kubelet, and that kubebus stands in for.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Simulated nodes (by default those annotated kwok.x-k8s.io/node=fake)")]
#[group(id = "node-selection")]
#[non_exhaustive]
pub struct NodeSelection {
    /// Select every node
    #[arg(long, env = "KUBEBUS_MANAGE_ALL_NODES", action = ArgAction::Set, value_parser = BoolishValueParser::new(), value_name = "BOOL",
        num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true", hide_possible_values = true)]
    pub manage_all_nodes: bool,
    /// Select only this node
    #[arg(long, env = "KUBEBUS_MANAGE_SINGLE_NODE", value_name = "NAME")]
    pub manage_single_node: Option<String>,
    /// Select nodes whose labels match
    #[arg(long, env = "KUBEBUS_MANAGE_NODES_WITH_LABEL_SELECTOR", value_name = "SELECTOR")]
    pub manage_nodes_with_label_selector: Option<Selector>,
    /// Select nodes whose annotations match; with a label selector too, both must
    #[arg(long, env = "KUBEBUS_MANAGE_NODES_WITH_ANNOTATION_SELECTOR", value_name = "SELECTOR")]
    pub manage_nodes_with_annotation_selector: Option<Selector>,
    /// The addresses for pods on a node that has no podCIDR [default: 240.0.0.0/8]
    #[arg(long, env = "KUBEBUS_CIDR", value_name = "CIDR")]
    pub cidr: Option<IpNet>,
    /// The InternalIP of a node that has none
    #[arg(long, env = "KUBEBUS_NODE_IP", value_name = "ADDRESS")]
    pub node_ip: Option<IpAddr>,
}

impl NodeSelection {
    /// Fails if nodes are selected in more than one way. A flag that is false or empty counts as not given.
    pub fn check(&self) -> Result<(), kubebus_bus::Error> {
        let selectors = [&self.manage_nodes_with_label_selector, &self.manage_nodes_with_annotation_selector];
        let ways = [
            (self.manage_all_nodes, "--manage-all-nodes"),
            (self.manage_single_node.as_ref().is_some_and(|name| !name.is_empty()), "--manage-single-node"),
            (selectors.into_iter().flatten().any(|selector| !selector.is_empty()), "a selector of nodes"),
        ];
        match Vec::from_iter(ways.into_iter().filter(|(is_given, _)| *is_given))[..] {
            [(_, one), (_, other), ..] => {
                Err(kubebus_bus::Error::Config(format!("{one} cannot be used with {other}")))
            }
            _ => Ok(()),
        }
    }

    /// The feed of all nodes. Selecting in the worker lets every worker share this one watch.
    pub fn feed(&self) -> Feed {
        Feed::new("v1", "Node")
    }

    /// Whether a node is selected. An empty selector counts as not given, so it never selects every node.
    pub fn selects(
        &self,
        name: &str,
        labels: &BTreeMap<String, String>,
        annotations: &BTreeMap<String, String>,
    ) -> bool {
        if let Some(single) = self.manage_single_node.as_deref().filter(|single| !single.is_empty()) {
            return single == name;
        }
        let test = |selector: &Option<Selector>, map| {
            selector.as_ref().filter(|s| !s.is_empty()).map(|s| s.matches(map))
        };
        match (
            test(&self.manage_nodes_with_label_selector, labels),
            test(&self.manage_nodes_with_annotation_selector, annotations),
        ) {
            (None, None) => {
                self.manage_all_nodes
                    || annotations
                        .get(DEFAULT_ANNOTATION.0)
                        .is_some_and(|value| value == DEFAULT_ANNOTATION.1)
            }
            (by_label, by_annotation) => by_label != Some(false) && by_annotation != Some(false),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        nodes: NodeSelection,
    }

    fn selected(flags: &[&str]) -> Vec<&'static str> {
        let selection = Flags::parse_from([&["x"], flags].concat()).nodes;
        selection.check().unwrap();
        let map =
            |pairs: &[(&str, &str)]| pairs.iter().map(|(k, v)| (k.to_string(), v.to_string())).collect();
        let fake = map(&[DEFAULT_ANNOTATION]);
        let tier = map(&[("tier", "a")]);
        let none = map(&[]);
        let nodes = [
            ("real", &none, &none),
            ("fake", &none, &fake),
            ("labelled", &tier, &none),
            ("both", &tier, &fake),
        ];
        nodes
            .into_iter()
            .filter(|node| selection.selects(node.0, node.1, node.2))
            .map(|node| node.0)
            .collect()
    }

    #[test]
    fn each_flag_selects_as_kwoks_does() {
        let label = "--manage-nodes-with-label-selector=tier=a";
        assert_eq!(selected(&[]), ["fake", "both"]);
        assert_eq!(selected(&["--manage-all-nodes"]), ["real", "fake", "labelled", "both"]);
        assert_eq!(selected(&["--manage-single-node=real"]), ["real"]);
        assert_eq!(selected(&[label]), ["labelled", "both"]);
        assert_eq!(
            selected(&[label, "--manage-nodes-with-annotation-selector=kwok.x-k8s.io/node"]),
            ["both"]
        );
    }

    #[test]
    fn a_flag_that_is_false_or_empty_is_not_given() {
        let label = "--manage-nodes-with-label-selector=tier=a";
        assert_eq!(selected(&["--manage-all-nodes=true", "--manage-single-node="]).len(), 4);
        assert_eq!(
            selected(&["--manage-all-nodes=false", "--manage-single-node=", label]),
            ["labelled", "both"]
        );
        assert_eq!(selected(&["--cidr=10.0.0.1/24", "--node-ip=10.1.0.1"]), ["fake", "both"]);
        assert!(Flags::parse_from(["x", "--manage-all-nodes", label]).nodes.check().is_err());
        assert!(Flags::try_parse_from(["x", "--manage-all-nodes=flase"]).is_err());
    }

    #[test]
    fn an_empty_selector_does_not_select_real_nodes() {
        assert_eq!(selected(&["--manage-nodes-with-label-selector="]), ["fake", "both"]);
    }
}
