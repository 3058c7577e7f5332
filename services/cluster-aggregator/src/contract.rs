//! Finds, from a CRD's labels, how to read a control plane of its kind.

use serde::Deserialize;
use serde_json::Value;

/// The set of fields that a control plane provider promises.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Contract {
    V1Beta1,
    V1Beta2,
}

/// The labels that name a contract, the preferred one first.
const LABELS: [(&str, Contract); 2] =
    [("cluster.x-k8s.io/v1beta2", Contract::V1Beta2), ("cluster.x-k8s.io/v1beta1", Contract::V1Beta1)];

/// What a CRD's metadata says.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Value")]
pub(crate) struct Crd {
    /// The contract, and the highest API version that keeps it.
    pub contract: Option<(Contract, String)>,
}

impl From<Value> for Crd {
    fn from(object: Value) -> Self {
        let contract = LABELS.into_iter().find_map(|(label, contract)| {
            let versions = object["metadata"]["labels"][label].as_str()?.split('_');
            let highest =
                versions.filter(|version| !version.is_empty()).max_by_key(|version| priority(version))?;
            Some((contract, highest.to_owned()))
        });
        Self { contract }
    }
}

/// Kubernetes' order of API versions: stable over beta over alpha, then by number. Any other name is lowest,
/// and of those the first in the alphabet wins.
fn priority(version: &str) -> (Option<(u8, u64, u64)>, std::cmp::Reverse<&str>) {
    let rank = version.strip_prefix('v').and_then(|rest| {
        let (stability, major, minor) = match (rest.split_once("alpha"), rest.split_once("beta")) {
            (Some((major, minor)), _) => (0, major, minor),
            (_, Some((major, minor))) => (1, major, minor),
            _ => (2, rest, "0"),
        };
        Some((stability, major.parse().ok()?, minor.parse().ok()?))
    });
    (rank, std::cmp::Reverse(version))
}

/// The names that the CRD of a kind has if its plural is regular, the likeliest first.
pub(crate) fn crd_names(group: &str, kind: &str) -> Vec<String> {
    let kind = kind.to_ascii_lowercase();
    let mut plurals = vec![format!("{kind}s"), format!("{kind}es")];
    plurals.extend(kind.strip_suffix('y').map(|stem| format!("{stem}ies")));
    plurals.push(kind);
    plurals.into_iter().map(|plural| format!("{plural}.{group}")).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn contract(labels: Value) -> Option<(Contract, String)> {
        Crd::from(json!({"metadata": {"labels": labels}})).contract
    }

    #[test]
    fn the_newer_contract_wins_unless_its_label_is_empty() {
        let labels = |new| json!({"cluster.x-k8s.io/v1beta1": "v1", "cluster.x-k8s.io/v1beta2": new});
        assert_eq!(contract(labels("v1alpha1")), Some((Contract::V1Beta2, "v1alpha1".into())));
        assert_eq!(contract(labels("")), Some((Contract::V1Beta1, "v1".into())));
        assert_eq!(contract(json!({"cluster.x-k8s.io/v1alpha4": "v1"})), None);
    }

    #[test]
    fn the_highest_version_is_chosen_in_the_order_of_kubernetes() {
        for (listed, highest) in [
            ("v1beta2_v1beta10_v1beta1", "v1beta10"),
            ("v2alpha1_v1beta1", "v1beta1"),
            ("v3beta1_v1_v2", "v2"),
            ("zeta_v1alpha1", "v1alpha1"),
            ("zeta_eta", "eta"),
        ] {
            assert_eq!(contract(json!({"cluster.x-k8s.io/v1beta2": listed})).unwrap().1, highest);
        }
    }

    #[test]
    fn regular_plurals_are_found() {
        for (kind, name) in
            [("K3sPlane", "k3splanes.x.io"), ("Mesh", "meshes.x.io"), ("Proxy", "proxies.x.io")]
        {
            assert!(crd_names("x.io", kind).contains(&name.to_owned()), "{kind}");
        }
    }
}
