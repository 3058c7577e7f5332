//! The connection to NATS, and requests over it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use async_nats::{
    Client, ClientError, ConnectErrorKind, Event, HeaderMap, Message, ReconnectToServer, RequestErrorKind,
    Server, ServerAddr,
};
use bytes::Bytes;
use kubebus_protocol::{
    Code, Name, Refusal, Reply, Subjects, VERSION, codec,
    header::{PROTOCOL, TRACEPARENT},
    weight::{self, MAX_WEIGHT},
};
use kubebus_telemetry::{Check, Health};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{sync::watch, time::Instant};

use crate::{Backoff, Error, Options, login};

/// What a connection may set up for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The watcher or the writer, which create streams and buckets.
    Core,
    /// Anything else. It asks the writer for its bucket.
    Worker,
}

/// One identity's connection to one cluster's bus. Clones share it.
#[derive(Clone)]
pub struct Bus(Arc<Inner>);

struct Inner {
    client: Client,
    subjects: Subjects,
    identity: Name,
    role: Role,
    options: Options,
    shadow: AtomicBool,
    /// Counts disconnections.
    breaks: watch::Receiver<u64>,
    /// When NATS last refused a message for lack of space.
    overflows: watch::Sender<Option<Instant>>,
    on_duty: watch::Sender<bool>,
    /// Makes the next reconnection go to a random server.
    is_moving: Arc<AtomicBool>,
}

/// The value of a header.
pub fn header<'a>(headers: Option<&'a HeaderMap>, name: &str) -> Option<&'a str> {
    headers?.get(name).map(|value| value.as_str())
}

/// The headers that every message carries.
pub fn protocol_headers(traceparent: Option<&str>) -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert(PROTOCOL, VERSION.to_string());
    if let Some(traceparent) = traceparent {
        headers.insert(TRACEPARENT, async_nats::HeaderValue::from_lossy(traceparent));
    }
    headers
}

/// Makes a stream drop the message with these headers after `life`, in whole seconds and at least one.
pub fn expiring(mut headers: HeaderMap, life: Duration) -> HeaderMap {
    headers.insert(async_nats::header::NATS_MESSAGE_TTL, format!("{}s", life.as_secs().max(1)));
    headers
}

fn addresses(servers: &[ServerAddr]) -> String {
    Vec::from_iter(servers.iter().map(|server| format!("{}:{}", server.host(), server.port()))).join(",")
}

/// Whether a failure to connect is for the credentials or for TLS. The client reports only its text.
fn is_about_login(failure: &str) -> bool {
    let kinds =
        [ConnectErrorKind::Authentication, ConnectErrorKind::AuthorizationViolation, ConnectErrorKind::Tls];
    kinds.iter().any(|kind| failure.starts_with(&kind.to_string()))
}

impl Bus {
    /// Connects, trying until NATS is reachable. Fails only for what waiting cannot mend.
    pub async fn connect(
        options: &Options,
        identity: &str,
        role: Role,
        health: &Health,
    ) -> Result<Self, Error> {
        let check = Arc::new(health.check(format!("{identity}: NATS")));
        let mut backoff = Backoff::up_to(Duration::from_secs(2));
        loop {
            match Self::attempt(options, identity, role, check.clone()).await {
                Err(error @ (Error::Config(_) | Error::OldServer(_) | Error::NoJetStream)) => {
                    return Err(error);
                }
                Err(error) => check.fail(format_args!("{error}; retrying")),
                Ok(bus) => return Ok(bus),
            }
            backoff.wait().await;
        }
    }

    /// Connects with one attempt, for a command that should fail rather than wait.
    pub async fn connect_once(options: &Options, identity: &str) -> Result<Self, Error> {
        Self::attempt(options, identity, Role::Worker, Arc::new(Health::default().check("NATS"))).await
    }

    /// Makes a second connection like this one.
    pub(crate) async fn connect_again(&self) -> Result<Self, Error> {
        let check = Arc::new(Health::default().check("NATS"));
        Self::attempt(&self.0.options, self.identity().as_str(), self.role(), check).await
    }

    async fn attempt(
        options: &Options,
        identity: &str,
        role: Role,
        check: Arc<Check>,
    ) -> Result<Self, Error> {
        let identity: Name = identity.parse()?;
        let subjects = Subjects::new(options.cluster.clone());
        let servers = options.servers()?;
        let (count_break, breaks) = watch::channel(0);
        let reporter = check.clone();
        let is_refused = AtomicBool::new(false);
        let on_event = move |event| {
            match event {
                Event::Connected => {
                    is_refused.store(false, Ordering::Relaxed);
                    reporter.pass();
                }
                Event::ClientError(ClientError::Other(why)) if is_about_login(&why) => {
                    let problem =
                        format!("cannot connect again ({why}); check the files that the --nats-* flags name");
                    reporter.fail(&problem);
                    // The check has logged the lost connection, and logs nothing more.
                    if !is_refused.swap(true, Ordering::Relaxed) {
                        tracing::warn!("NATS: {problem}");
                    }
                }
                Event::Disconnected => {
                    reporter.fail("the connection was lost; reconnecting");
                    count_break.send_modify(|count| *count += 1);
                }
                Event::ServerError(ref error) => tracing::warn!("NATS reports: {error}"),
                _ => {}
            }
            std::future::ready(())
        };
        // The client prefers the servers that have never failed it, which may be just the one to leave.
        let is_moving = Arc::<AtomicBool>::default();
        let moving = is_moving.clone();
        let choose_server = move |servers: Vec<Server>, _| {
            let chosen = fastrand::choice(servers).filter(|_| moving.swap(false, Ordering::AcqRel));
            std::future::ready(chosen.map(|server| ReconnectToServer { addr: server.addr, delay: None }))
        };
        let connecting = login::connect_options(options, &servers)?
            .name(format!("kubebus {identity}"))
            .custom_inbox_prefix(subjects.inbox(&identity))
            // Three unanswered pings end a connection that died silently.
            .ping_interval(Duration::from_secs(2))
            // Above what JetStream's flow control lets into flight; the queue is allocated as it fills.
            .subscription_capacity(1 << 18)
            // Each attempt tries the next server, so this grows by steps: doubling would delay reaching a live one.
            .reconnect_delay_callback(|attempts| {
                Duration::from_millis(50 * attempts.saturating_sub(1).min(20) as u64)
            })
            .reconnect_to_server_callback(choose_server)
            .event_callback(on_event)
            .connect(servers.clone());
        let client = connecting.await.map_err(|source| match source.kind() {
            ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
                Error::Unauthorized { servers: addresses(&servers), source }
            }
            ConnectErrorKind::Configuration => {
                Error::Config(format!("the --nats-* flags do not fit the URL: {source}"))
            }
            _ => Error::Unreachable { servers: addresses(&servers), source },
        })?;
        let bus = Self(Arc::new(Inner {
            client,
            subjects,
            identity,
            role,
            options: options.clone(),
            shadow: AtomicBool::new(false),
            breaks,
            overflows: watch::Sender::new(None),
            on_duty: watch::Sender::new(true),
            is_moving,
        }));
        bus.check_server().await?;
        check.pass();
        Ok(bus)
    }

    async fn check_server(&self) -> Result<(), Error> {
        let info = self.client().server_info();
        if !is_new_enough(&info.version) {
            return Err(Error::OldServer(info.version));
        }
        if let Some(domain) =
            self.options().nats_domain.as_ref().filter(|ours| info.domain.as_ref() != Some(*ours))
        {
            // Waiting may mend this: the leaf node may not have reached its hub yet.
            return self.api::<serde_json::Value>("INFO", Bytes::new()).await.map(drop).map_err(|error| {
                let why = format!("cannot use the JetStream domain {domain} ({error}); check --nats-domain, and the leaf node's link to it");
                Refusal::new(Code::Unavailable, why).into()
            });
        }
        // A server without JetStream may still route to one that has it.
        if !info.jetstream && self.api::<serde_json::Value>("INFO", Bytes::new()).await.is_err() {
            return Err(Error::NoJetStream);
        }
        Ok(())
    }

    /// The NATS client.
    pub fn client(&self) -> &Client {
        &self.0.client
    }

    /// This cluster's names.
    pub fn subjects(&self) -> &Subjects {
        &self.0.subjects
    }

    /// The worker or service that is connected.
    pub fn identity(&self) -> &Name {
        &self.0.identity
    }

    /// Whether this is the connection of a shadow. The runtime makes its writes dry runs; anything else
    /// that a worker does to the world, it must leave undone itself.
    pub fn is_shadow(&self) -> bool {
        self.0.shadow.load(Ordering::Acquire)
    }

    pub(crate) fn set_shadow(&self, shadow: bool) {
        self.0.shadow.store(shadow, Ordering::Release);
    }

    pub(crate) fn role(&self) -> Role {
        self.0.role
    }

    pub(crate) fn options(&self) -> &Options {
        &self.0.options
    }

    pub(crate) fn duty(&self) -> &watch::Sender<bool> {
        &self.0.on_duty
    }

    pub(crate) fn is_moving(&self) -> &AtomicBool {
        &self.0.is_moving
    }

    pub(crate) fn note_overflow(&self) {
        self.0.overflows.send_replace(Some(Instant::now()));
    }

    /// When NATS last refused a message of this connection for lack of space.
    pub fn last_overflow(&self) -> Option<Instant> {
        *self.0.overflows.borrow()
    }

    /// Completes the next time that NATS refuses a message of this connection for lack of space.
    pub async fn overflow(&self) {
        _ = self.0.overflows.subscribe().changed().await;
    }

    /// A receiver that changes at the next disconnection.
    pub fn breaks(&self) -> watch::Receiver<u64> {
        let mut breaks = self.0.breaks.clone();
        breaks.mark_unchanged();
        breaks
    }

    /// Sends a request. It is never queued for a later connection, and fails if this one breaks.
    pub(crate) async fn exchange(
        &self,
        subject: String,
        headers: HeaderMap,
        payload: Bytes,
        timeout: Duration,
    ) -> Result<Message, Error> {
        let mut breaks = self.breaks();
        if self.client().connection_state() != async_nats::connection::State::Connected {
            return Err(Error::Disconnected);
        }
        let mut request = async_nats::Request::new().payload(payload).timeout(None);
        if !headers.is_empty() {
            request = request.headers(headers);
        }
        let answer = tokio::select! {
            biased;
            answer = tokio::time::timeout(timeout, self.client().send_request(subject.clone(), request)) => answer,
            _ = breaks.changed() => return Err(Error::Disconnected),
        };
        let Ok(answer) = answer else { return Err(Error::Timeout(subject)) };
        answer.map_err(|error| match error.kind() {
            RequestErrorKind::NoResponders => Error::NoResponders(subject),
            RequestErrorKind::MaxPayloadExceeded => Error::TooLarge(self.client().max_payload()),
            _ => Error::nats(error),
        })
    }

    /// Asks a kubebus service, and turns its refusal into [`Error::Refused`].
    pub async fn request<T: DeserializeOwned>(
        &self,
        subject: String,
        body: &impl Serialize,
        traceparent: Option<&str>,
        timeout: Duration,
    ) -> Result<T, Error> {
        let answer = self
            .exchange(subject, protocol_headers(traceparent), codec::encode(body)?.into(), timeout)
            .await?;
        codec::check_version(header(answer.headers.as_ref(), PROTOCOL))?;
        Ok(Result::from(codec::decode::<Reply<T>>(&answer.payload)?)?)
    }

    /// Who sent a request on `kubebus.<cluster>.<topic>.<sender>`, and where to answer. Gives `None`,
    /// and the request must be dropped, if it asks for an answer outside its sender's inbox.
    pub fn sender_of(&self, message: &Message) -> Option<(Name, String)> {
        let sender = Subjects::sender(&message.subject)?;
        let reply = message.reply.as_deref()?;
        self.subjects().is_inbox_of(&sender, reply).then(|| (sender, reply.to_owned()))
    }

    /// Decodes a request, after checking its protocol version and its weight.
    pub fn read<T: DeserializeOwned>(message: &Message) -> Result<T, Refusal> {
        Ok(Self::read_weighed(message)?.0)
    }

    /// As [`Self::read`], with the request's [`weight`].
    pub fn read_weighed<T: DeserializeOwned>(message: &Message) -> Result<(T, usize), Refusal> {
        let invalid = |error| Refusal::new(Code::Invalid, error);
        codec::check_version(header(message.headers.as_ref(), PROTOCOL)).map_err(invalid)?;
        let weight = weight::of(&message.payload).map_err(invalid)?;
        if weight > MAX_WEIGHT {
            let [weight, limit] = [weight, MAX_WEIGHT].map(|bytes| bytes.div_ceil(1 << 20));
            let why = format!(
                "the request has too many values: decoded, it would take {weight} MiB, and the limit is {limit}"
            );
            return Err(Refusal::new(Code::TooLarge, why));
        }
        Ok((codec::decode(&message.payload).map_err(invalid)?, weight))
    }

    /// Answers a request. An answer too large for the server becomes a refusal that says so.
    pub async fn reply<T: Serialize>(&self, to: String, answer: Result<T, Refusal>) {
        let limit = self.client().max_payload();
        let body =
            codec::encode(&Reply::from(answer)).ok().filter(|body| body.len() + 64 <= limit).or_else(|| {
                codec::encode(&Reply::<T>::Refused(Refusal::new(Code::TooLarge, Error::TooLarge(limit)))).ok()
            });
        let sent =
            self.client().publish_with_headers(to, protocol_headers(None), body.unwrap_or_default().into());
        // The asker gives up by itself, so an answer that cannot be queued is dropped.
        _ = tokio::time::timeout(Duration::from_secs(1), sent).await;
    }

    /// Waits briefly for what was published to leave the process.
    pub async fn flush(&self) {
        _ = tokio::time::timeout(Duration::from_secs(1), self.client().flush()).await;
    }
}

fn is_new_enough(version: &str) -> bool {
    let mut parts = version.trim_start_matches('v').split('.').map(|part| part.parse::<u32>().unwrap_or(0));
    (parts.next(), parts.next()) >= (Some(2), Some(12))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nats_must_be_2_12_or_newer() {
        for version in ["2.12.0", "2.15.1", "3.0.0", "2.12.0-RC.1"] {
            assert!(is_new_enough(version), "{version}");
        }
        for version in ["2.9.10", "2.11.9", "1.14.0", ""] {
            assert!(!is_new_enough(version), "{version}");
        }
    }
}
