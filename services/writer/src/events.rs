//! Events, each recorded once.
//!
//! An Event's name is a hash of its content, so a repeat from any replica, or after a restart, finds it
//! there and writes nothing. Once the API server has expired it, the next repeat records it again.

use std::{collections::HashMap, time::Duration};

use kubebus_protocol::{
    intent::{EventBody, Intent},
    names::{Name, sha256_hex},
    reply::{Code, Refusal},
};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use tokio::time::Instant;

const REMEMBERED_FOR: Duration = Duration::from_secs(600);
const MAX_REMEMBERED: usize = 20_000;
const MAX_MESSAGE: usize = 4096;

/// The create that records an Event intent.
pub(crate) fn creation(worker: &Name, intent: &Intent, now: jiff::Timestamp) -> Result<Intent, Refusal> {
    let event = EventBody::deserialize(&intent.body)
        .map_err(|error| Refusal::new(Code::Invalid, format_args!("malformed Event: {error}")))?;
    let (about, now, source) = (&intent.target, format!("{now:.0}"), format!("kubebus-{worker}"));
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

/// The Events lately found to exist, so that a repeat costs no API call.
#[derive(Default)]
pub(crate) struct Recent(Mutex<HashMap<(String, String), Instant>>);

impl Recent {
    fn key(create: &Intent) -> (String, String) {
        (create.target.namespace.clone(), create.target.name.clone())
    }

    pub fn contains(&self, create: &Intent) -> bool {
        self.0.lock().get(&Self::key(create)).is_some_and(|at| at.elapsed() < REMEMBERED_FOR)
    }

    pub fn insert(&self, create: &Intent) {
        let mut recent = self.0.lock();
        if recent.len() >= MAX_REMEMBERED {
            recent.clear();
        }
        recent.insert(Self::key(create), Instant::now());
    }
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
