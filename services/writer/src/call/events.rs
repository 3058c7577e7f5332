//! Events, each recorded once.
//!
//! An Event's name is a hash of its content, so a repeat from any replica, or after a restart, finds it
//! there and writes nothing. Once the API server has expired it, the next repeat records it again.

use kubebus_protocol::{Intent, Name, Refusal, intent::EventBody, names::sha256_hex, refusal};

use serde::Deserialize;
use serde_json::json;

const MAX_MESSAGE: usize = 4096;

/// The create that records an Event intent.
pub(crate) fn creation(worker: &Name, intent: &Intent, now: jiff::Timestamp) -> Result<Intent, Refusal> {
    let event = EventBody::deserialize(&intent.body)
        .map_err(|error| refusal!(Invalid, "malformed Event: {error}"))?;
    let about = &intent.target;
    let now = format!("{now:.0}");
    let source = format!("kubebus-{worker}");
    let content = json!([worker, about.kind_name(), about.name, intent.uid, event]).to_string();
    let mut create = Intent::create(json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {
            "name": format!("{}.{:.24}", about.kind.to_ascii_lowercase(), sha256_hex(content.as_bytes())),
            "namespace": if about.namespace.is_empty() { "default" } else { &about.namespace },
        },
        "involvedObject": {
            "apiVersion": about.api_version,
            "kind": about.kind,
            "namespace": about.namespace,
            "name": about.name,
            "uid": intent.uid,
        },
        "type": if event.warning { "Warning" } else { "Normal" },
        "reason": event.reason,
        "message": event.message[..event.message.floor_char_boundary(MAX_MESSAGE)],
        "source": {"component": source},
        "reportingComponent": source,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }));
    create.dry_run = intent.dry_run;
    Ok(create)
}

#[cfg(test)]
mod tests {
    use kubebus_protocol::intent::Target;

    use super::*;

    #[test]
    fn an_events_name_follows_its_content_and_not_its_time() {
        let name = |uid, message, second| {
            let intent = Intent::warning(Target::new("v1", "Node", "", "n"), uid, "Why", message);
            creation(&"w".parse().unwrap(), &intent, jiff::Timestamp::from_second(second).unwrap())
                .unwrap()
                .target
        };
        assert_eq!(name("u", "text", 1), name("u", "text", 2));
        assert_ne!(name("u", "text", 1), name("u", "other", 1));
        assert_ne!(name("u", "text", 1), name("recreated", "text", 1));
        assert_eq!(name("u", "text", 1).namespace, "default");
    }
}
