//! leader-pool, `kubebus lead` and `kubebus retire`.

mod apply;
mod command;
mod faults;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use kubebus_runtime::{Process, bus::Bus};
use kubebus_sandbox::{Launch, Sandbox, Service, eventually};
use serde_json::{Value, json};

const LEASES: &str = "coordination.k8s.io/v1";
/// Longer than any wait here, so a handover that waited for expiry fails the test.
const NEVER: &str = "--timeout=5m";
/// For a leader whose timeout is waited out.
const SHORT: &str = "--timeout=5s";
/// For what must not happen.
const A_WHILE: Duration = Duration::from_secs(3);

/// `kubebus lead`, without Kubernetes credentials.
fn lead(sb: &Sandbox, args: &[&str]) -> Launch {
    sb.kubebus([&["lead"], args].concat()).name(format!("lead {}", args[0])).kubeconfig("/no/such/file")
}

/// The term and the id in the `nth` line that announces a term, counted from 0.
async fn leads(candidate: &Service, nth: usize) -> (u64, String) {
    eventually(&format!("{} to begin term number {nth}", candidate.name()), async || {
        let log = candidate.log();
        let mut announced = log.lines().filter(|line| line.contains("leading "));
        let (term, id) = announced.nth(nth)?.split_once(" in term ")?.1.split_once(" as ")?;
        Some((term.parse().ok()?, id.split_whitespace().next()?.to_owned()))
    })
    .await
}

fn has_led(candidate: &Service) -> bool {
    candidate.log().contains("leading ")
}

async fn lease(sb: &Sandbox, name: &str, pointer: &str) -> Value {
    sb.api().field(LEASES, "Lease", &format!("kube-system/{name}"), pointer).await
}

async fn holder(sb: &Sandbox, name: &str) -> Value {
    lease(sb, name, "/spec/holderIdentity").await
}

async fn renewed(sb: &Sandbox, name: &str) {
    let before = lease(sb, name, "/spec/renewTime").await;
    eventually("a renewal", async || lease(sb, name, "/spec/renewTime").await != before).await;
}

async fn config_map(sb: &Sandbox, name: &str, pointer: &str) -> Value {
    sb.api().field("v1", "ConfigMap", &format!("default/{name}"), pointer).await
}

fn folder(sb: &Sandbox, name: &str) -> PathBuf {
    let dir = sb.dir().join(name);
    std::fs::create_dir(&dir).unwrap();
    dir
}

fn write_config_map(dir: &Path, file: &str, name: &str, data: Value) {
    let manifest = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data});
    std::fs::write(dir.join(file), manifest.to_string()).unwrap();
}

async fn connect(sb: &Sandbox, identity: &str) -> Bus {
    let options = <Process as clap::Parser>::parse_from(["test", "--nats-url", &sb.nats_url()]).bus;
    Bus::connect_once(&options, identity).await.unwrap()
}

/// The watcher, a writer that lets every pool apply, and leader-pool.
async fn services(sb: &Sandbox) -> [Service; 3] {
    let writer = sb.kubebus(["writer", "--allow-worker=pool-*"]).start().await;
    let [watcher, leader_pool] = sb.start_services(["watcher", "leader-pool"]).await;
    [watcher, writer, leader_pool]
}

#[tokio::test]
async fn leaders_apply_their_version_s_objects() {
    let sb = crate::sandbox().start().await;
    let (_services, _second) = (services(&sb).await, sb.start_services(["leader-pool"]).await);
    tokio::join!(
        apply::a_new_version_leads_at_once_and_the_old_one_is_retired_later(&sb),
        apply::edits_are_followed_drift_is_repaired_and_trouble_prunes_nothing(&sb),
        apply::a_leader_that_was_cut_off_makes_a_full_pass_in_its_next_term(&sb),
        apply::a_paused_leader_cannot_overwrite_its_successor(&sb, "paused", async {}),
    );
    apply::a_paused_leader_cannot_overwrite_its_successor(&sb, "wiped", sb.nats().wipe()).await;
}

#[tokio::test]
async fn a_command_runs_only_while_leading_with_no_flag_on_any_service() {
    let sb = crate::sandbox().start().await;
    let _up = sb.kubebus(["up", "--only=leader-pool"]).start().await;
    tokio::join!(
        command::signals_and_the_exit_status_are_passed_on(&sb),
        command::the_process_group_dies_with_a_killed_or_paused_lead(&sb),
        command::a_real_scheduler_shares_the_lease_in_both_directions(&sb),
        command::bad_input_is_refused_and_leaves_nothing_held(&sb),
        command::a_release_never_blanks_another_holder(&sb),
        command::the_runtime_s_candidate_leads_loses_a_deleted_lease_and_resigns(&sb),
    );
}

#[tokio::test]
async fn faults_of_the_services_change_no_leader() {
    let sb = crate::sandbox().start().await;
    tokio::join!(
        faults::one_stalled_renewal_is_retried_in_time(&sb),
        faults::a_leader_outlasts_the_loss_of_every_tail_of_the_bucket(&sb),
        faults::a_shutdown_during_a_renewal_hands_over_at_once(&sb),
        faults::another_replica_renews_for_a_killed_one_even_without_a_feed(&sb),
    );
}
