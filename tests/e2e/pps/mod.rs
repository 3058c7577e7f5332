//! pps-reconciler. Each scenario has a namespace of its own.

mod admission;
mod faults;
mod generation;
mod lag;
mod records;
mod rig;
mod scheduling;
mod space;
mod upstream;

use self::rig::Rig;
use crate::harness::{Group, Suite};

pub fn register(suite: &mut Suite) {
    faults::register(suite);
    scheduling::register(suite);
    suite.group(
        Group::new(with_a_custom_kind, |rig| &rig.sandbox)
            .shared(records::a_custom_workload_keeps_records_until_it_is_scaled_down)
            .shared(records::ordinals_count_from_the_start_ordinal)
            .shared(records::a_record_follows_annotations_and_labels)
            .shared(records::when_deleted_keeps_records_until_the_workload_goes)
            .shared(records::without_a_replica_count_pods_are_recorded_and_never_pruned)
            .shared(records::at_zero_replicas_an_active_pod_keeps_its_record)
            .shared(records::a_terminating_custom_workload_loses_its_records)
            .shared(records::a_pod_is_recorded_once_its_node_can_be_read)
            .shared(records::a_target_at_a_retired_version_is_read_at_the_listed_one)
            .shared(records::a_kind_that_is_not_served_is_not_a_missing_workload)
            .shared(records::a_large_scale_down_drops_every_record)
            .shared(records::a_pin_outlives_its_node_is_reported_and_can_be_dropped)
            .shared(records::a_custom_workload_that_skips_an_ordinal_keeps_its_pins)
            .shared(records::a_required_label_that_the_node_lacks_is_reported)
            .shared(generation::a_generated_object_follows_its_workload)
            .shared(generation::a_retention_policy_on_a_generated_object_stays_with_its_records)
            .shared(generation::an_orphaned_object_is_adopted_with_its_records)
            .shared(generation::a_workload_whose_stateful_set_owns_the_pods_leaves_it_the_name)
            .shared(generation::a_hand_written_object_of_the_same_name_is_reported_and_left_alone)
            .shared(generation::a_workload_that_is_targeted_already_gets_no_second_object)
            .shared(admission::a_preferred_host_adds_one_term_and_the_marker)
            .shared(admission::a_saved_annotation_returns_only_on_request)
            .shared(admission::only_the_controller_and_a_live_object_pin)
            .shared(admission::bad_objects_are_denied_with_the_fields_name)
            .exclusive(generation::the_whitelist_is_followed_live),
    );
    upstream::register(suite);
}

async fn with_a_custom_kind() -> Rig {
    let rig = Rig::start(crate::sandbox()).await;
    rig.install_own_crd().await;
    rig.install_custom_kind("ShardSet", false).await;
    rig.whitelist(&["ShardSet"]).await;
    rig
}
