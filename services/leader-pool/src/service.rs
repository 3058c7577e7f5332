//! One replica of leader-pool: it sorts the candidates by Lease, and keeps a task for each Lease.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    time::Duration,
};

use futures::future::select_all;
use kubebus_runtime::{
    Host, Key, StandaloneStore, Writer,
    bus::{Bucket, Bus, Member, Mirror, Record, Role, Roster, Task, Update, View},
    metrics,
    protocol::{
        MemberState, Name,
        pool::{Candidacy, LeaseEntry, SECTION, SERVICE, lease_key},
    },
    telemetry::Check,
};
use tokio::{sync::watch, time::Instant};

use crate::{
    Error, VERSION,
    election::Candidate,
    elector::{Elector, Observed},
    lease::{self, Lease, Stored},
};

/// How often to look at a member that is about to time out.
const TICK: Duration = Duration::from_millis(50);
/// How often every candidate is looked at, changed or not.
const SWEEP: Duration = Duration::from_secs(1);
/// How long a Lease is remembered after its last candidate was heard: more than the longest timeout, so
/// that a wipe of NATS forgets no leader.
const LINGER: Duration = Duration::from_secs(330);
/// Candidates name the Leases, so their number needs a bound.
const MAX_LEASES: usize = 1024;
/// Further Leases outside the pools' namespace are polled instead.
const MAX_NAMED_FEEDS: usize = 128;

metrics::declare! {
    LEASES = gauge("kubebus.pool.leases", "Leases that have candidates");
    CANDIDATES = gauge("kubebus.pool.candidates", "Candidates in all pools");
}

/// The flags of leader-pool.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "leader-pool")]
#[group(id = "leader-pool")]
#[non_exhaustive]
pub struct Options {
    /// Namespace of the Leases of pools that name none; give every replica the same
    #[arg(long, env = "KUBEBUS_POOL_NAMESPACE", default_value = "kube-system", value_name = "NAME")]
    pub pool_namespace: Name,
}

/// Runs one replica until the host shuts down. Its end changes no leader while another replica runs.
pub async fn run(host: Host, options: Options) -> Result<(), Error> {
    let ready = host.health.check(format!("{SERVICE}: candidates"));
    let Some(bus) = host.connect(SERVICE, Role::Worker).await? else { return Ok(()) };
    let bucket = Bucket::section(&bus, SERVICE, SECTION)?;
    let namespace = options.pool_namespace.to_string();
    let leases = StandaloneStore::start(&bus, lease::feed(&namespace))?;
    let member = Member::join(&bus, host.member, VERSION, false, &host.health);
    let rosters = [Roster::follow(bucket.clone()), Roster::follow(member.bucket().clone())];
    let (publish, entries) = watch::channel(Entries::default());
    let pools =
        Pools { bus, bucket: bucket.clone(), namespace, leases, running: HashMap::new(), crowded: false };
    tokio::select! {
        () = host.shutdown.cancelled() => {}
        never = pools.run(rosters[0].view(), entries, &ready) => match never {},
        never = follow_entries(bucket, publish) => match never {},
        never = revoke_silent(&member, &rosters) => match never {},
    }
    member.leave().await;
    Ok(())
}

async fn revoke_silent(member: &Member, rosters: &[Roster]) -> Infallible {
    loop {
        for roster in rosters {
            member.revoke_silent(roster).await;
        }
        let pauses = rosters.iter().map(|roster| member.next_look(roster, TICK));
        tokio::time::sleep(pauses.min().unwrap_or(TICK)).await;
    }
}

/// The Leases' entries, by key.
#[derive(Default)]
struct Entries {
    /// How many times they have been loaded from the beginning.
    loads: u64,
    stored: HashMap<String, (LeaseEntry, u64)>,
}

async fn follow_entries(bucket: Bucket, publish: watch::Sender<Entries>) -> Infallible {
    let mut mirror = Mirror::new(bucket, &["lease.>"], Duration::from_millis(500));
    let read = |record: Record| (record.key.clone(), (record.value().unwrap_or_default(), record.revision));
    loop {
        match mirror.next().await {
            Update::Loaded(records) => publish.send_modify(|entries| {
                entries.stored = records.into_iter().map(read).collect();
                entries.loads += 1;
            }),
            Update::Changed(record) => publish.send_modify(|entries| entries.stored.extend([read(record)])),
            // It is safe to act on stale entries, since each is written by compare-and-set.
            Update::Idle | Update::Lost(_) => {}
        }
    }
}

struct Pools {
    bus: Bus,
    bucket: Bucket,
    namespace: String,
    leases: StandaloneStore<Stored>,
    running: HashMap<Key, Running>,
    crowded: bool,
}

struct Running {
    observed: watch::Sender<Observed>,
    entry_key: String,
    /// For a Lease outside the pools' namespace.
    own_feed: Option<StandaloneStore<Stored>>,
    heard: Instant,
    _task: Task,
}

impl Pools {
    async fn run(
        mut self,
        mut view: watch::Receiver<View>,
        mut entries: watch::Receiver<Entries>,
        ready: &Check,
    ) -> Infallible {
        let mut loads = 0;
        let mut newest = 0;
        let mut next_sweep = Instant::now();
        loop {
            let own_feeds = self.running.values().filter_map(|running| running.own_feed.as_ref());
            let mut feeds: Vec<_> = own_feeds.chain([&self.leases]).map(|feed| feed.changes()).collect();
            {
                let view = view.borrow_and_update();
                if view.synced {
                    ready.pass()
                } else {
                    ready.wait("loading")
                }
                // Nearly every change is a known candidate's renewal, which needs no sweep of them all.
                let news = by_lease(&view, newest, &self.namespace);
                if view.loads != loads || Instant::now() >= next_sweep || !self.renew(news) {
                    self.sweep(by_lease(&view, 0, &self.namespace));
                    loads = view.loads;
                    next_sweep = Instant::now() + SWEEP;
                }
                newest = view.members.values().map(|seen| seen.revision).max().unwrap_or(0);
            }
            self.update_electors(loads > 0, &entries.borrow_and_update());
            tokio::select! {
                _ = view.changed() => {}
                _ = entries.changed() => {}
                _ = select_all(feeds.iter_mut().map(|feed| Box::pin(feed.changed()))) => {}
                () = tokio::time::sleep_until(next_sweep) => {}
            }
        }
    }

    /// Gives the electors the renewals of candidates that they know. Says whether `news` had nothing else.
    fn renew(&self, news: BTreeMap<Key, Vec<Candidate>>) -> bool {
        news.into_iter().all(|(key, candidates)| {
            let Some(running) = self.running.get(&key) else { return false };
            candidates.into_iter().all(|new| {
                running.observed.send_if_modified(|observed| {
                    let known = observed.candidates.iter_mut().find(|known| known.id == new.id && !new.ended);
                    known.map(|known| *known = new).is_some()
                })
            })
        })
    }

    /// Starts and ends the tasks, and gives each all of its candidates.
    fn sweep(&mut self, mut by_lease: BTreeMap<Key, Vec<Candidate>>) {
        let active = by_lease.values().map(|all| all.iter().filter(|candidate| !candidate.ended).count());
        CANDIDATES.record(active.clone().sum::<usize>() as i64, &[]);
        LEASES.record(active.filter(|count| *count > 0).count() as i64, &[]);
        for (key, candidates) in &by_lease {
            let heard = candidates.iter().map(|candidate| candidate.heard).max();
            if let Some(heard) = heard.filter(|heard| heard.elapsed() < LINGER) {
                self.ensure_elector(key, heard);
            }
        }
        self.running.retain(|_, running| running.heard.elapsed() < LINGER);
        for (key, running) in &self.running {
            let all = by_lease.remove(key).unwrap_or_default();
            running.observed.send_if_modified(|observed| {
                std::mem::replace(&mut observed.candidates, all) != observed.candidates
            });
        }
    }

    /// Gives each task its entry and its Lease, if either has a new version.
    fn update_electors(&self, loaded: bool, entries: &Entries) {
        for (key, running) in &self.running {
            let feed =
                running.own_feed.as_ref().or((key.namespace() == self.namespace).then_some(&self.leases));
            let lease = feed.and_then(|feed| feed.get(key).ok());
            let entry = entries.stored.get(&running.entry_key);
            let loaded = loaded && entries.loads > 0;
            running.observed.send_if_modified(|observed| {
                let same_lease = match (&lease, &observed.lease) {
                    (Some(Some(new)), Some(Some(old))) => {
                        new.uid == old.uid && new.resource_version.parse() == Ok(old.version)
                    }
                    (new, old) => matches!((new, old), (None, None) | (Some(None), Some(None))),
                };
                let same_entry = entry.map(|new| new.1) == observed.entry.as_ref().map(|old| old.1);
                if same_lease && same_entry && (loaded, entries.loads) == (observed.loaded, observed.loads) {
                    return false;
                }
                observed.loaded = loaded;
                observed.loads = entries.loads;
                observed.entry = entry.cloned();
                observed.lease =
                    lease.and_then(|lease| lease.map_or(Some(None), |object| Lease::read(&object).map(Some)));
                true
            });
        }
    }

    fn ensure_elector(&mut self, key: &Key, heard: Instant) {
        if let Some(running) = self.running.get_mut(key) {
            running.heard = heard;
            return;
        }
        if self.running.len() >= MAX_LEASES {
            if !std::mem::replace(&mut self.crowded, true) {
                tracing::error!(
                    "{MAX_LEASES} Leases have candidates already, so {key} and later ones must wait"
                );
            }
            return;
        }
        let named_feeds = self.running.values().filter(|running| running.own_feed.is_some()).count();
        let own_feed = (key.namespace() != self.namespace && named_feeds < MAX_NAMED_FEEDS)
            .then(|| StandaloneStore::start(&self.bus, lease::feed(key.namespace()).named(key.name())).ok())
            .flatten();
        let (observed, changes) = watch::channel(Observed::default());
        let elector = Elector::new(key.clone(), Writer::new(self.bus.clone(), VERSION), self.bucket.clone());
        let task = Task::spawn("elector", elector.run(changes));
        let entry_key = lease_key(key.namespace(), key.name());
        self.running.insert(key.clone(), Running { observed, entry_key, own_feed, heard, _task: task });
        self.crowded = false;
    }
}

/// The candidates of each Lease whose entries are newer than the revision `after`. An entry that no
/// candidate of ours would write is left out.
fn by_lease(view: &View, after: u64, namespace: &str) -> BTreeMap<Key, Vec<Candidate>> {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for (member, seen) in view
        .members
        .iter()
        .filter(|(_, seen)| seen.revision > after && (1..=300_000).contains(&seen.entry.timeout_ms))
    {
        let Ok((id, candidacy)) = Candidacy::read(member, &seen.entry.details) else { continue };
        let key =
            Key::new(candidacy.pool.lease_namespace().unwrap_or(namespace), &candidacy.pool.lease_name());
        found.entry(key).or_default().push(Candidate {
            id: id.into(),
            ended: seen.entry.state != MemberState::Active,
            renewal: seen.entry.renewal,
            timeout: Duration::from_millis(seen.entry.timeout_ms),
            heard: seen.at,
            candidacy,
        });
    }
    found
}
