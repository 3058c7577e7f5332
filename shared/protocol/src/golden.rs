//! Holds this release to the messages in `golden/v1.jsonl`, which another MessagePack library encoded.
//! Lines are added there, and never changed.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{
    audit::Record,
    codec,
    feed::{FeedState, Mark, Op, Want},
    grant::Grant,
    guard::{Hold, Order},
    header,
    inspect::{Checkup, Finding, Kind, Lookup},
    intent::{EventBody, PatchType, Request, Verb},
    member::{ClaimEntry, MemberEntry, MemberState},
    pool::LeaseEntry,
    recording::{Interest, Piece},
    reply::{Code, Reply},
};

#[derive(Deserialize)]
struct Golden {
    r#type: String,
    value: Value,
    hex: String,
}

fn goldens() -> impl Iterator<Item = Golden> {
    include_str!("../golden/v1.jsonl").lines().map(|line| serde_json::from_str(line).unwrap())
}

impl Golden {
    fn bytes(&self) -> Vec<u8> {
        let byte = |at| u8::from_str_radix(&self.hex[at..at + 2], 16).unwrap();
        (0..self.hex.len()).step_by(2).map(byte).collect()
    }

    /// What this release writes after reading `bytes` as the message's type.
    fn rewritten(&self, bytes: &[u8]) -> Value {
        fn through<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Result<Value, codec::Error> {
            codec::decode(&codec::encode(&codec::decode::<T>(bytes)?)?)
        }
        let through = match self.r#type.as_str() {
            "Checkup" => through::<Checkup>,
            "ClaimEntry" => through::<ClaimEntry>,
            "Code" => through::<Code>,
            "EventBody" => through::<EventBody>,
            "FeedState" => through::<FeedState>,
            "Finding" => through::<Finding>,
            "Grant" => through::<Grant>,
            "Hold" => through::<Hold>,
            "Interest" => through::<Interest>,
            "Kind" => through::<Kind>,
            "LeaseEntry" => through::<LeaseEntry>,
            "Lookup" => through::<Lookup>,
            "Mark" => through::<Mark>,
            "MemberEntry" => through::<MemberEntry>,
            "MemberState" => through::<MemberState>,
            "Order" => through::<Order>,
            "PatchType" => through::<PatchType>,
            "Piece" => through::<Piece>,
            "Record" => through::<Record>,
            "Reply" => through::<Reply>,
            "Request" => through::<Request>,
            "Verb" => through::<Verb>,
            "Want" => through::<Want>,
            other => panic!("no type is called {other}"),
        };
        through(bytes).unwrap_or_else(|error| panic!("{} {}: {error}", self.r#type, self.value))
    }
}

/// Whether `whole` has every field of `part`, at any depth.
fn includes(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (Value::Object(whole), Value::Object(part)) => {
            part.iter().all(|(name, part)| whole.get(name).is_some_and(|whole| includes(whole, part)))
        }
        _ => whole == part,
    }
}

/// Adds a field to each map of the protocol's own. Objects, patches and details are content, and are kept.
fn add_unknown_fields(value: &mut Value) {
    let Value::Object(fields) = value else { return };
    for (name, inner) in fields.iter_mut() {
        if !(name == "body" || name == "details" || inner.get("spec").is_some()) {
            add_unknown_fields(inner);
        }
    }
    fields.insert("a_later_field".into(), json!({"nested": [1, "two", null]}));
}

#[test]
fn every_message_of_version_1_is_read_and_written_with_all_its_fields() {
    for golden in goldens() {
        assert_eq!(codec::decode::<Value>(&golden.bytes()).unwrap(), golden.value);
        let rewritten = golden.rewritten(&golden.bytes());
        assert!(includes(&rewritten, &golden.value), "{} became {rewritten}", golden.value);
    }
}

#[test]
fn an_unknown_field_is_ignored_at_every_level() {
    for golden in goldens() {
        let mut later = golden.value.clone();
        add_unknown_fields(&mut later);
        assert_eq!(golden.rewritten(&codec::encode(&later).unwrap()), golden.rewritten(&golden.bytes()));
    }
}

#[test]
fn an_unknown_word_reads_as_the_cautious_one_or_is_refused() {
    let word = codec::encode("a-later-word").unwrap();
    assert_eq!(codec::decode::<Code>(&word).unwrap(), Code::Unavailable);
    assert_eq!(codec::decode::<FeedState>(&word).unwrap(), FeedState::Syncing);
    assert_eq!(codec::decode::<MemberState>(&word).unwrap(), MemberState::Active);
    assert!(codec::decode::<Verb>(&word).is_err());
    assert!(codec::decode::<PatchType>(&word).is_err());
    assert!(codec::decode::<Reply>(&codec::encode(&json!({"maybe": {}})).unwrap()).is_err());
}

#[test]
fn headers_and_operations_are_pinned() {
    use header::*;
    assert_eq!(
        [PROTOCOL, OP, UID, RESOURCE_VERSION, API_VERSION, NAME, TRACEPARENT].join(" "),
        "Kubebus-Protocol Kubebus-Op Kubebus-Uid Kubebus-Resource-Version Kubebus-Api-Version Kubebus-Name traceparent"
    );
    let operations = [Op::Put, Op::Delete, Op::Withheld, Op::Mark].map(Op::as_str);
    assert_eq!((crate::VERSION, operations), (1, ["put", "delete", "withheld", "mark"]));
}
