//! Runs `tests/real-node/scenario`: today's chart as pods on a real kubelet, and an upgrade from a release's.

use std::env;
use std::process::Command;

use kubebus_sandbox::tools;

use crate::Verdict;
use crate::release::Release;
use crate::today::{Today, repository};

pub fn check(release: &Release, today: &Today) -> Verdict {
    let tools = [tools::kubernetes, tools::kubelet, tools::nats_server, tools::helm];
    let dirs: Result<Vec<_>, _> = tools.into_iter().map(|install| install()).collect();
    let mut dirs = dirs.map_err(|error| error.to_string())?;
    dirs.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));

    let folder = tempfile::tempdir().expect("make a folder");
    let go_worker =
        tools::go_build("examples/go/pod-counter", folder.path()).map_err(|error| error.to_string())?;
    let scripts = repository().join("tests/real-node");
    let status = Command::new(scripts.join("node"))
        .arg("with")
        .args([scripts.join("scenario"), today.kubebus().into()])
        .args([release.kubebus(), release.source("deploy"), release.rust_example(), go_worker])
        .env("PATH", env::join_paths(dirs).expect("join PATH"))
        .status()
        .expect("run tests/real-node/node");
    if status.success() { Ok("every step passed on a real kubelet".into()) } else { Err(status.to_string()) }
}
