//! Intents that have arrived and are not yet read.
//!
//! The NATS client keeps all workers' messages in one queue, and bounds it by count, not by size. So the
//! server empties that queue into this one before it reads each intent. A flood then takes little memory,
//! and other workers do not wait behind it. This shares out the CPU time of decoding; the slots for API
//! calls are shared out later, by the [`queue`](crate::queue), once it is known which lane an intent needs.

use std::collections::VecDeque;

use async_nats::Message;
use hashlink::LinkedHashMap;

const MAX_MESSAGES: usize = 4096;
const MAX_BYTES: usize = 16 << 20;
const MAX_WORKERS: usize = 256;

#[derive(Default)]
struct Line {
    messages: VecDeque<Message>,
    bytes: usize,
}

/// A line for each subject, and so for each worker, in the order of their turns.
#[derive(Default)]
pub(crate) struct Intake {
    lines: LinkedHashMap<String, Line>,
}

impl Intake {
    /// Gives the message back if its worker's line is full.
    pub fn push(&mut self, message: Message) -> Option<Message> {
        if !self.lines.contains_key(message.subject.as_str()) && self.lines.len() < MAX_WORKERS {
            self.lines.insert(message.subject.to_string(), Line::default());
        }
        let has_room = |line: &&mut Line| line.messages.len() < MAX_MESSAGES && line.bytes < MAX_BYTES;
        let Some(line) = self.lines.get_mut(message.subject.as_str()).filter(has_room) else {
            return Some(message);
        };
        line.bytes += message.length;
        line.messages.push_back(message);
        None
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// The oldest message of the worker whose turn it is.
    pub fn pop(&mut self) -> Option<Message> {
        let (subject, mut line) = self.lines.pop_front()?;
        let message = line.messages.pop_front()?;
        line.bytes -= message.length;
        if !line.messages.is_empty() {
            self.lines.insert(subject, line);
        }
        Some(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(subject: &str, length: usize) -> Message {
        Message {
            subject: subject.into(),
            reply: None,
            payload: Default::default(),
            headers: None,
            status: None,
            description: None,
            length,
        }
    }

    #[test]
    fn a_flood_is_cut_off_by_size_or_count_and_another_worker_is_served_second() {
        for (length, room) in [(1 << 20, 16), (1, MAX_MESSAGES)] {
            let mut intake = Intake::default();
            assert_eq!((0..5000).filter(|_| intake.push(message("flood", length)).is_none()).count(), room);
            assert!(intake.push(message("other", length)).is_none());
            let order = Vec::from_iter(std::iter::from_fn(|| intake.pop()).map(|message| message.subject));
            assert_eq!((order.len(), order[1].as_str()), (room + 1, "other"));
            assert!(intake.lines.is_empty() && intake.push(message("flood", length)).is_none());
        }
    }
}
