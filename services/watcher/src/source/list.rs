//! Listing, in pages that are bounded in bytes.
//!
//! The API server limits a page only by its number of objects. So a page that turns out too long is dropped and
//! asked for again with fewer, and each page's size sets the number for the next.

use std::time::Duration;

use kubebus_bus::feed::Change;
use kubebus_kube::{Answer, Failure};
use kubebus_protocol::Op;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{OPEN_TIME, Source};
use crate::object::ObjectVersion;

const MAX_OBJECTS: usize = 500;
const MAX_BYTES: usize = 16 << 20;
const LIST_TIME: Duration = Duration::from_secs(90);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct List<'a> {
    kind: String,
    metadata: Position,
    /// It may be null, but not missing.
    #[serde(borrow, deserialize_with = "Option::deserialize")]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Position {
    resource_version: String,
    #[serde(rename = "continue")]
    next: String,
}

impl<'a> List<'a> {
    /// Refuses JSON that is not a list, which would otherwise read as one with no objects.
    fn read(answer: &'a Answer) -> Result<Self, Failure> {
        let list: Self = serde_json::from_slice(&answer.body).map_err(Failure::garbled)?;
        if list.kind.is_empty() || list.kind == "Status" {
            Err(Failure::garbled("it is not a list"))
        } else {
            Ok(list)
        }
    }
}

pub(crate) struct Page {
    pub objects: Vec<Change>,
    pub resource_version: String,
    pub is_last: bool,
}

/// One consistent listing.
pub(crate) struct Pager<'a> {
    source: &'a Source,
    /// The continue token of the next page.
    next: String,
    limit: usize,
}

/// How many objects to ask for, after a page of `bytes` that had `objects`. It aims at half of the most.
fn limit_after(bytes: usize, objects: usize) -> usize {
    (MAX_BYTES / 2 * objects.max(1) / bytes.max(1)).clamp(1, MAX_OBJECTS)
}

impl<'a> Pager<'a> {
    pub fn new(source: &'a Source) -> Self {
        Self { source, next: String::new(), limit: MAX_OBJECTS }
    }

    /// The next page. After a failure, it is the same page again.
    pub async fn next(&mut self) -> Result<Page, Failure> {
        let answer = self.fetch().await?;
        let bytes = answer.body.len();
        let source = self.source.clone();
        // On another thread, since this one renews the watcher's membership.
        let converted = tokio::task::spawn_blocking(move || source.convert(&answer)).await;
        let (objects, Position { resource_version, next }) = converted.map_err(Failure::garbled)??;
        self.limit = limit_after(bytes, objects.len());
        self.next = next;
        Ok(Page { objects, resource_version, is_last: self.next.is_empty() })
    }

    async fn fetch(&mut self) -> Result<Answer, Failure> {
        let Source { api, feed, .. } = self.source;
        loop {
            let limit = self.limit.to_string();
            let parameters = [
                ("labelSelector", &*feed.labels),
                ("fieldSelector", &feed.fields),
                ("limit", &limit),
                ("continue", &self.next),
            ];
            let request =
                self.source.request(&parameters, feed.metadata_only.then_some("PartialObjectMetadataList"));
            // An aggregated server may ignore the limit, so the last resort is the bound on any answer.
            if self.limit == 1 {
                return api.call(request, LIST_TIME).await;
            }
            match api.call_up_to(MAX_BYTES, request, LIST_TIME).await? {
                Some(answer) => return Ok(answer),
                None => self.limit = self.limit.div_ceil(8),
            }
        }
    }
}

impl Source {
    fn convert(&self, answer: &Answer) -> Result<(Vec<Change>, Position), Failure> {
        let List { metadata, items, .. } = List::read(answer)?;
        let change = |object| {
            Ok(ObjectVersion::of(object)?.change(Op::Put, object, &self.resource.api_version, &self.feed))
        };
        Ok((items.into_iter().flatten().map(change).collect::<Result<_, Failure>>()?, metadata))
    }

    /// Whether the server is now behind `version`, as after a restore of etcd. A watch from a future
    /// version gives no error, only silence.
    pub async fn is_behind(&self, version: &str) -> Result<bool, Failure> {
        // A selector would make the server scan every object. One on the name is kept, as RBAC may grant only that.
        let name = if self.feed.is_named() { &self.feed.fields } else { "" };
        let request =
            self.request(&[("fieldSelector", name), ("limit", "1")], Some("PartialObjectMetadataList"));
        let answer = self.api.call(request, OPEN_TIME).await?;
        let now = List::read(&answer)?.metadata.resource_version.parse::<u64>();
        Ok(matches!((now, version.parse()), (Ok(now), Ok(ours)) if now < ours))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_has_as_many_objects_as_make_8_mib() {
        let limit = |object_bytes: usize| limit_after(10 * object_bytes, 10);
        assert_eq!([4 << 10, 64 << 10, 1 << 20, 100 << 20].map(limit), [500, 128, 8, 1]);
        assert_eq!(limit_after(100, 0), 500);
    }

    #[test]
    fn only_a_list_is_read_as_one() {
        let is_list =
            |body: &'static str| List::read(&Answer { body: body.into(), warnings: Vec::new() }).is_ok();
        assert!(is_list(r#"{"kind": "PodList", "metadata": {}, "items": null}"#));
        assert!(!is_list(r#"{"kind": "Status", "metadata": {}, "items": []}"#));
        assert!(!is_list(r#"{"kind": "Pod", "metadata": {}}"#));
        assert!(!is_list(r#"{"metadata": {}, "items": []}"#));
    }
}
