//! Runs pinned ruff on all Python code and mypy on its sources, installing them first if need be. Then it installs
//! `shared/python` as a user would, and runs its tests on that copy.

use std::error::Error;
use std::path::Path;
use std::process::{Command, ExitCode};

use kubebus_sandbox::tools;

const INSTALLED: &str = "target/python-package";
/// The arguments of `python -m`.
const CHECKS: [&str; 6] = [
    "ruff format --check --no-cache",
    "ruff check --no-cache",
    "mypy --cache-dir=/dev/null --strict examples/python-worker",
    "mypy --cache-dir=/dev/null --strict shared/python/kubebus examples/consumer.py examples/pod-counter.py examples/website.py",
    "pip install --quiet --disable-pip-version-check --upgrade --target target/python-package ./shared/python",
    "unittest discover --buffer --start-directory shared/python/tests",
];

fn main() -> ExitCode {
    lint().map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn lint() -> Result<(), Box<dyn Error>> {
    let python = tools::python(&["requirements.txt", "requirements-lint.txt"])?.join("python");
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    for check in CHECKS {
        let mut command = Command::new(&python);
        command.arg("-m").args(check.split(' ')).current_dir(&repository);
        command.envs(check.starts_with("unittest").then_some(("PYTHONPATH", INSTALLED)));
        if !command.status()?.success() {
            return Err(format!("{check} failed").into());
        }
    }
    Ok(())
}
