//! Posting the log's events to a webhook: [`lanes`] says which are due, and [`endpoint`] posts one.

mod endpoint;
mod lanes;

use std::time::Duration;

pub(crate) use endpoint::{Endpoint, Options};
use futures::{StreamExt, stream::FuturesUnordered};
use kubebus_bus::{Claim, Error, Replay, Start, Task, header};
use kubebus_protocol::header::TRACEPARENT;
use kubebus_telemetry::metrics::{self, KeyValue};
pub(crate) use lanes::{Cursor, Lanes};
use parking_lot::Mutex;
use tokio::time::{Instant, interval, sleep_until};
use tokio_util::sync::CancellationToken;

use self::endpoint::{Failure, Kind};
use crate::{Subscription, event::split_subject};

/// How long no post may reach the webhook before this replica lets another try, and for how long it then does.
const UNREACHED_FOR: Duration = Duration::from_secs(30);

metrics::declare! { POSTS = counter("kubebus.subscription.posts", "Attempts to post an event to the webhook"); }

/// Posts events until `stop`, and then waits for the posts in flight.
pub(crate) async fn deliver(
    subscription: &Subscription,
    claim: &Claim,
    lanes: &Mutex<Lanes>,
    stop: &CancellationToken,
) -> Result<(), Error> {
    let Some(endpoint) = &subscription.endpoint else {
        stop.cancelled().await;
        return Ok(());
    };
    let stream = subscription.log_stream();
    let start = Start::After(lanes.lock().cursor().first_unposted() - 1);
    let mut replay = Replay::headers_at(&subscription.bus, &stream, start).await?;
    let mut posts = FuturesUnordered::new();
    let mut reports = interval(Duration::from_secs(1));
    let mut reach = Reach { subscription, failing_since: None };
    while !stop.is_cancelled() || !posts.is_empty() {
        let may_post = !stop.is_cancelled() && claim.is_acting();
        while let Some(due) = may_post.then(|| lanes.lock().take_due(Instant::now())).flatten() {
            let stream = &stream;
            posts.push(async move { (post(subscription, endpoint, stream, due.sequence).await, due) });
        }
        let (may_read, retry_at) = {
            let lanes = lanes.lock();
            (lanes.may_read(), lanes.next_retry().filter(|_| may_post))
        };
        tokio::select! {
            delivery = replay.next(), if may_read => match delivery? {
                Some(delivery) => lanes.lock().read(delivery.sequence, split_subject(&delivery.subject).1),
                // A server that is behind the others is silent too, so the stream's leader is asked.
                None if lanes.lock().is_resuming() => {
                    let first = subscription.bus.stream_info(&stream).await?.state.first_sequence;
                    lanes.lock().log_begins_at(first);
                }
                None => {}
            },
            Some((outcome, due)) = posts.next() => {
                let outcome = outcome?;
                reach.note(&outcome);
                if let Some(stuck) = lanes.lock().finish(due, outcome, Instant::now()) {
                    tracing::warn!("the webhook has not accepted {stuck}");
                }
            }
            () = sleep_until(retry_at.unwrap_or_else(Instant::now)), if retry_at.is_some() => {}
            _ = reports.tick() => {
                let last = subscription.seen.lock().sequence;
                let backlog = lanes.lock().backlog(last);
                subscription.report.lock().webhook = Some(backlog);
            }
            () = stop.cancelled(), if !stop.is_cancelled() => {}
        }
    }
    Ok(())
}

/// Posts the event at `sequence`. One that has left the log counts as done, since a gap tells of it.
async fn post(
    subscription: &Subscription,
    endpoint: &Endpoint,
    stream: &str,
    sequence: u64,
) -> Result<Result<(), Failure>, Error> {
    let event = subscription.bus.first_from(stream, sequence, ">").await?;
    let Some(event) = event.filter(|event| event.sequence == sequence) else {
        // A server that is behind the others would give the same answer.
        let has_left = subscription.bus.stream_info(stream).await?.state.first_sequence > sequence;
        return if has_left { Ok(Ok(())) } else { Err(Error::Broken("the log lacks an event")) };
    };
    let outcome = endpoint.post(event.payload, header(Some(&event.headers), TRACEPARENT)).await;
    let word = outcome.as_ref().map_or_else(|failure| failure.kind.into(), |()| "accepted");
    POSTS.add(1, &[subscription.label(), KeyValue::new("outcome", word)]);
    Ok(outcome)
}

/// Gives up the log if this replica cannot reach the webhook, as the fault may be in its own network or files.
struct Reach<'a> {
    subscription: &'a Subscription,
    failing_since: Option<Instant>,
}

impl Reach<'_> {
    fn note(&mut self, outcome: &Result<(), Failure>) {
        match outcome.as_ref().err().filter(|failure| failure.kind == Kind::Unreachable) {
            Some(failure)
                if self.failing_since.get_or_insert_with(Instant::now).elapsed() > UNREACHED_FOR =>
            {
                self.failing_since = None;
                self.subscription.member.impair(format!("it cannot reach the webhook: {}", failure.why));
                let member = self.subscription.member.clone();
                *self.subscription.resting.lock() = Some(Task::spawn("rest", async move {
                    tokio::time::sleep(UNREACHED_FOR).await;
                    member.warm();
                }));
            }
            Some(_) => {}
            None => self.failing_since = None,
        }
    }
}
