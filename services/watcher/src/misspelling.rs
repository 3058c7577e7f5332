//! Telling a misspelt kind from one that is not installed yet.

use kube::core::discovery::v2::APIGroupDiscovery;
use kubebus_protocol::{Feed, feed::DID_YOU_MEAN};

/// The groups of Kubernetes itself, less `.k8s.io`. Others with that ending, such as Gateway API's, are CRDs.
const BUILT_IN: [&str; 21] = [
    "",
    "admissionregistration",
    "apiextensions",
    "apiregistration",
    "apps",
    "authentication",
    "authorization",
    "autoscaling",
    "batch",
    "certificates",
    "coordination",
    "discovery",
    "events",
    "flowcontrol.apiserver",
    "networking",
    "node",
    "policy",
    "rbac.authorization",
    "resource",
    "scheduling",
    "storage",
];

pub(crate) fn is_built_in(group: &str) -> bool {
    // The vertical pod autoscaler's group is not Kubernetes' `autoscaling`.
    group != "autoscaling.k8s.io" && BUILT_IN.contains(&group.trim_end_matches(".k8s.io"))
}

/// What a feed may be meant to follow, if the cluster lacks its kind.
#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    /// No release of Kubernetes will have the kind, for this reason.
    Misspelt(String),
    /// It may be installed later. The text says so, and may suggest another.
    Absent(String),
}

pub(crate) fn judge(groups: &[APIGroupDiscovery], feed: &Feed) -> Verdict {
    let is_built_in_feed = is_built_in(&feed.group);
    let suggestion = suggestions(groups, feed).filter(|(group, ..)| match is_built_in_feed {
        // Other built-in groups gain kinds, which a CRD may have had before.
        true => feed.group.is_empty() || is_built_in(group),
        false => strsim::damerau_levenshtein(group, &feed.group) <= 2,
    });
    let suggestion =
        suggestion.min_by_key(|(group, ..)| *group != feed.group).map(|(group, version, kind)| {
            let slash = if group.is_empty() { "" } else { "/" };
            format!("; {DID_YOU_MEAN} {kind} in {group}{slash}{version}?")
        });
    let name = feed.kind_name();
    match suggestion {
        Some(hint) if is_built_in_feed => Verdict::Misspelt(format!("Kubernetes has no kind {name}{hint}")),
        None if feed.group.is_empty() => {
            Verdict::Misspelt(format!("Kubernetes has no kind {name}; {DID_YOU_MEAN} another apiVersion?"))
        }
        hint => Verdict::Absent(format!("the kind is not installed{}", hint.unwrap_or_default())),
    }
}

/// The group, version and kind of each served kind that the feed's is a plural, a short name or a typo of.
fn suggestions<'a>(
    groups: &'a [APIGroupDiscovery],
    feed: &Feed,
) -> impl Iterator<Item = (&'a str, &'a str, &'a str)> {
    let wanted = feed.kind.to_ascii_lowercase();
    let versions = groups.iter().flat_map(|group| group.versions.iter().map(move |served| (group, served)));
    let resources =
        versions.flat_map(|(group, served)| served.resources.iter().map(move |it| (group, served, it)));
    resources.filter_map(move |(group, served, resource)| {
        let kind = resource.response_kind.as_ref()?.kind.as_deref()?;
        let is_near = strsim::damerau_levenshtein(&kind.to_ascii_lowercase(), &wanted) <= 1
            || resource.resource.iter().chain(&resource.short_names).any(|name| *name == wanted);
        let group = group.metadata.as_ref().and_then(|metadata| metadata.name.as_deref()).unwrap_or_default();
        is_near.then_some((group, served.version.as_deref()?, kind))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn verdict(api_version: &str, kind: &str) -> Verdict {
        let group = |name: &str, kind: &str, plural: &str| {
            let versions = json!([{"version": "v1", "resources": [{"resource": plural, "responseKind": {"kind": kind}}]}]);
            serde_json::from_value(json!({"metadata": {"name": name}, "versions": versions})).unwrap()
        };
        let groups = [
            group("apps", "Deployment", "deployments"),
            group("apps", "StatefulSet", "statefulsets"),
            group("networking.k8s.io", "NetworkPolicy", "networkpolicies"),
            group("scheduling.volcano.sh", "PodGroup", "podgroups"),
            group("example.com", "Website", "websites"),
        ];
        judge(&groups, &Feed::new(api_version, kind))
    }

    #[test]
    fn a_near_miss_in_a_built_in_group_is_an_error() {
        for (api_version, kind, meant) in [
            ("apps/v1", "Deployments", "Deployment in apps/v1"),
            ("apps/v1", "deployment", "Deployment in apps/v1"),
            ("apps/v1", "Deploymetn", "Deployment in apps/v1"),
            ("v1", "Deployment", "Deployment in apps/v1"),
            ("networking/v1", "NetworkPolicies", "NetworkPolicy in networking.k8s.io/v1"),
            ("v1", "Website", "Website in example.com/v1"),
            ("v1", "Gadget", "another apiVersion"),
        ] {
            let Verdict::Misspelt(why) = verdict(api_version, kind) else { panic!("{kind} is accepted") };
            assert!(why.ends_with(&format!("did you mean {meant}?")), "{why}");
        }
    }

    #[test]
    fn a_kind_that_may_arrive_is_absent() {
        for (api_version, kind, hint) in [
            ("scheduling.k8s.io/v1alpha2", "PodGroup", ""),
            ("apps.kruise.io/v1beta1", "StatefulSet", ""),
            ("example.com/v1", "Websites", "; did you mean Website in example.com/v1?"),
            ("exmaple.com/v1", "Website", "; did you mean Website in example.com/v1?"),
        ] {
            assert_eq!(
                verdict(api_version, kind),
                Verdict::Absent(format!("the kind is not installed{hint}"))
            );
        }
    }
}
