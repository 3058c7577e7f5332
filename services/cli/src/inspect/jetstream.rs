//! What JetStream says about this cluster's streams.

use std::{collections::BTreeMap, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use kubebus_bus::{Bus, Error};
use serde::Deserialize;
use serde_json::json;

/// JetStream's error for a subject with no message.
const NO_MESSAGE: u64 = 10037;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Stream {
    pub config: Config,
    pub state: State,
    pub cluster: Option<Placement>,
    /// When the stream's leader answered.
    ts: Timestamp,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Config {
    pub name: String,
    pub storage: String,
    pub num_replicas: usize,
    pub metadata: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct State {
    pub bytes: u64,
    subjects: BTreeMap<String, u64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Placement {
    pub leader: String,
    /// The copies besides the leader's.
    pub replicas: Vec<Peer>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Peer {
    pub name: String,
    pub offline: bool,
    /// Nanoseconds since the leader heard from it; 0 if it never has.
    pub active: u64,
    pub current: bool,
}

/// This cluster's streams, buckets included.
#[derive(Default)]
pub struct Streams {
    pub found: Vec<Stream>,
    /// The names of those that no server answered for.
    pub missing: Vec<String>,
}

pub async fn streams(bus: &Bus) -> Result<Streams, Error> {
    #[derive(Deserialize)]
    struct Page {
        total: usize,
        streams: Option<Vec<Stream>>,
        #[serde(default)]
        missing: Vec<String>,
    }
    let (ours, mut all) = (bus.subjects().cluster_bucket(), Streams::default());
    let is_ours = |name: &str| {
        let rest = name.trim_start_matches("KV_").strip_prefix(&ours);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('_'))
    };
    for subject in [bus.subjects().scoped(">"), "$KV.>".into()] {
        let mut offset = 0;
        loop {
            let page: Page =
                bus.api("STREAM.LIST", json!({"subject": subject, "offset": offset}).to_string()).await?;
            let found = page.streams.unwrap_or_default();
            let listed = found.len() + page.missing.len();
            all.found.extend(found.into_iter().filter(|stream| is_ours(&stream.config.name)));
            all.missing.extend(page.missing.into_iter().filter(|name| is_ours(name)));
            offset += listed;
            if listed == 0 || offset >= page.total {
                break;
            }
        }
    }
    Ok(all)
}

impl Stream {
    /// The last message on a subject, and its age. Both times are the server's, so this machine's clock
    /// plays no part.
    pub async fn last(&self, bus: &Bus, subject: &str) -> Result<Option<(Vec<u8>, Duration)>, Error> {
        #[derive(Deserialize)]
        struct Found {
            message: Timed,
        }
        #[derive(Deserialize)]
        struct Timed {
            time: Timestamp,
            data: Option<String>,
        }
        let call = format!("STREAM.MSG.GET.{}", self.config.name);
        match bus.api(&call, json!({"last_by_subj": subject}).to_string()).await {
            Ok(Found { message: Timed { time, data } }) => {
                let body = BASE64_STANDARD.decode(data.unwrap_or_default()).unwrap_or_default();
                Ok(Some((body, self.ts.duration_since(time).try_into().unwrap_or_default())))
            }
            Err(Error::JetStream { code: NO_MESSAGE, .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The subjects that match `filter` and have a message, as of one moment.
    pub async fn subjects(&self, bus: &Bus, filter: &str) -> Result<Vec<String>, Error> {
        let call = format!("STREAM.INFO.{}", self.config.name);
        let found: Self = bus.api(&call, json!({"subjects_filter": filter}).to_string()).await?;
        Ok(found.state.subjects.into_keys().collect())
    }

    /// Who reads the stream, each with the messages that its slowest replica has yet to be sent.
    pub async fn readers(&self, bus: &Bus) -> Result<BTreeMap<String, u64>, Error> {
        #[derive(Deserialize)]
        struct Page {
            total: usize,
            consumers: Option<Vec<Consumer>>,
        }
        #[derive(Deserialize)]
        struct Consumer {
            config: Described,
            num_pending: u64,
            #[serde(default)]
            push_bound: bool,
        }
        #[derive(Deserialize)]
        struct Described {
            #[serde(default)]
            description: String,
        }
        let (call, mut offset, mut readers) =
            (format!("CONSUMER.LIST.{}", self.config.name), 0, BTreeMap::new());
        loop {
            let page: Page = bus.api(&call, json!({"offset": offset}).to_string()).await?;
            let consumers = page.consumers.unwrap_or_default();
            let listed = consumers.len();
            for consumer in consumers.into_iter().filter(|consumer| consumer.push_bound) {
                let lag = readers.entry(consumer.config.description).or_default();
                *lag = consumer.num_pending.max(*lag);
            }
            offset += listed;
            if listed == 0 || offset >= page.total {
                return Ok(readers);
            }
        }
    }
}
