//! Running `kubebus`, or another program, against a sandbox.

use std::ffi::{OsStr, OsString};
use std::net::SocketAddr;
use std::ops::Deref;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use crate::metrics::Metrics;
use crate::net::{Port, http_get};
use crate::process::{Output, Process, isolated};
use crate::site::Site;

/// A command that has not started yet. It has its own `KUBEBUS_HTTP_ADDR`.
#[must_use = "nothing runs until spawn, start or output"]
pub struct Launch {
    site: Arc<Site>,
    name: String,
    command: Command,
    http_port: Port,
}

impl Launch {
    pub(crate) fn new(site: &Arc<Site>, program: &Path, args: Vec<OsString>) -> Self {
        let words = program.file_name().into_iter().chain(args.first().map(OsString::as_os_str));
        let name = words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ").chars().take(60).collect();
        let http_port = Port::reserve();
        let mut command = isolated(program);
        command.args(args).env("KUBEBUS_HTTP_ADDR", http_port.to_string()).env("NO_COLOR", "1");
        Self { site: site.clone(), name, command, http_port }
    }

    /// Names its log, to tell replicas apart.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Adds an argument.
    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.command.arg(arg);
        self
    }

    /// Sets a variable.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Unsets a variable.
    pub fn without_env(mut self, name: &str) -> Self {
        self.command.env_remove(name);
        self
    }

    /// Uses another `NATS_URL`, such as a proxy's.
    pub fn nats_url(self, url: impl AsRef<str>) -> Self {
        self.env("NATS_URL", url.as_ref())
    }

    /// Uses another `KUBECONFIG`.
    pub fn kubeconfig(self, path: impl AsRef<Path>) -> Self {
        self.env("KUBECONFIG", path.as_ref())
    }

    /// Starts it, without waiting.
    pub fn spawn(mut self) -> Service {
        Service { process: self.process(), launch: self }
    }

    /// Starts it, and waits until it is ready.
    pub async fn start(self) -> Service {
        let service = self.spawn();
        service.ready().await;
        service
    }

    /// Runs it to its end.
    pub async fn output(mut self) -> Output {
        Process::output(&self.site, &self.name, &mut self.command).await
    }

    fn process(&mut self) -> Process {
        Process::spawn(&self.site, &self.name, &mut self.command)
    }
}

/// A started command. It derefs to its [`Process`], and dropping it kills it.
#[must_use = "dropping a service kills it"]
pub struct Service {
    process: Process,
    launch: Launch,
}

impl Service {
    /// Where it serves `/healthz`, `/readyz` and `/metrics`.
    pub fn http_address(&self) -> SocketAddr {
        self.launch.http_port.address()
    }

    /// The body of one of its pages, such as `/healthz`. The error holds any other status, with its body.
    pub async fn get(&self, path: &str) -> Result<String, String> {
        http_get(&format!("http://{}{path}", self.http_address())).await
    }

    /// Whether `/readyz` succeeds now.
    pub async fn is_ready(&self) -> bool {
        self.get("/readyz").await.is_ok()
    }

    /// Waits until `/readyz` succeeds. It fails at once, with the log, if the process ends.
    pub async fn ready(&self) {
        self.process.until("be ready", || self.get("/readyz")).await;
    }

    /// Its metrics.
    pub async fn metrics(&self) -> Metrics {
        Metrics::new(self.get("/metrics").await.expect("read the metrics"))
    }

    /// Kills it if it runs, and starts the same command with a new log, without waiting.
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = self.launch.process();
    }

    /// Sets a variable for each later [`restart`](Self::restart), or with `None` unsets it.
    pub fn set_env(&mut self, name: &str, value: Option<&OsStr>) {
        match value {
            Some(value) => self.launch.command.env(name, value),
            None => self.launch.command.env_remove(name),
        };
    }

    /// Has each later [`restart`](Self::restart) run another program, with the same arguments and variables.
    pub fn set_program(&mut self, program: &Path) {
        let old = std::mem::replace(&mut self.launch.command, Command::new(program));
        self.launch.command.args(old.get_args());
        for (name, value) in old.get_envs() {
            self.set_env(&name.to_string_lossy(), value);
        }
    }
}

impl Deref for Service {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
