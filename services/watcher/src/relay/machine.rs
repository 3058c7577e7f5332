//! The relay's states, and what follows from each outcome. No I/O.
//!
//! ```text
//!                 served                 listed              ended, or a blip
//! Discovering ──────────────► Listing ─────────► Watching ─────────────────► Checking
//!   ▲     │ absent                                   ▲      can continue        │
//!   │     ▼                                          └──────────────────────────┤
//!   ├── Absent (until the kind is installed)                                    │ cannot continue
//!   └───────────────────────────────────────────────────────────────────────────┘
//! ```
//!
//! Any other failure of the API server, in any state, leads back to `Discovering` after a wait.

use std::time::Duration;

use kubebus_bus::delay_after;
use kubebus_kube::Failure;
use kubebus_protocol::FeedState;
use tokio::time::Instant;

/// After an outage longer than this the feed is listed again, so that it is not live while far behind.
const RESUME_WITHIN: Duration = Duration::from_secs(10);
/// A watch that ends sooner than this is not renewed at once, so that a broken server makes no busy loop.
const HEALTHY_WATCH: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const PAGE_RETRIES: u32 = 6;

/// What the relay is doing. `S` is where the kind is served.
#[derive(Debug, PartialEq)]
pub(super) enum State<S> {
    /// Asking the API server whether and where it serves the kind.
    Discovering,
    /// The kind is not installed. The feed is emptied, and discovery is asked again and again.
    Absent,
    /// Listing the objects, and publishing those that differ from the stream.
    Listing(S),
    /// Publishing the events of one watch. It is `renewed` unless it is the first after a listing.
    Watching { source: S, renewed: bool },
    /// Finding out whether a new watch may go on from where the last one ended.
    Checking(S),
}

/// How the work of a state ended.
pub(super) enum Outcome<S> {
    /// Discovery found the kind.
    Served(S),
    /// Discovery found no such kind.
    NotInstalled,
    /// Discovery found the kind, but not as the feed asks for it. Consumers are told why.
    Unusable(FeedState, String),
    /// The state's work is done: the kind is installed, the listing is published, the watch has ended, or
    /// the check has passed.
    Done,
    /// A watch cannot go on from the last version: etcd was restored, the preferred version has changed, or
    /// the stream has lost messages.
    Outdated,
    Failed(Failure),
}

/// What the relay must do next, in this order.
#[derive(Debug, PartialEq)]
pub(super) struct Step<S> {
    /// The feed's new state and its detail, for a mark.
    pub declare: Option<(FeedState, String)>,
    pub wait: Duration,
    pub next: State<S>,
}

/// Spaces out the attempts at one thing.
struct Attempts {
    began: Instant,
    failures: u32,
}

impl Attempts {
    /// Counts a failure, and gives the wait before the next attempt: `asked`, and then a backoff.
    fn fail(&mut self, now: Instant, asked: Duration, ceiling: Duration) -> Duration {
        self.failures = self.failures.saturating_add(1);
        let wait = asked + delay_after(self.failures, Duration::from_millis(100), ceiling, 0.5);
        self.began = now + wait;
        wait
    }
}

/// What the transitions depend on besides the state: how long things have gone well or badly.
pub(super) struct Machine {
    /// From discovery on.
    rounds: Attempts,
    watches: Attempts,
    last_live: Instant,
    /// The listings since the last healthy watch. A listing is costly, so these are spaced out further.
    listings: u32,
    /// Whether this round got as far as a listing.
    has_listed: bool,
}

impl Machine {
    pub fn new(now: Instant) -> Self {
        let [rounds, watches] = [(); 2].map(|()| Attempts { began: now, failures: 0 });
        Self { rounds, watches, last_live: now, listings: 0, has_listed: false }
    }

    /// `is_live` says whether the feed's last mark called it live.
    pub fn step<S>(&mut self, state: State<S>, outcome: Outcome<S>, is_live: bool, now: Instant) -> Step<S> {
        if is_live {
            self.last_live = now;
        }
        match state {
            State::Listing(_) if matches!(outcome, Outcome::Done) => {
                self.listings = self.listings.saturating_add(1);
                self.has_listed = true;
            }
            State::Watching { .. } if is_live && now - self.watches.began > HEALTHY_WATCH => {
                self.listings = 0
            }
            _ => {}
        }
        let go = |next| Step { declare: None, wait: Duration::ZERO, next };
        match (state, outcome) {
            (_, Outcome::Served(source)) => go(State::Listing(source)),
            (_, Outcome::NotInstalled) => go(State::Absent),
            (State::Listing(source), Outcome::Done) => {
                self.watches = Attempts { began: now, failures: 0 };
                self.last_live = now;
                go(State::Watching { source, renewed: false })
            }
            (State::Watching { source, .. }, Outcome::Done) if now - self.watches.began > HEALTHY_WATCH => {
                self.watches = Attempts { began: now, failures: 0 };
                go(State::Checking(source))
            }
            (State::Watching { source, .. }, Outcome::Done) => self.resume(source, None, now),
            (State::Checking(source), Outcome::Done) => go(State::Watching { source, renewed: true }),
            (State::Watching { source, .. } | State::Checking(source), Outcome::Failed(failure))
                if is_blip(&failure) && now - self.last_live < RESUME_WITHIN =>
            {
                self.resume(source, Some(&failure), now)
            }
            (_, Outcome::Failed(failure)) => self.start_over(reported(&failure), asked_wait(&failure), now),
            (_, Outcome::Unusable(state, why)) => self.start_over((state, why), Duration::ZERO, now),
            (State::Discovering | State::Absent, Outcome::Done) | (_, Outcome::Outdated) => {
                self.start_over((FeedState::Syncing, "listing".into()), Duration::ZERO, now)
            }
        }
    }

    fn resume<S>(&mut self, source: S, failure: Option<&Failure>, now: Instant) -> Step<S> {
        let wait =
            self.watches.fail(now, failure.map(asked_wait).unwrap_or_default(), Duration::from_secs(2));
        Step { declare: failure.map(reported), wait, next: State::Checking(source) }
    }

    fn start_over<S>(&mut self, declare: (FeedState, String), mut asked: Duration, now: Instant) -> Step<S> {
        if std::mem::take(&mut self.has_listed) && self.listings > 0 {
            asked = asked.max(delay_after(self.listings, Duration::from_secs(1), LONGEST_WAIT, 0.1));
        }
        if now + asked - self.rounds.began > RESUME_WITHIN {
            self.rounds.failures = 0;
        }
        let wait = self.rounds.fail(now, asked, Duration::from_secs(5));
        Step { declare: Some(declare), wait, next: State::Discovering }
    }
}

/// The wait before a page that has failed this often is asked for again; `None` if the listing must start over.
pub(super) fn page_retry(failure: &Failure, failures: u32) -> Option<Duration> {
    let backoff = delay_after(failures, Duration::from_millis(200), Duration::from_secs(5), 0.5);
    let may_pass = is_blip(failure) || matches!(failure, Failure::Timeout);
    (may_pass && failures <= PAGE_RETRIES).then(|| asked_wait(failure).max(backoff))
}

/// Whether a watch may go on from its version after this. After a timeout it is already far behind.
fn is_blip(failure: &Failure) -> bool {
    matches!(failure, Failure::Unreachable(_)) || matches!(failure.code(), 429 | 500..)
}

/// What consumers are told of a failure.
fn reported(failure: &Failure) -> (FeedState, String) {
    let lasting = matches!(failure.code(), 400 | 403 | 405);
    (if lasting { FeedState::Forbidden } else { FeedState::Syncing }, failure.to_string())
}

fn asked_wait(failure: &Failure) -> Duration {
    let Failure::Refused(status) = failure else { return Duration::ZERO };
    status.retry_after.unwrap_or_default().min(LONGEST_WAIT)
}

#[cfg(test)]
#[path = "machine_tests.rs"]
mod tests;
