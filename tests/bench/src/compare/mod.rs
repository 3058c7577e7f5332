//! kubebus beside what users run today. Each comparison has one control plane, on which the contenders
//! take turns.

mod chart;
mod distance;
pub mod figure;
mod fleet;
mod growth;
mod kwok;
mod latency;
pub mod pods;
mod replicas;
mod report;
mod rest;
mod saturation;
pub mod stage;

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use kubebus_sandbox::{Builder, tools};

use self::figure::Figure;
use self::stage::Setup;

#[derive(clap::Args)]
pub struct Args {
    /// The comparisons to run [default: all].
    #[arg(value_enum)]
    only: Vec<Comparison>,
    /// The turns that each contender gets.
    #[arg(long, default_value = "3")]
    runs: NonZeroUsize,
    /// A kwok binary, which the comparison `kwok` needs.
    #[arg(long, value_name = "PATH")]
    kwok: Option<PathBuf>,
    /// A release build of kubebus's release 1, which the comparison `rest` needs.
    #[arg(long, value_name = "PATH")]
    release_1: Option<PathBuf>,
    /// Where the figures, report.md and chart.svg go. Figures of earlier runs there are reported too.
    #[arg(long, default_value = "target/compare", value_name = "DIR")]
    out: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Comparison {
    /// From a MachineDeployment's change to its Cluster's status.
    Latency,
    /// The same on three NATS servers, with TLS and impersonation.
    Shipped,
    /// A change's delay when the watcher is far from NATS.
    Distance,
    /// Lease renewals as fast as they go.
    Saturation,
    /// 5,000 nodes, beside kwok.
    Kwok,
    /// 10,000 nodes for 5 minutes.
    Fleet,
    /// Five controllers over 20,000 pods, and a cold start over 50,000.
    Pods,
    /// 1, 2 and 4 replicas of a slow worker.
    Replicas,
    /// Ten times the objects, for each worker and the watcher.
    Growth,
    /// CPU while nothing changes, beside release 1.
    Rest,
}

impl Comparison {
    fn file(self, out: &Path) -> PathBuf {
        out.join(format!("{self:?}.json").to_lowercase())
    }

    async fn run(self, setup: &Setup, kwok: &Path, release_1: &Path) -> Vec<Figure> {
        match self {
            Self::Latency => latency::run(setup).await,
            Self::Shipped => latency::run_as_shipped(setup).await,
            Self::Distance => distance::run(setup).await,
            Self::Saturation => saturation::run(setup).await,
            Self::Kwok => kwok::run(setup, kwok).await,
            Self::Fleet => fleet::run(setup).await,
            Self::Pods => pods::run(setup).await,
            Self::Replicas => replicas::run(setup).await,
            Self::Growth => growth::run(setup).await,
            Self::Rest => rest::run(setup, release_1).await,
        }
    }
}

/// A missed target is reported, and is no failure.
pub async fn run(sandbox: Builder, kubebus: &Path, Args { only, runs, kwok, release_1, out }: Args) -> bool {
    let all = Comparison::value_variants();
    let chosen = if only.is_empty() { all } else { &only };
    let [kwok, release_1] = [kwok, release_1].map(|path| path.and_then(|path| path.canonicalize().ok()));
    for (needed_by, binary, flag) in
        [(Comparison::Kwok, &kwok, "--kwok"), (Comparison::Rest, &release_1, "--release-1")]
    {
        if binary.is_none() && chosen.contains(&needed_by) {
            eprintln!("error: name a binary that exists with {flag}, or name the other comparisons");
            return false;
        }
    }
    if let Err(error) = fs::create_dir_all(&out) {
        eprintln!("error: cannot make {}: {error}", out.display());
        return false;
    }
    if chosen
        .iter()
        .any(|comparison| matches!(comparison, Comparison::Latency | Comparison::Shipped | Comparison::Pods))
    {
        stage::uncache(&stage::GO);
    }
    let etcd = tools::current_etcd().unwrap_or_else(|error| panic!("{error}")).join("etcd");
    let setup = Setup { sandbox: sandbox.etcd(etcd), runs: runs.get() };
    let [kwok, release_1] = [kwok, release_1].map(Option::unwrap_or_default);
    let nats = tools::nats_server().unwrap_or_else(|error| panic!("{error}")).join("nats-server");
    [kubebus, &nats, &stage::RUST, &kwok, &release_1]
        .into_iter()
        .filter(|it| it.exists())
        .for_each(stage::uncache);
    for comparison in chosen {
        eprintln!("== {comparison:?}");
        let figures = serde_json::to_string(&comparison.run(&setup, &kwok, &release_1).await)
            .expect("encode the figures");
        fs::write(comparison.file(&out), figures).expect("write the figures");
    }
    let stored = all.iter().filter_map(|comparison| fs::read(comparison.file(&out)).ok());
    let figures: Vec<Figure> = stored
        .flat_map(|json| serde_json::from_slice::<Vec<_>>(&json).expect("read stored figures"))
        .collect();
    let report = report::markdown(&figures);
    print!("{report}");
    fs::write(out.join("report.md"), report).expect("write the report");
    fs::write(out.join("chart.svg"), chart::svg(&figures)).expect("write the chart");
    true
}
