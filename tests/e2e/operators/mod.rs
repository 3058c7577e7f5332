//! What an operator is built from: children, finalizers, conditions, grants and recordings.

pub mod chart;
mod children;
mod declaring;
mod recording;
pub mod website;
mod writes;

use kubebus_runtime::{Context, Halt, Plan, Worker};
use kubebus_sandbox::{Sandbox, Service};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    foundation::host,
    harness::{Group, Suite},
};

pub fn register(suite: &mut Suite) {
    chart::register(suite);
    website::register(suite);
    suite.group(
        Group::new(Rig::start, |rig| &rig.sb)
            .shared(writes::a_whole_create_makes_an_object_once_and_an_apply_drops_its_fields)
            .shared(writes::a_field_of_another_manager_is_a_refusal_that_names_it)
            .shared(writes::several_writes_from_one_read_all_land)
            .shared(children::a_child_that_a_plain_create_made_loses_its_dropped_fields)
            .shared(children::values_that_the_server_rewrites_cause_no_write)
            .shared(children::a_secrets_values_stay_out_of_its_owners_status)
            .shared(children::a_secret_loses_a_dropped_key_and_is_repaired_from_its_metadata)
            .shared(children::a_clean_up_is_not_repeated_for_a_change_made_meanwhile)
            .shared(declaring::a_status_that_its_crd_cannot_hold_is_named)
            .shared(declaring::a_misspelt_kind_is_named)
            .shared(declaring::a_field_of_the_wrong_type_is_named)
            .shared(declaring::kubernetes_types_serve_as_a_child_a_status_and_in_a_mutation)
            .shared(declaring::a_pass_learns_of_a_hold_and_of_its_end)
            .shared(recording::a_pass_of_cluster_aggregator_replays_to_its_plan)
            .shared(recording::a_recording_has_whole_objects_and_answers_but_no_secret)
            .shared(recording::a_recording_that_gets_no_pass_fails_and_leaves_no_file)
            .exclusive(children::a_late_owner_neither_prunes_nor_reverts),
    );
}

/// A writer, and a watcher, that both carry Secrets.
struct Rig {
    _services: (Service, Service),
    sb: Sandbox,
}

impl Rig {
    async fn start() -> Self {
        const KINDS: &str = "--allow-kinds=*,Secret";
        let sb = crate::sandbox().audit_log().start().await;
        let services = tokio::join!(
            sb.kubebus(["watcher", KINDS]).start(),
            sb.kubebus(["writer", KINDS, "--allow-worker=*"]).start()
        );
        Self { _services: services, sb }
    }
}

/// Runs a replica inside the test, until the handle is dropped.
fn run(
    sb: &Sandbox,
    worker: Worker,
    decide: impl Fn(&Context) -> Result<Plan, Halt> + Send + Sync + 'static,
) -> AbortOnDropHandle<()> {
    let running = worker.run(host(&sb.nats_url()), decide);
    AbortOnDropHandle::new(tokio::spawn(async { running.await.unwrap() }))
}

/// The calls of a field manager that could change an object, and those that were dry runs.
fn calls_of(sb: &Sandbox, worker: &str) -> [usize; 2] {
    let calls = sb.control_plane().audit_log();
    let uris = calls.iter().filter_map(|call| call["requestURI"].as_str());
    let own = uris.filter(|uri| uri.replace("%2D", "-").contains(&format!("fieldManager=kubebus-{worker}&")));
    let (dry, real): (Vec<_>, Vec<_>) = own.partition(|uri| uri.contains("dryRun=All"));
    [real.len(), dry.len()]
}
