//! Sending the writes of one plan in order, so that several can be made from one read of an object.

use std::collections::HashMap;

use kubebus_protocol::{Code, Done, Intent, PatchType, Refusal, Verb};

use super::context::Context;

pub(super) struct Sequence<'a> {
    pub cx: &'a Context,
    /// For each uid and resourceVersion that was read, the version that this plan's last write left. That write
    /// had the read as its precondition, so nobody else's change lies between the two.
    written: HashMap<(String, String), String>,
}

impl<'a> Sequence<'a> {
    pub fn new(cx: &'a Context) -> Self {
        Self { cx, written: HashMap::new() }
    }

    /// The version that an object has now, if only this plan has changed it since it was read.
    pub fn version<'v>(&'v self, uid: &str, read: &'v str) -> &'v str {
        self.written.get(&(uid.into(), read.into())).map_or(read, String::as_str)
    }

    /// A refusal's message gains the verb and the object.
    pub async fn send(&mut self, mut intent: Intent) -> Result<Done, Refusal> {
        let (verb, target) = (intent.verb, intent.target.clone());
        let read = (intent.uid.clone(), intent.resource_version.clone());
        let changes = intent.is_write() && matches!(verb, Verb::Patch | Verb::Apply | Verb::Replace);
        // These two mean what they do only on the very version that was read, so they meet a conflict instead.
        let is_positional = verb == Verb::Replace || intent.patch_type == PatchType::Json;
        if let Some(version) = self.written.get(&read).filter(|_| !is_positional) {
            intent.resource_version.clone_from(version);
        }
        let done = self.cx.send(intent).await.map_err(|mut refusal| {
            refusal.message = format!("{} of {target}: {}", verb.as_str(), refusal.message);
            refusal
        })?;
        if changes && !done.resource_version.is_empty() {
            self.written.insert(read, done.resource_version.clone());
        }
        Ok(done)
    }

    /// Sends a plan's own intents, until one is refused. Gives the refusal of an Event that is worth another try.
    pub async fn send_all(&mut self, intents: Vec<Intent>) -> Result<Option<Refusal>, Refusal> {
        let key = self.cx.key();
        let mut lost_event = None;
        let mut intents = intents.into_iter();
        while let Some(intent) = intents.next() {
            let is_event = intent.verb == Verb::Event;
            match self.send(intent).await {
                Ok(_) => {}
                // Whatever limits Events is there to drop them.
                Err(refusal) if is_event && refusal.code == Code::Busy => {
                    tracing::debug!(%key, "dropping an Event: {refusal}")
                }
                Err(refusal) if is_event && refusal.code.is_transient() => lost_event = Some(refusal),
                Err(refusal) if is_event => tracing::warn!(%key, "cannot record an Event: {refusal}"),
                Err(refusal) => {
                    for heartbeat in intents.filter(|later| later.heartbeat && refusal.code.is_guard()) {
                        _ = self.send(heartbeat).await;
                    }
                    return Err(refusal);
                }
            }
        }
        Ok(lost_event)
    }
}
