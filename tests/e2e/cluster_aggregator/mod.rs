//! cluster-aggregator, through the whole pipeline.

mod beside;
mod cases;
mod changes;
mod control_planes;
mod outages;
mod reports;
mod space;

use kubebus_sandbox::{Api, Sandbox, Service, eventually};

use crate::harness::{Group, Suite};

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Rig::start, |rig| &rig.sandbox)
            .shared(reports::a_change_below_shows_without_a_resync)
            .shared(reports::nothing_to_aggregate_is_no_error)
            .shared(reports::silent_pools_add_no_noise)
            .shared(reports::a_new_machine_makes_nothing_flicker)
            .shared(reports::a_new_generation_is_stamped_on_our_conditions_alone)
            .shared(changes::relabelling_and_deletion_reach_both_clusters)
            .shared(changes::kubectl_scales_a_deployment_and_shows_the_cluster_follow)
            .shared(changes::a_paused_cluster_freezes)
            .shared(changes::a_terminating_cluster_is_still_aggregated)
            .shared(changes::a_class_in_another_namespace_is_followed)
            .shared(changes::beside_upstream_its_output_is_kept)
            .shared(changes::a_rival_writer_loses_nothing)
            .shared(control_planes::a_kind_is_followed_from_its_arrival_to_its_removal)
            .shared(control_planes::the_older_contract_is_read_at_its_highest_version)
            .shared(control_planes::a_kind_with_an_irregular_plural_is_found)
            .shared(control_planes::bad_conditions_affect_one_cluster)
            .shared(beside::a_value_that_upstream_reverts_is_left_and_reported_once)
            .exclusive(beside::beside_v1_13_pools_are_not_counted_and_nothing_is_written_at_rest)
            .exclusive(outages::a_kind_that_is_not_installed_has_no_objects)
            .exclusive(outages::a_restart_writes_nothing),
    );
    outages::register(suite);
    cases::register(suite);
    beside::register(suite);
}

/// The pipeline and two replicas, which were started before our own CRDs were installed.
struct Rig {
    replicas: [Service; 2],
    _pipeline: [Service; 2],
    api: Api,
    sandbox: Sandbox,
}

impl Rig {
    async fn start() -> Self {
        let sandbox = crate::sandbox().start().await;
        let pipeline = sandbox.start_services(["watcher", "writer"]).await;
        let replicas = [replica(&sandbox, "one").await, replica(&sandbox, "two").await];
        replicas[0].logged("Cluster API's CRDs are not installed").await;
        sandbox.kubebus(["crds", "--install"]).output().await.success();
        Self { replicas, _pipeline: pipeline, api: sandbox.api().clone(), sandbox }
    }
}

async fn replica(sandbox: &Sandbox, name: &str) -> Service {
    sandbox.kubebus(["cluster-aggregator"]).name(name).start().await
}

/// How many status writes for Clusters the API server has had, those that changed nothing included.
async fn status_writes(api: &Api) -> f64 {
    let labels = [("resource", "clusters"), ("subresource", "status"), ("verb", "PATCH")];
    api.metrics().await.sum("apiserver_request_total", &labels)
}

async fn delete_crd(api: &Api, name: &str) {
    let (version, kind) = ("apiextensions.k8s.io/v1", "CustomResourceDefinition");
    api.delete(version, kind, name).await;
    eventually("the CRD to go", async || api.get(version, kind, name).await.is_none()).await;
}
