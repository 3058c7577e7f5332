//! Questions to one replica of the watcher or the writer.

use std::time::Duration;

use futures::{StreamExt, stream};
use kubebus_protocol::{Code, Name, Refusal, refusal};
use serde::{Serialize, de::DeserializeOwned};
use tokio_util::task::AbortOnDropHandle;

use crate::{Bus, Error, Task};

/// How long a service works on an answer. The asker waits a little longer.
const ANSWER_TIME: Duration = Duration::from_secs(20);
const AT_ONCE: usize = 8;

impl Bus {
    /// Puts a question to one replica of `service`.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        service: &str,
        question: &str,
        body: &impl Serialize,
    ) -> Result<T, Error> {
        let subject = self.subjects().ask(self.identity().as_str(), service, question);
        match self.request(subject, body, None, ANSWER_TIME + Duration::from_secs(1)).await {
            Err(Error::NoResponders(_)) => Err(refusal!(Unavailable, "no {service} is running").into()),
            answer => answer,
        }
    }

    /// Answers this replica's share of a question to its service, until the handle is dropped.
    pub fn answer<Q, A, F>(
        &self,
        question: &str,
        answer: impl Fn(Q) -> F + Send + Sync + 'static,
    ) -> AbortOnDropHandle<()>
    where
        Q: DeserializeOwned + Send,
        A: Serialize + Send,
        F: Future<Output = Result<A, Refusal>> + Send,
    {
        self.answer_by_asker(question, move |_, asked| answer(asked))
    }

    /// As [`Self::answer`], with the name of who asks.
    pub fn answer_by_asker<Q, A, F>(
        &self,
        question: &str,
        answer: impl Fn(Name, Q) -> F + Send + Sync + 'static,
    ) -> AbortOnDropHandle<()>
    where
        Q: DeserializeOwned + Send,
        A: Serialize + Send,
        F: Future<Output = Result<A, Refusal>> + Send,
    {
        let bus = self.clone();
        let subject = bus.subjects().ask("*", self.identity().as_str(), question);
        let answering = async move {
            let Ok(share) = bus.share(subject).await else { return };
            let questions = stream::unfold(share, async |mut share| Some((share.next().await?, share)));
            let serve = async |message| {
                let Some((asker, reply)) = bus.sender_of(&message) else { return };
                let late = |_| Err(Refusal::new(Code::Timeout, "the API server did not answer in time"));
                let answering = async { answer(asker, Self::read(&message)?).await };
                bus.reply(reply, tokio::time::timeout(ANSWER_TIME, answering).await.unwrap_or_else(late))
                    .await;
            };
            questions.for_each_concurrent(AT_ONCE, serve).await;
        };
        Task::spawn("questions", answering).into_handle()
    }
}
