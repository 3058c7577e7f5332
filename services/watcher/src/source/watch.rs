//! Watching, with a bound on the events that wait to be published.

use std::{sync::Arc, time::Duration};

use http_body_util::BodyExt;
use kubebus_bus::{Task, feed::Change};
use kubebus_kube::{Failure, Status};
use kubebus_protocol::Op;
use kubebus_telemetry::trace;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tracing::Span;

use super::{OPEN_TIME, Source};
use crate::object::{ObjectVersion, change};

/// A watch is renewed this often, because a dead one looks like a quiet one.
const WATCH_TIME: Duration = Duration::from_secs(30);
const WATCH_GRACE: Duration = Duration::from_secs(5);
const MAX_EVENT: usize = 64 << 20;
const QUEUE: usize = 256;
const QUEUE_BYTES: usize = 8 << 20;

pub(crate) enum Event {
    Change(Box<Change>, InTransit),
    /// Nothing has changed up to this resourceVersion.
    Bookmark(String),
    Failed(Failure),
}

/// What a change keeps until it is published: its span, and its bytes of the queue.
pub(crate) struct InTransit {
    _span: Span,
    _bytes: OwnedSemaphorePermit,
}

/// An open watch. Its events end when it is due for renewal.
pub(crate) struct Watch {
    pub events: mpsc::Receiver<Event>,
    _reader: Task,
}

impl Source {
    pub async fn watch(&self, version: &str) -> Result<Watch, Failure> {
        let seconds = WATCH_TIME.as_secs().to_string();
        let parameters = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("labelSelector", &self.feed.labels),
            ("fieldSelector", &self.feed.fields),
            ("resourceVersion", version),
            ("timeoutSeconds", &seconds),
        ];
        let request = self.request(&parameters, self.feed.metadata_only.then_some("PartialObjectMetadata"));
        let body = self.api.open(request, OPEN_TIME).await?.into_body();
        let source = self.clone();
        let (sender, events) = mpsc::channel(QUEUE);
        let reader = Task::spawn("watch", async move {
            let read = tokio::time::timeout(WATCH_TIME + WATCH_GRACE, source.read(body, &sender)).await;
            if let Err(failure) = read.unwrap_or(Err(Failure::Timeout)) {
                _ = sender.send(Event::Failed(failure)).await;
            }
        });
        Ok(Watch { events, _reader: reader })
    }

    async fn read(&self, mut body: kube::client::Body, events: &mpsc::Sender<Event>) -> Result<(), Failure> {
        let id = self.feed.id();
        let room = Arc::new(Semaphore::new(QUEUE_BYTES));
        let mut line = Vec::new();
        while let Some(frame) = body.frame().await {
            let Ok(data) = frame.map_err(Failure::garbled)?.into_data() else { continue };
            for piece in data.split_inclusive(|byte| *byte == b'\n') {
                line.extend_from_slice(piece);
                if line.len() > MAX_EVENT {
                    return Err(Failure::garbled("a watch event is over 64 MiB"));
                }
                if piece.ends_with(b"\n") {
                    let bytes = room.clone().acquire_many_owned(line.len().min(QUEUE_BYTES) as u32).await;
                    let bytes = bytes.map_err(Failure::garbled)?;
                    _ = events.send(self.event(id.as_str(), &std::mem::take(&mut line), bytes)?).await;
                }
            }
        }
        // The answer of a proxy, which would otherwise pass for a watch that ended.
        if line.is_empty() { Ok(()) } else { Err(Failure::garbled("it is not a watch")) }
    }

    fn event(&self, feed_id: &str, line: &[u8], bytes: OwnedSemaphorePermit) -> Result<Event, Failure> {
        #[derive(Deserialize)]
        struct Line<'a> {
            r#type: &'a str,
            object: &'a RawValue,
        }
        let Line { r#type, object } = serde_json::from_slice(line).map_err(Failure::garbled)?;
        let op = match r#type {
            "ADDED" | "MODIFIED" => Op::Put,
            "DELETED" => Op::Delete,
            "BOOKMARK" => return Ok(Event::Bookmark(ObjectVersion::of(object)?.resource_version)),
            _ => {
                return Err(Failure::Refused(
                    serde_json::from_str::<Box<Status>>(object.get()).map_err(Failure::garbled)?,
                ));
            }
        };
        let mut change = change(op, object, &self.resource.api_version, &self.feed)?;
        let span = tracing::info_span!(
            parent: None,
            "watch event",
            otel.name = format!("publish {feed_id}"),
            otel.kind = "producer",
            messaging.system = "nats",
            messaging.destination.name = feed_id,
            messaging.operation.name = "publish",
            messaging.operation.type = "send",
            kubebus.op = op.as_str(),
            kubebus.kind = self.feed.kind,
            kubebus.namespace = change.namespace,
            kubebus.name = change.name,
        );
        if self.feed.kind == "Lease" {
            trace::sample_as_heartbeat(&span);
        }
        change.traceparent = trace::parent_of(&span);
        span.in_scope(|| {
            tracing::debug!(
                kind = self.feed.kind,
                namespace = change.namespace,
                name = change.name,
                "saw a {}",
                op.as_str()
            )
        });
        Ok(Event::Change(Box::new(change), InTransit { _span: span, _bytes: bytes }))
    }
}
