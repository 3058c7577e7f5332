//! What `kubebus doctor` makes of the facts on the bus.

use std::time::Duration;

use async_nats::jetstream::stream::{Info, PeerInfo, StorageType};
use kubebus_protocol::{
    Finding, HeldBy,
    feed::{DID_YOU_MEAN, DOES_NOT_FIT},
    keys::{KEYS, LASTING, State as KeyState, Trouble},
    member::{FAILING, IMPAIRED},
    shard::SHARDS,
};
use serde_json::Value;

use super::{
    count,
    print::{age, mib},
    snapshot::{CORE, FeedStatus, Replica, Service, Snapshot, State},
    streams::Streams,
    subscriptions::Subscription,
};

/// Above the 1.5 MiB that etcd stores, with room for an intent's envelope.
const ENOUGH_PAYLOAD: usize = 2_000_000;
/// A follower is often a message behind, so only one that is also unheard for this long counts as lost.
const UNHEARD: Duration = Duration::from_secs(5);
/// A key that has failed or waited for this long will hardly mend by itself.
const STUCK: Duration = Duration::from_secs(60);
/// Messages that a reader may be behind by in an ordinary burst.
const TOLERABLE_LAG: u64 = 10_000;

fn some<'a>(names: impl IntoIterator<Item = &'a String>) -> Option<String> {
    super::some(names, 3)
}

fn infos(streams: &Streams) -> impl Iterator<Item = &Info> {
    streams.found.iter().map(|stream| &stream.info)
}

fn named(streams: &Streams, test: impl Fn(&Info) -> bool) -> impl Iterator<Item = &String> {
    infos(streams).filter(move |stream| test(stream)).map(|stream| &stream.config.name)
}

pub fn payload(limit: usize) -> Finding {
    let message = format!("max_payload is {}", mib(limit as u64));
    if limit >= ENOUGH_PAYLOAD {
        return Finding::ok("nats", message);
    }
    let message = format!("{message}, so the largest objects are withheld, and their keys wait");
    Finding::warning("nats", message, "set `max_payload: 4MB` in nats-server's configuration")
}

/// `account` is the answer to `$JS.API.INFO`.
pub fn storage(account: &Value, streams: &Streams) -> Vec<Finding> {
    let mut findings = Vec::new();
    let tiers = account["tiers"].as_object().into_iter().flat_map(|tiers| tiers.values());
    for usage in tiers.chain([account]) {
        for (used, limit, unit) in
            [("storage", "max_storage", "bytes of storage"), ("streams", "max_streams", "streams")]
        {
            let used = usage[used].as_u64().unwrap_or(0);
            let limit = usage["limits"][limit].as_u64().unwrap_or(0);
            let message = format!("the account uses {used} of its {limit} {unit}");
            let fix = "raise the account's JetStream limits, or shorten the writer's --audit-age";
            match used.saturating_mul(100).checked_div(limit) {
                Some(98..) => findings.push(Finding::problem("nats", message, fix)),
                Some(80..) => findings.push(Finding::warning("nats", message, fix)),
                _ => {}
            }
        }
    }
    if let Some(names) = some(named(streams, |stream| stream.config.storage != StorageType::File)) {
        let fix = "delete them, and kubebus makes them again in files";
        findings.push(Finding::warning("nats", format!("streams are kept in memory: {names}"), fix));
    }
    if findings.is_empty() {
        let bytes = mib(infos(streams).map(|stream| stream.state.bytes).sum());
        findings
            .push(Finding::ok("nats", format!("{bytes} stored in {}", count(streams.found.len(), "stream"))));
    }
    findings
}

/// `name` is the audit stream's, which a running writer makes as it starts, and again for its next record.
pub fn audit(name: &str, streams: &Streams, snapshot: &Snapshot) -> Option<Finding> {
    snapshot.services.iter().find(|service| service.name == "writer")?.running().next()?;
    let exists = named(streams, |_| true).chain(&streams.missing).any(|found| found == name);
    let fix =
        "if this outlasts the next write, give JetStream 256 MiB more storage, or read the writer's log";
    (!exists).then(|| Finding::warning("nats", "there is no audit stream, so no write is recorded", fix))
}

pub fn replicas(clustered: bool, streams: &Streams) -> Vec<Finding> {
    if !clustered {
        let message = "NATS is a single server, so every worker pauses while it is down";
        return vec![Finding::warning("nats", message, "in production, run a cluster of three")];
    }
    let leaderless = named(streams, |stream| {
        stream.cluster.as_ref().is_none_or(|at| at.leader.as_deref().unwrap_or_default().is_empty())
    });
    let is_lost =
        |peer: &&PeerInfo| peer.offline || peer.active > UNHEARD || (peer.active.is_zero() && !peer.current);
    let peers = infos(streams).flat_map(|stream| &stream.cluster).flat_map(|at| &at.replicas);
    let findings = [
        some(leaderless.chain(&streams.missing)).map(|names| {
            Finding::problem(
                "nats",
                format!("streams have no leader: {names}"),
                "bring back the NATS servers that are down",
            )
        }),
        some(peers.filter(is_lost).map(|peer| &peer.name)).map(|names| {
            let fix = "bring them back before another server fails";
            Finding::warning("nats", format!("servers are not keeping their copies up: {names}"), fix)
        }),
        some(named(streams, |stream| stream.config.num_replicas < 3)).map(|names| {
            let fix = "run `nats stream edit NAME --replicas 3` for each, and leave out --nats-replicas";
            Finding::warning("nats", format!("streams would not outlast the loss of a server: {names}"), fix)
        }),
    ];
    or_ok(findings.into_iter().flatten().collect(), "nats", "every stream has three or more copies".into())
}

fn or_ok(findings: Vec<Finding>, area: &str, message: String) -> Vec<Finding> {
    if findings.is_empty() { vec![Finding::ok(area, message)] } else { findings }
}

pub fn system(snapshot: &Snapshot) -> Vec<Finding> {
    let running = snapshot.services.iter().filter(|service| service.running().count() > 0).count();
    let services = snapshot.services.iter().flat_map(|service| of_service(snapshot, service));
    let unnamed = snapshot.guards.holds.keys().filter(|worker| snapshot.named(worker.as_str()).is_err());
    let services = services.chain(unnamed.flat_map(|worker| guards(snapshot, worker.as_str())));
    let (services, rights) = services.partition(|finding| finding.area == "services");
    let mut findings = or_ok(services, "services", format!("{} running", count(running, "service")));
    findings.extend::<Vec<_>>(rights);
    let wanted = Vec::from_iter(snapshot.feeds.iter().filter(|feed| feed.is_wanted()));
    let feeds = wanted.iter().copied().filter_map(feed).collect();
    findings.extend(or_ok(feeds, "feeds", format!("{} in use and up to date", count(wanted.len(), "feed"))));
    findings.extend(snapshot.subscriptions.iter().flat_map(Subscription::findings));

    if !snapshot.guards.problem.is_empty() {
        let fix = "let the writer get, create and patch the ConfigMap kubebus-holds in its --holds-namespace";
        findings.push(Finding::problem("rbac", &snapshot.guards.problem, fix));
    }
    findings.extend(snapshot.pools.iter().filter(|pool| !pool.problem.is_empty()).map(|pool| {
        let fix = format!("check that leader-pool may get, create and patch the Lease {}", pool.lease);
        Finding::problem("services", format!("pool {}: {}", pool.pool, pool.problem), fix)
    }));
    findings.extend(snapshot.unreadable.iter().map(|what| {
        Finding::problem(
            "nats",
            format!("cannot read {what}"),
            "check the NATS servers, and this user's permissions",
        )
    }));
    findings
}

/// Everything that the bus shows to be wrong with one service.
pub fn of_service(snapshot: &Snapshot, found: &Service) -> Vec<Finding> {
    let keys = key_troubles(found).filter_map(|(message, oldest)| {
        let name = &found.name;
        let fix = match oldest.state {
            KeyState::Hot => format!("if it undoes its own writes, correct {name}; `kubebus why` on the object shows them"),
            _ => format!("`kubebus keys {name}` has each cause; once that is mended, `kubebus retry {name}` saves the wait"),
        };
        match Duration::from_secs(oldest.seconds) {
            _ if oldest.state == KeyState::Hot => Some(Finding::warning("services", message, fix)),
            lasted if lasted >= STUCK => Some(Finding::problem("services", message, fix)),
            lasted => (lasted >= LASTING).then(|| Finding::warning("services", message, fix)),
        }
    });
    let own = service(found, &snapshot.cluster).into_iter().chain(replica_troubles(found));
    own.chain(keys).chain(guards(snapshot, &found.name)).chain(refusals(found)).collect()
}

/// For each state that a worker has keys in: a sentence about them, and the one that has been so for longest.
pub fn key_troubles(Service { name, keys, .. }: &Service) -> impl Iterator<Item = (String, &Trouble)> {
    KeyState::ALL.into_iter().filter_map(move |state| {
        let oldest = keys.oldest.iter().find(|trouble| trouble.state == state)?;
        let others = keys.count(state).saturating_sub(1);
        let which =
            if others == 0 { oldest.key.clone() } else { format!("{} and {others} more", oldest.key) };
        let how = match state {
            KeyState::Failing => "keeps failing for",
            KeyState::Hot => "keeps writing for",
            _ => "cannot go on with",
        };
        Some((format!("{name} {how} {which} ({} so far): {}", age(oldest.seconds), oldest.why), oldest))
    })
}

fn guards(snapshot: &Snapshot, worker: &str) -> Vec<Finding> {
    let holds = snapshot.guards.holds.iter().filter(|(held, _)| held.as_str() == worker).map(|(_, hold)| {
        let message = format!("{worker} is {hold}");
        let resume = format!("when it is safe, run `kubebus resume {worker}`");
        match hold.by {
            HeldBy::Breaker => Finding::problem(
                "services",
                message,
                format!("`kubebus audit --worker {worker} --verb delete` lists what went; {resume}"),
            ),
            _ => Finding::warning("services", message, resume),
        }
    });
    let fights = snapshot.guards.fights.iter().filter(|fight| fight.worker.as_str() == worker);
    let fix = "leave those fields to one of the two controllers";
    holds.chain(fights.map(|fight| Finding::warning("services", fight.to_string(), fix))).collect()
}

fn service(service: &Service, cluster: &str) -> Option<Finding> {
    let name = &service.name;
    let running = service.running().count();
    let logs = format!("read the log of {name}");
    Some(if running == 0 && CORE.contains(&name.as_str()) {
        let fix = format!(
            "start `kubebus {name}`, or correct --cluster; if it is started, its log says what it waits for"
        );
        Finding::problem("services", format!("no {name} is running for the cluster {cluster:?}"), fix)
    } else if running == 0 && service.replicas_in(State::Silent).count() == 0 {
        service.shards?;
        let fix = format!("unless you stopped it, {logs}, and start it again");
        Finding::warning("services", format!("{name} ran lately, but has no replica now"), fix)
    } else if running == 0 {
        Finding::warning(
            "services",
            format!("every replica of {name} has gone silent"),
            logs + ", and start it again",
        )
    } else if service.replicas_in(State::Active).count() == 0 {
        // An impaired replica has a finding of its own, with the cause.
        service.running().find(|replica| !replica.details.contains_key(IMPAIRED))?;
        let message = format!("{name} is still loading, or cannot reach what it needs");
        Finding::warning("services", message, format!("if this lasts, {logs}"))
    } else {
        let free = SHARDS.saturating_sub(service.shards.filter(|owned| *owned < SHARDS)?);
        let message = format!("{name} has {} with no owner", count(free, "shard"));
        Finding::warning("services", message, format!("if this outlasts a handover, {logs}"))
    })
}

/// What a service's replicas say about themselves.
fn replica_troubles(service: &Service) -> impl Iterator<Item = Finding> {
    let name = &service.name;
    let has_a_sound_one = service.replicas_in(State::Active).count() > 0;
    service.running().flat_map(move |Replica { id, details, .. }| {
        let impaired = details.get(IMPAIRED).map(|why| match has_a_sound_one {
            true => Finding::warning(
                "services",
                format!("the {name} replica {id} has given up its work to another: {why}"),
                "mend that replica's network or credentials, or replace it",
            ),
            false => Finding::problem(
                "services",
                format!("the {name} replica {id} cannot do its work, and no other can: {why}"),
                "check the server that it names, and any proxy on the way",
            ),
        });
        // A runtime from before `kubebus keys` has only this sentence.
        let failing = details.get(FAILING).filter(|_| !details.contains_key(KEYS)).map(|keys| {
            Finding::warning("services", format!("{name} keeps failing for {keys}"), "its log has each cause")
        });
        impaired.into_iter().chain(failing)
    })
}

pub fn feed(feed: &FeedStatus) -> Option<Finding> {
    let message = format!("feed {} is {}: {}", feed.name(), feed.state, feed.detail);
    // The watcher checks the kinds of the built-in workers, some of which are optional.
    let is_outside =
        |reader: &String| kubebus_profiles::BUILT_IN.iter().all(|profile| profile.name != reader);
    Some(match feed.state {
        "forbidden" if feed.detail.contains(DID_YOU_MEAN) => {
            Finding::problem("feeds", message, format!("correct the feed in {}", feed.readers.join(" and ")))
        }
        "not-served" if feed.readers.iter().any(is_outside) => {
            Finding::warning("feeds", message, "install its CRD, or check the feed's apiVersion and kind")
        }
        "forbidden" => Finding::problem(
            "rbac",
            message,
            format!("let the watcher list and watch {}", feed.feed.kind_name()),
        ),
        "stalled" => Finding::problem("feeds", message, "check that a watcher runs and can write to NATS"),
        "syncing" if feed.detail.contains(DOES_NOT_FIT) => {
            Finding::warning("feeds", message, "if nothing needs it any more, the watcher retires it in time")
        }
        "syncing" => Finding::warning("feeds", message, "if this lasts, read the log of the watcher"),
        _ if feed.lag > TOLERABLE_LAG => {
            let message = format!("a reader of feed {} is {} messages behind", feed.name(), feed.lag);
            Finding::warning("feeds", message, format!("give more CPU to {}", feed.readers.join(" or ")))
        }
        _ => return None,
    })
}

/// Refusals that trying again does not mend. They also cover workers whose needs the writer does not know.
fn refusals(service: &Service) -> impl Iterator<Item = Finding> {
    let Service { name, last_minute, .. } = service;
    let refused = |code| {
        let writes = count(usize::try_from(*last_minute.refusals.get(code)?).ok()?, "write");
        Some(format!("{name} had {writes} refused as {code} in the last minute"))
    };
    let forbidden = refused("forbidden").map(|message| match &last_minute.lacks {
        Some(right) => {
            Finding::problem("rbac", format!("{message}: {right}"), "bind a role with that rule to that user")
        }
        None => Finding::warning(
            "rbac",
            message,
            format!("`kubebus audit --worker {name} --refused` names the policy or the webhook"),
        ),
    });
    let not_allowed = refused("not-allowed").map(|message| {
        Finding::problem("rbac", message, "add the kind that its log names to the writer's --allow-kinds")
    });
    forbidden.into_iter().chain(not_allowed)
}

#[cfg(test)]
mod tests {
    use kubebus_protocol::inspect::Level;
    use serde_json::json;

    use super::*;

    /// A stream named `s`, as JetStream lists it.
    fn one_stream(copies: usize, cluster: Value) -> Streams {
        let time = "2027-01-01T00:00:00Z";
        let stream = json!({
            "config": {"name": "s", "num_replicas": copies, "discard": "old", "retention": "limits", "storage": "file"},
            "created": time,
            "state": {"messages": 0, "bytes": 0, "first_seq": 0, "last_seq": 0, "first_ts": time, "last_ts": time, "consumer_count": 0},
            "cluster": cluster,
        });
        Streams { found: vec![serde_json::from_str(&stream.to_string()).unwrap()], missing: Vec::new() }
    }

    #[test]
    fn the_default_payload_limit_is_too_small_for_a_full_secret() {
        assert_eq!([1 << 20, 2 << 20].map(|limit| payload(limit).level), [Level::Warning, Level::Ok]);
    }

    #[test]
    fn storage_is_judged_against_the_accounts_limit_if_it_has_one() {
        let level = |used, limit| {
            storage(&json!({"storage": used, "limits": {"max_storage": limit}}), &one_stream(1, Value::Null))
                [0]
            .level
        };
        assert_eq!([level(500, -1), level(79, 100)], [Level::Ok; 2]);
        assert_eq!([level(80, 100), level(100, 100)], [Level::Warning, Level::Problem]);
    }

    #[test]
    fn a_clustered_stream_needs_a_leader_and_three_copies_that_are_heard_from() {
        let judge = |copies, leader, peer: Value| {
            let streams = one_stream(copies, json!({"leader": leader, "replicas": [peer]}));
            Vec::from_iter(replicas(true, &streams).into_iter().map(|found| found.message)).join("; ")
        };
        let heard = json!({"name": "b", "active": 1000, "current": false});
        assert_eq!(judge(3, "a", heard.clone()), "every stream has three or more copies");
        assert_eq!(judge(3, "", heard.clone()), "streams have no leader: s");
        assert_eq!(judge(1, "a", heard), "streams would not outlast the loss of a server: s");
        assert_eq!(
            judge(3, "a", json!({"name": "b", "offline": true, "active": 1000, "current": false})),
            "servers are not keeping their copies up: b"
        );
    }

    #[test]
    fn an_evicted_feed_is_named_although_it_has_lost_its_readers() {
        let feeds =
            vec![FeedStatus { state: "syncing", detail: DOES_NOT_FIT.into(), ..FeedStatus::default() }];
        let findings = system(&Snapshot { feeds, ..Snapshot::default() });
        assert!(findings.iter().any(|found| found.level == Level::Warning && found.area == "feeds"));
    }

    #[test]
    fn a_key_is_a_warning_after_ten_seconds_and_a_problem_after_a_minute_unless_it_is_only_hot() {
        let level = |state: &str, seconds: u64| {
            let keys = json!({state: 1, "oldest": [{"key": "k", "state": state, "seconds": seconds}]});
            let service = Service {
                name: "w".into(),
                keys: serde_json::from_value(keys).unwrap(),
                ..Service::default()
            };
            of_service(&Snapshot::default(), &service).first().map(|finding| finding.level)
        };
        for state in ["failing", "waiting"] {
            assert_eq!(
                [9, 10, 59, 60].map(|seconds| level(state, seconds)),
                [None, Some(Level::Warning), Some(Level::Warning), Some(Level::Problem)]
            );
        }
        assert_eq!([1, 600].map(|seconds| level("hot", seconds)), [Some(Level::Warning); 2]);
    }

    #[test]
    fn a_feed_matters_only_while_it_has_readers() {
        let problems = |readers: Vec<String>| {
            let feeds = vec![FeedStatus { state: "forbidden", readers, ..FeedStatus::default() }];
            let findings = system(&Snapshot { feeds, ..Snapshot::default() });
            findings.iter().filter(|finding| finding.level == Level::Problem).count()
        };
        assert_eq!([problems(vec![]), problems(vec!["w".into()])], [0, 1]);
    }
}
