//! `kubebus retire`: delete what one version of a pool applied, and its Lease.
//!
//! It stands for the pool itself, so its deletions are fenced like any leader's.

use std::time::Duration;

use kubebus_runtime::{
    Target,
    bus::{self, Bus},
    election::{Candidate, Pool, pools},
    telemetry::Health,
};
use tokio::time::Instant;

use crate::{
    Error,
    apply::{LONGEST_WAIT, Objects},
    lead::PoolOptions,
};

const TIMEOUT: Duration = Duration::from_secs(15);
/// How long each of leading and deleting may take.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(250);

/// The arguments of `kubebus retire`.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "retire")]
pub struct Options {
    #[command(flatten)]
    pool: PoolOptions,
    /// Confirms retiring the pool that has no version
    #[arg(
        long,
        env = "KUBEBUS_UNVERSIONED",
        conflicts_with = "version",
        required_unless_present = "version"
    )]
    unversioned: bool,
}

/// Retires a pool, calling `deleted` for each object that goes.
pub async fn run(
    bus: &bus::Options,
    options: Options,
    mut deleted: impl FnMut(&Target),
) -> Result<Pool, Error> {
    let pool = options.pool.pool()?;
    let refuse = |why| Error::Retire { pool: pool.to_string(), why };
    let bus = Bus::connect_once(bus, &pool.identity()).await?;
    require_no_candidates(&bus, &pool).await.map_err(refuse)?;
    let health = Health::default();
    let mut candidate = Candidate::stand_to_retire(&bus, pool.clone(), TIMEOUT, &health)?;
    let emptied = tokio::select! {
        emptied = empty(&bus, &pool, &mut candidate, &health, &mut deleted) => emptied,
        why = until_joined(&bus, &pool) => Err(why),
    };
    match emptied {
        Ok(()) => candidate.resign_retired().await,
        Err(why) => {
            candidate.resign().await;
            return Err(refuse(why));
        }
    }
    Ok(pool)
}

async fn require_no_candidates(bus: &Bus, pool: &Pool) -> Result<(), String> {
    let mut all = pools(bus).await.map_err(|error| error.to_string())?;
    all.retain(|other| other.pool == pool.name() && other.version == pool.version().unwrap_or_default());
    let candidates: Vec<_> = all.into_iter().flat_map(|status| status.candidates).collect();
    match candidates.is_empty() {
        true => Ok(()),
        false => Err(format!("it still has candidates; stop them first: {}", candidates.join(", "))),
    }
}

async fn until_joined(bus: &Bus, pool: &Pool) -> String {
    loop {
        tokio::time::sleep(POLL).await;
        if let Err(why) = require_no_candidates(bus, pool).await {
            return why;
        }
    }
}

async fn empty(
    bus: &Bus,
    pool: &Pool,
    candidate: &mut Candidate,
    health: &Health,
    deleted: &mut impl FnMut(&Target),
) -> Result<(), String> {
    let Ok(leadership) = tokio::time::timeout(PATIENCE, candidate.lead()).await else {
        let problems = health.problems().join("; ");
        return Err(if problems.is_empty() { "someone else holds its Lease".into() } else { problems });
    };
    require_no_candidates(bus, pool).await?;
    // Another version may be waiting to take objects over, and has yet to notice that it may.
    if pools(bus).await.map_err(|error| error.to_string())?.iter().any(|other| other.pool == pool.name()) {
        tokio::time::sleep(2 * LONGEST_WAIT).await;
    }
    let mut objects = Objects::new(bus, pool, &leadership);
    let mut give_up = Instant::now() + PATIENCE;
    loop {
        let outcome = objects.round(&[], true).await;
        outcome.deleted.iter().for_each(&mut *deleted);
        if !outcome.deleted.is_empty() {
            give_up = Instant::now() + PATIENCE;
        }
        if !leadership.is_held() {
            return Err("its Lease was lost; run this again".into());
        } else if !outcome.problems.is_empty() {
            return Err(outcome.problems.join("; "));
        } else if outcome.delays.is_empty() {
            return Ok(());
        } else if Instant::now() > give_up {
            return Err(outcome.delays.join("; "));
        }
        tokio::time::sleep(POLL).await;
    }
}
