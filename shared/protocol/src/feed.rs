//! Feeds: what a worker asks the watcher for, and the messages in a feed's stream.

use std::{collections::BTreeMap, fmt, time::Duration};

use derive_more::Display;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

pub use crate::target::{Invalid, kind_name, split_api_version};
use crate::{
    names::sha256_hex,
    selector::Selector,
    target::{Target, validate_kind},
};

/// How often the watcher publishes a mark, and a consumer repeats its interest.
pub const MARK_INTERVAL: Duration = Duration::from_secs(2);
/// Begins the detail of a feed that the watcher cannot publish for lack of room.
#[doc(hidden)]
pub const DOES_NOT_FIT: &str = "it does not fit in NATS's store";
/// In the detail of a feed whose kind may be misspelt, this comes before the suggestion.
#[doc(hidden)]
pub const DID_YOU_MEAN: &str = "did you mean";
/// How long a feed may go without a mark before it is stalled.
pub const STALL_AFTER: Duration = Duration::from_secs(15);

/// A kind, optionally narrowed by namespace and selectors. Equal feeds share one watch.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Feed {
    /// The API group; empty for the core group.
    pub group: String,
    /// The API version; empty for whichever the cluster prefers.
    pub version: String,
    /// The kind, as in a manifest.
    pub kind: String,
    /// The one namespace to watch; empty for all.
    pub namespace: String,
    /// A label selector.
    pub labels: String,
    /// A field selector.
    pub fields: String,
    /// Whether objects carry their metadata and nothing else.
    pub metadata_only: bool,
}

impl Feed {
    /// Every object of a kind, at the version in `api_version` (`v1`, `apps/v1`).
    pub fn new(api_version: &str, kind: &str) -> Self {
        let (group, version) = split_api_version(api_version);
        Self { version: version.into(), ..Self::preferred(group, kind) }
    }

    /// Every object of a kind, at whichever version the cluster prefers now.
    pub fn preferred(group: &str, kind: &str) -> Self {
        let version = if group.is_empty() { "v1" } else { "" };
        Self { group: group.into(), version: version.into(), kind: kind.into(), ..Self::default() }
    }

    /// Narrows the feed to one namespace.
    pub fn namespace(self, namespace: &str) -> Self {
        Self { namespace: namespace.into(), ..self }
    }

    /// Narrows the feed by a label selector.
    pub fn labels(self, selector: impl fmt::Display) -> Self {
        Self { labels: selector.to_string(), ..self }
    }

    /// Narrows the feed by a field selector.
    pub fn fields(self, selector: &str) -> Self {
        Self { fields: selector.into(), ..self }
    }

    /// Narrows the feed to the objects of one name. This replaces any field selector.
    pub fn named(self, name: &str) -> Self {
        self.fields(&name_selector(name))
    }

    /// Leaves out everything but `apiVersion`, `kind` and `metadata`.
    pub fn metadata_only(self) -> Self {
        Self { metadata_only: true, ..self }
    }

    /// The kind with its group, such as `Deployment.apps`.
    pub fn kind_name(&self) -> String {
        kind_name(&self.group, &self.kind)
    }

    /// Whether the field selector asks for a name and nothing else.
    pub fn is_named(&self) -> bool {
        self.fields.starts_with("metadata.name=") && !self.fields.contains(',')
    }

    /// Whether kind, namespace and name allow an object to be in the feed. Its labels and other
    /// fields may still keep it out.
    pub fn may_hold(&self, target: &Target) -> bool {
        self.kind == target.kind
            && self.group == target.group()
            && (self.namespace.is_empty() || self.namespace == target.namespace)
            && (!self.is_named() || self.fields == name_selector(&target.name))
    }

    /// Checks what can be checked without a cluster.
    pub fn validate(&self) -> Result<(), Invalid> {
        validate_kind(&self.group, &self.version, &self.kind, &self.namespace)?;
        for selector in [&self.labels, &self.fields] {
            Invalid::unless(selector.len() <= 4096, "selector", selector, "longer than 4,096 bytes")?;
        }
        match self.labels.parse::<Selector>() {
            Ok(_) => Ok(()),
            Err(error) => Invalid::unless(false, "label selector", &self.labels, &error.to_string()),
        }
    }

    /// The feed's name on the bus: `Pod`, `Deployment_apps=v1`, and for a narrowed feed `=` and 12 hex
    /// digits more. Label selectors that differ only in spacing or order give the same id.
    pub fn id(&self) -> FeedId {
        let mut id = self.kind_name().replace('.', "_");
        if !self.version.is_empty() && (self.group.as_str(), self.version.as_str()) != ("", "v1") {
            id = format!("{id}={}", self.version);
        }
        let labels = self.labels.parse::<Selector>().map_or(self.labels.clone(), |parsed| parsed.to_string());
        let content = if self.metadata_only { "metadata" } else { "" };
        let narrowing = [&self.namespace, &labels, &self.fields, content];
        if narrowing.iter().any(|part| !part.is_empty()) {
            id = format!("{id}={:.12}", sha256_hex(narrowing.join("\n").as_bytes()));
        }
        // A stream's name is a directory's, so it is limited to 255 bytes.
        if id.len() > 160 {
            id = format!("{id:.120}=={:.32}", sha256_hex(id.as_bytes()));
        }
        FeedId(id)
    }
}

fn name_selector(name: &str) -> String {
    format!("metadata.name={}", name.replace('\\', "\\\\").replace(',', "\\,").replace('=', "\\="))
}

impl fmt::Display for Feed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.kind_name())?;
        for (word, part) in [("in", &self.namespace), ("with", &self.labels), ("with", &self.fields)] {
            if !part.is_empty() {
                write!(f, " {word} {part}")?;
            }
        }
        Ok(())
    }
}

/// A feed's name in subjects, stream names and claims.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, Serialize)]
pub struct FeedId(String);

impl FeedId {
    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// A consumer's interest in a feed, repeated every [`MARK_INTERVAL`] to every watcher.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Want {
    /// The feed.
    pub feed: Feed,
    /// Asks for a mark at once, because the consumer has just subscribed.
    #[serde(default)]
    pub mark: bool,
    /// Asks the watcher to keep the feed's history too: its recent changes, none of them merged.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub history: bool,
    /// Says that the stream gave the consumer other objects than the marks count. The watcher then looks for
    /// deleted objects that a crash of NATS has revived.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub miscounted: bool,
}

impl Want {
    /// Interest in `feed`.
    pub fn new(feed: Feed, mark: bool) -> Self {
        Self { feed, mark, history: false, miscounted: false }
    }

    /// Interest in `feed` and in its history.
    pub fn with_history(feed: Feed) -> Self {
        Self { history: true, ..Self::new(feed, false) }
    }
}

/// What a message in a feed's stream is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Op {
    /// The object's current state.
    Put,
    /// The object left the feed. The body is its last state, or for a large object its [`Outline`].
    Delete,
    /// The object exists, but is too large or too deep to carry. The body is its [`Outline`], if that fits.
    Withheld,
    /// A [`Mark`].
    Mark,
}

impl Op {
    /// The value of the operation header.
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// Reads the operation header.
    pub fn parse(text: &str) -> Option<Self> {
        [Self::Put, Self::Delete, Self::Withheld, Self::Mark].into_iter().find(|op| op.as_str() == text)
    }
}

/// What places an object among others: enough for a consumer to tell whose keys must wait when the
/// object itself cannot be carried or decoded. It decodes from the whole object.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Outline {
    api_version: String,
    kind: String,
    metadata: OutlineMetadata,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct OutlineMetadata {
    name: String,
    namespace: String,
    uid: String,
    labels: BTreeMap<String, String>,
    owner_references: Vec<serde_json::Value>,
}

impl Outline {
    /// The encoded outline of an encoded object.
    pub fn of(body: &[u8]) -> Option<Vec<u8>> {
        crate::codec::encode(&crate::codec::decode::<Self>(body).ok()?).ok()
    }
}

/// What the watcher knows about a feed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum FeedState {
    /// The stream holds every object, and the watch is open.
    Live,
    /// The cluster has no such kind, so there are no objects.
    NotServed,
    /// The API server or the allow list refuses the feed.
    Forbidden,
    /// The stream may be incomplete. A state from a later release reads as this one.
    #[default]
    #[serde(other)]
    Syncing,
}

impl FeedState {
    /// Whether the stream holds everything that exists.
    pub fn is_complete(self) -> bool {
        matches!(self, Self::Live | Self::NotServed)
    }

    /// The state as it is spelled on the wire.
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// The watcher's statement about a feed, ordered with its data.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Mark {
    /// The feed's state.
    pub state: FeedState,
    /// An id that is new at each listing.
    pub listing: String,
    /// The stream reflects every change up to this resourceVersion. Empty unless the feed is live.
    pub resource_version: String,
    /// How many objects the stream holds at this mark, tombstones not counted.
    pub objects: u64,
    /// How many changes the watcher has published since it took the feed, those of listings included.
    pub changes: u64,
    /// The version being served, as an apiVersion. Empty unless the feed is live.
    pub api_version: String,
    /// Why the feed is not live.
    pub detail: String,
    /// The feed that the stream holds.
    pub feed: Feed,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec;

    #[test]
    fn ids_are_pinned() {
        assert_eq!(Feed::new("v1", "Pod").id().as_str(), "Pod");
        assert_eq!(Feed::preferred("", "Pod").id().as_str(), "Pod");
        assert_eq!(Feed::preferred("cluster.x-k8s.io", "Machine").id().as_str(), "Machine_cluster_x-k8s_io");
        assert_eq!(Feed::new("apps/v1", "Deployment").id().as_str(), "Deployment_apps=v1");
        assert_eq!(Feed::new("v1", "Pod").namespace("a").labels("x=1").id().as_str(), "Pod=9fa1cce5e6d4");
    }

    #[test]
    fn equal_selectors_share_an_id_and_different_ones_do_not() {
        let pods = || Feed::new("v1", "Pod");
        assert_eq!(pods().labels("a=1, b==2").id(), pods().labels("b=2,a=1").id());
        assert_ne!(pods().labels("a=1").id(), pods().fields("a=1").id());
        assert_ne!(pods().id(), pods().metadata_only().id());
    }

    #[test]
    fn the_longest_group_still_fits_a_stream_name() {
        let feed = Feed::preferred(&vec!["a".repeat(60); 4].join("."), "Thing");
        feed.validate().unwrap();
        assert!(feed.id().as_str().len() <= 160);
    }

    #[test]
    fn parts_that_would_escape_a_subject_or_a_url_are_refused() {
        for feed in [
            Feed::new("v1", "Pod.>"),
            Feed::new("v1", ""),
            Feed::new("../v1", "Pod"),
            Feed::new("apps/v1/x", "Pod"),
            Feed::new("v1", "Pod").namespace("a/b"),
            Feed::new("v1", "Pod").labels("a in ("),
        ] {
            assert!(feed.validate().is_err(), "{feed:?}");
        }
    }

    #[test]
    fn a_named_feed_holds_only_that_object() {
        let feed = Feed::new("v1", "ConfigMap").namespace("a").named("x");
        assert!(feed.may_hold(&Target::new("v1", "ConfigMap", "a", "x")));
        assert!(!feed.may_hold(&Target::new("v1", "ConfigMap", "a", "y")));
        assert!(!feed.may_hold(&Target::new("v1", "ConfigMap", "b", "x")));
    }

    #[test]
    fn a_state_from_a_later_release_is_not_complete() {
        let bytes = codec::encode(&serde_json::json!({"state": "new", "extra": 1})).unwrap();
        assert_eq!(codec::decode::<Mark>(&bytes).unwrap().state, FeedState::Syncing);
    }
}
