//! Runs a pinned ShellCheck with these arguments, installing it first if need be.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use kubebus_sandbox::tools::{self, Package};

const SHELLCHECK: Package = Package {
    name: "shellcheck",
    version: "0.11.0",
    build: "ha770c72_1.conda",
    sha256: "09335c4ce927c3c47ffbe4f13c18b21cc0bf7b661dba8f7caba699f9e9f26bf3",
};

fn main() -> ExitCode {
    let failure = match tools::conda(&format!("shellcheck-{}", SHELLCHECK.version), &[SHELLCHECK]) {
        Ok(bin) => Command::new(bin.join("shellcheck")).args(std::env::args_os().skip(1)).exec().to_string(),
        Err(error) => error.to_string(),
    };
    eprintln!("cannot run shellcheck: {failure}");
    ExitCode::FAILURE
}
