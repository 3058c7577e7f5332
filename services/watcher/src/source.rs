//! Listing and watching one feed on the API server.
//!
//! kube's `watcher` is not used: it hides the resourceVersion, which marks and restores of etcd need.

use std::time::Duration;

use http::{Request, header::ACCEPT};
use http_body_util::BodyExt;
use kubebus_bus::{Task, feed::Change};
use kubebus_kube::{Api, Failure, Resource, Status, query};
use kubebus_protocol::{Feed, Op};
use kubebus_telemetry::trace;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::mpsc;

use tracing::Span;

use crate::object::ObjectVersion;

const PAGE: &str = "500";
const LIST_TIME: Duration = Duration::from_secs(90);
const OPEN_TIME: Duration = Duration::from_secs(10);
/// A watch is renewed this often, because a dead one looks like a quiet one.
const WATCH_TIME: Duration = Duration::from_secs(30);
const WATCH_GRACE: Duration = Duration::from_secs(5);
const MAX_EVENT: usize = 64 << 20;
const QUEUE: usize = 256;

#[derive(Clone)]
pub(crate) struct Source {
    pub api: Api,
    pub feed: Feed,
    pub resource: Resource,
}

#[derive(Deserialize)]
pub(crate) struct Page {
    pub metadata: Position,
    #[serde(default)]
    pub items: Option<Vec<Box<RawValue>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Position {
    pub resource_version: String,
    #[serde(rename = "continue")]
    pub next: String,
}

pub(crate) enum Event {
    /// A change, and its span, which lasts until it is published.
    Change(Box<Change>, Span),
    /// Nothing has changed up to this resourceVersion.
    Bookmark(String),
    Failed(Failure),
}

/// An open watch. Its events end when it is due for renewal.
pub(crate) struct Watch {
    pub events: mpsc::Receiver<Event>,
    _reader: Task,
}

impl Source {
    fn request(
        &self,
        parameters: &[(&str, &str)],
        metadata_kind: Option<&str>,
    ) -> http::Result<Request<Vec<u8>>> {
        let path = self.resource.path(&self.feed.namespace, "") + &query(parameters);
        let form = metadata_kind.map(|kind| format!("application/json;as={kind};g=meta.k8s.io;v=v1,"));
        Request::get(path).header(ACCEPT, form.unwrap_or_default() + "application/json").body(Vec::new())
    }

    async fn page(&self, parameters: &[(&str, &str)], metadata_only: bool) -> Result<Page, Failure> {
        let request = self.request(parameters, metadata_only.then_some("PartialObjectMetadataList"));
        self.api.call(request, LIST_TIME).await?.json()
    }

    /// One page of a consistent listing.
    pub async fn list(&self, next: &str) -> Result<Page, Failure> {
        let Feed { labels, fields, metadata_only, .. } = &self.feed;
        self.page(
            &[("labelSelector", labels), ("fieldSelector", fields), ("limit", PAGE), ("continue", next)],
            *metadata_only,
        )
        .await
    }

    /// Whether the server is now behind `version`, as after a restore of etcd. A watch from a future
    /// version gives no error, only silence.
    pub async fn is_behind(&self, version: &str) -> Result<bool, Failure> {
        // A selector would make the server scan every object. One on the name is kept, as RBAC may grant only that.
        let name = if self.feed.is_named() { &self.feed.fields } else { "" };
        let parameters = [("fieldSelector", name), ("limit", "1")];
        let page = tokio::time::timeout(OPEN_TIME, self.page(&parameters, true))
            .await
            .unwrap_or(Err(Failure::Timeout))?;
        Ok(
            matches!((page.metadata.resource_version.parse::<u64>(), version.parse()), (Ok(now), Ok(ours)) if now < ours),
        )
    }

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
        let mut line = Vec::new();
        while let Some(frame) = body.frame().await {
            let Ok(data) = frame.map_err(Failure::garbled)?.into_data() else { continue };
            for piece in data.split_inclusive(|byte| *byte == b'\n') {
                line.extend_from_slice(piece);
                if line.len() > MAX_EVENT {
                    return Err(Failure::garbled("a watch event is over 64 MiB"));
                }
                if piece.ends_with(b"\n") {
                    _ = events.send(self.event(id.as_str(), &std::mem::take(&mut line))?).await;
                }
            }
        }
        Ok(())
    }

    fn event(&self, feed_id: &str, line: &[u8]) -> Result<Event, Failure> {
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
        let version = ObjectVersion::of(object)?;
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
            kubebus.namespace = version.namespace,
            kubebus.name = version.name,
        );
        if self.feed.kind == "Lease" {
            trace::sample_as_heartbeat(&span);
        }
        let mut change = version.change(op, object, &self.resource.api_version, &self.feed.kind);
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
        Ok(Event::Change(Box::new(change), span))
    }
}
