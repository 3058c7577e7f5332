//! Keeps a worker's catalog in step with the bus.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use kubebus_runtime::{
    bus::{Backoff, Bucket, Bus, Error},
    protocol::codec,
};
use parking_lot::{RwLock, RwLockReadGuard};

use super::{IDENTITY, Scope, catalog::Catalog};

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
    pub async fn run(&self, bus: &Bus, changed: impl Fn(&Scope, bool)) -> Infallible {
        let mut backoff = Backoff::up_to(Duration::from_secs(1));
        loop {
            let Err(error) = self.follow(bus, &changed).await;
            // Without a bucket, no publisher has run yet.
            let gap =
                (!matches!(error, Error::NoStream)).then(|| format!("cannot read the manifests: {error}"));
            if let (Some(gap), None) = (&gap, std::mem::replace(&mut *self.gap.write(), gap.clone())) {
                tracing::warn!("{gap}; retrying");
            }
            let forgotten = std::mem::take(&mut *self.catalog.write());
            forgotten.scopes().for_each(|scope| changed(scope, false));
            backoff.wait().await;
        }
    }

    async fn follow(&self, bus: &Bus, changed: &impl Fn(&Scope, bool)) -> Result<Infallible, Error> {
        let bucket = Bucket::of(bus, &IDENTITY.parse().map_err(|error| Error::Config(format!("{error}")))?);
        let mut tail = bucket.tail(&[">"]).await?;
        let mut live = false;
        let mut aged = Instant::now();
        loop {
            if !live && tail.is_caught_up() {
                live = true;
                *self.gap.write() = None;
            }
            if let Some(delivery) = tail.next().await? {
                let key = bucket.key_of(&delivery);
                match self.take(key, &delivery.payload, live) {
                    Ok(scope) => scope.iter().for_each(|scope| changed(scope, true)),
                    Err(error) => tracing::warn!(key, "ignoring a record among the manifests: {error}"),
                }
            }
            if aged.elapsed() >= AGE_EVERY {
                aged = Instant::now();
                let scopes = self.catalog.write().age(aged);
                scopes.iter().for_each(|(scope, remains)| changed(scope, *remains));
            }
        }
    }

    fn take(&self, key: &str, payload: &[u8], live: bool) -> Result<Option<Scope>, codec::Error> {
        if let Some(publisher) = key.strip_suffix(".index") {
            let index = codec::decode(payload)?;
            return Ok(self.catalog.write().put_index(publisher, index, live, Instant::now()));
        }
        if let Some((publisher, slot)) = key.rsplit_once(".file.") {
            let file = codec::decode(payload)?;
            self.catalog.write().put_file(publisher, slot, file);
        }
        Ok(None)
    }
}
