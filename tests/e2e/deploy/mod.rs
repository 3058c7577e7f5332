//! The Helm chart and the Compose file.

mod confinement;
mod grants;
mod install;
mod installation;
mod outage;
mod placement;
mod platforms;
pub mod release;
mod reloading;
mod rendering;
mod shared_nats;
mod subscriptions;

use self::installation::Installation;
use crate::harness::{Group, Suite};

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Installation::start, |rig| &rig.sandbox)
            .shared(grants::a_pod_of_a_custom_workload_runs_and_is_pinned)
            .shared(grants::a_manifest_is_mirrored)
            .shared(grants::a_cluster_is_aggregated)
            .shared(grants::candidates_lead)
            .shared(grants::a_ready_service_passes_its_probe)
            .exclusive(grants::the_operator_is_answered)
            .exclusive(grants::nothing_is_refused)
            .shared(confinement::a_worker_writes_only_its_own_kinds)
            .shared(confinement::a_worker_cannot_send_under_anothers_name)
            .shared(confinement::a_worker_reads_only_its_own_feeds)
            .shared(confinement::hash_checker_writes_only_mirror_pods)
            .shared(confinement::pps_reconciler_changes_only_its_label_of_a_namespace)
            .shared(subscriptions::a_reader_gets_its_own_log_and_nothing_else)
            .exclusive(outage::without_pps_reconciler_only_a_namespace_with_a_state_waits)
            .exclusive(confinement::no_secret_reaches_the_store_the_logs_or_the_spans),
    );
    install::register(suite);
    placement::register(suite);
    platforms::register(suite);
    shared_nats::register(suite);
    reloading::register(suite);
    rendering::register(suite);
    suite.test(subscriptions::a_webhook_gets_its_secrets_and_its_way_out);
}
