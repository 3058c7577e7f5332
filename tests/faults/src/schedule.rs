//! Which faults happen, and when. A seed fixes the schedule, though not how the processes interleave.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;

/// What runs as two replicas. The first two also reach the API server.
pub const SERVICES: [&str; 10] = [
    "watcher",
    "writer",
    "lease-renewer",
    "pod-simulator",
    "hash-checker",
    "cluster-aggregator",
    "pps-reconciler",
    "leader-pool",
    "manifests",
    "lead",
];

/// No node may go NotReady in an outage shorter than this.
pub const SAFE_OUTAGE: Duration = Duration::from_secs(30);

/// Long enough for a Lease to run out, if a fault that should not matter does.
const LASTING: Duration = Duration::from_secs(45);

/// The replicas that a fault hits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Who {
    /// Replica 0 or 1 of a service.
    One(&'static str, usize),
    /// Both replicas of a service.
    Both(&'static str),
    /// Every replica of every service.
    All,
}

impl Who {
    pub(crate) fn covers(self, service: &str, number: usize) -> bool {
        match self {
            Self::One(name, replica) => (name, replica) == (service, number),
            Self::Both(name) => name == service,
            Self::All => true,
        }
    }

    fn meets(self, other: Self) -> bool {
        SERVICES.iter().any(|name| (0..2).any(|n| self.covers(name, n) && other.covers(name, n)))
    }
}

/// The far end of a connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Server {
    /// Every NATS server.
    Nats,
    /// The API server.
    Api,
}

/// What happens to a connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    /// It is closed, and so are new ones.
    Cut,
    /// Bytes take 300 ms each way.
    Slow,
    /// Bytes are held, and all arrive late.
    Stalled,
    /// It stays open and never carries a byte again. New ones work once the fault ends.
    Dead,
    /// It leads to a proxy that answers every call with a plain 404. Only for the API server.
    Lying,
}

/// One fault.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// SIGKILL, and a new process afterwards.
    Kill(Who),
    /// SIGTERM, and a new process afterwards.
    Terminate(Who),
    /// SIGSTOP, and SIGCONT afterwards.
    Pause(Who),
    /// Each service's replicas are replaced in turn.
    RollingRestart,
    /// Trouble on these replicas' connections to a server.
    Link(Server, Trouble, Who),
    /// SIGKILL of the NATS server that leads the most streams.
    KillNatsLeader,
    /// One NATS server can reach neither of its peers. Its clients can still reach it.
    CutOffNats(usize),
    /// One NATS server cannot reach the next. Both can reach the third.
    CutRoute(usize),
    /// One NATS server starts again with nothing stored.
    EmptyStore(usize),
    /// One NATS server starts again with each file of messages cut in half.
    TornStore(usize),
    /// SIGKILL of the NATS server that leads the most streams, and then of the others.
    KillNats,
    /// SIGTERM of all NATS servers, and a copy of their stores.
    BackUpNats,
    /// NATS starts again with nothing stored.
    Wipe,
    /// NATS starts again from the last copy.
    Restore,
    /// NATS refuses to store more.
    FullStore,
    /// A `kubebus tail` has brought in a large feed, and NATS's limit is below what it now stores.
    OverfullStore,
    /// One replica's wall clock jumps ahead by two hours, and then to twenty minutes behind.
    ClockJump(Who),
    /// The watchers and writers use a second API server, which then stops.
    StopSecondApiServer,
    /// etcd goes back to a copy that was made when the fault began.
    RestoreEtcd,
    /// In one namespace, the status of pods meets a webhook that hangs.
    HungWebhook,
    /// In one namespace, the API server answers kubebus with 429.
    ThrottledNamespace,
    /// SIGKILL of the API server.
    RestartApiServer,
    /// etcd is compacted while the watchers are cut off, so that they get 410 Gone.
    Compaction,
    /// The API server answers kubebus with 429.
    Storm429,
    /// The API server answers kubebus's writes with 500.
    Storm500,
    /// The MachinePool CRD is deleted, and installed again.
    RecreateCrd,
}

impl Fault {
    /// The name of its kind, which leaves out what it hits.
    pub fn kind(self) -> String {
        let reach = |who| if matches!(who, Who::One(..)) { "one replica" } else { "all replicas" };
        match self {
            Self::Kill(who) => format!("SIGKILL, {}", reach(who)),
            Self::Terminate(who) => format!("SIGTERM, {}", reach(who)),
            Self::Pause(who) => format!("SIGSTOP, {}", reach(who)),
            Self::Link(server, trouble, _) => format!("{server:?} link {trouble:?}"),
            other => format!("{other:?}").split('(').take(1).collect(),
        }
    }

    /// Whether the two would undo each other's work.
    fn clashes(self, other: Self) -> bool {
        #[derive(PartialEq)]
        enum Part {
            Processes,
            Links(Server),
            Stores,
            ControlPlane,
        }
        let parts = |fault| match fault {
            Self::Kill(who) | Self::Terminate(who) | Self::Pause(who) | Self::ClockJump(who) => {
                vec![(Part::Processes, who)]
            }
            Self::RollingRestart => vec![(Part::Processes, Who::All)],
            Self::Link(server, _, who) => vec![(Part::Links(server), who)],
            Self::KillNatsLeader
            | Self::KillNats
            | Self::BackUpNats
            | Self::Wipe
            | Self::Restore
            | Self::FullStore
            | Self::CutOffNats(_)
            | Self::CutRoute(_)
            | Self::EmptyStore(_)
            | Self::TornStore(_) => vec![(Part::Stores, Who::All)],
            Self::OverfullStore => vec![(Part::Stores, Who::All), (Part::ControlPlane, Who::All)],
            Self::Compaction | Self::StopSecondApiServer => {
                vec![(Part::ControlPlane, Who::All), (Part::Links(Server::Api), Who::All)]
            }
            Self::RestartApiServer
            | Self::Storm429
            | Self::Storm500
            | Self::RecreateCrd
            | Self::RestoreEtcd
            | Self::HungWebhook
            | Self::ThrottledNamespace => {
                vec![(Part::ControlPlane, Who::All)]
            }
        };
        // While etcd is restored, the checker cannot tell what else went back.
        if [self, other].contains(&Self::RestoreEtcd) {
            return true;
        }
        let theirs = parts(other);
        parts(self)
            .iter()
            .any(|(part, who)| theirs.iter().any(|(same, whom)| part == same && who.meets(*whom)))
    }

    /// Whether it ends a process of kubebus.
    pub fn restarts_a_service(self) -> bool {
        matches!(self, Self::Kill(_) | Self::Terminate(_) | Self::RollingRestart | Self::ClockJump(_))
    }

    /// The replicas that it may put out of action, if it leaves an API server and a majority of NATS that work.
    fn spares_the_servers(self) -> Option<Option<Who>> {
        match self {
            Self::Kill(who)
            | Self::Terminate(who)
            | Self::Pause(who)
            | Self::Link(_, _, who)
            | Self::ClockJump(who) => Some(Some(who)),
            Self::KillNatsLeader
            | Self::CutOffNats(_)
            | Self::EmptyStore(_)
            | Self::TornStore(_)
            | Self::OverfullStore
            | Self::StopSecondApiServer
            | Self::HungWebhook
            | Self::ThrottledNamespace
            | Self::RecreateCrd => Some(None),
            _ => None,
        }
    }
}

/// A fault with its timing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    /// The fault.
    pub fault: Fault,
    /// When it begins, counted from the start of its round.
    pub after: Duration,
    /// How long it lasts, if it is one that lasts.
    pub hold: Duration,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} for {:.1?}", self.fault, self.hold)
    }
}

/// Faults that overlap. The pipeline must recover and converge before the next round.
#[derive(Clone, Debug, PartialEq)]
pub struct Round {
    /// The faults.
    pub steps: Vec<Step>,
    /// Whether the workload goes on during the recovery. If not, the recovery's writes are counted.
    pub busy_recovery: bool,
}

impl Round {
    /// One fault that lasts this many seconds.
    pub fn alone(fault: Fault, seconds: u64) -> Self {
        let step = Step { fault, after: Duration::ZERO, hold: Duration::from_secs(seconds) };
        Self { steps: vec![step], busy_recovery: false }
    }

    /// Whether it leaves a healthy replica of every service, an API server and a majority of NATS. Work must
    /// then go on during its faults, which last until it has.
    pub fn is_survivable(&self) -> bool {
        let Some(hit) =
            self.steps.iter().map(|step| step.fault.spares_the_servers()).collect::<Option<Vec<_>>>()
        else {
            return false;
        };
        let is_hit = |service, number| hit.iter().flatten().any(|who| who.covers(service, number));
        SERVICES.iter().all(|service| !is_hit(service, 0) || !is_hit(service, 1))
    }

    /// Whether nodes must go NotReady in it.
    pub fn is_long(&self) -> bool {
        !self.is_survivable() && self.steps.iter().any(|step| step.after + step.hold >= SAFE_OUTAGE)
    }
}

/// An endless sequence of rounds. Every kind of fault occurs once before any occurs again.
pub fn rounds(seed: u64) -> impl Iterator<Item = Round> {
    let (mut rng, mut deck) = (Rng::with_seed(seed), Vec::new());
    std::iter::repeat_with(move || {
        if deck.is_empty() {
            deck = shuffled(&mut rng);
        }
        let mut faults: Vec<Fault> = Vec::new();
        for _ in 0..[1, 1, 1, 2, 2, 3][rng.usize(..6)] {
            let fits = deck.iter().rposition(|fault| !faults.iter().any(|taken| taken.clashes(*fault)));
            faults.extend(fits.map(|at| deck.remove(at)));
        }
        let alone = faults.len() == 1;
        let step = |fault| {
            // Around a member's timeout, past an intent's deadline and a stall, and at the edge of the promise.
            let hold = match rng.u8(..10) {
                0..6 => rng.u64(1_000..6_000),
                9 if alone => 29_000,
                _ => rng.u64(11_000..17_000),
            };
            let after = if alone { 0 } else { rng.u64(..3_000) };
            Step { fault, after: Duration::from_millis(after), hold: Duration::from_millis(hold) }
        };
        let mut round = Round { steps: faults.into_iter().map(step).collect(), busy_recovery: rng.bool() };
        if alone && round.is_survivable() && rng.u8(..5) == 0 {
            round.steps[0].hold = LASTING;
        }
        round
    })
}

/// As many rounds as it takes to have this many faults.
pub fn first(faults: usize, rounds: impl Iterator<Item = Round>) -> impl Iterator<Item = Round> {
    let mut count = 0;
    let wanted = move |round: &Round| {
        let before = count;
        count += round.steps.len();
        before < faults
    };
    rounds.take_while(wanted)
}

/// An outage that is long enough for every node to go NotReady.
pub fn long_outage(seed: u64) -> Round {
    let dead = |server| Fault::Link(server, Trouble::Dead, Who::All);
    let faults =
        [Fault::KillNats, dead(Server::Api), Fault::Kill(Who::All), dead(Server::Nats), Fault::Storm500];
    Round::alone(faults[(seed % 5) as usize], 65)
}

fn shuffled(rng: &mut Rng) -> Vec<Fault> {
    // The watcher and the writer are in every path, so they are hit more often.
    let service = |rng: &mut Rng, among: usize| {
        let among = if rng.u8(..3) == 0 { 2 } else { among };
        SERVICES[rng.usize(..among)]
    };
    let mut deck = vec![
        Fault::RollingRestart,
        Fault::KillNatsLeader,
        Fault::KillNats,
        Fault::BackUpNats,
        Fault::Wipe,
        Fault::Restore,
        Fault::FullStore,
        Fault::RestartApiServer,
        Fault::Compaction,
        Fault::Storm429,
        Fault::Storm500,
        Fault::RecreateCrd,
        Fault::CutOffNats(rng.usize(..3)),
        Fault::CutRoute(rng.usize(..3)),
        Fault::EmptyStore(rng.usize(..3)),
        Fault::TornStore(rng.usize(..3)),
        Fault::OverfullStore,
        Fault::ClockJump(Who::One(SERVICES[rng.usize(..SERVICES.len())], rng.usize(..2))),
        Fault::StopSecondApiServer,
        Fault::RestoreEtcd,
        Fault::HungWebhook,
        Fault::ThrottledNamespace,
        Fault::Link(Server::Api, Trouble::Stalled, Who::One("writer", rng.usize(..2))),
        Fault::Link(
            Server::Api,
            Trouble::Lying,
            [Who::One("watcher", 0), Who::One("writer", 0), Who::All][rng.usize(..3)],
        ),
    ];
    for signal in [Fault::Kill, Fault::Terminate, Fault::Pause] {
        deck.push(signal(Who::One(service(rng, SERVICES.len()), rng.usize(..2))));
        deck.push(signal(Who::One(service(rng, SERVICES.len()), rng.usize(..2))));
        deck.push(signal(Who::Both(service(rng, SERVICES.len()))));
    }
    for (server, among) in [(Server::Nats, SERVICES.len()), (Server::Api, 2)] {
        for trouble in [Trouble::Cut, Trouble::Slow, Trouble::Stalled, Trouble::Dead] {
            let name = service(rng, among);
            let who = [Who::One(name, rng.usize(..2)), Who::Both(name), Who::All][rng.usize(..3)];
            deck.push(Fault::Link(server, trouble, who));
        }
    }
    rng.shuffle(&mut deck);
    deck
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_seed_fixes_a_schedule_with_every_kind_alone_or_overlapping_and_none_long() {
        let seeded = |seed| Vec::from_iter(first(41, rounds(seed)));
        for seed in 0..50 {
            let schedule = seeded(seed);
            assert_eq!(schedule, seeded(seed));
            assert_ne!(schedule, seeded(seed + 1));
            let steps = Vec::from_iter(schedule.iter().flat_map(|round| &round.steps));
            assert!((41..44).contains(&steps.len()));
            assert_eq!(BTreeSet::from_iter(steps.iter().map(|step| step.fault.kind())).len(), 37);
            assert!(schedule.iter().any(|round| round.steps.len() > 1));
            assert!(!schedule.iter().any(Round::is_long) && long_outage(seed).is_long());
        }
    }

    #[test]
    fn a_round_is_survivable_if_it_leaves_one_of_everything() {
        let survivable = |faults: &[Fault]| {
            let steps = faults.iter().map(|fault| Round::alone(*fault, 1).steps[0]).collect();
            Round { steps, busy_recovery: false }.is_survivable()
        };
        let blind = Fault::Link(Server::Api, Trouble::Stalled, Who::One("writer", 0));
        assert!(survivable(&[blind, Fault::CutOffNats(1), Fault::Kill(Who::One("watcher", 1))]));
        assert!(!survivable(&[blind, Fault::Kill(Who::One("writer", 1))]));
        assert!(!survivable(&[blind, Fault::Wipe]) && !survivable(&[Fault::Pause(Who::Both("lead"))]));
    }

    #[test]
    fn faults_clash_only_over_the_same_thing() {
        let (first, second) = (Who::One("writer", 0), Who::One("writer", 1));
        assert!(Fault::Kill(first).clashes(Fault::Pause(Who::Both("writer"))));
        assert!(Fault::Compaction.clashes(Fault::Link(Server::Api, Trouble::Slow, first)));
        assert!(!Fault::Kill(first).clashes(Fault::Pause(second)));
        assert!(!Fault::Kill(first).clashes(Fault::Link(Server::Nats, Trouble::Cut, first)));
    }
}
