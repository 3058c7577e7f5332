//! Where a pass's intents go: to the writer, or in a test to a stand-in for the cluster.

use std::{pin::pin, sync::Arc, time::Duration};

use kubebus_bus::Claim;
use kubebus_protocol::{Cause, Code, Done, Intent, Refusal, Request, Target, Verb};
use parking_lot::Mutex;

use crate::{
    cache::{AnyCache, Registry},
    model::{Key, Query, Unknown},
    write::{PendingWrite, Writer},
};

/// A little longer than the writer takes to find that a call is slow, and to limit those like it.
const STEP_ASIDE_AFTER: Duration = Duration::from_millis(1500);

pub(crate) enum Link {
    Live(Arc<Live>),
    Offline(Arc<dyn StandIn>),
}

/// Takes the place of the bus and the cluster.
pub(crate) trait StandIn: Send + Sync {
    /// Fills a cache that is about to be read, or says that the answer is unknown.
    fn prepare(&self, cache: &dyn AnyCache, query: &Query) -> Result<(), Unknown>;
    /// Says so if the outcome of an intent is unknown.
    fn check_answerable(&self, _: &Intent) -> Result<(), Unknown> {
        Ok(())
    }
    fn send(&self, intent: &Intent) -> Result<Done, Refusal>;
}

/// What a pass has sent.
#[derive(Default)]
pub(crate) struct Sent {
    pub pending: Vec<PendingWrite>,
    /// The object of the last write that was neither a heartbeat nor, if there was another, an Event.
    pub written: Option<Target>,
    /// Whether there was a write of any kind.
    pub wrote_anything: bool,
    /// Whether the pass read or wrote a Secret, whose values an error may quote.
    pub about_a_secret: bool,
    /// Whether the writer said that the worker is held.
    pub met_a_hold: bool,
}

pub(crate) struct Live {
    pub writer: Writer,
    pub claim: Claim,
    pub cause: Cause,
    pub sent: Mutex<Sent>,
}

impl Live {
    pub async fn send(&self, registry: &Registry, key: &Key, intent: Intent) -> Result<Done, Refusal> {
        if !self.claim.is_acting() {
            return Err(Refusal::new(Code::Retry, "this replica is paused until it reaches NATS again"));
        }
        let mut request = Request::from(intent);
        request.claim = Some(self.claim.reference().clone());
        request.cause = self.cause.clone();
        request.key = key.to_string();
        let outcome = self.deliver(registry, &mut request).await;
        if outcome.is_ok() {
            tracing::debug!(%key, "sent {} of {}", request.intent.verb.as_str(), request.intent.target);
        }
        let intent = &request.intent;
        // No cache will ever show a shadow's write.
        let shows = outcome.is_err() || !self.writer.bus.is_shadow();
        let pending =
            if shows { PendingWrite::after(&registry.caches(), intent, &outcome) } else { Vec::new() };
        let mut sent = self.sent.lock();
        sent.pending.extend(pending);
        if intent.is_write() && !intent.heartbeat && (intent.verb != Verb::Event || sent.written.is_none()) {
            sent.written = Some(intent.target.clone());
        }
        sent.wrote_anything |= intent.is_write();
        sent.about_a_secret |= intent.target.is_secret();
        sent.met_a_hold |= outcome.as_ref().is_ok_and(|done| done.held == Some(true));
        outcome
    }

    /// A pass that waits long for a call lets another key run meanwhile. Not so for a Lease: when those are
    /// slow, more of them at once would only make each miss its short deadline.
    async fn deliver(&self, registry: &Registry, request: &mut Request) -> Result<Done, Refusal> {
        let is_lease = request.intent.target.kind == "Lease";
        let mut delivering = pin!(self.writer.deliver(request));
        if let Ok(outcome) = tokio::time::timeout(STEP_ASIDE_AFTER, &mut delivering).await {
            return outcome;
        }
        let _aside = (!is_lease).then(|| registry.schedule.step_aside());
        delivering.await
    }
}
