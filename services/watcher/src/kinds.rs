//! Resolves a kind as kubectl spells it, for commands that have only the bus.

use kube::core::discovery::v2::APIGroupDiscovery;
use kubebus_kube::Api;
use kubebus_protocol::{
    Code, Refusal,
    inspect::{Kind, Lookup},
};

pub(crate) async fn look_up(api: Api, Lookup { spelling }: Lookup) -> Result<Vec<Kind>, Refusal> {
    let groups = api.groups().await.map_err(|failure| Refusal::new(Code::Unavailable, failure))?;
    Ok(matching(&groups, &spelling))
}

/// Full names come before short ones, and a whole group's name before the start of one.
fn matching(groups: &[APIGroupDiscovery], spelling: &str) -> Vec<Kind> {
    let spelling = spelling.to_ascii_lowercase();
    let (name, qualifier) = spelling.split_once('.').unwrap_or((&spelling, ""));
    let mut found = Vec::new();
    for (group, served) in groups.iter().flat_map(|group| group.versions.iter().map(move |v| (group, v))) {
        let group = group.metadata.as_ref().and_then(|metadata| metadata.name.as_deref()).unwrap_or_default();
        let version = served.version.as_deref().unwrap_or_default();
        let versioned = qualifier.trim_end_matches('.') == format!("{version}.{group}").trim_end_matches('.');
        if !versioned && !group.starts_with(qualifier) {
            continue;
        }
        for resource in &served.resources {
            let Some(kind_name) = resource.response_kind.as_ref().and_then(|of| of.kind.as_ref()) else {
                continue;
            };
            let mut names = resource.resource.iter().chain(&resource.singular_resource).chain([kind_name]);
            let full = !name.is_empty() && names.any(|known| known.eq_ignore_ascii_case(name));
            if !full && !resource.short_names.iter().any(|short| short == name) {
                continue;
            }
            let mut kind = Kind::default();
            kind.group = group.into();
            kind.kind = kind_name.clone();
            kind.namespaced = resource.scope.as_deref() == Some("Namespaced");
            if versioned {
                kind.version = version.into();
            }
            let rank = (!full, !versioned && group != qualifier);
            if !found.iter().any(|(_, known)| *known == kind) {
                found.push((rank, kind));
            }
        }
    }
    found.sort_by_key(|(rank, _)| *rank);
    found.into_iter().map(|(_, kind)| kind).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn resolved(spelling: &str) -> Vec<String> {
        let group = |name: &str, versions: &[&str], kind: &str, short: &str| {
            let singular = kind.to_lowercase();
            let resources = json!([{
                "resource": format!("{singular}s"),
                "singularResource": singular,
                "shortNames": [short],
                "responseKind": {"kind": kind},
            }]);
            let versions =
                Vec::from_iter(versions.iter().map(|v| json!({"version": v, "resources": resources})));
            serde_json::from_value(json!({"metadata": {"name": name}, "versions": versions})).unwrap()
        };
        let groups = [
            group("", &["v1"], "Pod", "po"),
            group("short.io", &["v1"], "Thing", "cluster"),
            group("cluster.x-k8s.io", &["v2", "v1"], "Cluster", "cl"),
            group("db.io", &["v1"], "Cluster", "pg"),
        ];
        let shown = |kind: Kind| format!("{} {}", kind.kind_name(), kind.version).trim().to_owned();
        matching(&groups, spelling).into_iter().map(shown).collect()
    }

    #[test]
    fn a_kind_is_found_by_every_spelling_that_kubectl_takes() {
        for spelling in ["po", "pod", "pods", "Pod", "PODS"] {
            assert_eq!(resolved(spelling), ["Pod"], "{spelling}");
        }
        assert_eq!(resolved("pods.v1."), ["Pod v1"]);
        assert_eq!(resolved("clusters.db.io"), ["Cluster.db.io"]);
        assert_eq!(resolved("cl.cluster"), ["Cluster.cluster.x-k8s.io"]);
        assert_eq!(resolved("Cluster.v1.cluster.x-k8s.io"), ["Cluster.cluster.x-k8s.io v1"]);
        for spelling in ["", ".", "p", "pods.apps"] {
            assert!(resolved(spelling).is_empty(), "{spelling}");
        }
    }

    #[test]
    fn a_full_name_comes_before_a_short_one() {
        assert_eq!(resolved("cluster"), ["Cluster.cluster.x-k8s.io", "Cluster.db.io", "Thing.short.io"]);
    }
}
