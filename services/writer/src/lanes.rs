//! Bounded queues that take turns between workers.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Bound,
    sync::{Arc, LazyLock},
    time::Duration,
};

use kubebus_protocol::{
    names::Name,
    reply::{Code, Refusal},
};
use kubebus_telemetry::metrics::{self, KeyValue, UpDownCounter};
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::Instant};

const MAX_WAITING: usize = 512;
/// Of decoded intents, by their weight.
const MAX_BYTES: usize = 64 << 20;
const MAX_WORKERS: usize = 256;
const FULL_PAUSE: Duration = Duration::from_millis(250);

static IN_LANES: LazyLock<UpDownCounter<i64>> = LazyLock::new(|| {
    metrics::level("kubebus.queue.intents", "Intents that wait in the writer or are in flight")
});

/// A number of API calls in flight, shared fairly. Leases have a lane of their own, so no flood of other
/// writes can delay them.
#[derive(Clone)]
pub(crate) struct Lane(Arc<Mutex<State>>);

struct State {
    free: usize,
    /// The most slots for one worker, so that calls which hang leave some for the others.
    share: usize,
    lines: BTreeMap<Name, Line>,
    served_last: Option<Name>,
}

#[derive(Default)]
struct Line {
    waiting: VecDeque<(u64, oneshot::Sender<()>)>,
    next_ticket: u64,
    running: usize,
    bytes: usize,
    throttled_until: Option<Instant>,
}

impl Line {
    fn throttled_for(&self) -> Option<Duration> {
        self.throttled_until?.checked_duration_since(Instant::now()).filter(|left| !left.is_zero())
    }
}

/// A place in a line, and then a slot. Dropping it gives up either.
pub(crate) struct Ticket {
    lane: Lane,
    worker: Name,
    number: u64,
    bytes: usize,
    called: oneshot::Receiver<()>,
}

pub(crate) fn full(worker: &Name) -> Refusal {
    Refusal::new(Code::Busy, format_args!("the writer's queue for {worker} is full")).after(FULL_PAUSE)
}

fn throttled(left: Duration) -> Refusal {
    Refusal::new(Code::Busy, "the API server asked for a pause").after(left)
}

impl Lane {
    pub fn new(slots: usize) -> Self {
        let state =
            State { free: slots, share: slots - slots / 4, lines: BTreeMap::new(), served_last: None };
        Self(Arc::new(Mutex::new(state)))
    }

    /// Joins a worker's line with a request of `bytes`, or tells the worker to slow down.
    pub fn enter(&self, worker: &Name, bytes: usize) -> Result<Ticket, Refusal> {
        let mut state = self.0.lock();
        if !state.lines.contains_key(worker) {
            state.lines.retain(|_, line| {
                line.running > 0 || !line.waiting.is_empty() || line.throttled_for().is_some()
            });
            if state.lines.len() >= MAX_WORKERS {
                return Err(full(worker));
            }
        }
        let line = state.lines.entry(worker.clone()).or_default();
        if let Some(left) = line.throttled_for() {
            return Err(throttled(left));
        }
        if line.waiting.len() >= MAX_WAITING || (line.bytes > 0 && line.bytes + bytes > MAX_BYTES) {
            return Err(full(worker));
        }
        let ((call, called), number) = (oneshot::channel(), line.next_ticket);
        line.waiting.push_back((number, call));
        line.next_ticket += 1;
        line.bytes += bytes;
        state.call_next();
        IN_LANES.add(1, &[KeyValue::new("worker", worker.to_string())]);
        Ok(Ticket { lane: self.clone(), worker: worker.clone(), number, bytes, called })
    }
}

impl State {
    fn call_next(&mut self) {
        while self.free > 0 {
            let after = self.served_last.as_ref().map_or(Bound::Unbounded, Bound::Excluded);
            let mut round = self.lines.range((after, Bound::Unbounded)).chain(&self.lines);
            let next = round.find(|(_, line)| !line.waiting.is_empty() && line.running < self.share);
            self.served_last = Some(if let Some((worker, _)) = next { worker.clone() } else { return });
            let Some(line) = self.served_last.as_ref().and_then(|worker| self.lines.get_mut(worker)) else {
                return;
            };
            line.running += 1;
            self.free -= 1;
            line.waiting.pop_front().map(|(_, call)| call.send(()));
        }
    }
}

impl Ticket {
    /// Waits for a slot, once.
    pub async fn turn(&mut self) -> Result<(), Refusal> {
        _ = (&mut self.called).await;
        self.lane
            .0
            .lock()
            .lines
            .get(&self.worker)
            .and_then(Line::throttled_for)
            .map_or(Ok(()), |left| Err(throttled(left)))
    }

    /// Refuses this worker's intents in this lane for a while.
    pub fn throttle(&self, pause: Duration) {
        if let Some(line) = self.lane.0.lock().lines.get_mut(&self.worker) {
            line.throttled_until = Some(Instant::now() + pause);
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        IN_LANES.add(-1, &[KeyValue::new("worker", self.worker.to_string())]);
        let state = &mut *self.lane.0.lock();
        let Some(line) = state.lines.get_mut(&self.worker) else { return };
        line.bytes -= self.bytes;
        if let Ok(place) = line.waiting.binary_search_by_key(&self.number, |(number, _)| *number) {
            line.waiting.remove(place);
        } else {
            line.running -= 1;
            state.free += 1;
            state.call_next();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn enter(lane: &Lane, worker: &str) -> Result<Ticket, Refusal> {
        lane.enter(&worker.parse().unwrap(), 1)
    }

    fn is_called(ticket: &mut Ticket) -> bool {
        ticket.turn().now_or_never().is_some()
    }

    #[test]
    fn a_flood_is_refused_at_the_bound_and_another_worker_goes_next() {
        let lane = Lane::new(1);
        let mut flood: Vec<_> = (0..=MAX_WAITING).map(|_| enter(&lane, "flood").unwrap()).collect();
        let refusal = enter(&lane, "flood").err().unwrap();
        assert_eq!((refusal.code, refusal.retry_after()), (Code::Busy, FULL_PAUSE));
        let mut other = enter(&lane, "calm").unwrap();
        assert!(!is_called(&mut other));
        flood.remove(0);
        assert!(is_called(&mut other) && !is_called(&mut flood[0]));
    }

    #[test]
    fn one_worker_cannot_take_every_slot() {
        let lane = Lane::new(4);
        let mut hung: Vec<_> = (0..4).map(|_| enter(&lane, "hung").unwrap()).collect();
        assert!(!is_called(&mut hung[3]));
        assert!(is_called(&mut enter(&lane, "other").unwrap()));
    }

    #[test]
    fn tickets_that_give_up_leave_the_lane_as_it_was() {
        let lane = Lane::new(2);
        let mut tickets: Vec<_> = (0..9).map(|n| enter(&lane, ["a", "b"][n % 2]).unwrap()).collect();
        tickets.swap_remove(5);
        tickets.clear();
        let state = lane.0.lock();
        assert_eq!(state.free, 2);
        assert!(state.lines.values().all(|line| line.bytes + line.running + line.waiting.len() == 0));
    }

    #[tokio::test(start_paused = true)]
    async fn a_throttled_worker_is_refused_until_the_pause_ends() {
        let lane = Lane::new(1);
        let (first, mut queued) = (enter(&lane, "a").unwrap(), enter(&lane, "a").unwrap());
        first.throttle(Duration::from_secs(3));
        drop(first);
        assert_eq!(queued.turn().await.unwrap_err().retry_after(), Duration::from_secs(3));
        assert!(enter(&lane, "a").is_err() && enter(&lane, "b").is_ok());
        tokio::time::advance(Duration::from_secs(3)).await;
        assert!(enter(&lane, "a").is_ok());
    }
}
