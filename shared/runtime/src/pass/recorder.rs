//! The worker's side of `kubebus record`: which keys are wanted, and sending their passes.

use std::{collections::HashMap, convert::Infallible, time::Duration};

use futures::StreamExt;
use kubebus_bus::Bus;
use kubebus_protocol::{
    Name, Refusal,
    recording::{Interest, MAX_PASS_BYTES, Piece, REPEAT_EVERY},
    refusal,
};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::{context::Context, tape::Tape};
use crate::{
    model::{Halt, Key, Plan, RecordedPass},
    schedule::{Schedule, Trigger},
    write::Writer,
};

const MAX_RECORDINGS: usize = 16;
/// The pass's writes wait for this, so that they cannot change what is being fetched.
const FETCH_TIME: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct Recorder(Mutex<HashMap<Name, Recording>>);

struct Recording {
    key: Key,
    until: Instant,
    has_a_pass: bool,
}

impl Recorder {
    /// Takes in operators' interest. A key is woken until it has given one pass. A shadow records nothing.
    pub async fn listen(&self, bus: &Bus, schedule: &Schedule) -> Infallible {
        // The client renews a subscription by itself, so this ends only with the client.
        if !bus.is_shadow()
            && let Ok(mut messages) = bus.client().subscribe(bus.subjects().record(bus.identity())).await
        {
            while let Some(message) = messages.next().await {
                let Ok(interest) = Bus::read(&message) else { continue };
                schedule.wake(self.renew(interest), [], &Trigger::plain("record"));
            }
        }
        std::future::pending().await
    }

    fn renew(&self, Interest { id, key }: Interest) -> Option<Key> {
        let now = Instant::now();
        let mut recordings = self.0.lock();
        recordings.retain(|_, recording| recording.until > now);
        if recordings.len() >= MAX_RECORDINGS && !recordings.contains_key(&id) {
            return None;
        }
        let recording =
            recordings.entry(id).or_insert(Recording { key: key.into(), until: now, has_a_pass: false });
        recording.until = now + 3 * REPEAT_EVERY;
        (!recording.has_a_pass).then(|| recording.key.clone())
    }

    /// A tape, if someone is recording the key.
    pub fn tape_for(&self, key: &Key) -> Option<Tape> {
        let is_wanted = |recording: &Recording| recording.key == *key && recording.until > Instant::now();
        self.0.lock().values().any(is_wanted).then(Tape::default)
    }

    /// Sends a pass to those who are recording its key, or says why it is left out.
    pub async fn publish(&self, writer: &Writer, cx: &Context, tape: Tape, decided: &Result<Plan, Halt>) {
        let bus = &writer.bus;
        let late = |_| Err(refusal!(Timeout, "its reads could not be fetched within {FETCH_TIME:?}"));
        let text =
            timeout(FETCH_TIME, tape.finish(bus)).await.unwrap_or_else(late).and_then(|(reads, answers)| {
                let pass = RecordedPass {
                    worker: bus.identity().to_string(),
                    version: writer.version.to_string(),
                    key: cx.key.to_string(),
                    key_exists: cx.registry.has_key(&cx.key),
                    time: cx.now,
                    reads,
                    answers,
                    plan: decided.as_ref().ok().cloned(),
                    halt: decided.as_ref().err().map(Halt::to_string),
                };
                let text = pass.without_secrets().to_string();
                let too_large = || refusal!(TooLarge, "it has more than {} MiB", MAX_PASS_BYTES >> 20);
                Some(text).filter(|text| text.len() <= MAX_PASS_BYTES).ok_or_else(too_large)
            });
        let mut ids = Vec::new();
        for (id, recording) in self.0.lock().iter_mut().filter(|(_, recording)| recording.key == cx.key) {
            recording.has_a_pass |= text.is_ok();
            ids.push(id.clone());
        }
        for id in ids {
            for piece in pieces(&text, bus.client().max_payload() / 2) {
                bus.reply(bus.subjects().recorded(bus.identity(), &id), piece).await;
            }
        }
    }
}

fn pieces(text: &Result<String, Refusal>, size: usize) -> Vec<Result<Piece, Refusal>> {
    let text = match text {
        Ok(text) => text,
        Err(refusal) => return vec![Err(refusal.clone())],
    };
    let mut pieces = Vec::new();
    let mut offset = 0;
    while offset < text.len() {
        let end = text.ceil_char_boundary(offset + size.max(1));
        pieces.push(Ok(Piece { offset, total: text.len(), text: text[offset..end].into() }));
        offset = end;
    }
    pieces
}
