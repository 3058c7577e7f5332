//! What `kubebus doctor` learns through the watcher: CRDs, webhook configurations and nodes.

mod nodes;

use kubebus_kube::{Api, Failure, Found};
use kubebus_protocol::{Checkup, Code, Finding, Profile, Refusal, feed::kind_name, profile::Webhook};
use serde_json::Value;

pub(crate) async fn run(api: Api, profiles: &[Profile], checkup: Checkup) -> Result<Vec<Finding>, Refusal> {
    let unavailable = |failure| Refusal::new(Code::Unavailable, failure);
    let mut findings = Vec::new();
    for profile in profiles.iter().filter(|profile| checkup.runs(profile.name)) {
        for &[group, version, kind] in profile.custom_kinds {
            let found = api.find(group, version, kind).await.map_err(unavailable)?;
            findings.push(crd(profile.name, &kind_name(group, kind), version, &found));
        }
    }
    // A webhook is checked even if its worker does not run, as it may then refuse everything.
    for profile in profiles {
        for wanted @ Webhook { name, mutating, .. } in profile.webhooks {
            let resource =
                if *mutating { "mutatingwebhookconfigurations" } else { "validatingwebhookconfigurations" };
            match api.get::<Value>(&format!("/apis/admissionregistration.k8s.io/v1/{resource}")).await {
                Ok(list) => findings.extend(webhook(
                    profile.name,
                    wanted,
                    &list.unwrap_or_default(),
                    checkup.runs(profile.name),
                )),
                Err(failure @ Failure::Refused(_)) if failure.code() == 403 => {
                    findings.push(Finding::warning(
                        "webhooks",
                        format!("cannot check {name}: {failure}"),
                        format!("let the watcher list {resource}"),
                    ))
                }
                Err(failure) => return Err(unavailable(failure)),
            }
        }
    }
    findings.extend(nodes::check(&api).await.unwrap_or_else(|failure| {
        Some(Finding::warning(
            "nodes",
            format!("cannot check the nodes' taints: {failure}"),
            "run this again",
        ))
    }));
    Ok(findings)
}

fn crd(worker: &str, kind: &str, version: &str, found: &Found) -> Finding {
    match found {
        Found::Served(resource) if resource.subresources.iter().any(|name| name == "status") => {
            Finding::ok("crds", format!("{kind} is served at {}", resource.api_version))
        }
        Found::Served(_) => Finding::problem(
            "crds",
            format!("{kind} has no status subresource, which {worker} writes"),
            "add `subresources: {status: {}}` to each version of its CRD",
        ),
        Found::Elsewhere(served) => Finding::problem(
            "crds",
            format!("{worker} needs {kind} at {version}, and the cluster serves {served}"),
            format!("upgrade the CRD to a release that serves {version}"),
        ),
        Found::Absent => Finding::warning(
            "crds",
            format!("{kind} is not installed, so {worker} has nothing to do"),
            "run `kubebus crds --install`, or install its project's own CRDs",
        ),
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Whether a selector could skip kube-system. A term on any label but the namespace's name might.
fn spares_kube_system(selector: &Value) -> bool {
    const NAME: &str = "kubernetes.io/metadata.name";
    let excludes = |term: &Value| {
        let listed = items(&term["values"]).any(|value| value == "kube-system");
        match term["operator"].as_str() {
            Some("NotIn") => term["key"] != NAME || listed,
            Some("In") => term["key"] != NAME || !listed,
            Some("Exists") => term["key"] != NAME,
            _ => false,
        }
    };
    let mut labels = selector["matchLabels"].as_object().into_iter().flatten();
    items(&selector["matchExpressions"]).any(excludes)
        || labels.any(|(key, value)| key != NAME || value != "kube-system")
}

/// Judges a worker's webhook by a list of configurations. `served` says whether the worker runs.
fn webhook(worker: &str, wanted: &Webhook, list: &Value, served: bool) -> Option<Finding> {
    let Webhook { name, judges_pods, harm_of_absence, fix, .. } = *wanted;
    let found = items(&list["items"]).find_map(|configuration| {
        let hook = items(&configuration["webhooks"]).find(|hook| hook["name"] == name)?;
        Some((configuration["metadata"]["name"].as_str().unwrap_or_default(), hook))
    });
    let Some((configuration, hook)) = found else {
        let message = format!("{name} is not configured, so {harm_of_absence}");
        return served.then(|| Finding::warning("webhooks", message, fix));
    };
    let client = &hook["clientConfig"];
    let (message, fix) = if !served {
        (
            format!("{name} is configured, but no {worker} runs to answer it"),
            format!("start {worker}, or delete the webhook configuration {configuration}"),
        )
    } else if client["service"].is_object() && client["caBundle"].as_str().is_none_or(str::is_empty) {
        (
            format!("{name} has no caBundle, so the API server cannot trust it"),
            format!("set clientConfig.caBundle in {configuration} to the authority of --webhook-cert"),
        )
    } else if judges_pods && !spares_kube_system(&hook["namespaceSelector"]) {
        (
            format!("{name} covers kube-system, so an outage of the bus can keep its own pods from starting"),
            format!(
                "exclude kube-system and the namespaces of kubebus and NATS in the namespaceSelector of {configuration}"
            ),
        )
    } else {
        return Some(Finding::ok("webhooks", format!("{name} is configured")));
    };
    Some(Finding::problem("webhooks", message, fix))
}

#[cfg(test)]
mod tests {
    use kubebus_protocol::inspect::Level;
    use serde_json::json;

    use super::*;

    const POD_WEBHOOK: Webhook =
        Webhook { name: "pods.example.com", mutating: true, judges_pods: true, harm_of_absence: "", fix: "" };

    #[test]
    fn the_pod_webhook_must_be_served_trusted_and_spare_kube_system() {
        let judge = |ca: &str, skipped: &str, served| {
            let term =
                json!({"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": [skipped]});
            let hook = json!({
                "name": POD_WEBHOOK.name,
                "clientConfig": {"service": {}, "caBundle": ca},
                "namespaceSelector": {"matchExpressions": [term, {"key": "x", "operator": "DoesNotExist"}]},
            });
            webhook("w", &POD_WEBHOOK, &json!({"items": [{"webhooks": [hook]}]}), served).unwrap()
        };
        assert_eq!(judge("ca", "kube-system", true).level, Level::Ok);
        assert!(judge("ca", "kube-system", false).message.contains("no w runs"));
        assert!(judge("", "kube-system", true).message.contains("no caBundle"));
        assert!(judge("ca", "other", true).message.contains("covers kube-system"));
    }

    #[test]
    fn a_missing_webhook_matters_only_while_its_worker_runs() {
        assert_eq!(webhook("w", &POD_WEBHOOK, &json!({"items": []}), false), None);
        assert_eq!(webhook("w", &POD_WEBHOOK, &json!({"items": []}), true).unwrap().level, Level::Warning);
    }

    #[test]
    fn a_kind_at_another_version_is_worse_than_none() {
        assert_eq!(crd("w", "Cluster", "v1beta2", &Found::Absent).level, Level::Warning);
        assert_eq!(
            crd("w", "Cluster", "v1beta2", &Found::Elsewhere("cluster.x-k8s.io/v1beta1".into())).level,
            Level::Problem
        );
    }
}
