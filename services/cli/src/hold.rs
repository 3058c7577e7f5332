//! `kubebus pause` and `kubebus resume`.

use std::{process::ExitCode, time::Duration};

use kubebus_bus::{Bucket, Bus, Error as BusError, Roster, View};
use kubebus_protocol::{
    HeldBy, Hold, Name, Order, Profile,
    guard::{OPERATOR, Report},
};

use crate::Error;

const PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Pause {
    /// The worker's name
    worker: Name,
    /// Why, for `kubebus status` to show
    #[arg(long, env = "KUBEBUS_REASON", value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    bus: kubebus_bus::Options,
}

#[derive(clap::Args)]
pub struct Resume {
    /// The worker's name
    worker: Name,
    /// Let this many deletions pass the breaker uncounted, within the next hour
    #[arg(long, env = "KUBEBUS_ALLOW_DELETIONS", default_value_t = 0, value_name = "N")]
    allow_deletions: u32,
    #[command(flatten)]
    bus: kubebus_bus::Options,
}

pub async fn pause(Pause { worker, reason, bus }: Pause) -> Result<ExitCode, Error> {
    let bus = Bus::connect_once(&bus, OPERATOR).await?;
    let before =
        send(&bus, &Order::Pause { worker: worker.clone(), reason: reason.unwrap_or_default() }).await?;
    confirm(&bus, &worker, |hold| hold.is_some_and(|hold| hold.by == HeldBy::Operator)).await?;
    let already = if before.is_some_and(|hold| hold.by == HeldBy::Operator) { "was already" } else { "is" };
    println!("{worker} {already} paused; `kubebus resume {worker}` lets it write again");
    if let Some(harm) =
        Profile::find(kubebus_profiles::BUILT_IN, &worker).and_then(|profile| profile.harm_of_pause)
    {
        eprintln!("warning: {harm}");
    }
    let bucket = format!("KV_{}", bus.subjects().bucket(&worker));
    if let Err(BusError::NoStream) = bus.stream_state(&bucket).await {
        eprintln!("warning: no worker named {worker} is a member on this bus; check the spelling");
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn resume(Resume { worker, allow_deletions, bus }: Resume) -> Result<ExitCode, Error> {
    let bus = Bus::connect_once(&bus, OPERATOR).await?;
    let before = send(&bus, &Order::Resume { worker: worker.clone(), allow_deletions }).await?;
    // The breaker may hold the worker again at once, and that is a new hold.
    confirm(&bus, &worker, |hold| hold.is_none_or(|hold| is_later_trip(hold, before.as_ref()))).await?;
    println!("{worker} {}", if before.is_some() { "is resumed" } else { "was not paused or held" });
    if allow_deletions > 0 {
        println!("the breaker will not count its next {allow_deletions} deletions within an hour");
    }
    Ok(ExitCode::SUCCESS)
}

fn is_later_trip(hold: &Hold, before: Option<&Hold>) -> bool {
    hold.by == HeldBy::Breaker && before.is_none_or(|before| hold.since > before.since)
}

async fn send(bus: &Bus, order: &Order) -> Result<Option<Hold>, Error> {
    bus.request(bus.subjects().hold(), order, None, PATIENCE).await.map_err(|error| match error {
        BusError::NoResponders(_) => {
            format!("no writer is running on the bus {}; check --cluster", bus.subjects().cluster()).into()
        }
        error => error.into(),
    })
}

/// Waits until every writer replica reports a hold on `worker`, or none, that `obeys` accepts.
async fn confirm(bus: &Bus, worker: &Name, obeys: impl Fn(Option<&Hold>) -> bool) -> Result<(), Error> {
    // Gives `None` while no replica is a member, as just after a wipe.
    let lagging = |view: &View| {
        let late = view.active().filter(|(_, seen)| {
            !Report::of(&seen.entry.details).is_some_and(|report| obeys(report.holds.get(worker)))
        });
        (view.synced && view.active().count() > 0).then(|| Vec::from_iter(late.map(|(id, _)| id.clone())))
    };
    let roster = Roster::follow(Bucket::of(bus, &"writer".parse()?));
    let mut view = roster.view();
    let all = view.wait_for(|view| lagging(view).is_some_and(|late| late.is_empty()));
    if tokio::time::timeout(PATIENCE, all).await.is_ok() {
        return Ok(());
    }
    let who =
        lagging(&view.borrow()).map_or("the writers".into(), |late| format!("writer {}", late.join(", ")));
    Err(format!("the change is stored, but {who} did not confirm it in {PATIENCE:?}; see `kubebus status`")
        .into())
}
