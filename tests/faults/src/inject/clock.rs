//! Makes one replica's wall clock jump, as a wrong time server would. Its monotonic clock is left alone.

use std::ffi::OsStr;
use std::fs;
use std::time::Duration;

use kubebus_sandbox::{Sandbox, tools};
use tokio::time::sleep;

use crate::rig::Replica;

/// Long enough for a replica to be given work, and for libfaketime to read its file again.
const SETTLING: Duration = Duration::from_secs(3);

pub(super) async fn jump(sandbox: &Sandbox, replica: &Replica, lasting: impl Future<Output = ()>) {
    let library = tokio::task::spawn_blocking(tools::faketime).await.expect("install libfaketime");
    let library = library.unwrap_or_else(|error| panic!("{error}"));
    let offset = sandbox.write_file("clock-offset", "+0");
    let variables = [
        ("LD_PRELOAD", library.as_os_str()),
        ("FAKETIME_TIMESTAMP_FILE", offset.as_os_str()),
        ("FAKETIME_CACHE_DURATION", OsStr::new("1")),
        ("DONT_FAKE_MONOTONIC", OsStr::new("1")),
    ];
    let mut process = replica.process.lock().await;
    let mut restart = async |faked: bool| {
        process.terminate().await;
        variables.iter().for_each(|(name, value)| process.set_env(name, faked.then_some(value)));
        process.restart();
        process.ready().await;
    };
    let shift = |by: &str| fs::rename(sandbox.write_file("draft", by), &offset).expect("shift the clock");

    restart(true).await;
    sleep(SETTLING).await;
    shift("+2h");
    lasting.await;
    shift("-20m");
    sleep(SETTLING).await;
    restart(false).await;
}
