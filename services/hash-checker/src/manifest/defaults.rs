//! The defaults that the kubelet fills in. They are part of the hash, so none may ever change.

use serde_json::{Map, Value, json};

type Fields = Map<String, Value>;

/// Completes one struct, given the name of its type.
pub(super) fn complete(name: &str, fields: &mut Fields) {
    let defaults = match name {
        "PodSpec" => {
            host_ports(fields);
            tolerate_no_execute(fields);
            if let Some(grace) = fields.get_mut("terminationGracePeriodSeconds")
                && grace.as_i64().is_some_and(i64::is_negative)
            {
                *grace = 1.into();
            }
            json!({
                "dnsPolicy": "ClusterFirst",
                "enableServiceLinks": true,
                "restartPolicy": "Always",
                "schedulerName": "default-scheduler",
                "securityContext": {},
                "terminationGracePeriodSeconds": 30,
            })
        }
        "Container" => {
            requests_from_limits(fields);
            json!({
                "imagePullPolicy": pull_policy(fields.get("image")),
                "resources": {},
                "terminationMessagePath": "/dev/termination-log",
                "terminationMessagePolicy": "File",
            })
        }
        "ContainerPort" => json!({"protocol": "TCP"}),
        "Probe" => {
            json!({"failureThreshold": 3, "periodSeconds": 10, "successThreshold": 1, "timeoutSeconds": 1})
        }
        "HTTPGetAction" => json!({"path": "/", "scheme": "HTTP"}),
        "ObjectFieldSelector" => json!({"apiVersion": "v1"}),
        "ResourceFieldSelector" => json!({"divisor": "0"}),
        "Volume" if fields.keys().all(|field| field == "name") => json!({"emptyDir": {}}),
        "DownwardAPIVolumeSource" | "ProjectedVolumeSource" => json!({"defaultMode": 0o644}),
        "ImageVolumeSource" => json!({"pullPolicy": pull_policy(fields.get("reference"))}),
        "ISCSIVolumeSource" => json!({"iscsiInterface": "default"}),
        "RBDVolumeSource" => json!({"keyring": "/etc/ceph/keyring", "pool": "rbd", "user": "admin"}),
        "AzureDiskVolumeSource" => json!({"cachingMode": "ReadWrite", "fsType": "ext4", "kind": "Shared"}),
        _ => return,
    };
    fill(fields, defaults);
}

fn fill(fields: &mut Fields, defaults: Value) {
    let Value::Object(defaults) = defaults else { return };
    for (field, value) in defaults {
        fields.entry(field).or_insert(value);
    }
}

fn pull_policy(image: Option<&Value>) -> &'static str {
    let image = image.and_then(Value::as_str).unwrap_or_default();
    let (name, digest) = image.split_once('@').map_or((image, false), |(name, _)| (name, true));
    let (repository, tag) = match name.rsplit_once(':') {
        Some((repository, tag)) if !tag.contains('/') => (repository, tag),
        _ => (name, if digest { "" } else { "latest" }),
    };
    // A reference that does not parse has no tag at all.
    let last = repository.rsplit('/').next().unwrap_or_default();
    let parses =
        !last.is_empty() && last.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '.' | '_' | '-'));
    if parses && tag == "latest" { "Always" } else { "IfNotPresent" }
}

fn requests_from_limits(container: &mut Fields) {
    if let Some(Value::Object(resources)) = container.get_mut("resources")
        && let Some(limits) = resources.get("limits").cloned()
        && let Value::Object(requests) = resources.entry("requests").or_insert_with(|| json!({}))
    {
        fill(requests, limits);
    }
}

fn host_ports(spec: &mut Fields) {
    if !spec.contains_key("hostNetwork") {
        return;
    }
    let lists = spec.iter_mut().filter(|(field, _)| super::CONTAINER_LISTS.contains(&field.as_str()));
    let containers = lists.filter_map(|(_, list)| list.as_array_mut()).flatten();
    let ports = containers.filter_map(|container| container.get_mut("ports")?.as_array_mut()).flatten();
    for port in ports.filter_map(Value::as_object_mut) {
        if let Some(number) = port.get("containerPort").cloned() {
            port.entry("hostPort").or_insert(number);
        }
    }
}

fn tolerate_no_execute(spec: &mut Fields) {
    let wanted = json!({"effect": "NoExecute", "operator": "Exists"});
    let Value::Array(tolerations) = spec.entry("tolerations").or_insert_with(|| json!([])) else { return };
    let mut present = false;
    for toleration in tolerations.iter_mut() {
        if ["key", "operator", "value", "effect"].iter().all(|field| toleration[field] == wanted[field]) {
            toleration.clone_from(&wanted);
            present = true;
        }
    }
    if !present {
        tolerations.push(wanted);
    }
}
