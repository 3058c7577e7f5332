//! Sharing the slots for API calls between workers.

mod destinations;

use std::{collections::HashMap, sync::Arc, time::Duration};

use kubebus_protocol::{Code, Name, Refusal, Request, refusal};
use kubebus_telemetry::metrics::{self, KeyValue};
use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::Instant,
};

use self::destinations::Destinations;
use crate::{classify::is_lease, options::Options};

const MAX_WAITING: usize = 512;
/// Of decoded intents, by their weight.
const MAX_BYTES: usize = 64 << 20;
const MAX_WORKERS: usize = 256;
const SHADOW_SLOTS: usize = 8;
const FULL_PAUSE: Duration = Duration::from_millis(250);

metrics::declare! {
    IN_LANES = level("kubebus.queue.intents", "Intents that wait in the writer or are in flight");
}

/// Leases and shadows have lanes of their own, so that no flood of other writes can delay a Lease, and no
/// shadow can delay live work.
pub(crate) struct Lanes {
    leases: Lane,
    shadows: Lane,
    others: Lane,
}

/// A number of slots, each for one API call in flight.
struct Lane {
    slots: Arc<Semaphore>,
    /// The most slots for one worker, so that calls which hang leave some for the others.
    share: usize,
    lines: Mutex<HashMap<Name, Arc<Line>>>,
}

/// One worker's intents in one lane.
struct Line {
    /// Only the intent that has this lock waits for a slot. Slots go out in the order of waiting, so the
    /// workers take turns however long their lines are.
    front: tokio::sync::Mutex<()>,
    share: Semaphore,
    /// The part of the share that slow destinations may take.
    slow_slots: usize,
    load: Mutex<Load>,
}

#[derive(Default)]
struct Load {
    tickets: usize,
    bytes: usize,
    destinations: Destinations,
}

/// A place in a line. Dropping it gives the place up.
pub(crate) struct Ticket {
    slots: Arc<Semaphore>,
    line: Arc<Line>,
    worker: Name,
    bytes: usize,
    destination: Option<u64>,
}

/// The right to have one call in flight. Dropping it frees the slot.
pub(crate) struct Slot<'a> {
    ticket: &'a Ticket,
    began: Instant,
    /// Set this to the wait that the API server asks for, if it throttles the call.
    pub throttle: Option<Duration>,
    _permits: [SemaphorePermit<'a>; 2],
}

pub(crate) fn full(worker: &Name) -> Refusal {
    refusal!(Busy, "the writer's queue for {worker} is full").after(FULL_PAUSE)
}

impl Load {
    fn matters(&self) -> bool {
        self.tickets > 0 || self.destinations.matter(Instant::now())
    }
}

impl Lanes {
    pub fn new(options: &Options) -> Self {
        Self {
            leases: Lane::new(options.lease_concurrency.into()),
            shadows: Lane::new(SHADOW_SLOTS),
            others: Lane::new(options.write_concurrency.into()),
        }
    }

    /// Puts a request of `bytes` in its worker's line, or tells the worker to slow down.
    pub fn enter(&self, worker: &Name, request: &Request, bytes: usize) -> Result<Ticket, Refusal> {
        let destination = Some(kubebus_bus::hash(request.intent.destination()));
        match request {
            Request { shadow: true, .. } => self.shadows.enter(worker, bytes, destination),
            // No Lease is held back because of what happened to another.
            Request { intent, .. } if is_lease(intent) => self.leases.enter(worker, bytes, None),
            _ => self.others.enter(worker, bytes, destination),
        }
    }
}

impl Lane {
    fn new(slots: usize) -> Self {
        Self { slots: Arc::new(Semaphore::new(slots)), share: slots - slots / 4, lines: Mutex::default() }
    }

    fn enter(&self, worker: &Name, bytes: usize, destination: Option<u64>) -> Result<Ticket, Refusal> {
        let mut lines = self.lines.lock();
        if !lines.contains_key(worker) {
            lines.retain(|_, line| line.load.lock().matters());
            if lines.len() >= MAX_WORKERS {
                return Err(full(worker));
            }
        }
        let line = lines.entry(worker.clone()).or_insert_with(|| {
            Arc::new(Line {
                front: Default::default(),
                share: Semaphore::new(self.share),
                slow_slots: self.share.div_ceil(2),
                load: Mutex::default(),
            })
        });
        let mut load = line.load.lock();
        destination.map_or(Ok(()), |to| load.destinations.check(to, line.slow_slots, Instant::now()))?;
        if load.tickets >= self.share + MAX_WAITING || (load.bytes > 0 && load.bytes + bytes > MAX_BYTES) {
            return Err(full(worker));
        }
        load.tickets += 1;
        load.bytes += bytes;
        IN_LANES.add(1, &[KeyValue::new("worker", worker.to_string())]);
        Ok(Ticket {
            slots: self.slots.clone(),
            line: line.clone(),
            worker: worker.clone(),
            bytes,
            destination,
        })
    }
}

impl Ticket {
    /// Waits for a slot.
    pub async fn turn(&self) -> Result<Slot<'_>, Refusal> {
        let closed = |error| Refusal::new(Code::Unavailable, error);
        let _front = self.line.front.lock().await;
        let share = self.line.share.acquire().await.map_err(closed)?;
        let slot = self.slots.acquire().await.map_err(closed)?;
        let began = Instant::now();
        if let Some(destination) = self.destination {
            let destinations = &mut self.line.load.lock().destinations;
            destinations.check(destination, self.line.slow_slots, began)?;
            destinations.begin(destination, began);
        }
        Ok(Slot { ticket: self, began, throttle: None, _permits: [slot, share] })
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        if let Some(destination) = self.ticket.destination {
            self.ticket.line.load.lock().destinations.end(
                destination,
                self.began,
                self.throttle,
                Instant::now(),
            );
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        IN_LANES.add(-1, &[KeyValue::new("worker", self.worker.to_string())]);
        let mut load = self.line.load.lock();
        load.tickets -= 1;
        load.bytes -= self.bytes;
    }
}

#[cfg(test)]
mod tests {
    use tokio::{task::JoinSet, time::sleep};

    use super::*;

    const CALL: Duration = Duration::from_secs(1);

    fn enter(lane: &Lane, worker: &str) -> Result<Ticket, Refusal> {
        lane.enter(&worker.parse().unwrap(), 1, None)
    }

    /// Makes a call of one second for each of `workers`, and gives each worker with the second in which it began.
    async fn calls(lane: &Lane, workers: &[&'static str]) -> Vec<(u64, &'static str)> {
        let start = Instant::now();
        let mut calls = JoinSet::new();
        for &worker in workers {
            let ticket = enter(lane, worker).unwrap();
            calls.spawn(async move {
                let _slot = ticket.turn().await.unwrap();
                let began = start.elapsed().as_secs();
                sleep(CALL).await;
                (began, worker)
            });
        }
        let mut calls = calls.join_all().await;
        calls.sort();
        calls
    }

    #[test]
    fn a_flood_is_refused_at_the_bound_and_another_worker_is_not() {
        let lane = Lane::new(1);
        let _flood: Vec<_> = (0..=MAX_WAITING).map(|_| enter(&lane, "flood").unwrap()).collect();
        let refusal = enter(&lane, "flood").err().unwrap();
        assert_eq!((refusal.code, refusal.retry_after()), (Code::Busy, FULL_PAUSE));
        assert!(enter(&lane, "calm").is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn workers_take_turns_however_long_their_lines_are() {
        let order = calls(&Lane::new(1), &["a", "a", "a", "a", "b", "b", "c"]).await;
        assert_eq!(String::from_iter(order.into_iter().map(|(_, worker)| worker)), "abcabaa");
    }

    #[tokio::test(start_paused = true)]
    async fn one_worker_cannot_take_every_slot() {
        let began = calls(&Lane::new(4), &["many", "many", "many", "many", "other"]).await;
        assert_eq!(began, [(0, "many"), (0, "many"), (0, "many"), (0, "other"), (1, "many")]);
    }

    #[tokio::test(start_paused = true)]
    async fn tickets_that_give_up_leave_the_lane_as_it_was() {
        let lane = Lane::new(2);
        let many = ["a", "b"].repeat(5);
        assert!(tokio::time::timeout(CALL / 2, calls(&lane, &many)).await.is_err());
        sleep(CALL).await;
        assert_eq!(lane.slots.available_permits(), 2);
        for line in lane.lines.lock().values() {
            let load = line.load.lock();
            assert_eq!((load.tickets, load.bytes, line.share.available_permits()), (0, 0, 2));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn intents_that_waited_behind_slow_calls_do_not_take_their_slots_again() {
        let lane = Lane::new(5);
        let worker = "a".parse().unwrap();
        let tickets = [(); 7].map(|()| lane.enter(&worker, 1, Some(1)).unwrap());
        let first = futures::future::join_all(tickets[..4].iter().map(Ticket::turn)).await;
        sleep(10 * CALL).await;
        drop(first);
        let second = futures::future::join_all(tickets[4..].iter().map(Ticket::turn)).await;
        assert_eq!(Vec::from_iter(second.iter().map(Result::is_ok)), [true, true, false]);
        assert!(lane.enter(&worker, 1, Some(1)).is_err());
        assert!(lane.enter(&worker, 1, Some(2)).unwrap().turn().await.is_ok());
    }
}
