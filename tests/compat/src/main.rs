//! `cargo compat`: builds each earlier release from git history, and checks that this tree keeps its promises.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used, reason = "a panic is how a part fails")]

mod api;
mod chart;
mod examples;
mod flags;
mod json;
mod pods;
mod release;
mod store;
mod today;
mod upgrade;

use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, ValueEnum};
use futures::FutureExt;

use crate::release::Release;
use crate::today::Today;

/// Each release's number and commit. Add a line for a new one.
const RELEASES: &[(u32, &str)] = &[
    (1, "5ec2aeda42d4d77758d79e489ad6af456b4f5e18"), // 0.1.0
];

/// Checks this tree against earlier releases. Exits with 1 if a part fails, and with 2 if a build does.
#[derive(Parser)]
#[command(name = "compat", bin_name = "cargo compat")]
struct Args {
    /// The parts to run [default: all but pods]
    parts: Vec<Part>,
    /// Check against this release alone
    #[arg(long, value_name = "NUMBER")]
    release: Option<u32>,
    /// Run this kubebus binary as today's instead of building one
    #[arg(long, value_name = "PATH")]
    kubebus: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Part {
    /// Its subcommands, flags, variables and defaults are still there
    Flags,
    /// Its chart values are still accepted and rendered
    Chart,
    /// A program that uses all of its public Rust items still compiles
    Api,
    /// Its Rust and Python examples still work
    Examples,
    /// What it stored in NATS and Kubernetes opens whole, and is not rewritten
    Store,
    /// Its services run beside today's under load, through an upgrade and a rollback
    Upgrade,
    /// Its chart upgrades to today's on a real kubelet; tests/real-node/run starts this part
    Pods,
}

/// What a part has shown, or what it found broken.
type Verdict = Result<String, String>;

impl Part {
    async fn check(self, release: &Release, today: &Today) -> Verdict {
        match self {
            Self::Flags => flags::check(release, today),
            Self::Chart => chart::check(release),
            Self::Api => api::check(release),
            Self::Examples => examples::check(release, today).await,
            Self::Store => store::check(release, today).await,
            Self::Upgrade => upgrade::check(release, today).await,
            Self::Pods => pods::check(release, today),
        }
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    run(Args::parse()).await.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::from(2)
    })
}

async fn run(args: Args) -> Result<ExitCode, Box<dyn std::error::Error>> {
    let unprivileged = Part::value_variants().iter().copied().filter(|part| !matches!(part, Part::Pods));
    let parts = if args.parts.is_empty() { unprivileged.collect() } else { args.parts };
    let mut releases = Vec::new();
    for (number, commit) in RELEASES {
        if args.release.is_none_or(|wanted| wanted == *number) {
            releases.push(Release::build(*number, commit)?);
        }
    }
    if releases.is_empty() {
        return Err("--release names no release; RELEASES in tests/compat/src/main.rs lists them".into());
    }
    let today = match &args.kubebus {
        Some(path) => Today::given(path)?,
        None => Today::build()?,
    };

    let mut summary = Vec::new();
    let mut code = ExitCode::SUCCESS;
    for release in &releases {
        for part in &parts {
            let title = format!("release {}: {}", release.number, format!("{part:?}").to_lowercase());
            eprintln!("\n== {title}");
            let began = Instant::now();
            let verdict = AssertUnwindSafe(part.check(release, &today)).catch_unwind().await;
            let outcome = match verdict.unwrap_or_else(|_| Err("a step failed, as printed above".into())) {
                Ok(shown) => format!("ok: {shown}"),
                Err(broken) => {
                    eprintln!("{broken}");
                    code = ExitCode::FAILURE;
                    "FAILED, as printed above".into()
                }
            };
            summary.push(format!("{title:<20} {:>4} s  {outcome}", began.elapsed().as_secs()));
        }
    }
    println!("\n{}", summary.join("\n"));
    Ok(code)
}
