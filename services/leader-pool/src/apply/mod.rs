//! `--apply`: keeping a folder's manifests applied, for one term at a time.

mod decide;
mod folder;
pub(crate) mod manifest;
mod objects;

use std::{path::PathBuf, sync::Arc, time::Duration};

use kubebus_runtime::{
    bus::{Backoff, Bus, Task},
    election::{Leadership, Pool},
    telemetry::Health,
};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use self::folder::Folder;
pub(crate) use self::objects::Objects;
use crate::Error;

/// How often objects are checked unprompted, which matters only for a kind whose feed is not live.
const RESYNC: Duration = Duration::from_secs(60);
/// The least time between rounds, which bounds a fight with another writer.
const SPACING: Duration = Duration::from_millis(100);
/// The longest time between rounds while something remains to be done.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// After this many rounds in a row, a delay is worth a warning.
const LASTING: u32 = 8;
/// For how long the folder must have been still before a term's first pruning. A program that has just started
/// may not have written all its files yet.
const STILL: Duration = Duration::from_secs(15);

pub(crate) struct Applier {
    pool: Pool,
    takes_over: bool,
    health: Health,
    folder: watch::Receiver<Arc<Folder>>,
    _following: Task,
}

impl Applier {
    /// Starts following the folder, so that a standby reports a broken one before it leads.
    pub fn open(dir: PathBuf, pool: &Pool, takes_over: bool, health: &Health) -> Result<Self, Error> {
        let (folder, following) =
            folder::follow(dir, pool.clone(), health.check("folder")).map_err(Error::Folder)?;
        Ok(Self { pool: pool.clone(), takes_over, health: health.clone(), folder, _following: following })
    }

    /// Makes a full round, and another at each change of the folder or of an object, until the term ends.
    pub async fn serve(&self, bus: &Bus, leadership: &Leadership) {
        let mut objects = Objects::new(bus, &self.pool, leadership);
        objects.takes_over = self.takes_over;
        let mut changes = self.folder.clone();
        let check = self.health.check("apply");
        let mut backoff = Backoff::up_to(LONGEST_WAIT);
        let mut warned = Vec::new();
        let mut delayed = 0;
        let mut has_been_still = false;
        let mut awaited = Vec::new();
        while leadership.is_held() {
            let folder = changes.borrow_and_update().clone();
            let still_at = folder.changed_at.unwrap_or_else(Instant::now) + STILL;
            has_been_still |= folder.is_complete() && Instant::now() >= still_at;
            let outcome = objects.round(&folder.manifests, folder.is_complete() && has_been_still).await;
            for line in outcome.awaited.iter().filter(|line| !awaited.contains(*line)) {
                tracing::info!("{line}");
            }
            awaited = outcome.awaited;
            delayed = if outcome.delays.is_empty() { 0 } else { delayed + 1 };
            let mut troubles = outcome.problems;
            troubles.extend(outcome.delays.into_iter().filter(|_| delayed >= LASTING));
            for trouble in troubles.iter().filter(|trouble| !warned.contains(*trouble)) {
                tracing::warn!("{trouble}");
            }
            let done = troubles.is_empty() && delayed == 0;
            match troubles.first() {
                Some(trouble) => check.wait(trouble),
                None if done => check.pass(),
                None => {}
            }
            warned = troubles;
            if done && awaited.is_empty() {
                backoff.reset();
            }
            tokio::time::sleep(SPACING).await;
            tokio::select! {
                Ok(()) = changes.changed() => {}
                () = objects.changed() => {}
                () = backoff.wait(), if !done || !awaited.is_empty() => {}
                () = sleep_until(still_at), if !has_been_still && folder.is_complete() => {}
                () = tokio::time::sleep(RESYNC) => {}
            }
        }
    }
}
