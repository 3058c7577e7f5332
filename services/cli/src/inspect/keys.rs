//! `kubebus keys` and `kubebus retry`: asking a worker's replicas about their keys.

use std::{cmp::Reverse, collections::BTreeSet, fmt, process::ExitCode, time::Duration};

use futures::{StreamExt, future::try_join_all};
use kubebus_bus::{Bus, Error as BusError, protocol_headers, random_id};
use kubebus_protocol::{
    Name, Refusal, Reply, Subjects, Target,
    audit::Record,
    codec,
    guard::OPERATOR,
    keys::{Answer, Choice, KEYS, MAX_LISTED, Question, State, Summary, Trouble},
    member::FAILING,
};
use serde::Serialize;

use super::{
    Common, count,
    print::{Page, age, remark, safe},
    selection::Scope,
    snapshot::{Replica, Service, Snapshot},
    some,
    status::Repeat,
};
use crate::Error;

const ANSWER_TIME: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
#[group(id = "keys")]
pub struct Options {
    /// The worker's name [default: every worker]
    worker: Option<Name>,
    #[command(flatten)]
    scope: Scope,
    /// The most keys to list; those that have been in trouble for longest come first
    #[arg(long, env = "KUBEBUS_KEYS_LIMIT", default_value_t = 50, value_parser = clap::value_parser!(u16).range(1..=MAX_LISTED as i64), value_name = "N")]
    limit: u16,
    #[command(flatten)]
    repeat: Repeat,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
#[group(id = "retry")]
pub struct Retry {
    /// The worker's name
    worker: Name,
    /// The key, as `kubebus keys` shows it. It need not be in trouble [default: every failing or waiting key]
    key: Option<String>,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    bus: kubebus_bus::Options,
}

/// A key in trouble, and who has it.
#[derive(Serialize)]
pub struct Listed {
    pub worker: String,
    pub replica: String,
    #[serde(flatten)]
    pub trouble: Trouble,
}

impl fmt::Display for Listed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Trouble { key, state, attempts, seconds, why, .. } = &self.trouble;
        let attempts = count(*attempts as usize, "attempt");
        write!(
            f,
            "the key {key} of {} has been {} for {} ({attempts}): {why}",
            self.worker,
            state.as_str(),
            age(*seconds)
        )
    }
}

#[derive(Default, Serialize)]
pub struct Listing {
    /// How many keys there are, those that are not listed included.
    pub total: usize,
    pub keys: Vec<Listed>,
    /// The replicas that did not answer.
    pub unanswered: Vec<String>,
}

/// The counts in words, such as `3 failing, 1 hot`; empty if all is well.
pub fn counts(summary: &Summary) -> String {
    let states = State::ALL.into_iter().filter(|state| summary.count(*state) > 0);
    Vec::from_iter(states.map(|state| format!("{} {}", summary.count(state), state.as_str()))).join(", ")
}

/// Sends a question to a worker, and waits for the answer of each of `replicas`.
async fn ask<'a>(
    bus: &Bus,
    worker: &Service,
    replicas: impl Iterator<Item = &'a Replica>,
    subject: fn(&Subjects, &Name) -> String,
    (choice, limit): (Choice, usize),
) -> Result<Listing, BusError> {
    let mut awaited = BTreeSet::from_iter(replicas.map(|replica| replica.id.clone()));
    let mut listing = Listing::default();
    if awaited.is_empty() {
        return Ok(listing);
    }
    let name = worker.name.parse()?;
    let question = Question::new(random_id().parse()?, choice, limit);
    let mut answers =
        bus.client().subscribe(bus.subjects().recorded(&name, &question.id)).await.map_err(BusError::nats)?;
    let body = codec::encode(&question)?.into();
    bus.client()
        .publish_with_headers(subject(bus.subjects(), &name), protocol_headers(None), body)
        .await
        .map_err(BusError::nats)?;
    let deadline = tokio::time::Instant::now() + ANSWER_TIME;
    while !awaited.is_empty()
        && let Ok(Some(message)) = tokio::time::timeout_at(deadline, answers.next()).await
    {
        let answer = codec::decode::<Reply<Answer>>(&message.payload).map(Result::<_, Refusal>::from);
        let Ok(Ok(Answer { replica, total, keys, .. })) = answer else { continue };
        awaited.remove(&replica);
        listing.total += total;
        listing.keys.extend(keys.into_iter().map(|trouble| Listed {
            worker: worker.name.clone(),
            replica: replica.clone(),
            trouble,
        }));
    }
    listing.unanswered = awaited.into_iter().collect();
    Ok(listing)
}

/// The keys in trouble of some workers. A worker whose replicas say that all is well is not asked.
pub async fn list<'a>(
    bus: &Bus,
    workers: impl IntoIterator<Item = &'a Service>,
    choose: impl Fn(&Service) -> Choice,
    limit: usize,
) -> Result<Listing, BusError> {
    let is_troubled =
        |replica: &&Replica| [KEYS, FAILING].iter().any(|key| replica.details.contains_key(*key));
    let mut questions = Vec::new();
    for worker in workers {
        let troubled = Vec::from_iter(worker.running().filter(is_troubled));
        questions.push(ask(bus, worker, troubled.into_iter(), Subjects::keys, (choose(worker), limit)));
    }
    let mut all = Listing::default();
    for listing in try_join_all(questions).await? {
        all.total += listing.total;
        all.keys.extend(listing.keys);
        all.unanswered.extend(listing.unanswered);
    }
    all.keys.sort_by(|a, b| rank(a).cmp(&rank(b)));
    all.keys.truncate(limit);
    Ok(all)
}

fn rank(listed: &Listed) -> impl Ord + '_ {
    (Reverse(listed.trouble.seconds), &listed.worker, &listed.trouble.key)
}

/// The keys in trouble that stand for an object, wait for it, or have made these writes to it.
pub async fn concerning(
    bus: &Bus,
    workers: &[Service],
    object: &Target,
    writes: &[&Record],
) -> Result<Listing, BusError> {
    let choose = |worker: &Service| {
        let own = writes.iter().filter(|write| write.worker.as_str() == worker.name);
        let keys = BTreeSet::from_iter(own.map(|write| write.key.clone())).into_iter().collect();
        Choice { keys, object: Some(object.clone()), ..Choice::default() }
    };
    list(bus, workers, choose, 10).await
}

fn no_answer(replicas: &[String]) -> Option<String> {
    some(replicas, 3).map(|names| {
        format!("{names} did not answer; a replica must be up, on this release's runtime, and have its permissions on NATS")
    })
}

pub async fn run(Options { worker, scope, limit, repeat, common }: Options) -> Result<ExitCode, Error> {
    let bus = common.connect().await?;
    let read = async || {
        let snapshot = Snapshot::of_services(&bus).await?;
        let chosen = match &worker {
            Some(name) => std::slice::from_ref(snapshot.running(name.as_str())?),
            None => &snapshot.services,
        };
        let choose = |_: &Service| Choice { namespace: scope.namespace().into(), ..Choice::default() };
        let mut listing = list(&bus, chosen, choose, limit.into()).await?;
        listing.unanswered.extend(snapshot.unreadable);
        no_answer(&listing.unanswered).inspect(|problem| remark(problem));
        Ok(listing)
    };
    repeat.print(common.output, read, page, |listing| listing.unanswered.is_empty()).await
}

fn page(listing: &Listing) -> Page {
    let mut page = Page::default();
    let rows = listing.keys.iter().map(|Listed { worker, trouble, .. }| {
        let Trouble { key, state, attempts, seconds, why, .. } = trouble;
        [worker.clone(), key.clone(), state.as_str().into(), attempts.to_string(), age(*seconds), why.clone()]
    });
    page.table(["WORKER", "KEY", "STATE", "ATTEMPTS", "FOR", "WHY"], rows);
    if listing.total > listing.keys.len() {
        page.line(format_args!(
            "and {} more; raise --limit, or choose a namespace",
            listing.total - listing.keys.len()
        ));
    } else if listing.total == 0 && listing.unanswered.is_empty() {
        page.line("No key is failing, waiting or hot.");
    }
    page
}

pub async fn retry(Retry { worker, key, scope, bus }: Retry) -> Result<ExitCode, Error> {
    let bus = Bus::connect_once(&bus, OPERATOR).await?;
    let snapshot = Snapshot::of_services(&bus).await?;
    let service = snapshot.running(worker.as_str())?;
    if service.shards.is_none() {
        return Err(
            format!("{worker} has no keys; `kubebus status` shows shards for the workers that do").into()
        );
    }
    let key = key.map(|key| match scope.namespace() {
        namespace if namespace.is_empty() || key.contains('/') => key,
        namespace => format!("{namespace}/{key}"),
    });
    let choice = Choice {
        keys: Vec::from_iter(key.clone()),
        namespace: scope.namespace().into(),
        ..Choice::default()
    };
    let woken = ask(&bus, service, service.running(), Subjects::retry, (choice, 0)).await?;
    match (no_answer(&woken.unanswered), key, woken.total) {
        (_, Some(key), 1..) => println!("{worker} runs {} now", safe(&key)),
        (Some(problem), _, total) => {
            return Err(format!("{worker} runs {} now, but {problem}", count(total, "key")).into());
        }
        (None, Some(key), _) => {
            return Err(format!("{worker} has no key {key:?}; most keys are NAMESPACE/NAME").into());
        }
        (None, None, 0) => println!("{worker} has no failing or waiting key"),
        (None, None, total) => println!(
            "{worker} runs {} now; `kubebus keys {worker}` shows which still fail",
            count(total, "key")
        ),
    }
    if let Some(hold) = snapshot.guards.holds.get(&worker) {
        remark(hold.explain(&worker));
    }
    Ok(ExitCode::SUCCESS)
}
