//! Building the `kubebus` binary.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use kubebus_sandbox::tools;
use serde_json::Value;

/// Builds `kubebus` with the demo's own profile, and returns its path.
pub fn build() -> Result<PathBuf, Box<dyn Error>> {
    let mut cargo = tools::cargo();
    // Naming the demo too keeps the features that its dependencies were just compiled with.
    cargo.args(["build", "--bin=kubebus", "--example=demo", "--message-format=json-render-diagnostics"]);
    cargo.args((!cfg!(debug_assertions)).then_some("--release"));
    cargo.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")).stderr(Stdio::inherit());
    let output = cargo.output().map_err(|error| format!("cannot run cargo: {error}"))?;
    let messages = String::from_utf8_lossy(&output.stdout);
    let built = messages
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|message| message["target"]["name"] == "kubebus")
        .find_map(|message| message["executable"].as_str().map(PathBuf::from));
    Ok(built.filter(|_| output.status.success()).ok_or("kubebus did not build")?)
}
