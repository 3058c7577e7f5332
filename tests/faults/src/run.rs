//! One run: rounds of faults under the workload, each followed by the checks.

use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use kubebus_sandbox::{Builder, PATIENCE, Sandbox};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::check::{Checker, Owners, events, storms, storms_in_a_fault, unprompted};
use crate::inject::{Gate, Injector};
use crate::memory::Growth;
use crate::rig::{self, Files, POD_LOG, Replica, Rig};
use crate::schedule::{Fault, Round, SAFE_OUTAGE, Step, Who};
use crate::timeline::Timeline;
use crate::workload::Workload;

/// How long the workload runs before a round's faults.
const LEAD_IN: Duration = Duration::from_secs(1);
/// How long a call that lost a race may still be on its way once the outputs are right.
const SETTLING: Duration = Duration::from_secs(1);
const REST: Duration = Duration::from_secs(2);
/// How long the workload goes on after the faults, in a round with a busy recovery.
const BUSY_FOR: Duration = Duration::from_secs(3);
/// How long every worker may take to act on a change while survivable faults last.
const PROGRESS_WITHIN: Duration = Duration::from_secs(60);
const NUDGE_EVERY: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(50);

/// What a run came to.
#[derive(Debug, Default)]
pub struct Report {
    /// The broken promises, with the seed and the timeline. The run ends with the first round that has any.
    pub failure: Option<String>,
    /// Each round that passed, with the time from the end of its faults until every output was right
    /// again.
    pub recoveries: Vec<(Round, Duration)>,
    /// Each process's memory, sampled after each round. It means something only if no round restarts one.
    pub memory: Vec<Growth>,
}

/// Runs the rounds on a new sandbox, and then a rolling restart at rest. The seed fixes the workload.
pub async fn run(sandbox: Builder, seed: u64, rounds: impl IntoIterator<Item = Round>) -> Report {
    let mut report = Report::default();
    let script = async |runner: &Runner| runner.run(rounds, &mut report).await;
    report.failure = perform(sandbox, seed, &[], true, script).await.err();
    report
}

/// Starts every service that release 1 has on a new sandbox, and hands over to `script`. The error holds the broken
/// promises, with the timeline.
pub async fn run_script(
    sandbox: Builder,
    seed: u64,
    writer_flags: &[&str],
    script: impl AsyncFnOnce(&Runner) -> Checked<()>,
) -> Result<(), String> {
    perform(sandbox, seed, writer_flags, false, script).await
}

async fn perform(
    sandbox: Builder,
    seed: u64,
    writer_flags: &[&str],
    with_later_services: bool,
    script: impl AsyncFnOnce(&Runner) -> Checked<()>,
) -> Result<(), String> {
    let timeline = Timeline::new(seed);
    let sandbox = rig::servers(sandbox).await;
    let files = Files::new(&sandbox);
    let workload = Workload::create(sandbox.api(), &files, seed).await;
    let rig = Rig::start(sandbox, &files, writer_flags, with_later_services).await;
    let checker = Checker::start(&rig.sandbox, &files, workload.wishes.clone(), with_later_services);
    let runner =
        Runner { injector: Injector::new(&rig, &checker), rig: &rig, workload, checker: &checker, timeline };

    let whole = async {
        runner.converge().await?;
        script(&runner).await?;
        runner.converge().await?;
        none_of(rig.casualties().await)
    };
    let outcome = AssertUnwindSafe(whole).catch_unwind().await;
    let outcome = outcome.unwrap_or_else(|_| Err(vec!["a step of the run failed, as printed above".into()]));
    outcome.map_err(|mut broken| {
        broken.extend(checker.take_violations());
        broken.truncate(30);
        rig.sandbox.print_log_tails();
        format!("{}seed {seed} failed:\n  {}", runner.timeline, broken.join("\n  "))
    })
}

/// A result whose error lists the promises that were broken.
pub type Checked<T> = Result<T, Vec<String>>;

fn none_of(broken: Vec<String>) -> Checked<()> {
    if broken.is_empty() { Ok(()) } else { Err(broken) }
}

/// The running services, with their workload and their checker.
pub struct Runner<'a> {
    rig: &'a Rig,
    workload: Workload,
    checker: &'a Checker,
    injector: Injector<'a>,
    timeline: Timeline,
}

impl Runner<'_> {
    async fn run(&self, rounds: impl IntoIterator<Item = Round>, report: &mut Report) -> Checked<()> {
        // A restore needs a copy.
        self.round(&Round::alone(Fault::BackUpNats, 0)).await?;
        let mut samples = vec![Vec::new(); self.rig.replicas.len()];
        for round in rounds {
            let recovery = self.round(&round).await?;
            self.check_the_log().await?;
            report.recoveries.push((round, recovery));
            for (replica, samples) in self.rig.replicas.iter().zip(&mut samples) {
                samples.push(replica.process.lock().await.rss());
            }
        }
        for (replica, samples) in self.rig.replicas.iter().zip(&samples) {
            report.memory.extend(Growth::of(replica.process.lock().await.name(), samples));
        }
        self.timeline.note("a rolling restart at rest");
        let (pods, logged) = self.check_the_log().await?;
        self.rest(async || {
            self.injector.inject(Round::alone(Fault::RollingRestart, 0).steps[0], &Gate::opened()).await;
            sleep(REST).await;
        })
        .await?;
        match self.check_the_log().await? {
            (same, more) if same == pods && more != logged => {
                Err(vec![format!("a restart at rest took the log from {logged} events to {more}")])
            }
            _ => Ok(()),
        }
    }

    /// Waits until replaying the subscription gives the cluster's pods. Gives those, and the number of events.
    async fn check_the_log(&self) -> Checked<(events::Pods, usize)> {
        let began = Instant::now();
        loop {
            let printed = self.sandbox().kubebus(["events", POD_LOG]).output().await;
            let replayed = events::replay(&printed.stdout).map_err(|broken| vec![broken])?;
            let pods = self.checker.pods();
            if replayed == pods && printed.code == Some(0) {
                let [gaps, merged] =
                    ["io.kubebus.gap", r#""merged":true"#].map(|text| printed.stdout.matches(text).count());
                let count = printed.stdout.lines().count();
                self.timeline.note(format_args!(
                    "the log has {count} events, {merged} of them merged, and {gaps} gaps"
                ));
                return Ok((pods, count));
            }
            if began.elapsed() > PATIENCE {
                let wrong =
                    pods.keys().chain(replayed.keys()).filter(|name| pods.get(*name) != replayed.get(*name));
                let wrong = wrong.map(|name| {
                    format!("the log ends with {name} as {:?}, not {:?}", replayed.get(name), pods.get(name))
                });
                return Err(wrong.chain([printed.stderr]).collect());
            }
            sleep(NUDGE_EVERY).await;
        }
    }

    /// The servers.
    pub fn sandbox(&self) -> &Sandbox {
        &self.rig.sandbox
    }

    /// Stops these replicas with SIGTERM.
    pub async fn stop(&self, who: &[Who]) {
        join_all(self.replicas(who).map(async |replica| replica.process.lock().await.terminate().await))
            .await;
    }

    /// Starts stopped replicas again from this `kubebus` binary, and waits until they are ready.
    pub async fn start(&self, who: &[Who], kubebus: &Path) {
        let kubebus = kubebus.canonicalize().expect("find a kubebus binary");
        let start = async |replica: &Replica| {
            let mut process = replica.process.lock().await;
            process.set_program(&kubebus);
            process.restart();
            process.ready().await;
            assert_eq!(process.program(), kubebus, "the program of {}", process.name());
        };
        join_all(self.replicas(who).map(start)).await;
    }

    fn replicas(&self, who: &[Who]) -> impl Iterator<Item = &Replica> {
        who.iter().flat_map(|who| self.rig.of(*who))
    }

    /// Does `action` while the workload runs, and then makes the checks that follow a round of faults.
    pub async fn under_load(&self, what: &str, action: impl Future<Output = ()>) -> Checked<()> {
        let action = async {
            self.timeline.note(what);
            action.await;
            Ok(Instant::now())
        };
        self.recover_from(action, true).await?;
        none_of(self.rig.casualties().await)?;
        none_of(self.checker.take_violations())
    }

    /// Injects a round's faults while the workload runs, checks the promises, and gives the time to recover.
    pub async fn round(&self, round: &Round) -> Checked<Duration> {
        let lone = round.steps.first().filter(|_| round.steps.len() == 1);
        let traces = || {
            lone.filter(|step| step.hold >= LEAD_IN * 3).and_then(|step| self.injector.traces_of(step.fault))
        };
        let traces_before = traces();
        let restores_etcd = round.steps.iter().any(|step| step.fault == Fault::RestoreEtcd);
        self.checker.allow_lapses(round.is_long() || restores_etcd);
        let faults = async {
            let gate = if round.is_survivable() { Gate::closed() } else { Gate::opened() };
            let steps = join_all(round.steps.iter().map(|step| self.step(*step, &gate)));
            self.checker.set_survivable(round.is_survivable());
            let (ends, progress) = tokio::join!(steps, self.demand_progress(round, &gate));
            progress.map(|()| ends.into_iter().max().unwrap_or_else(Instant::now))
        };
        let recovery = self.recover_from(faults, round.busy_recovery).await?;
        self.checker.set_survivable(false);
        let lapses = self.checker.allow_lapses(false);
        if lapses > 0 {
            self.timeline.note(format_args!("{lapses} nodes went NotReady"));
        }
        if (round.is_long() && lapses == 0) || traces_before.is_some_and(|before| traces() == Some(before)) {
            return Err(vec!["the fault had no effect, so it proves nothing".into()]);
        }
        none_of(self.rig.casualties().await)?;
        none_of(self.checker.take_violations())?;
        Ok(recovery)
    }

    /// Keeps a survivable round's faults in force until every worker has acted on a change made during them.
    async fn demand_progress(&self, round: &Round, gate: &Gate) -> Checked<()> {
        let _open_at_the_end = gate.open.clone().drop_guard();
        if round.is_survivable() {
            _ = gate.in_force.acquire_many(round.steps.len() as u32).await;
            sleep(LEAD_IN).await;
            let began = Instant::now();
            let last = self.touch(PROGRESS_WITHIN, "made no progress during the faults").await?;
            self.timeline.note(format_args!("progress in {:.1?}; last: {last}", began.elapsed()));
        }
        Ok(())
    }

    /// Runs the workload through `trouble`, which gives the moment that it ended, and waits until the
    /// cluster is at rest again. Gives the time to recover. `busy` is [`Round::busy_recovery`].
    async fn recover_from(
        &self,
        trouble: impl Future<Output = Checked<Instant>>,
        busy: bool,
    ) -> Checked<Duration> {
        let stop = CancellationToken::new();
        let faults = async {
            let _stop_at_the_end = stop.clone().drop_guard();
            let began = Instant::now();
            sleep(LEAD_IN).await;
            let ended = trouble.await?;
            none_of(storms_in_a_fault(&self.checker.take_writes(), began.elapsed()))?;
            sleep(if busy { BUSY_FOR } else { Duration::ZERO }).await;
            Checked::Ok(ended)
        };
        let ended = tokio::join!(faults, self.workload.churn(&stop)).0?;
        // Before any input is touched, since that would mend a lost wake-up.
        self.converge().await?;
        let recovery = ended.elapsed();
        self.timeline.note(format_args!("recovered in {recovery:.1?}"));

        let owners = Owners::from_now(self.rig).await;
        self.touch(PATIENCE, "did not recover").await?;
        self.checker.allow_going_back(false);
        self.converge().await?;
        let writes = self.checker.take_writes();
        if !busy {
            none_of(storms(&writes, ended.elapsed()))?;
        }
        self.rest(async || sleep(REST).await).await?;
        none_of(owners.shared_keys())?;
        Ok(recovery)
    }

    async fn step(&self, step: Step, gate: &Gate) -> Instant {
        sleep(step.after).await;
        self.timeline.note(step);
        let mut injecting = std::pin::pin!(self.injector.inject(step, gate));
        let ended = match tokio::time::timeout(SAFE_OUTAGE, &mut injecting).await {
            Ok(ended) => ended,
            Err(_) => {
                if step.fault == Fault::RestartApiServer {
                    self.timeline.note("the API server is so slow to start that nodes may go NotReady");
                    self.checker.allow_lapses(true);
                }
                injecting.await
            }
        };
        self.timeline.note(format_args!("end of {:?}", step.fault));
        ended
    }

    /// Changes an input of every worker, waits until each has acted on it, and names the last to do so.
    async fn touch(&self, limit: Duration, failure: &str) -> Checked<String> {
        let number = self.workload.touch().await;
        let began = Instant::now();
        let mut last = Vec::new();
        loop {
            let behind = self.checker.behind(number);
            if behind.is_empty() {
                self.workload.release(number).await;
                return Ok(last.join(", "));
            }
            none_of(self.checker.take_violations())?;
            if began.elapsed() > limit {
                return Err(behind.iter().map(|worker| format!("{worker} {failure}")).collect());
            }
            last = behind;
            sleep(POLL).await;
        }
    }

    /// Waits until every output is what its inputs call for.
    pub async fn converge(&self) -> Checked<()> {
        let (began, mut nudged) = (Instant::now(), Instant::now());
        loop {
            let differences = self.checker.differences();
            none_of(self.checker.take_violations())?;
            if differences.is_empty() || began.elapsed() > PATIENCE {
                self.timeline.note(format_args!(
                    "{} differences after {:.1?}",
                    differences.len(),
                    began.elapsed()
                ));
                return none_of(differences.iter().map(|what| format!("no convergence: {what}")).collect());
            }
            if nudged.elapsed() > NUDGE_EVERY
                && differences.iter().any(|what| what.ends_with("is on no node"))
            {
                self.workload.nudge().await;
                nudged = Instant::now();
            }
            sleep(POLL).await;
        }
    }

    /// Checks that kubebus writes only heartbeats `meanwhile`. That is done again if one of Kubernetes' own
    /// controllers was still changing an input.
    pub async fn rest(&self, meanwhile: impl AsyncFn()) -> Checked<()> {
        let began = Instant::now();
        while began.elapsed() < PATIENCE {
            let term = self.checker.term();
            sleep(SETTLING).await;
            let mut writes = self.checker.take_writes();
            writes.retain(|call| !call.ours);
            meanwhile().await;
            writes.extend(self.checker.take_writes());
            match unprompted(&writes, self.checker.term() != term) {
                Some(needless) => return none_of(needless),
                None => self.converge().await?,
            }
        }
        Err(vec!["the cluster never came to rest".into()])
    }
}
