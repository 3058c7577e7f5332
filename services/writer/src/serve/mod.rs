//! The writer's subscriptions: intents, which go to the pipeline, and workers' requests for a bucket.

mod intake;

use std::{sync::Arc, time::Duration};

use async_nats::{Message, Subscriber};
use futures::{FutureExt, StreamExt};
use kubebus_bus::{Bucket, Bus, Error, Share};
use kubebus_protocol::{Code, Done, Refusal};
use tokio::{sync::Semaphore, task::unconstrained, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::intake::Intake;
use crate::{pipeline::Pipeline, queue, record::telemetry};

/// How long intents in flight may go on after a shutdown.
const DRAIN_TIME: Duration = Duration::from_secs(15);
/// How many arrivals are queued or turned away before the next intent is read.
const TAKEN_AT_ONCE: usize = 1024;
const ENROLMENTS_AT_ONCE: usize = 16;

pub(crate) struct Server {
    bus: Bus,
    pipeline: Arc<Pipeline>,
    intents: Share,
    intake: Intake,
    enrolments: Subscriber,
    enrolling: Arc<Semaphore>,
    tasks: TaskTracker,
}

impl Server {
    /// Joins the queue group, in which NATS gives each message to one replica.
    pub async fn subscribe(bus: Bus, pipeline: Arc<Pipeline>) -> Result<Self, Error> {
        // Making a bucket needs no API server, so a replica that is off duty does it too.
        let enrolments =
            bus.client().queue_subscribe(bus.subjects().scoped("enrol.*"), "writer".into()).await;
        Ok(Self {
            intents: bus.share(bus.subjects().scoped("write.*")).await?,
            intake: Intake::default(),
            enrolments: enrolments.map_err(Error::nats)?,
            enrolling: Arc::new(Semaphore::new(ENROLMENTS_AT_ONCE)),
            tasks: TaskTracker::new(),
            bus,
            pipeline,
        })
    }

    pub async fn serve(&mut self, shutdown: &CancellationToken) {
        loop {
            tokio::select! {
                Some(message) = self.intents.next() => self.take_in(message).await,
                () = std::future::ready(()), if !self.intake.is_empty() => {}
                Some(message) = self.enrolments.next() => self.enrol(message).await,
                () = shutdown.cancelled() => return,
            }
            for _ in 0..TAKEN_AT_ONCE {
                let Some(Some(message)) = unconstrained(self.intents.next()).now_or_never() else { break };
                self.take_in(message).await;
            }
            if let Some(message) = self.intake.pop() {
                self.pipeline.accept(message, &self.tasks).await;
            }
            tokio::task::consume_budget().await;
        }
    }

    /// Queues a message, or refuses it unread if its worker sends faster than the writer can read.
    async fn take_in(&mut self, message: Message) {
        let Some(surplus) = self.intake.push(message) else { return };
        telemetry::dropped(1, Code::Busy.as_str());
        if let Some((worker, reply_to)) = self.bus.sender_of(&surplus) {
            self.bus.reply::<Done>(reply_to, Err(queue::full(&worker))).await;
        }
    }

    /// Makes a worker's bucket, as workers may create nothing on NATS themselves.
    async fn enrol(&self, message: Message) {
        let Some((worker, reply_to)) = self.bus.sender_of(&message) else { return };
        let busy = |_| Refusal::new(Code::Busy, "the writer is making other buckets");
        let admitted = Bus::read::<Done>(&message).and(self.pipeline.policy.check_enrolment(&worker));
        match admitted.and_then(|()| self.enrolling.clone().try_acquire_owned().map_err(busy)) {
            Ok(permit) => {
                let bus = self.bus.clone();
                self.tasks.spawn(async move {
                    let made = Bucket::of(&bus, &worker).ensure().await.map(|()| Done::default());
                    bus.reply(reply_to, made.map_err(|error| Refusal::new(Code::Unavailable, error))).await;
                    drop(permit);
                });
            }
            Err(refusal) => self.bus.reply::<Done>(reply_to, Err(refusal)).await,
        }
    }

    /// Waits for the intents in flight. With `take_the_rest`, what NATS has already routed here is answered
    /// too, so that a rolling restart costs workers no timeout.
    pub async fn stop(self, take_the_rest: bool) {
        let Self { pipeline, intents, mut intake, enrolments, tasks, .. } = self;
        drop(enrolments);
        if take_the_rest {
            let taking = async {
                let sent_here = intents.finish().await;
                let mut rest = futures::stream::iter(std::iter::from_fn(|| intake.pop())).chain(sent_here);
                while let Some(message) = rest.next().await {
                    pipeline.accept(message, &tasks).await;
                }
            };
            _ = timeout(Duration::from_secs(1), taking).await;
        }
        tasks.close();
        _ = timeout(DRAIN_TIME, tasks.wait()).await;
    }
}
