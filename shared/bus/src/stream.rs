//! The JetStream calls that kubebus makes.
//!
//! Streams are configured here rather than through the client's KV helpers, which turn on rollup and
//! direct get: either would let one permitted publish or request reach other subjects.

use std::{collections::BTreeMap, time::Duration};

use async_nats::HeaderMap;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::{Value, json};

use crate::{Bus, Error};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(5);

const NAME_IN_USE: u64 = 10058;
const NO_MESSAGE: u64 = 10037;
const NO_STREAM: u64 = 10059;
const WRONG_LAST_SEQUENCE: [u64; 2] = [10071, 10164];

/// How much a stream holds.
#[derive(Clone, Copy, Debug, Deserialize)]
#[non_exhaustive]
pub struct StreamState {
    /// The number of messages.
    pub messages: u64,
    /// The sequence of the last message ever stored.
    pub last_seq: u64,
}

/// A message read by subject.
#[derive(Clone, Debug)]
pub struct Stored {
    /// Its sequence in the stream.
    pub sequence: u64,
    /// Its body.
    pub payload: Bytes,
}

fn parse<T: DeserializeOwned>(payload: &[u8]) -> Result<T, Error> {
    #[derive(Deserialize)]
    struct Failure {
        error: Detail,
    }
    #[derive(Deserialize)]
    struct Detail {
        #[serde(default)]
        err_code: u64,
        #[serde(default)]
        description: String,
    }
    match serde_json::from_slice(payload) {
        Ok(Failure { error }) if error.err_code == NO_STREAM => Err(Error::NoStream),
        Ok(Failure { error }) if WRONG_LAST_SEQUENCE.contains(&error.err_code) => Err(Error::Conflict),
        Ok(Failure { error }) => {
            Err(Error::JetStream { code: error.err_code, description: error.description })
        }
        Err(_) => serde_json::from_slice(payload).map_err(Error::client),
    }
}

impl Bus {
    /// Calls `$JS.API.<call>`.
    pub async fn api<T: DeserializeOwned>(&self, call: &str, body: impl Into<Bytes>) -> Result<T, Error> {
        parse(
            &self.exchange(format!("$JS.API.{call}"), HeaderMap::new(), body.into(), TIMEOUT).await?.payload,
        )
    }

    /// Creates a stream in files, with `settings` in JetStream's JSON. An existing one is left as it is.
    pub async fn ensure_stream(&self, name: &str, subjects: &str, settings: Value) -> Result<(), Error> {
        let mut config = json!({
            "name": name,
            "subjects": [subjects],
            "storage": "file",
            "num_replicas": self.replicas(),
            "allow_rollup_hdrs": false,
            "allow_direct": false,
            "deny_delete": true,
            "deny_purge": true,
        });
        if let (Some(config), Value::Object(settings)) = (config.as_object_mut(), settings) {
            config.extend(settings);
        }
        match self.api::<IgnoredAny>(&format!("STREAM.CREATE.{name}"), config.to_string()).await {
            Ok(_) | Err(Error::JetStream { code: NAME_IN_USE, .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Deletes a stream, if it exists.
    pub async fn delete_stream(&self, name: &str) -> Result<(), Error> {
        match self.api::<IgnoredAny>(&format!("STREAM.DELETE.{name}"), "").await {
            Ok(_) | Err(Error::NoStream) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// How much a stream holds.
    pub async fn stream_state(&self, name: &str) -> Result<StreamState, Error> {
        #[derive(Deserialize)]
        struct Info {
            state: StreamState,
        }
        Ok(self.api::<Info>(&format!("STREAM.INFO.{name}"), "").await?.state)
    }

    /// The name and metadata of every stream with a subject that matches `subjects`.
    pub async fn streams(&self, subjects: &str) -> Result<BTreeMap<String, BTreeMap<String, String>>, Error> {
        #[derive(Deserialize)]
        struct Page {
            total: usize,
            streams: Option<Vec<Info>>,
        }
        #[derive(Deserialize)]
        struct Info {
            config: Config,
        }
        #[derive(Deserialize)]
        struct Config {
            name: String,
            #[serde(default)]
            metadata: BTreeMap<String, String>,
        }
        let mut found = BTreeMap::new();
        loop {
            let before = found.len();
            let page: Page =
                self.api("STREAM.LIST", json!({"subject": subjects, "offset": before}).to_string()).await?;
            found.extend(
                page.streams.into_iter().flatten().map(|info| (info.config.name, info.config.metadata)),
            );
            if found.len() >= page.total || found.len() == before {
                return Ok(found);
            }
        }
    }

    /// The last message on a subject. It may be stale, so it proves nothing.
    pub async fn last_message(&self, stream: &str, subject: &str) -> Result<Option<Stored>, Error> {
        #[derive(Deserialize)]
        struct Found {
            message: Message,
        }
        #[derive(Deserialize)]
        struct Message {
            seq: u64,
            #[serde(default)]
            data: String,
        }
        match self
            .api(&format!("STREAM.MSG.GET.{stream}"), json!({"last_by_subj": subject}).to_string())
            .await
        {
            Ok(Found { message }) => {
                let payload = BASE64_STANDARD.decode(message.data).map_err(Error::client)?.into();
                Ok(Some(Stored { sequence: message.seq, payload }))
            }
            Err(Error::JetStream { code: NO_MESSAGE, .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Publishes into a stream, and gives the message's sequence once it is stored.
    pub(crate) async fn store(
        &self,
        subject: String,
        headers: HeaderMap,
        payload: Bytes,
        timeout: Duration,
    ) -> Result<u64, Error> {
        #[derive(Deserialize)]
        struct Ack {
            seq: u64,
        }
        match self.exchange(subject, headers, payload, timeout).await {
            Ok(answer) => Ok(parse::<Ack>(&answer.payload)?.seq),
            Err(Error::NoResponders(_)) => Err(Error::NoStream),
            Err(error) => Err(error),
        }
    }

    /// Appends a message to whichever stream holds `subject`.
    pub async fn append(&self, subject: String, payload: Bytes) -> Result<u64, Error> {
        self.store(subject, crate::connection::protocol_headers(None), payload, TIMEOUT).await
    }
}
