//! The JetStream calls that kubebus makes, in async-nats's types.
//!
//! They go through [`Bus::exchange`] and not through async-nats's `Context`. That one queues a call while
//! the connection is down and sends it later, when a fenced write must no longer go out. Its KV helpers
//! also turn on rollup and direct get, and either lets a user reach subjects that it was not granted.

use std::{collections::BTreeMap, time::Duration};

use async_nats::{
    HeaderMap,
    jetstream::{
        ErrorCode, consumer,
        message::StreamMessage,
        publish::PublishAck,
        response::Response,
        stream::{self, RawMessage},
    },
};
use bytes::Bytes;
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::{Value, json};

use crate::{Bus, Error, protocol_headers};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(5);

/// How much a stream holds.
#[derive(Clone, Copy, Debug, Deserialize)]
#[non_exhaustive]
pub struct StreamState {
    /// The number of messages.
    pub messages: u64,
    /// The sequence of the last message ever stored.
    pub last_seq: u64,
    /// The size of one copy.
    pub bytes: u64,
}

/// A message read by subject.
#[derive(Clone, Debug)]
pub struct Stored {
    /// Its sequence in the stream.
    pub sequence: u64,
    /// Its body.
    pub payload: Bytes,
}

/// What JetStream says about a stream.
#[derive(Deserialize)]
pub struct StreamInfo {
    /// Its configuration, its size and its copies.
    #[serde(flatten)]
    pub info: stream::Info,
    /// The time on the stream's leader when it answered.
    #[serde(default, rename = "ts")]
    pub answered: jiff::Timestamp,
}

/// A list of streams or consumers.
pub struct Listing<T> {
    /// Those that a server answered for.
    pub found: Vec<T>,
    /// The names of the others.
    pub missing: Vec<String>,
}

fn parse<T: DeserializeOwned>(payload: &[u8]) -> Result<T, Error> {
    match serde_json::from_slice(payload).map_err(Error::nats)? {
        Response::Ok(answer) => Ok(answer),
        Response::Err { error } => Err(match error.error_code() {
            ErrorCode::STREAM_NOT_FOUND => Error::NoStream,
            ErrorCode::STREAM_WRONG_LAST_SEQUENCE | ErrorCode::STREAM_WRONG_LAST_SEQUENCE_CONSTANT => {
                Error::Conflict
            }
            // async-nats has no getter for the description alone.
            ErrorCode(code) => Error::JetStream {
                code,
                description: json!(error)["description"].as_str().unwrap_or_default().into(),
            },
        }),
    }
}

impl Bus {
    /// Calls `$JS.API.<call>`, in `--nats-domain` if that is given.
    pub async fn api<T: DeserializeOwned>(&self, call: &str, body: impl Into<Bytes>) -> Result<T, Error> {
        let subject = self.in_domain(call).unwrap_or_else(|| format!("$JS.API.{call}"));
        parse(&self.exchange(subject, HeaderMap::new(), body.into(), TIMEOUT).await?.payload)
    }

    /// The subject that reaches `--nats-domain`, if that is given.
    pub(crate) fn in_domain(&self, call: &str) -> Option<String> {
        self.options().nats_domain.as_ref().map(|domain| format!("$JS.{domain}.API.{call}"))
    }

    /// A guess that [`Self::ensure_stream`] corrects: a leaf node names a cluster even if it stands alone.
    fn replicas(&self) -> u8 {
        let may_be_clustered =
            || self.options().nats_domain.is_some() || self.client().server_info().cluster.is_some();
        self.options().nats_replicas.unwrap_or_else(|| if may_be_clustered() { 3 } else { 1 })
    }

    /// What a stream of kubebus is configured with by default: it is in files, and nobody can delete from it.
    pub fn stream_config(&self, name: &str, subjects: &str) -> stream::Config {
        stream::Config {
            name: name.into(),
            subjects: vec![subjects.into()],
            num_replicas: self.replicas().into(),
            deny_delete: true,
            deny_purge: true,
            ..Default::default()
        }
    }

    /// Creates a stream. An existing one is left as it is.
    pub async fn create_stream(&self, config: &stream::Config) -> Result<(), Error> {
        let mut settings = json!(config);
        // NATS allows rollups only where it allows purges.
        settings["deny_purge"] = (!config.allow_rollup).into();
        self.ensure_stream(&config.name, "", settings).await
    }

    /// As [`Self::create_stream`], with `settings` in JetStream's JSON laid over [`Self::stream_config`].
    #[doc(hidden)]
    pub async fn ensure_stream(&self, name: &str, subjects: &str, settings: Value) -> Result<(), Error> {
        let mut config = json!(self.stream_config(name, subjects));
        if let (Some(config), Value::Object(settings)) = (config.as_object_mut(), settings) {
            config.extend(settings);
        }
        let created = loop {
            let created = self.api::<IgnoredAny>(&format!("STREAM.CREATE.{name}"), config.to_string()).await;
            let asked = config.clone();
            match &created {
                Err(Error::JetStream { code, .. }) => self.amend(&mut config, ErrorCode(*code)),
                _ => break created,
            }
            if config == asked {
                break created;
            }
        };
        match created {
            Err(Error::JetStream { code, .. }) if code == ErrorCode::STREAM_NAME_EXIST.0 => Ok(()),
            // NATS checks for space before it looks whether the stream exists.
            Err(full @ Error::JetStream { code, .. }) if code == ErrorCode::STORAGE_RESOURCES_EXCEEDED.0 => {
                self.stream_state(name).await.map(drop).or(Err(full))
            }
            created => created.map(drop),
        }
    }

    /// Changes a stream's settings to what the server will take, if its refusal is one that allows that.
    fn amend(&self, config: &mut Value, refusal: ErrorCode) {
        if refusal == ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED && self.options().nats_replicas.is_none() {
            config["num_replicas"] = 1.into();
        }
        if refusal == ErrorCode::STREAM_MAX_BYTES_REQUIRED {
            config["max_bytes"] = (u64::from(self.options().nats_stream_mib) << 20).into();
            // A full stream must refuse. By default it would drop its oldest objects, and tell nobody.
            config["discard"] = "new".into();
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
        let state = self.stream_info(name).await?.state;
        Ok(StreamState { messages: state.messages, last_seq: state.last_sequence, bytes: state.bytes })
    }

    /// A stream's configuration, size and copies.
    pub async fn stream_info(&self, name: &str) -> Result<stream::Info, Error> {
        self.api(&format!("STREAM.INFO.{name}"), "").await
    }

    /// The subjects of a stream that match `filter` and have a message, as of one moment. The server names
    /// at most 100,000.
    pub async fn stored_subjects(&self, stream: &str, filter: &str) -> Result<Vec<String>, Error> {
        let request = json!({"subjects_filter": filter}).to_string();
        // async-nats's type for this answer keeps the subjects private.
        let info: serde_json::Value = self.api(&format!("STREAM.INFO.{stream}"), request).await?;
        Ok(info["state"]["subjects"]
            .as_object()
            .into_iter()
            .flat_map(|found| found.keys().cloned())
            .collect())
    }

    /// Changes the configuration of a stream that exists.
    pub async fn update_stream(&self, config: &stream::Config) -> Result<(), Error> {
        self.api::<IgnoredAny>(&format!("STREAM.UPDATE.{}", config.name), json!(config).to_string())
            .await
            .map(drop)
    }

    /// The streams with a subject that matches `subjects`.
    pub async fn list_streams(&self, subjects: &str) -> Result<Listing<StreamInfo>, Error> {
        self.list("STREAM.LIST", json!({"subject": subjects})).await
    }

    /// The consumers of a stream.
    pub async fn list_consumers(&self, stream: &str) -> Result<Listing<consumer::Info>, Error> {
        self.list(&format!("CONSUMER.LIST.{stream}"), json!({})).await
    }

    /// async-nats's own pagers leave out what no server answers for, which `doctor` must report.
    async fn list<T: DeserializeOwned>(&self, call: &str, mut request: Value) -> Result<Listing<T>, Error> {
        #[derive(Deserialize)]
        struct Page<T> {
            total: usize,
            #[serde(alias = "consumers")]
            streams: Option<Vec<T>>,
            missing: Option<Vec<String>>,
        }
        let mut all = Listing { found: Vec::new(), missing: Vec::new() };
        let mut offset = 0;
        loop {
            request["offset"] = offset.into();
            let page: Page<T> = self.api(call, request.to_string()).await?;
            all.found.extend(page.streams.into_iter().flatten());
            all.missing.extend(page.missing.into_iter().flatten());
            let listed = all.found.len() + all.missing.len();
            if listed == offset || listed >= page.total {
                return Ok(all);
            }
            offset = listed;
        }
    }

    /// The name and metadata of every stream with a subject that matches `subjects`.
    pub async fn streams(&self, subjects: &str) -> Result<BTreeMap<String, BTreeMap<String, String>>, Error> {
        let configs = self.list_streams(subjects).await?.found.into_iter().map(|stream| stream.info.config);
        Ok(configs.map(|config| (config.name, config.metadata.into_iter().collect())).collect())
    }

    /// The last message on a subject, with its headers and its time. It may be stale, so it proves nothing.
    pub async fn last_on(&self, stream: &str, subject: &str) -> Result<Option<StreamMessage>, Error> {
        self.message(stream, json!({"last_by_subj": subject})).await
    }

    /// The first message from `sequence` on whose subject matches `filter`.
    pub async fn first_from(
        &self,
        stream: &str,
        sequence: u64,
        filter: &str,
    ) -> Result<Option<StreamMessage>, Error> {
        self.message(stream, json!({"seq": sequence, "next_by_subj": filter})).await
    }

    async fn message(&self, stream: &str, request: Value) -> Result<Option<StreamMessage>, Error> {
        #[derive(Deserialize)]
        struct Found {
            message: RawMessage,
        }
        match self.api(&format!("STREAM.MSG.GET.{stream}"), request.to_string()).await {
            Ok(Found { message }) => message.try_into().map(Some).map_err(Error::Nats),
            Err(Error::JetStream { code, .. }) if code == ErrorCode::NO_MESSAGE_FOUND.0 => Ok(None),
            Err(error) => Err(error),
        }
    }

    #[doc(hidden)]
    pub async fn last_message(&self, stream: &str, subject: &str) -> Result<Option<Stored>, Error> {
        let last = self.last_on(stream, subject).await?;
        Ok(last.map(|message| Stored { sequence: message.sequence, payload: message.payload }))
    }

    /// Publishes into a stream, and gives the message's sequence once it is stored.
    pub(crate) async fn store(
        &self,
        subject: String,
        headers: HeaderMap,
        payload: Bytes,
        timeout: Duration,
    ) -> Result<u64, Error> {
        match self.exchange(subject, headers, payload, timeout).await {
            Ok(answer) => {
                let stored = parse::<PublishAck>(&answer.payload);
                if stored.as_ref().is_err_and(Error::is_store_full) {
                    self.note_overflow();
                }
                Ok(stored?.sequence)
            }
            Err(Error::NoResponders(_)) => Err(Error::NoStream),
            Err(error) => Err(error),
        }
    }

    /// Appends a message to whichever stream holds `subject`.
    pub async fn append(&self, subject: String, payload: Bytes) -> Result<u64, Error> {
        self.store(subject, protocol_headers(None), payload, TIMEOUT).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_keeps_jetstreams_code_and_words() {
        let refusal = |code| {
            let answer = json!({"error": {"code": 400, "err_code": code, "description": "no"}, "stream": "s", "seq": 0});
            parse::<PublishAck>(answer.to_string().as_bytes()).unwrap_err()
        };
        assert!(matches!(
            [10059, 10071, 10164].map(refusal),
            [Error::NoStream, Error::Conflict, Error::Conflict]
        ));
        assert_eq!(refusal(10002).to_string(), "JetStream refused: no (error 10002)");
    }
}
