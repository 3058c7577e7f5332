//! `cargo demo`: every service as its own process, on a real local cluster. The story is in [`scenes`].

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used, reason = "a panic is how a scene fails")]

mod scenes;
mod stage;

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use kubebus_sandbox::tools;

use crate::stage::Stage;

/// Runs every kubebus service on a local Kubernetes control plane and NATS, until Ctrl-C.
#[derive(Parser)]
#[command(name = "demo", bin_name = "cargo demo")]
struct Args {
    /// Check that every scene plays, then exit.
    #[arg(long)]
    verify: bool,
    /// Also run Jaeger and Prometheus. The first time, Jaeger takes some minutes to build.
    #[arg(long)]
    observe: bool,
    /// Run this kubebus binary instead of building one.
    #[arg(long, value_name = "PATH")]
    kubebus: Option<PathBuf>,
}

#[tokio::main]
async fn main() -> ExitCode {
    let args = Args::parse();
    let kubebus = match prepare(args.kubebus, args.observe) {
        Ok(kubebus) => kubebus,
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::FAILURE;
        }
    };
    let mut stage = Stage::set(kubebus, args.observe).await;
    scenes::play(&mut stage).await;
    stage.check_services();
    if args.verify {
        println!("\nVerified: every scene played, and every service still runs.");
    } else {
        stage.stay_up().await;
    }
    ExitCode::SUCCESS
}

/// Gets every program that the demo runs, and returns the path of `kubebus`.
fn prepare(given: Option<PathBuf>, observe: bool) -> Result<PathBuf, Box<dyn Error>> {
    let kubebus = match given {
        Some(path) => {
            path.canonicalize().map_err(|error| format!("--kubebus {}: {error}", path.display()))?
        }
        // Naming the demo too keeps the features that its dependencies were just compiled with.
        None => tools::cargo_build(&["--bin=kubebus", "--example=demo"], "kubebus")?,
    };
    tools::kubernetes()?;
    tools::nats_server()?;
    if observe {
        tools::jaeger()?;
        tools::prometheus()?;
    }
    Ok(kubebus)
}
