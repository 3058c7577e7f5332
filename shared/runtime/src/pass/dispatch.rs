//! Runs the keys of the shards that this replica owns.

use std::{collections::HashMap, sync::Arc, time::Duration};

use kubebus_bus::{Claim, Claims, Member, Owned};
use kubebus_protocol::{
    ClaimRef, Spread,
    shard::{SHARDS, claim_name},
};
use kubebus_telemetry::metrics::{self, KeyValue};
use tokio::{task::JoinSet, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    reconcile::Reconcile,
    run::{End, KeyState, Pass},
};
use crate::{
    cache::Registry,
    model::Key,
    schedule::{Trigger, is_in},
    write::Writer,
};

/// How long passes in flight may go on after a shutdown. It is within a pod's default grace period.
const DRAIN_TIME: Duration = Duration::from_secs(15);
const REPORT_EVERY: Duration = Duration::from_secs(1);

metrics::declare! {
    SHARDS_OWNED = gauge("kubebus.shards", "Shards that a replica holds");
    WAITING = gauge("kubebus.queue.keys", "Keys that are due and not yet running");
}

struct Finished<M> {
    key: Key,
    claim: ClaimRef,
    state: KeyState<M>,
    end: End,
}

pub(crate) struct Dispatcher<R: Reconcile> {
    registry: Arc<Registry>,
    writer: Writer,
    reconciler: Arc<R>,
    concurrency: usize,
    shards: Vec<Option<Claim>>,
    states: HashMap<Key, KeyState<R::Memory>>,
    running: JoinSet<Finished<R::Memory>>,
}

impl<R: Reconcile> Dispatcher<R> {
    pub fn new(registry: Arc<Registry>, writer: Writer, reconciler: R, concurrency: usize) -> Self {
        Self {
            registry,
            writer,
            reconciler: Arc::new(reconciler),
            concurrency,
            shards: vec![None; SHARDS],
            states: HashMap::new(),
            running: JoinSet::new(),
        }
    }

    /// Returns after `shutdown`, once the passes in flight have ended.
    pub async fn run(mut self, member: &Member, shutdown: &CancellationToken) {
        let claims = Claims::start(member, Spread::Even);
        claims.want((0..SHARDS).map(claim_name).collect());
        let mut owned = claims.owned();
        let mut standing = member.standing();
        let mut report = tokio::time::interval(REPORT_EVERY);
        report.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let timer = if standing.borrow_and_update().is_acting() { self.start_passes() } else { None };
            tokio::select! {
                () = shutdown.cancelled() => break,
                Ok(()) = owned.changed() => {
                    let owned = owned.borrow_and_update().clone();
                    self.reshard(&owned);
                }
                Some(ended) = self.running.join_next() => match ended {
                    Ok(finished) => self.finish(finished),
                    // A pass contains its worker's panics, so this is the runtime's own, and the key is
                    // lost. Ending the replica hands it to another.
                    Err(error) => std::panic::resume_unwind(Box::new(error)),
                },
                () = self.registry.schedule.work.notified() => {}
                () = tokio::time::sleep_until(timer.unwrap_or_else(Instant::now)), if timer.is_some() => {}
                _ = standing.changed() => {}
                _ = report.tick() => self.report(),
            }
        }
        _ = tokio::time::timeout(DRAIN_TIME, async { while self.running.join_next().await.is_some() {} })
            .await;
    }

    /// Starts as many passes as may run, and gives the next timer if there is room for more.
    fn start_passes(&mut self) -> Option<Instant> {
        while self.running.len() < self.concurrency {
            let queue = &mut self.registry.schedule.lock().queue;
            let Some((key, triggers)) = queue.pop(Instant::now()) else { return queue.next_timer() };
            let Some(claim) = self.shards[key.shard()].clone() else {
                queue.finish(&key, None);
                continue;
            };
            let mut state = self.states.remove(&key).unwrap_or_default();
            let reconciler = self.reconciler.clone();
            let reference = claim.reference().clone();
            let pass = Pass {
                registry: self.registry.clone(),
                writer: self.writer.clone(),
                claim,
                key: key.clone(),
            };
            self.running.spawn(async move {
                let end = pass.run(&*reconciler, &mut state, triggers).await;
                Finished { key, claim: reference, state, end }
            });
        }
        None
    }

    fn finish(&mut self, Finished { key, claim, state, end }: Finished<R::Memory>) {
        let owned = self.shards[key.shard()].as_ref().is_some_and(|current| *current.reference() == claim);
        let keep = owned && (!end.settled || self.registry.has_key(&key));
        let mut schedule = self.registry.schedule.lock();
        schedule.queue.finish(&key, end.timer.filter(|_| owned));
        if keep {
            self.states.insert(key, state);
        } else {
            schedule.dependencies.forget(&key);
        }
    }

    /// Forgets the keys of shards that ended, and queues every key of those that began.
    fn reshard(&mut self, owned: &Owned) {
        let mut kept = 0;
        let mut gained = 0;
        for (shard, current) in self.shards.iter_mut().enumerate() {
            let new = owned.get(&claim_name(shard));
            match (current.as_ref().map(Claim::reference), new.map(Claim::reference)) {
                (Some(old), Some(new)) if old == new => kept |= 1 << shard,
                (_, Some(_)) => gained |= 1 << shard,
                (_, None) => {}
            }
            *current = new.cloned();
        }
        {
            let mut schedule = self.registry.schedule.lock();
            if schedule.shards != kept {
                self.states.retain(|key, _| is_in(kept, key));
                schedule.queue.retain(|key| is_in(kept, key));
                for key in schedule.dependencies.keys().iter().filter(|key| !is_in(kept, key)) {
                    schedule.dependencies.forget(key);
                }
            }
            schedule.shards = kept | gained;
        }
        if gained != 0 {
            let keys: Vec<_> = self.registry.keys().into_iter().filter(|key| is_in(gained, key)).collect();
            self.registry.schedule.wake(keys, [], &Trigger::plain("takeover"));
        }
        tracing::debug!(worker = %self.writer.bus.identity(), "owning {} shards", owned.len());
        self.report();
    }

    fn report(&self) {
        let labels = [KeyValue::new("worker", self.writer.bus.identity().to_string())];
        let schedule = self.registry.schedule.lock();
        SHARDS_OWNED.record(schedule.shards.count_ones().into(), &labels);
        WAITING.record(schedule.queue.waiting() as i64, &labels);
    }
}
