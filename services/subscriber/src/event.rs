//! An event, to and from its message in the log: a CloudEvent in structured JSON. No I/O.

use kubebus_bus::{Delivery, Outgoing, protocol_headers, random_id};
use kubebus_protocol::{Diff, Name, Subjects, names::token};
use kubebus_telemetry::trace;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};
use strum::IntoStaticStr;

use crate::{
    logged::{Key, Version},
    source::Place,
};

pub(crate) const CONTENT_TYPE: &str = "application/cloudevents+json";
/// The header of the JSON of the [`Place`] that an event leads to.
const PLACE: &str = "Kubebus-Place";
const MAX_CHANGED_BYTES: usize = 8 << 10;
/// Room for the headers, the attributes and `changed`.
const MAX_ENVELOPE: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Type {
    Created,
    Updated,
    Deleted,
    Sync,
    Gap,
}

/// Why a log has a gap.
#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Reason {
    /// NATS was wiped or rolled back.
    Lost,
    /// Events left the log that a consumer had not read.
    Overrun,
    /// The subscription now has other objects or fields.
    Redefined,
    /// The last series of syncs may be incomplete.
    Interrupted,
}

/// What happened to one object. It has a `before`, an `after`, or both.
#[derive(Debug)]
pub(crate) struct Event {
    pub r#type: Type,
    pub key: Key,
    pub before: Option<Version>,
    pub after: Option<Version>,
    /// Whether it may stand for several changes.
    pub merged: bool,
    pub traceparent: Option<String>,
    pub place: Option<Place>,
}

impl Event {
    pub fn new(r#type: Type, key: Key, before: Option<Version>, after: Option<Version>) -> Self {
        Self { r#type, key, before, after, merged: false, traceparent: None, place: None }
    }
}

#[derive(Serialize)]
struct CloudEvent<'a, T> {
    specversion: &'a str,
    id: String,
    source: &'a str,
    r#type: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    subject: String,
    time: jiff::Timestamp,
    datacontenttype: &'a str,
    traceparent: &'a str,
    data: T,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Data<'a> {
    api_version: String,
    kind: String,
    namespace: String,
    name: String,
    uid: String,
    resource_version: String,
    merged: bool,
    changed: Vec<String>,
    omitted: Vec<String>,
    #[serde(borrow)]
    before: Option<&'a RawValue>,
    #[serde(borrow)]
    after: Option<&'a RawValue>,
}

/// The largest body that an event carries, given the largest message. An update has two bodies.
pub(crate) fn max_body(max_message: usize) -> usize {
    max_message.saturating_sub(MAX_ENVELOPE) / 2
}

/// The type's word, and the object's two tokens, in the subject of an event.
pub(crate) fn split_subject(subject: &str) -> (&str, &str) {
    subject.splitn(5, '.').last().and_then(|rest| rest.split_once('.')).unwrap_or_default()
}

/// Makes the messages of one subscription.
pub(crate) struct Encoder {
    prefix: String,
    source: String,
    kind: String,
    max_body: usize,
}

impl Encoder {
    pub fn new(subjects: &Subjects, name: &Name, kind: &str, max_body: usize) -> Self {
        let source = format!("/kubebus/{}/{name}", subjects.cluster());
        Self { prefix: subjects.log_prefix(name), source, kind: kind.into(), max_body }
    }

    pub fn event(&self, event: &Event) -> Outgoing {
        let sides = [&event.before, &event.after].map(Option::as_ref);
        // The limit may have been lowered since `before` was logged.
        let bodies = sides.map(|side| side?.body.as_deref().filter(|body| body.len() <= self.max_body));
        let lacking = ["before", "after"].into_iter().zip(sides).zip(bodies);
        let mut omitted = Vec::from_iter(
            lacking.filter_map(|((name, side), body)| side.filter(|_| body.is_none()).map(|_| name.into())),
        );
        let mut changed = changed(bodies).unwrap_or_default();
        let mut bytes = 0;
        changed.retain(|path| {
            bytes += path.len() + 3;
            bytes <= MAX_CHANGED_BYTES
        });
        omitted.extend((bytes > MAX_CHANGED_BYTES).then(|| "changed".into()));
        let [before, after] = bodies.map(|body| serde_json::from_str(body?).ok());
        let absent = Version::default();
        let latest = sides[1].or(sides[0]).unwrap_or(&absent);
        let data = Data {
            api_version: latest.api_version.clone(),
            kind: self.kind.clone(),
            namespace: event.key.0.clone(),
            name: event.key.1.clone(),
            uid: latest.uid.clone(),
            resource_version: latest.resource_version.clone(),
            merged: event.merged,
            changed,
            omitted,
            before,
            after,
        };
        let mut message = self.message(event.r#type, &event.key, event.traceparent.clone(), data);
        if let Some(place) = &event.place {
            message.1.insert(PLACE, json!(place).to_string());
        }
        message
    }

    /// A gap, which a `sync` for each of so many `objects` will follow.
    pub fn gap(&self, reason: Reason, objects: usize, consumers: &[String]) -> Outgoing {
        let consumers = &consumers[..consumers.len().min(20)];
        let data = json!({"reason": <&str>::from(reason), "objects": objects, "consumers": consumers});
        self.message(Type::Gap, &Key::default(), None, data)
    }

    fn message(
        &self,
        r#type: Type,
        (namespace, name): &Key,
        traceparent: Option<String>,
        data: impl Serialize,
    ) -> Outgoing {
        let word: &str = r#type.into();
        let traceparent = traceparent.unwrap_or_else(trace::unsampled);
        let event = CloudEvent {
            specversion: "1.0",
            // Not the sequence, which a log that was rolled back gives out twice.
            id: random_id() + &random_id(),
            source: &self.source,
            r#type: format!("io.kubebus.{word}"),
            subject: if namespace.is_empty() { name.clone() } else { format!("{namespace}/{name}") },
            time: jiff::Timestamp::now(),
            datacontenttype: "application/json",
            traceparent: &traceparent,
            data,
        };
        let mut headers = protocol_headers(Some(&traceparent));
        headers.insert("Content-Type", CONTENT_TYPE);
        let subject = format!("{}{word}.{}.{}", self.prefix, token(namespace), token(name));
        (subject, headers, serde_json::to_vec(&event).unwrap_or_default().into())
    }
}

fn changed(bodies: [Option<&str>; 2]) -> Option<Vec<String>> {
    let [Some(before), Some(after)] = bodies else { return None };
    let [before, after] = [before, after].map(|body| serde_json::from_str::<Value>(body).ok());
    Some(Diff::between(&before?, &after?).fields.into_iter().map(|field| field.path).collect())
}

/// The object that a logged change is about, the state that it left, and where that was in the feed. Gives
/// `None` for a `sync`, a `gap`, or anything else.
pub(crate) fn read_change(delivery: &Delivery) -> Option<(Key, Option<Version>, Option<Place>)> {
    #[derive(Deserialize)]
    struct Stored<'a> {
        #[serde(borrow)]
        data: Data<'a>,
    }
    let Data { api_version, namespace, name, uid, resource_version, after, .. } =
        serde_json::from_slice::<Stored>(&delivery.payload).ok()?.data;
    let version = match split_subject(&delivery.subject).0 {
        "created" | "updated" => {
            Some(Version { api_version, uid, resource_version, body: after.map(|body| body.get().into()) })
        }
        "deleted" => None,
        _ => return None,
    };
    Some((
        (namespace, name),
        version,
        delivery.header(PLACE).and_then(|text| serde_json::from_str(text).ok()),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn update(before: Value, after: Value, max_message: usize) -> (Outgoing, Value) {
        let version = |body: Value| Some(Version { body: Some(body.to_string()), ..Version::default() });
        let subjects = Subjects::new("c".parse().unwrap());
        let encoder = Encoder::new(&subjects, &"s".parse().unwrap(), "Pod", max_body(max_message));
        let message = encoder.event(&Event::new(
            Type::Updated,
            ("ns".into(), "a.b".into()),
            version(before),
            version(after),
        ));
        let event = serde_json::from_slice(&message.2).unwrap();
        (message, event)
    }

    #[test]
    fn an_update_names_its_object_and_the_fields_that_changed() {
        let ((subject, ..), event) = update(json!({"a": 1, "b": 1}), json!({"a": 2, "b": 1}), 1 << 20);
        assert_eq!(subject, "kubebus.c.events.s.updated.ns.a_b");
        assert_eq!(split_subject(&subject), ("updated", "ns.a_b"));
        assert_eq!(
            [&event["type"], &event["source"], &event["subject"]],
            ["io.kubebus.updated", "/kubebus/c/s", "ns/a.b"]
        );
        assert_eq!([&event["data"]["changed"], &event["data"]["omitted"]], [&json!(["a"]), &json!([])]);
    }

    #[test]
    fn an_event_always_fits_and_says_what_it_left_out() {
        let wide = |value| Value::from_iter((0..2000).map(|n| (format!("\"{n}"), value)));
        let ((.., body), event) = update(wide(1), wide(2), 80_000);
        assert_eq!((&event["data"]["omitted"], body.len() < 78_000), (&json!(["changed"]), true));
        let (_, event) = update(wide(1), json!({}), 40_000);
        assert_eq!([&event["data"]["omitted"], &event["data"]["before"]], [&json!(["before"]), &Value::Null]);
    }
}
