//! Minimal CRDs for Cluster API's kinds, for clusters that do not have Cluster API.
//!
//! They describe the fields that the worker reads and writes, and keep any others as they are given.

use serde_json::{Value, json};

use crate::objects::{GROUP, VERSION};

/// The CRDs of Cluster, ClusterClass, MachineDeployment, MachinePool, MachineSet and Machine.
pub fn crds() -> Vec<Value> {
    vec![
        cluster(),
        cluster_class(),
        machine_group("MachineDeployment", "machinedeployments", "md"),
        machine_group("MachinePool", "machinepools", "mp"),
        machine_group("MachineSet", "machinesets", "ms"),
        machine(),
    ]
}

fn cluster() -> Value {
    let reference = || {
        let fields = json!({"apiGroup": string(), "kind": string(), "name": string()});
        json!({"type": "object", "required": ["apiGroup", "kind", "name"], "properties": fields})
    };
    let spec = json!({
        "paused": {"type": "boolean"},
        "controlPlaneRef": reference(),
        "infrastructureRef": reference(),
        "topology": object(json!({"classRef": object(json!({"name": string(), "namespace": string()}))})),
        "availabilityGates": gates(),
    });
    let block = || object(counters("desiredReplicas", count()));
    let status = json!({"conditions": conditions(), "controlPlane": block(), "workers": block()});
    let columns = json!([
        condition_column("Available", "Available"),
        condition_column("Workers available", "WorkersAvailable"),
        count_column("CP desired", ".status.controlPlane.desiredReplicas"),
        count_column("CP ready", ".status.controlPlane.readyReplicas"),
        count_column("W desired", ".status.workers.desiredReplicas"),
        count_column("W ready", ".status.workers.readyReplicas"),
    ]);
    definition(["Cluster", "clusters", "cl"], spec, status, columns)
}

fn cluster_class() -> Value {
    let spec = json!({"availabilityGates": gates()});
    let status = json!({"conditions": conditions()});
    definition(["ClusterClass", "clusterclasses", "cc"], spec, status, json!([]))
}

fn machine_group(kind: &str, plural: &str, short: &str) -> Value {
    let columns = json!([
        cluster_column(),
        condition_column("Available", "Available"),
        count_column("Desired", ".spec.replicas"),
        count_column("Ready", ".status.readyReplicas"),
    ]);
    let status = counters("conditions", conditions());
    let mut crd = definition([kind, plural, short], json!({"replicas": count()}), status, columns);
    crd["spec"]["versions"][0]["subresources"]["scale"] =
        json!({"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"});
    crd
}

fn machine() -> Value {
    let status = json!({
        "conditions": conditions(),
        "nodeRef": object(json!({"name": string()})),
        "nodeInfo": object(json!({"kubeletVersion": string()})),
    });
    let columns = json!([cluster_column(), condition_column("Ready", "Ready")]);
    definition(["Machine", "machines", "ma"], json!({"version": string()}), status, columns)
}

fn definition([kind, plural, short]: [&str; 3], spec: Value, status: Value, mut columns: Value) -> Value {
    if let Some(columns) = columns.as_array_mut() {
        columns.push(json!({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}));
    }
    let schema = json!({
        "description": format!("A Cluster API {kind}."),
        "type": "object",
        "properties": {"spec": object(spec), "status": object(status)},
    });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{GROUP}")},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural, "shortNames": [short], "categories": ["cluster-api"]},
            "versions": [{
                "name": VERSION,
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "additionalPrinterColumns": columns,
                "schema": {"openAPIV3Schema": schema},
            }],
        },
    })
}

/// The counters that every kind has, and one more field.
fn counters(name: &str, schema: Value) -> Value {
    let version = json!({"version": string(), "replicas": count()});
    json!({
        name: schema,
        "replicas": count(),
        "readyReplicas": count(),
        "availableReplicas": count(),
        "upToDateReplicas": count(),
        "versions": {"type": "array", "items": {"type": "object", "required": ["version"], "properties": version}},
    })
}

fn conditions() -> Value {
    let fields = json!({
        "type": string(),
        "status": {"type": "string", "enum": ["True", "False", "Unknown"]},
        "reason": string(),
        "message": {"type": "string", "maxLength": 32_768},
        "lastTransitionTime": {"type": "string", "format": "date-time"},
        "observedGeneration": {"type": "integer", "format": "int64"},
    });
    keyed_list(&["type", "status"], fields)
}

fn gates() -> Value {
    let polarity = json!({"type": "string", "enum": ["Positive", "Negative"]});
    keyed_list(&["conditionType"], json!({"conditionType": string(), "polarity": polarity}))
}

/// A list whose entries are told apart by the first of their `required` fields.
fn keyed_list(required: &[&str], fields: Value) -> Value {
    json!({
        "type": "array",
        "maxItems": 32,
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": required.get(..1),
        "items": {"type": "object", "required": required, "properties": fields},
    })
}

fn object(fields: Value) -> Value {
    json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": fields})
}

fn string() -> Value {
    json!({"type": "string"})
}

fn count() -> Value {
    json!({"type": "integer", "format": "int32"})
}

fn cluster_column() -> Value {
    json!({"name": "Cluster", "type": "string", "jsonPath": r".metadata.labels.cluster\.x-k8s\.io/cluster-name"})
}

fn condition_column(name: &str, condition: &str) -> Value {
    let path = format!(r#".status.conditions[?(@.type=="{condition}")].status"#);
    json!({"name": name, "type": "string", "jsonPath": path})
}

fn count_column(name: &str, path: &str) -> Value {
    json!({"name": name, "type": "integer", "jsonPath": path})
}
