//! The Website operator, with only the rights that the chart gives it from the values that it prints.

use std::path::PathBuf;

use kubebus_runtime::testing::RecordedPass;
use kubebus_sandbox::{Launch, Sandbox, Service, eventually, tools};
use serde_json::json;

use super::website::{Operator, Site, keeps_a_website};
use crate::{
    deploy::release::{NAMESPACE, Nats, Release, helm, source},
    extend::prepared,
    harness::{Group, Suite},
};

const WORKER: &str = "my-website";

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Rig::start, |rig| &rig.sb)
            .exclusive(the_example_keeps_a_website)
            .exclusive(neither_a_held_worker_nor_its_shadow_cleans_up)
            .exclusive(the_operator_can_record_and_nothing_is_refused)
            .exclusive(doctor_finds_a_declared_right_that_is_missing),
    );
}

/// The chart, with the values that a Website operator printed.
pub struct Installed {
    pub release: Release,
    pub nats: Nats,
    /// Its configuration, which is left to be registered with an address.
    pub webhook: String,
    pub pipeline: [Service; 2],
}

impl Installed {
    pub async fn with(sb: &Sandbox, printed: &str) -> Self {
        sb.api().create_namespace(NAMESPACE).await;
        let printed = sb.write_file("printed.yaml", printed);
        let mut values = json!({"allowSecrets": true, "nats": {"replicas": 1}, "workers": {WORKER: {"image": "example.com/website:1"}}});
        for profile in kubebus_profiles::BUILT_IN.iter().filter(|profile| profile.writes) {
            values["workers"][profile.name] = json!({"enabled": false});
        }
        let values = sb.write_file("values.json", &values.to_string());
        let files = [printed, values].map(|path| format!("--values={}", path.display()));
        helm(sb, &["install", "kubebus", &source("deploy"), &files[0], &files[1], "--no-hooks"])
            .await
            .success();
        let release = Release::new(&helm(sb, &["get", "manifest", "kubebus"]).await.success());

        let nats = release.start_nats(sb).await;
        let start = async |component| release.launch(sb, component, &nats.url).await.start().await;
        let pipeline = tokio::join!(start("watcher"), start("writer")).into();
        let webhook = release.all(&["ValidatingWebhookConfiguration"]).next().unwrap().clone();
        sb.api()
            .delete(
                "admissionregistration.k8s.io/v1",
                "ValidatingWebhookConfiguration",
                webhook["metadata"]["name"].as_str().unwrap(),
            )
            .await;
        Self { release, nats, webhook: webhook.to_string(), pipeline }
    }
}

struct Rig {
    operator: Operator,
    program: PathBuf,
    release: Release,
    _pipeline: [Service; 2],
    nats: Nats,
    sb: Sandbox,
}

impl Rig {
    async fn start() -> Self {
        let program = prepared(|| tools::cargo_build(&["--example=my-website"], WORKER)).await;
        let sb = crate::sandbox().controller_manager().audit_log().start().await;
        let printed = sb.command(&program, ["--print-values"]).output().await.success();
        let Installed { release, nats, webhook, pipeline } = Installed::with(&sb, &printed).await;
        let crd = sb.command(&program, ["--print-crds"]).output().await.success();
        let launch = sb.command(&program, release.login(&sb, WORKER, &nats.url)).arg("--member-timeout=6s");
        let operator = Operator::start(&sb, &crd, launch, &webhook).await;
        Self { operator, program, release, _pipeline: pipeline, nats, sb }
    }

    fn kubebus(&self, args: &[&str]) -> Launch {
        let login = self.release.login(&self.sb, "operator", &self.nats.url);
        self.sb.kubebus(args.iter().copied().chain(login.iter().map(String::as_str)))
    }

    /// Waits until `doctor` prints a line of this level with this text.
    async fn doctor_says(&self, level: &str, text: &str) {
        eventually(text, async || {
            let page = self.kubebus(&["doctor"]).output().await.stdout;
            if page.lines().any(|line| line.starts_with(level) && line.contains(text)) {
                Ok(())
            } else {
                Err(page)
            }
        })
        .await;
    }
}

async fn the_example_keeps_a_website(rig: &mut Rig) {
    keeps_a_website(&rig.sb, &mut rig.operator).await;
}

async fn neither_a_held_worker_nor_its_shadow_cleans_up(rig: &mut Rig) {
    let site = Site::create(&rig.sb, &rig.operator, "held").await;
    rig.kubebus(&["pause", WORKER]).output().await.success();
    site.delete().await;
    site.stays().await;

    rig.operator.service.terminate().await;
    rig.kubebus(&["resume", WORKER]).output().await.success();
    let shadow =
        rig.sb.command(&rig.program, rig.release.login(&rig.sb, WORKER, &rig.nats.url)).arg("--shadow");
    let shadow = shadow
        .env("UPLOADS_DIR", rig.sb.dir().join("uploads"))
        .env("KUBEBUS_LOG", "info,kubebus=debug")
        .spawn();
    shadow.logged("sent get of Website held/shop").await;
    site.stays().await;

    rig.kubebus(&["pause", WORKER]).output().await.success();
    rig.operator.service.restart();
    rig.operator.service.ready().await;
    site.stays().await;
    rig.kubebus(&["resume", WORKER]).output().await.success();
    site.goes().await;
}

async fn the_operator_can_record_and_nothing_is_refused(rig: &mut Rig) {
    Site::create(&rig.sb, &rig.operator, "recorded").await;
    let text = rig.kubebus(&["record", WORKER, "recorded/shop"]).output().await.success();
    assert!(
        RecordedPass::parse_all(&text).unwrap()[0].plan.as_ref().unwrap().child("Service", "shop").is_some()
    );

    assert!(!rig.nats.servers[0].log().contains("Violation"));
    let calls = rig.sb.control_plane().audit_log();
    let is_ours =
        |call: &&serde_json::Value| call["user"]["username"].to_string().contains(&format!(":{NAMESPACE}:"));
    let forbidden =
        Vec::from_iter(calls.iter().filter(is_ours).filter(|call| call["responseStatus"]["code"] == 403));
    assert!(forbidden.is_empty(), "{forbidden:#?}");
}

async fn doctor_finds_a_declared_right_that_is_missing(rig: &mut Rig) {
    rig.doctor_says("ok", "my-website may make its writes").await;
    let mut role = rig.release.get("ClusterRole", &format!("kubebus:{NAMESPACE}:{WORKER}")).clone();
    role["rules"].as_array_mut().unwrap().retain(|rule| rule["resources"] != json!(["websites/status"]));
    rig.sb.api().replace(role).await;
    rig.doctor_says("PROBLEM", "my-website may not patch websites.example.com/status").await;
}
