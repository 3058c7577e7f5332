//! Keeps one cluster's objects and writes off another cluster's bus.

use std::time::Duration;

use kubebus_bus::{Backoff, Bucket, Bus, Error as BusError, Member};
use kubebus_telemetry::{Check, Health};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Api, Error};

const KEY: &str = "identity";
const INTERVAL: Duration = Duration::from_secs(3);
/// Moving a feed costs a listing, which a server that refused one call from overload does not need.
const FAILURES_TO_COOL: usize = 3;

#[derive(Serialize, Deserialize)]
struct Stored {
    uid: String,
}

/// The check that the bus remembers this cluster: the uid of its `kube-system` namespace. It doubles as
/// the readiness check of the API server.
pub struct Identity {
    api: Api,
    bus: Bus,
    reachable: Check,
    stored: Check,
}

impl Identity {
    /// Waits until both servers answer, and records the identity if the bus has none.
    pub async fn establish(api: &Api, bus: &Bus, health: &Health) -> Result<Self, Error> {
        let check = |what| health.check(format!("{}: {what}", bus.identity()));
        let identity = Self {
            api: api.clone(),
            bus: bus.clone(),
            reachable: check("API server"),
            stored: check("JetStream"),
        };
        let mut backoff = Backoff::up_to(INTERVAL);
        loop {
            if let Some(uid) = identity.actual().await
                && identity.compare(uid).await?
            {
                return Ok(identity);
            }
            backoff.wait().await;
        }
    }

    /// Goes on checking, which also restores the identity after a wipe, until the two differ. The member
    /// is cold while the API server is out of reach, so that its claims pass to a replica that has it.
    pub async fn keep(&self, member: &Member) -> Error {
        let mut failures = 0;
        loop {
            tokio::time::sleep(INTERVAL).await;
            let Some(uid) = self.actual().await else {
                failures += 1;
                if failures >= FAILURES_TO_COOL {
                    member.cool();
                }
                continue;
            };
            failures = 0;
            if let Err(error) = self.compare(uid).await {
                return error;
            }
            member.warm();
        }
    }

    async fn actual(&self) -> Option<String> {
        let namespace = self.api.get::<Value>("/api/v1/namespaces/kube-system").await;
        let uid = namespace.map(|found| Some(found?["metadata"]["uid"].as_str()?.to_owned()));
        match &uid {
            Ok(Some(_)) => self.reachable.pass(),
            Ok(None) => self.reachable.fail("the cluster has no kube-system namespace yet; retrying"),
            Err(failure) => self.reachable.fail(format_args!("{failure}; retrying")),
        }
        uid.ok().flatten()
    }

    /// Says whether the comparison could be made.
    async fn compare(&self, actual: String) -> Result<bool, Error> {
        match self.stored_or(&actual).await {
            Ok(stored) if stored == actual => self.stored.pass(),
            Ok(stored) => {
                return Err(Error::OtherCluster {
                    name: self.bus.subjects().cluster().to_string(),
                    stored,
                    actual,
                });
            }
            Err(BusError::Conflict) => return Ok(false),
            Err(error) => {
                self.stored.fail(format_args!("{error}; retrying"));
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn stored_or(&self, actual: &str) -> Result<String, BusError> {
        let bucket = Bucket::of_cluster(&self.bus);
        match bucket.get::<Stored>(KEY).await {
            Ok(Some(entry)) => return Ok(entry.value.uid),
            Ok(None) | Err(BusError::NoStream) => bucket.ensure().await?,
            Err(error) => return Err(error),
        }
        bucket.update(KEY, &Stored { uid: actual.into() }, 0).await?;
        Ok(actual.into())
    }
}
