//! Takes up renewed credentials without a restart.
//!
//! The kubeconfig is read again from time to time, and at once when calls fail. Only credentials are taken from
//! it, and only once they are seen to work on the same cluster. So `kubectl config use-context` changes nothing.

use std::{
    convert::Infallible,
    sync::{Arc, OnceLock},
    time::Duration,
};

use kubebus_bus::delay_after;
use tokio::{
    runtime::Handle,
    sync::{oneshot, watch},
    time::{sleep, timeout},
};
use tower::BoxError;

use crate::{
    Api, Failure,
    connect::Link,
    kubeconfig::{Settings, without_secrets},
};

const INTERVAL: Duration = Duration::from_secs(10);
/// The first and the longest pause between two readings while calls fail. Each may run a credential plugin.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];
/// How long a credential plugin may take before a warning.
const SLOW: Duration = Duration::from_secs(30);

pub(crate) struct Renewal {
    api: Api,
    /// The uid of the cluster that answered first.
    cluster: OnceLock<String>,
    failing: watch::Sender<bool>,
}

impl Renewal {
    pub fn new(api: Api) -> Self {
        Self { api, cluster: OnceLock::new(), failing: watch::Sender::new(false) }
    }

    /// Takes note of an answer to [`Api::cluster_uid`].
    pub fn note(&self, answer: &Result<String, Failure>) {
        if let Ok(uid) = answer {
            self.cluster.get_or_init(|| uid.clone());
        }
        // A gateway refuses an expired credential in words of its own, or during the handshake.
        let may_be_refusal =
            |failure: &Failure| failure.code() == 401 || matches!(failure, Failure::Unreachable(_));
        self.failing.send_replace(answer.as_ref().is_err_and(may_be_refusal));
    }

    pub async fn run(&self) -> Infallible {
        let mut failing = self.failing.subscribe();
        let mut attempts: u32 = 0;
        let mut reported = None;
        loop {
            let is_failing = timeout(INTERVAL, failing.wait_for(|failing| *failing)).await.is_ok();
            let problem = self.renew(is_failing).await.err().map(|error| without_secrets(&*error));
            if let Some(problem) = problem.as_ref().filter(|_| problem != reported) {
                tracing::warn!("keeping the credentials for the API server as they were: {problem}");
            }
            reported = problem;
            attempts = if is_failing { attempts.saturating_add(1) } else { 1 };
            sleep(delay_after(attempts, PAUSES[0], PAUSES[1], 0.0)).await;
        }
    }

    async fn renew(&self, is_failing: bool) -> Result<(), BoxError> {
        let Some(link) = self.reload(is_failing).await? else { return Ok(()) };
        let renewed = self.api.with(link.clone());
        match renewed.cluster_uid().await {
            Ok(uid) if self.cluster.get().is_some_and(|known| *known != uid) => {
                return Err("the kubeconfig now leads to another cluster; restart to use that one".into());
            }
            Ok(_) => {}
            Err(failure @ Failure::Refused(_)) => return Err(format!("with the new ones, {failure}").into()),
            // The check on the API server reports this.
            Err(_) => return Ok(()),
        }
        self.api.adopt(link);
        self.failing.send_replace(false);
        tracing::info!("using renewed credentials for the API server");
        Ok(())
    }

    /// A new link if the credentials have changed, or if a plugin may have new ones.
    async fn reload(&self, is_failing: bool) -> Result<Option<Link>, BoxError> {
        let (origin, credentials) = (Arc::clone(&self.api.origin), self.api.link().credentials);
        let read = move || -> Result<_, BoxError> {
            let settings = Settings::load(&origin.options)?;
            if (&settings.config.cluster_url, &settings.impersonation())
                != (&origin.server, &origin.impersonation)
            {
                return Err("the kubeconfig now names another server, or impersonates another user; restart to use that".into());
            }
            let may_be_new = settings.credentials() != credentials
                || (is_failing && settings.config.auth_info.exec.is_some());
            may_be_new.then(|| Link::new(&settings)).transpose()
        };
        let (done, mut outcome) = oneshot::channel();
        let runtime = Handle::current();
        // Not `spawn_blocking`: the runtime would wait at exit for a plugin that hangs.
        std::thread::Builder::new().spawn(move || {
            let _in_runtime = runtime.enter();
            _ = done.send(read());
        })?;
        if let Ok(outcome) = timeout(SLOW, &mut outcome).await {
            return outcome?;
        }
        tracing::warn!("still waiting for the kubeconfig or its credential plugin after {SLOW:?}");
        outcome.await?
    }
}
