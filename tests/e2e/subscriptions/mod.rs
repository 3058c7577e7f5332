//! `subscribe`, `unsubscribe` and `events`.

pub mod consumer;
mod log;
mod losses;
mod operating;
mod webhook;

use kubebus_sandbox::{Launch, Sandbox, Service};
use serde_json::{Value, json};

use self::consumer::Consumer;
use crate::harness::{Group, Suite};

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Rig::start, |rig| &rig.sb)
            .shared(log::the_first_start_syncs_and_a_restart_at_rest_sends_nothing)
            .shared(log::a_consumer_that_was_down_gets_every_change)
            .shared(log::only_the_chosen_objects_and_fields_make_events)
            .shared(log::a_replica_that_is_killed_loses_and_merges_nothing)
            .shared(log::an_object_that_is_too_large_makes_events_without_its_body)
            .shared(log::the_consumer_of_the_docs_prints_events)
            .shared(losses::a_log_that_overruns_a_consumer_has_a_gap)
            .shared(losses::a_new_definition_has_a_gap)
            .shared(losses::objects_that_outgrow_the_log_are_reported_until_they_fit)
            .shared(webhook::one_that_was_down_gets_every_event_in_order)
            .shared(webhook::an_event_that_is_rejected_holds_up_only_its_object)
            .shared(webhook::a_redirect_is_not_followed)
            .shared(webhook::an_authority_of_ones_own_is_trusted)
            .shared(operating::bad_input_is_refused_with_its_cause)
            .shared(operating::the_log_is_shown_printed_and_deleted)
            .exclusive(log::ten_thousand_changes_are_as_many_events)
            .exclusive(losses::what_changed_while_the_watcher_was_away_is_merged)
            .exclusive(losses::a_crash_of_nats_that_loses_nothing_has_no_gap)
            .exclusive(losses::a_rollback_and_a_wipe_each_have_a_gap),
    );
}

struct Rig {
    watcher: Service,
    _writer: Service,
    sb: Sandbox,
}

impl Rig {
    async fn start() -> Self {
        let sb = crate::sandbox().nats_max_store(4 << 30).start().await;
        let start = |line: &str| sb.kubebus(line.split(' ')).env("KUBEBUS_MEMBER_TIMEOUT", "5s").start();
        let (watcher, _writer) = tokio::join!(start("watcher"), start("writer --allow-worker=my-*"));
        Self { watcher, _writer, sb }
    }

    fn kubebus(&self, line: &str) -> Launch {
        let launch = self.sb.kubebus(line.split(' ')).without_env("KUBECONFIG");
        launch.env("KUBEBUS_MEMBER_TIMEOUT", "5s").env("KUBEBUS_SUBSCRIBE_MAX_MIB", "16")
    }

    /// Makes a namespace for a test. Its subscription has the same name.
    async fn space(&self, name: &'static str) -> Space<'_> {
        self.sb.api().create_namespace(name).await;
        Space { rig: self, name }
    }

    /// What `kubebus doctor` says of subscriptions.
    async fn findings(&self) -> String {
        let page = self.kubebus("doctor").output().await.stdout;
        page.lines().filter(|line| line.contains(" events ")).map(|line| format!("{line}\n")).collect()
    }
}

struct Space<'a> {
    rig: &'a Rig,
    name: &'static str,
}

impl Space<'_> {
    /// A subscription to the namespace's ConfigMaps. `flags` begin with a space.
    fn subscribe(&self, flags: &str) -> Launch {
        self.rig.kubebus(&format!("subscribe {0} cm -n {0}{flags}", self.name))
    }

    async fn consumer(&self, name: &str) -> Consumer {
        Consumer::new(async_nats::connect(self.rig.sb.nats_url()).await.unwrap(), self.name, name).await
    }

    /// Makes or changes a ConfigMap, so that it has the value `v`.
    async fn put(&self, name: &str, value: impl Into<Value>) {
        self.apply(json!({"metadata": {"name": name}, "data": {"v": value.into()}})).await;
    }

    async fn apply(&self, mut object: Value) {
        json_patch::merge(
            &mut object,
            &json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": self.name}}),
        );
        self.rig.sb.api().apply(object).await;
    }

    async fn delete(&self, name: &str) {
        assert!(self.rig.sb.api().delete("v1", "ConfigMap", &format!("{}/{name}", self.name)).await);
    }
}
