//! The one test that the Website operator passes in every language, and its kube-rs twin too.

use std::{fs, path::PathBuf, time::Duration};

use kubebus_sandbox::{
    Api, Launch, Port, Sandbox, Service, condition, consistently, eventually, eventually_eq, tools,
};
use serde_json::{Value, json};

use crate::{
    extend::{example, prepared},
    harness::Suite,
};

const SITE: (&str, &str) = ("example.com/v1", "Website");
const KINDS: [(&str, &str); 4] = [SITE, ("v1", "ConfigMap"), ("apps/v1", "Deployment"), ("v1", "Service")];
const TWIN_WEBHOOK: &str = "
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: twin}
webhooks:
  - name: twin.example.com
    admissionReviewVersions: [v1]
    sideEffects: None
    clientConfig: {service: {path: /validate}}
    rules: [{operations: [CREATE, UPDATE], apiGroups: [example.com], apiVersions: [v1], resources: [websites]}]
";

pub fn register(suite: &mut Suite) {
    suite.test(the_twin_keeps_a_website);
    suite.test(the_example_has_at_most_60_percent_of_the_twins_lines);
    suite.test(the_tutorial_shows_the_code_that_is_run);
}

/// One of those programs, with its CRD and its webhook installed.
pub struct Operator {
    pub service: Service,
    uploads: PathBuf,
    _port: Port,
}

impl Operator {
    pub async fn start(sb: &Sandbox, crd: &str, launch: Launch, webhooks: &str) -> Self {
        sb.api().apply_yaml(crd).await;
        let (certificate, port, uploads) =
            (sb.certificate("website"), Port::reserve(), sb.dir().join("uploads"));
        sb.register_webhooks(webhooks, &[port.address()]).await;
        let launch =
            launch.env("KUBEBUS_WEBHOOK_CERT", certificate.cert).env("KUBEBUS_WEBHOOK_KEY", certificate.key);
        let service =
            launch.env("KUBEBUS_WEBHOOK_ADDR", port.to_string()).env("UPLOADS_DIR", &uploads).spawn();
        Self { service, uploads, _port: port }
    }
}

/// The Website of the tutorial, in a namespace of its own.
pub struct Site<'a> {
    api: &'a Api,
    key: String,
    pub uploads: PathBuf,
}

fn manifest(namespace: &str) -> Value {
    let text = fs::read_to_string(example("website-operator/website.yaml")).unwrap();
    let mut site: Value = serde_saphyr::from_str(&text).unwrap();
    site["metadata"]["namespace"] = namespace.into();
    site
}

impl<'a> Site<'a> {
    pub async fn create(sb: &'a Sandbox, operator: &Operator, namespace: &str) -> Self {
        let api = sb.api();
        api.create_namespace(namespace).await;
        eventually("the Website to be admitted", async || api.try_create(manifest(namespace)).await).await;
        let site = Self {
            api,
            key: format!("{namespace}/shop"),
            uploads: operator.uploads.join(namespace).join("shop"),
        };
        site.reports("Synced", "True").await;
        fs::create_dir_all(&site.uploads).unwrap();
        site
    }

    async fn field(&self, kind: &str, pointer: &str) -> Value {
        let (api_version, _) = KINDS.iter().find(|(_, known)| *known == kind).unwrap();
        self.api.field(api_version, kind, &self.key, pointer).await
    }

    async fn has(&self, kind: &str, pointer: &str, value: Value) {
        eventually_eq(&format!("{pointer} of the {kind}"), value, async || self.field(kind, pointer).await)
            .await;
    }

    async fn set(&self, spec: Value) {
        self.api.patch(SITE.0, SITE.1, &self.key, json!({"spec": spec})).await;
    }

    /// Waits until a condition has this status for the present generation, and gives it.
    async fn reports(&self, name: &str, status: &str) -> Value {
        eventually(&format!("{name} to be {status}"), async || {
            let site = self.field("Website", "").await;
            let found = condition(&site, name).clone();
            let is_so =
                found["status"] == status && found["observedGeneration"] == site["metadata"]["generation"];
            if is_so { Ok(found) } else { Err(site["status"].clone()) }
        })
        .await
    }

    pub async fn delete(&self) {
        self.api.delete(SITE.0, SITE.1, &self.key).await;
    }

    pub async fn stays(&self) {
        let is_there = async || self.uploads.exists() && !self.field("Website", "").await.is_null();
        consistently("the Website and its uploads to stay", Duration::from_secs(2), is_there).await;
    }

    pub async fn goes(&self) {
        self.has("Website", "", Value::Null).await;
        assert!(!self.uploads.exists());
    }

    /// A Deployment's own controller writes its status, so its generation stands for its version.
    async fn versions(&self) -> Vec<Value> {
        let pointer =
            |kind| if kind == "Deployment" { "/metadata/generation" } else { "/metadata/resourceVersion" };
        futures::future::join_all(KINDS.map(|(_, kind)| self.field(kind, pointer(kind)))).await
    }
}

pub async fn keeps_a_website(sb: &Sandbox, operator: &mut Operator) {
    let site = Site::create(sb, operator, "shop").await;
    let mut invalid = manifest("default");
    invalid["spec"]["pages"] = json!({});
    let refusal = sb.api().try_create(invalid).await.unwrap_err();
    assert!(format!("{refusal:?}").contains("spec.pages needs an index.html"), "{refusal:?}");

    let uid = site.field("Website", "/metadata/uid").await;
    for (_, kind) in &KINDS[1..] {
        let owner = site.field(kind, "/metadata/ownerReferences/0").await;
        assert_eq!((&owner["uid"], &owner["controller"]), (&uid, &json!(true)), "{kind}");
    }
    site.reports("Ready", "False").await;
    children_follow_the_spec_and_are_repaired(&site).await;
    refusals_are_reported(&site).await;

    operator.service.terminate().await;
    let at_rest = site.versions().await;
    operator.service.restart();
    // A second Website shows that the restarted operator has begun to work.
    Site::create(sb, operator, "second").await;
    consistently("nothing to change", Duration::from_secs(2), async || site.versions().await == at_rest)
        .await;

    // A file in place of the folder makes the clean-up fail.
    fs::remove_dir(&site.uploads).unwrap();
    fs::write(&site.uploads, "").unwrap();
    site.delete().await;
    site.stays().await;
    fs::remove_file(&site.uploads).unwrap();
    site.goes().await;
}

async fn children_follow_the_spec_and_are_repaired(site: &Site<'_>) {
    let Site { api, key, .. } = site;
    let before = site.reports("Synced", "True").await;
    site.set(json!({"pages": {"sale.html": null}})).await;
    site.has("ConfigMap", "/data", json!({"index.html": "Welcome"})).await;
    assert_eq!(site.reports("Synced", "True").await["lastTransitionTime"], before["lastTransitionTime"]);

    api.patch("v1", "ConfigMap", key, json!({"data": {"index.html": "Defaced", "theirs": "kept"}})).await;
    site.has("ConfigMap", "/data", json!({"index.html": "Welcome", "theirs": "kept"})).await;
    api.patch("v1", "Service", key, json!({"spec": {"selector": {"extra": "drift"}}})).await;
    site.has("Service", "/spec/selector", json!({"example.com/website": "shop"})).await;
    api.patch("v1", "ConfigMap", key, json!({"metadata": {"labels": null}, "data": null})).await;
    site.has("ConfigMap", "/data", json!({"index.html": "Welcome"})).await;
    api.delete("v1", "Service", key).await;
    site.has("Service", "/spec/ports/0/port", json!(80)).await;

    for value in ["1", "2"] {
        let metadata = json!({"namespace": "shop", "name": "shop-keys"});
        let secret = api.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"k": value}})).await;
        let pointer = "/spec/template/metadata/annotations/example.com~1secret";
        site.has("Deployment", pointer, secret["metadata"]["resourceVersion"].clone()).await;
    }
    site.set(json!({"secret": null, "expose": false})).await;
    site.has("Deployment", "/spec/template/spec/containers/0/envFrom", Value::Null).await;
    site.has("Service", "", Value::Null).await;
}

async fn refusals_are_reported(site: &Site<'_>) {
    let metadata = json!({"namespace": "shop", "name": "shop"});
    let theirs = json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 1}]}});
    let theirs = site.api.create(theirs).await;
    site.set(json!({"image": "nginx:2"})).await;
    site.reports("Synced", "True").await;
    site.set(json!({"expose": true})).await;
    assert!(site.reports("Synced", "False").await["message"].to_string().contains("does not belong"));
    assert_eq!(site.field("Service", "").await, theirs);
    site.api.delete("v1", "Service", &site.key).await;
    site.reports("Synced", "True").await;

    site.set(json!({"replicas": -1, "pages": {"index.html": "New"}})).await;
    assert!(site.reports("Synced", "False").await["message"].to_string().contains("spec.replicas"));
    assert_eq!(site.field("ConfigMap", "/data/index.html").await, "New");
    site.set(json!({"replicas": 0})).await;
    site.reports("Synced", "True").await;
    site.reports("Ready", "True").await;
}

async fn the_twin_keeps_a_website() {
    let program = prepared(|| tools::cargo_build(&["--example=website-twin"], "website-twin")).await;
    let sb = crate::sandbox().controller_manager().start().await;
    let crd = sb.command(&program, ["--print-crds"]).output().await.success();
    let mut twin = Operator::start(&sb, &crd, sb.command(&program, [""; 0]), TWIN_WEBHOOK).await;
    keeps_a_website(&sb, &mut twin).await;
}

fn source(path: &str) -> String {
    fs::read_to_string(example(path)).unwrap()
}

async fn the_example_has_at_most_60_percent_of_the_twins_lines() {
    let lines = |path| {
        source(path).lines().filter(|line| !line.trim().is_empty() && !line.trim().starts_with("//")).count()
    };
    let (ours, theirs) = (lines("website-operator/src/main.rs"), lines("../tests/website/twin.rs"));
    assert!(ours * 100 <= theirs * 60, "{ours} lines against {theirs}");
    assert!(
        source("../docs/from-kube-rs.md").contains(&format!("{ours} lines against {theirs}")),
        "{ours} and {theirs}"
    );
}

async fn the_tutorial_shows_the_code_that_is_run() {
    let page = source("../docs/writing-an-operator.md");
    let shown =
        String::from_iter(page.split("```rust\n").skip(1).map(|rest| rest.split("```").next().unwrap()));
    let code = source("website-operator/src/main.rs") + &source("website-operator/src/tests.rs");
    let lines = |text: &str| Vec::from_iter(text.lines().filter(|line| !line.is_empty()).map(String::from));
    assert_eq!(lines(&shown), lines(&code));
}
