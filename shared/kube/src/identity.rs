//! Keeps one cluster's objects and writes off another cluster's bus.

use std::{pin::pin, time::Duration};

use kubebus_bus::{Backoff, Bucket, Bus, Error as BusError, Member};
use kubebus_telemetry::{Check, Health};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};

use crate::{Api, Error, Failure, renewal::Renewal};

const KEY: &str = "identity";
const INTERVAL: Duration = Duration::from_secs(3);
/// Moving a feed costs a listing, which a server that refused one call from overload does not need.
const PATIENCE: Duration = Duration::from_secs(7);

#[derive(Serialize, Deserialize)]
struct Stored {
    uid: String,
}

/// The check that the bus remembers this cluster: the uid of its `kube-system` namespace. It doubles as
/// the readiness check of the API server, and takes up renewed credentials while it runs.
pub struct Identity {
    api: Api,
    bus: Bus,
    reachable: Check,
    stored: Check,
    renewal: Renewal,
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
            renewal: Renewal::new(api.clone()),
        };
        tokio::select! {
            compared = identity.compare_first() => compared?,
            never = identity.renewal.run() => match never {},
        }
        Ok(identity)
    }

    async fn compare_first(&self) -> Result<(), Error> {
        let mut backoff = Backoff::up_to(INTERVAL);
        loop {
            if let Ok(uid) = self.actual().await {
                if self.compare(uid).await? {
                    return Ok(());
                }
                self.bus.leave_if_cut_off(async |bus| Bucket::of_cluster(&bus).ensure().await.is_ok()).await;
            }
            backoff.wait().await;
        }
    }

    /// Goes on checking, which also restores the identity after a wipe, until the two differ. The member
    /// is impaired while the API server is out of reach, so that its work passes to a replica that has it.
    pub async fn keep(&self, member: &Member) -> Error {
        self.keep_asking(member, INTERVAL, PATIENCE).await
    }

    /// As [`Self::keep`]. It asks the API server every `interval`, and the member is impaired once that has
    /// failed for `patience`.
    pub async fn keep_asking(&self, member: &Member, interval: Duration, patience: Duration) -> Error {
        let (found, mut latest) = watch::channel(String::new());
        let asking = async {
            loop {
                sleep(interval).await;
                found.send_replace(self.ask_until_answered(member, interval, patience).await);
                member.warm();
            }
        };
        // Apart from the asking, so that trouble with NATS does not hide trouble with the API server.
        let comparing = async {
            loop {
                _ = latest.changed().await;
                let uid = latest.borrow_and_update().clone();
                if let Err(error) = self.compare(uid).await {
                    return error;
                }
                sleep(INTERVAL.saturating_sub(interval)).await;
            }
        };
        tokio::select! {
            error = asking => error,
            error = comparing => error,
            never = self.renewal.run() => match never {},
        }
    }

    async fn ask_until_answered(&self, member: &Member, interval: Duration, patience: Duration) -> String {
        let mut why = Failure::Timeout.to_string();
        let limit = Instant::now() + patience;
        loop {
            let mut asking = pin!(self.actual());
            let answer = match timeout_at(limit, &mut asking).await {
                Ok(answer) => answer,
                Err(_) => {
                    self.reachable.fail(format_args!("{why}; retrying"));
                    member.impair(format!("{why} ({})", self.api.origin.route));
                    asking.await
                }
            };
            match answer {
                Ok(uid) => return uid,
                Err(failure) => {
                    why = failure.to_string();
                    // After a timeout the connections are new, and may work at once.
                    if !matches!(failure, Failure::Timeout) {
                        sleep(interval).await;
                    }
                }
            }
        }
    }

    async fn actual(&self) -> Result<String, Failure> {
        let uid = self.api.cluster_uid().await;
        self.renewal.note(&uid);
        match &uid {
            Ok(_) => self.reachable.pass(),
            Err(failure) if failure.code() == 401 => self.reachable.fail(format_args!(
                "{failure}; renew the credentials in the kubeconfig or its files, which needs no restart"
            )),
            Err(failure) => self.reachable.fail(format_args!("{failure}; retrying")),
        }
        if matches!(uid, Err(Failure::Timeout)) {
            self.api.abandon_connections();
        }
        uid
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
