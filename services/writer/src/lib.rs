//! The writer: the only way by which workers reach the API server.
//!
//! [`serve`] takes messages off the bus, and [`pipeline`] takes each from there to its reply. Start reading
//! at the pipeline. Nothing is stored or retried here: a worker that is refused decides again, from newer
//! state than any stored intent would have.

mod admit;
mod call;
mod classify;
mod doctor;
mod fence;
mod guard;
mod logs;
mod options;
mod pipeline;
mod queue;
mod record;
mod serve;

use std::{sync::Arc, time::Duration};

use kubebus_bus::{Claims, Host, Member, Role};
pub use kubebus_kube::Error;
use kubebus_kube::{Api, Identity};
use kubebus_protocol::{Intent, Profile, Spread, grant::GRANTS, subscription::SUBSCRIBE};
pub use options::Options;

use crate::{
    admit::Policy,
    guard::{Guards, HoldSync},
    pipeline::Pipeline,
    record::Recorder,
    serve::Server,
};

/// A replica that cannot reach the API server gets its share of the Leases' renewals until it knows, so it must
/// know soon. Giving up its work costs nothing.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const PROBE_PATIENCE: Duration = Duration::from_millis(2500);

/// Runs one replica for the built-in workers, until the host shuts down.
pub async fn run(host: Host, options: Options, kubernetes: kubebus_kube::Options) -> Result<(), Error> {
    run_with(host, options, kubernetes, kubebus_profiles::BUILT_IN).await
}

/// As [`run`], with the workers in `profiles` as the built-in ones.
pub async fn run_with(
    host: Host,
    options: Options,
    kubernetes: kubebus_kube::Options,
    profiles: &'static [Profile],
) -> Result<(), Error> {
    let started = host.health.check("writer");
    let api = Api::new(&kubernetes).await?;
    if options.impersonate && api.impersonates() {
        return Err(Error::ImpersonatesTwice);
    }
    let Some(bus) = host.connect("writer", Role::Core).await? else { return Ok(()) };
    let established = host.shutdown.run_until_cancelled(Identity::establish(&api, &bus, &host.health)).await;
    let Some(identity) = established.transpose()? else { return Ok(()) };
    // Writers own no claims. They are members so that operators can see them, and revoke one another.
    let member = Member::join(&bus, host.member, env!("CARGO_PKG_VERSION"), false, &host.health);
    let revoking = Claims::start(&member, Spread::Independent);

    let policy = Policy::new(&options, kubernetes.allow_kinds, profiles);
    let for_doctor = (api.clone(), policy.clone());
    let for_grants = for_doctor.clone();
    let _checking_grants = bus.answer(GRANTS, move |grants| doctor::declared(for_grants.clone(), grants));
    let for_logs = (bus.clone(), policy.clone());
    let _making_logs =
        bus.answer_by_asker(SUBSCRIBE, move |name, asked| logs::provide(for_logs.clone(), name, asked));
    let _answering = bus.answer("checkup", move |checkup| doctor::run(for_doctor.clone(), checkup));
    let (recorder, auditing) = Recorder::start(bus.clone(), options.audit_age);
    let (guards, alarms) = Guards::new(bus.clone(), options.guards.clone().with_defaults(profiles));
    let pipeline = Arc::new(Pipeline::new(&bus, &api, &options, policy, guards, recorder));
    let mut holds = HoldSync::start(&pipeline.guards, api, &member, revoking.roster().clone()).await?;
    if host.shutdown.run_until_cancelled(holds.load(&started)).await.is_none() {
        member.leave().await;
        return Ok(());
    }
    let mut server = Server::subscribe(bus.clone(), pipeline.clone()).await?;
    started.pass();

    let result = tokio::select! {
        () = server.serve(&host.shutdown) => Ok(()),
        never = pipeline.recorder.traffic.publish(&member) => match never {},
        never = holds.run() => match never {},
        never = pipeline.raise(alarms) => match never {},
        never = member.keep_duty(revoking.roster()) => match never {},
        error = identity.keep_asking(&member, PROBE_INTERVAL, PROBE_PATIENCE) => Err(error),
    };
    server.stop(result.is_ok()).await;
    // The audit task ends once the pipeline is gone and its last records are stored.
    drop(pipeline);
    _ = tokio::time::timeout(Duration::from_secs(2), auditing.into_handle()).await;
    member.leave().await;
    bus.flush().await;
    result
}

/// For fuzzing: the body that the API server would get for an intent, unless that is refused.
#[doc(hidden)]
pub fn body_of(intent: &Intent) -> Option<serde_json::Value> {
    admit::validate(intent).ok().map(|()| call::call_for(intent).body)
}
