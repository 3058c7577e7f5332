//! The checks that make the kubelet refuse a well-formed Pod.
//!
//! These are all the rules that apply to static pods alone, and the general ones that people commonly break.
//! The API server applies the remaining general rules when it is asked for the mirror pod.

use std::collections::BTreeSet;

use kubebus_runtime::protocol::names::{is_label, is_label_value, is_object_name};
use serde_json::Value;

use super::{CONTAINER_LISTS, Error, entries, items, quantity, text_of};
use crate::path::Path;

/// Fields that name an API object, at whatever depth they stand in the spec.
const REFERENCES: &[(&str, &str)] = &[
    ("azureFile", "a secret"),
    ("clusterTrustBundle", "a cluster trust bundle"),
    ("configMap", "a config map"),
    ("configMapKeyRef", "a config map"),
    ("configMapRef", "a config map"),
    ("csi", "a CSI driver"),
    ("ephemeral", "a persistent volume claim"),
    ("glusterfs", "endpoints"),
    ("persistentVolumeClaim", "a persistent volume claim"),
    ("podCertificate", "a pod certificate"),
    ("resourceClaims", "a resource claim"),
    ("secret", "a secret"),
    ("secretKeyRef", "a secret"),
    ("secretRef", "a secret"),
    ("serviceAccount", "a service account"),
    ("serviceAccountName", "a service account"),
    ("serviceAccountToken", "a service account"),
];
const MAX_ANNOTATIONS: usize = 256 << 10;
const LABEL: &str = "must be at most 63 lower-case letters, digits and inner dashes";
const PROBES: [&str; 3] = ["livenessProbe", "readinessProbe", "startupProbe"];
const HANDLERS: [&str; 4] = ["exec", "grpc", "httpGet", "tcpSocket"];

/// Checks a pod that is clean and has its defaults.
pub(super) fn validate(pod: &Value) -> Result<(), Error> {
    metadata(&pod["metadata"], &Path::Root.field("metadata"))?;
    let spec = &pod["spec"];
    let path = Path::Root.field("spec");
    references(spec, &path)?;
    let pulls = items(&spec["imagePullSecrets"]).iter().any(|secret| secret.get("name").is_some());
    require(!pulls, &path.field("imagePullSecrets"), "refers to a secret, which a static pod may not")?;
    for field in ["schedulingGates", "ephemeralContainers"] {
        require(spec.get(field).is_none(), &path.field(field), "may not be set in a static pod")?;
    }
    one_of(spec, "restartPolicy", &["Always", "OnFailure", "Never"], &path)?;
    one_of(spec, "dnsPolicy", &["ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"], &path)?;
    require(spec.get("containers").is_some(), &path.field("containers"), "is required")?;

    let mut volumes = BTreeSet::new();
    for (at, volume) in items(&spec["volumes"]).iter().enumerate() {
        let path = path.field("volumes");
        unique_name(volume, &mut volumes, &path.item(at))?;
        require(entries(volume).count() == 2, &path.item(at), "must have one type")?;
    }
    let mut names = BTreeSet::new();
    for list in CONTAINER_LISTS {
        for (at, item) in items(&spec[list]).iter().enumerate() {
            let path = path.field(list);
            unique_name(item, &mut names, &path.item(at))?;
            container(item, &volumes, spec["hostNetwork"] == true, &path.item(at))?;
        }
    }
    Ok(())
}

fn metadata(metadata: &Value, path: &Path<'_>) -> Result<(), Error> {
    let name = text_of(&metadata["name"]);
    require(!name.is_empty(), &path.field("name"), "is required")?;
    // The rule applies once the node's name is appended.
    let valid = is_object_name(&format!("{name}-n"));
    require(valid, &path.field("name"), "must be at most 251 lower-case letters, digits, dashes and dots")?;
    require(metadata["namespace"].as_str().is_none_or(is_label), &path.field("namespace"), LABEL)?;
    for (key, value) in entries(&metadata["labels"]) {
        let valid = is_qualified(key) && value.as_str().is_some_and(is_label_value);
        require(valid, &path.field("labels").field(key), "is not a valid label")?;
    }
    let path = path.field("annotations");
    let mut size = 0;
    for (key, value) in entries(&metadata["annotations"]) {
        require(is_qualified(&key.to_lowercase()), &path.field(key), "is not a valid annotation name")?;
        size += key.len() + text_of(value).len();
    }
    require(size <= MAX_ANNOTATIONS, &path, "must be at most 256 KiB in all")
}

fn references(value: &Value, path: &Path<'_>) -> Result<(), Error> {
    for (at, item) in items(value).iter().enumerate() {
        references(item, &path.item(at))?;
    }
    // The keys of these maps are the user's own words.
    let maps = ["nodeSelector", "matchLabels", "options", "limits", "requests", "overhead"];
    for (field, value) in entries(value).filter(|(field, _)| !maps.contains(&field.as_str())) {
        if let Some((_, object)) = REFERENCES.iter().find(|(known, _)| known == field) {
            let rule = format!("refers to {object}, which a static pod may not");
            return Err(Error::invalid(&path.field(field), rule));
        }
        references(value, &path.field(field))?;
    }
    Ok(())
}

fn container(
    container: &Value,
    volumes: &BTreeSet<&str>,
    host_network: bool,
    path: &Path<'_>,
) -> Result<(), Error> {
    let image = text_of(&container["image"]);
    let valid = !image.is_empty() && image.trim() == image;
    require(valid, &path.field("image"), "is required, with no space around it")?;
    one_of(container, "imagePullPolicy", &["Always", "IfNotPresent", "Never"], path)?;
    one_of(container, "terminationMessagePolicy", &["File", "FallbackToLogsOnError"], path)?;
    for (at, item) in items(&container["ports"]).iter().enumerate() {
        port(item, host_network, &path.field("ports").item(at))?;
    }
    for (at, variable) in items(&container["env"]).iter().enumerate() {
        let valid = variable.get("name").is_some() && entries(variable).count() <= 2;
        require(valid, &path.field("env").item(at), "must have a name, and not both value and valueFrom")?;
    }
    let mut targets = BTreeSet::new();
    for (at, mount) in items(&container["volumeMounts"]).iter().enumerate() {
        let path = path.field("volumeMounts");
        require(volumes.contains(text_of(&mount["name"])), &path.item(at).field("name"), "names no volume")?;
        let valid = mount["mountPath"].as_str().is_some_and(|target| targets.insert(target));
        require(valid, &path.item(at).field("mountPath"), "is required, and must be unique")?;
    }
    for (name, probe) in PROBES.iter().filter_map(|name| Some((name, container.get(name)?))) {
        let valid = HANDLERS.iter().filter_map(|handler| probe.get(handler)).count() == 1;
        require(valid, &path.field(name), "must have one of exec, grpc, httpGet and tcpSocket")?;
    }
    requests(&container["resources"], &path.field("resources").field("requests"))
}

fn requests(resources: &Value, path: &Path<'_>) -> Result<(), Error> {
    let amount = |value: &Value| value.as_str().and_then(quantity::resource_nanos);
    for (name, request) in entries(&resources["requests"]) {
        let allowed = 0..=amount(&resources["limits"][name]).unwrap_or(i128::MAX);
        let valid = amount(request).is_some_and(|request| allowed.contains(&request));
        require(valid, &path.field(name), "must be between 0 and the limit")?;
    }
    Ok(())
}

fn port(port: &Value, host_network: bool, path: &Path<'_>) -> Result<(), Error> {
    let valid = port["containerPort"].as_i64().is_some_and(|number| (1..=65535).contains(&number));
    require(valid, &path.field("containerPort"), "must be between 1 and 65535")?;
    let same = !host_network || port["hostPort"] == port["containerPort"];
    require(same, &path.field("hostPort"), "must equal containerPort under hostNetwork")?;
    one_of(port, "protocol", &["TCP", "UDP", "SCTP"], path)
}

fn unique_name<'a>(item: &'a Value, taken: &mut BTreeSet<&'a str>, path: &Path<'_>) -> Result<(), Error> {
    let name = text_of(&item["name"]);
    require(!name.is_empty(), &path.field("name"), "is required")?;
    require(is_label(name), &path.field("name"), LABEL)?;
    require(taken.insert(name), &path.field("name"), "is used twice")
}

fn one_of(parent: &Value, field: &str, allowed: &[&str], path: &Path<'_>) -> Result<(), Error> {
    if allowed.contains(&text_of(&parent[field])) {
        return Ok(());
    }
    Err(Error::invalid(&path.field(field), format!("must be one of {}", allowed.join(", "))))
}

fn require(is_met: bool, path: &Path<'_>, rule: &str) -> Result<(), Error> {
    if is_met { Ok(()) } else { Err(Error::invalid(path, rule)) }
}

fn is_qualified(key: &str) -> bool {
    let (prefix, name) = key.split_once('/').map_or((None, key), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_object_name) && !name.is_empty() && is_label_value(name)
}
