//! What an operator sees of a worker that has gone wrong: `keys`, `retry` and `audit`, and kubectl's habits.

mod audit;
mod habits;
mod keys;

use std::sync::Arc;

use kubebus_runtime::{Context, Halt, Intent, Object, Plan, Worker, Writer};
use kubebus_sandbox::{Output, Sandbox, Service, eventually};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    foundation::{config_map, config_maps, connect, host},
    harness::{Group, Suite},
};

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Rig::start, |rig| &rig.sb)
            .shared(keys::those_that_panic_fail_or_wait_are_named_everywhere)
            .shared(keys::retry_runs_them_now)
            .shared(keys::a_hot_loop_names_its_object)
            .shared(keys::an_answer_is_bounded_however_many_fail)
            .shared(keys::an_error_about_a_secret_stays_in_the_log)
            .shared(audit::what_a_runaway_worker_deleted_is_listed_and_can_be_applied_again)
            .shared(audit::odd_values_and_generated_fields_survive_being_applied_again)
            .shared(audit::nothing_is_kept_that_the_worker_may_not_read_nor_a_secrets_values)
            .shared(audit::records_are_filtered_and_followed)
            .shared(habits::a_missing_right_is_a_problem_for_any_worker)
            .shared(habits::why_tells_a_misspelt_name_from_an_untouched_object)
            .shared(habits::kubectls_spellings_are_taken)
            .shared(habits::a_long_value_is_shown_where_it_differs),
    );
}

/// The watcher, and a writer that impersonates.
pub struct Rig {
    _core: [Service; 2],
    pub sb: Sandbox,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Map {
    pub data: Data,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Data {
    pub input: String,
    /// No ConfigMap that has this can be decoded, since its values are text.
    pub number: u32,
}

pub type Running = AbortOnDropHandle<Result<(), kubebus_runtime::Error>>;

impl Rig {
    pub async fn start() -> Self {
        let sb = crate::sandbox().start().await;
        let start = |line: &str| {
            sb.kubebus(line.split(' ')).arg("--allow-kinds=*,Secret").arg("--member-timeout=6s").start()
        };
        let core = tokio::join!(
            start("watcher"),
            start("writer --impersonate --delete-limit=runaway=200 --write-budget=runaway=off")
        );
        Self { _core: core.into(), sb }
    }

    /// Makes a namespace with some ConfigMaps, and lets the worker of the same name use these verbs.
    pub async fn space(&self, name: &str, verbs: &[&str], maps: &[(&str, Value)]) {
        let api = self.sb.api();
        api.create_namespace(name).await;
        let rbac = "rbac.authorization.k8s.io/v1";
        let metadata = json!({"name": name});
        let rules = json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": verbs}]);
        let subjects =
            json!([{"kind": "ServiceAccount", "namespace": "kubebus", "name": format!("kubebus-{name}")}]);
        let role = json!({"kind": "ClusterRole", "name": name});
        api.create(json!({"apiVersion": rbac, "kind": "ClusterRole", "metadata": metadata, "rules": rules}))
            .await;
        api.create(json!({"apiVersion": rbac, "kind": "ClusterRoleBinding", "metadata": metadata, "subjects": subjects, "roleRef": role})).await;
        let user = format!("--as=system:serviceaccount:kubebus:kubebus-{name}");
        let verb = if verbs[0] == "*" { "get" } else { verbs[0] };
        eventually("the role", async || {
            self.sb.kubectl(["auth", "can-i", verb, "configmaps", &user]).await.code == Some(0)
        })
        .await;
        api.create_all(maps.iter().map(|(map, data)| config_map(name, map, data.clone())).collect()).await;
    }

    /// Runs a replica whose keys are the ConfigMaps of its namespace.
    pub fn worker(
        &self,
        name: &str,
        decide: impl Fn(&Object<Map>) -> Result<Plan, Halt> + Send + Sync + 'static,
    ) -> Running {
        let mut worker = Worker::new(name, "1.0");
        let maps = worker.feed::<Map>(config_maps(name)).keys(|map| [map.key()]).build();
        let decide =
            move |cx: &Context| cx.get(&maps, cx.key())?.map_or(Ok(Plan::none()), |map: Arc<_>| decide(&map));
        self.run(worker, decide)
    }

    pub fn run(
        &self,
        worker: Worker,
        decide: impl Fn(&Context) -> Result<Plan, Halt> + Send + Sync + 'static,
    ) -> Running {
        let mut host = host(&self.sb.nats_url());
        host.member = kubebus_bus::MemberOptions::with_timeout(std::time::Duration::from_secs(8));
        AbortOnDropHandle::new(tokio::spawn(worker.run(host, decide)))
    }

    async fn client(&self, worker: &str) -> Writer {
        Writer::new(connect(&self.sb.nats_url(), worker, kubebus_bus::Role::Worker).await, "1.0")
    }

    async fn output(&self, line: &str) -> Output {
        self.sb.kubebus(line.split(' ')).without_env("KUBECONFIG").output().await
    }

    /// Waits until a command prints a line that has every one of `parts`, and gives all that it printed.
    async fn shows(&self, line: &str, parts: &[&str]) -> String {
        eventually(&format!("`{line}` to show {parts:?}"), async || {
            let Output { stdout, stderr, .. } = self.output(line).await;
            let all = stdout + &stderr;
            if all.lines().any(|line| parts.iter().all(|part| line.contains(part))) {
                return Ok(all);
            }
            // A dozen scenarios wait like this at once, and each attempt is a process.
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            Err(all)
        })
        .await
    }
}

fn object(stored: &Value) -> Object<Value> {
    Object::from_json(stored).unwrap()
}

fn annotate(stored: &Value, value: &str) -> Intent {
    object(stored).patch(json!({"metadata": {"annotations": {"note": value}}}))
}
