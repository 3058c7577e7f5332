//! The watcher: one API server watch for each feed that some worker wants, published on the bus.
//!
//! Every replica hears every want, so they all know the same feeds with nothing stored; claims then give
//! each feed to one of them.

mod doctor;
mod kinds;
mod misspelling;
mod object;
mod relay;
mod room;
mod source;
mod transcode;
mod unsubscribe;
mod wants;

use std::{collections::BTreeMap, time::Duration};

use futures::StreamExt;
use kubebus_bus::{Bus, Claims, Host, Member, Owned, Role, Task, duration_within, feed};
pub use kubebus_kube::Error;
use kubebus_kube::{Api, Identity};
use kubebus_protocol::{ClaimRef, Done, Feed, Profile, Spread, subscription::UNSUBSCRIBE};
use tokio::time::{Instant, MissedTickBehavior};

use crate::{
    room::Room,
    wants::{Stream, Wants},
};

/// The watcher's own flags.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Watcher")]
#[group(id = "watcher")]
#[non_exhaustive]
pub struct Options {
    /// How long a feed outlives the last worker that wanted it
    #[arg(long, env = "KUBEBUS_RETIRE_AFTER", default_value = "10m", value_parser = duration_within("5s"..), value_name = "DURATION")]
    pub retire_after: Duration,
    /// The most that one feed may store in NATS, in MiB; a larger feed is unknown to its readers
    #[arg(long, env = "KUBEBUS_MAX_FEED_MIB", default_value_t = 4096, value_parser = clap::value_parser!(u32).range(1..), value_name = "N")]
    pub max_feed_mib: u32,
}

/// Runs one replica until the host shuts down. It answers `kubebus doctor` for the built-in workers.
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
    let started = host.health.check("watcher");
    let api = Api::new(&kubernetes).await?;
    let Some(bus) = host.connect("watcher", Role::Core).await? else { return Ok(()) };
    let established = host.shutdown.run_until_cancelled(Identity::establish(&api, &bus, &host.health)).await;
    let Some(identity) = established.transpose()? else { return Ok(()) };
    // It joins cold, and the identity's next check warms it. By then it has heard every worker's wants.
    let member = Member::join(&bus, host.member, env!("CARGO_PKG_VERSION"), true, &host.health);
    let for_kinds = api.clone();
    let for_doctor = api.clone();
    let for_logs = bus.clone();
    let _answering = [
        bus.answer(UNSUBSCRIBE, move |name| unsubscribe::delete(for_logs.clone(), name)),
        bus.answer("kind", move |lookup| kinds::look_up(for_kinds.clone(), lookup)),
        bus.answer("checkup", move |checkup| doctor::run(for_doctor.clone(), profiles, checkup)),
    ];
    let wants = Wants::new(kubernetes.allow_kinds, options.retire_after);
    let room = Room::new(bus.clone(), options.max_feed_mib);
    let watcher = Watcher { api, room: room.clone(), bus, wants, relays: BTreeMap::new() };
    started.pass();
    let result = tokio::select! {
        () = host.shutdown.cancelled() => Ok(()),
        error = identity.keep(&member) => Err(error),
        never = room.keep() => match never {},
        result = watcher.serve(&member, options.retire_after) => result,
    };
    member.leave().await;
    result
}

struct Watcher {
    api: Api,
    bus: Bus,
    room: Room,
    wants: Wants,
    relays: BTreeMap<String, (ClaimRef, Task)>,
}

impl Watcher {
    async fn serve(mut self, member: &Member, retire_after: Duration) -> Result<(), Error> {
        let subscribing = self.bus.client().subscribe(self.bus.subjects().scoped("want.*.*")).await;
        let mut requests = subscribing.map_err(kubebus_bus::Error::nats)?;
        let claims = Claims::start_fenced(member, Spread::Independent);
        let mut owned = claims.owned();
        let standing = member.standing();
        let mut sweeps = tokio::time::interval((retire_after / 4).min(Duration::from_secs(30)));
        sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut _sweeping = None;
        let mut duty = std::pin::pin!(member.keep_duty(claims.roster()));
        loop {
            tokio::select! {
                Some(message) = requests.next() => {
                    let Some((worker, reply)) = self.bus.sender_of(&message) else { continue };
                    let id = message.subject.rsplit('.').next().unwrap_or_default();
                    let answer = Bus::read(&message).and_then(|want| self.wants.hear(id, want, Instant::now()));
                    match &answer {
                        Ok(true) => claims.want(self.wants.ids()),
                        Ok(false) => {}
                        Err(refusal) => tracing::debug!(%worker, "refused a feed: {refusal}"),
                    }
                    self.bus.reply(reply, answer.map(|_| Done::default())).await;
                }
                Ok(()) = owned.changed() => self.relay(&owned.borrow_and_update()),
                never = &mut duty => match never {},
                _ = sweeps.tick() => {
                    let standing = standing.borrow().clone();
                    let listening = if standing.is_acting() { standing.steady_since.elapsed() } else { Duration::ZERO };
                    let retired = self.wants.retire(Instant::now(), listening);
                    claims.want(self.wants.ids());
                    _sweeping = Some(Task::spawn("sweep", sweep(self.bus.clone(), retired)));
                }
            }
        }
    }

    /// Relays exactly the feeds whose claims are owned. A relay can be stopped at any point, as a batch is
    /// stored whole or not at all.
    fn relay(&mut self, owned: &Owned) {
        self.relays.retain(|id, (taken, _)| owned.get(id).is_some_and(|claim| claim.reference() == taken));
        for (id, claim) in owned {
            if !self.relays.contains_key(id)
                && let Some(wanted) = self.wants.get(id)
            {
                let relay = relay::run(self.api.clone(), self.room.clone(), claim.clone(), wanted.clone());
                self.relays.insert(id.clone(), (claim.reference().clone(), Task::spawn("relay", relay)));
            }
        }
    }
}

async fn sweep(bus: Bus, retired: impl Fn(&Feed, Stream) -> bool) {
    for feed in feed::feeds(&bus).await.into_iter().flatten() {
        if retired(&feed, Stream::Feed)
            && bus.delete_stream(&bus.subjects().feed_stream(&feed.id())).await.is_ok()
        {
            tracing::info!("retired the feed {feed}");
        }
    }
    for feed in feed::history::feeds(&bus).await.into_iter().flatten() {
        if retired(&feed, Stream::History) {
            _ = bus.delete_stream(&bus.subjects().history_stream(&feed.id())).await;
        }
    }
}
