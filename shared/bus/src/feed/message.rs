//! A feed's messages, to and from subjects and headers.

use std::collections::HashSet;

use async_nats::{HeaderMap, HeaderValue};
use bytes::Bytes;
use kubebus_protocol::{
    Mark, Op, codec,
    header::{API_VERSION, NAME, OP, PROTOCOL, RESOURCE_VERSION, TRACEPARENT, UID},
    names::{escape, token, unescape},
};

use crate::{Delivery, connection::protocol_headers, hash};

/// What happened to one object.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    /// Anything but [`Op::Mark`].
    pub op: Op,
    /// Empty for a cluster-scoped object.
    pub namespace: String,
    /// The object's name.
    pub name: String,
    /// The object's uid. A new one under the same name means deleted and created.
    pub uid: String,
    /// The object's resourceVersion.
    pub resource_version: String,
    /// The apiVersion at which it was read.
    pub api_version: String,
    /// The trace that began with the watch event.
    pub traceparent: Option<String>,
    /// The object in MessagePack, if it is carried.
    pub body: Bytes,
}

impl Change {
    pub(super) fn headers(&self) -> HeaderMap {
        let mut headers = protocol_headers(self.traceparent.as_deref());
        headers.insert(OP, self.op.as_str());
        headers.insert(UID, HeaderValue::from_lossy(&self.uid));
        headers.insert(RESOURCE_VERSION, HeaderValue::from_lossy(&self.resource_version));
        headers.insert(API_VERSION, HeaderValue::from_lossy(&self.api_version));
        if token(&self.name).starts_with("==") {
            headers.insert(NAME, escape(&self.name));
        }
        headers
    }
}

/// The objects that a feed's changes leave, so that marks can count them. It keeps only a hash of each name.
#[derive(Default)]
pub struct Census(HashSet<u64>);

impl Census {
    /// Takes in a change.
    pub fn note(&mut self, change: &Change) {
        let object = hash((&change.namespace, &change.name));
        _ = if change.op == Op::Delete { self.0.remove(&object) } else { self.0.insert(object) };
    }

    /// Whether the object of this change is among them.
    pub fn has(&self, change: &Change) -> bool {
        self.0.contains(&hash((&change.namespace, &change.name)))
    }

    /// How many objects there are.
    pub fn count(&self) -> u64 {
        self.0.len() as u64
    }
}

/// A message read from a feed's stream.
#[derive(Clone, Debug, PartialEq)]
pub enum Incoming {
    /// A change of an object.
    Change(Change),
    /// A mark.
    Mark(Box<Mark>),
    /// The watcher's removal of a foreign or a revived message.
    Erased,
    /// Not a message that this release understands, and why.
    Foreign(String),
}

impl Incoming {
    /// Reads a delivery from the feed whose subjects begin with `prefix`.
    pub fn read(prefix: &str, delivery: &Delivery) -> Self {
        if let Err(error) = codec::check_version(delivery.header(PROTOCOL)) {
            return Self::Foreign(error.to_string());
        }
        let rest = delivery.subject.strip_prefix(prefix).unwrap_or_default();
        let read = match delivery.header(OP).and_then(Op::parse) {
            Some(Op::Mark) if rest == "mark" => codec::decode(&delivery.payload).ok().map(Self::Mark),
            Some(Op::Mark) | None => None,
            Some(Op::Delete) => Some(change(Op::Delete, rest, delivery).map_or(Self::Erased, Self::Change)),
            Some(op) => change(op, rest, delivery).map(Self::Change),
        };
        read.unwrap_or_else(|| {
            Self::Foreign(format!("the message on {} is not the watcher's", delivery.subject))
        })
    }
}

fn change(op: Op, rest: &str, delivery: &Delivery) -> Option<Change> {
    let (namespace, name) = rest.split_once('.')?;
    let text = |name| delivery.header(name).map(String::from);
    Some(Change {
        op,
        namespace: unescape(namespace)?,
        name: unescape(name)
            .or_else(|| unescape(delivery.header(NAME)?).filter(|full| token(full) == name))?,
        uid: text(UID)?,
        resource_version: text(RESOURCE_VERSION)?,
        api_version: text(API_VERSION)?,
        traceparent: text(TRACEPARENT),
        body: delivery.payload.clone(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(subject: &str, headers: Option<HeaderMap>) -> Incoming {
        Incoming::read(
            "f.",
            &Delivery {
                subject: subject.into(),
                headers,
                payload: Bytes::new(),
                sequence: 1,
                time: Default::default(),
            },
        )
    }

    fn put(name: &str) -> Change {
        Change {
            op: Op::Put,
            namespace: String::new(),
            name: name.into(),
            uid: "u".into(),
            resource_version: "7".into(),
            api_version: "v1".into(),
            traceparent: None,
            body: Bytes::new(),
        }
    }

    #[test]
    fn any_name_comes_back_as_it_was_published() {
        for name in ["a", "a.b", "system:x *", &"long:".repeat(1000)] {
            let change = put(name);
            assert_eq!(
                read(&format!("f.=.{}", token(name)), Some(change.headers())),
                Incoming::Change(change)
            );
        }
    }

    #[test]
    fn a_message_that_the_watcher_did_not_write_is_foreign() {
        assert!(matches!(read("f.=.a", None), Incoming::Foreign(_)));
        assert!(matches!(read("f.=.a", Some(protocol_headers(None))), Incoming::Foreign(_)));
        assert!(matches!(read("f.=.a.b", Some(put("a").headers())), Incoming::Foreign(_)));
        assert!(matches!(read("f.mark", Some(put("a").headers())), Incoming::Foreign(_)));
    }
}
