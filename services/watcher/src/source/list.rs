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
use tokio_util::task::AbortOnDropHandle;

use super::{OPEN_TIME, Source};
use crate::object;

const MAX_OBJECTS: usize = 500;
const MAX_BYTES: usize = 16 << 20;
/// How far into a list its items are looked for.
const MAX_HEAD: usize = 4096;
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

/// A guess at a list's continue token, without reading its items. Built-in kinds have it before them.
fn peek_at_token(list: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct Head {
        metadata: Position,
    }
    const ITEMS: &[u8] = br#","items":"#;
    let end = list.windows(ITEMS.len()).take(MAX_HEAD).position(|text| text == ITEMS)?;
    let Head { metadata } = serde_json::from_slice(&[&list[..end], b"}"].concat()).ok()?;
    Some(metadata.next).filter(|token| !token.is_empty())
}

/// The answer to a list call, or `None` if it was too long.
type Fetched = Result<Option<Answer>, Failure>;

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
    /// The call for the next page, if it has been made already.
    ahead: Option<AbortOnDropHandle<Fetched>>,
}

/// How many objects to ask for, after a page of `bytes` that had `objects`. It aims at half of the most.
fn limit_after(bytes: usize, objects: usize) -> usize {
    (MAX_BYTES / 2 * objects.max(1) / bytes.max(1)).clamp(1, MAX_OBJECTS)
}

impl<'a> Pager<'a> {
    pub fn new(source: &'a Source) -> Self {
        Self { source, next: String::new(), limit: MAX_OBJECTS, ahead: None }
    }

    /// The next page. After a failure, it is the same page again.
    pub async fn next(&mut self) -> Result<Page, Failure> {
        let answer = self.fetch().await?;
        let bytes = answer.body.len();
        // The API server can encode the next page while this one is converted. Large objects are not worth the memory.
        let is_small = self.limit == MAX_OBJECTS && bytes <= MAX_BYTES / 2;
        let ahead = peek_at_token(&answer.body).filter(|_| is_small).map(|token| {
            let (source, guess) = (self.source.clone(), token.clone());
            let call = tokio::spawn(async move { source.page(&token, MAX_OBJECTS).await });
            (guess, AbortOnDropHandle::new(call))
        });
        let source = self.source.clone();
        // On another thread, since this one renews the watcher's membership.
        let converted = tokio::task::spawn_blocking(move || source.convert(&answer)).await;
        let (objects, Position { resource_version, next }) = converted.map_err(Failure::garbled)??;
        self.limit = limit_after(bytes, objects.len());
        self.ahead = ahead.filter(|(guess, _)| *guess == next).map(|(_, call)| call);
        self.next = next;
        Ok(Page { objects, resource_version, is_last: self.next.is_empty() })
    }

    async fn fetch(&mut self) -> Result<Answer, Failure> {
        loop {
            let fetched = match self.ahead.take() {
                Some(call) => call.await.map_err(Failure::garbled)?,
                None => self.source.page(&self.next, self.limit).await,
            };
            match fetched? {
                Some(answer) => return Ok(answer),
                None => self.limit = self.limit.div_ceil(8),
            }
        }
    }
}

impl Source {
    async fn page(&self, token: &str, limit: usize) -> Fetched {
        let Self { api, feed, .. } = self;
        let parameters = [
            ("labelSelector", &*feed.labels),
            ("fieldSelector", &feed.fields),
            ("limit", &limit.to_string()),
            ("continue", token),
        ];
        let request = self.request(&parameters, feed.metadata_only.then_some("PartialObjectMetadataList"));
        // An aggregated server may ignore the limit, so the last resort is the bound on any answer.
        if limit == 1 {
            return api.call(request, LIST_TIME).await.map(Some);
        }
        api.call_up_to(MAX_BYTES, request, LIST_TIME).await
    }

    fn convert(&self, answer: &Answer) -> Result<(Vec<Change>, Position), Failure> {
        let List { metadata, items, .. } = List::read(answer)?;
        let change = |item| object::change(Op::Put, item, &self.resource.api_version, &self.feed);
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
    fn the_token_is_seen_early_only_if_it_comes_before_the_items() {
        let lists = [
            r#"{"kind":"PodList","metadata":{"continue":"t"},"items":[{"#,
            r#"{"kind":"PodList","metadata":{},"items":[]}"#,
            r#"{"apiVersion":"g/v1","items":[{"metadata":{"continue":"x"},"items":[]}],"metadata":{"continue":"t"}}"#,
            "<html>",
        ];
        assert_eq!(lists.map(|list| peek_at_token(list.as_bytes())), [Some("t".into()), None, None, None]);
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
