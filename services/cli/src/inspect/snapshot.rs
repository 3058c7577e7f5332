//! The state of a system, read from the bus. It is the JSON of `kubebus status`.

use std::{collections::BTreeMap, time::Duration};

use futures::StreamExt;
use kubebus_bus::{Bucket, Bus, Error, StreamInfo};
use kubebus_protocol::{
    ClaimEntry, Feed, Mark, MemberEntry, MemberState, Name, codec,
    feed::{DOES_NOT_FIT, STALL_AFTER},
    guard::Report,
    inspect::{TRAFFIC, Traffic},
    keys::{KEYS, Summary},
    member::{CLAIM_PREFIX, IMPAIRED, MEMBER_PREFIX},
    pool,
    shard::{SHARDS, claim_name},
};
use kubebus_runtime::election::PoolStatus;
use serde::Serialize;

use super::{
    some,
    streams::{self, Streams},
    subscriptions::Subscription,
};

pub const CORE: [&str; 2] = ["watcher", "writer"];
const SHADOW_PREFIX: &str = "shadow.member.";
const AT_ONCE: usize = 16;

#[derive(Default, Serialize)]
pub struct Snapshot {
    pub cluster: String,
    pub services: Vec<Service>,
    pub feeds: Vec<FeedStatus>,
    pub subscriptions: Vec<Subscription>,
    pub pools: Vec<PoolStatus>,
    pub guards: Report,
    /// What could not be read, and why.
    pub unreadable: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct Service {
    pub name: String,
    pub replicas: Vec<Replica>,
    /// How many shards are owned by replicas that are not silent; `None` for a service that has none.
    pub shards: Option<usize>,
    /// The id of each shard's owner, by its number; empty for one that has none.
    #[serde(skip)]
    pub owners: Vec<String>,
    pub last_minute: Traffic,
    pub keys: Summary,
}

#[derive(Serialize)]
pub struct Replica {
    pub id: String,
    pub version: String,
    pub state: State,
    /// Its shards, or a watcher's feeds.
    pub claims: usize,
    #[serde(skip)]
    pub details: BTreeMap<String, String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Active,
    /// It is loading its caches, or is impaired.
    Cold,
    /// Its timeout has passed, and no other replica has revoked it.
    Silent,
    Shadow,
}

#[derive(Default, Serialize)]
pub struct FeedStatus {
    pub id: String,
    pub feed: Feed,
    pub state: &'static str,
    pub detail: String,
    pub objects: u64,
    /// It counts from when the watcher took the feed, so only its growth means anything.
    #[serde(skip)]
    pub changes: u64,
    pub mark_age_seconds: Option<f64>,
    /// The messages that its slowest reader has yet to be sent.
    pub lag: u64,
    pub readers: Vec<String>,
}

impl State {
    pub fn word(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::Cold => "cold",
            Self::Silent => "silent",
            Self::Shadow => "shadow",
        }
    }
}

impl Service {
    pub fn replicas_in(&self, state: State) -> impl Iterator<Item = &Replica> {
        self.replicas.iter().filter(move |replica| replica.state == state)
    }

    pub fn running(&self) -> impl Iterator<Item = &Replica> {
        self.replicas_in(State::Active).chain(self.replicas_in(State::Cold))
    }
}

impl FeedStatus {
    /// An eviction takes a feed's readers along with its stream.
    pub fn is_wanted(&self) -> bool {
        !self.readers.is_empty() || self.detail.contains(DOES_NOT_FIT)
    }

    pub fn name(&self) -> String {
        format!("{}{}", self.feed, if self.feed.metadata_only { " (metadata)" } else { "" })
    }
}

enum Part {
    Service(Service),
    Feed(Box<FeedStatus>),
    Subscription(Box<Subscription>),
}

impl Snapshot {
    pub async fn now(bus: &Bus) -> Result<Self, Error> {
        Ok(Self::read(bus, &streams::list(bus).await?).await)
    }

    /// As [`Self::now`], without feeds and subscriptions, which take longer to read.
    pub async fn of_services(bus: &Bus) -> Result<Self, Error> {
        Ok(Self::read(bus, &streams::buckets(bus).await?).await)
    }

    /// The service of that name, or an error that names those which exist.
    pub fn named(&self, name: &str) -> Result<&Service, String> {
        self.services.iter().find(|found| found.name == name).ok_or_else(|| {
            let names = some(self.services.iter().map(|found| &found.name), 20).unwrap_or_default();
            format!("nothing named {name} has run lately; there are {names}")
        })
    }

    /// As [`Self::named`], if it has a replica.
    pub fn running(&self, name: &str) -> Result<&Service, String> {
        Some(self.named(name)?)
            .filter(|found| found.running().count() > 0)
            .ok_or(format!("no replica of {name} is running"))
    }

    /// Leaves only one service, with its feeds, its subscription, its hold and its fights.
    pub fn narrow(&mut self, name: &str) {
        self.services.retain(|service| service.name == name);
        self.feeds.retain(|feed| name == "watcher" || feed.readers.iter().any(|reader| reader == name));
        self.subscriptions.retain(|subscription| subscription.name == name);
        self.pools.retain(|pool| name == pool::SERVICE || name.strip_prefix("pool-") == Some(&pool.pool));
        self.guards.holds.retain(|worker, _| name == "writer" || worker.as_str() == name);
        self.guards.fights.retain(|fight| name == "writer" || fight.worker.as_str() == name);
    }

    /// The subscription of that name, or an error that names those which exist.
    pub fn subscription(&self, name: &str) -> Result<&Subscription, String> {
        self.subscriptions.iter().find(|found| found.name == name).ok_or_else(|| {
            let names = some(self.subscriptions.iter().map(|found| &found.name), 20);
            let hint =
                names.map_or("`kubebus subscribe` makes one".into(), |names| format!("there are {names}"));
            format!("there is no subscription named {name}; {hint}")
        })
    }

    /// One stream that cannot be read does not hide the others.
    pub async fn read(bus: &Bus, streams: &Streams) -> Self {
        let mut all = Self { cluster: bus.subjects().cluster().to_string(), ..Self::default() };
        all.unreadable.extend(streams.missing.iter().map(|name| format!("{name}: no server answers for it")));
        let reads =
            streams.found.iter().map(async |stream| (&stream.info.config.name, part(bus, stream).await));
        for (name, part) in futures::stream::iter(reads).buffered(AT_ONCE).collect::<Vec<_>>().await {
            match part {
                Ok(Some(Part::Service(service))) => all.services.push(service),
                Ok(Some(Part::Feed(feed))) => all.feeds.push(*feed),
                Ok(Some(Part::Subscription(subscription))) => all.subscriptions.push(*subscription),
                Ok(None) | Err(Error::NoStream) => {}
                Err(error) => all.unreadable.push(format!("{name}: {error}")),
            }
        }
        match kubebus_runtime::election::pools(bus).await {
            Ok(pools) => all.pools = pools,
            Err(error) => all.unreadable.push(format!("pools: {error}")),
        }
        all.service("watcher");
        let writers = Vec::from_iter(all.service("writer").running().map(|writer| writer.details.clone()));
        all.guards = Report::merged(&writers);
        // One that cannot reach the API server cannot read the holds either, which is no problem of its own.
        all.guards.problem =
            Report::merged(writers.iter().filter(|details| !details.contains_key(IMPAIRED))).problem;
        for text in writers.iter().filter_map(|details| details.get(TRAFFIC)) {
            for (worker, traffic) in
                serde_json::from_str::<BTreeMap<String, Traffic>>(text).unwrap_or_default()
            {
                all.service(&worker).last_minute.add(&traffic);
            }
        }
        all.subscriptions.sort_by(|a, b| a.name.cmp(&b.name));
        for subscription in &mut all.subscriptions {
            all.services
                .iter()
                .find(|service| service.name == subscription.name)
                .inspect(|service| subscription.hear(service));
            // It reads the feed itself only now and then, and otherwise its history.
            let feed =
                all.feeds.iter_mut().find(|feed| feed.id == subscription.definition.feed.id().as_str());
            if let Some(feed) =
                feed.filter(|feed| subscription.replicas > 0 && !feed.readers.contains(&subscription.name))
            {
                feed.readers.push(subscription.name.clone());
            }
        }
        all.services.sort_by_key(|service| (!CORE.contains(&service.name.as_str()), service.name.clone()));
        all.feeds.sort_by_key(FeedStatus::name);
        all
    }

    fn service(&mut self, name: &str) -> &mut Service {
        let index = self.services.iter().position(|service| service.name == name).unwrap_or_else(|| {
            self.services.push(Service { name: name.into(), ..Service::default() });
            self.services.len() - 1
        });
        &mut self.services[index]
    }
}

async fn part(bus: &Bus, stream: &StreamInfo) -> Result<Option<Part>, Error> {
    let buckets = format!("KV_{}_", bus.subjects().cluster_bucket());
    if let Some(name) = stream.info.config.name.strip_prefix(&buckets).and_then(|name| name.parse().ok()) {
        return Ok(service(bus, stream, &name).await?.map(Part::Service));
    }
    match kubebus_bus::feed::described_by(&stream.info.config.metadata.clone().into_iter().collect()) {
        Some(described) => Ok(Some(Part::Feed(Box::new(feed(bus, stream, described).await?)))),
        None => Ok(Subscription::read(bus, stream).await?.map(|found| Part::Subscription(Box::new(found)))),
    }
}

/// Gives `None` for a bucket that has had no member lately.
async fn service(bus: &Bus, stream: &StreamInfo, name: &Name) -> Result<Option<Service>, Error> {
    let claims = Bucket::of(bus, name).load(&[&format!("{CLAIM_PREFIX}*")]).await?;
    let owners =
        Vec::from_iter(claims.iter().map(|claim| claim.value::<ClaimEntry>().unwrap_or_default().member));
    // Members are not loaded like claims, because a load does not say how old an entry is.
    let mut members = Vec::new();
    for (prefix, shadow) in [(MEMBER_PREFIX, false), (SHADOW_PREFIX, true)] {
        let subjects = bus.stored_subjects(&stream.info.config.name, &format!("$KV.*.{prefix}*")).await?;
        members.extend(subjects.into_iter().map(|subject| (subject, shadow)));
    }
    let mut service = Service { name: name.to_string(), ..Service::default() };
    for (subject, shadow) in &members {
        let Some((body, age)) = streams::last(bus, stream, subject).await? else { continue };
        let Ok(MemberEntry { state: MemberState::Active, timeout_ms, cold, version, details, .. }) =
            codec::decode(&body)
        else {
            continue;
        };
        let state = match (shadow, age > Duration::from_millis(timeout_ms), cold) {
            (true, true, _) => continue,
            (true, ..) => State::Shadow,
            (_, true, _) => State::Silent,
            (.., true) => State::Cold,
            _ => State::Active,
        };
        let id = subject.rsplit('.').next().unwrap_or_default().to_owned();
        let claims = owners.iter().filter(|owner| **owner == id).count();
        service.replicas.push(Replica { id, version, state, claims, details });
    }
    if claims.iter().any(|claim| claim.key.starts_with("claim.shard-")) {
        service.shards = Some(service.running().map(|replica| replica.claims).sum());
        let owner = |shard| {
            let key = format!("{CLAIM_PREFIX}{}", claim_name(shard));
            let position = claims.iter().position(|claim| claim.key == key)?;
            service.running().find(|replica| replica.id == owners[position]).map(|replica| replica.id.clone())
        };
        service.owners = (0..SHARDS).map(|shard| owner(shard).unwrap_or_default()).collect();
    }
    let summaries =
        service.running().filter_map(|replica| serde_json::from_str(replica.details.get(KEYS)?).ok());
    Vec::from_iter(summaries).into_iter().for_each(|summary| service.keys.add(summary));
    Ok((!members.is_empty()).then_some(service))
}

async fn feed(bus: &Bus, stream: &StreamInfo, feed: Feed) -> Result<FeedStatus, Error> {
    let id = feed.id();
    let last = streams::last(bus, stream, &bus.subjects().mark(&id)).await?;
    let mut readers = streams::readers(bus, stream).await?;
    readers.remove("watcher");
    let mark: Mark = last.as_ref().and_then(|(body, _)| codec::decode(body).ok()).unwrap_or_default();
    let age = last.map(|(_, age)| age);
    let (state, detail) = match age {
        Some(age) if age > STALL_AFTER && readers.is_empty() => ("unused", String::new()),
        Some(age) if age > STALL_AFTER => ("stalled", "no mark comes from a watcher".into()),
        _ => (mark.state.as_str(), mark.detail),
    };
    Ok(FeedStatus {
        id: id.to_string(),
        feed,
        state,
        detail,
        objects: mark.objects,
        changes: mark.changes,
        mark_age_seconds: age.map(|age| age.as_millis() as f64 / 1000.0),
        lag: readers.values().copied().max().unwrap_or(0),
        readers: readers.into_keys().collect(),
    })
}
