//! kubebus beside what users run today. Each comparison has one control plane, on which the contenders
//! take turns.

mod chart;
pub mod figure;
mod fleet;
mod growth;
mod kwok;
mod latency;
pub mod pods;
mod replicas;
mod report;
mod saturation;
pub mod stage;

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use kubebus_sandbox::Builder;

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
    /// Where the figures, report.md and chart.svg go. Figures of earlier runs there are reported too.
    #[arg(long, default_value = "target/compare", value_name = "DIR")]
    out: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Comparison {
    /// From a MachineDeployment's change to its Cluster's status.
    Latency,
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
}

impl Comparison {
    fn file(self, out: &Path) -> PathBuf {
        out.join(format!("{self:?}.json").to_lowercase())
    }

    async fn run(self, setup: &Setup, kwok: &Path) -> Vec<Figure> {
        match self {
            Self::Latency => latency::run(setup).await,
            Self::Saturation => saturation::run(setup).await,
            Self::Kwok => kwok::run(setup, kwok).await,
            Self::Fleet => fleet::run(setup).await,
            Self::Pods => pods::run(setup).await,
            Self::Replicas => replicas::run(setup).await,
            Self::Growth => growth::run(setup).await,
        }
    }
}

/// A missed target is reported, and is no failure.
pub async fn run(sandbox: Builder, Args { only, runs, kwok, out }: Args) -> bool {
    let all = Comparison::value_variants();
    let chosen = if only.is_empty() { all } else { &only };
    let kwok = kwok.and_then(|path| path.canonicalize().ok());
    if kwok.is_none() && chosen.contains(&Comparison::Kwok) {
        eprintln!("error: name a kwok binary with --kwok, or name the other comparisons");
        return false;
    }
    if let Err(error) = fs::create_dir_all(&out) {
        eprintln!("error: cannot make {}: {error}", out.display());
        return false;
    }
    if chosen.iter().any(|comparison| matches!(comparison, Comparison::Latency | Comparison::Pods)) {
        std::sync::LazyLock::force(&stage::GO);
    }
    let (setup, kwok) = (Setup { sandbox, runs: runs.get() }, kwok.unwrap_or_default());
    for comparison in chosen {
        eprintln!("== {comparison:?}");
        let figures =
            serde_json::to_string(&comparison.run(&setup, &kwok).await).expect("encode the figures");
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
