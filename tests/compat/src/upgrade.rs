//! A rolling upgrade and a rollback, under the fault suite's workload and checker.
//!
//! Where every service has a replica of each build, either might do all the work. So the steps also leave
//! one build alone in each role: old watchers under new writers, an old core under new workers, and the reverse.

use std::path::Path;
use std::time::Duration;

use kubebus_faults::schedule::{Fault, Round, SERVICES, Step, Who};
use kubebus_faults::{Checked, Runner, run_script};
use kubebus_sandbox::Sandbox;

use crate::Verdict;
use crate::release::Release;
use crate::today::Today;

const SEED: u64 = 1;

pub async fn check(release: &Release, today: &Today) -> Verdict {
    let old = release.kubebus();
    let script = async |runner: &Runner| script(runner, &old, today.kubebus()).await;
    run_script(Sandbox::builder().kubebus(&old), SEED, &[], script).await?;
    Ok("no promise broke in an upgrade, in faults among mixed replicas, or in a rollback".into())
}

async fn script(runner: &Runner<'_>, old: &Path, new: &Path) -> Checked<()> {
    let (core, workers) = SERVICES.split_at(2);
    let roll = async |what: &str, services: &[&'static str], numbers: &[usize], kubebus: &Path| {
        let replace_in_turn = async {
            for number in numbers {
                let who = replicas(services, *number);
                runner.stop(&who).await;
                runner.start(&who, kubebus).await;
            }
        };
        runner.under_load(what, replace_in_turn).await
    };

    roll("upgrading replica 0 of every service", &SERVICES, &[0], new).await?;
    // Each build takes the other's claims without a handover, and the paused one wakes up deposed.
    runner.round(&on_every_service(Fault::Pause, 1)).await?;
    runner.round(&on_every_service(Fault::Kill, 0)).await?;
    // Both builds race to make the streams again.
    runner.round(&Round::alone(Fault::Wipe, 0)).await?;
    roll("upgrading replica 1 of every service", &SERVICES, &[1], new).await?;

    roll("rolling the watchers back", &["watcher"], &[0, 1], old).await?;
    roll("rolling the writers back, under new workers", &["writer"], &[0, 1], old).await?;
    roll("rolling the workers back", workers, &[0, 1], old).await?;

    roll("upgrading the watchers and writers, under old workers", core, &[0, 1], new).await?;
    roll("rolling the watchers back, under new writers", &["watcher"], &[0, 1], old).await
}

fn replicas(services: &[&'static str], number: usize) -> Vec<Who> {
    services.iter().map(|service| Who::One(service, number)).collect()
}

/// A fault on one replica of every service, for longer than any member's timeout.
fn on_every_service(fault: fn(Who) -> Fault, number: usize) -> Round {
    let step = |who| Step { fault: fault(who), after: Duration::ZERO, hold: Duration::from_secs(8) };
    Round { steps: replicas(&SERVICES, number).into_iter().map(step).collect(), busy_recovery: true }
}
