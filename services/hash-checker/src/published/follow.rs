//! Keeps a worker's catalog in step with the bus.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use kubebus_runtime::{
    bus::{Bucket, Error, Mirror, Record, Update},
    protocol::codec,
};
use parking_lot::{RwLock, RwLockReadGuard};

use super::{Scope, catalog::Catalog};

const AGE_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Follower {
    catalog: RwLock<Catalog>,
    /// Why the catalog may lack something that is on the bus.
    gap: RwLock<Option<String>>,
}

impl Follower {
    pub fn new() -> Self {
        Self { catalog: RwLock::default(), gap: RwLock::new(Some("the worker is starting".into())) }
    }

    pub fn catalog(&self) -> RwLockReadGuard<'_, Catalog> {
        self.catalog.read()
    }

    pub fn gap(&self) -> Option<String> {
        self.gap.read().clone()
    }

    /// Calls `changed` with each scope that has changed, and whether it is still in the catalog.
    pub async fn run(&self, bucket: Bucket, changed: impl Fn(&Scope, bool)) -> Infallible {
        let mut mirror = Mirror::new(bucket, &[">"], Duration::from_secs(1));
        let mut aged = Instant::now();
        loop {
            match mirror.next().await {
                Update::Loaded(records) => {
                    records.iter().for_each(|record| self.take(record, false, &changed));
                    *self.gap.write() = None;
                }
                Update::Changed(record) => self.take(&record, true, &changed),
                Update::Idle => {}
                Update::Lost(error) => self.forget(&error, &changed),
            }
            if aged.elapsed() >= AGE_EVERY {
                aged = Instant::now();
                let scopes = self.catalog.write().age(aged);
                scopes.iter().for_each(|(scope, remains)| changed(scope, *remains));
            }
        }
    }

    fn forget(&self, error: &Error, changed: &impl Fn(&Scope, bool)) {
        // Without a bucket, no publisher has run yet.
        let gap = (!matches!(error, Error::NoStream)).then(|| format!("cannot read the manifests: {error}"));
        let before = std::mem::replace(&mut *self.gap.write(), gap.clone());
        if let Some(gap) = gap.filter(|_| before.is_none()) {
            tracing::warn!("{gap}; retrying");
        }
        let forgotten = std::mem::take(&mut *self.catalog.write());
        forgotten.scopes().for_each(|scope| changed(scope, false));
    }

    /// A record is `live` if it was written after the bucket was loaded.
    fn take(&self, record: &Record, live: bool, changed: &impl Fn(&Scope, bool)) {
        match self.put(record, live) {
            Ok(scope) => scope.iter().for_each(|scope| changed(scope, true)),
            Err(error) => tracing::warn!(key = record.key, "ignoring a record among the manifests: {error}"),
        }
    }

    fn put(&self, record: &Record, live: bool) -> Result<Option<Scope>, codec::Error> {
        if let Some(publisher) = record.key.strip_suffix(".index") {
            let index = record.value()?;
            return Ok(self.catalog.write().put_index(publisher, index, live, Instant::now()));
        }
        if let Some((publisher, slot)) = record.key.rsplit_once(".file.") {
            let file = record.value()?;
            self.catalog.write().put_file(publisher, slot, file);
        }
        Ok(None)
    }
}
