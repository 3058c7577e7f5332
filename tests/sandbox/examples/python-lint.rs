//! Runs pinned ruff on all Python code, and mypy on `examples/python-worker`, installing them first if need be.

use std::error::Error;
use std::path::Path;
use std::process::{Command, ExitCode};

use kubebus_sandbox::tools;

const REAL_NODE: &str = "../../tests/real-node";
const CHECKS: [(&str, &[&str]); 3] = [
    ("ruff", &["format", "--check", "--no-cache", ".", REAL_NODE]),
    ("ruff", &["check", "--no-cache", ".", REAL_NODE]),
    ("mypy", &["--cache-dir=/dev/null"]),
];

fn main() -> ExitCode {
    lint().map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn lint() -> Result<(), Box<dyn Error>> {
    let bin = tools::python(&["requirements.txt", "requirements-lint.txt"])?;
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/python-worker");
    for (program, args) in CHECKS {
        if !Command::new(bin.join(program)).args(args).current_dir(&source).status()?.success() {
            return Err(format!("{program} {} failed", args.join(" ")).into());
        }
    }
    Ok(())
}
