//! What one pass read and was answered, while it is being recorded.
//!
//! A cache has only the declared fields, so the whole objects are fetched from the feed's stream afterwards.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use kubebus_bus::Bus;
use kubebus_protocol::{Done, Feed, Intent, Refusal, Target, codec, refusal};
use parking_lot::Mutex;
use serde_json::Value;

use crate::{
    cache::{Data, Store, decoded},
    model::{Answer, Object, Query, Read, Unknown},
};

const FETCHES_AT_ONCE: usize = 32;

#[derive(Default)]
pub(crate) struct Tape {
    /// Each read lacks its objects so far.
    reads: Mutex<Vec<(Read, Vec<Seen>)>>,
    answers: Mutex<Vec<Answer>>,
}

/// An object that a read gave.
struct Seen {
    target: Target,
    resource_version: String,
    /// Whether a whole object would have read the same.
    agrees_with: Box<dyn Fn(&Value) -> bool + Send + Sync>,
}

impl Seen {
    fn new<T: Data>(store: &Store<T>, object: Arc<Object<T>>) -> Self {
        let shape = store.cache.shape.clone();
        Self {
            target: object.target(),
            resource_version: object.resource_version.clone(),
            agrees_with: Box::new(move |whole| {
                decoded(|| shape.read(whole))
                    .is_ok_and(|now| now.uid == object.uid && now.data == object.data)
            }),
        }
    }

    async fn fetch(self, bus: &Bus, feed: &Feed) -> Result<Value, Refusal> {
        let Self { target, resource_version, agrees_with } = self;
        let id = feed.id();
        let subject = bus.subjects().object(&id, &target.namespace, &target.name);
        let stored = bus.last_on(&bus.subjects().feed_stream(&id), &subject).await;
        let stored = stored.map_err(|error| refusal!(Unavailable, "cannot fetch {target}: {error}"))?;
        let whole =
            stored.and_then(|stored| codec::decode::<Value>(&stored.payload).ok()).filter(agrees_with);
        let mut whole = whole.ok_or_else(|| refusal!(Conflict, "{target} changed during the pass"))?;
        json_patch::merge(
            &mut whole,
            &serde_json::json!({"metadata": {"resourceVersion": resource_version}}),
        );
        Ok(whole)
    }
}

impl Tape {
    /// A later read takes the place of an equal one, as when the function is called again with an answer.
    pub fn note_read<T: Data>(
        &self,
        store: &Store<T>,
        query: Query,
        answer: Result<&[Arc<Object<T>>], &Unknown>,
    ) {
        let read = Read {
            feed: store.feed().clone(),
            query,
            api_version: store.last_known().served().ok().flatten().unwrap_or_default(),
            objects: Vec::new(),
            unknown: answer.err().cloned(),
        };
        let seen = answer.unwrap_or_default().iter().map(|object| Seen::new(store, object.clone())).collect();
        let mut reads = self.reads.lock();
        reads.retain(|(earlier, _)| (&earlier.feed, &earlier.query) != (&read.feed, &read.query));
        reads.push((read, seen));
    }

    pub fn note_answer(&self, intent: Intent, outcome: Result<Done, Refusal>) {
        self.answers.lock().push(Answer { intent, outcome: outcome.into() });
    }

    pub async fn finish(self, bus: &Bus) -> Result<(Vec<Read>, Vec<Answer>), Refusal> {
        let mut reads = Vec::new();
        for (mut read, seen) in self.reads.into_inner() {
            let fetches = Vec::from_iter(seen.into_iter().map(|seen| seen.fetch(bus, &read.feed)));
            let objects = stream::iter(fetches).buffered(FETCHES_AT_ONCE).try_collect().await?;
            read.objects = objects;
            reads.push(read);
        }
        Ok((reads, self.answers.into_inner()))
    }
}
