//! The `nats-server` that `kubebus up` runs for itself. Its store is temporary, as the bus is rebuildable.

use std::{
    fs,
    net::{Ipv4Addr, TcpListener},
    path::Path,
    process::Stdio,
    time::Duration,
};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::Error;

/// Where the operator's commands look by default.
const USUAL_PORT: u16 = 4222;
const ANY_PORT: i32 = -1;
const START_TIME: Duration = Duration::from_secs(30);

pub struct LocalNats {
    pub url: String,
    child: Child,
    folder: TempDir,
}

impl LocalNats {
    /// Call this on the main thread: the server is killed when the thread that started it ends.
    pub async fn start(program: &Path) -> Result<Self, Error> {
        let folder = tempfile::Builder::new().prefix("kubebus-nats-").tempdir()?;
        let port = if TcpListener::bind((Ipv4Addr::LOCALHOST, USUAL_PORT)).is_ok() {
            USUAL_PORT.into()
        } else {
            ANY_PORT
        };
        let config = json!({
            "host": "127.0.0.1",
            "port": port,
            // Room for the largest object that etcd stores.
            "max_payload": 4 << 20,
            "ports_file_dir": folder.path(),
            "jetstream": {"store_dir": folder.path()},
        });
        fs::write(folder.path().join("nats.conf"), config.to_string())?;
        let mut command = Command::new(program);
        command.arg("--config").arg(folder.path().join("nats.conf"));
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(fs::File::create(folder.path().join("log"))?);
        // In a group of its own, Ctrl-C does not stop it before the services have left.
        command.process_group(0).kill_on_drop(true);
        let child = kubebus_telemetry::die_with_parent(&mut command).spawn().map_err(|error| {
            format!(
                "cannot run {}: {error}; install nats-server 2.12 or newer, or set NATS_URL",
                program.display()
            )
        })?;
        let mut nats = Self { url: String::new(), child, folder };
        nats.url = tokio::time::timeout(START_TIME, nats.listening())
            .await
            .map_err(|_| "nats-server did not start listening")??;
        tracing::info!("started nats-server; other kubebus commands reach it with NATS_URL={}", nats.url);
        Ok(nats)
    }

    async fn listening(&mut self) -> Result<String, Error> {
        loop {
            let files = fs::read_dir(self.folder.path())?.flatten().map(|entry| entry.path());
            let mut announced =
                files.filter(|path| path.extension().is_some_and(|extension| extension == "ports"));
            let ports =
                announced.find_map(|path| serde_json::from_slice::<Value>(&fs::read(path).ok()?).ok());
            if let Some(url) = ports.as_ref().and_then(|ports| ports["nats"][0].as_str()) {
                return Ok(url.into());
            }
            if let Ok(error) = tokio::time::timeout(Duration::from_millis(20), self.exited()).await {
                return Err(error);
            }
        }
    }

    /// Waits for the server to end by itself, and says why it did.
    pub async fn exited(&mut self) -> Error {
        _ = self.child.wait().await;
        let log = fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
        format!("nats-server ended: {}", log.lines().last().unwrap_or("it printed nothing")).into()
    }

    pub async fn stop(mut self) {
        _ = self.child.kill().await;
    }
}
