//! Asking every replica of a worker at once, as a command that reports on the worker must.

use std::{convert::Infallible, marker::PhantomData};

use async_nats::{StatusCode, Subscriber};
use futures::StreamExt;
use kubebus_bus::{Bus, Error};
use kubebus_protocol::{Name, Reply, codec};
use serde::{Serialize, de::DeserializeOwned};

use crate::{api::Handle, model::Key, schedule::is_in};

/// The answers to one question. Nothing marks their end, as nobody knows how many replicas will answer:
/// put in them what the asker needs to know when it has heard enough.
pub struct Survey<A> {
    answers: Subscriber,
    subject: String,
    answer: PhantomData<fn() -> A>,
}

impl<A: DeserializeOwned> Survey<A> {
    /// Sends `question` to every replica of `worker` that calls [`Handle::answer_surveys`].
    pub async fn start(bus: &Bus, worker: &str, question: &impl Serialize) -> Result<Self, Error> {
        let worker: Name = worker.parse()?;
        let client = bus.client();
        let subject = bus.subjects().survey(bus.identity().as_str(), &worker);
        let inbox = client.new_inbox();
        let answers = client.subscribe(inbox.clone()).await.map_err(|_| Error::Disconnected)?;
        let headers = kubebus_bus::protocol_headers(None);
        let body = codec::encode(question)?.into();
        client
            .publish_with_reply_and_headers(subject.clone(), inbox, headers, body)
            .await
            .map_err(Error::nats)?;
        Ok(Self { answers, subject, answer: PhantomData })
    }

    /// The next answer, or [`Error::NoResponders`] if no replica runs. This may wait for ever, and
    /// cancelling it loses nothing.
    pub async fn next(&mut self) -> Result<A, Error> {
        let message = self.answers.next().await.ok_or(Error::Disconnected)?;
        if message.status == Some(StatusCode::NO_RESPONDERS) {
            return Err(Error::NoResponders(self.subject.clone()));
        }
        Ok(Result::from(Bus::read::<Reply<A>>(&message)?)?)
    }
}

impl Handle {
    /// Answers each [`Survey`] of this worker with any number of messages, each within NATS's `max_payload`.
    /// A shadow answers none.
    #[doc(hidden)]
    pub async fn answer_surveys<Q: DeserializeOwned, A: Serialize>(
        &self,
        answer: impl Fn(Q) -> Vec<A>,
    ) -> Infallible {
        let bus = self.bus().await;
        let subject = bus.subjects().survey("*", bus.identity());
        // The client renews a subscription by itself, so this ends only with the client.
        if !bus.is_shadow()
            && let Ok(mut questions) = bus.client().subscribe(subject).await
        {
            while let Some(question) = questions.next().await {
                let Some((_, to)) = bus.sender_of(&question) else { continue };
                match Bus::read(&question).map(&answer) {
                    Ok(answers) => {
                        for one in answers {
                            bus.reply(to.clone(), Ok(one)).await;
                        }
                    }
                    Err(refusal) => bus.reply::<A>(to, Err(refusal)).await,
                }
            }
        }
        std::future::pending().await
    }

    /// Whether a key is this replica's, and neither running nor due to run. What its last pass found then
    /// reflects every change that has reached the replica, unless the key is waiting for its own writes.
    #[doc(hidden)]
    pub fn is_idle(&self, key: &Key) -> bool {
        let schedule = self.registry.schedule.lock();
        is_in(schedule.shards, key) && !schedule.queue.is_busy(key)
    }
}
