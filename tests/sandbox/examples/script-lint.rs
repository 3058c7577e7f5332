//! Runs a pinned Deno's formatter, linter and type checker on the console's script and styles.

use std::error::Error;
use std::path::Path;
use std::process::{Command, ExitCode};

use kubebus_sandbox::tools::{self, Package};

const DENO: Package = Package {
    name: "deno",
    version: "2.8.0",
    build: "h6046fbb_0.conda",
    sha256: "5cc38f3033cf3e470f50b9e1c8233bf6cc4719502b65dcccf0bafa5be4ba5648",
};
const CHECKS: [&str; 3] =
    ["fmt --check --line-width=120 console.js console.css", "lint console.js", "check console.js"];

fn main() -> ExitCode {
    lint().map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn lint() -> Result<(), Box<dyn Error>> {
    let deno = tools::conda(&format!("deno-{}", DENO.version), &[DENO])?.join("deno");
    let assets = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../services/cli/src/console/assets");
    for check in CHECKS {
        let mut command = Command::new(&deno);
        command.args(check.split(' ')).env("DENO_NO_UPDATE_CHECK", "1").current_dir(&assets);
        if !command.status()?.success() {
            return Err(format!("deno {check} failed").into());
        }
    }
    Ok(())
}
