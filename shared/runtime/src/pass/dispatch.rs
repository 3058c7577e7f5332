//! Runs the keys of the shards that this replica owns.

use std::{collections::HashMap, pin::pin, sync::Arc, time::Duration};

use futures::StreamExt;
use kubebus_bus::{Claim, Claims, Member, Owned};
use kubebus_protocol::{
    ClaimRef,
    keys::{Answer, KEYS, LASTING, State, Summary},
    member::FAILING,
    shard::{SHARDS, claim_name},
};
use kubebus_telemetry::{
    Check,
    metrics::{self, KeyValue},
};
use tokio::{task::JoinSet, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    questions::{self, Asked},
    reconcile::Reconcile,
    run::{DECISION_TIME, End, KeyState, Pass, Replica},
    troubles::Troubles,
};
use crate::{
    model::Key,
    schedule::{Trigger, is_in},
};

/// How long passes in flight may go on after a shutdown. It is within a pod's default grace period.
const DRAIN_TIME: Duration = Duration::from_secs(15);
const REPORT_EVERY: Duration = Duration::from_secs(1);
/// For each pass that may run, this many more may have stepped aside to wait for a slow call.
const ASIDE_PER_PASS: usize = 4;
/// A decision that goes on this long has outlived its own time limit, so it blocks a thread.
const STUCK_AFTER: Duration = DECISION_TIME.saturating_add(Duration::from_secs(5));

metrics::declare! {
    FAILING_KEYS = gauge("kubebus.keys.failing", "Keys whose every pass has failed for 10 seconds or more");
    WAITING_KEYS = gauge("kubebus.keys.waiting", "Keys that wait for something that they cannot read, or for a guard");
    HOT_KEYS = gauge("kubebus.keys.hot", "Keys whose passes keep writing");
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
    replica: Arc<Replica>,
    reconciler: Arc<R>,
    concurrency: usize,
    shards: Vec<Option<Claim>>,
    states: HashMap<Key, KeyState<R::Memory>>,
    troubles: Troubles,
    running: JoinSet<Finished<R::Memory>>,
}

impl<R: Reconcile> Dispatcher<R> {
    pub fn new(replica: Arc<Replica>, reconciler: R, concurrency: usize) -> Self {
        Self {
            replica,
            reconciler: Arc::new(reconciler),
            concurrency,
            shards: vec![None; SHARDS],
            states: HashMap::new(),
            troubles: Troubles::default(),
            running: JoinSet::new(),
        }
    }

    /// Returns after `shutdown`, once the passes in flight have ended. `unstuck` fails while a decision hangs.
    pub async fn run(
        mut self,
        member: &Member,
        claims: &Claims,
        unstuck: Check,
        shutdown: &CancellationToken,
    ) {
        claims.want((0..SHARDS).map(claim_name).collect());
        let mut questions = pin!(questions::listen(&self.replica.writer.bus).await.fuse());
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
                () = self.replica.registry.schedule.work.notified() => {}
                () = tokio::time::sleep_until(timer.unwrap_or_else(Instant::now)), if timer.is_some() => {}
                _ = standing.changed() => {}
                Some(asked) = questions.next() => self.answer(asked, member).await,
                _ = report.tick() => {
                    self.report();
                    self.report_troubles(member);
                    self.report_hangs(&unstuck);
                }
            }
        }
        _ = tokio::time::timeout(DRAIN_TIME, async { while self.running.join_next().await.is_some() {} })
            .await;
    }

    /// Starts as many passes as may run, and gives the next timer if there is room for more.
    fn start_passes(&mut self) -> Option<Instant> {
        // A worker that asks for one pass at a time may rely on that.
        let most_aside =
            if self.concurrency > 1 { self.concurrency.saturating_mul(ASIDE_PER_PASS) } else { 0 };
        let aside = self.replica.registry.schedule.lock().aside.min(most_aside);
        while self.running.len().saturating_sub(aside) < self.concurrency {
            let queue = &mut self.replica.registry.schedule.lock().queue;
            let Some((key, triggers)) = queue.pop(Instant::now()) else { return queue.next_timer() };
            let Some(claim) = self.shards[key.shard()].clone() else {
                queue.finish(&key, None);
                continue;
            };
            let mut state = self.states.remove(&key).unwrap_or_default();
            let reconciler = self.reconciler.clone();
            let reference = claim.reference().clone();
            let pass = Pass { replica: self.replica.clone(), claim, key: key.clone() };
            self.running.spawn(async move {
                let end = pass.run(&*reconciler, &mut state, triggers).await;
                Finished { key, claim: reference, state, end }
            });
        }
        None
    }

    fn finish(&mut self, Finished { key, claim, state, end }: Finished<R::Memory>) {
        let owned = self.shards[key.shard()].as_ref().is_some_and(|current| *current.reference() == claim);
        let keep = owned && (!end.settled || self.replica.registry.has_key(&key));
        if let Some(outcome) = end.outcome.filter(|_| owned) {
            self.troubles.note(&key, outcome, Instant::now());
        }
        let mut schedule = self.replica.registry.schedule.lock();
        schedule.queue.finish(&key, end.timer.filter(|_| owned));
        if keep {
            self.states.insert(key, state);
        } else {
            self.troubles.forget_failure(&key);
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
            let mut schedule = self.replica.registry.schedule.lock();
            if schedule.shards != kept {
                self.states.retain(|key, _| is_in(kept, key));
                self.troubles.retain(|key| is_in(kept, key));
                schedule.queue.retain(|key| is_in(kept, key));
                for key in schedule.dependencies.keys().iter().filter(|key| !is_in(kept, key)) {
                    schedule.dependencies.forget(key);
                }
            }
            schedule.shards = kept | gained;
        }
        if gained != 0 {
            let keys: Vec<_> =
                self.replica.registry.keys().into_iter().filter(|key| is_in(gained, key)).collect();
            self.replica.registry.schedule.wake(keys, [], &Trigger::plain("takeover"));
        }
        tracing::debug!(worker = %self.replica.writer.bus.identity(), "owning {} shards", owned.len());
        self.report();
    }

    fn report(&self) {
        let labels = [KeyValue::new("worker", self.replica.writer.bus.identity().to_string())];
        let schedule = self.replica.registry.schedule.lock();
        SHARDS_OWNED.record(schedule.shards.count_ones().into(), &labels);
        WAITING.record(schedule.queue.waiting() as i64, &labels);
    }

    fn report_troubles(&mut self, member: &Member) {
        let now = Instant::now();
        self.troubles.advance(now);
        let summary = self.troubles.summary(now);
        let lasting = self
            .troubles
            .all(now)
            .filter(|entry| entry.state == State::Failing && now - entry.since >= LASTING)
            .count();
        let labels = [KeyValue::new("worker", self.replica.writer.bus.identity().to_string())];
        FAILING_KEYS.record(lasting as i64, &labels);
        WAITING_KEYS.record(summary.waiting as i64, &labels);
        HOT_KEYS.record(summary.hot as i64, &labels);
        // An earlier `doctor` reads only this sentence.
        let failing = summary.oldest.first().filter(|_| lasting > 0).map(|first| match lasting {
            1 => format!("{}: {}", first.key, first.why),
            _ => format!("{} and {} more: {}", first.key, lasting - 1, first.why),
        });
        member.set_or_remove_detail(FAILING, failing);
        member.set_or_remove_detail(
            KEYS,
            (summary != Summary::default()).then(|| serde_json::json!(summary).to_string()),
        );
    }

    async fn answer(&mut self, asked: Asked, member: &Member) {
        let Replica { registry, writer, .. } = &*self.replica;
        let bus = &writer.bus;
        let (id, mut answer) = match asked {
            Asked::List(question) => {
                let answer =
                    questions::list(&self.troubles, registry, &question, bus.client().max_payload() / 2);
                (question.id, answer)
            }
            Asked::Retry(question) => {
                let chosen = questions::chosen(&self.troubles, registry, &question.choice);
                let mut keys = Vec::from_iter(
                    chosen.iter().filter(|entry| entry.state != State::Hot).map(|entry| entry.key.clone()),
                );
                let named = question.choice.keys.iter().map(|key| Key::from(key.as_str()));
                keys.extend(named.filter(|key| self.shards[key.shard()].is_some() && registry.has_key(key)));
                keys.sort();
                keys.dedup();
                for key in &keys {
                    self.states.get_mut(key).map(KeyState::end_pause);
                }
                let mut answer = Answer::default();
                answer.total = keys.len();
                registry.schedule.wake(keys, [], &Trigger::plain("retry"));
                (question.id, answer)
            }
        };
        answer.replica = member.standing().borrow().id.clone();
        bus.reply(bus.subjects().recorded(bus.identity(), &id), Ok(answer)).await;
    }

    fn report_hangs(&self, unstuck: &Check) {
        match self
            .replica
            .registry
            .schedule
            .lock()
            .deciding
            .iter()
            .find(|(_, since)| since.elapsed() > STUCK_AFTER)
        {
            Some((key, _)) => unstuck.stuck(format_args!("the worker's function does not return for {key}")),
            None => unstuck.pass(),
        }
    }
}
