//! The work of the replica that owns the log: appending events, and storing checkpoints.

use std::{pin::pin, sync::Arc};

use futures::StreamExt;
use kubebus_bus::{Appender, Claim, Error, Outgoing};
use kubebus_protocol::{
    fields::narrowed,
    subscription::{Definition, WEBHOOK},
};
use kubebus_telemetry::metrics::{self, KeyValue};
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::{
    Subscription, TICK,
    checkpoint::{self, Checkpoint, Extent, Opening},
    event::{Encoder, Event, Reason, split_subject},
    logged::{Logged, Objects},
    overrun::{self, Unread},
    source::{self, Input},
    start,
    webhook::{self, Lanes},
};

const MAX_BATCH: usize = 500;
const MAX_BATCH_BYTES: usize = 4 << 20;
/// How many objects are searched for a field before it is reported as perhaps misspelt.
const SEARCHED: usize = 1000;
/// The most consumers whose first event is looked up.
const MAX_LOOKUPS: usize = 20;

metrics::declare! { EVENTS = counter("kubebus.subscription.events", "Events logged"); }

/// Makes the series of gaps exist from the start, so that an alert sees its first increase.
pub(crate) fn declare_metrics(subscription: &Subscription) {
    EVENTS.add(0, &[subscription.label(), KeyValue::new("type", "gap")]);
}

/// Keeps the log until `stop`. After an error, what is in memory may be ahead of the log, so nothing is kept.
pub(crate) async fn keep(
    subscription: &Arc<Subscription>,
    claim: &Claim,
    stop: &CancellationToken,
) -> Result<(), Error> {
    let Some(keeper) = stop.run_until_cancelled(Keeper::take(subscription, claim)).await else {
        return Ok(());
    };
    let keeper = keeper?;
    let lanes = keeper.lanes.clone();
    // The last checkpoint comes after the last post, so that a restart repeats none.
    let posted = CancellationToken::new();
    let posting = async {
        let _at_the_end = posted.clone().drop_guard();
        webhook::deliver(subscription, claim, &lanes, stop).await
    };
    tokio::try_join!(keeper.run(&posted), posting).map(drop)
}

struct Keeper<'a> {
    subscription: &'a Arc<Subscription>,
    log: Appender,
    store: Appender,
    encoder: Encoder,
    logged: Logged,
    checkpoint: Checkpoint,
    /// The checkpoint as it was last stored.
    saved: Checkpoint,
    opening: Opening,
    /// Where the log began at the last two looks, the earlier one first.
    firsts: [u64; 2],
    lanes: Arc<Mutex<Lanes>>,
}

impl<'a> Keeper<'a> {
    async fn take(subscription: &'a Arc<Subscription>, claim: &Claim) -> Result<Self, Error> {
        let Subscription { bus, definition, .. } = &**subscription;
        let streams = [subscription.log_stream(), bus.subjects().checkpoint_stream(subscription.name())];
        let taken = async {
            let info = bus.stream_info(&streams[0]).await?;
            if Definition::of_log(&info.config.metadata).as_ref() != Some(definition) {
                return Err(Error::NoStream);
            }
            let log = Appender::take(bus, claim, &streams[0]).await?;
            Ok((
                Extent { last: log.last(), ..info.into() },
                log,
                Appender::take(bus, claim, &streams[1]).await?,
            ))
        };
        let taken = taken.await;
        if let Err(Error::NoStream) = taken {
            start::provide(subscription).await?;
        }
        let (extent, log, store) = taken?;
        let (checkpoint, logged, opening) = checkpoint::load(subscription, &extent).await?;
        let max_body = source::max_body(subscription);
        subscription.set_problem("");
        Ok(Self {
            encoder: Encoder::new(bus.subjects(), subscription.name(), &definition.feed.kind, max_body),
            lanes: Arc::new(Mutex::new(Lanes::resume(&checkpoint.cursor))),
            saved: Checkpoint::default(),
            firsts: [extent.first.max(1); 2],
            subscription,
            log,
            store,
            logged,
            checkpoint,
            opening,
        })
    }

    async fn run(mut self, stop: &CancellationToken) -> Result<(), Error> {
        let subscription = self.subscription;
        let place = self.checkpoint.place.clone().filter(|_| self.opening == Opening::Resume);
        let mut source = source::start(subscription, place);
        let mut looks = pin!(futures::stream::repeat(()).then(|()| look(subscription)));
        let mut inputs = Vec::new();
        loop {
            tokio::select! {
                _ = source.0.recv_many(&mut inputs, source::QUEUE) => {
                    if !self.take_in(std::mem::take(&mut inputs)).await? {
                        source = source::start(subscription, None);
                    }
                }
                Some(looked) = looks.next() => {
                    match looked {
                        Ok((extent, unread)) => self.inspect(extent, unread).await?,
                        Err(Error::NoStream) => return Err(Error::NoStream),
                        // Listing consumers needs JetStream's own leader, which appending does not.
                        Err(error) => tracing::debug!("cannot look at the log's consumers: {error}"),
                    }
                    self.save().await?;
                }
                () = stop.cancelled() => return self.save().await,
            }
        }
    }

    /// Logs the inputs. It stops, and gives `false`, at a change after which the objects would not fit.
    async fn take_in(&mut self, inputs: Vec<Input>) -> Result<bool, Error> {
        let room = self.subscription.definition.max_object_bytes();
        let mut messages = Vec::new();
        let mut fits = true;
        for input in inputs {
            match input {
                Input::Change { key, now, traceparent, place } => {
                    fits = now.as_ref().is_none_or(|now| self.logged.bytes_with(&key, now) <= room);
                    if !fits {
                        break;
                    }
                    for event in self.logged.change(&key, now) {
                        let event =
                            Event { traceparent: traceparent.clone(), place: Some(place.clone()), ..event };
                        messages.push(self.encoder.event(&event));
                    }
                    self.checkpoint.place = Some(place);
                }
                Input::Everything(objects, place) => {
                    append(self.subscription, &mut self.log, std::mem::take(&mut messages)).await?;
                    self.checkpoint.place = Some(place);
                    self.catch_up(objects).await?;
                }
            }
        }
        append(self.subscription, &mut self.log, messages).await?;
        self.note_progress();
        Ok(fits)
    }

    async fn catch_up(&mut self, objects: Objects) -> Result<(), Error> {
        let events = self.logged.catch_up(objects);
        let gap = match std::mem::replace(&mut self.opening, Opening::Resume) {
            Opening::Resume => {
                return append(
                    self.subscription,
                    &mut self.log,
                    events.map(|event| self.encoder.event(&event)),
                )
                .await;
            }
            Opening::First => None,
            Opening::Gap(reason) => Some(reason),
        };
        events.for_each(drop);
        self.sync(gap, &[]).await?;
        let unmatched = self.unmatched_fields();
        if !unmatched.is_empty() {
            tracing::warn!("no object has the field {} yet; check its spelling", unmatched.join(" or "));
        }
        Ok(())
    }

    /// Logs a gap if there is a reason for one, and then every object.
    async fn sync(&mut self, gap: Option<Reason>, missed_by: &[String]) -> Result<(), Error> {
        // If no checkpoint can be stored, each attempt would log all this again, and push real events out.
        self.store.append(vec![checkpoint::blank(self.subscription, "probe")]).await?;
        let objects = self.logged.objects().len();
        if let Some(reason) = gap {
            let consumers = (!missed_by.is_empty()).then(|| missed_by.join(", "));
            tracing::warn!(
                reason = <&str>::from(reason),
                consumers,
                "logging a gap, and then {objects} syncs"
            );
        }
        overrun::note_gap(&mut self.checkpoint.needs, self.log.last() + 1);
        let gap = gap.map(|reason| self.encoder.gap(reason, objects, missed_by));
        let syncs = self.logged.syncs().map(|event| self.encoder.event(&event));
        append(self.subscription, &mut self.log, gap.into_iter().chain(syncs)).await?;
        self.checkpoint.progress.generation += 1;
        self.save().await
    }

    /// Logs a gap if a consumer may have missed events.
    async fn inspect(&mut self, log: Extent, mut unread: Unread) -> Result<(), Error> {
        if log.id != self.checkpoint.log || log.last > self.log.last() {
            return Err(Error::Conflict);
        }
        if self.opening != Opening::Resume {
            return Ok(());
        }
        self.subscription.report.lock().unmatched_fields = self.unmatched_fields();
        if self.subscription.endpoint.is_some() {
            unread.insert(WEBHOOK.into(), Some(self.lanes.lock().cursor().first_unposted()));
        }
        let earlier_first = self.firsts[0];
        self.firsts = [self.firsts[1], log.first.max(1)];
        match overrun::observe(&mut self.checkpoint.needs, &log, earlier_first, unread) {
            missed_by if missed_by.is_empty() => Ok(()),
            missed_by => self.sync(Some(Reason::Overrun), &missed_by).await,
        }
    }

    fn unmatched_fields(&self) -> Vec<String> {
        let bodies = || {
            let versions = self.logged.objects().values().take(SEARCHED);
            versions.filter_map(|version| serde_json::from_str(version.body.as_ref()?).ok())
        };
        let is_unmatched = |path: &&String| {
            bodies().next().is_some()
                && !bodies().any(|body| narrowed(&body, &[path]).is_some_and(|kept| has_value(&kept)))
        };
        self.subscription.definition.fields.iter().filter(is_unmatched).cloned().collect()
    }

    /// Remembers how far the log has got, to notice if NATS loses its end.
    fn note_progress(&mut self) {
        self.checkpoint.progress.sequence = self.log.last();
        self.subscription.saw(self.checkpoint.progress);
    }

    /// Stores a checkpoint, unless a gap is still owed, which a checkpoint would hide from the next owner.
    async fn save(&mut self) -> Result<(), Error> {
        self.checkpoint.progress.sequence = self.log.last();
        self.checkpoint.objects = self.logged.objects().len();
        self.checkpoint.cursor = self.lanes.lock().cursor();
        if self.opening == Opening::Resume && self.checkpoint != self.saved {
            let messages = checkpoint::messages(self.subscription, &self.checkpoint, &mut self.logged);
            in_batches(&mut self.store, messages).await?;
            self.saved.clone_from(&self.checkpoint);
            self.subscription.saw(self.checkpoint.progress);
        }
        Ok(())
    }
}

/// Whether there is anything but empty maps in a list, which narrowing leaves of items that lack a field.
fn has_value(kept: &serde_json::Value) -> bool {
    match kept {
        serde_json::Value::Object(fields) => fields.values().any(has_value),
        serde_json::Value::Array(items) => items.iter().any(has_value),
        _ => true,
    }
}

/// Waits a tick, and then reads what the log has, and what its durable consumers have yet to read.
async fn look(subscription: &Subscription) -> Result<(Extent, Unread), Error> {
    sleep(TICK).await;
    let stream = subscription.log_stream();
    let extent: Extent = subscription.bus.stream_info(&stream).await?.into();
    let consumers = subscription.bus.list_consumers(&stream).await?;
    // One that no server answers for is taken to stand still.
    let mut unread = Unread::from_iter(consumers.missing.into_iter().map(|name| (name, Some(0))));
    for consumer in consumers.found.into_iter().filter(|consumer| consumer.config.durable_name.is_some()) {
        let is_behind = consumer.num_pending > 0 || consumer.num_ack_pending > 0;
        let mut next = is_behind.then_some(consumer.ack_floor.stream_sequence + 1);
        // Until it has acknowledged something, only its filters tell which event it needs first.
        if next == Some(1) && unread.len() < MAX_LOOKUPS {
            let filters = consumer.config.filter_subjects.iter().chain([&consumer.config.filter_subject]);
            let mut firsts = Vec::new();
            for filter in filters.filter(|filter| !filter.is_empty()) {
                firsts.extend(subscription.bus.first_from(&stream, 1, filter).await?.map(|it| it.sequence));
            }
            next = firsts.into_iter().min().or(next);
        }
        unread.insert(consumer.name, next);
    }
    Ok((extent, unread))
}

async fn append(
    subscription: &Subscription,
    log: &mut Appender,
    events: impl IntoIterator<Item = Outgoing>,
) -> Result<(), Error> {
    let counted = events.into_iter().inspect(|(subject, ..)| {
        EVENTS.add(1, &[subscription.label(), KeyValue::new("type", split_subject(subject).0.to_owned())]);
    });
    in_batches(log, counted).await
}

async fn in_batches(stream: &mut Appender, messages: impl Iterator<Item = Outgoing>) -> Result<(), Error> {
    let mut messages = messages.peekable();
    let mut batch = Vec::new();
    let mut bytes = 0;
    while let Some(message) = messages.next() {
        bytes += message.2.len();
        batch.push(message);
        if messages.peek().is_none() || batch.len() == MAX_BATCH || bytes >= MAX_BATCH_BYTES {
            stream.append(std::mem::take(&mut batch)).await?;
            bytes = 0;
        }
    }
    Ok(())
}
