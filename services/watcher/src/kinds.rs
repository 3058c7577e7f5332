//! Resolves a kind as kubectl spells it, for commands that have only the bus.

use std::time::Duration;

use http::{Request, header::ACCEPT};
use kubebus_kube::{Api, Failure};
use kubebus_protocol::{
    inspect::{Kind, Lookup},
    reply::{Code, Refusal},
};
use serde::Deserialize;

/// Aggregated discovery, which lists every group in one answer, in the order that kubectl prefers.
const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,\
                          application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList";
const CALL_TIME: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
struct Groups {
    items: Vec<Group>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Group {
    metadata: Named,
    versions: Vec<Version>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Named {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Version {
    version: String,
    resources: Vec<Resource>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Resource {
    resource: String,
    singular_resource: String,
    short_names: Vec<String>,
    response_kind: Option<ResponseKind>,
    scope: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResponseKind {
    kind: String,
}

pub(crate) async fn look_up(api: Api, Lookup { spelling }: Lookup) -> Result<Vec<Kind>, Refusal> {
    let discover = async |root| {
        let answer =
            api.call(Request::get(root).header(ACCEPT, AGGREGATED).body(Vec::new()), CALL_TIME).await?;
        serde_json::from_slice::<Groups>(&answer.body).map_err(Failure::garbled)
    };
    let (mut core, others) = futures::try_join!(discover("/api"), discover("/apis"))
        .map_err(|failure| Refusal::new(Code::Unavailable, failure))?;
    core.items.extend(others.items);
    Ok(matching(&core.items, &spelling))
}

/// Full names come before short ones, and a whole group's name before the start of one.
fn matching(groups: &[Group], spelling: &str) -> Vec<Kind> {
    let spelling = spelling.to_ascii_lowercase();
    let (name, qualifier) = spelling.split_once('.').unwrap_or((&spelling, ""));
    let mut found = Vec::new();
    for (group, served) in groups.iter().flat_map(|group| group.versions.iter().map(move |v| (group, v))) {
        let group = &group.metadata.name;
        let versioned =
            qualifier.trim_end_matches('.') == format!("{}.{group}", served.version).trim_end_matches('.');
        if !versioned && !group.starts_with(qualifier) {
            continue;
        }
        for resource in &served.resources {
            let Some(ResponseKind { kind: kind_name }) = &resource.response_kind else { continue };
            let names = [&resource.resource, &resource.singular_resource, kind_name];
            let full = !name.is_empty() && names.iter().any(|known| known.eq_ignore_ascii_case(name));
            if !full && !resource.short_names.iter().any(|short| short == name) {
                continue;
            }
            let mut kind = Kind::default();
            (kind.group, kind.kind) = (group.clone(), kind_name.clone());
            kind.namespaced = resource.scope == "Namespaced";
            if versioned {
                kind.version.clone_from(&served.version);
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
            Group::deserialize(json!({"metadata": {"name": name}, "versions": versions})).unwrap()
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
