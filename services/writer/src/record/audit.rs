//! The audit stream. Recording never delays a write: when the queue is full a record is dropped, and counted.

use std::{sync::Arc, time::Duration};

use async_nats::jetstream::stream::Config;
use bytes::Bytes;
use futures::StreamExt;
use kubebus_bus::{Backoff, Bus, Error, Task};
use kubebus_protocol::{Target, audit::Record, codec};
use kubebus_telemetry::metrics;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

const QUEUE: usize = 4096;
const QUEUE_BYTES: usize = 64 << 20;
const IN_FLIGHT: usize = 32;
const ATTEMPTS: usize = 10;
const MAX_BYTES: i64 = 256 << 20;
/// Keeps one object that is written without end from pushing out the records of all others.
const MAX_PER_OBJECT: i64 = 200;

metrics::declare! { DROPPED = counter("kubebus.audit.dropped", "Audit records that were lost"); }

pub(crate) struct Audit {
    queue: mpsc::Sender<Queued>,
    room: Arc<Semaphore>,
}

struct Queued {
    target: Target,
    body: Bytes,
    _room: OwnedSemaphorePermit,
}

impl Audit {
    pub fn record(&self, record: Record) {
        let queue = || {
            let body = codec::encode(&record).ok()?;
            let _room = self.room.clone().try_acquire_many_owned(body.len().try_into().ok()?).ok()?;
            self.queue.try_send(Queued { target: record.target, body: body.into(), _room }).ok()
        };
        if queue().is_none() {
            DROPPED.add(1, &[]);
        }
    }
}

/// Starts recording. The task ends once the [`Audit`] is dropped and its queue is empty.
pub(crate) fn start(bus: Bus, age: Duration) -> (Audit, Task) {
    DROPPED.add(0, &[]);
    let (sender, mut queue) = mpsc::channel(QUEUE);
    let task = Task::spawn("audit", async move {
        // If this fails, storing the first record creates the stream.
        if let Err(error) = create(&bus, age).await {
            tracing::warn!("cannot make the audit stream, which needs {} MiB: {error}", MAX_BYTES >> 20);
        }
        let records = futures::stream::poll_fn(|context| queue.poll_recv(context));
        records.for_each_concurrent(IN_FLIGHT, |record| store(&bus, age, record)).await;
    });
    (Audit { queue: sender, room: Arc::new(Semaphore::new(QUEUE_BYTES)) }, task)
}

async fn create(bus: &Bus, age: Duration) -> Result<(), Error> {
    let config = Config {
        max_age: age,
        max_bytes: MAX_BYTES,
        max_messages_per_subject: MAX_PER_OBJECT,
        ..bus.stream_config(&bus.subjects().audit_stream(), &bus.subjects().scoped("audit.>"))
    };
    bus.create_stream(&config).await
}

async fn store(bus: &Bus, age: Duration, record: Queued) {
    let subject = bus.subjects().audit(&record.target);
    let mut backoff = Backoff::up_to(Duration::from_secs(4));
    for _ in 0..ATTEMPTS {
        match bus.append(subject.clone(), record.body.clone()).await {
            Ok(_) => return,
            Err(Error::NoStream) if create(bus, age).await.is_ok() => {}
            Err(Error::TooLarge(_)) => break,
            Err(_) => backoff.wait().await,
        }
    }
    DROPPED.add(1, &[]);
}
