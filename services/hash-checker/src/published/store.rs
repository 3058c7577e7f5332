//! Writes one directory to the bus.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use kubebus_runtime::bus::{Bucket, Bus, Error};
use tokio::sync::watch;

use super::{EXPIRY, Files, Index, Listing, Scope, short_hash};

pub(crate) struct Store {
    bus: Bus,
    bucket: Bucket,
    breaks: watch::Receiver<u64>,
    /// What this publisher's keys begin with. It is the same after a restart.
    publisher: String,
    scope: Scope,
    origin: String,
    /// What the bus held after the last write, unless anything has gone wrong since.
    written: Option<Written>,
}

struct Written {
    /// Slots and digests.
    files: HashSet<(String, String)>,
    /// The index's revision. A wiped or rolled-back bus has another.
    revision: u64,
    /// When the oldest of the files was written.
    since: Instant,
}

impl Store {
    pub fn new(bus: &Bus, scope: Scope, origin: String) -> Self {
        Self {
            bus: bus.clone(),
            bucket: Bucket::of(bus, bus.identity()).expiring(EXPIRY),
            breaks: bus.breaks(),
            publisher: format!("{}.{}", scope.key(), short_hash(origin.as_bytes())),
            scope,
            origin,
            written: None,
        }
    }

    /// Writes the files that the bus lacks, and then the index.
    pub async fn write(&mut self, reading: &Result<Files, String>) -> Result<(), Error> {
        let reconnected = self.breaks.has_changed().unwrap_or(true);
        self.breaks.mark_unchanged();
        let before = self.written.take().filter(|before| !reconnected && before.since.elapsed() < EXPIRY / 3);
        let since = before.as_ref().map_or_else(Instant::now, |before| before.since);
        if before.is_none() {
            self.bucket.ensure().await?;
        }
        let mut files = Vec::new();
        for (name, file) in reading.iter().flatten() {
            let listed = (short_hash(name), file.digest.clone());
            if !before.as_ref().is_some_and(|before| before.files.contains(&listed)) {
                self.bucket.put(&format!("{}.file.{}", self.publisher, listed.0), file).await?;
            }
            files.push(listed);
        }
        let listing = match reading {
            Ok(_) => Listing::Files(files.clone()),
            Err(cause) => Listing::Unreadable(cause.clone()),
        };
        let revision = self.write_index(listing, before.map(|before| before.revision)).await?;
        self.written = Some(Written { files: files.into_iter().collect(), revision, since });
        Ok(())
    }

    /// Moves to another NATS server if a write works there and not here. Readers ignore the key that it tries.
    pub async fn leave_if_cut_off(&self) {
        let key = &format!("{}.probe", self.publisher);
        let stores = |bus: Bus| async move {
            let bucket = Bucket::of(&bus, bus.identity()).expiring(Duration::from_secs(1));
            bucket.ensure().await.is_ok() && bucket.put(key, &()).await.is_ok()
        };
        self.bus.leave_if_cut_off(stores).await;
    }

    /// Says that the directory is no longer watched, so that nobody waits for the index to age.
    pub async fn stop(self) -> Result<(), Error> {
        self.write_index(Listing::Stopped, None).await.map(drop)
    }

    async fn write_index(&self, listing: Listing, revision: Option<u64>) -> Result<u64, Error> {
        let key = format!("{}.index", self.publisher);
        let index = Index { scope: self.scope.clone(), origin: self.origin.clone(), listing };
        let Some(revision) = revision else { return self.bucket.put(&key, &index).await };
        match self.bucket.update(&key, &index, revision).await {
            // Another process on this host may publish the same directory, as during its replacement.
            Err(Error::Conflict) => {
                let same = self.bucket.get::<Index>(&key).await?.filter(|found| found.value == index);
                same.map(|found| found.revision).ok_or(Error::Conflict)
            }
            outcome => outcome,
        }
    }
}
