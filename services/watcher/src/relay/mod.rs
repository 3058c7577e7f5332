//! Keeps one feed's stream equal to the cluster.
//!
//! [`machine`] has the states and decides what comes next. This module does the work of each state, and
//! [`output`] writes to the stream.

mod machine;
mod output;
mod pages;

use std::{convert::Infallible, time::Duration};

use kubebus_bus::{Backoff, Claim, delay_after, feed::MAX_BATCH};
use kubebus_kube::{Api, Failure, Found};
use kubebus_protocol::{Feed, FeedState};
use kubebus_telemetry::metrics;
use tokio::time::{Instant, sleep, timeout};

use self::{
    machine::{Machine, Outcome, State},
    output::Output,
    pages::Pages,
};
use crate::{
    misspelling::{Verdict, is_built_in, judge},
    room::Room,
    source::{Event, Source},
    wants::Wanted,
};

const DISCOVERY_POLL: Duration = Duration::from_secs(1);
/// How long a renewed watch is given to refuse its version.
const REFUSAL_TIME: Duration = Duration::from_millis(250);
/// How long a kind must stay absent before a feed that has objects is emptied. A kind that is removed loses
/// its objects first, so this more likely means one API server of several that has not finished starting.
const ABSENCE_TO_EMPTY: Duration = Duration::from_secs(10);
/// The first and the longest wait before a feed that did not fit is listed again.
const NO_ROOM_WAITS: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(300)];

metrics::declare! { LISTINGS = counter("kubebus.feed.listings", "Complete listings of a feed"); }

#[derive(Debug, thiserror::Error)]
enum Error {
    /// It ends the relay, and the feed is taken anew.
    #[error(transparent)]
    Bus(#[from] kubebus_bus::Error),
    /// It is an outcome like any other, for the machine to judge.
    #[error(transparent)]
    Api(#[from] Failure),
}

/// Relays a feed until it is dropped. After any failure of the bus it takes the stream again.
pub(crate) async fn run(api: Api, room: Room, claim: Claim, wanted: Wanted) {
    let mut backoff = Backoff::up_to(Duration::from_secs(3));
    let mut reported = String::new();
    let mut evictions = 0;
    loop {
        let began = Instant::now();
        let Err(error) = match Output::take(&room, &claim, &wanted).await {
            Ok(output) => Relay { api: &api, feed: &wanted.feed, output }.run().await,
            Err(error) => Err(error),
        };
        if began.elapsed() > NO_ROOM_WAITS[1] {
            evictions = 0;
        }
        if let Some(why) = room.shortage(&wanted.feed.id(), &error).await {
            evictions += 1;
            let wait = delay_after(evictions, NO_ROOM_WAITS[0], NO_ROOM_WAITS[1], 0.0);
            tracing::warn!(feed = %wanted.feed, "{why}; trying again in {wait:?}");
            let until = Instant::now() + wait;
            while stay_empty(&room, &claim, &wanted, why.clone(), until).await.is_err() {
                backoff.wait().await;
            }
            continue;
        }
        if began.elapsed() > Duration::from_secs(10) {
            backoff.reset();
            reported.clear();
        }
        if std::mem::replace(&mut reported, error.to_string()) != reported {
            tracing::warn!(feed = %wanted.feed, "cannot publish, starting over: {error}");
        }
        backoff.wait().await;
    }
}

/// Frees a feed's space, and tells its consumers `why` it is unknown.
async fn stay_empty(
    room: &Room,
    claim: &Claim,
    wanted: &Wanted,
    why: String,
    until: Instant,
) -> Result<(), kubebus_bus::Error> {
    if Instant::now() >= until {
        return Ok(());
    }
    room.bus.delete_stream(&room.bus.subjects().feed_stream(&wanted.feed.id())).await?;
    let mut output = Output::take(room, claim, wanted).await?;
    output.declare(FeedState::Syncing, why).await?;
    output.marking(tokio::time::sleep_until(until)).await
}

struct Relay<'a> {
    api: &'a Api,
    feed: &'a Feed,
    output: Output<'a>,
}

impl Relay<'_> {
    async fn run(mut self) -> Result<Infallible, kubebus_bus::Error> {
        let mut machine = Machine::new(Instant::now());
        let mut state = State::Discovering;
        loop {
            let worked = match &state {
                State::Discovering => self.discover().await,
                State::Absent => self.await_installation().await,
                State::Listing(source) => self.list(source).await,
                State::Watching { source, renewed } => self.watch(source, *renewed).await,
                State::Checking(source) => self.check(source).await,
            };
            let outcome = match worked {
                Ok(outcome) => outcome,
                Err(Error::Api(failure)) => Outcome::Failed(failure),
                Err(Error::Bus(error)) => return Err(error),
            };
            let step = machine.step(state, outcome, self.is_live(), Instant::now());
            if let Some((state, detail)) = step.declare {
                self.output.declare(state, detail).await?;
            }
            if !step.wait.is_zero() {
                self.output.marking(sleep(step.wait)).await?;
            }
            state = step.next;
        }
    }

    fn is_live(&self) -> bool {
        self.output.mark.state == FeedState::Live
    }

    /// Awaits a call to the API server, and keeps the marks going meanwhile.
    async fn ask<T>(&mut self, call: impl Future<Output = Result<T, Failure>>) -> Result<T, Error> {
        let answer = self.output.marking(call).await?;
        Ok(answer?)
    }

    async fn discover(&mut self) -> Result<Outcome<Source>, Error> {
        let Self { api, feed, .. } = *self;
        Ok(match self.ask(api.find(&feed.group, &feed.version, &feed.kind)).await? {
            Found::Served(resource) if !resource.namespaced && !feed.namespace.is_empty() => {
                Outcome::Unusable(FeedState::Forbidden, format!("{} is not namespaced", feed.kind_name()))
            }
            Found::Served(resource) => {
                Outcome::Served(Source { api: api.clone(), feed: feed.clone(), resource })
            }
            Found::Elsewhere(served) => Outcome::Unusable(
                FeedState::Syncing,
                format!("the cluster serves {served}, but not {}", feed.version),
            ),
            Found::Absent => Outcome::NotInstalled,
        })
    }

    async fn await_installation(&mut self) -> Result<Outcome<Source>, Error> {
        let Self { api, feed, .. } = *self;
        let groups = match self.ask(api.groups()).await {
            // Only a suggestion would be lost.
            Err(Error::Api(_)) if !is_built_in(&feed.group) => Vec::new(),
            groups => groups?,
        };
        let detail = match judge(&groups, feed) {
            Verdict::Misspelt(why) => return Ok(Outcome::Unusable(FeedState::Forbidden, why)),
            Verdict::Absent(detail) => detail,
        };
        let stored = self.output.begin_listing().await?;
        let doubted_until = Instant::now() + ABSENCE_TO_EMPTY;
        while !stored.is_empty() && Instant::now() < doubted_until {
            self.output.marking(sleep(DISCOVERY_POLL)).await?;
            if self.ask(api.find(&feed.group, &feed.version, &feed.kind)).await? != Found::Absent {
                return Ok(Outcome::Done);
            }
        }
        self.output.publish_deletions(stored).await?;
        self.output.declare(FeedState::NotServed, detail).await?;
        while self.ask(api.look_up(&feed.group, &feed.version, &feed.kind)).await? == Found::Absent {
            self.output.marking(sleep(DISCOVERY_POLL)).await?;
        }
        Ok(Outcome::Done)
    }

    async fn list(&mut self, source: &Source) -> Result<Outcome<Source>, Error> {
        let mut pages = Pages::of(source);
        let mut page = self.ask(pages.next()).await?;
        let mut unlisted = self.output.begin_listing().await?;
        loop {
            page.objects.retain(|listed| {
                let stored = unlisted.remove(&(listed.namespace.clone(), listed.name.clone()));
                !stored.is_some_and(|stored| stored.is(listed))
            });
            self.output.publish(page.objects).await?;
            if page.is_last {
                break;
            }
            page = self.ask(pages.next()).await?;
        }
        self.output.publish_deletions(unlisted).await?;
        self.output.mark.resource_version = page.resource_version;
        self.output.mark.api_version = source.resource.api_version.clone();
        LISTINGS.add(1, &self.output.labels);
        Ok(Outcome::Done)
    }

    async fn check(&mut self, source: &Source) -> Result<Outcome<Source>, Error> {
        let Self { api, feed, .. } = *self;
        if feed.version.is_empty() {
            let found = self.ask(api.look_up(&feed.group, "", &feed.kind)).await?;
            if !matches!(found, Found::Served(now) if now.api_version == source.resource.api_version) {
                return Ok(Outcome::Outdated);
            }
        }
        let version = self.output.mark.resource_version.clone();
        let outdated = self.output.has_lost_messages().await? || self.ask(source.is_behind(&version)).await?;
        Ok(if outdated { Outcome::Outdated } else { Outcome::Done })
    }

    async fn watch(&mut self, source: &Source, renewed: bool) -> Result<Outcome<Source>, Error> {
        let version = self.output.mark.resource_version.clone();
        let mut watch = self.ask(source.watch(&version)).await?;
        let mut events = Vec::new();
        // The server opens a watch from an expired version, and refuses it in the first event. Without this
        // wait, the feed would be live for a moment while it is far behind.
        if renewed && !self.is_live() {
            _ = timeout(REFUSAL_TIME, watch.events.recv_many(&mut events, MAX_BATCH)).await;
        }
        loop {
            self.publish_events(std::mem::take(&mut events)).await?;
            self.output.declare(FeedState::Live, String::new()).await?;
            if self.output.marking(watch.events.recv_many(&mut events, MAX_BATCH)).await? == 0 {
                return Ok(Outcome::Done);
            }
        }
    }

    /// Publishes the changes, and moves the feed's version past them. A failure is always the last event.
    async fn publish_events(&mut self, events: Vec<Event>) -> Result<(), Error> {
        let mut changes = Vec::new();
        let mut in_transit = Vec::new();
        let mut version = self.output.mark.resource_version.clone();
        let mut ended = Ok(());
        for event in events {
            match event {
                Event::Change(change, transit) => {
                    version.clone_from(&change.resource_version);
                    changes.push(*change);
                    in_transit.push(transit);
                }
                Event::Bookmark(reached) => version = reached,
                Event::Failed(failure) => ended = Err(failure.into()),
            }
        }
        self.output.publish(changes).await?;
        self.output.mark.resource_version = version;
        ended
    }
}
