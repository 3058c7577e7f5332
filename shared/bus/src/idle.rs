//! Telling a quiet stream from a consumer that is stuck.
//!
//! A consumer reads one server's copy of its stream. If that server is cut off from its peers, the copy stands
//! still, and the consumer's heartbeats say that nothing is pending. So an idle reader compares its
//! consumer's position with what the stream's leader says.

use std::sync::Arc;

use kubebus_telemetry::Task;
use parking_lot::Mutex;

use crate::{Bus, Error};

/// How many heartbeats in a row come between checks. A feed's marks come sooner, so a live feed has none.
const HEARTBEATS_PER_CHECK: u64 = 3;

pub(crate) struct IdleCheck {
    stream: String,
    heartbeats: u64,
    question: Option<Question>,
}

/// A request for the stream's last sequence. It runs aside, so that deliveries never wait for it.
struct Question {
    /// The consumer's position when it was asked.
    position: u64,
    last_sequence: Arc<Mutex<Option<u64>>>,
    _task: Task,
}

impl IdleCheck {
    pub fn new(stream: &str) -> Self {
        Self { stream: stream.into(), heartbeats: 0, question: None }
    }

    pub fn delivery(&mut self) {
        self.heartbeats = 0;
        self.question = None;
    }

    /// Takes in an idle heartbeat, whose `position` is the last stream sequence that the consumer has passed.
    pub fn heartbeat(&mut self, bus: &Bus, position: u64) -> Result<(), Error> {
        self.heartbeats += 1;
        if !self.heartbeats.is_multiple_of(HEARTBEATS_PER_CHECK) {
            return Ok(());
        }
        let earlier = self.question.replace(self.ask(bus, position));
        if earlier.is_some_and(|earlier| is_stuck(earlier.position, *earlier.last_sequence.lock(), position))
        {
            return Err(Error::Broken("the consumer does not keep up with its stream"));
        }
        Ok(())
    }

    fn ask(&self, bus: &Bus, position: u64) -> Question {
        let last_sequence = Arc::<Mutex<_>>::default();
        let (bus, stream, answer) = (bus.clone(), self.stream.clone(), last_sequence.clone());
        let task = Task::spawn("idle check", async move {
            let state = bus.stream_state(&stream).await;
            *answer.lock() = state.ok().map(|state| state.last_seq);
        });
        Question { position, last_sequence, _task: task }
    }
}

/// Whether a consumer that was at `before`, and is at `now`, has stood still somewhere else than at the end
/// of its stream. A stream without a leader gives no answer, which proves nothing.
fn is_stuck(before: u64, last_sequence: Option<u64>, now: u64) -> bool {
    before == now && last_sequence.is_some_and(|last| last != now)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_consumer_is_stuck_only_if_it_stands_still_away_from_the_end() {
        assert!(is_stuck(7, Some(9), 7));
        assert!(is_stuck(7, Some(5), 7), "its copy is ahead of the leader's");
        assert!(!is_stuck(7, Some(7), 7), "the stream is quiet");
        assert!(!is_stuck(7, Some(9), 8), "it passes messages that its filter leaves out");
        assert!(!is_stuck(7, None, 7));
    }
}
