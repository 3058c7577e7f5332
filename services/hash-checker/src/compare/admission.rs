//! Takes out of a mirror pod what the API server's own admission put in.
//!
//! A dry run shows today's admission, and the mirror pod shows that of the day it was made.

use serde_json::Value;

use crate::manifest::{CONTAINER_LISTS, items, text_of};

const LIMIT_RANGER: &str = "kubernetes.io/limit-ranger";
const APP_ARMOR: &str = "container.apparmor.security.beta.kubernetes.io/";

/// Both pods are in their comparable form.
pub(super) fn undo(mirror: &mut Value, manifest: &Value) {
    let limited = mirror["metadata"]["annotations"][LIMIT_RANGER].clone();
    adopt(&mut mirror["metadata"]["annotations"], &manifest["metadata"]["annotations"], LIMIT_RANGER);
    let spec = &mut mirror["spec"];
    let wanted = &manifest["spec"];
    adopt(spec, wanted, "priority");
    adopt(spec, wanted, "preemptionPolicy");
    // The two system classes cannot be the global default, so they came from a manifest.
    if !text_of(&spec["priorityClassName"]).starts_with("system-") {
        drop_unset(spec, wanted, |field| field == "priorityClassName");
    }
    if spec.get("runtimeClassName").is_some() {
        runtime_class(spec, wanted);
    }
    if wanted["resources"].get("limits").is_some()
        && let Some(resources) = spec.get_mut("resources")
    {
        drop_unset_in(resources, &wanted["resources"], "requests", |_| true);
    }
    for (list, noun) in CONTAINER_LISTS.into_iter().zip(["container", "init container"]) {
        for container in spec.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
            let Some(wanted) = items(&wanted[list]).iter().find(|other| other["name"] == container["name"])
            else {
                continue;
            };
            let name = text_of(&wanted["name"]);
            limit_range(container, wanted, text_of(&limited), &format!("{noun} {name}"));
            if manifest["metadata"]["annotations"].get(format!("{APP_ARMOR}{name}")).is_some() {
                drop_unset_in(container, wanted, "securityContext", |field| field == "appArmorProfile");
            }
        }
    }
}

fn runtime_class(spec: &mut Value, wanted: &Value) {
    drop_unset(spec, wanted, |field| field == "overhead");
    drop_unset_in(spec, wanted, "nodeSelector", |_| true);
    if let Some(Value::Array(tolerations)) = spec.get_mut("tolerations") {
        tolerations.retain(|toleration| items(&wanted["tolerations"]).contains(toleration));
    }
}

/// Drops just the resources that the annotation lists, so that one removed from the manifest is still found.
/// It reads `LimitRanger plugin set: cpu, memory request for container a; cpu limit for init container b`.
fn limit_range(container: &mut Value, wanted: &Value, annotation: &str, whose: &str) {
    let Some(resources) = container.get_mut("resources") else { return };
    for clause in annotation.trim_start_matches("LimitRanger plugin set: ").split("; ") {
        for (field, noun) in [("requests", "request"), ("limits", "limit")] {
            if let Some(names) = clause.strip_suffix(&format!(" {noun} for {whose}")) {
                drop_unset_in(resources, &wanted["resources"], field, |name| {
                    names.split(", ").any(|n| n == name)
                });
            }
        }
    }
}

/// Makes one field agree with the manifest.
fn adopt(mirror: &mut Value, wanted: &Value, field: &str) {
    let Value::Object(fields) = mirror else { return };
    match wanted.get(field) {
        Some(value) => fields.insert(field.into(), value.clone()),
        None => fields.remove(field),
    };
}

/// Drops the chosen fields, where the manifest does not set them.
fn drop_unset(mirror: &mut Value, wanted: &Value, chosen: impl Fn(&str) -> bool) {
    if let Value::Object(fields) = mirror {
        fields.retain(|field, _| !chosen(field) || wanted.get(field).is_some());
    }
}

/// The same one level down, dropping `parent` too if that leaves it empty.
fn drop_unset_in(mirror: &mut Value, wanted: &Value, parent: &str, chosen: impl Fn(&str) -> bool) {
    let Some(inner) = mirror.get_mut(parent) else { return };
    drop_unset(inner, &wanted[parent], chosen);
    if inner.as_object().is_some_and(|fields| fields.is_empty()) {
        drop_unset(mirror, wanted, |field| field == parent);
    }
}
