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

use crate::harness::{Group, Suite};

const LEASES: &str = "coordination.k8s.io/v1";
/// Longer than any wait here, so a handover that waited for expiry fails the test.
const NEVER: &str = "--timeout=5m";
/// For a leader whose timeout is waited out.
const SHORT: &str = "--timeout=5s";
/// For what must not happen.
const A_WHILE: Duration = Duration::from_secs(3);

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Rig::for_applying, |rig| &rig.sb)
            .shared(apply::a_new_version_leads_at_once_and_the_old_one_is_retired_later)
            .shared(apply::an_object_passes_in_place_to_a_newer_version_once_the_older_has_stopped)
            .shared(apply::a_new_leader_does_not_prune_while_its_folder_is_being_written)
            .shared(apply::edits_are_followed_drift_is_repaired_and_trouble_prunes_nothing)
            .shared(apply::a_leader_that_was_cut_off_makes_a_full_pass_in_its_next_term)
            .shared(apply::a_paused_leader_cannot_overwrite_its_successor)
            .exclusive(apply::a_paused_leader_cannot_overwrite_its_successor_after_a_wipe),
    );
    suite.group(
        Group::new(Rig::with_defaults, |rig| &rig.sb)
            .shared(command::signals_and_the_exit_status_are_passed_on)
            .shared(command::the_process_group_dies_with_a_killed_or_paused_lead)
            .shared(command::a_real_scheduler_shares_the_lease_in_both_directions)
            .shared(command::bad_input_is_refused_and_leaves_nothing_held)
            .shared(command::a_release_never_blanks_another_holder)
            .shared(command::the_runtime_s_candidate_leads_loses_a_deleted_lease_and_resigns),
    );
    suite.group(
        Group::new(async || crate::sandbox().start().await, |sb| sb)
            .shared(faults::one_stalled_renewal_is_retried_in_time)
            .shared(faults::a_leader_outlasts_the_loss_of_every_tail_of_the_bucket)
            .shared(faults::a_shutdown_during_a_renewal_hands_over_at_once)
            .shared(faults::another_replica_renews_for_a_killed_one_even_without_a_feed),
    );
}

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

struct Rig {
    _services: Vec<Service>,
    sb: Sandbox,
}

impl Rig {
    /// The watcher, a writer that lets every pool apply, and two replicas of leader-pool.
    async fn for_applying() -> Self {
        let sb = crate::sandbox().start().await;
        let mut services = vec![sb.kubebus(["writer", "--allow-worker=pool-*"]).start().await];
        services.extend(sb.start_services(["watcher", "leader-pool", "leader-pool"]).await);
        Self { _services: services, sb }
    }

    /// `kubebus up`, with no flag on any service.
    async fn with_defaults() -> Self {
        let sb = crate::sandbox().start().await;
        Self { _services: vec![sb.kubebus(["up", "--only=leader-pool"]).start().await], sb }
    }
}
