//! A worker that uses only the types of k8s-openapi: as its kind, as a child, as a status, and in a mutation.

use std::process::ExitCode;

use k8s_openapi::api::{
    batch::v1::{Job, JobStatus},
    core::v1::ConfigMap,
};
use kubebus_runtime::{Plan, Program, Worker};

#[tokio::main]
async fn main() -> ExitCode {
    let mut worker = Worker::new("typed-jobs", "test");
    let jobs = worker.manage::<Job>().build();
    worker.own::<ConfigMap>().build();
    worker.mutate(|job: &mut Job| {
        _ = job.spec.get_or_insert_default().active_deadline_seconds.get_or_insert(60)
    });
    let running = Program::from_args().run(worker, move |cx| {
        let Some(job) = cx.get(&jobs, cx.key())? else { return Ok(Plan::none()) };
        let mut child = ConfigMap::default();
        child.metadata.name = Some(job.name.clone());
        let start_time = job.status.as_ref().and_then(|status| status.start_time.clone()).or(Some(cx.time()));
        Ok(job.plan().children([child]).status(JobStatus { start_time, ..JobStatus::default() }))
    });
    running.await
}
