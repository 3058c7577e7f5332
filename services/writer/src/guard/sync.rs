//! Keeps a replica's guards in step with Kubernetes and with the other replicas, carries out operators'
//! orders, and reports in the member's details.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use async_nats::{Message, Subscriber};
use futures::StreamExt;
use kubebus_bus::{Backoff, Bus, Error, Member, Roster, Share};
use kubebus_kube::{Api, Failure};
use kubebus_protocol::{Code, HeldBy, Hold, Name, Order, Refusal, guard::REPORT_KEY, refusal};
use kubebus_telemetry::{
    Check,
    metrics::{self, KeyValue},
};
use tokio::time::Instant;

use super::{Guards, Note, holds::Store, state::News};

/// Orders are passed on at once, so this only bounds the effect of a lost note or an edit by hand.
const READ_EVERY: Duration = Duration::from_secs(2);

metrics::declare! {
    HELD = gauge("kubebus.worker.held", "1 while a worker is paused or held");
    FIGHTS = gauge("kubebus.fights", "Objects over which a worker is in a fight");
}

pub(crate) struct HoldSync<'a> {
    guards: &'a Guards,
    store: Store,
    member: &'a Member,
    writers: Roster,
    orders: Share,
    notes: Option<Subscriber>,
    problem: String,
    holds: BTreeMap<Name, Hold>,
    /// The gauges' last values, by worker and by who made the hold. `None` there stands for the gauge of fights.
    series: BTreeMap<(Name, Option<&'static str>), i64>,
}

impl<'a> HoldSync<'a> {
    pub async fn start(
        guards: &'a Guards,
        api: Api,
        member: &'a Member,
        writers: Roster,
    ) -> Result<Self, Error> {
        let bus = &guards.bus;
        let orders = bus.share(bus.subjects().hold()).await?;
        let notes = Some(bus.client().subscribe(guards.subject()).await.map_err(Error::nats)?);
        let limits = guards.state.lock().limits.clone();
        let store = Store::new(api, limits.holds_namespace);
        // They are zeroed by the first report, so that dashboards find the metrics from the start.
        let built_in = limits
            .profiles
            .iter()
            .filter(|profile| profile.writes)
            .filter_map(|profile| profile.name.parse::<Name>().ok());
        let series = built_in
            .flat_map(|worker| [None, Some("breaker"), Some("operator")].map(|by| ((worker.clone(), by), 0)))
            .collect();
        Ok(Self {
            guards,
            store,
            member,
            writers,
            orders,
            notes,
            problem: String::new(),
            holds: BTreeMap::new(),
            series,
        })
    }

    /// Waits until the holds are read, so that a new replica lets no paused worker through. A writer that
    /// may not read them goes on without, and says so.
    pub async fn load(&mut self, loaded: &Check) {
        let mut backoff = Backoff::up_to(READ_EVERY);
        while self.sync().await.is_err_and(|failure| failure.code() != 403) {
            loaded.fail(&self.problem);
            backoff.wait().await;
        }
    }

    pub async fn run(mut self) -> Infallible {
        let guards = self.guards;
        let mut notes = futures::stream::iter(self.notes.take()).flatten();
        let hearing = async {
            while let Some(message) = notes.next().await {
                let Ok(Note { from, worker, news }) = Bus::read(&message) else { continue };
                if from != guards.id {
                    guards.state.lock().hear(&worker, &news, Instant::now());
                }
                if matches!(news, News::Paused | News::Resumed { .. }) {
                    guards.sync.notify_one();
                }
            }
            std::future::pending().await
        };
        // One loop reads and writes the holds, so an old read never replaces a newer one.
        let keeping = async {
            loop {
                let wait = if self.sync().await.is_err_and(|failure| failure.code() != 403) { 4 } else { 1 };
                self.report();
                tokio::select! {
                    Some(message) = self.orders.next() => self.answer(message).await,
                    () = guards.sync.notified() => {}
                    () = tokio::time::sleep(READ_EVERY / wait) => {}
                }
            }
        };
        tokio::select! {
            never = hearing => never,
            never = keeping => never,
        }
    }

    /// Reads the holds, and stores the breaker's new ones.
    async fn sync(&mut self) -> Result<(), Failure> {
        let state = &self.guards.state;
        let syncing = async {
            let stored = self.store.read().await.map_err(|failure| ("read", failure))?;
            let unsaved = {
                let mut state = state.lock();
                state.set_stored(stored);
                state.unsaved.clone()
            };
            for (worker, hold) in unsaved {
                let stored =
                    self.store.set(&worker, Some(&hold)).await.map_err(|failure| ("store", failure))?;
                state.lock().set_stored(stored);
            }
            Ok(())
        };
        let outcome = syncing.await;
        let problem = outcome.as_ref().err().map(|(act, failure)| self.store.problem(act, failure));
        if let Some(problem) = &problem
            && self.problem.is_empty()
        {
            tracing::warn!("{problem}");
        }
        self.problem = problem.unwrap_or_default();
        outcome.map_err(|(_, failure)| failure)
    }

    async fn answer(&self, message: Message) {
        let bus = &self.guards.bus;
        let Some((_, reply)) = bus.sender_of(&message) else { return };
        let outcome = async { self.obey(Bus::read(&message)?).await };
        bus.reply(reply, outcome.await).await;
    }

    /// Gives the hold that the worker had before.
    async fn obey(&self, order: Order) -> Result<Option<Hold>, Refusal> {
        let refusal = |failure: Failure| {
            let code = if failure.code() == 403 { Code::Forbidden } else { Code::Unavailable };
            Refusal::new(code, self.store.problem("store", &failure))
        };
        let (worker, wanted, news) = match order {
            Order::Pause { worker, reason } => (
                worker,
                Some(Hold::new(HeldBy::Operator, &reason, Some(jiff::Timestamp::now()))),
                News::Paused,
            ),
            Order::Resume { worker, allow_deletions } => (worker, None, News::Resumed { allow_deletions }),
            _ => return Err(Refusal::new(Code::Invalid, "this writer does not know the order")),
        };
        if matches!(worker.as_str(), "watcher" | "writer") {
            return Err(refusal!(Invalid, "the {worker} is not a worker"));
        }
        let stored = match self.store.read().await {
            Ok(mut stored) => stored.remove(&worker),
            // A writer that may not read the ConfigMap keeps the breaker's holds in memory. `resume` ends those too.
            Err(failure)
                if failure.code() == 403 && self.guards.state.lock().unsaved.contains_key(&worker) =>
            {
                None
            }
            Err(failure) => return Err(refusal(failure)),
        };
        let before = stored.clone().or_else(|| self.guards.state.lock().unsaved.get(&worker).cloned());
        if wanted.is_none() {
            // The counts are cleared before the hold goes, or the next deletion would trip the breaker again.
            self.guards.state.lock().hear(&worker, &news, Instant::now());
        }
        let stands = match (&stored, &wanted) {
            (Some(old), Some(new)) => old.by == new.by && (new.reason.is_empty() || new.reason == old.reason),
            (old, new) => old.is_none() && new.is_none(),
        };
        if !stands {
            self.store.set(&worker, wanted.as_ref()).await.map_err(refusal)?;
        }
        self.guards.tell(&worker, news).await;
        Ok(before)
    }

    fn report(&mut self) {
        let replicas = self.writers.view().borrow().eligible().len();
        let mut series = BTreeMap::new();
        let mut report = {
            let mut state = self.guards.state.lock();
            state.replicas = u32::try_from(replicas.max(1)).unwrap_or(u32::MAX);
            state.prune(Instant::now());
            state
                .fights
                .current()
                .for_each(|fight| *series.entry((fight.worker.clone(), None)).or_default() += 1);
            state.report()
        };
        report.problem.clone_from(&self.problem);
        self.member.set_detail(REPORT_KEY, serde_json::to_string(&report).unwrap_or_default());

        for (worker, hold) in &report.holds {
            let by = if hold.by == HeldBy::Breaker { "breaker" } else { "operator" };
            series.insert((worker.clone(), Some(by)), 1);
        }
        let ended = self.series.keys().filter(|key| !series.contains_key(key)).map(|key| (key, &0));
        for ((worker, by), value) in ended.chain(&series) {
            let worker = KeyValue::new("worker", worker.to_string());
            match by {
                Some(by) => HELD.record(*value, &[worker, KeyValue::new("by", *by)]),
                None => FIGHTS.record(*value, &[worker]),
            }
        }
        self.series = series;
        if std::mem::replace(&mut self.holds, report.holds) != self.holds {
            self.member.renew_now();
        }
    }
}
