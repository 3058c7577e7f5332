//! `cargo faults`: the long schedule of faults, and the soak.

#![allow(clippy::expect_used, reason = "a panic is how a run fails")]

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use futures::{StreamExt, stream};
use kubebus_faults::schedule::{self, Round};
use kubebus_faults::{Report, run};
use kubebus_sandbox::{Sandbox, tools};

/// Runs seeded faults against every service on a local cluster, and exits with 1 if a promise is broken.
#[derive(Parser)]
#[command(name = "faults", bin_name = "cargo faults")]
struct Args {
    /// One run for each.
    #[arg(long, default_value = "1,2,3,4,5,6,7,8,9,10", value_delimiter = ',')]
    seeds: Vec<u64>,
    /// The faults of each run.
    #[arg(long, default_value_t = 50)]
    faults: usize,
    /// Use only faults whose description contains this, such as `Wipe` or `Pause(One("writer"`.
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// Let no faults overlap, so that each kind's recovery is timed. The first 41 hold every kind.
    #[arg(long)]
    alone: bool,
    /// Make every fault last this long.
    #[arg(long, value_parser = humantime::parse_duration, value_name = "DURATION")]
    hold: Option<Duration>,
    /// Leave out the outage of 65 s that ends each run.
    #[arg(long)]
    no_long_outage: bool,
    /// Run for this long instead, with no fault that restarts a service, and fail if memory grows.
    #[arg(long, value_parser = humantime::parse_duration, value_name = "DURATION")]
    soak: Option<Duration>,
    /// How many runs at once. Each takes about half a core with a release build.
    #[arg(long, default_value = "1")]
    jobs: NonZeroUsize,
    /// Run this kubebus binary instead of building one.
    #[arg(long, value_name = "PATH")]
    kubebus: Option<PathBuf>,
}

impl Args {
    fn rounds(&self, seed: u64) -> Box<dyn Iterator<Item = Round>> {
        let only = self.only.clone().unwrap_or_default();
        let Self { soak, hold, .. } = *self;
        // Bounded, so that a text which matches nothing ends the run.
        let rounds = schedule::rounds(seed).take(1_000_000).filter_map(move |mut round| {
            round.steps.retain(|step| {
                step.to_string().contains(&only) && !(soak.is_some() && step.fault.restarts_a_service())
            });
            round.steps.iter_mut().for_each(|step| step.hold = hold.unwrap_or(step.hold));
            (!round.steps.is_empty()).then_some(round)
        });
        let alone = self.alone;
        let rounds = rounds.flat_map(move |round| {
            let parts = round.steps.chunks(if alone { 1 } else { usize::MAX });
            Vec::from_iter(parts.map(|steps| Round { steps: steps.into(), ..round }))
        });
        let Some(soak) = soak else {
            let long = (!self.no_long_outage).then(|| schedule::long_outage(seed));
            return Box::new(schedule::first(self.faults, rounds).chain(long));
        };
        let mut began = None;
        Box::new(rounds.take_while(move |_| began.get_or_insert_with(Instant::now).elapsed() < soak))
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    let args = Args::parse();
    let kubebus = match &args.kubebus {
        Some(path) => path.canonicalize().map_err(|error| format!("--kubebus {}: {error}", path.display())),
        // Naming this program too keeps the features that its dependencies were just compiled with.
        None => tools::cargo_build(&["--bin=kubebus", "--example=faults"], "kubebus")
            .map_err(|error| error.to_string()),
    };
    let Ok(kubebus) = kubebus.inspect_err(|error| eprintln!("error: {error}")) else {
        return ExitCode::from(2);
    };
    let runs = stream::iter(&args.seeds)
        .map(|seed| run(Sandbox::builder().kubebus(&kubebus), *seed, args.rounds(*seed)));
    let print = |report: &Report| report.failure.iter().for_each(|failure| println!("{failure}"));
    let reports: Vec<_> = runs.buffer_unordered(args.jobs.get()).inspect(print).collect().await;

    print_recoveries(&reports);
    let faults: usize =
        reports.iter().flat_map(|report| &report.recoveries).map(|(round, _)| round.steps.len()).sum();
    let failed = reports.iter().filter(|report| report.failure.is_some()).count();
    let flat = args.soak.is_none() || print_memory(&reports);
    println!("\n{faults} faults passed; {failed} of {} seeds failed", reports.len());
    if failed == 0 && faults > 0 && flat { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn print_recoveries(reports: &[Report]) {
    let mut times = BTreeMap::<_, Vec<_>>::new();
    for (round, time) in reports.iter().flat_map(|report| &report.recoveries) {
        let kind = match &round.steps[..] {
            _ if round.is_long() => "a long outage".into(),
            [lone] => lone.fault.kind(),
            _ => "overlapping faults".into(),
        };
        times.entry(kind).or_default().push(time.as_secs_f64());
    }
    println!("\n{:<24} {:>6} {:>10} {:>9}", "recovery from", "rounds", "median, s", "worst, s");
    for (kind, mut times) in times {
        times.sort_by(f64::total_cmp);
        let (count, median) = (times.len(), (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2.0);
        println!("{kind:<24} {count:>6} {median:>10.1} {:>9.1}", times[count - 1]);
    }
}

/// Says whether every process's memory was flat.
fn print_memory(reports: &[Report]) -> bool {
    println!("\n{:<30} {:>16} {:>17}", "resident memory, MB", "second quarter", "last quarter");
    let processes = || reports.iter().flat_map(|report| &report.memory);
    for process in processes() {
        let (early, late, verdict) = (
            process.early as f64 / 1e6,
            process.late as f64 / 1e6,
            if process.is_flat() { "" } else { "  grew" },
        );
        println!("{:<30} {early:>16.1} {late:>17.1}{verdict}", process.name);
    }
    processes().next().is_some() && processes().all(|process| process.is_flat())
}
