//! Cases from Cluster API's tests and from its real controller, on its own CRDs. All are kept outside this repository.

use kubebus_sandbox::{Api, Sandbox, Service, condition, eventually};
use serde_json::{Value, json};

use super::changes::A_WHILE;
use super::space::{Space, V1BETA2, reported};
use crate::data;
use crate::harness::{Group, Suite};

pub fn register(suite: &mut Suite) {
    let mut group = Group::new(Rig::start, |rig| &rig.sandbox).ignored_if(data::is_absent());
    let cases = if data::is_absent() { Vec::new() } else { cases() };
    for (number, case) in cases.into_iter().enumerate() {
        let words = case["name"].as_str().unwrap().split(|c: char| !c.is_ascii_alphanumeric());
        let label = Vec::from_iter(words.filter(|word| !word.is_empty())).join("_");
        group = group.shared_case(on_upstreams_crds, &label, (number, case));
    }
    suite.group(
        group.shared(what_the_schema_would_refuse_is_made_to_fit).shared(upstreams_crds_are_not_printed),
    );
}

fn cases() -> Vec<Value> {
    ["cases", "upstream"].into_iter().flat_map(read).collect()
}

pub fn read(name: &str) -> Vec<Value> {
    data::read(&format!("cluster-status/{name}.jsonl"))
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

struct Rig {
    _up: Service,
    api: Api,
    sandbox: Sandbox,
}

impl Rig {
    async fn start() -> Self {
        assert!(cases().len() >= 70);
        let sandbox = crate::sandbox().start().await;
        let api = sandbox.api().clone();
        for file in std::fs::read_dir(data::path("crds/cluster-api")).unwrap() {
            api.apply_yaml(&std::fs::read_to_string(file.unwrap().path()).unwrap()).await;
        }
        let name = "kubeadmcontrolplanes.controlplane.cluster.x-k8s.io";
        let contract = json!({"metadata": {"labels": {V1BETA2: "v1beta2"}}});
        api.patch("apiextensions.k8s.io/v1", "CustomResourceDefinition", name, contract).await;
        let up = sandbox.kubebus(["up", "--only", "cluster-aggregator"]).start().await;
        Self { _up: up, api, sandbox }
    }
}

async fn upstreams_crds_are_not_printed(Rig { sandbox, .. }: &Rig) {
    let printed = sandbox.kubebus(["crds"]).output().await.success();
    assert!(!printed.contains("cluster.x-k8s.io"), "{printed}");
}

async fn on_upstreams_crds(Rig { api, .. }: &Rig, (number, case): (usize, Value)) {
    let space = Space::empty(api, &format!("case-{number}")).await;
    let mut uids: Vec<(String, String)> = Vec::new();
    for object in case["objects"].as_array().unwrap() {
        let text =
            uids.iter().fold(object.to_string(), |text, (placeholder, uid)| text.replace(placeholder, uid));
        let created = space.create(serde_json::from_str(&text).unwrap()).await;
        let [kind, name] =
            [&created["kind"], &created["metadata"]["name"]].map(|field| field.as_str().unwrap());
        uids.push((format!(r#""$uid:{kind}/{name}""#), created["metadata"]["uid"].to_string()));
    }
    let check = async || meets(&space.cluster("c").await, &case["expect"]);
    let name = case["name"].as_str().unwrap();
    // The expected status can also show in passing, before the last objects have been taken in.
    eventually(name, async || {
        check().await?;
        tokio::time::sleep(A_WHILE).await;
        check().await
    })
    .await;
}

/// An expected null is an absent field, and a field that is not expected is not checked.
fn meets(cluster: &Value, expected: &Value) -> Result<(), String> {
    let has = |seen: &Value, fields: &Value| {
        fields.as_object().into_iter().flatten().all(|(name, value)| seen[name] == *value)
    };
    let mut conditions = expected["conditions"].as_array().into_iter().flatten();
    let is_met = !condition(cluster, "RollingOut").is_null()
        && ["workers", "controlPlane"].iter().all(|block| has(&cluster["status"][block], &expected[block]))
        && conditions.all(|fields| has(condition(cluster, fields["type"].as_str().unwrap()), fields));
    if is_met { Ok(()) } else { Err(format!("{} instead of {expected}", cluster["status"])) }
}

async fn what_the_schema_would_refuse_is_made_to_fit(Rig { api, .. }: &Rig) {
    let foreign: Value = (0..25).map(|n| reported(&format!("Foreign{n}"), "True", "")).collect();
    let space =
        Space::new(api, "limits", json!({"spec": {"paused": false}, "status": {"conditions": foreign}}))
            .await;
    for minor in 0..33 {
        let infrastructure = json!({"apiGroup": "example.com", "kind": "Host", "name": "host"});
        let spec = json!({
            "clusterName": "c",
            "bootstrap": {"dataSecretName": "boot"},
            "infrastructureRef": infrastructure,
            "version": format!("v1.{minor}.0"),
        });
        let message = format!("{minor} {}", "x".repeat(20_000));
        let conditions =
            ["HealthCheckSucceeded", "OwnerRemediated"].map(|name| reported(name, "False", &message));
        let fields =
            json!({"metadata": space.owned().await, "spec": spec, "status": {"conditions": conditions}});
        space.add("Machine", &format!("m{minor}"), fields).await;
    }
    space.has("c", "/workers/replicas", json!(33)).await;
    let cluster = space.cluster("c").await;
    assert_eq!(cluster["status"]["workers"]["versions"].as_array().unwrap().len(), 32);
    assert_eq!(cluster["status"]["conditions"].as_array().unwrap().len(), 32);
    assert_eq!(condition(&cluster, "Remediating")["message"].as_str().unwrap().len(), 32_768);
    let warned = async || {
        api.list("v1", "Event", "limits").await.iter().any(|event| event["reason"] == "TooManyConditions")
    };
    eventually("a warning", warned).await;
}
