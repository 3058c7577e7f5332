//! What ten times the objects cost each worker and the watcher: a start, memory, and one change.

mod subject;

use kubebus_sandbox::Sandbox;

use self::subject::Subject;
use super::figure::{Figure, Samples, Target};
use super::stage::{Setup, cpu, megabytes};

/// The most that the cost of one change may grow and still count as flat.
const FLAT: f64 = 1.5;

pub async fn run(setup: &Setup) -> Vec<Figure> {
    let mut figures = Vec::new();
    for subject in Subject::ALL {
        eprintln!("{}", subject.service());
        let [small, large] = measure(&setup.sandbox.clone().start().await, subject, setup.runs).await;
        let (count, objects) = subject.objects();
        let works = [("CPU to start, ms", 11.0), ("memory, MB", 11.0), ("CPU for a change, µs", FLAT)];
        figures.extend(works.into_iter().enumerate().map(|(at, (work, limit))| {
            let figure =
                Figure::new(format!("{}, {} {objects}: {work}", subject.service(), count * 10), &large[at]);
            figure.beside(format!("{count} {objects}"), &small[at]).target(Target::AtMost(limit))
        }));
    }
    figures
}

async fn measure(sandbox: &Sandbox, subject: Subject, runs: usize) -> [[Samples; 3]; 2] {
    let (mut service, mut others) = subject.start(sandbox).await;
    let (mut sizes, small) = (<[[Samples; 3]; 2]>::default(), subject.objects().0);
    for (added, [start, memory, change]) in [0..small, small..small * 10].into_iter().zip(&mut sizes) {
        let count = added.end;
        others.extend(subject.add(sandbox, added).await);
        for run in 0..runs {
            service.terminate().await;
            service.restart();
            subject.caught_up(&service, count).await;
            let started = cpu(&service);
            start.push(started * 1e3);
            memory.push(megabytes(&service));
            let changes = subject.change(sandbox, &service, count, run).await;
            change.push((cpu(&service) - started) * 1e6 / changes);
        }
    }
    sizes
}
