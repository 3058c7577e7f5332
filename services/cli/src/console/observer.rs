//! Reading the bus again and again, however many pages are open.

use std::{
    convert::Infallible,
    sync::{Arc, OnceLock},
    time::Duration,
};

use kubebus_bus::{Bus, Error};
use kubebus_protocol::{Finding, guard::OPERATOR};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::{recent::Recent, trends::Trends};
use crate::inspect::{doctor, snapshot::Snapshot};

const EVERY: Duration = Duration::from_secs(2);
/// The checks that call the API server are made less often, and only while a page is open.
const CHECKUP_EVERY: Duration = Duration::from_secs(30);
const READ_TIME: Duration = Duration::from_secs(30);

/// The system at one moment.
pub struct View {
    pub snapshot: Snapshot,
    pub findings: Vec<Finding>,
    pub at: Instant,
}

#[derive(Default)]
pub struct Seen {
    /// The last one that could be read.
    pub view: Option<Arc<View>>,
    /// Why the last attempt failed, if it did.
    pub failure: Option<Finding>,
    /// What the watcher and the writer found.
    pub checkup: Vec<Finding>,
    pub trends: Trends,
}

#[derive(Default)]
pub struct Observer {
    pub bus: OnceLock<Bus>,
    pub seen: Mutex<Seen>,
    pub recent: Recent,
    /// When a page was last asked for.
    pub visited: Mutex<Option<Instant>>,
}

impl Observer {
    /// Ends only for a flag that is wrong.
    pub async fn run(&self, options: &kubebus_bus::Options) -> Error {
        let bus = loop {
            match Bus::connect_once(options, OPERATOR).await {
                Ok(bus) => break self.bus.get_or_init(|| bus),
                Err(error @ Error::Config(_)) => return error,
                Err(error) => self.fail(doctor::out_of_reach(&error)),
            }
            sleep(EVERY).await;
        };
        tokio::select! {
            never = self.read(bus) => match never {},
            never = self.check_up(bus) => match never {},
            never = self.recent.follow(bus) => match never {},
        }
    }

    fn fail(&self, failure: Finding) {
        if self.seen.lock().failure.replace(failure.clone()).is_none() {
            tracing::warn!("cannot read the bus: {}", failure.message);
        }
    }

    async fn read(&self, bus: &Bus) -> Infallible {
        loop {
            let began = Instant::now();
            let breaks = bus.breaks();
            let mut findings = Vec::new();
            let read = timeout(READ_TIME, doctor::examine_bus(bus, &mut findings)).await;
            match read.unwrap_or(Err(Error::Timeout("the bus".into()))) {
                // Half of a picture would look as if services had gone.
                Ok(_) if breaks.has_changed().unwrap_or(true) => {
                    self.fail(doctor::out_of_reach(&Error::Disconnected))
                }
                Ok(Some(snapshot)) => {
                    let mut seen = self.seen.lock();
                    seen.trends.note(&snapshot, Instant::now());
                    seen.view = Some(Arc::new(View { snapshot, findings, at: Instant::now() }));
                    seen.failure = None;
                }
                Ok(None) => findings.pop().into_iter().for_each(|finding| self.fail(finding)),
                Err(error) => self.fail(doctor::out_of_reach(&error)),
            }
            // With very many feeds, NATS is left alone for most of the time.
            sleep((began.elapsed() * 2).clamp(EVERY, 5 * EVERY)).await;
        }
    }

    async fn check_up(&self, bus: &Bus) -> Infallible {
        let mut last = None;
        loop {
            sleep(EVERY / 2).await;
            let is_watched = self.visited.lock().is_some_and(|at| at.elapsed() < CHECKUP_EVERY);
            let Some(view) = self.seen.lock().view.clone().filter(|view| view.at.elapsed() < CHECKUP_EVERY)
            else {
                continue;
            };
            let services = view.snapshot.services.iter().filter(|service| service.running().count() > 0);
            let running = Vec::from_iter(services.map(|service| service.name.clone()));
            let is_current = |(at, then): &(Instant, _)| at.elapsed() < CHECKUP_EVERY && *then == running;
            if !last.as_ref().is_some_and(is_current) {
                // With nothing running, the findings would only say that nobody answers.
                let is_due = is_watched && !running.is_empty();
                let findings =
                    if is_due { doctor::examine_cluster(bus, &view.snapshot).await } else { Vec::new() };
                self.seen.lock().checkup = findings;
                last = is_due.then(|| (Instant::now(), running));
            }
        }
    }
}
